"""A server's HTTP reply, which is one JSON body or a stream of events (basic/transports/streamable-http)."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import ClientResponse

from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM
from gateway.quota import SMALL_BYTES, UNCOUNTED, Account, described
from gateway.upstream.seam import OutcomeUnknown
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.wire import TooLarge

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

    __slots__ = (
        "_account",
        "_content",
        "_count",
        "_events",
        "_held_before",
        "_limit",
        "_parser",
        "_reads",
        "_silence",
        "_size",
    )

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
            self._events = self._events_in(chunk, self._parser)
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
            if self._count:
                self._count(len(chunk))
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

    def _events_in(self, chunk: bytes, parser: sse.Parser) -> list[sse.Event]:
        if self._count:
            self._count(len(chunk))
        try:
            return parser.feed(chunk)[::-1]
        except sse.EventTooLarge:
            raise TooLarge(self._limit) from None
