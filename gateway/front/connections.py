"""A listener and its connections: how many there may be, whose they are, and how long a header may take."""

import asyncio
import contextlib
import errno
import logging
import math
import selectors
import ssl
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from gateway.aiohttp_internals import HeadWatcher, Shortcut, put_before_router
from gateway.quota import UNCOUNTED, Account, Hold, Quota, ceiling, described
from gateway.settings.models import Address, CannotRun, Limits

BACKLOG = 4096
IDLE_SECONDS = 900
"""How long an idle connection stays open: longer than at a load balancer, which would reuse a closed one."""
CLOSE_SECONDS = 0.2
LAST_ACCEPT_MILLISECONDS = 200
DESCRIPTORS = 1 << 20
MACOS_DESCRIPTORS = 10240
HEADER_BYTES = 32 * 1024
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


def _redact(record: logging.LogRecord) -> bool:
    """A log filter. aiohttp's parser errors quote the offending line, which may hold a token."""
    problem = record.exc_info[1] if record.exc_info else None
    if isinstance(problem, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args = "Refused a malformed HTTP request (%s)", (type(problem).__name__,)
        record.exc_info = None
        record.levelno = min(record.levelno, logging.WARNING)
        record.levelname = logging.getLevelName(record.levelno)
    return True


_server_log = logging.getLogger("eragate.http")
_server_log.addFilter(_redact)


class HttpListener:
    """A running aiohttp server, and the address that it is bound to."""

    def __init__(self, runner: web.AppRunner, server: asyncio.Server, address: Address, secure: bool) -> None:
        self._runner = runner
        self._server = server
        self.address = address
        self.url = f"{'https' if secure else 'http'}://{address}"

    async def stop_accepting(self) -> None:
        """Closing a port resets the connections in its queue, so let the loop accept those first."""
        if not self._server.sockets:
            return
        with selectors.DefaultSelector() as queues:
            for port in self._server.sockets:
                queues.register(port.fileno(), selectors.EVENT_READ)
            for _ in range(LAST_ACCEPT_MILLISECONDS):
                await asyncio.sleep(0.001)
                if not queues.select(0):
                    break
            self._server.close()

    async def close(self) -> None:
        """Cut every connection that is still open. Drain before calling this."""
        self._server.close()
        await self._runner.cleanup()


def to_router(router: Handler, request: web.Request) -> Awaitable[web.StreamResponse]:
    # aiohttp's own refusal quotes the value, and fails on one that is not UTF-8.
    if request.headers.get("Expect", "100-continue").lower() != "100-continue":
        raise web.HTTPExpectationFailed(text="Expect takes only 100-continue\n")
    return router(request)


async def listen(
    app: web.Application,
    address: Address,
    setting: str,
    tls: ssl.SSLContext | None,
    reuse_port: bool = False,
    shortcut: Shortcut = to_router,
    connections: OpenConnections | None = None,
) -> HttpListener:
    """Serve `app`. `setting` names the flag that chose `address`, for the error if it cannot be bound."""
    connections = connections or OpenConnections(Limits, raise_descriptor_limit())
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=CLOSE_SECONDS)
    await runner.setup()
    assert runner.server
    put_before_router(runner.server, shortcut)
    loop = asyncio.get_running_loop()
    connect = partial(
        HttpConnection,
        connections,
        runner.server,
        loop=loop,
        auto_decompress=False,
        access_log=None,
        logger=_server_log,
        max_field_size=HEADER_BYTES,
        max_line_size=HEADER_BYTES,
        keepalive_timeout=IDLE_SECONDS,
    )
    try:
        server = await loop.create_server(
            connect,
            *address,
            ssl=tls,
            ssl_handshake_timeout=connections.limits().client_seconds if tls else None,
            backlog=BACKLOG,
            reuse_port=reuse_port,
        )
    except OSError as problem:
        await runner.cleanup()
        reason = "the port is already in use" if problem.errno == errno.EADDRINUSE else problem.strerror
        raise CannotRun(f"Cannot listen on {address}: {reason}. Choose another with --{setting}.") from None
    port = server.sockets[0].getsockname()[1]
    return HttpListener(runner, server, Address(address.host, port), tls is not None)


def raise_descriptor_limit() -> int:
    """Each stream takes a descriptor, and the usual soft limit is 1,024. Gives the limit now in force."""
    if sys.platform == "win32":
        return DESCRIPTORS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MACOS_DESCRIPTORS if sys.platform == "darwin" else DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft if soft >= 0 else DESCRIPTORS
