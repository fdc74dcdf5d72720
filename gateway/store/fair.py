"""What a full store does: it evicts from the caller who holds most, by the rule of `gateway.shares`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gateway.shares.ledger import Standing, ceiling
from gateway.shares.shortages import ShortageLog, described
from gateway.store.base import SESSION, CurrentLimits, Event, Scarce, StoreFull, StoreWatcher

CANDIDATES = 16
ROUNDS = 8
"""One save looks at `CANDIDATES` records this many times at most, so its cost is bounded."""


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
    def size(self) -> int:
        return len(self.value) + sum([len(data) for _, data in self.events])


class Holdings(NamedTuple):
    """Where a caller stands in the store, and who holds most there."""

    standing: Standing
    largest: str
    largest_held: int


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
        self._evictions = ShortageLog()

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
                if not caller or write.may_use_margin:
                    raise
                amount = 1 if full.scarce == "sessions" else write.size
                holdings = await self._holdings(full.scarce, caller)
                if rounds > ROUNDS or not await self._evict(full, caller, amount, holdings):
                    if not holdings.standing.admits(amount):
                        raise
                    write.may_use_margin = True

    async def _evict(self, full: StoreFull, caller: str, amount: int, holdings: Holdings) -> bool:
        """False if there was nothing to try. A caller above its share gets room only from its own replays."""
        scarce, standing = full.scarce, holdings.standing
        takes = standing.is_within_share(amount) and holdings.largest_held > standing.share
        giver = holdings.largest if takes else caller
        wanted = max(standing.total + amount - standing.limit, 1)
        if scarce == "store_bytes" and amount <= standing.limit:
            calls = []
            for spare in await self._oldest(giver, sessions=False):
                if wanted > 0:
                    calls.append(spare)
                    wanted -= spare.size
            if calls:
                await self._discard(calls)
                self._evictions.add(str(full), f"Evicted finished calls of {described(giver)}", len(calls))
                return True
        sessions = await self._oldest(giver, sessions=True) if takes else []
        has_evicted = False
        for spare in sessions:
            if wanted > 0 and await self._watcher.evict(spare.session):
                self._evictions.add(str(full), f"Evicted idle sessions of {described(giver)}")
                has_evicted = True
                wanted -= 1 if scarce == "sessions" else spare.size
        # Sessions in use have gone to the back, so a full list may have idle ones behind it.
        return has_evicted or len(sessions) == CANDIDATES
