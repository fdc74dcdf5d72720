"""The listen streams of one authorization context, and who hears what from them.

An update may name a sub-resource, and does not say which subscribed URI it is for. So each URI has a stream
of its own, up to `limits.listen_streams`. Further URIs begin that way too, so that the server judges each
alone, and are then merged into one union stream, whose updates are routed by prefix. A merge opens the
union, closes the streams that it replaces, and tells their watchers to catch up, as after any break.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec

from gateway.background import BackgroundTasks, is_set_within
from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Notification, Response, fields, required
from gateway.settings.models import Limits
from gateway.upstream.listen_stream import (
    LIST_CHANGES,
    UPDATED,
    Deliver,
    ListenFailure,
    ListenFilter,
    ListenStream,
)
from gateway.upstream.retry import pause_after
from gateway.upstream.seam import Caller, Challenge, Notify, Request, Upstream

log = logging.getLogger("eragate")

ACKNOWLEDGE_SECONDS = 30
GATHER_SECONDS = 2
"""How long a merge waits for more URIs, unless one needs a stream. Each merge costs watchers a catch-up."""

Subject = str | frozenset[str]
"""A resource's URI, or kinds of list change."""
Invalidate = Callable[[Caller, str], None]


class Topic:
    """A subject, those who watch it, and the one stream that speaks for it."""

    __slots__ = ("failure", "missed", "settled", "stream", "subject", "watchers")

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.watchers: dict[object, Deliver] = {}
        self.stream: ListenStream | None = None
        self.settled = asyncio.Event()
        self.failure: ListenFailure | None = None
        self.missed = False
        """Whether the watchers must be told to catch up once the stream is live."""


class ListenGroup:
    """Opens, merges and closes the listen streams of one context, and routes what they carry."""

    caller: Caller
    meta: Fields

    def __init__(
        self, server: Upstream, invalidate: Invalidate, limits: Limits, tasks: BackgroundTasks
    ) -> None:
        self.topics: dict[Subject, Topic] = {}
        self.patience = min(limits.server_seconds, ACKNOWLEDGE_SECONDS)
        self.refusals = asyncio.Event()
        """Wakes its waiters each time that the server answers a listen with 401."""
        self._uri_lengths: Counter[int] = Counter()
        self._server = server
        self._invalidate = invalidate
        self._limit = limits.listen_streams
        self._tasks = tasks
        self._served: dict[ListenStream, set[Topic]] = {}
        """The topics that each stream speaks for."""
        self._own: set[ListenStream] = set()
        """The streams of single URIs, up to `limits.listen_streams`. These are never merged."""
        self._overflow: set[ListenStream] = set()
        """The streams of further URIs, and the unions that they are merged into."""
        self._queued: dict[Topic, None] = {}
        """The URIs that wait for a stream, oldest first."""
        self._has_queue = asyncio.Event()
        self._merging: asyncio.Task[None] | None = None

    def join(self, subject: Subject, watcher: object, deliver: Deliver) -> Topic:
        topic = self.topics.get(subject)
        if topic is None:
            topic = self.topics[subject] = Topic(subject)
            if isinstance(subject, str):
                self._uri_lengths[len(subject)] += 1
                self._queued[topic] = None
                self._arrange()
            else:
                self._assign(topic, self._open(msgspec.convert(dict.fromkeys(subject, True), ListenFilter)))
        elif topic.stream and topic.failure:
            topic.settled.clear()
            topic.stream.hurry()
        topic.watchers[watcher] = deliver
        return topic

    def leave(self, topic: Topic, watcher: object) -> None:
        del topic.watchers[watcher]
        if not topic.watchers:
            del self.topics[topic.subject]
            if isinstance(topic.subject, str):
                self._uri_lengths -= Counter([len(topic.subject)])
            self._queued.pop(topic, None)
            self._assign(topic, None)
            topic.settled.set()
            self._arrange()

    async def listen(self, wanted: ListenFilter, notify: Notify) -> Response:
        request = Request(LISTEN, fields(notifications=wanted), self.meta, self.caller)
        return await self._server.send(request, notify)

    def settled(self, stream: ListenStream) -> None:
        if isinstance(stream.failure, Challenge) and stream.failure.status == 401:
            self.refusals.set()
            self.refusals.clear()
        for topic in list(self._served.get(stream, ())):
            if isinstance(stream.failure, RpcError) and _is_union(stream):
                # One URI that is no longer allowed must not silence the rest: each tries alone again.
                self._assign(topic, None)
                self._queued[topic] = None
                topic.missed = True
                topic.settled.clear()
            else:
                self._settle(topic, stream)
        self._arrange()

    def heard(self, stream: ListenStream, notification: Notification) -> None:
        if notification.method != UPDATED:
            for topic in list(self._served.get(stream, ())):
                if notification.method in _list_changes(stream.wanted):
                    _deliver(topic.watchers, notification)
            return
        covering = [
            self.topics[uri]
            for uri in _prefixes(required(notification.params, "uri", str), self._uri_lengths)
            if uri in self.topics
        ]
        if not _is_union(stream):
            covering += [topic for topic in self._served.get(stream, ()) if isinstance(topic.subject, str)]
        # Whoever watches both a folder and a file in it hears once, through the closer subscription.
        told: set[object] = set()
        for topic in covering:
            if topic.stream is stream:
                _deliver({who: to for who, to in topic.watchers.items() if who not in told}, notification)
            if topic.stream and topic.stream.live:
                told.update(topic.watchers)

    def _settle(self, topic: Topic, stream: ListenStream) -> None:
        topic.failure = stream.failure
        topic.settled.set()
        catch_up, topic.missed = topic.missed and stream.live, not stream.live
        if not catch_up:
            return
        # Nothing is replayed, so anything may have changed.
        changes = [Notification(method, {}) for method in _list_changes(stream.accepted, stream.wanted)]
        if isinstance(topic.subject, str):
            changes = [Notification(UPDATED, fields(uri=topic.subject))]
        for change in changes:
            self._invalidate(self.caller, change.method)
        for change in changes:
            _deliver(topic.watchers, change)

    def _open(self, wanted: ListenFilter) -> ListenStream:
        return ListenStream(self, wanted, self._tasks)

    def _assign(self, topic: Topic, stream: ListenStream | None) -> None:
        """Move a topic to that stream, or to none. A stream closes when its last topic leaves."""
        previous, topic.stream = topic.stream, stream
        if stream:
            self._served.setdefault(stream, set()).add(topic)
        if previous:
            self._served[previous].remove(topic)
            if not self._served[previous]:
                del self._served[previous]
                self._own.discard(previous)
                self._overflow.discard(previous)
                previous.task.cancel()

    def _arrange(self) -> None:
        """Give queued URIs the streams that are free, and start a merge if there is something to merge."""
        while self._queued and (len(self._own) < self._limit or len(self._overflow) <= self._limit):
            topic = next(iter(self._queued))
            del self._queued[topic]
            stream = self._open(ListenFilter(resourceSubscriptions=[str(topic.subject)]))
            (self._own if len(self._own) < self._limit else self._overflow).add(stream)
            self._assign(topic, stream)
        if self._queued:
            self._has_queue.set()
        else:
            self._has_queue.clear()
        if self._merging and not self._overflow:
            self._merging.cancel()
            self._merging = None
        elif not self._merging and len(self._mergeable()) > 1:
            self._merging = self._tasks.spawn(self._keep_merging())

    def _mergeable(self) -> list[ListenStream]:
        return [stream for stream in self._overflow if stream.live]

    async def _keep_merging(self) -> None:
        failures = 0
        while len(self._mergeable()) > 1:
            await is_set_within(self._has_queue, GATHER_SECONDS)
            parts = sorted(self._mergeable(), key=lambda stream: len(self._served[stream]))
            if self._queued:
                # More merges will follow, so spare the large unions a catch-up for each of them.
                parts = parts[: max(len(parts) // 2, 2)]
            if len(parts) > 1 and (failure := await self._merge(parts)):
                failures += 1
                await asyncio.sleep(pause_after(failures, failure))
        self._merging = None

    async def _merge(self, parts: list[ListenStream]) -> ListenFailure | None:
        """Replace the streams with their union. If the server refuses that, they stay as they are."""
        topics = [topic for part in parts for topic in self._served[part]]
        uris = sorted(str(topic.subject) for topic in topics)
        union = self._open(ListenFilter(resourceSubscriptions=uris))
        try:
            await union.tried.wait()
            for topic in topics:
                if union.live and topic.stream in self._overflow:
                    topic.missed = True  # An update may be on its way on the stream that now closes.
                    self._overflow.add(union)
                    self._assign(topic, union)
                    self._settle(topic, union)
        finally:
            if union not in self._served:
                union.task.cancel()
        self._arrange()
        return union.failure


def _is_union(stream: ListenStream) -> bool:
    return len(stream.wanted.resourceSubscriptions or ()) > 1


def _list_changes(*filters: ListenFilter) -> list[str]:
    return [method for kind, method in LIST_CHANGES.items() if all(getattr(each, kind) for each in filters)]


def _deliver(watchers: dict[object, Deliver], notification: Notification) -> None:
    for deliver in list(watchers.values()):
        try:
            deliver(notification)
        except Exception:
            log.exception("A watcher failed to take %s", notification.method)


def _prefixes(uri: str, lengths: Iterable[int]) -> Iterator[str]:
    """The URI, then each that it lies under, closest first: but only those of these lengths.

    All the prefixes of a URI together grow with the square of its length.
    """
    for length in sorted(lengths, reverse=True):
        if length == len(uri) or (length < len(uri) and {*uri[max(length - 1, 0) : length + 1]} & {*"/?#"}):
            yield uri[:length]
