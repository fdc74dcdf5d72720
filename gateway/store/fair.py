"""What a full store does: whoever holds the most loses its oldest finished call or idle session."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gateway.quota import ceiling, described, is_admitted
from gateway.store.base import SESSION, CurrentLimits, Event, Scarce, StoreFull, StoreWatcher

log = logging.getLogger("eragate")

CANDIDATES = 16
ROUNDS = 8
"""One save looks at `CANDIDATES` records of a caller this many times at most, so its cost is bounded."""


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


class FairStore(ABC):
    """The base of all stores. Each keeps hints of who holds what, and this acts on them."""

    has_been_full = False
    _watcher: StoreWatcher

    def __init__(self, limits: CurrentLimits) -> None:
        self._limits = limits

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
        if is_admitted(amount + (0 if write.is_answer else held), total + amount, limit):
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
        # Sessions in use have gone to the back, so a full list may have idle ones behind it.
        return has_evicted or len(sessions) == CANDIDATES
