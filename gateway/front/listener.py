"""An aiohttp server on one address, tuned for long streams and many connections."""

import asyncio
import contextlib
import errno
import logging
import selectors
import ssl
import sys
from functools import partial

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from gateway.aiohttp_internals import Shortcut, put_before_router
from gateway.front.connections import HttpConnection, OpenConnections
from gateway.settings.models import Address, CannotRun, Limits

BACKLOG = 4096
HEADER_BYTES = 32 * 1024
IDLE_SECONDS = 900
"""How long an idle connection stays open: longer than at a load balancer, which would reuse a closed one."""
CLOSE_SECONDS = 0.2
LAST_ACCEPT_MILLISECONDS = 200
DESCRIPTORS = 1 << 20
MACOS_DESCRIPTORS = 10240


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


async def listen(
    app: web.Application,
    address: Address,
    setting: str,
    tls: ssl.SSLContext | None,
    reuse_port: bool = False,
    shortcut: Shortcut | None = None,
    connections: OpenConnections | None = None,
) -> HttpListener:
    """Serve `app`. `setting` names the flag that chose `address`, for the error if it cannot be bound."""
    connections = connections or OpenConnections(Limits, raise_descriptor_limit())
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=CLOSE_SECONDS)
    await runner.setup()
    assert runner.server
    if shortcut:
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
