"""A store in this process's memory: the default, which writes nothing to disk."""

import asyncio
import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from msgspec import Struct

from gateway.quota import Quota
from gateway.store.base import (
    CANDIDATES,
    SESSION,
    CurrentLimits,
    Event,
    Holdings,
    Scarce,
    Spare,
    Store,
    Stored,
    StoreWatcher,
    Write,
    full,
)

# Python's rough overhead for a record and for an event, so that `store_bytes` bounds small ones too.
RECORD_BYTES = 400
EVENT_BYTES = 128
FIRST_CHECK_SECONDS = 60
"""When a call's record is first checked for expiry. Until then its expiry keeps changing with each save."""

Key = tuple[str, str]


class _HeldRecord(Struct, gc=False):
    """A record in the memory store, with its size and expiry."""

    key: Key
    caller: str
    revision: int = 0
    value: bytes = b""
    events: Sequence[Event] = ()
    size: int = 0
    expires: float = 0
    due: int = 0
    """The second in which the record is next checked for expiry, never much after `expires`."""


class _RankedQuota(Quota):
    """A quota that also finds, without a scan, the caller who holds most."""

    def __init__(self) -> None:
        super().__init__()
        self._heap: list[tuple[int, str]] = []
        """For each caller, at least one entry that is no less than what it holds, negated."""

    def add(self, caller: str, amount: int) -> None:
        super().add(caller, amount)
        if amount > 0:
            heapq.heappush(self._heap, (-self.held[caller], caller))
            if len(self._heap) > 2 * len(self.held) + 64:
                self._heap = sorted((-held, name) for name, held in self.held.items())

    def largest(self) -> str:
        while self._heap:
            noted, caller = self._heap[0]
            if (held := self.held.get(caller, 0)) == -noted:
                return caller
            heapq.heappop(self._heap)
            if held:
                heapq.heappush(self._heap, (-held, caller))
        return ""


class _Spares:
    """What each caller could do without, oldest first."""

    def __init__(self) -> None:
        self._items: dict[str, OrderedDict[Key, None]] = {}

    def put(self, caller: str, item: Key) -> None:
        """Add the item as the caller's newest, or make it that."""
        items = self._items.setdefault(caller, OrderedDict())
        items[item] = None
        items.move_to_end(item)

    def discard(self, caller: str, item: Key) -> None:
        if items := self._items.get(caller):
            items.pop(item, None)
            if not items:
                del self._items[caller]

    def oldest(self, caller: str, count: int) -> list[Key]:
        return list(islice(self._items.get(caller, ()), count))


class MemoryStore(Store):
    """The `Store` of a single process. Its records end with the process."""

    shared = False

    def __init__(self, limits: CurrentLimits, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(limits)
        self._clock = clock
        self._records: dict[Key, _HeldRecord] = {}
        self._open: dict[str, set[str]] = {}
        self._due: dict[int, set[Key]] = {}
        self._swept = math.floor(clock())
        self._sessions = _RankedQuota()
        self._bytes = _RankedQuota()
        self._spare_sessions = _Spares()
        self._spare_calls = _Spares()
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, watcher: StoreWatcher) -> None:
        self._watcher = watcher
        self._tick()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def problem(self) -> str | None:
        return None

    async def load(self, session: str, name: str, after: int | None = None) -> Stored | None:
        if (record := self._live((session, name))) is None:
            return None
        events = () if after is None else [event for event in record.events if event[0] > after]
        return Stored(record.revision, record.value, events)

    async def _save(self, write: Write) -> bool:
        session, name, revision, limits = write.session, write.name, write.revision, self._limits()
        key = session, name
        record = self._live(key) or _HeldRecord(key, write.caller)
        if record.revision != revision:
            return False
        log = record.events
        growth = len(write.value) - len(record.value) + (0 if revision else RECORD_BYTES)
        if write.events:
            log = (*log, *write.events)
            growth += _size(write.events)
            if (excess := len(log) - limits.replay_events) > 0:
                growth -= _size(log[:excess])
                log = log[excess:]
        if name == SESSION and not revision and self._sessions.total >= write.most(limits.sessions):
            raise full("sessions", limits)
        if growth > 0 and self._bytes.total + growth > write.most(limits.store_bytes):
            raise full("store_bytes", limits)

        if not revision:
            self._records[key] = record
            if name == SESSION:
                self._sessions.add(record.caller, 1)
            self._schedule_check(
                record, self._clock() + (write.seconds if name == SESSION else FIRST_CHECK_SECONDS)
            )
        record.revision, record.value, record.events = revision + 1, write.value, log
        record.size += growth
        self._bytes.add(record.caller, growth)
        self._expire_in(record, write.seconds)
        if write.is_open:
            self._open.setdefault(session, set()).add(name)
        else:
            self._mark_closed(session, name)
        if record.caller and name == SESSION:
            self._spare_sessions.put(record.caller, key)
        elif record.caller and write.is_replay:
            self._spare_calls.put(record.caller, key)
        return True

    async def touch(self, session: str, seconds: float) -> bool:
        if (record := self._live((session, SESSION))) is None:
            return False
        self._expire_in(record, seconds)
        if record.caller:
            self._spare_sessions.put(record.caller, record.key)
        return True

    async def open_calls(self, session: str) -> list[str]:
        return [name for name in list(self._open.get(session, ())) if self._live((session, name))]

    async def drop(self, session: str) -> None:
        for name in {SESSION, *self._open.get(session, ())}:
            if record := self._records.get((session, name)):
                self._delete(record)

    async def signal(self, session: str, note: bytes) -> None:
        """There are no other processes to tell."""

    async def _holdings(self, scarce: Scarce, caller: str) -> Holdings:
        quota = self._sessions if scarce == "sessions" else self._bytes
        limit = getattr(self._limits(), scarce)
        return Holdings(limit, quota.total, quota.held.get(caller, 0), quota.largest())

    async def _oldest(self, caller: str, sessions: bool) -> list[Spare]:
        spares = self._spare_sessions if sessions else self._spare_calls
        return [Spare(*key, self._records[key].size) for key in spares.oldest(caller, CANDIDATES)]

    async def _discard(self, calls: list[Spare]) -> None:
        for call in calls:
            self._delete(self._records[call.session, call.name])

    def _live(self, key: Key) -> _HeldRecord | None:
        record = self._records.get(key)
        if record is not None and record.expires <= self._clock():
            self._delete(record)
            return None
        return record

    def _expire_in(self, record: _HeldRecord, seconds: float) -> None:
        record.expires = self._clock() + seconds
        if record.expires < record.due - 1:
            self._unschedule_check(record)
            self._schedule_check(record, record.expires)

    def _schedule_check(self, record: _HeldRecord, when: float) -> None:
        record.due = math.floor(when) + 1
        self._due.setdefault(record.due, set()).add(record.key)

    def _unschedule_check(self, record: _HeldRecord) -> None:
        if keys := self._due.get(record.due):
            keys.discard(record.key)
            if not keys:
                del self._due[record.due]

    def _mark_closed(self, session: str, name: str) -> None:
        if names := self._open.get(session):
            names.discard(name)
            if not names:
                del self._open[session]

    def _delete(self, record: _HeldRecord) -> None:
        del self._records[record.key]
        self._unschedule_check(record)
        self._mark_closed(*record.key)
        self._bytes.add(record.caller, -record.size)
        if record.key[1] == SESSION:
            self._sessions.add(record.caller, -1)
            self._spare_sessions.discard(record.caller, record.key)
        else:
            self._spare_calls.discard(record.caller, record.key)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(1, self._tick)
        while self._swept + 1 <= self._clock():
            self._swept += 1
            for key in self._due.pop(self._swept, ()):
                if record := self._live(key):
                    self._schedule_check(record, record.expires)


def _size(events: Sequence[Event]) -> int:
    return sum([len(data) + EVENT_BYTES for _, data in events])
