"""One budget for the bytes that a process holds for its clients, from the first read to the last written."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.shares.ledger import Ledger
from gateway.shares.rate import RateLimit
from gateway.shares.shortages import ShortageLog, described

SMALL_BYTES = 1 << 15
"""A message below this is not counted: the limits on calls and connections bound those."""
GROWTH = 3
"""Reshaping for an old client can repeat structured content as escaped text."""
CLAIM_SECONDS = 5
"""How long a client's message waits for others to give way, if its caller is within its share."""


class _Wait(NamedTuple):
    hold: "Hold"
    size: int
    may_overdraw: bool


class Budget:
    """The bytes in flight in one process, by caller."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self.ledger = Ledger()
        self.overdrawn: Hold | None = None
        """The one hold that may pass the budget. Otherwise half-read results could wait for each other."""
        self.of_task: dict[asyncio.Task[Any], Hold] = {}
        self.waiting: dict[asyncio.Future[None], _Wait] = {}
        self.owed: set[asyncio.Future[None]] = set()
        """The waits that are within their callers' shares. While there is one, no other gets freed room."""
        self.stalled: dict[Callable[[], None], Hold] = {}
        """The holds of messages that their clients have stopped taking, each under what cuts that client."""
        self._shortages = ShortageLog()

    @property
    def refusal(self) -> str:
        return f"Too many bytes are in flight: limits.buffer_bytes ({self.limit()})"

    def serve_waiting(self) -> None:
        waits = [(granted, wait) for granted, wait in self.waiting.items() if not granted.done()]
        self.owed = {granted for granted, wait in waits if wait.hold.is_within_share(wait.size)}
        for granted, (hold, size, may_overdraw) in sorted(waits, key=lambda each: each[0] not in self.owed):
            if hold.cover(size, may_overdraw):
                if may_overdraw and granted in self.owed:
                    # The rest of its result would otherwise wait again, behind the next stalled client.
                    self.overdrawn = self.overdrawn or hold
                granted.set_result(None)
                self.owed.discard(granted)

    def note_stall(self, cut_off: Callable[[], None], hold: "Hold") -> None:
        self.stalled[cut_off] = hold
        if self.owed:
            self.serve_waiting()

    def note_pause(self) -> None:
        largest = max(self.ledger.held, key=self.ledger.held.__getitem__, default=None)
        holder = "" if largest is None else f", most of them for {described(largest)}"
        self._shortages.add(self.refusal + holder, "Paused reading replies from a server")

    def reclaim_for(self, caller: str) -> bool:
        """Cut off one stalled client of another caller, who is above its share or has the overdraft."""
        share = self.ledger.standing(caller, self.limit()).share
        for cut_off, hold in self.stalled.items():
            holder = hold.account.name
            if holder != caller and (hold is self.overdrawn or self.ledger.held.get(holder, 0) > share):
                del self.stalled[cut_off]
                cut_off()
                hold.give_back(0)
                asyncio.get_running_loop().call_soon(self.serve_waiting)  # The claimant comes first.
                return True
        return False


class Account(NamedTuple):
    """A caller as shares know it, with what the process counts for all callers."""

    name: str
    budget: Budget
    rate: RateLimit

    def hold(self) -> "Hold":
        """The hold of the running task, which lasts until that task ends."""
        task, holds = asyncio.current_task(), self.budget.of_task
        assert task
        if task not in holds:
            holds[task] = Hold(self)
            task.add_done_callback(lambda done: holds.pop(done).release())
        return holds[task]

    def hold_for_call(self, size: int) -> "Hold | None":
        """A hold for a call's arguments, or None. Room that the running task has reserved is used first."""
        task, hold = asyncio.current_task(), Hold(self)
        if task and (own := self.budget.of_task.get(task)) and own.account == self:
            own.pass_reserved(hold, size)
        return hold if hold.cover(size) else None


UNCOUNTED = Account("", Budget(lambda: sys.maxsize), RateLimit())
"""For the gateway's own requests, and for the one client of standard input."""


class Hold:
    """Room in the budget for the largest message that one piece of work has in hand."""

    __slots__ = ("_counted", "_users", "account", "reserved", "size")

    def __init__(self, account: Account) -> None:
        self.size = 0
        self.account = account
        self.reserved = 0
        """The part of `size` that is kept for the hold of a call."""
        self._counted = 0
        """An overdraft is left out, so that it takes none of the margin that other callers rely on."""
        self._users = 1

    def cover(self, size: int, may_overdraw: bool = False) -> bool:
        """Grow to `size` if there is room. `may_overdraw` is for results, which a refusal would lose."""
        while size > self.size and not self._grow(size, may_overdraw):
            if not (self.is_within_share(size) and self.account.budget.reclaim_for(self.account.name)):
                return False
        return True

    def is_within_share(self, size: int) -> bool:
        caller, budget, _ = self.account
        return budget.ledger.standing(caller, budget.limit()).is_within_share(size - self._counted)

    def _grow(self, size: int, may_overdraw: bool) -> bool:
        (caller, budget, _), more = self.account, size - self._counted
        must_yield = budget.owed and not self.is_within_share(size)
        if not must_yield and budget.ledger.admits(caller, more, budget.limit()):
            budget.ledger.add(caller, more)
            self._counted = size
        elif may_overdraw and budget.overdrawn in (None, self):
            budget.overdrawn = self
        else:
            return False
        self.size = size
        return True

    def fits(self, size: int) -> bool:
        """Whether a message may be written. One that was counted as it was read may have grown since."""
        return self.cover(size, may_overdraw=True) or size <= GROWTH * self.size

    async def wait_to_cover(self, size: int, may_overdraw: bool = True) -> None:
        if self.cover(size, may_overdraw):
            return
        caller, budget, _ = self.account
        granted = asyncio.get_running_loop().create_future()
        budget.waiting[granted] = _Wait(self, size, may_overdraw)
        if self.is_within_share(size):
            budget.owed.add(granted)
        budget.ledger.add(caller, 1)  # Shares are divided among those who hold something.
        try:
            await granted
        finally:
            budget.ledger.add(caller, -1)
            del budget.waiting[granted]
            if granted in budget.owed:
                budget.serve_waiting()

    async def claim(self, size: int) -> bool:
        """`cover` for a request, with a short wait. No overdraft: a call could keep that for hours."""
        if not self.cover(size) and self.is_within_share(size):
            with suppress(TimeoutError):
                async with asyncio.timeout(CLAIM_SECONDS):
                    await self.wait_to_cover(size, may_overdraw=False)
        return size <= self.size

    def shrink(self, size: int) -> None:
        if self.give_back(size):
            self.account.budget.serve_waiting()

    def give_back(self, size: int) -> bool:
        """Shrink to `size`, and wake nobody. True if that has freed room or the overdraft."""
        if size >= self.size:
            return False
        self.size = size
        if size > self._counted:
            return False
        caller, budget, _ = self.account
        budget.ledger.add(caller, size - self._counted)
        self._counted = size
        if budget.overdrawn is self:
            budget.overdrawn = None
        return True

    def take_over(self, other: "Hold") -> None:
        """Take the room of a hold that is not overdrawn, before anyone who waits can."""
        self.size += other.size
        self._counted += other._counted
        other.size = other._counted = 0

    def pass_reserved(self, empty: "Hold", size: int) -> None:
        if size <= min(self.reserved, self._counted):
            self.reserved -= size
            self.size -= size
            self._counted -= size
            empty.size = empty._counted = size

    def keep(self) -> None:
        """Make the hold last until one more `release`."""
        self._users += 1

    def release(self, down_to: int = sys.maxsize) -> None:
        """`down_to` is what any other user of the hold still needs."""
        self._users -= 1
        self.shrink(down_to if self._users else 0)

    __enter__ = keep

    def __exit__(self, *_: object) -> None:
        self.release()
