"""The one rule for sharing a limit among callers, and the count of the bytes that each has in flight."""

import asyncio
import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

SMALL_BYTES = 1 << 15
"""A message below this is not counted: the limits on calls and connections bound those."""
GROWTH = 3
"""Reshaping for an old client can repeat structured content as escaped text."""
_MINUTE = 60


def ceiling(limit: int) -> int:
    """What all callers together may hold."""
    return limit + limit // 4


def is_admitted(held: int, total: int, limit: int) -> bool:
    """Whether a caller holds at most four times what is left of 1.25 times the limit, new work included.

    So one caller can use the whole limit, and the next still gets a fifth of it.
    """
    return held <= 5 * limit - 4 * total


def described(caller: str) -> str:
    """A caller's name for the log. That of a proved token is its digest, so only the start is given."""
    if caller.startswith("principal:"):
        return f"user {caller.removeprefix('principal:')[:100]!a}"
    return f"address {caller}" if "." in caller or ":" in caller else f"token digest {caller[:8]}"


class Quota:
    """How much of one limited thing each caller holds in this process."""

    def __init__(self) -> None:
        self.total = 0
        self.held: dict[str, int] = {}

    def admits(self, caller: str, amount: int, limit: int) -> bool:
        return is_admitted(self.held.get(caller, 0) + amount, self.total + amount, limit)

    def add(self, caller: str, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        if held := self.held.pop(caller, 0) + amount:
            self.held[caller] = held


class Budget(Quota):
    """The quota of `limits.buffer_bytes`. Messages that must not be refused can wait for it."""

    def __init__(self, limit: Callable[[], int]) -> None:
        super().__init__()
        self.limit = limit
        self.passing: Hold | None = None
        """The one hold that may pass the quota. Otherwise half-read results could wait for each other."""
        self.of_task: dict[asyncio.Task[Any], Hold] = {}
        self.waiting: dict[Hold, tuple[int, asyncio.Future[None]]] = {}

    @property
    def refusal(self) -> str:
        return f"Too many bytes are in flight: limits.buffer_bytes ({self.limit()})"

    def serve_waiting(self) -> None:
        """Callers who hold least come first, so that one with many unread results cannot keep others out."""
        for hold in sorted(self.waiting, key=lambda hold: self.held.get(hold.account.name, 0)):
            size, granted = self.waiting[hold]
            if not granted.done():
                self.passing = self.passing or hold
                if hold.cover(size):
                    granted.set_result(None)


class Hold:
    """Room in the budget for the largest message that one piece of work has in hand."""

    __slots__ = ("_counted", "_users", "account", "size")

    def __init__(self, account: "Account") -> None:
        self.account = account
        self.size = 0
        self._counted = 0
        """What has passed the quota is left out, so that it takes no room that other callers rely on."""
        self._users = 1

    def cover(self, size: int, may_pass: bool = False) -> bool:
        """Grow to `size` if there is room. `may_pass` is for results and answers, which are no new work."""
        caller, budget, _ = self.account
        if size <= self.size or size < SMALL_BYTES:
            return True
        if budget.admits(caller, size - self._counted, budget.limit()):
            budget.add(caller, size - self._counted)
            self._counted = size
        elif budget.passing is self or (may_pass and budget.passing is None):
            budget.passing = self
        else:
            return False
        self.size = size
        return True

    def fits(self, size: int) -> bool:
        """Whether a message may be written. One that was counted as it was read may have grown since."""
        return self.cover(size, may_pass=True) or size <= GROWTH * self.size

    async def wait_to_cover(self, size: int) -> None:
        if not self.cover(size, may_pass=True):
            waiting, granted = self.account.budget.waiting, asyncio.get_running_loop().create_future()
            waiting[self] = size, granted
            try:
                await granted
            finally:
                del waiting[self]

    def shrink(self, size: int) -> None:
        if size < self.size:
            self.size = size
            if size <= self._counted:
                caller, budget, _ = self.account
                budget.add(caller, size - self._counted)
                self._counted = size
                if budget.passing is self:
                    budget.passing = None
                budget.serve_waiting()

    def take_over(self, other: "Hold") -> None:
        """Take the room of a hold that has not passed the quota, before anyone who waits can."""
        self.size += other.size
        self._counted += other._counted
        other.size = other._counted = 0

    def keep(self) -> None:
        """Make the hold last until one more `release`."""
        self._users += 1

    def release(self, down_to: int = sys.maxsize) -> None:
        """`down_to` is what any other user of the hold still needs."""
        self._users -= 1
        self.shrink(down_to if self._users else 0)


class RateLimit:
    """`limits.calls_per_minute`: a token bucket for each caller, which holds one minute's calls."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._full_at: OrderedDict[str, float] = OrderedDict()
        """When each bucket will be full again, and can be forgotten. The least recently used come first."""

    def refusal(self, caller: str, per_minute: int) -> tuple[str, int] | None:
        """Count a call; or give the reason for refusing it, and the seconds to wait."""
        now = self._clock()
        while self._full_at and next(iter(self._full_at.values())) <= now:
            self._full_at.popitem(last=False)
        full_at = max(self._full_at.get(caller, now), now) + _MINUTE / per_minute
        if (wait := math.ceil(round(full_at - now - _MINUTE, 6))) > 0:
            reason = f"Too many calls: limits.calls_per_minute ({per_minute}). This one was not run"
            return f"{reason}; wait {wait} s and try again", wait
        self._full_at[caller] = full_at
        self._full_at.move_to_end(caller)
        return None


class Account(NamedTuple):
    """A caller as quotas know it, with what the process counts for all callers."""

    name: str
    budget: Budget
    rate: RateLimit

    def hold(self) -> Hold:
        """The hold of the running task, which lasts until that task ends."""
        task, holds = asyncio.current_task(), self.budget.of_task
        assert task
        if task not in holds:
            holds[task] = Hold(self)
            task.add_done_callback(lambda done: holds.pop(done).release())
        return holds[task]


UNCOUNTED = Account("", Budget(lambda: sys.maxsize), RateLimit())
"""For the gateway's own requests, and for the one client of standard input."""
