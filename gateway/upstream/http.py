"""A modern server over Streamable HTTP: one POST a request (2026-07-28, basic/transports/streamable-http)."""

import asyncio
import logging
from itertools import count

from aiohttp import ClientResponse

from gateway.large_messages import read_message
from gateway.protocol import sse
from gateway.protocol.envelope import ACKNOWLEDGED, LISTEN, MODERN_VERSION, PROTOCOL_VERSION
from gateway.protocol.errors import RpcError
from gateway.protocol.headers import (
    EVENT_STREAM,
    JSON,
    METHOD_HEADER,
    NAME_HEADER,
    NAMED_BY,
    VERSION_HEADER,
    encode_value,
)
from gateway.protocol.jsonrpc import Response, field
from gateway.protocol.reading import Malformed, decode
from gateway.quota import SMALL_BYTES, Account, described
from gateway.settings.models import Limits
from gateway.upstream.connection import Connection, no_response_fault, with_wait
from gateway.upstream.seam import Notify, OutcomeUnknown, Request
from gateway.upstream.wire import (
    SilenceLimit,
    TooLarge,
    add_trace_headers,
    encode_outgoing,
    is_response_to,
    read_incoming,
    without_secrets,
)

log = logging.getLogger("eragate")

ROOM_SECONDS = 600
"""How long a message waits for room in `limits.buffer_bytes`."""
PARSED_BYTES = 16 * 1024
"""How much of a stream is parsed at a time."""
READS_AT_ONCE = 32
"""After this many chunks and events, others are served: awaiting what has arrived lets nobody run."""


def is_event_stream(reply: ClientResponse) -> bool:
    return reply.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


def arrived_body(reply: ClientResponse, limit: int) -> bytes | None:
    """The body of a small JSON reply that has arrived whole, as most do. `ReplyReader` adds 5% to a call."""
    content = reply.content
    if (
        not content.is_eof()
        or content.total_bytes >= SMALL_BYTES
        or content.exception()
        or is_event_stream(reply)
    ):
        return None
    if len(body := content.read_nowait()) > limit:
        raise TooLarge(limit)
    return body


class ReplyReader:
    """Iterates over the events of a reply. A body that is no stream counts as one `message` event.

    A message past `limit` bytes raises `TooLarge`. `silence` is paused while the caller handles an event.
    An async generator would cost a task to close it early.
    """

    def __init__(
        self, reply: ClientResponse, limit: int, silence: SilenceLimit | None, account: Account
    ) -> None:
        self._content = reply.content
        self._limit = limit
        self._silence = silence
        self._account = account
        self._size = 0
        """How much has come of the message that a stream is bringing."""
        self._held_before: int | None = None
        """What the task held before that message, once it is large enough to count."""
        self._reads = 0
        self._parser = sse.Parser(limit) if is_event_stream(reply) else None
        self._events: list[sse.Event] | None = None
        """What is left of the last chunk, in reverse order. None before the first chunk."""

    def __aiter__(self) -> "ReplyReader":
        return self

    async def __anext__(self) -> sse.Event:
        if self._events is None and self._parser is None:
            self._events = [sse.Event(await self._read_body())]
        if not self._events:
            self._give_back()
        while not self._events:
            if self._silence and self._events is not None:
                self._silence.restart()
            await self._give_way()
            if self._parser is None or not (chunk := await self._content.read(PARSED_BYTES)):
                raise StopAsyncIteration
            try:
                self._events = self._parser.feed(chunk)[::-1]
            except sse.EventTooLarge:
                raise TooLarge(self._limit) from None
            self._size += len(chunk)
            if self._size >= SMALL_BYTES:
                await self._make_room(self._size)
            elif chunk.endswith((b"\n\n", b"\n\r\n")):
                self._size = 0  # Keep-alive comments must not add up.
        if self._silence:
            self._silence.pause()
        await self._give_way()
        return self._events.pop()

    async def _read_body(self) -> bytes:
        chunks, size = [], 0
        while chunk := await self._content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > self._limit:
                raise TooLarge(self._limit)
            if self._silence:
                self._silence.restart()
            if size >= SMALL_BYTES:
                await self._make_room(size)
            await self._give_way()
        return b"".join(chunks)

    async def _give_way(self) -> None:
        self._reads += 1
        if self._reads % READS_AT_ONCE == 0:
            await asyncio.sleep(0)

    async def _make_room(self, size: int) -> None:
        """Count the message towards its caller's quota. With no room for it, reading pauses."""
        hold, budget = self._account.hold(), self._account.budget
        if self._held_before is None:
            self._held_before = hold.size
        if hold.cover(size, may_pass=True):
            return
        largest = described(max(budget.held, key=budget.held.__getitem__, default=self._account.name))
        log.warning("%s, most of them for %s. Paused reading replies from a server", budget.refusal, largest)
        if self._silence:
            self._silence.pause()
        try:
            async with asyncio.timeout(ROOM_SECONDS):
                await hold.wait_to_cover(size)
        except TimeoutError:
            raise OutcomeUnknown(budget.refusal) from None
        if self._silence:
            self._silence.restart()

    def _give_back(self) -> None:
        """The reader has come for more, and so has dealt with the last message."""
        if self._held_before is not None:
            self._account.hold().shrink(self._held_before)
        self._size, self._held_before = 0, None


class HttpUpstream:
    """Sends each request to a modern server as one POST."""

    def __init__(self, connection: Connection, limits: Limits) -> None:
        self.connection = connection
        self._limit = limits.message_bytes
        self._server_seconds = limits.server_seconds
        self._ids = count(1)

    async def send(self, request: Request, notify: Notify) -> Response:
        try:
            headers = self._headers(request)
        except RpcError as problem:
            return Response(error=problem.error, status=400)
        id = next(self._ids)
        async with SilenceLimit(self._server_seconds) as silence:
            reply = await self.connection.send("POST", headers, encode_outgoing(request, id))
            if (body := arrived_body(reply, self._limit)) is not None:
                return await _response_in(reply, id, body)
            with self.connection.reading(reply):
                events = ReplyReader(reply, self._limit, silence, request.caller.account)
                if is_event_stream(reply):
                    return await _follow_stream(events, reply, id, request, notify, silence)
                return await _response_in(reply, id, (await anext(events)).data)

    async def close(self) -> None:
        await self.connection.close()

    def _headers(self, request: Request) -> dict[str, str]:
        headers = self.connection.headers_for(request.caller)
        headers |= {
            "Content-Type": JSON,
            "Accept": f"{JSON}, {EVENT_STREAM}",
            VERSION_HEADER: encode_value(field(request.meta, PROTOCOL_VERSION, str) or MODERN_VERSION),
            METHOD_HEADER: encode_value(request.method),
        }
        if (key := NAMED_BY.get(request.method)) and (name := field(request.params, key, str)) is not None:
            headers[NAME_HEADER] = encode_value(name)
        if request.param_headers:
            headers.update(request.param_headers)
        add_trace_headers(headers, request.meta)
        return headers


async def _response_in(reply: ClientResponse, id: int, body: bytes) -> Response:
    try:
        message = await read_message(decode, body)
    except Malformed as problem:
        raise no_response_fault(reply, _unreadable(problem, id) or "no JSON-RPC response") from None
    if not is_response_to(message, id):
        raise no_response_fault(reply)
    message = without_secrets(message)
    return Response(message.result, with_wait(message.error, reply), reply.status)


async def _follow_stream(
    events: ReplyReader,
    reply: ClientResponse,
    id: int,
    request: Request,
    notify: Notify,
    silence: SilenceLimit,
) -> Response:
    ending = "a stream that ended before its response"
    async for event in events:
        if event.name == "endpoint":  # The stream of an HTTP+SSE server, which never ends.
            raise no_response_fault(reply, "the endpoint event of HTTP+SSE")
        if event.name != "message" or not event.data:
            continue
        try:
            message = await read_message(decode, event.data)
        except Malformed as problem:
            ending = (
                _unreadable(problem, id)
                or "a stream that held something other than JSON-RPC, and no response"
            )
            continue
        if message.method is None and not is_response_to(message, id):
            continue
        item = read_incoming(request, without_secrets(message))
        if isinstance(item, Response):
            return Response(item.result, item.error, reply.status)
        if item:
            if item.method == ACKNOWLEDGED and request.method == LISTEN:
                silence.lift()
            await notify(item)
    raise no_response_fault(reply, ending)


def _unreadable(problem: Malformed, id: int) -> str | None:
    """Why a message cannot be used, if it is recognisably the response."""
    return f"no JSON-RPC response that can be read ({problem})" if problem.answers == id else None
