"""One client's connection to a server, with a record of all that crosses it."""

import asyncio
import copy
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol, Self

import aiohttp
from msgspec import Struct

from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON
from gateway.protocol.jsonrpc import Fields, Message, Response, load
from gateway.protocol.reading import Malformed, decode
from gateway.settings.models import MIB, CannotRun
from gateway.upstream.replies import ReplyReader, is_event_stream
from gateway.upstream.seam import Caller, UpstreamFault
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.wire import TooLarge

POST_HEADERS = {"Content-Type": JSON, "Accept": f"{JSON}, {EVENT_STREAM}"}
MESSAGE_BYTES = 32 * MIB
_NESTING = 256
_LINGER_SECONDS = 0.2

Answer = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""Given the method and the params of a server's question, its result."""


class EitherEraClient(Protocol):
    """A client of either era. It makes one call at a time."""

    version: str

    async def open(self) -> None: ...

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response: ...

    async def close(self) -> None: ...


class WireFault(UpstreamFault, CannotRun):
    """A request got no answer, which ends the command unless a client knows another way."""


class NoMessage(WireFault):
    """The endpoint answered over HTTP, but not in JSON-RPC."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        status = reply.status
        super().__init__(f"it answered HTTP {status} ({reply.content_type}) without an MCP response", status)


class Crossing(Struct):
    """One message that was sent or received, with its size and time."""

    sent: bool
    message: Message
    size: int
    at: float


class Traffic(Struct):
    """The HTTP exchanges, bytes and messages that crossed a `Wire` in some span of time."""

    exchanges: int = 0
    size: int = 0
    """Start lines, headers and bodies, both ways; not chunk framing or TLS."""
    crossings: list[Crossing] = []


class Wire(ABC):
    """Carries one client's messages, and records their traffic."""

    def __init__(self, watch: Callable[[Crossing], None] | None = None) -> None:
        self._watch = watch
        self._traffic = Traffic()

    @abstractmethod
    async def post(self, headers: Mapping[str, str], body: bytes) -> Response:
        """Send a 2026-07-28 request, with these headers where the transport has any."""

    @abstractmethod
    async def close(self) -> None: ...

    def take_traffic(self) -> Traffic:
        """The traffic since the last call of this method."""
        traffic, taken = self._traffic, copy.copy(self._traffic)
        traffic.exchanges, traffic.size, traffic.crossings = 0, 0, []
        return taken

    def count(self, size: int) -> None:
        self._traffic.size += size

    def cross(self, sent: bool, data: bytes) -> Message:
        try:
            crossing = Crossing(sent, decode(data, _NESTING), len(data), time.perf_counter())
        except Malformed as problem:
            raise WireFault(f"it sent a broken message: {problem}") from None
        self._traffic.crossings.append(crossing)
        if self._watch:
            self._watch(crossing)
        return crossing.message


class HttpWire(Wire):
    """A wire of HTTP requests to one URL. It is also the `HttpAccess` of a legacy client."""

    def __init__(
        self, url: str, headers: Mapping[str, str], watch: Callable[[Crossing], None] | None = None
    ) -> None:
        super().__init__(watch)
        self.url = url
        self._headers = {"Accept-Encoding": "identity", **headers}
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())

    def headers_for(self, caller: Caller) -> dict[str, str]:
        return self._headers.copy()

    async def post(self, headers: Mapping[str, str], body: bytes) -> Response:
        async with self.request("POST", {**self._headers, **headers}, body) as reply:
            async for _, message in self._read(reply, None):
                if message and message.method is None:
                    return Response(message.result, message.error)
            raise NoMessage(reply)

    @asynccontextmanager
    async def at(self, url: str) -> AsyncIterator[Self]:
        other = copy.copy(self)  # It shares the connections and the record.
        other.url = url
        yield other

    @asynccontextmanager
    async def request(
        self, method: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._traffic.exchanges += 1
        if body is not None:
            self.cross(True, body)
        try:
            # A redirect would take the credentials elsewhere.
            async with self._http.request(
                method, self.url, headers=headers, data=body, allow_redirects=False
            ) as reply:
                self._traffic.size += len(body or b"") + _size_of_heads(reply)
                if reply.status in (401, 403):
                    raise WireFault(f"it refused the credentials (HTTP {reply.status}); see --token-env")
                if 300 <= reply.status < 400:
                    raise WireFault(f"it answered HTTP {reply.status}, a redirect: give the final URL")
                yield reply
                if not reply.content.at_eof():
                    # Reading to the end keeps the connection for the next call.
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_LINGER_SECONDS):
                            async for chunk in reply.content.iter_any():
                                self._traffic.size += len(chunk)
        except aiohttp.ClientError as problem:
            raise WireFault(f"the connection failed: {problem}") from None

    async def events(
        self, reply: aiohttp.ClientResponse, silence: SilenceLimit | None, account: object = None
    ) -> AsyncIterator[sse.Event]:
        async for event, _ in self._read(reply, silence):
            yield event

    async def close(self) -> None:
        await self._http.close()

    async def _read(
        self, reply: aiohttp.ClientResponse, silence: SilenceLimit | None
    ) -> AsyncIterator[tuple[sse.Event, Message | None]]:
        """Each event, with the message that it holds. An error page holds none."""
        if not is_event_stream(reply) and reply.content_type != JSON:
            return
        try:
            async for event in ReplyReader(reply, MESSAGE_BYTES, silence, self.count):
                is_message = event.name == "message" and event.data.strip()
                yield event, self.cross(False, event.data) if is_message else None
        except TooLarge:
            raise WireFault(f"it sent a message of more than {MESSAGE_BYTES // MIB} MiB") from None
        except WireFault:
            if reply.ok:
                raise


def opened(source: Fields | None) -> dict[str, Any]:
    return {name: load(value) for name, value in (source or {}).items()}


def _size_of_heads(reply: aiohttp.ClientResponse) -> int:
    def head(start: str, headers: Iterable[tuple[Any, Any]]) -> int:
        return len(f"{start}\r\n\r\n") + sum(
            len(name) + len(value) + len(": \r\n") for name, value in headers
        )

    request = reply.request_info
    sent = head(f"{request.method} {request.url.raw_path_qs} HTTP/1.1", request.headers.items())
    return sent + head(f"HTTP/1.1 {reply.status} {reply.reason}", reply.raw_headers)
