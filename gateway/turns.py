"""Taking turns on the event loop. An `await` on data that has already arrived lets nobody else run."""

import asyncio
from collections.abc import Hashable
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from gateway.protocol.steps import Steps, at_once

T = TypeVar("T")

TURN_SECONDS = 0.002
OVERRUN_SECONDS = 0.01
BRIEF_BYTES = 128 << 10
"""A message up to this size is read in about a turn, whatever its shape."""
LARGE_BYTES = 4 << 20
"""Merely joining the pieces of a message of this size takes a turn or more."""

_queues: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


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


async def in_turns(steps: Steps[T], size: int, owner: Hashable) -> T:
    """Read a message of that size, and serve others between the steps.

    Readers queue, or a bystander would wait for a long step of each, and each would hold its copies at once.
    Large messages have their own queue. An owner, such as a caller or a child, has one place in each.
    """
    if size <= BRIEF_BYTES:
        return at_once(steps)
    is_large = size >= LARGE_BYTES
    async with _queue(is_large, owner), _queue(is_large):
        if is_large:
            await asyncio.sleep(TURN_SECONDS)
        while True:
            ends = monotonic() + TURN_SECONDS
            try:
                while monotonic() <= ends:
                    next(steps)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            finally:
                # A request takes several rounds of the event loop, so after a long step one is too few.
                await asyncio.sleep(TURN_SECONDS if monotonic() > ends + OVERRUN_SECONDS else 0)


def _queue(*name: Hashable) -> asyncio.Lock:
    return _queues.setdefault((asyncio.get_running_loop(), name), asyncio.Lock())
