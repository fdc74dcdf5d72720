"""LEGACY: one session on a link, for `demo` and `compare`, which answer a server's questions themselves."""

from itertools import count
from typing import Any

from adapters.legacy.reshape.versions import FEATURES, MCP_2025_11_25
from adapters.legacy.servers.link import Link, is_question
from adapters.legacy.servers.session import OwnSession
from gateway.compare.wire import Answer, opened
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError, error
from gateway.protocol.jsonrpc import Message, Response, fields
from gateway.protocol.rounds import ELICIT, ROOTS, SAMPLE
from gateway.settings.models import CannotRun
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.seam import Caller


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
        self._session: OwnSession | None = None
        self._ids = count(1)
        self._answer: Answer | None = None

    async def open(self) -> None:
        params = fields(
            protocolVersion=self.version, capabilities=_capabilities(self.version), clientInfo=GATEWAY_INFO
        )
        try:
            self._session = session = await OwnSession.open(self._link, Caller(), params)
        except RpcError as refusal:
            raise CannotRun(f"it refused initialize: {refusal} ({refusal.error.code})") from None
        if self._pinned and session.version != self.version:
            raise CannotRun(f"it was offered {self.version} and answered {session.version}")
        self.version = session.version
        await session.confirm()
        if self._listens:
            session.listen(self._take)

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response:
        assert self._session
        self._answer = answer
        if self._listens and not method.endswith("/list"):
            await self._session.until_listening()
        request = Message("2.0", next(self._ids), method, fields(**params))
        return await self._session.request(request, self._take, can_ask=True)

    async def close(self) -> None:
        if self._session:
            await self._session.end()
        await self._link.close()

    async def _take(self, message: Message) -> None:
        if self._session and is_question(message):
            await self._session.reply(message, await self._reply_to(message))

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
