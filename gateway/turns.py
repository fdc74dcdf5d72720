"""Taking turns on the event loop. An `await` on data that has already arrived lets nobody else run."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.002
LARGE_BYTES = 4 << 20


class Turn:
    """The time for which one stream, connection or child may work before others are served."""

    __slots__ = ("_ends",)

    def __init__(self) -> None:
        self._ends = monotonic() + TURN_SECONDS

    @property
    def is_over(self) -> bool:
        return monotonic() > self._ends

    async def give_way(self) -> None:
        """If the turn is over, let all other work that is ready run, and begin the next."""
        if self.is_over:
            await asyncio.sleep(0)
            self._ends = monotonic() + TURN_SECONDS


async def in_own_turn(parse: Callable[[bytes], T], data: bytes) -> T:
    """Parse a message. That cannot pause, so for a large one others are served before and after.

    The copies around it would otherwise add to their wait. A request takes several rounds of the event
    loop, so `sleep(0)` is too short.
    """
    if len(data) < LARGE_BYTES:
        return parse(data)
    await asyncio.sleep(TURN_SECONDS)
    parsed = parse(data)
    await asyncio.sleep(TURN_SECONDS)
    return parsed
