"""LEGACY: the stream on which a client hears unsolicited messages: its GET, or its connection."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine

from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.sessions.runtime import Runtime
from gateway.upstream.listens import Watch

log = logging.getLogger("eragate")

Fill = Callable[["OwnStream", "Feed"], Coroutine[None, None, None]]


class Feed:
    """A backend's listening to one server, for a client's own stream."""

    def __init__(
        self, source: object, follows_gap: bool, start: Callable[["Feed"], asyncio.Task[None]]
    ) -> None:
        self.source = source
        """What the backend listens to, and as whom. When that changes, another feed takes over."""
        self.follows_gap = follows_gap
        """The session was fed before, so changes may have gone untold."""
        self.opened = asyncio.Event()
        """Set once the backend is listening. Calls wait for it, so that the client hears of their changes."""
        self.watch: Watch | None = None
        """The session's subscriptions, if the server is a modern one."""
        self._listening = start(self)
        self._listening.add_done_callback(lambda _: self.opened.set())

    def stop(self) -> None:
        self._listening.cancel()


class OwnStream:
    """The writing end of a client's own stream, and the feed that fills it."""

    def __init__(self, runtime: Runtime, channel: ReplyChannel) -> None:
        self.id = secrets.token_hex(8)
        self.feed: Feed | None = None
        self.relayed_feed: Feed | None = None
        """That of a routed session's legacy side. It outlasts `feed`: a gap could lose a question."""
        self.server_event_id: str | None = None
        """How far a legacy server's stream has been read, which is where the next feed resumes it."""
        self._runtime = runtime
        self._channel = channel
        self._pending: dict[bytes, None] = {}
        self._writer: asyncio.Task[None] | None = None

    async def send(self, message: bytes) -> None:
        await self._channel.send([(None, message)])

    def post(self, message: bytes) -> None:
        """Send without waiting. Equal notifications that a slow reader has yet to get are merged."""
        if len(self._pending) >= self._runtime.settings().limits.replay_events:
            log.warning("Dropped a notification: a client is behind by limits.replay_events")
            return
        self._pending[message] = None
        self._writer = self._writer or self._runtime.spawn(self._write())

    def renewed(self, feed: Feed | None, source: object, follows_gap: bool, fill: Fill) -> Feed:
        """That feed if it listens to `source`, or else a new one in its place."""
        if feed and feed.source == source:
            return feed
        if feed:
            feed.stop()
        return Feed(source, follows_gap, lambda new: self._runtime.spawn(fill(self, new)))

    def stop_feeds(self) -> None:
        for feed in filter(None, (self.feed, self.relayed_feed)):
            feed.stop()
        self.feed = self.relayed_feed = None

    async def until_fed(self) -> None:
        while feed := next(
            (it for it in (self.feed, self.relayed_feed) if it and not it.opened.is_set()), None
        ):
            await feed.opened.wait()

    async def _write(self) -> None:
        while self._pending:
            pending, self._pending = self._pending, {}
            await self._channel.send([(None, message) for message in pending])
        self._writer = None
