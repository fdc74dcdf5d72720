"""LEGACY: an HTTP+SSE connection as the pipe of one session (2024-11-05, basic/transports)."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from yarl import URL

from adapters.legacy.servers.access import HttpAccess
from adapters.legacy.servers.cookies import add_cookies, keep_cookies
from adapters.legacy.servers.http import messages_in, opened_stream
from adapters.legacy.servers.link import SessionLost
from adapters.legacy.servers.pipe import Pipe, Receiver
from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON
from gateway.upstream.connection import no_response_fault
from gateway.upstream.seam import Caller, NotSent


class NoEndpoint(NotSent):
    """The URL opens no stream that begins by naming an endpoint, so it does not speak HTTP+SSE."""


@asynccontextmanager
async def open_stream(
    access: HttpAccess, seconds: float, caller: Caller, receiver: Receiver
) -> AsyncIterator[Pipe]:
    """The server has `seconds` to name the endpoint for the session's messages."""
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
