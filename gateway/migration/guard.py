"""The modern server's errors against the legacy server's, subject by subject."""

from collections.abc import Collection
from math import sqrt
from typing import NamedTuple

from gateway.migration.health import FEW, UNKNOWN, Counts, HealthSnapshot, Outcomes, name_of, total
from gateway.settings.models import Guard

SUBJECT_CALLS = 10
"""The calls that one subject needs before its error rate can trip the guard, or serve as the baseline."""
_SURE, _LIKELY = 3.3, 2.0
"""Thresholds for the z-score. The guard tests again after every error, so a trip needs the stricter one."""


class Concern(NamedTuple):
    """A subject that fails more often on the modern server. The empty subject is the server as a whole."""

    is_certain: bool
    """The excess is beyond both chance and the margin."""
    subject: str
    counts: Counts
    """Without the caller who had the most errors, if enough others have called."""
    usual: float | None
    """The legacy server's error rate, if it has had such calls."""
    error: str

    def words(self, period: str) -> str:
        failed = f"{self.counts.errors:,} of {self.counts.calls:,}"
        what = f"{name_of(self.subject)} failed {failed} calls" if self.subject else f"{failed} calls failed"
        against = "" if self.usual is None else f", against {self.usual:.0%} on the legacy server"
        return f"{what} {period}{against}, most often with “{self.error}”"


def reason_to_trip(
    guard: Guard, modern: HealthSnapshot, legacy: HealthSnapshot, moved: Collection[str] = ()
) -> Concern | None:
    """`moved`: the subjects that have tripped already, whose errors say nothing of the rest."""
    if modern.recent.calls < guard.calls:
        return None
    for concern in concerns(guard, modern, legacy, moved):
        enough = min(SUBJECT_CALLS, guard.calls) if concern.subject else guard.calls
        if concern.is_certain and concern.counts.calls >= enough:
            return concern
    return None


def concerns(
    guard: Guard, modern: HealthSnapshot, legacy: HealthSnapshot, moved: Collection[str] = ()
) -> list[Concern]:
    """The concerns of the window, gravest first."""
    subjects = {name: it for name, it in modern.recent.subjects.items() if name not in (UNKNOWN, *moved)}
    found, judged, expected_errors = [], [], 0.0
    for subject, outcomes in subjects.items():
        usual, counts = _usual(guard, legacy, subject), _without_worst_caller(outcomes)
        judged.append(counts)
        expected_errors += counts.calls * usual.rate
        # It takes a few calls by others to show that one caller's errors are its own.
        shown = counts if counts.calls >= FEW else outcomes
        if _certainty(guard, shown, usual):
            is_certain = _certainty(guard, counts, usual) == 2
            rate = usual.rate if subject in legacy.tracks else None
            found.append(Concern(is_certain, subject, shown, rate, outcomes.commonest_error))
    # Errors that are spread thinly over many subjects show only in the sum.
    whole, calls = total(judged), max(legacy.ever.calls, guard.calls)
    usual = Counts(calls, round(calls * expected_errors / max(whole.calls, 1)))
    if certainty := _certainty(guard, whole, usual):
        error = max(subjects.values(), key=lambda it: it.errors).commonest_error
        found.append(Concern(certainty == 2, "", whole, usual.rate if legacy.tracks else None, error))
    return sorted(found, key=lambda it: (not it.is_certain, not it.subject, -it.counts.errors))


def _usual(guard: Guard, legacy: HealthSnapshot, subject: str) -> Counts:
    """The legacy server's calls and errors for a subject: the baseline for the modern server's.

    A legacy server with little weight has few recent calls, so its whole past is used. The calls count as at
    least `SUBJECT_CALLS`, so that a few unlucky ones cannot make a high error rate look usual.
    """
    outcomes = legacy.recent.subjects.get(subject)
    if outcomes is None or outcomes.calls < guard.calls:
        outcomes = legacy.track(subject).ever
    others = _without_worst_caller(outcomes)
    counts = others if others.calls >= SUBJECT_CALLS else outcomes
    return Counts(max(counts.calls, SUBJECT_CALLS), counts.errors)


def _without_worst_caller(outcomes: Outcomes) -> Counts:
    """Leave out the caller with the most errors: it stays on one server, which its mistakes would blame."""
    worst = max(outcomes.callers.values(), key=lambda it: it.errors, default=None)
    if worst is None or not worst.errors:
        return Counts(outcomes.calls, outcomes.errors)
    return Counts(outcomes.calls - worst.calls, outcomes.errors - worst.errors)


def _certainty(guard: Guard, counts: Counts, usual: Counts) -> int:
    """By a two-proportion z-test: 2 if it fails more by the margin, 1 if it may, and else 0."""
    excess, margin = counts.rate - usual.rate, guard.margin_percent / 100
    if counts.errors < FEW or excess <= margin / 2:
        return 0
    pooled = total((counts, usual)).rate
    z = excess / sqrt(pooled * (1 - pooled) * (1 / counts.calls + 1 / usual.calls))
    return (z >= _SURE) + (excess > margin and z >= _LIKELY)
