"""One client's way to a server, with a record of all that crosses it."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import aiohttp
from msgspec import Struct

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
    """Records one client's traffic. The client shows it the messages, and its connections the HTTP."""

    def __init__(self, target: ArmTarget) -> None:
        self.target = target
        self._traffic = Traffic()
        self._counted: dict[aiohttp.StreamReader, int] = {}
        """How much has been counted of each body that may still grow."""

    def cross(self, sent: bool, message: Message) -> None:
        crossing = Crossing(sent, message, len(encode(message)))
        self._traffic.crossings.append(crossing)
        if self.target.command:
            self._traffic.size += crossing.size + len("\n")

    def begin_exchange(self) -> None:
        self._traffic.exchanges += 1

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

    def __init__(self, wire: Wire, url: str) -> None:
        super().__init__(UpstreamSettings(url=url, headers=dict(wire.target.headers)), LIMITS, False)
        self.wire = wire

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Each exchange, a redirect too, begins by taking a connection from the pool."""
        session = super()._session
        assert session.connector
        take_from_pool = session.connector.connect

        async def connect(request: aiohttp.ClientRequest, *others: Any, **named: Any) -> Any:
            connection = await take_from_pool(request, *others, **named)
            self.wire.begin_exchange()
            return connection

        session.connector.connect = connect  # type: ignore[method-assign, assignment]
        return session

    async def send(
        self, method: str, headers: Mapping[str, str], body: bytes | None, renewal: Renewal | None = None
    ) -> aiohttp.ClientResponse:
        reply = await super().send(method, headers, body, renewal)
        self.wire.count(body, reply)
        return reply


def _size_of_head(start: str, headers: Iterable[tuple[Any, Any]]) -> int:
    return len(f"{start}\r\n\r\n") + sum(len(name) + len(value) + len(": \r\n") for name, value in headers)
