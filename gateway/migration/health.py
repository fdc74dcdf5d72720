"""What became of the requests to one server, by subject: a tool, or for other requests the method."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from statistics import median
from typing import Literal

from msgspec import Struct, field

from gateway.migration.wording import blank_unprintable, clip

TOOL = "tools/call "
"""The start of a tool's subject. Its name follows."""
UNKNOWN = "(unknown)"
"""The subject of refused requests for what neither server offers."""
OTHERS = "(others)"

SUBJECTS = 500
CALLERS = 32
MESSAGES = 8
LAST_CALLS = 20
FEW = 3
"""It takes this many requests to show anything: one or two may be bad luck."""
WEEK = 7 * 24 * 3600

_SLICES = 10
_BOUNDS = [0.0001 * 2 ** (step / 4) for step in range(101)]  # 0.1 ms to 56 minutes, 19% apart

Ending = Literal["ok", "refused", "failed", "unreached", "denied", "abandoned", "incapable"]
"""How a request ended at the server.

- `refused`: an error that may be the caller's own mistake, such as a result with `isError`
- `failed`: an internal error, or no answer
- `unreached`: it never arrived, which says nothing of its tool
- `denied`: its credentials were refused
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


class TrackRecord(Struct, gc=False):
    """One subject on one server, for as long as the settings have named that server."""

    ever: Outcomes = field(default_factory=Outcomes)
    last_ok: float = 0.0
    last: list[Sample] = field(default_factory=list)
    """The last `LAST_CALLS` requests, mirrored and denied ones too, oldest first."""

    def median_seconds(self, least: int = 1) -> float | None:
        """Of the last requests that succeeded, if there are that many."""
        seconds = [it.seconds for it in self.last if it.ending == "ok"]
        return median(seconds) if len(seconds) >= least else None

    def failures_in_a_row(self, since: float) -> list[Sample]:
        """The last `FEW` requests, if they all failed after `since`."""
        failed = [it for it in self.last[-FEW:] if it.ending != "ok" and it.ended > since]
        return failed if len(failed) == FEW else []

    def absorb(self, other: "TrackRecord") -> None:
        self.ever.absorb(other.ever)
        self.last_ok = max(self.last_ok, other.last_ok)
        self.last = sorted(self.last + other.last, key=lambda it: it.ended)[-LAST_CALLS:]


class Probe(Struct, gc=False):
    """What came of the gateway's own last request to a server."""

    ended: float = 0.0
    seconds: float = 0.0
    problem: str | None = None


class HealthSnapshot(Struct):
    """One upstream's health at one moment, in a form that adds up over workers."""

    name: str
    recent: Window
    tracks: dict[str, TrackRecord]
    listed: set[str] | None
    """The subjects of its tools, if it has given a list."""
    probe: Probe
    overdue: list[str] = field(default_factory=list)
    """The subject of each request that is still open, and has waited too long."""

    @property
    def ever(self) -> Counts:
        return total(track.ever for track in self.tracks.values())

    @property
    def tools(self) -> set[str]:
        """Those that it lists or, without a list, has run."""
        worked = {subject for subject, it in self.tracks.items() if it.last_ok and is_tool(subject)}
        return worked if self.listed is None else self.listed

    def track(self, subject: str) -> TrackRecord:
        return self.tracks.get(subject) or TrackRecord()

    def absorb(self, other: "HealthSnapshot") -> None:
        self.recent.absorb(other.recent)
        for subject, track in other.tracks.items():
            self.tracks.setdefault(subject, TrackRecord()).absorb(track)
        if other.listed is not None:
            self.listed = other.listed | (self.listed or set())
        self.probe = other.probe if other.probe.problem else self.probe
        self.overdue += other.overdue


def total(each: Iterable[Counts]) -> Counts:
    result = Counts()
    for counts in each:
        result.calls += counts.calls
        result.errors += counts.errors
    return result


def subject_of(tool: str) -> str:
    return TOOL + blank_unprintable(clip(tool, 128))  # The longest name that the protocol recommends.


def is_tool(subject: str) -> bool:
    return subject.startswith(TOOL)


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
        self.listed: dict[str, tuple[str, float]] | None = None
        """By a tool's subject, the credential to which it was last listed, and when."""
        self.probe = Probe()
        self._slices: deque[_Slice] = deque(maxlen=4 * _SLICES)
        self._serial = 0
        self._slice_ends = 0.0

    def record(self, sample: Sample, window_seconds: float) -> None:
        """A mirrored or denied request is only among its subject's last: no figure or trip rests on it."""
        subject = sample.subject
        if (track := self.tracks.get(subject)) is None:
            subject = subject if len(self.tracks) < SUBJECTS else OTHERS
            track = self.tracks.setdefault(subject, TrackRecord())
        track.last.append(sample)
        del track.last[:-LAST_CALLS]
        if sample.ending == "ok":
            track.last_ok = sample.ended
        if sample.is_mirrored or sample.ending == "denied":
            return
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

    def note_list(self, tools: list[str], credential: str, is_first_page: bool, now: float) -> None:
        """Lists differ by caller, so a new one outdates only what was listed to the same credential."""
        listed = {
            subject: (to, time)
            for subject, (to, time) in (self.listed or {}).items()
            if now - time < WEEK and not (is_first_page and to == credential)
        }
        room = 4 * SUBJECTS - len(listed)
        self.listed = listed | {subject_of(name): (credential, now) for name in tools[:room]}

    def snapshot(self, name: str, since: float, mark: int = 0) -> HealthSnapshot:
        recent = Window()
        for each in self._slices:
            if each.began > since and each.serial > mark:
                recent.absorb(each.window)
        listed = None if self.listed is None else set(self.listed)
        return HealthSnapshot(name, recent, self.tracks, listed, self.probe)

    def offers(self, subject: str) -> bool:
        track = self.tracks.get(subject)
        return subject in (self.listed or ()) or bool(track and track.last_ok)

    def _begin_slice(self, now: float, window_seconds: float) -> None:
        while self._slices and self._slices[0].began <= now - window_seconds:
            self._slices.popleft()
        self._serial += 1
        self._slices.append(_Slice(self._serial, now, Window()))
        self._slice_ends = now + window_seconds / _SLICES
