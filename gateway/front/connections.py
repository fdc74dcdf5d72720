"""Clients' connections: how many there may be, whose they are, and how long a header may take."""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, cast

from aiohttp import web

from gateway.aiohttp_internals import HeadWatcher
from gateway.quota import UNCOUNTED, Account, Hold, Quota, ceiling, described
from gateway.settings.models import Limits

HEAD_BYTES = 128 * 1024
"""The limit on all of a request's headers together. aiohttp bounds only each one, and their number."""
NEXT_PIECE_SECONDS = 1
"""A large message goes in pieces, so a buffer that was full a moment ago may fill again."""
_TOO_SLOW = "that did not take a message within limits.client_seconds"

log = logging.getLogger("eragate")


class CountedConnection(Protocol):
    """A connection on HTTP or WebSocket, as `OpenConnections` sees it."""

    account: Account

    @property
    def is_sending(self) -> bool:
        """Whether the client could lose a part of a message if the process ended now."""

    def abort(self) -> None: ...


class OpenConnections:
    """Clients' connections. One is a caller's while it serves a request, and is otherwise unused."""

    def __init__(self, limits: Callable[[], Limits], descriptors: int) -> None:
        self.limits = limits
        self._descriptors = descriptors
        self._quota = Quota()
        self._claimed: dict[CountedConnection, str] = {}
        self._unused: OrderedDict[CountedConnection, None] = OrderedDict()

    @property
    def limit(self) -> int:
        """`limits.connections`. Its default leaves descriptors over for servers, the store and files."""
        return self.limits().connections or self._descriptors * 3 // 4

    @property
    def refusal(self) -> str:
        return f"Too many connections: limits.connections ({self.limit})"

    @property
    def used(self) -> float:
        """The part of the limit that callers hold."""
        return self._quota.total / self.limit

    @property
    def is_sending(self) -> bool:
        """A call ends before a slow client has taken its answer, so a shutdown waits for this too."""
        return any(connection.is_sending for connection in (*self._claimed, *self._unused))

    def add(self, connection: CountedConnection, transport: asyncio.BaseTransport) -> None:
        """Count a new connection. Past the limit, the one that has been unused longest is closed."""
        descriptor = socket.fileno() if (socket := transport.get_extra_info("socket")) else 0
        # The system gives out the lowest free descriptor. Once none is left, the loop drops clients unseen.
        if self._descriptors * 0.9 <= descriptor < self._descriptors:
            log.warning(
                "Descriptors are running out: raise `ulimit -n` or LimitNOFILE (%d)", self._descriptors
            )
        self._unused[connection] = None
        if self._quota.total + len(self._unused) > ceiling(self.limit) + 1:
            self._warn_of_limit()
            self._unused.popitem(last=False)[0].abort()

    def claim(self, connection: CountedConnection, account: Account) -> bool:
        if not self._quota.admits(account.name, 1, self.limit):
            self._warn_of_limit()
            return False
        self._unused.pop(connection, None)
        self._quota.add(account.name, 1)
        self._claimed[connection], connection.account = account.name, account
        return True

    def release(self, connection: CountedConnection) -> None:
        """Make it the newest of the unused."""
        self.remove(connection)
        self._unused[connection] = None

    def remove(self, connection: CountedConnection) -> None:
        self._unused.pop(connection, None)
        if (caller := self._claimed.pop(connection, None)) is not None:
            self._quota.add(caller, -1)

    def _warn_of_limit(self) -> None:
        hint = "" if self.limits().connections else ", which follows `ulimit -n` or LimitNOFILE"
        log.warning("Refusing connections: limits.connections (%d)%s", self.limit, hint)


class HttpConnection(HeadWatcher):
    """A client's connection, with limits on the time and size of a request's headers, which aiohttp lacks."""

    __slots__ = ("_deadline", "_head_bytes", "_hold", "_resumed_at", "account", "all_open", "is_past_limit")

    def __init__(self, all_open: OpenConnections, server: web.Server, **options: Any) -> None:
        super().__init__(server, **options)
        self.all_open = all_open
        self.account = UNCOUNTED
        self.is_past_limit = False
        """Its caller may have no more connections, so this one takes only answers and cancellations."""
        self._hold: Hold | None = None
        self._head_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._resumed_at = -math.inf

    @property
    def is_sending(self) -> bool:
        return self.transport is not None and (
            self.transport.get_write_buffer_size() > 0
            or asyncio.get_running_loop().time() < self._resumed_at + NEXT_PIECE_SECONDS
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._expect_head()
        self.all_open.add(self, transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.all_open.remove(self)
        self._stop_expecting()
        self._release_hold()

    def log_access(self, request: web.BaseRequest, response: web.StreamResponse, time: float | None) -> None:
        """aiohttp calls this once a response is written, and then keeps it until the next request."""
        if isinstance(response, web.Response):
            response.body = None
        self._release_hold()
        self.account, self.is_past_limit = UNCOUNTED, False
        if self.transport:
            self.all_open.release(self)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._resumed_at = asyncio.get_running_loop().time()

    def head_grew(self, size: int) -> None:
        self._expect_head()
        self._count_head(size)

    def head_ended(self, size: int, is_queued: bool) -> None:
        if self._deadline:
            self._stop_expecting()
        if is_queued:  # Requests that wait behind another are all held at once.
            self._count_head(size)
        else:
            self._head_bytes = 0

    def claim(self, account: Account, method: str) -> bool:
        """Count the connection as that account's for one request. False if the request must be refused."""
        if self.transport is None or self.all_open.claim(self, account):
            return True
        self.all_open.release(self)
        self.account, self.is_past_limit = account, True
        # DELETE is never refused, and only its body tells whether a POST is new work.
        return method != "GET"

    def keep_until_sent(self, hold: Hold) -> None:
        """A response outlasts the task that made it, and so must its room in the budget."""
        if self.transport and self._hold is None:
            self._hold = hold
            hold.keep()

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

    def _release_hold(self) -> None:
        if self._hold:
            self._hold.release()
            self._hold = None

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > HEAD_BYTES:
            self.abort()

    def _expect_head(self) -> None:
        if self._deadline is None:
            seconds = self.all_open.limits().client_seconds
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.abort)

    def _stop_expecting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


def connection_of(request: web.BaseRequest) -> HttpConnection:
    return cast(HttpConnection, request.protocol)


def cut_off(transport: asyncio.Transport | None, account: Account, why: str = _TOO_SLOW) -> None:
    if transport and not transport.is_closing():
        peer = (transport.get_extra_info("peername") or ["an unknown address"])[0]
        log.warning("Cut off a client %s (%s, connected from %s)", why, described(account.name), peer)
        transport.abort()
