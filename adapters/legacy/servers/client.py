"""LEGACY: one session on a link, for `demo` and `compare`, which answer a server's questions themselves."""

import asyncio
from contextlib import suppress
from itertools import count
from typing import Any

from adapters.legacy.reshape.questions import ELICIT, ROOTS, SAMPLE
from adapters.legacy.reshape.versions import FEATURES, MCP_2025_06_18, MCP_2025_11_25
from adapters.legacy.servers import handshake
from adapters.legacy.servers.link import Cursor, Link, ServerSession, is_question
from gateway.background import is_set_within
from gateway.compare.wire import Answer, opened
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError, error
from gateway.protocol.jsonrpc import Message, Response, fields
from gateway.settings.models import CannotRun
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.seam import Caller, UpstreamFault

_STREAM_SECONDS = 1
"""How long a call waits for the session's own stream. Some servers send no headers until an event."""
_GOODBYE_SECONDS = 2
_NOBODY = Caller()
"""The caller of every request. It has no credentials, since the wire adds its own."""


class LegacyClient:
    """A legacy client that holds one session, makes one call at a time, and answers its questions."""

    def __init__(self, link: Link, version: str | None = None, listens: bool = True) -> None:
        """Without a version it offers the latest and takes what the server answers.

        `listens` opens the session's own stream, for what a server sends outside a call.
        """
        self.version = version or MCP_2025_11_25
        self._pinned = version is not None
        self._listens = listens
        self._link = link
        self._remote = ServerSession()
        self._ids = count(1)
        self._answer: Answer | None = None
        self._stream: asyncio.Task[None] | None = None
        self._stream_settled = asyncio.Event()

    async def open(self) -> None:
        params = fields(
            protocolVersion=self.version, capabilities=_capabilities(self.version), clientInfo=GATEWAY_INFO
        )
        try:
            self._remote, _ = await handshake.initialize(self._link, _NOBODY, params)
        except RpcError as refusal:
            raise CannotRun(f"it refused initialize: {refusal} ({refusal.error.code})") from None
        agreed = str(self._remote.protocol)
        if self._pinned and agreed != self.version:
            raise CannotRun(f"it was offered {self.version} and answered {agreed}")
        self.version = agreed
        if agreed < MCP_2025_06_18:
            self._remote.protocol = None  # The header that names the version came with 2025-06-18.
        await self._link.tell(self._remote, _NOBODY, handshake.INITIALIZED)
        if self._listens:
            self._stream = asyncio.create_task(self._listen())

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response:
        self._answer = answer
        if self._stream and not method.endswith("/list") and not self._stream_settled.is_set():
            # The 1.x SDKs ask for roots on the session's own stream, and drop the question if it is not open.
            await is_set_within(self._stream_settled, _STREAM_SECONDS)
            self._stream_settled.set()
        request = Message("2.0", next(self._ids), method, fields(**params))
        return await self._link.request(self._remote, _NOBODY, request, self._take)

    async def close(self) -> None:
        if self._stream:
            self._stream.cancel()
            await asyncio.wait([self._stream])
        with suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await handshake.end_quietly(self._link, self._remote, _NOBODY)
        await self._link.close()

    async def _listen(self) -> None:
        """A Streamable HTTP server need not offer a stream. A call that needs one fails in its own right."""
        try:
            with suppress(UpstreamFault, CannotRun):
                await self._link.listen(self._remote, _NOBODY, Cursor(), self._take, self._stream_settled)
        finally:
            self._stream_settled.set()

    async def _take(self, message: Message) -> None:
        if is_question(message):
            reply = await self._reply_to(message)
            response = Message("2.0", message.id, result=reply.result, error=reply.error)
            await self._link.tell(self._remote, _NOBODY, response)

    async def _reply_to(self, request: Message) -> Response:
        if request.method == "ping":
            return Response({})
        if request.method in (ROOTS, ELICIT, SAMPLE) and self._answer:
            return Response(fields(**await self._answer(request.method, opened(request.params))))
        return Response(error=error(METHOD_NOT_FOUND, "Method not found"))


def _capabilities(version: str) -> dict[str, Any]:
    capabilities: dict[str, Any] = {"roots": {}, "sampling": {}}
    if "elicitation" in FEATURES[version]:
        capabilities["elicitation"] = {"form": {}, "url": {}} if version == MCP_2025_11_25 else {}
    return capabilities
