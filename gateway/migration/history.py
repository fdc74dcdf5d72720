"""What a mount has seen. Unlike its monitor this outlasts a reload, and with a store a restart."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal

from msgspec import Struct, field

from gateway.background import BackgroundTasks, is_set_within
from gateway.migration.counts import SCALES, Census, CensusRow, Periods, RecentFailures, TrafficSeries
from gateway.migration.health import WEEK
from gateway.migration.wording import clip
from gateway.store.base import Store, StoreError, change
from gateway.telemetry.report import Client

EVENTS_OF_A_KIND = 20
FALLBACK_SECONDS = 10
FALLBACKS = 1000

OWNER = "eragate:status"
"""The histories' key in the store, in place of a session's id. It is not counted as a session."""
SYNC_SECONDS = 5
HEARTBEAT_SECONDS = 600
GAP_SECONDS = 3600
"""A record that nobody kept for this long may have missed clients: an earlier release keeps none."""
KEPT_SECONDS = 30 * 24 * 3600

EventKind = Literal["trip", "reload", "raise", "rollback", "refused", "needs_session", "ported"]
EvidenceKind = Literal["failing", "succeeded", "differed", "matched"]
ENDED_BY = {"trip": "succeeded", "failing": "succeeded", "differed": "matched"}
"""The kinds of event that are objections, and the kind that ends each."""
RELOADS = ("reload", "raise", "rollback")
"""The kinds of event that are a reload, by what it did to the modern server's weight."""


class MigrationEvent(Struct, frozen=True, omit_defaults=True):
    """Something that the status keeps in view."""

    time: float
    kind: str
    """An `EventKind` or `EvidenceKind`, unless a later release wrote it."""
    text: str
    subject: str = ""
    """The tool or method that it is about. Empty for the whole server."""
    routing: str = ""
    """A digest of the settings under which the guard tripped."""


class HistoryRecord(Struct):
    """A mount's census, traffic and events, as they are stored and added up."""

    since: float
    until: float
    """The mount was watched from `since` to `until`."""
    census: list[CensusRow] = field(default_factory=list)
    traffic: dict[str, Periods] = field(default_factory=dict)
    events: list[MigrationEvent] = field(default_factory=list)
    format: Literal[1] = 1


class HistoryTally:
    """A mount's census, traffic and events while they are counted. A `HistoryRecord` is their stored form."""

    def __init__(self, records: Iterable[HistoryRecord] = ()) -> None:
        self.census = Census()
        self.traffic = {scale: TrafficSeries(*shape) for scale, shape in SCALES.items()}
        self.events: list[MigrationEvent] = []
        for record in records:
            self.census.absorb(record.census)
            for scale, series in self.traffic.items():
                series.absorb(record.traffic.get(scale, ()))
            self.events = newest([*self.events, *record.events])

    def as_record(self, since: float, now: float) -> HistoryRecord:
        traffic = {scale: [p for p in it.periods(now) if any(p[1:])] for scale, it in self.traffic.items()}
        events = [event for event in self.events if now - event.time < WEEK]
        return HistoryRecord(since, now, self.census.rows(), traffic, events)


def newest(events: Iterable[MigrationEvent]) -> list[MigrationEvent]:
    """The newest events of each kind, in order of time. A limit for each kind keeps trips among reloads,
    and the last word on each tool stays, since routing and the verdict follow it.
    """
    ordered = sorted(dict.fromkeys(events), key=lambda event: event.time)
    kinds = {event.kind for event in ordered}
    dropped = {it for kind in kinds for it in [it for it in ordered if it.kind == kind][:-EVENTS_OF_A_KIND]}
    dropped -= {*{(it.kind, it.subject): it for it in ordered}.values()}
    return [event for event in ordered if event not in dropped]


def objections(events: Iterable[MigrationEvent]) -> dict[tuple[str, str], MigrationEvent]:
    """Those that stand, by the kind and subject of the event that would end each."""
    standing = {}
    for event in events:
        if event.kind in ENDED_BY:
            standing[ENDED_BY[event.kind], event.subject] = event
        else:
            standing.pop((event.kind, event.subject), None)
    return standing


class History:
    """One mount's past in one process: what the store last held, and what has happened here since."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.started = clock()
        self.unsaved = HistoryTally()
        self.failures = RecentFailures()
        self.failed_connections: deque[float] = deque(maxlen=10_000)
        """When requests failed before a server's meter saw them. Like `failures`, this is never stored."""
        self.stored: HistoryRecord | None = None
        self.store_problem: str | None = None
        self.events: list[MigrationEvent] = []
        """All known events, stored or not. Each change makes a new list, by which a monitor notices it."""
        self.loaded: Callable[[], object] = lambda: None
        """Called when the store has given news, which may be another replica's trip."""
        self._saving: HistoryRecord | None = None
        self._turned_away: deque[tuple[str, str, float]] = deque(maxlen=FALLBACKS)

    def used(self, client: Client, feature: str) -> None:
        """Note a feature that was used outside any one call."""
        self.unsaved.census.seen(client, self.clock()).features.add(feature)

    def note(self, kind: EventKind | EvidenceKind, text: str, subject: str = "", routing: str = "") -> None:
        event = MigrationEvent(self.clock(), kind, clip(text, 500), subject, routing)
        self.unsaved.events = newest([*self.unsaved.events, event])
        self.events = newest([*self.events, event])

    def turn_away(self, client: Client, owner: str) -> None:
        """Note a modern probe that was sent to the legacy side. Its handshake should follow."""
        self._turned_away.append((owner, clip(client.name), self.clock() + FALLBACK_SECONDS))

    def note_handshake(self, client: Client, owner: str) -> bool:
        """Count a legacy handshake. Returns whether it follows a modern probe that was turned away."""
        now, key = self.clock(), (owner, clip(client.name))
        row = self.unsaved.census.seen(client, now)
        row.handshakes += 1
        if probe := next((it for it in self._turned_away if it[2] > now and it[:2] == key), None):
            self._turned_away.remove(probe)
            self.failures.retract("version")
            row.fallbacks += 1
        return probe is not None

    def not_stored(self) -> list[HistoryRecord]:
        return [*filter(None, [self._saving]), self.unsaved.as_record(self.started, self.clock())]

    @property
    def has_news(self) -> bool:
        return bool(self._saving or self.unsaved.events or self.unsaved.census.rows())

    def begin_saving(self) -> HistoryRecord:
        """The counts that the store lacks. Until `note_saved`, the status and the next save include them."""
        self._saving = HistoryTally(self.not_stored()).as_record(self.started, self.clock())
        self.unsaved = HistoryTally()
        return self._saving

    def note_saved(self, record: HistoryRecord) -> None:
        self._saving = None
        self.note_loaded(record)

    def note_loaded(self, record: HistoryRecord) -> None:
        self.stored = record
        self.events = newest([*self.events, *record.events])
        self.loaded()


class HistoryKeeper:
    """Adds what this process has seen to each mount's record, and reads what the others have added."""

    def __init__(self, store: Store, histories: Callable[[], Mapping[str, History]]) -> None:
        self._store = store
        self._histories = histories
        self._turn = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._running = BackgroundTasks()

    async def __aenter__(self) -> None:
        """Read the store before serving, so that a trip from before a restart applies to the first client."""
        await self.sync()
        self._running.spawn(self._run())

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        await self._running.wait()

    async def _run(self) -> None:
        """The loop is never cancelled: a save cut short may have happened, and would count twice."""
        while not await is_set_within(self._stopping, SYNC_SECONDS):
            await self.sync()
        await self.sync()

    async def sync(self) -> None:
        """Save and reload every mount's history. If the store is down, the counts wait for the next sync."""
        async with self._turn:
            await asyncio.gather(*(self._sync(*each) for each in self._histories().items()))

    async def _sync(self, mount: str, history: History) -> None:
        edit = partial(_with_news, history)
        try:
            if saved := await change(
                self._store, OWNER, f"mount:{mount}", HistoryRecord, edit, lambda _: KEPT_SECONDS
            ):
                history.note_saved(saved)
            history.store_problem = None
        except StoreError as problem:
            history.store_problem = str(problem)


def _with_news(history: History, stored: HistoryRecord | None) -> HistoryRecord | None:
    """Read a stored history, and add what is new in this process. None if there is nothing to save."""
    now = history.clock()
    record = stored or HistoryRecord(now, 0)
    if now - record.until > GAP_SECONDS:
        record.since = now
    if stored:
        history.note_loaded(record)
    if not history.has_news and now - record.until < HEARTBEAT_SECONDS:
        return None
    # `until` must grow with every save: by it, the status picks the newest of its workers' copies.
    until = max(now, record.until + 0.001)
    return HistoryTally([record, history.begin_saving()]).as_record(record.since, until)
