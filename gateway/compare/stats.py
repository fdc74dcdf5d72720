"""Latency summaries that assume nothing of the distribution."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

CONFIDENCE = 0.95


class LatencySummary(Struct):
    """The times of one arm's runs of a step, with their median and 95th percentile."""

    p50_ms: float
    p95_ms: float
    samples_ms: list[float]


class LatencyShift(Struct):
    """The median of B minus A over pairs of neighbouring runs, and its confidence interval."""

    median_ms: float
    low_ms: float
    high_ms: float
    measurable: bool
    """Whether the shift stands out even among all the intervals of its comparison."""


def summarise_latency(samples_ms: Sequence[float]) -> LatencySummary:
    ordered = sorted(samples_ms)
    p95 = ordered[math.ceil(0.95 * len(ordered)) - 1]
    return LatencySummary(round(statistics.median(ordered), 3), p95, list(samples_ms))


def shift(a_ms: Sequence[float], b_ms: Sequence[float], among: int = 1) -> LatencyShift | None:
    """The sign test's interval. None if the pairs are too few for one: it takes six.

    Of `among` intervals, each misses by chance one time in twenty. They share that chance for `measurable`
    (Bonferroni), so that it is wrong in one comparison in twenty, however many steps there are.
    """
    gaps = sorted(round(b - a, 3) for a, b in zip(a_ms, b_ms, strict=True))
    rank = _rank(len(gaps), 1 - CONFIDENCE)
    if rank == 0:
        return None
    strict = _rank(len(gaps), (1 - CONFIDENCE) / among)
    measurable = strict > 0 and (gaps[strict - 1] > 0 or gaps[-strict] < 0)
    return LatencyShift(round(statistics.median(gaps), 3), gaps[rank - 1], gaps[-rank], measurable)


def fewest_pairs(among: int) -> int:
    """How many pairs of runs it takes before any shift can be `measurable`."""
    return math.ceil(math.log2(2 * among / (1 - CONFIDENCE)))


def fails_more_often(a_failed: Sequence[bool], b_failed: Sequence[bool], among: int = 1) -> bool:
    """Whether B failed in more runs than chance explains: the sign test, on the pairs that disagree."""
    only_a = [a for a, b in zip(a_failed, b_failed, strict=True) if a != b]
    return sum(only_a) < _rank(len(only_a), (1 - CONFIDENCE) / among)


def _rank(count: int, chance: float) -> int:
    """The largest k for which fewer than k of `count` coins show heads, or tails, with at most this chance.

    The median lies outside the k-th smallest and the k-th largest of `count` samples just as often.
    """
    rank, ways, total = 0, 1, 1
    while total / 2**count <= chance / 2:
        rank += 1
        ways = ways * (count - rank + 1) // rank
        total += ways
    return rank
