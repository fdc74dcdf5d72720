"""Change notifications for any number of watchers, over streams shared within one authorization context.

An update may name a sub-resource, and does not say which subscribed URI it is for (2026-07-28,
basic/patterns/subscriptions). So each URI has a stream of its own, up to `limits.listen_streams`. Further
URIs share one stream, whose updates are routed by prefix. That is reopened when a URI joins, and its
watchers are then told to catch up, as after any break.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from gateway.background import BackgroundTasks, is_set_within
from gateway.protocol.envelope import (
    ACKNOWLEDGED,
    LIST_CHANGES,
    LISTEN,
    SUBSCRIPTION_ID,
    UPDATED,
    split_meta,
    with_meta,
)
from gateway.protocol.errors import INVALID_PARAMS, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import Fields, Notification, Response, field, fields, required
from gateway.settings.models import Limits
from gateway.upstream.retry import BACKOFF, pause_after
from gateway.upstream.seam import (
    Caller,
    Challenge,
    Context,
    Notify,
    NotSent,
    OutcomeUnknown,
    Request,
    Upstream,
    UpstreamFault,
    context_of,
    lasting,
)

ListenFailure = RpcError | UpstreamFault
Deliver = Callable[[Notification], None]

log = logging.getLogger("eragate")

ACKNOWLEDGE_SECONDS = 30
CATCH_UP_SECONDS = 2
"""How long the catch-up after a URI has joined is put off, so that a run of subscriptions costs only one."""

Subject = str | frozenset[str]
"""A resource's URI, or kinds of list change."""
Invalidate = Callable[[Caller, str], None]


class ListenFilter(Struct, omit_defaults=True):
    """The notifications that a listen asks for, or that a server accepts."""

    toolsListChanged: bool | None = None
    promptsListChanged: bool | None = None
    resourcesListChanged: bool | None = None
    resourceSubscriptions: list[str] | None = None


class ListenStream:
    """Keeps one listen open, reopening it after a back-off, until its task is cancelled."""

    def __init__(self, group: "ListenGroup", wanted: ListenFilter) -> None:
        self.wanted = wanted
        self.accepted = ListenFilter()
        self.live = False
        self.failure: ListenFailure | None = None
        self.tried = asyncio.Event()
        """Set once the current attempt has been acknowledged or has failed."""
        self._group = group
        self._hurry = asyncio.Event()
        self.task = group.tasks.spawn(self._run())

    def hurry(self) -> None:
        """Cut a back-off short, because a subscriber is waiting."""
        if self.failure:
            self._hurry.set()

    async def _run(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            self.failure = await self._attempt()
            # A server that acknowledges and then hangs up at once is backed off from too.
            lasted = self.live and time.monotonic() - began > BACKOFF.longest_seconds
            failures = 1 if lasted else failures + 1
            if self.live and isinstance(self.failure, OutcomeUnknown) and self.failure.status is None:
                log.info("A listen stream broke, and will be reopened: %s", self.failure)
            else:
                log.debug("A listen stream ended: %s", self.failure)
            self.live = False
            self._hurry.clear()
            self.tried.set()
            self._group.settled(self)
            await is_set_within(self._hurry, pause_after(failures, self.failure))

    async def _attempt(self) -> ListenFailure:
        async def notify(notification: Notification) -> None:
            if notification.method == ACKNOWLEDGED and not self.live:
                self._accept(notification.params)
                unacknowledged.reschedule(None)
                self._group.settled(self)
            elif self.live:
                with suppress(RpcError):
                    params, meta = split_meta(notification.params)
                    meta.pop(SUBSCRIPTION_ID, None)
                    self._group.heard(self, Notification(notification.method, with_meta(params, meta)))

        try:
            async with asyncio.timeout(self._group.patience) as unacknowledged:
                response = await self._group.listen(self.wanted, notify)
        except TimeoutError:
            return NotSent(f"The server did not acknowledge a listen within {self._group.patience:g} s")
        except (RpcError, UpstreamFault) as failure:
            return failure
        if response.error is None:
            return NotSent("The server ended the listen stream")
        return ServerRefusal(response.error)

    def _accept(self, params: Fields) -> None:
        self.accepted = field(params, "notifications", ListenFilter) or ListenFilter()
        uris = self.wanted.resourceSubscriptions or []
        # The URIs are counted, not compared: a server may spell one its own way. The newest is last.
        if len(self.accepted.resourceSubscriptions or ()) < len(uris):
            raise RpcError(INVALID_PARAMS, "The server did not accept the subscription", {"uri": uris[-1]})
        self.live, self.failure = True, None
        self.tried.set()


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
    """Opens and closes the listen streams of one context, and routes what they carry."""

    caller: Caller
    meta: Fields

    def __init__(
        self, server: Upstream, invalidate: Invalidate, limits: Limits, tasks: BackgroundTasks
    ) -> None:
        self.topics: dict[Subject, Topic] = {}
        self.patience = min(limits.server_seconds, ACKNOWLEDGE_SECONDS)
        """Seconds to wait for an acknowledgment."""
        self.refusals = asyncio.Event()
        """Wakes its waiters each time that the server answers a listen with 401."""
        self._uri_lengths: Counter[int] = Counter()
        self._server = server
        self._invalidate = invalidate
        self._limit = limits.listen_streams
        self.tasks = tasks
        self._served: dict[ListenStream, set[Topic]] = {}
        """The topics that each stream speaks for."""
        self._overflow: dict[Topic, None] = {}
        """The URIs past the limit, oldest first. Each is on the shared stream, or waits for it."""
        self._has_newcomers = asyncio.Event()
        self._sharing: asyncio.Task[None] | None = None

    def join(self, subject: Subject, watcher: object, deliver: Deliver) -> Topic:
        topic = self.topics.get(subject)
        if topic is None:
            topic = self.topics[subject] = Topic(subject)
            self._place(topic)
        elif topic.failure:
            topic.settled.clear()
            if topic.stream:
                topic.stream.hurry()
            else:
                self._has_newcomers.set()
        topic.watchers[watcher] = deliver
        return topic

    def leave(self, topic: Topic, watcher: object) -> None:
        del topic.watchers[watcher]
        if topic.watchers:
            return
        del self.topics[topic.subject]
        if isinstance(topic.subject, str):
            self._uri_lengths -= Counter([len(topic.subject)])
        self._overflow.pop(topic, None)
        self._assign(topic, None)
        topic.settled.set()
        if self._sharing and not self._overflow:
            self._sharing.cancel()
            self._sharing = None

    async def listen(self, wanted: ListenFilter, notify: Notify) -> Response:
        request = Request(LISTEN, fields(notifications=wanted), self.meta, self.caller)
        return await self._server.send(request, notify)

    def settled(self, stream: ListenStream) -> None:
        """The stream was acknowledged, or it failed."""
        if isinstance(stream.failure, Challenge) and stream.failure.status == 401:
            self.refusals.set()
            self.refusals.clear()
        for topic in list(self._served.get(stream, ())):
            if topic in self._overflow and _is_refused(stream):
                self._requeue(topic)
            else:
                self._settle(topic, stream)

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
        if len(stream.wanted.resourceSubscriptions or ()) == 1:
            covering += [topic for topic in self._served.get(stream, ()) if isinstance(topic.subject, str)]
        # Whoever watches both a folder and a file in it hears once, through the closer subscription.
        told: set[object] = set()
        for topic in covering:
            if topic.stream is stream:
                _deliver({who: to for who, to in topic.watchers.items() if who not in told}, notification)
            if topic.stream and topic.stream.live:
                told.update(topic.watchers)

    def _place(self, topic: Topic) -> None:
        if not isinstance(topic.subject, str):
            kinds = msgspec.convert(dict.fromkeys(topic.subject, True), ListenFilter)
            self._assign(topic, ListenStream(self, kinds))
            return
        self._uri_lengths[len(topic.subject)] += 1
        if self._uri_lengths.total() - len(self._overflow) <= self._limit:
            self._assign(topic, self._open([topic]))
        else:
            self._overflow[topic] = None
            self._has_newcomers.set()
            self._sharing = self._sharing or self.tasks.spawn(self._keep_sharing())

    def _open(self, topics: list[Topic]) -> ListenStream:
        uris = [str(topic.subject) for topic in topics]
        return ListenStream(self, ListenFilter(resourceSubscriptions=uris))

    def _assign(self, topic: Topic, stream: ListenStream | None) -> None:
        """Move a topic to that stream, or to none. A stream closes when its last topic leaves."""
        previous, topic.stream = topic.stream, stream
        if stream:
            self._served.setdefault(stream, set()).add(topic)
        if previous:
            self._served[previous].remove(topic)
            if not self._served[previous]:
                del self._served[previous]
                previous.task.cancel()

    def _settle(self, topic: Topic, stream: ListenStream) -> None:
        topic.failure = stream.failure
        topic.settled.set()
        if not stream.live:
            topic.missed = True
        self._catch_up(topic)

    def _catch_up(self, topic: Topic) -> None:
        """Nothing is replayed, so after a gap anything may have changed."""
        stream = topic.stream
        if not (topic.missed and stream and stream.live):
            return
        topic.missed = False
        changes = [Notification(method, {}) for method in _list_changes(stream.accepted, stream.wanted)]
        if isinstance(topic.subject, str):
            changes = [Notification(UPDATED, fields(uri=topic.subject))]
        for change in changes:
            self._invalidate(self.caller, change.method)
        for change in changes:
            _deliver(topic.watchers, change)

    def _sharers(self) -> list[Topic]:
        return [topic for topic in self._overflow if topic.stream]

    def _waiting(self) -> list[Topic]:
        return [topic for topic in self._overflow if not topic.stream]

    async def _keep_sharing(self) -> None:
        """Bring waiting URIs onto the shared stream. Those that fail are tried again after a back-off."""
        failures = 0
        while True:
            self._has_newcomers.clear()
            await self._admit(self._waiting())
            failed = next((topic for topic in self._waiting() if topic.failure), None)
            failures = failures + 1 if failed else 0
            if failed:
                await is_set_within(self._has_newcomers, pause_after(failures, failed.failure))
            else:
                await self._has_newcomers.wait()

    async def _admit(self, newcomers: list[Topic]) -> None:
        """Reopen the shared stream with these too. If that is refused, halve them to find the cause."""
        newcomers = [topic for topic in newcomers if topic in self._overflow]
        if not newcomers:
            return
        stream = await self._try(self._sharers() + newcomers, replaces=True)
        if _is_refused(stream) and len(newcomers) > 1:
            half = len(newcomers) // 2
            await self._admit(newcomers[:half])
            await self._admit(newcomers[half:])
        elif _is_refused(stream) and self._sharers() and _is_refused(await self._try(self._sharers())):
            # The cause is a URI that the server allowed before.
            for topic in self._sharers():
                self._requeue(topic)
        elif not stream.live:
            for topic in newcomers:
                self._settle(topic, stream)

    async def _try(self, topics: list[Topic], replaces: bool = False) -> ListenStream:
        """One attempt at a listen. It closes again, unless it is accepted and `replaces` the shared one."""
        stream = self._open(topics)
        try:
            await stream.tried.wait()
            if replaces and stream.live:
                self._move([topic for topic in topics if topic in self._overflow], stream)
        finally:
            if stream not in self._served:
                stream.task.cancel()
        return stream

    def _move(self, topics: list[Topic], stream: ListenStream) -> None:
        for topic in topics:
            previous = topic.stream
            self._assign(topic, stream)
            if not previous or not previous.live:
                self._settle(topic, stream)
            elif not topic.missed:
                topic.missed = True  # An update may be on its way on the stream that now closes.
                asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self._catch_up, topic)

    def _requeue(self, topic: Topic) -> None:
        self._assign(topic, None)
        topic.missed = True
        topic.settled.clear()
        self._has_newcomers.set()


class Watch:
    """One watcher's subscriptions: the kinds of list change and the resources that it hears of."""

    __slots__ = ("_closed", "_deliver", "_group", "_kinds", "_topics")

    def __init__(self, group: ListenGroup, kinds: Collection[str], deliver: Deliver) -> None:
        self._group = group
        self._deliver = deliver
        self._topics: dict[Subject, Topic] = {}
        self._closed = False
        self._kinds = self._join(frozenset(kinds)) if kinds else None

    async def ready(self) -> None:
        """Returns once the kinds are acknowledged, or an attempt has failed."""
        if self._kinds:
            await self._kinds.settled.wait()

    async def refused(self) -> None:
        """Returns the next time that the server answers a listen for these credentials with 401."""
        await self._group.refusals.wait()

    async def subscribe(self, uri: str) -> None:
        """Returns once acknowledged. After an `RpcError` or an `UpstreamFault` the watch is as it was."""
        held = uri in self._topics
        try:
            if topic := self._join(uri):
                await self._acknowledged(topic)
        except BaseException:
            if not held:
                self.unsubscribe(uri)
            raise

    def keep(self, uri: str) -> None:
        """Subscribe in the background, and go on trying whatever the server says."""
        self._join(uri)

    def unsubscribe(self, uri: str) -> None:
        if topic := self._topics.pop(uri, None):
            self._group.leave(topic, self)

    def close(self) -> None:
        self._closed = True
        while self._topics:
            self._group.leave(self._topics.popitem()[1], self)

    def _join(self, subject: Subject) -> Topic | None:
        if not self._closed:
            self._topics[subject] = self._group.join(subject, self, self._deliver)
        return self._topics.get(subject)

    async def _acknowledged(self, topic: Topic) -> None:
        try:
            # A stream's own patience ends sooner, so this limits the wait for a turn on the shared one.
            async with asyncio.timeout(2 * self._group.patience):
                await topic.settled.wait()
        except TimeoutError:
            raise NotSent(
                "The shared stream did not reopen in time; see limits.listen_streams", remedy="limit"
            ) from None
        if topic.failure:
            raise topic.failure.with_traceback(None)


class SharedListens:
    """Hands out watches on one server, and keeps a group of streams for each authorization context."""

    def __init__(self, server: Upstream, invalidate: Invalidate, limits: Limits) -> None:
        self._server = server
        self._invalidate = invalidate
        self._limits = limits
        self._groups: WeakValueDictionary[Context, ListenGroup] = WeakValueDictionary()
        self._tasks = BackgroundTasks()

    def watch(self, caller: Caller, meta: Fields, kinds: Collection[str], deliver: Deliver) -> Watch:
        """`kinds` are filter names, such as "toolsListChanged". `deliver` must not block."""
        group = self._groups.get(context_of(caller))
        if group is None:
            group = ListenGroup(self._server, self._invalidate, self._limits, self._tasks)
            self._groups[context_of(caller)] = group
        group.caller, group.meta = caller, lasting(meta)
        return Watch(group, kinds, deliver)

    async def check(self, caller: Caller, meta: Fields, uri: str) -> None:
        """Raises what subscribing would raise, and leaves nothing open."""
        with closing(self.watch(caller, meta, (), lambda notification: None)) as watch:
            await watch.subscribe(uri)

    async def close(self) -> None:
        await self._tasks.close()


def _is_refused(stream: ListenStream) -> bool:
    """Whether the failure may be the fault of one URI."""
    failure = stream.failure
    return isinstance(failure, RpcError) or (failure is not None and failure.status in (400, 403, 413))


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
