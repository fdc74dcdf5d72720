"""Clocks that leave out the time in which a busy machine keeps the test's process waiting."""

import asyncio
import sys
import time

import pytest

TICK_SECONDS = 0.005
LONGEST_TICK_SECONDS = 0.01

_REAL_MONOTONIC, _REAL_TIME = time.monotonic, time.time


class _SteadyClock:
    def __init__(self):
        now = _REAL_MONOTONIC()
        self._epoch = _REAL_TIME() - now
        self._last_tick = now, now

    def monotonic(self):
        real, steady = self._last_tick
        return steady + min(_REAL_MONOTONIC() - real, LONGEST_TICK_SECONDS)

    def time(self):
        return self._epoch + self.monotonic()

    def skip(self, seconds):
        real, steady = self._last_tick
        self._last_tick = real, steady + seconds

    def tick(self):
        steady = self.monotonic()
        self._last_tick = _REAL_MONOTONIC(), steady
        self.next_tick = asyncio.get_running_loop().call_at(steady + TICK_SECONDS, self.tick)


@pytest.fixture
async def steady_clock(monkeypatch):
    """For a test with a limit that must run out in one place and must not in another.

    A wait for a thread or another process still counts. There, set a long limit and `skip` it.
    """
    clock = _SteadyClock()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("time", "gateway", "adapters"):
            for function, real in (("monotonic", _REAL_MONOTONIC), ("time", _REAL_TIME)):
                if getattr(module, function, None) is real:
                    monkeypatch.setattr(module, function, getattr(clock, function))
    clock.tick()
    yield clock
    clock.next_tick.cancel()
    monkeypatch.undo()
