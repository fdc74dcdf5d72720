"""Clients' connections: how many there may be, whose they are, and how long a header may take."""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, cast

from aiohttp import web

from gateway.aiohttp_internals import HeadWatcher
from gateway.settings.models import Limits
from gateway.shares.budget import UNCOUNTED, Account
from gateway.shares.ledger import Ledger, ceiling

HEAD_BYTES = 128 * 1024
"""The limit on all of a request's headers together. aiohttp bounds only each one, and their number."""
WARNING_SECONDS = 60
NEXT_PIECE_SECONDS = 1
"""A large message goes in pieces, so a buffer that was full a moment ago may fill again."""

log = logging.getLogger("eragate")


class CountedConnection(Protocol):
    """A connection on HTTP or WebSocket, as `OpenConnections` sees it."""

    account: Account

    @property
    def is_sending(self) -> bool:
        """Whether the client could lose a part of a message if the process ended now."""

    def abort(self) -> None: ...


class OpenConnections:
    """Clients' connections. Each belongs to the caller of its latest request, if it had one."""

    def __init__(self, limits: Callable[[], Limits], descriptors: int) -> None:
        self.limits = limits
        self._descriptors = descriptors
        self._ledger = Ledger()
        self._claimed: dict[CountedConnection, str] = {}
        self._unclaimed: OrderedDict[CountedConnection, None] = OrderedDict()
        self._warned_at: dict[str, float] = {}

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
        return self._ledger.total / self.limit

    @property
    def is_sending(self) -> bool:
        """A call ends before a slow client has taken its answer, so a shutdown waits for this too."""
        return any(connection.is_sending for connection in self._claimed)

    def add(self, connection: CountedConnection, transport: asyncio.BaseTransport) -> None:
        """Count a new connection. Past the limit, the oldest that is not yet any caller's is closed."""
        descriptor = socket.fileno() if (socket := transport.get_extra_info("socket")) else 0
        # The system gives out the lowest free descriptor. Once none is left, the loop drops clients unseen.
        if self._descriptors * 0.9 <= descriptor < self._descriptors:
            self._warn(
                "Descriptors are running out: raise `ulimit -n` or LimitNOFILE (%d)", self._descriptors
            )
        self._unclaimed[connection] = None
        if self._ledger.total + len(self._unclaimed) > ceiling(self.limit) + 1:
            self._warn_of_limit()
            self._unclaimed.popitem(last=False)[0].abort()

    def claim(self, connection: CountedConnection, account: Account) -> bool:
        self.remove(connection)
        if not self._ledger.admits(account.name, 1, self.limit):
            self._unclaimed[connection], connection.account = None, UNCOUNTED
            self._warn_of_limit()
            return False
        self._ledger.add(account.name, 1)
        self._claimed[connection], connection.account = account.name, account
        return True

    def remove(self, connection: CountedConnection) -> None:
        self._unclaimed.pop(connection, None)
        if (caller := self._claimed.pop(connection, None)) is not None:
            self._ledger.add(caller, -1)

    def _warn_of_limit(self) -> None:
        hint = "" if self.limits().connections else ", which follows `ulimit -n` or LimitNOFILE"
        self._warn(f"Refusing connections: limits.connections (%d){hint}", self.limit)

    def _warn(self, message: str, limit: int) -> None:
        now = asyncio.get_running_loop().time()
        if now - self._warned_at.get(message, -math.inf) > WARNING_SECONDS:
            self._warned_at[message] = now
            log.warning(message, limit)


class HttpConnection(HeadWatcher):
    """A client's connection, with limits on the time and size of a request's headers, which aiohttp lacks."""

    __slots__ = ("_deadline", "_head_bytes", "_resumed_at", "account", "all_open")

    def __init__(self, all_open: OpenConnections, server: web.Server, **options: Any) -> None:
        super().__init__(server, **options)
        self.all_open = all_open
        self.account = UNCOUNTED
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

    def claim(self, account: Account) -> bool:
        """Count this connection as that account's. False if the account may have no more connections."""
        return self.transport is None or self.all_open.claim(self, account)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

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


def account_of(request: web.BaseRequest) -> Account:
    return cast(HttpConnection, request.protocol).account
