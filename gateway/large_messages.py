"""Reading a large message in a thread, so that the event loop goes on serving others."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Options = TypeVarTuple("Options")

INLINE_BYTES = 128 << 10
"""A message up to this size is read in a few milliseconds, whatever its shape."""
HUGE_BYTES = 4 << 20
PAUSE_SECONDS = 0.02

# msgspec holds the GIL for a whole pass, so with more threads a bystander would wait for a pass of each.
# Huge messages have a thread of their own, so that no smaller one queues behind them.
_large = ThreadPoolExecutor(1, "large-messages")
_huge = ThreadPoolExecutor(1, "huge-messages")


async def read_message(read: Callable[[bytes, *Options], T], data: bytes, *options: *Options) -> T:
    """`read(data, *options)`, which must touch nothing that belongs to the event loop."""
    if len(data) <= INLINE_BYTES:
        return read(data, *options)
    loop = asyncio.get_running_loop()
    if len(data) < HUGE_BYTES:
        return await loop.run_in_executor(_large, read, data, *options)

    def read_after_pause() -> T:
        time.sleep(PAUSE_SECONDS)  # Whoever waited for the last huge message is served before this one.
        return read(data, *options)

    return await loop.run_in_executor(_huge, read_after_pause)
