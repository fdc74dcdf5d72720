"""What became of the requests to one server, by subject: a tool, or for other requests the method."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import chain
from statistics import median
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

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

Ending = Literal["ok", "refused", "failed", "unreached", "denied", "abandoned"]
"""How a request ended at the server.

- `refused`: an error that may be the caller's own mistake, such as a result with `isError`
- `failed`: an internal error, or no answer
- `unreached`: it never arrived, which says nothing of its tool
- `denied`: its credentials were refused
- `abandoned`: its client gave up. The monitor makes that `failed`, or drops it
"""


def add_up(each: Iterable[Any]) -> Any:
    """Several workers' or periods' records as one. Counts add, collections join, and times give the latest.

    Of anything else, the first that is set stands. The result may share parts with what it was made of.
    """
    parts = [part for part in each if part is not None]
    if len(parts) < 2:
        return parts[0] if parts else None
    match first := parts[0]:
        case Struct():
            return type(first)(*map(add_up, zip(*map(astuple, parts), strict=True)))
        case dict():
            return {key: add_up(part.get(key) for part in parts) for key in dict.fromkeys(chain(*parts))}
        case list() | set() | frozenset():
            return type(first)(chain(*parts))
        case bool() | float():
            return max(parts)
        case int():
            return sum(parts)
    return first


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

    callers: dict[str, Counts] = {}
    """Each caller's counts, without `failed` and `unreached` requests, which are no caller's mistake."""
    messages: dict[str, int] = {}

    @property
    def commonest_error(self) -> str:
        return max(self.messages, key=self.messages.__getitem__, default="")

    def record(self, sample: Sample) -> None:
        self.calls += 1
        if sample.ending in ("ok", "refused"):
            own = self.callers.get(sample.caller) or self._add_caller(sample.caller)
            own.calls += 1
            own.errors += sample.ending == "refused"
        if sample.ending != "ok":
            self.errors += 1
            if sample.error not in self.messages and len(self.messages) >= MESSAGES:
                del self.messages[min(self.messages, key=self.messages.__getitem__)]
            self.messages[sample.error] = self.messages.get(sample.error, 0) + 1

    def _add_caller(self, caller: str) -> Counts:
        """A full table drops the callers with the fewest errors, since the guard needs only the worst."""
        if len(self.callers) >= CALLERS:
            ranked = sorted(self.callers.items(), key=lambda it: (-it[1].errors, -it[1].calls))
            self.callers = dict(ranked[: CALLERS // 4])
        return self.callers.setdefault(caller, Counts())


class Window(Counts, gc=False):
    """The requests of a stretch of time."""

    subjects: dict[str, Outcomes] = {}
    latencies: dict[int, int] = {}
    """A histogram over `_BOUNDS`, which unlike a percentile can be added to another worker's."""

    def milliseconds(self, quantile: float) -> float | None:
        counted = 0
        for bucket, calls in sorted(self.latencies.items()):
            if (counted := counted + calls) >= quantile * self.calls:
                return round(1000 * _BOUNDS[bucket], 1)
        return None


class TrackRecord(Struct, gc=False):
    """One subject on one server, for as long as the settings have named that server."""

    ever: Outcomes = field(default_factory=Outcomes)
    last_ok: float = 0.0
    last: list[Sample] = []
    """The last `LAST_CALLS` requests, mirrored and denied ones too, oldest first."""

    def __post_init__(self) -> None:
        self.last = sorted(self.last, key=lambda it: it.ended)[-LAST_CALLS:]

    def median_seconds(self, least: int = 1) -> float | None:
        """Of the last requests that succeeded, if there are that many."""
        seconds = [it.seconds for it in self.last if it.ending == "ok"]
        return median(seconds) if len(seconds) >= least else None

    def failures_in_a_row(self, since: float) -> list[Sample]:
        """The last `FEW` requests, if they all failed after `since`."""
        failed = [it for it in self.last[-FEW:] if it.ending != "ok" and it.ended > since]
        return failed if len(failed) == FEW else []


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
    overdue: list[str] = []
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


def total(each: Iterable[Counts]) -> Counts:
    each = list(each)
    return Counts(sum(it.calls for it in each), sum(it.errors for it in each))


def subject_of(tool: str) -> str:
    return TOOL + blank_unprintable(clip(tool, 128))  # The longest name that the protocol recommends.


def is_tool(subject: str) -> bool:
    return subject.startswith(TOOL)


def name_of(subject: str) -> str:
    return subject.removeprefix(TOOL)


class Health:
    """Counts one server's requests in one process, both in a sliding window and since it was opened."""

    def __init__(self) -> None:
        self.tracks: dict[str, TrackRecord] = {}
        self.listed: dict[str, tuple[str, float]] | None = None
        """By a tool's subject, the credential to which it was last listed, and when."""
        self.probe = Probe()
        self._slices: deque[tuple[float, Window]] = deque(maxlen=4 * _SLICES)
        """The window in tenths, each with its beginning."""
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
            while self._slices and self._slices[0][0] <= sample.ended - window_seconds:
                self._slices.popleft()
            self._slices.append((sample.ended, Window()))
            self._slice_ends = sample.ended + window_seconds / _SLICES
        window, bucket = self._slices[-1][1], bisect_left(_BOUNDS, sample.seconds, 0, len(_BOUNDS) - 1)
        window.calls += 1
        window.errors += sample.ending != "ok"
        window.latencies[bucket] = window.latencies.get(bucket, 0) + 1
        (window.subjects.get(subject) or window.subjects.setdefault(subject, Outcomes())).record(sample)

    def mark(self) -> float:
        """A `since` for `snapshot` that leaves out all that has been recorded so far."""
        self._slice_ends = 0.0
        return self._slices[-1][0] if self._slices else 0.0

    def note_list(self, tools: list[str], credential: str, is_first_page: bool, now: float) -> None:
        """Lists differ by caller, so a new one outdates only what was listed to the same credential."""
        listed = {
            subject: (to, time)
            for subject, (to, time) in (self.listed or {}).items()
            if now - time < WEEK and not (is_first_page and to == credential)
        }
        room = 4 * SUBJECTS - len(listed)
        self.listed = listed | {subject_of(name): (credential, now) for name in tools[:room]}

    def snapshot(self, name: str, since: float) -> HealthSnapshot:
        recent = add_up(window for began, window in self._slices if began > since) or Window()
        listed = None if self.listed is None else set(self.listed)
        return HealthSnapshot(name, recent, self.tracks, listed, self.probe)

    def offers(self, subject: str) -> bool:
        track = self.tracks.get(subject)
        return subject in (self.listed or ()) or bool(track and track.last_ok)
