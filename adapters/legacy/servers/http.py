"""LEGACY: a server at a URL, on Streamable HTTP or HTTP+SSE (2025-11-25, basic/transports)."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.cookies import Morsel

from aiohttp import ClientResponse
from yarl import URL

from adapters.legacy.servers.access import HttpAccess
from adapters.legacy.servers.held import Dispatcher, HeldLink, Pipe
from adapters.legacy.servers.link import (
    Cursor,
    Deliver,
    Link,
    ServerSession,
    SessionLost,
    discard,
    is_question,
    own_request,
)
from adapters.legacy.settings import LegacyLimits
from gateway.large_messages import read_message
from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON, SESSION_HEADER, VERSION_HEADER
from gateway.protocol.jsonrpc import Message, Response, encode
from gateway.protocol.reading import Malformed, decode_all
from gateway.settings.models import Limits
from gateway.upstream.connection import no_response_fault, with_wait
from gateway.upstream.http import is_event_stream
from gateway.upstream.seam import Caller, NotSent, OutcomeUnknown, UpstreamFault
from gateway.upstream.wire import SilenceLimit, TooLarge, is_response_to, without_secrets

log = logging.getLogger("eragate")


_NO_SESSION = re.compile(rb"session|not initiali[sz]ed", re.IGNORECASE)
_ONLY_MODERN = re.compile(rb"-3202[02]\b|modelcontextprotocol\\?/protocolVersion")
"""How a server that has since been ported refuses a request of the old era."""
_REFUSAL_BYTES = 4096
COOKIE_BYTES = 8192
"""The most that one session keeps of cookies, names and values together."""


async def messages_in(event: sse.Event) -> list[Message]:
    if event.name == "message" and event.data:
        with suppress(Malformed):
            found = await read_message(decode_all, event.data)
            return [without_secrets(message) for message, _ in found]
    return []


def opened_stream(reply: ClientResponse) -> bool:
    return reply.status == 200 and is_event_stream(reply)


class StreamableLink:
    """The `Link` to a server on Streamable HTTP. It keeps nothing of a session."""

    has_children = is_full = False

    def __init__(self, access: HttpAccess, limits: Limits) -> None:
        self._access = access
        self._limits = limits

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        remote = ServerSession()
        return await self.request(remote, caller, initialize, discard), remote

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        async with SilenceLimit(self._limits.server_seconds) as silence:
            inbox = _Inbox(caller, Cursor(), deliver, request, silence)
            try:
                async with self._send("POST", remote, caller, encode(request)) as reply:
                    if request.method == "initialize":
                        keep_cookies(remote.cookies, reply)
                        remote.id = reply.headers.get(SESSION_HEADER)
                    else:
                        await self._check_session(reply, remote, caller)
                    if response := await inbox.read(self._access.events(reply, silence, caller.account)):
                        return Response(response.result, with_wait(response.error, reply))
                    if is_event_stream(reply):
                        raise no_response_fault(reply, "a stream that ended before its response")
                    raise no_response_fault(reply)
            except (NotSent, OutcomeUnknown) as fault:
                if inbox.cursor.event_id is None or isinstance(fault, TooLarge):
                    raise
            return await self._resume(remote, caller, inbox)

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        async with (
            SilenceLimit(self._limits.server_seconds),
            self._send("POST", remote, caller, encode(message)) as reply,
        ):
            await self._check_session(reply, remote, caller)
            if reply.status >= 500:
                raise no_response_fault(reply, "an error")

    async def listen(
        self, remote: ServerSession, caller: Caller, cursor: Cursor, deliver: Deliver, opened: asyncio.Event
    ) -> None:
        try:
            async with self._send("GET", remote, caller, None, cursor.event_id) as reply:
                if not opened_stream(reply):
                    # A 404 may mean no more than that the server has no route for GET.
                    if reply.status in (400, 404) and remote.id and await self._is_lost(remote, caller):
                        raise SessionLost
                    raise no_response_fault(reply, "no stream")
                opened.set()
                await _Inbox(caller, cursor, deliver).read(self._access.events(reply, None, caller.account))
        except OutcomeUnknown as fault:
            if fault.status is None:
                log.info("A relayed session's stream from its server broke: %s", fault)
            raise

    async def try_credentials(self, caller: Caller) -> None:
        async with (
            SilenceLimit(self._limits.server_seconds),
            self._send("POST", ServerSession(), caller, encode(own_request("ping"))) as reply,
        ):
            if reply.status == 429 or reply.status >= 500:
                raise no_response_fault(reply, "an error")

    async def end(self, remote: ServerSession, caller: Caller) -> None:
        if remote.id:
            async with SilenceLimit(self._limits.server_seconds), self._send("DELETE", remote, caller, None):
                pass

    async def close(self) -> None:
        await self._access.close()

    async def _check_session(self, reply: ClientResponse, remote: ServerSession, caller: Caller) -> None:
        keep_cookies(remote.cookies, reply)
        if (remote.id and reply.status == 404) or (
            reply.status == 400 and await self._is_lost(remote, caller)
        ):
            raise SessionLost

    async def _is_lost(self, remote: ServerSession, caller: Caller) -> bool:
        """Tell by a ping whether the session is lost: many servers give that the 400 of a bad request."""
        with suppress(UpstreamFault):
            async with (
                SilenceLimit(self._limits.server_seconds),
                self._send("POST", remote, caller, encode(own_request("ping"))) as reply,
            ):
                if reply.status == 400:
                    refusal = await reply.content.read(_REFUSAL_BYTES)
                    return bool(_ONLY_MODERN.search(refusal) or (remote.id and _NO_SESSION.search(refusal)))
                return bool(remote.id) and reply.status == 404
        return False

    async def _resume(self, remote: ServerSession, caller: Caller, inbox: "_Inbox") -> Response:
        """Poll for the response. A server may end a call's stream on purpose, and expect this."""
        cursor = inbox.cursor
        while cursor.failures < self._limits.attempts:
            await cursor.pause()
            try:
                async with self._send("GET", remote, caller, None, cursor.event_id) as reply:
                    cursor.failures = 0 if opened_stream(reply) else cursor.failures + 1
                    events = self._access.events(reply, inbox.silence, caller.account)
                    if opened_stream(reply) and (response := await inbox.read(events)):
                        return response
            except UpstreamFault:
                cursor.failures += 1
        raise OutcomeUnknown("The server's stream broke off, and could not be resumed")

    def _send(
        self, verb: str, remote: ServerSession, caller: Caller, body: bytes | None, after: str | None = None
    ) -> AbstractAsyncContextManager[ClientResponse]:
        headers = self._access.headers_for(caller)
        headers["Accept"] = EVENT_STREAM if verb == "GET" else f"{JSON}, {EVENT_STREAM}"
        if body:
            headers["Content-Type"] = JSON
        if remote.protocol:
            headers[VERSION_HEADER] = remote.protocol
        if remote.id:
            headers[SESSION_HEADER] = remote.id
        if after:
            headers["Last-Event-ID"] = after
        add_cookies(headers, remote.cookies)
        return self._access.request(verb, headers, body)


@dataclass(slots=True)
class _Inbox:
    """Sorts what a legacy server sends for one request, or on a session's own stream, across resumptions."""

    caller: Caller
    cursor: Cursor
    deliver: Deliver
    request: Message | None = None
    silence: SilenceLimit | None = None

    async def read(self, events: AsyncIterator[sse.Event]) -> Response | None:
        """Deliver a reply's messages, up to the request's response if it holds that."""
        async for event in events:
            if event.name == "endpoint" and self.request and self.request.method == "initialize":
                # Some such servers take any request for the GET that opens a stream, which never ends.
                raise NotSent("The server answered initialize with the endpoint event of HTTP+SSE", 200)
            self.cursor.event_id = event.id or self.cursor.event_id
            if event.retry_ms is not None:
                self.cursor.retry_seconds = event.retry_ms / 1000
            for message in await messages_in(event):
                if message.method is not None:
                    if self.silence and is_question(message):
                        self.silence.lift()  # The server may be waiting for a person.
                    await self.deliver(message)
                elif self.request and is_response_to(message, self.request.id):
                    return Response(message.result, message.error)
        return None


def add_cookies(headers: dict[str, str], cookies: Mapping[str, str]) -> None:
    """Put a session's cookies in `headers`, after any that the settings give or forward."""
    if cookies:
        given = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
        headers["Cookie"] = "; ".join([*given, *(f"{name}={value}" for name, value in cookies.items())])


def keep_cookies(cookies: dict[str, str], reply: ClientResponse) -> None:
    """Update a session's cookies, with which a balancer keeps it on one replica of its server.

    They go to the store, so one that repeats the token is left out. A session talks to one URL and is
    short-lived, so `Domain`, `Path` and a future expiry are not kept.
    """
    token = reply.request_info.headers.get("Authorization", "").rpartition(" ")[2]
    for name, cookie in reply.cookies.items():
        cookies.pop(name, None)
        value = cookie.coded_value
        size = sum(len(key) + len(kept) for key, kept in [*cookies.items(), (name, value)])
        is_secret = bool(token) and token in cookie.value
        if size <= COOKIE_BYTES and value.isprintable() and not is_secret and not _has_expired(cookie):
            cookies[name] = value


def _has_expired(cookie: Morsel[str]) -> bool:
    """RFC 6265, 5.3: `Max-Age` comes before `Expires`."""
    if age := cookie["max-age"]:
        return bool(age.startswith("-") or not age.strip("0"))
    from http.cookiejar import http2time  # type: ignore[attr-defined]

    expiry = http2time(cookie["expires"])
    return expiry is not None and bool(expiry <= time.time())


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
    access: HttpAccess, seconds: float, caller: Caller, dispatcher: Dispatcher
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
        yield _StreamPipe(endpoint, cookies, events, dispatcher)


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
    dispatcher: Dispatcher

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
                self.dispatcher.take(message, event.data)
        return "The server closed the session's stream"
