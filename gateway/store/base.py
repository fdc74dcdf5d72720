"""The store interface: revisioned records, each with a log of events, grouped by session."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

import msgspec
from msgspec import Struct

from gateway.protocol.faults import Fault
from gateway.settings.models import Limits

SESSION = ""
"""The name of a session's own record. Its other records are calls, named by their streams."""

Record = TypeVar("Record", bound=Struct)

Event = tuple[int, bytes]
"""A message for the client and its number. The writer numbers a record's events 1, 2, 3..."""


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


class Store(Protocol):
    """Keeps the records of sessions and calls, and changes each only by compare-and-swap."""

    shared: bool
    """Whether other processes may use the store, now or after a restart."""
    has_been_full: bool
    """Whether any save of this process has found no room."""

    async def start(self, watcher: StoreWatcher) -> None:
        """Raises `CannotRun` for a store that can never work; one that is merely down is retried."""

    async def close(self) -> None: ...

    def problem(self) -> str | None:
        """Why the store is unusable or takes no writes at present. Makes no round trip."""

    async def load(self, session: str, name: str, after: int | None = None) -> Stored | None:
        """A record that has not expired and, in the same snapshot, its events numbered above `after`."""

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

    async def touch(self, session: str, seconds: float) -> bool:
        """Extend the session's lifetime without notifying other processes. False if the session is gone."""

    async def open_calls(self, session: str) -> list[str]:
        """The names of the records last saved with `is_open`."""

    async def drop(self, session: str) -> None:
        """Delete a session's own record and its open calls; other records may be left to expire."""

    async def signal(self, session: str, note: bytes) -> None:
        """Pass a note about a session to the watchers of all other processes."""


CurrentLimits = Callable[[], Limits]
"""Gives the limits in force, which a reload may change."""

Clock = Callable[[], float]
