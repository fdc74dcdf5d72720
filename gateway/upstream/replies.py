"""A server's HTTP reply, which is one JSON body or a stream of events (basic/transports/streamable-http)."""

import asyncio
from collections.abc import Callable

from aiohttp import ClientResponse

from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM
from gateway.shares.budget import SMALL_BYTES, UNCOUNTED, Account
from gateway.upstream.intake import Intake
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.wire import TooLarge

PARSED_BYTES = 16 * 1024
"""How much of a stream is parsed at a time."""
READS_AT_ONCE = 32
"""After this many chunks and events, others are served: awaiting what has arrived lets nobody run."""


def is_event_stream(reply: ClientResponse) -> bool:
    return reply.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


def arrived_body(reply: ClientResponse, limit: int) -> bytes | None:
    """The body of a small JSON reply that has arrived whole, as most do. Others need a `ReplyReader`."""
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

    A message past `limit` bytes raises `TooLarge`. `silence` is paused while the caller handles an event,
    and `count` is told the size of each chunk. An async generator would cost a task to close it early.
    """

    __slots__ = ("_content", "_count", "_events", "_intake", "_limit", "_parser", "_reads", "_silence")

    def __init__(
        self,
        reply: ClientResponse,
        limit: int,
        silence: SilenceLimit | None = None,
        count: Callable[[int], None] | None = None,
        account: Account = UNCOUNTED,
    ) -> None:
        self._content = reply.content
        self._limit = limit
        self._silence = silence
        self._count = count
        self._intake = Intake(account, silence)
        self._reads = 0
        self._parser = sse.Parser(limit) if is_event_stream(reply) else None
        self._events: list[sse.Event] | None = None
        """What is left of the last chunk, in reverse order. None before the first chunk."""

    def __aiter__(self) -> "ReplyReader":
        return self

    async def __anext__(self) -> sse.Event:
        if self._events is None and self._parser is None:
            self._events = [sse.Event(await self._read_body())]
        while not self._events:
            self._intake.pass_on()
            if self._silence and self._events is not None:
                self._silence.restart()
            await self._give_way()
            if self._parser is None or not (chunk := await self._content.read(PARSED_BYTES)):
                raise StopAsyncIteration
            self._events = self._events_in(chunk, self._parser)
            if self._intake.note(chunk, bool(self._events)):
                await self._intake.make_room()
        if self._silence:
            self._silence.pause()
        await self._give_way()
        return self._events.pop()

    async def _read_body(self) -> bytes:
        chunks, size = [], 0
        while chunk := await self._content.readany():
            if self._count:
                self._count(len(chunk))
            chunks.append(chunk)
            if (size := size + len(chunk)) > self._limit:
                raise TooLarge(self._limit)
            if self._silence:
                self._silence.restart()
            if self._intake.note(chunk, ends_message=False):
                await self._intake.make_room()
            await self._give_way()
        return b"".join(chunks)

    async def _give_way(self) -> None:
        self._reads += 1
        if self._reads % READS_AT_ONCE == 0:
            await asyncio.sleep(0)

    def _events_in(self, chunk: bytes, parser: sse.Parser) -> list[sse.Event]:
        if self._count:
            self._count(len(chunk))
        try:
            return parser.feed(chunk)[::-1]
        except sse.EventTooLarge:
            raise TooLarge(self._limit) from None
