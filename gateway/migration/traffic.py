"""Calls over time, by the way they took."""

from collections.abc import Iterable

LANES = ("relayed", "translated", "modern")
"""A legacy client on the legacy server, a legacy client on the modern server, a modern client."""
RELAYED, TRANSLATED, MODERN = range(3)

SCALES = {"minutes": (60, 60), "hours": (3600, 7 * 24)}
"""The seconds in a period, and the number of periods kept."""

Periods = list[list[int]]
"""Each period holds its start in Unix time, then a count for each lane."""


class TrafficSeries:
    """The calls of each lane in the last `length` periods of `step` seconds."""

    def __init__(self, step: int, length: int) -> None:
        self._step = step
        self._length = length
        self._periods: dict[int, list[int]] = {}
        self._current = [0] * len(LANES)
        self._current_ends = 0

    def record(self, now: float, lane: int, calls: int) -> None:
        if now >= self._current_ends:
            start = self._start(now)
            self._current_ends = start + self._step
            self._current = self._periods.setdefault(start, [0] * len(LANES))
            if len(self._periods) > self._length:
                del self._periods[min(self._periods)]
        self._current[lane] += calls

    def periods(self, now: float) -> Periods:
        """The last `length` periods up to the present, including those without calls."""
        last = self._start(now)
        starts = range(last - self._step * (self._length - 1), last + 1, self._step)
        return [[start, *self._periods.get(start, [0] * len(LANES))] for start in starts]

    def busy_periods(self, now: float) -> Periods:
        first = self._start(now) - self._step * (self._length - 1)
        return [[start, *counts] for start, counts in sorted(self._periods.items()) if start >= first]

    def absorb(self, periods: Iterable[list[int]]) -> None:
        for start, *counts in periods:
            held = self._periods.setdefault(start, [0] * len(LANES))
            held[:] = [a + b for a, b in zip(held, counts, strict=True)]

    def _start(self, now: float) -> int:
        return int(now) // self._step * self._step
