"""One client's way to a server, with a record of all that crosses it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from itertools import cycle
from typing import Any, cast

import aiohttp
from msgspec import UNSET, Struct
from yarl import URL

from gateway.protocol.jsonrpc import Message, encode
from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.child import Command
from gateway.upstream.connection import Connection
from gateway.upstream.identity import Renewal

DAY_SECONDS = 86_400
LIMITS = Limits(server_seconds=DAY_SECONDS)
"""The command's own `--seconds` is the limit that counts."""


class ArmTarget(Struct):
    """Where an arm connects, and with which protocol version and headers."""

    description: str
    url: str = ""
    version: str | None = None
    headers: Mapping[str, str] = {}
    command: Command | None = None
    """A server on stdio, in place of the URL."""
    way: str = "directly"
    """How the server is reached, for the report."""
    rtt_seconds: float = 0
    replica: str = ""
    """The URL of a second copy of the server."""
    restart: Callable[[], Awaitable[None]] | None = None
    """Restarts the server at the URL, if `compare` has started it."""


class Crossing(Struct):
    """One message that was sent or received, with its size."""

    sent: bool
    message: Message
    size: int


class Traffic(Struct):
    """The HTTP exchanges, bytes and messages that crossed a `Wire` in some span of time."""

    exchanges: int = 0
    size: int = 0
    """Start lines, headers and bodies, both ways; not chunk framing or TLS."""
    crossings: list[Crossing] = []


class Wire:
    """Records and delays one client's traffic. The client shows it messages, and its connections HTTP.

    A round trip's whole delay lies on the way out, which to the client is the same as half on each way.
    """

    def __init__(self, target: ArmTarget, alternates: bool = False) -> None:
        """`alternates`: every second request goes to the target's replica."""
        self.target = target
        self.alternates = alternates
        self._sockets: set[asyncio.Transport] = set()
        self._traffic = Traffic()
        self._counted: dict[aiohttp.StreamReader, int] = {}
        """How much has been counted of each body that may still grow."""

    async def send(self, message: Message) -> None:
        self.cross(True, message)
        # On stdio nothing acknowledges a notification, so the client loses no time over one.
        if self.target.command and self.target.rtt_seconds and message.id is not UNSET:
            await asyncio.sleep(self.target.rtt_seconds)

    def cross(self, sent: bool, message: Message) -> None:
        crossing = Crossing(sent, message, len(encode(message)))
        self._traffic.crossings.append(crossing)
        if self.target.command:
            self._traffic.size += crossing.size + len("\n")

    async def begin_exchange(self, socket: asyncio.Transport, is_tls: bool) -> None:
        """A new connection costs one more round trip for TCP, and another for TLS 1.3."""
        self._traffic.exchanges += 1
        trips = 1 if socket in self._sockets else 2 + is_tls
        self._sockets.add(socket)
        if self.target.rtt_seconds:
            await asyncio.sleep(trips * self.target.rtt_seconds)

    def drop_connections(self) -> None:
        while self._sockets:
            self._sockets.pop().abort()

    def count(self, body: bytes | None, reply: aiohttp.ClientResponse) -> None:
        request = reply.request_info
        self._traffic.size += (
            _size_of_head(f"{request.method} {request.url.raw_path_qs} HTTP/1.1", request.headers.items())
            + len(body or b"")
            + _size_of_head(f"HTTP/1.1 {reply.status} {reply.reason}", reply.raw_headers)
        )
        self._counted[reply.content] = 0

    def take_traffic(self) -> Traffic:
        """The traffic since the last call of this method."""
        taken, self._traffic = self._traffic, Traffic()
        taken.size += sum(body.total_bytes - counted for body, counted in self._counted.items())
        self._counted = {body: body.total_bytes for body in self._counted if not body.is_eof()}
        return taken


class WireConnection(Connection):
    """The gateway's own connections to a URL, which show a wire each of their exchanges."""

    def __init__(self, wire: Wire, url: str, is_twin: bool = False) -> None:
        super().__init__(UpstreamSettings(url=url, headers=dict(wire.target.headers)), LIMITS, False)
        self.wire = wire
        self._twin = (
            WireConnection(wire, _twin_of(url, wire.target), True)
            if wire.alternates and not is_twin
            else None
        )
        self._turns = cycle((None, self._twin))

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Each exchange, a redirect too, begins by taking a connection from the pool."""
        session = super()._session
        assert session.connector
        take_from_pool = session.connector.connect

        async def connect(request: aiohttp.ClientRequest, *others: Any, **named: Any) -> Any:
            connection = await take_from_pool(request, *others, **named)
            try:
                await self.wire.begin_exchange(
                    cast(asyncio.Transport, connection.transport), request.is_ssl()
                )
            except BaseException:
                connection.close()
                raise
            return connection

        session.connector.connect = connect  # type: ignore[method-assign, assignment]
        return session

    async def send(
        self, method: str, headers: Mapping[str, str], body: bytes | None, renewal: Renewal | None = None
    ) -> aiohttp.ClientResponse:
        if twin := next(self._turns):
            return await twin.send(method, headers, body, renewal)
        reply = await super().send(method, headers, body, renewal)
        self.wire.count(body, reply)
        return reply

    async def close(self) -> None:
        if self._twin:
            await self._twin.close()
        await super().close()


def _twin_of(url: str, target: ArmTarget) -> str:
    """The same place at the other replica. On HTTP+SSE, either of them may have named an endpoint."""
    if url == target.url:
        return target.replica
    other = target.replica if URL(url).origin() == URL(target.url).origin() else target.url
    return str(URL(other).join(URL(url).relative()))


def _size_of_head(start: str, headers: Iterable[tuple[Any, Any]]) -> int:
    return len(f"{start}\r\n\r\n") + sum(len(name) + len(value) + len(": \r\n") for name, value in headers)
