"""LEGACY: a server at a URL, on either transport (2025-11-25, basic/transports, Backwards Compatibility)."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from yarl import URL

from adapters.legacy.servers.access import HttpAccess
from adapters.legacy.servers.held import HeldLink
from adapters.legacy.servers.http import StreamableLink, add_cookies, keep_cookies, messages_in, opened_stream
from adapters.legacy.servers.link import Cursor, Deliver, Link, ServerSession, SessionLost
from adapters.legacy.servers.pipe import Pipe, Receiver
from adapters.legacy.settings import LegacyLimits
from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON
from gateway.protocol.jsonrpc import Message, Response
from gateway.upstream.connection import no_response_fault
from gateway.upstream.seam import Caller, NotSent


class UrlLink:
    """The `Link` to a URL. Without a `transport`, a new session tries Streamable HTTP, and then HTTP+SSE."""

    has_children = is_full = False

    def __init__(self, access: HttpAccess, limits: LegacyLimits, transport: str | None = None) -> None:
        self._transport = transport
        self._streamable = StreamableLink(access, limits)
        self._held = HeldLink(partial(open_stream, access, limits.connect_seconds), limits)

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        if self._transport == "sse":
            return await self._held.open(caller, initialize)
        try:
            return await self._streamable.open(caller, initialize)
        except NotSent as refusal:
            if self._transport or refusal.status not in (200, 400, 404, 405):
                raise
            try:
                return await self._held.open(caller, initialize)
            except NoEndpoint:
                raise refusal from None

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        return await self._link_of(remote).request(remote, caller, request, deliver, can_ask)

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        await self._link_of(remote).tell(remote, caller, message)

    async def listen(
        self, remote: ServerSession, caller: Caller, cursor: Cursor, deliver: Deliver, opened: asyncio.Event
    ) -> None:
        await self._link_of(remote).listen(remote, caller, cursor, deliver, opened)

    async def try_credentials(self, caller: Caller) -> None:
        await self._streamable.try_credentials(caller)

    async def end(self, remote: ServerSession, caller: Caller) -> None:
        await self._link_of(remote).end(remote, caller)

    async def close(self) -> None:
        await self._held.close()
        await self._streamable.close()

    def _link_of(self, remote: ServerSession) -> Link:
        return self._held if remote.is_held else self._streamable


class NoEndpoint(NotSent):
    """The URL opens no stream that begins by naming an endpoint, so it does not speak HTTP+SSE."""


@asynccontextmanager
async def open_stream(
    access: HttpAccess, seconds: float, caller: Caller, receiver: Receiver
) -> AsyncIterator[Pipe]:
    """An HTTP+SSE connection as a pipe (2024-11-05). The server has `seconds` to name its endpoint."""
    headers = access.headers_for(caller) | {"Accept": EVENT_STREAM}
    cookies: dict[str, str] = {}
    async with AsyncExitStack() as opened:
        first = None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                reply = await opened.enter_async_context(access.request("GET", headers))
                keep_cookies(cookies, reply)
                events = access.events(reply, None)
                first = await anext(events, None) if opened_stream(reply) else None
                while first and not first.data:
                    first = await anext(events, None)
        if first is None or first.name != "endpoint":
            raise NoEndpoint("The server names no HTTP+SSE endpoint")
        endpoint = await opened.enter_async_context(access.at(_endpoint(reply.url, first.data)))
        yield _StreamPipe(endpoint, cookies, events, receiver)


def _endpoint(stream: URL, named: bytes) -> str:
    """The URL for messages that the server named. It gets credentials, so it must be on the same origin."""
    with suppress(ValueError):
        endpoint = stream.join(URL(named.decode().strip()))
        if (endpoint.scheme, endpoint.host, endpoint.port) == (stream.scheme, stream.host, stream.port):
            return str(endpoint.with_user(None))
    raise NotSent("The server's HTTP+SSE endpoint is not on the origin of its URL, so nothing is sent there")


@dataclass(slots=True)
class _StreamPipe:
    """One open stream and its endpoint, as a `Pipe`."""

    endpoint: HttpAccess
    cookies: dict[str, str]
    events: AsyncIterator[sse.Event]
    receiver: Receiver

    async def send(self, caller: Caller, message: bytes) -> None:
        headers = self.endpoint.headers_for(caller) | {"Content-Type": JSON}
        add_cookies(headers, self.cookies)
        async with self.endpoint.request("POST", headers, message) as reply:
            keep_cookies(self.cookies, reply)
            if reply.status == 404:
                raise SessionLost
            if reply.status >= 300:
                raise no_response_fault(reply, "a refusal of the message")

    async def read(self) -> str:
        async for event in self.events:
            for message in await messages_in(event):
                self.receiver.take(message, event.data)
        return "The server closed the session's stream"
