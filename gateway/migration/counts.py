"""Bounded tables of a mount's calls: by client, by time, and by cause of failure."""

from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.migration.health import OTHERS, add_up
from gateway.migration.wording import clip
from gateway.protocol.faults import Cause, Remedy
from gateway.telemetry.report import Client

ROWS = 500
FAILURE_KINDS = 200
RECENT_SECONDS = 3600
_CAUSE_CHARACTERS = 300

LANES = ("relayed", "translated", "modern")
"""A legacy client on the legacy server, a legacy client on the modern server, a modern client."""
RELAYED, TRANSLATED, MODERN = range(3)

SCALES = {"minutes": (60, 60), "hours": (3600, 7 * 24)}
"""The seconds in a period, and the number of periods kept."""

Periods = list[list[int]]
"""Each period holds its start in Unix time, then a count for each lane."""


class CensusRow(Struct, gc=False):
    """What one kind of client has done."""

    client: Client
    calls: int = 0
    errors: int = 0
    last_seen: float = 0.0
    features: set[str] = field(default_factory=set)
    handshakes: int = 0
    fallbacks: int = 0
    """The handshakes that followed the client's own modern probe, which the gateway had turned away."""
    questions: int = 0
    follow_ups: int = 0
    """How often a modern client got `input_required`, and how often it came back after one."""
    lifted: int = 0
    """The calls of a modern client that a legacy server answered."""


class Census:
    """A bounded table of clients."""

    def __init__(self) -> None:
        self._rows: dict[Client, CensusRow] = {}

    def seen(self, client: Client, now: float) -> CensusRow:
        if (row := self._rows.get(client)) is None:
            name, version, protocol = map(clip, (client.name, client.version, client.protocol))
            row = self._row(replace(client, name=name, version=version, protocol=protocol))
        row.last_seen = now
        return row

    def absorb(self, rows: Iterable[CensusRow]) -> None:
        for row in rows:
            self._add(row.client, row)

    def rows(self) -> list[CensusRow]:
        return list(self._rows.values())

    def _add(self, client: Client, row: CensusRow) -> None:
        self._rows[client] = add_up([self._row(client), row])

    def _row(self, client: Client) -> CensusRow:
        if client not in self._rows:
            if len(self._rows) >= ROWS:
                self._fold_quiet_half()
            self._rows[client] = CensusRow(client)
        return self._rows[client]

    def _fold_quiet_half(self) -> None:
        """Merge the quieter rows into `OTHERS`, so that invented names displace no busy client."""
        ranked = sorted(self._rows.values(), key=lambda row: (row.calls, row.last_seen), reverse=True)
        self._rows = {row.client: row for row in ranked[: ROWS // 2]}
        for row in ranked[ROWS // 2 :]:
            self._add(Client(OTHERS, "", row.client.era, "", ""), row)


class TrafficSeries:
    """The calls of each lane in the last `length` periods of `step` seconds."""

    def __init__(self, step: int, length: int) -> None:
        self._step = step
        self._length = length
        self._periods: dict[int, list[int]] = {}

    def at(self, time: float) -> list[int]:
        """The counts of the period that holds this time."""
        if (start := int(time) // self._step * self._step) not in self._periods:
            oldest = start - self._step * self._length
            self._periods = {it: counts for it, counts in self._periods.items() if it > oldest}
            self._periods[start] = [0] * len(LANES)
        return self._periods[start]

    def periods(self, now: float) -> Periods:
        """The last `length` periods up to the present, including those without calls."""
        last = int(now) // self._step * self._step
        starts = range(last - self._step * (self._length - 1), last + 1, self._step)
        return [[start, *self._periods.get(start, [0] * len(LANES))] for start in starts]

    def absorb(self, periods: Iterable[list[int]]) -> None:
        for start, *counts in periods:
            held = self.at(start)
            held[:] = map(sum, zip(held, counts, strict=True))


class FailureCount(Struct, gc=False):
    """How often one client has met one cause at one tool, with no pause as long as `RECENT_SECONDS`."""

    cause: Cause
    client: str
    request: str
    """The tool, or else the method or the HTTP request."""
    count: int
    last_seen: float
    upstream: str = ""


class RecentFailures:
    """A table of at most `FAILURE_KINDS` kinds of failure. When it is full, the stalest kind is dropped."""

    def __init__(self, counts: Iterable[FailureCount] = ()) -> None:
        self._counts: dict[tuple[Cause, str, str, str], FailureCount] = {}
        for it in sorted(counts, key=lambda it: it.last_seen):
            self.add(it.cause, it.client, it.request, it.last_seen, it.upstream, it.count)

    def add(
        self, cause: Cause, client: str, request: str, now: float, upstream: str = "", count: int = 1
    ) -> None:
        kind = Cause(clip(cause.words, _CAUSE_CHARACTERS), cause.remedy), clip(client), clip(request)
        earlier = self._counts.pop((*kind, upstream), None)
        if earlier and now - earlier.last_seen < RECENT_SECONDS:
            count += earlier.count
        self._counts[*kind, upstream] = FailureCount(*kind, count, now, upstream)
        if len(self._counts) > FAILURE_KINDS:
            del self._counts[next(iter(self._counts))]

    def retract(self, remedy: Remedy) -> None:
        """Take back the newest failure with this remedy."""
        if newest := next((it for it in self.counts(0) if it.cause.remedy == remedy), None):
            newest.count -= 1

    def counts(self, now: float) -> list[FailureCount]:
        """The failures of the last `RECENT_SECONDS`, newest first."""
        newest_first = reversed(self._counts.values())
        return [it for it in newest_first if it.count and now - it.last_seen < RECENT_SECONDS]
