"""LEGACY: what every way of reaching an old server offers."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from gateway.backoff import Backoff
from gateway.protocol.faults import Remedy
from gateway.protocol.jsonrpc import Fields, Message, Response
from gateway.upstream.seam import Caller, Challenge, UpstreamFault

REOPEN_BACKOFF = Backoff(first_seconds=0.05, longest_seconds=30)
HELD = "held "
"""Starts the id of a held session. A server's own id has no space (2025-11-25, basic/transports)."""

_NO_STREAM = (200, 204, 400, 404, 405, 406)
"""The statuses with which servers answer a GET when they offer no stream."""

Deliver = Callable[[Message], Awaitable[None]]
"""Takes the server's own requests and notifications."""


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
