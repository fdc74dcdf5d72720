"""What became of the requests to one server, by subject: a tool, or for other requests the method."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Literal

from msgspec import Struct, field

TOOL = "tools/call "
"""The start of a tool's subject. Its name follows."""
UNKNOWN = "(unknown)"
"""The subject of refused requests for what neither server offers."""
OTHERS = "(others)"

SUBJECTS = 500
CALLERS = 32
MESSAGES = 8
RECOVERY_CALLS = 10
"""This many successes in a row end a tool's spell of trouble."""
SPELL_CALLS = 100

_SLICES = 10
_BOUNDS = [0.0001 * 2 ** (step / 4) for step in range(101)]  # 0.1 ms to 56 minutes, 19% apart

Ending = Literal["ok", "refused", "failed", "unreached", "abandoned", "incapable"]
"""How a request ended at the server.

- `refused`: an error that may be the caller's own mistake, such as a result with `isError`
- `failed`: an internal error, or no answer
- `unreached`: it never arrived, which says nothing of its tool
- `abandoned`: its client gave up. The monitor makes that `failed`, or drops it
- `incapable`: -32021. The monitor makes that `refused`, or drops it
"""


class Sample(Struct, gc=False):
    """One request to a server, once it has ended."""

    subject: str
    caller: str
    ended: float
    seconds: float
    ending: Ending = "ok"
    error: str = ""
    is_mirrored: bool = False


class Counts(Struct, gc=False):
    """A number of requests, and how many of them were errors."""

    calls: int = 0
    errors: int = 0

    @property
    def rate(self) -> float:
        return self.errors / self.calls if self.calls else 0.0


class Outcomes(Counts, gc=False):
    """The requests for one subject, with who made them and what went wrong."""

    callers: dict[str, Counts] = field(default_factory=dict)
    """Each caller's counts, without `failed` and `unreached` requests, which are no caller's mistake."""
    messages: dict[str, int] = field(default_factory=dict)

    @property
    def commonest_error(self) -> str:
        return max(self.messages, key=self.messages.__getitem__, default="")

    def record(self, sample: Sample) -> None:
        self.calls += 1
        if sample.ending == "ok":
            (self.callers.get(sample.caller) or self._add_caller(sample.caller)).calls += 1
            return
        self.errors += 1
        self._count_message(sample.error, 1)
        if sample.ending == "refused":
            own = self.callers.get(sample.caller) or self._add_caller(sample.caller)
            own.calls += 1
            own.errors += 1

    def absorb(self, other: "Outcomes") -> None:
        self.calls += other.calls
        self.errors += other.errors
        for caller, counts in other.callers.items():
            own = self.callers.get(caller) or self._add_caller(caller)
            own.calls += counts.calls
            own.errors += counts.errors
        for message, times in other.messages.items():
            self._count_message(message, times)

    def _add_caller(self, caller: str) -> Counts:
        """A full table drops the callers with the fewest errors, since the guard needs only the worst."""
        if len(self.callers) >= CALLERS:
            ranked = sorted(self.callers.items(), key=lambda it: (-it[1].errors, -it[1].calls))
            self.callers = dict(ranked[: CALLERS // 4])
        return self.callers.setdefault(caller, Counts())

    def _count_message(self, message: str, times: int) -> None:
        if message not in self.messages and len(self.messages) >= MESSAGES:
            del self.messages[min(self.messages, key=self.messages.__getitem__)]
        self.messages[message] = self.messages.get(message, 0) + times


class Window(Counts, gc=False):
    """The requests of a stretch of time."""

    subjects: dict[str, Outcomes] = field(default_factory=dict)
    latencies: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS))
    """A histogram, which unlike a percentile can be added to another worker's."""

    def milliseconds(self, quantile: float) -> float | None:
        if not self.calls:
            return None
        bucket = bisect_left(list(accumulate(self.latencies)), quantile * self.calls)
        return round(1000 * _BOUNDS[bucket], 1)

    def absorb(self, other: "Window") -> None:
        self.calls += other.calls
        self.errors += other.errors
        self.latencies = [a + b for a, b in zip(self.latencies, other.latencies, strict=True)]
        for subject, outcomes in other.subjects.items():
            self.subjects.setdefault(subject, Outcomes()).absorb(outcomes)


def add_up(windows: Iterable[Window]) -> Window:
    total = Window()
    for window in windows:
        total.absorb(window)
    return total


class TrackRecord(Struct, gc=False):
    """One subject on one server, for as long as the settings have named that server."""

    ever: Outcomes = field(default_factory=Outcomes)
    ok_seconds: float = 0.0
    last_ok: float = 0.0
    spell: Outcomes | None = None
    """The requests since an error, until the tool recovers. They keep a rare tool's errors in view."""
    ok_in_a_row: int = 0

    @property
    def usual_seconds(self) -> float | None:
        successes = self.ever.calls - self.ever.errors
        return self.ok_seconds / successes if successes else None

    def follow_spell(self, sample: Sample) -> None:
        self.ok_in_a_row = self.ok_in_a_row + 1 if sample.ending == "ok" else 0
        if self.ok_in_a_row >= RECOVERY_CALLS:
            self.spell = None
            return
        if self.spell is None or self.spell.calls >= SPELL_CALLS:
            self.spell = Outcomes()
        self.spell.record(sample)

    def absorb(self, other: "TrackRecord") -> None:
        self.ever.absorb(other.ever)
        self.ok_seconds += other.ok_seconds
        self.last_ok = max(self.last_ok, other.last_ok)
        if other.spell:
            self.spell = self.spell or Outcomes()
            self.spell.absorb(other.spell)


class HealthSnapshot(Struct):
    """One upstream's health at one moment, in a form that adds up over workers."""

    name: str
    recent: Window
    tracks: dict[str, TrackRecord]
    listed: set[str] = field(default_factory=set)
    """The subjects of the tools that the server has listed."""
    failed_in_a_row: int = 0
    last_failure: str = ""
    overdue: int = 0
    """Requests that are still open, and have waited too long."""

    @property
    def ever(self) -> Counts:
        return total(track.ever for track in self.tracks.values())

    def absorb(self, other: "HealthSnapshot") -> None:
        self.recent.absorb(other.recent)
        for subject, track in other.tracks.items():
            self.tracks.setdefault(subject, TrackRecord()).absorb(track)
        self.listed |= other.listed
        self.overdue += other.overdue
        if other.failed_in_a_row > self.failed_in_a_row:
            self.failed_in_a_row, self.last_failure = other.failed_in_a_row, other.last_failure


def total(each: Iterable[Counts]) -> Counts:
    result = Counts()
    for counts in each:
        result.calls += counts.calls
        result.errors += counts.errors
    return result


def tools_in(subjects: Mapping[str, object] | set[str]) -> list[str]:
    return [subject for subject in subjects if subject.startswith(TOOL)]


def name_of(subject: str) -> str:
    return subject.removeprefix(TOOL)


class _Slice(Struct, gc=False):
    """A tenth of the sliding window."""

    serial: int
    began: float
    window: Window


class Health:
    """Counts one server's requests in one process, both in a sliding window and since it was opened."""

    def __init__(self) -> None:
        self.tracks: dict[str, TrackRecord] = {}
        self.listed: set[str] = set()
        self._slices: deque[_Slice] = deque(maxlen=4 * _SLICES)
        self._serial = 0
        self._slice_ends = 0.0
        self._failed_in_a_row = 0
        self._last_failure = ""

    def record(self, sample: Sample, window_seconds: float) -> None:
        """Count a sample. A mirrored one only shows that the server works, since the shadow judges those."""
        subject = sample.subject
        if (track := self.tracks.get(subject)) is None:
            subject = subject if len(self.tracks) < SUBJECTS else OTHERS
            track = self.tracks.setdefault(subject, TrackRecord())
        if sample.ending == "ok":
            track.last_ok, self._failed_in_a_row = sample.ended, 0
            if track.spell:
                track.follow_spell(sample)
            if sample.is_mirrored:
                return
            track.ok_seconds += sample.seconds
        elif sample.is_mirrored:
            return
        else:
            self._note_error(track, sample)
        track.ever.record(sample)
        if sample.ended >= self._slice_ends:
            self._begin_slice(sample.ended, window_seconds)
        window = self._slices[-1].window
        window.calls += 1
        window.errors += sample.ending != "ok"
        window.latencies[bisect_left(_BOUNDS, sample.seconds, 0, len(_BOUNDS) - 1)] += 1
        (window.subjects.get(subject) or window.subjects.setdefault(subject, Outcomes())).record(sample)

    def mark(self) -> int:
        """A mark by which `snapshot` can leave out all that has been recorded so far."""
        self._slice_ends = 0.0
        return self._serial

    def snapshot(self, name: str, since: float, mark: int = 0) -> HealthSnapshot:
        recent = add_up(it.window for it in self._slices if it.began > since and it.serial > mark)
        return HealthSnapshot(
            name, recent, self.tracks, self.listed, self._failed_in_a_row, self._last_failure
        )

    def offers(self, subject: str) -> bool:
        track = self.tracks.get(subject)
        return subject in self.listed or bool(track and track.last_ok)

    def _note_error(self, track: TrackRecord, sample: Sample) -> None:
        if sample.ending != "refused":
            self._failed_in_a_row += 1
            self._last_failure = sample.error
        if sample.ending != "unreached" and sample.subject.startswith(TOOL):
            track.follow_spell(sample)

    def _begin_slice(self, now: float, window_seconds: float) -> None:
        while self._slices and self._slices[0].began <= now - window_seconds:
            self._slices.popleft()
        self._serial += 1
        self._slices.append(_Slice(self._serial, now, Window()))
        self._slice_ends = now + window_seconds / _SLICES
