"""The event loop that commands run on, and the signals that reach them."""

import asyncio
import gc
import signal
import sys
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from gateway.app import early_sighup

T = TypeVar("T")

YOUNG_OBJECTS = 10_000
"""How many new objects start a garbage collection."""
REUSED_BYTES = 30 << 20
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(main: Coroutine[Any, Any, T]) -> T:
    # Imported objects stay for good, and calls leave few cycles, so the garbage collector can do less.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    # Once glibc has freed a block, it keeps up to twice that size for reuse (mallopt(3), M_MMAP_THRESHOLD).
    # Otherwise it gives memory back after each burst of large messages, and the next pays for every page.
    bytes(REUSED_BYTES)
    return uvloop.run(main)


def signals() -> asyncio.Queue[int]:
    """From now on the stop signals and SIGHUP come here. On Windows, Ctrl-C and Ctrl-Break come as SIGINT."""
    received: asyncio.Queue[int] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":
        for number in (*STOP_SIGNALS, signal.SIGBREAK):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(received.put_nowait, signal.SIGINT))
    else:
        for number in (*STOP_SIGNALS, signal.SIGHUP):
            loop.add_signal_handler(number, received.put_nowait, number)
        if early_sighup.held:
            received.put_nowait(early_sighup.held.pop())
    return received


async def until_stop_signal(received: asyncio.Queue[int]) -> None:
    while await received.get() not in STOP_SIGNALS:
        pass


async def first_of(*rivals: Awaitable[object]) -> None:
    """Wait until one of them ends, and cancel the others."""
    tasks = [asyncio.ensure_future(each) for each in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        if not task.cancelled():
            task.result()
