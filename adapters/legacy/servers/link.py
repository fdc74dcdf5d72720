"""LEGACY: what every way of reaching an old server offers, and a session on any of them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol, Self

from adapters.legacy.reshape.versions import FEATURES, MCP_2025_06_18, MCP_2025_11_25
from gateway.background import BackgroundTasks, is_set_within
from gateway.backoff import Backoff
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, ServerRefusal
from gateway.protocol.faults import Remedy
from gateway.protocol.jsonrpc import NULL, Fields, Message, Response, fields, load
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Caller, Challenge, UpstreamFault

REOPEN_BACKOFF = Backoff(first_seconds=0.05, longest_seconds=30)
HELD = "held "
"""Starts the id of a held session. A server's own id has no space (2025-11-25, basic/transports)."""

_NO_STREAM = (200, 204, 400, 404, 405, 406)
"""The statuses with which servers answer a GET when they offer no stream."""

Deliver = Callable[[Message], Awaitable[None]]
"""Takes the server's own requests and notifications."""

STREAM_SECONDS = 1
"""How long a request waits for the session's own stream. Some servers send no headers until an event."""
GOODBYE_SECONDS = 5
PLAIN_PARAMS = fields(protocolVersion=MCP_2025_11_25, capabilities={}, clientInfo=GATEWAY_INFO)
"""The `initialize` of a session in which the server may ask nothing."""


async def discard(message: Message) -> None:
    """A `Deliver` for when there is no client to hear."""


def own_request(method: str, params: Fields | None = None) -> Message:
    """A request that the gateway makes for itself, under a random id."""
    return Message("2.0", secrets.token_hex(8), method, params)


def is_question(message: Message) -> bool:
    return message.method is not None and isinstance(message.id, int | float | str)


class SessionLost(Challenge):
    """The server no longer has the session. The client gets a real 404 (2025-11-25, basic/transports)."""

    remedy = "session"

    def __init__(
        self, reason: str = "The server no longer has this session", remedy: Remedy | None = None
    ) -> None:
        super().__init__(404, None, f"{reason}: send initialize", remedy=remedy)
        self.reason = reason


@dataclass(slots=True)
class ServerSession:
    """A session as its server knows it. A link keeps `cookies` up to date."""

    protocol: str | None = None
    id: str | None = None
    cookies: dict[str, str] = field(default_factory=dict)

    @property
    def is_held(self) -> bool:
        return self.id is not None and self.id.startswith(HELD)


@dataclass(slots=True)
class Cursor:
    """How far a stream has been read, which is where it resumes."""

    event_id: str | None = None
    retry_seconds: float = 0
    failures: int = 0

    def may_reopen_after(self, fault: UpstreamFault) -> bool:
        """False if the server offers no stream. If it has forgotten the last event, the cursor does too."""
        if fault.status == 400 and self.event_id:
            self.event_id = None
            return True
        return fault.status not in _NO_STREAM

    async def pause(self) -> None:
        """Wait before reopening the stream: as long as the server asked, or longer after failures."""
        asked = min(self.retry_seconds, REOPEN_BACKOFF.longest_seconds)
        await asyncio.sleep(max(asked, REOPEN_BACKOFF.seconds(self.failures + 1)))


class Link(Protocol):
    """The way to one legacy server. Any coroutine may raise `UpstreamFault`, such as `SessionLost`."""

    @property
    def has_children(self) -> bool: ...

    @property
    def is_full(self) -> bool:
        """Whether it has as many children as it may."""

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        """Send the first request of a new session. Whatever the response says, `end` that session."""

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        """Send a request, never twice. `can_ask`: a question given to `deliver` reaches a client."""

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        """Send a notification or a response."""

    async def listen(
        self, remote: ServerSession, caller: Caller, cursor: Cursor, deliver: Deliver, opened: asyncio.Event
    ) -> None:
        """Deliver what the server sends outside any request, until its stream ends."""

    async def try_credentials(self, caller: Caller) -> None:
        """Ask the server outside any session, so that it can raise `Challenge`."""

    async def end(self, remote: ServerSession, caller: Caller) -> None:
        """Tell the server that the session is over, and release its pipe if it is held."""

    async def close(self) -> None:
        """Release every connection and child."""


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

        def newest() -> tuple[ServerSession, Caller]:
            return self.remote, self.caller

        def refused(caller: Caller) -> None:
            if self._is_listening.is_set():
                raise SessionLost

        async def run() -> None:
            try:
                await keep_listening(self._link, newest, Cursor(), deliver, self._is_listening, refused)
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
