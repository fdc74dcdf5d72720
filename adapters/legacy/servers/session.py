"""LEGACY: a session at an old server, on any link: its handshake, its own stream and its end."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Self

from adapters.legacy.reshape.versions import FEATURES, MCP_2025_06_18, MCP_2025_11_25
from adapters.legacy.servers.link import (
    Cursor,
    Deliver,
    Link,
    ServerSession,
    SessionLost,
    discard,
    own_request,
)
from gateway.background import BackgroundTasks, is_set_within
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import NULL, Fields, Message, Response, fields, load
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Caller, UpstreamFault

STREAM_SECONDS = 1
"""How long a request waits for the session's own stream. Some servers send no headers until an event."""
GOODBYE_SECONDS = 5
PLAIN_PARAMS = fields(protocolVersion=MCP_2025_11_25, capabilities={}, clientInfo=GATEWAY_INFO)
"""The `initialize` of a session in which the server may ask nothing."""


class OwnSession:
    """A session whose client is the gateway itself. A relayed session's client does all this for itself."""

    def __init__(self, link: Link, remote: ServerSession, caller: Caller, greeting: Fields) -> None:
        self.remote = remote
        self.caller = caller
        """Whose credentials its requests and its stream carry. It may be changed."""
        self.greeting = greeting
        """The result of `initialize`."""
        self.version = str(remote.protocol)
        if self.version < MCP_2025_06_18:
            remote.protocol = None  # The header that names the version came with 2025-06-18.
        self._link = link
        self._is_listening = asyncio.Event()
        self._listening = BackgroundTasks()

    @classmethod
    async def open(cls, link: Link, caller: Caller, params: Fields = PLAIN_PARAMS) -> Self:
        """Send `initialize`. Follow with `confirm`, and in any case with `end`."""
        remote, greeting = await initialize(link, caller, params)
        return cls(link, remote, caller, greeting)

    async def confirm(self) -> None:
        await self.tell(Message("2.0", method="notifications/initialized"))

    def listen(self, deliver: Deliver, lost: Callable[[], object] = lambda: None) -> None:
        """Keep the session's own stream open. `lost` is called if the server drops the session or token."""

        def refused(caller: Caller) -> None:
            if self._is_listening.is_set():
                raise SessionLost

        async def run() -> None:
            try:
                await keep_listening(
                    self._link,
                    lambda: (self.remote, self.caller),
                    Cursor(),
                    deliver,
                    self._is_listening,
                    refused,
                )
            except SessionLost:
                lost()

        self._listening.spawn(run())

    async def until_listening(self) -> None:
        """A server drops what it has no stream for, such as the `roots/list` of the 1.x SDKs."""
        await is_set_within(self._is_listening, STREAM_SECONDS)
        self._is_listening.set()

    async def request(self, request: Message, deliver: Deliver = discard, can_ask: bool = False) -> Response:
        return await self._link.request(self.remote, self.caller, request, deliver, can_ask)

    async def tell(self, message: Message) -> None:
        await self._link.tell(self.remote, self.caller, message)

    async def reply(self, question: Message, response: Response) -> None:
        await self.tell(Message("2.0", question.id, result=response.result, error=response.error))

    async def end(self) -> None:
        await self._listening.close()
        await end_quietly(self._link, self.remote, self.caller)


async def initialize(link: Link, caller: Caller, params: Fields) -> tuple[ServerSession, Fields]:
    """A session and the server's result. If this raises, no session stays."""
    response, remote = await link.open(caller, own_request("initialize", params))
    try:
        remote.protocol = _agreed_version(response)
    except RpcError:
        await end_quietly(link, remote, caller)
        raise
    return remote, response.result or {}


async def keep_listening(
    link: Link,
    newest: Callable[[], tuple[ServerSession, Caller]],
    cursor: Cursor,
    deliver: Deliver,
    opened: asyncio.Event,
    refused: Callable[[Caller], None],
) -> None:
    """Deliver the session's own stream, and reopen it, unless the server offers none. Raises `SessionLost`.

    `opened` is set once the stream has opened or failed. `refused` hears of a 401.
    """
    while True:
        began, (remote, caller) = monotonic(), newest()
        try:
            await link.listen(remote, caller, cursor, deliver, opened)
        except SessionLost:
            raise
        except UpstreamFault as fault:
            if fault.status == 401:
                refused(caller)
            if not cursor.may_reopen_after(fault):
                return
        finally:
            opened.set()
        cursor.failures = 0 if monotonic() - began > STREAM_SECONDS else cursor.failures + 1
        await cursor.pause()


async def try_session(link: Link, caller: Caller) -> OwnSession:
    """A session that has been opened and ended again."""
    session = await OwnSession.open(link, caller)
    await session.end()
    return session


async def send_trial(link: Link, method: str, params: Fields, caller: Caller) -> Response:
    """A trial of credentials. It has its own session, since a client's might vouch for a stranger."""
    try:
        session = await OwnSession.open(link, caller)
    except RpcError as refusal:
        return Response(error=refusal.error)
    try:
        if method == DISCOVER:
            return Response(session.greeting)
        await session.confirm()
        return await session.request(own_request(method, params))
    finally:
        await session.end()


async def end_quietly(link: Link, remote: ServerSession, caller: Caller) -> None:
    with suppress(UpstreamFault, TimeoutError):
        async with asyncio.timeout(GOODBYE_SECONDS):
            await link.end(remote, caller)


def _agreed_version(response: Response) -> str:
    if response.error:
        raise ServerRefusal(response.error)
    version = load((response.result or {}).get("protocolVersion", NULL))
    if not isinstance(version, str) or version not in FEATURES:
        raise RpcError(
            INTERNAL_ERROR,
            f"The server chose a protocol version other than {', '.join(FEATURES)}",
            remedy="version",
        )
    return version
