"""LEGACY: the stream on which a client hears unsolicited messages: its GET, or its connection."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from typing import Any

from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.sessions.runtime import Runtime
from gateway.upstream.listens import Watch

log = logging.getLogger("eragate")


class Feed:
    """One spell in which a backend listens to a server for a client's own stream."""

    def __init__(self, source: object, follows_gap: bool) -> None:
        self.source = source
        """What the backend listens to, and as whom. When that changes, another feed takes over."""
        self.follows_gap = follows_gap
        """The session was fed before, so changes may have gone untold."""
        self.opened = asyncio.Event()
        """Set once the backend is listening. Calls wait for it, so that the client hears of their changes."""
        self.watch: Watch | None = None
        """The session's subscriptions, if the server is a modern one."""


class OwnStream:
    """The writing end of a client's own stream, and the feed that fills it."""

    def __init__(self, runtime: Runtime, channel: ReplyChannel) -> None:
        self.id = secrets.token_hex(8)
        self.feed: Feed | None = None
        self.server_event_id: str | None = None
        """How far a legacy server's stream has been read, which is where the next feed resumes it."""
        self._runtime = runtime
        self._channel = channel
        self._pending: dict[bytes, None] = {}
        self._writer: asyncio.Task[None] | None = None
        self._feeding: asyncio.Task[None] | None = None

    async def send(self, message: bytes) -> None:
        await self._channel.send([(None, message)])

    def post(self, message: bytes) -> None:
        """Send without waiting. Equal notifications that a slow reader has yet to get are merged."""
        if len(self._pending) >= self._runtime.settings().limits.replay_events:
            log.warning("Dropped a notification: a client is behind by limits.replay_events")
            return
        self._pending[message] = None
        self._writer = self._writer or self._runtime.spawn(self._write())

    def start_feed(self, feed: Feed, listening: Coroutine[Any, Any, None]) -> None:
        self.stop_feed()
        self.feed, self._feeding = feed, self._runtime.spawn(listening)
        self._feeding.add_done_callback(lambda _: feed.opened.set())

    def stop_feed(self) -> None:
        if self._feeding:
            self._feeding.cancel()
        self.feed = self._feeding = None

    async def until_fed(self) -> None:
        while self.feed and not self.feed.opened.is_set():
            await self.feed.opened.wait()

    async def _write(self) -> None:
        while self._pending:
            pending, self._pending = self._pending, {}
            await self._channel.send([(None, message) for message in pending])
        self._writer = None
