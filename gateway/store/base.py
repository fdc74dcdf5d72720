"""The store: revisioned records, each with a log of events, grouped by session.

When it is full, whoever holds the most loses its oldest finished call or idle session.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Struct

from gateway.protocol.faults import Fault
from gateway.quota import ceiling, described, is_admitted
from gateway.settings.models import Limits

SESSION = ""
"""The name of a session's own record. Its other records are calls, named by their streams."""

Record = TypeVar("Record", bound=Struct)

Event = tuple[int, bytes]
"""A message for the client and its number. The writer numbers a record's events 1, 2, 3..."""

log = logging.getLogger("eragate")

CANDIDATES = 16
ROUNDS = 8
"""One save looks at `CANDIDATES` records of a caller this many times at most, so its cost is bounded."""


CurrentLimits = Callable[[], Limits]
"""Gives the limits in force, which a reload may change."""


class Stored(Struct, gc=False):
    """A record as it was loaded: its revision, its encoded value, and any events that were asked for."""

    revision: int
    value: bytes
    events: Sequence[Event] = ()


class StoreError(Fault):
    """The store is down, full or slower than `limits.store_seconds`. A write may still have happened."""

    remedy = "store"


Scarce = Literal["sessions", "store_bytes"]


class StoreFull(StoreError):
    """The store had no room, and wrote nothing."""

    def __init__(self, scarce: Scarce, limit: str) -> None:
        super().__init__(f"The store is full ({limit})", "limit")
        self.scarce = scarce


class BadRecord(StoreError):
    """A record is unreadable or gone. The store itself works, so trying again will not help."""


def read_record(stored: Stored, kind: type[Record]) -> Record:
    """Unknown fields are ignored, so a change that old readers must not miss takes a new `format`."""
    try:
        return msgspec.json.decode(stored.value, type=kind)
    except msgspec.DecodeError:
        raise BadRecord("A record has a format that this version of eragate cannot read; reconnect") from None


def full(scarce: Scarce, limits: Limits) -> StoreFull:
    return StoreFull(scarce, f"limits.{scarce} = {getattr(limits, scarce)}")


class StoreWatcher(Protocol):
    """Hears, in order, what other processes do to a shared store. Only `evict` may wait."""

    def changed(self, session: str, name: str) -> None:
        """A record was saved again, or (with the name `SESSION`) the session was dropped.

        A first revision is not announced: no other process can know of the record yet.
        """

    def signalled(self, session: str, note: bytes) -> None:
        """Another process sent this note with `Store.signal`."""

    def missed(self) -> None:
        """The watcher may have missed changes, so any copy of a record may be stale."""

    async def evict(self, session: str) -> bool:
        """The store needs room: end this session and drop it. If it is in use, touch it and return False."""


class Write(Struct, gc=False):
    """The arguments of one `Store.save`."""

    session: str
    name: str
    revision: int
    value: bytes
    seconds: float
    events: Sequence[Event]
    is_open: bool
    caller: str
    has_evicted_session: bool = False
    may_use_margin: bool = False

    def most(self, limit: int) -> int:
        """How far this write may take the store."""
        return ceiling(limit) if self.may_use_margin else limit

    @property
    def is_replay(self) -> bool:
        """Whether it leaves a finished call, which only a client that resumes would miss."""
        return self.name != SESSION and bool(self.events) and not self.is_open

    @property
    def is_answer(self) -> bool:
        """Whether it only moves a stored call on, as an answer or a cancellation does."""
        return self.name != SESSION and self.revision > 0 and not self.events

    @property
    def size(self) -> int:
        return len(self.value) + sum([len(data) for _, data in self.events])


class Holdings(NamedTuple):
    """Where a caller stands in the store, and who holds most there."""

    limit: int
    total: int
    held: int
    largest: str


class Spare(NamedTuple):
    """A session or a finished call, and its bytes."""

    session: str
    name: str
    size: int


class Store(ABC):
    """Keeps the records of sessions and calls, and changes each only by compare-and-swap.

    Each kind of store keeps hints of who holds what, and `save` acts on them when there is no room.
    """

    shared: bool
    """Whether other processes may use the store, now or after a restart."""
    has_been_full = False
    """Whether any save of this process has found no room."""
    _watcher: StoreWatcher

    def __init__(self, limits: CurrentLimits) -> None:
        self._limits = limits

    @abstractmethod
    async def start(self, watcher: StoreWatcher) -> None:
        """Raises `CannotRun` for a store that can never work; one that is merely down is retried."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def problem(self) -> str | None:
        """Why the store is unusable or takes no writes at present. Makes no round trip."""

    @abstractmethod
    async def load(self, session: str, name: str, after: int | None = None) -> Stored | None:
        """A record that has not expired and, in the same snapshot, its events numbered above `after`."""

    @abstractmethod
    async def touch(self, session: str, seconds: float) -> bool:
        """Extend the session's lifetime without notifying other processes. False if the session is gone."""

    @abstractmethod
    async def open_calls(self, session: str) -> list[str]:
        """The names of the records last saved with `is_open`."""

    @abstractmethod
    async def drop(self, session: str) -> None:
        """Delete a session's own record and its open calls; other records may be left to expire."""

    @abstractmethod
    async def signal(self, session: str, note: bytes) -> None:
        """Pass a note about a session to the watchers of all other processes."""

    @abstractmethod
    async def _save(self, write: Write) -> bool: ...

    @abstractmethod
    async def _holdings(self, scarce: Scarce, caller: str) -> Holdings: ...

    @abstractmethod
    async def _oldest(self, caller: str, sessions: bool) -> list[Spare]:
        """Up to `CANDIDATES` of a caller's sessions, or else of its finished calls."""

    @abstractmethod
    async def _discard(self, calls: list[Spare]) -> None: ...

    async def save(
        self,
        session: str,
        name: str,
        revision: int,
        value: bytes,
        seconds: float,
        events: Sequence[Event] = (),
        is_open: bool = False,
        caller: str = "",
    ) -> bool:
        """If the record is at `revision` (0: absent), move it to the next one; else return False.

        The value, the events and the expiry change as one. A record keeps its newest
        `limits.replay_events`. It counts as held by the first `caller` that saved it, if any.
        Raises `StoreFull` if no room can be made for that caller.
        """
        write, rounds = Write(session, name, revision, value, seconds, events, is_open, caller), 0
        while True:
            try:
                return await self._save(write)
            except StoreFull as full:
                rounds += 1
                self.has_been_full = True
                if rounds > 2 * ROUNDS or not await self._make_room(write, full, rounds <= ROUNDS):
                    raise

    async def _make_room(self, write: Write, full: StoreFull, may_evict: bool) -> bool:
        """False if the write must be refused.

        What cannot be evicted, such as an open question, must lock nobody out. So if the largest holder has
        nothing to spare, the quota's rule decides, and a caller that it refuses loses something of its own.
        """
        if write.may_use_margin or not (write.caller or write.is_answer):
            return False
        amount = 1 if full.scarce == "sessions" else write.size
        limit, total, held, largest = await self._holdings(full.scarce, write.caller)
        if amount > limit:
            return False
        if may_evict and await self._evict(largest, max(total + amount - limit, 1), write, full):
            return True
        has_lost_races = write.has_evicted_session and not may_evict  # Others took the room that it made.
        if has_lost_races or is_admitted(amount + (0 if write.is_answer else held), total + amount, limit):
            write.may_use_margin = True
            return True
        return write.caller != largest and await self._evict(write.caller, amount, write, full)

    async def _evict(self, holder: str, wanted: int, write: Write, full: StoreFull) -> bool:
        """False if there was nothing to try."""
        calls = []
        for spare in await self._oldest(holder, sessions=False) if full.scarce == "store_bytes" else ():
            if wanted > 0:
                calls.append(spare)
                wanted -= spare.size
        if calls:
            await self._discard(calls)
            log.warning("%s. Evicted finished calls of %s", str(full), described(holder))
            return True
        sessions, has_evicted = await self._oldest(holder, sessions=True), False
        for spare in sessions:
            if wanted > 0 and spare.session != write.session and await self._watcher.evict(spare.session):
                log.warning("%s. Evicted idle sessions of %s", str(full), described(holder))
                has_evicted = True
                wanted -= 1 if full.scarce == "sessions" else spare.size
        write.has_evicted_session |= has_evicted and full.scarce == "sessions"
        # Sessions in use have gone to the back, so a full list may have idle ones behind it.
        return has_evicted or len(sessions) == CANDIDATES


async def change(
    store: Store,
    session: str,
    name: str,
    kind: type[Record],
    edit: Callable[[Record | None], Record | None],
    seconds: Callable[[Record], float],
    caller: Callable[[Record], str] = lambda _: "",
) -> Record | None:
    """Save what `edit` makes of the record, or of None if there is none, and return that.

    `edit` runs again whenever another process saved first. If it gives None, nothing is saved.
    `seconds` and `caller` give the new record's lifetime, and whose share it counts towards.
    """
    while True:
        stored = await store.load(session, name)
        if (record := edit(read_record(stored, kind) if stored else None)) is None:
            return None
        revision, value = stored.revision if stored else 0, msgspec.json.encode(record)
        if await store.save(session, name, revision, value, seconds(record), caller=caller(record)):
            return record
