"""One process's view of the migration: it routes, counts clients, judges samples, and trips the guard."""

import logging
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from gateway.migration.counts import MODERN, RELAYED, TRANSLATED
from gateway.migration.guard import reason_to_trip
from gateway.migration.health import UNKNOWN, HealthSnapshot, Sample, is_tool, name_of, subject_of
from gateway.migration.history import RELOADS, History, MigrationEvent, objections
from gateway.migration.meter import Meter
from gateway.migration.routing import Detours, Split
from gateway.migration.shadow import ShadowFindings
from gateway.migration.verdicts import Evidence
from gateway.migration.wording import duration
from gateway.settings.models import Settings
from gateway.telemetry.report import UNDETECTED, CallReport, Client
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

ERRORS = frozenset({"tool_error", "refused", "failed", "unanswered"})
"""The outcomes that the census counts as a client's errors."""
FAR_LONGER = 10
"""A request hangs once it has taken this many times its usual time, and `LEAST_HANG_SECONDS`."""
LEAST_HANG_SECONDS = 1
CHECK_SECONDS = 1
"""The least time between the guard's checks during calls, since each check adds up the whole window."""


class NamedMeter(NamedTuple):
    """An upstream's name, and its server's meter."""

    name: str
    meter: Meter


class Monitor:
    """Routes and judges one pair of upstreams under one set of settings. Making one changes nothing."""

    def __init__(
        self, settings: Settings, legacy: NamedMeter | None, modern: NamedMeter | None, history: History
    ) -> None:
        self.findings = ShadowFindings()
        self._settings = settings
        self._legacy, self._modern = legacy, modern
        self._history = history
        self._clock = history.clock
        self.split = Split(settings, legacy.name, modern.name) if legacy and modern else None
        self.share = self.split.share if self.split else float(legacy is None)
        self.takes_sessions: bool | None = None
        """Whether the only upstream serves legacy clients by itself, once a probe has found that out."""
        self._routing = _routing_digest(settings)
        self._events: list[MigrationEvent] | None = None
        self._last_reload: MigrationEvent | None = None
        self._trips: list[MigrationEvent] = []
        self._objections: dict[tuple[str, str], MigrationEvent] = {}
        self._differed: set[str] = set()
        self._detours = Detours()
        self.rerouted: Callable[[], None] = lambda: None
        """Called when `detours` has changed."""
        self._mark = 0.0
        self._is_check_due = self._has_errors = self._is_unreached = False
        self._next_check = 0.0

    def take_over(self, previous: "Monitor") -> None:
        """Note the reload that puts this monitor in the place of `previous`. That clears a trip."""
        previous._take_samples()
        if previous.share == self.share or not (previous._modern and self._modern):
            self._history.note("reload", "The settings were reloaded")
        else:
            before, after = 100 * previous.share, 100 * self.share
            change = f"The modern server's weight went from {before:.3g}% to {after:.3g}%"
            self._history.note("raise" if self.share > previous.share else "rollback", change)

    def route(self, client: Client, caller: Caller) -> str | None:
        """The upstream for a client that is connecting. None while no upstream's era is known."""
        self._judge(is_urgent=False)
        if client.era == "legacy":
            fell_back = self._history.note_handshake(client, caller.owner)
            # An anonymous client whose probe drew the legacy side must not draw again, or 50% would be 75%.
            return self._choose(client, caller, has_drawn=fell_back and not caller.owner)
        self._history.unsaved.census.seen(client, self._clock())
        name = self._choose(client, caller, has_drawn=False)
        if self._legacy and name == self._legacy.name:
            self._history.turn_away(client, caller.owner)
        return name

    @property
    def detours(self) -> Detours:
        """As of the guard's last check here, and the last news from the store."""
        self._follow_events()
        return self._detours

    def note_needs_session(self, tool: str, needs: bool) -> None:
        if needs != (tool in self.detours.needing_session):
            text = f"{tool} failed without a session" if needs else f"{tool} has been ported"
            self._history.note("needs_session" if needs else "ported", text, subject_of(tool), self._routing)
            self._follow_events()

    def note_comparison(self, subject: str, difference: str | None) -> None:
        """A read that differs now and then is not cleared by its other matches, until a reload."""
        self._judge(is_urgent=False)
        if subject in self._differed:
            return
        if difference:
            self._differed.add(subject)
            self._history.note("differed", difference, subject)
        elif ("matched", subject) in self._objections:
            self._history.note("matched", "", subject)

    def observe(self, report: CallReport) -> None:
        now, tally = self._clock(), self._history.unsaved
        row = tally.census.seen(report.client, now)
        row.calls += 1
        row.features.update(report.features)
        if report.outcome != "ok":
            row.errors += report.outcome in ERRORS
            self._note_failure(report, now)
        lane = RELAYED if report.is_relayed else TRANSLATED
        if report.client.era == "modern":
            lane = MODERN
            row.questions += report.requires_input
            row.follow_ups += report.is_follow_up
            row.lifted += self._legacy is not None and report.upstream == self._legacy.name
        for series in tally.traffic.values():
            series.at(now)[lane] += 1
        self._judge(is_urgent=False)

    def snapshot(self, undetected: Sequence[str] = ()) -> dict[str, Any]:
        """This worker's `Evidence` as plain JSON values. `status.merge` adds up that of all workers."""
        self._judge(is_urgent=True)
        settings, history, now = self._settings, self._history, self._clock()
        legacy, modern = (it and self._side(it) for it in (self._legacy, self._modern))
        old = settings.upstreams.get(legacy.name) if legacy else None
        window_start = now - settings.guard.window_seconds
        tools = [tool for side in (legacy, modern) if side for tool in side.tools]
        evidence = Evidence(
            now=now,
            started=history.started,
            legacy=legacy,
            modern=modern,
            undetected=set(undetected),
            unserved=settings.unserved,
            takes_sessions=bool(self.takes_sessions),
            share=self.share,
            is_lifted=bool(old and old.lift),
            rules=len(settings.rules),
            ruled={it: self.split.by_tool(name_of(it)) for it in tools} if self.split else {},
            detours=self.detours,
            guard_settings=settings.guard.model_dump(),
            tripped=self._trips[0].text if self._trips else None,
            shadow_percent=settings.shadow.percent if settings.shadow else None,
            shadow_tools=list(settings.shadow.tools) if settings.shadow else [],
            findings=self.findings,
            stored=history.stored,
            not_stored=history.not_stored(),
            store_problem=history.store_problem,
            failures=history.failures.counts(now),
            failed_connections=sum(time > window_start for time in history.failed_connections),
        )
        plain: dict[str, Any] = msgspec.to_builtins(evidence)
        return plain

    def _note_failure(self, report: CallReport, now: float) -> None:
        if report.cause:
            client, request = f"{report.client.name} {report.client.version}", report.tool or report.method
            self._history.failures.add(report.cause, client, request, now, report.upstream)
        # No meter measures an era probe, or a legacy server's handshake.
        is_relayed_handshake = report.is_relayed and report.method == "initialize"
        if report.outcome == "failed" and (report.upstream == UNDETECTED or is_relayed_handshake):
            self._history.failed_connections.append(now)

    def _choose(self, client: Client, caller: Caller, has_drawn: bool) -> str | None:
        split, legacy, modern = self.split, self._legacy, self._modern
        if not (split and legacy and modern) or self.detours.is_all_tripped:
            only = legacy or modern
            return only.name if only else None
        era: Era = split.by_rule(client, caller) or ("legacy" if has_drawn else split.by_weight(caller))
        return legacy.name if era == "legacy" else modern.name

    # Samples.

    def _take_samples(self) -> None:
        for side in filter(None, (self._legacy, self._modern)):
            while side.meter.samples:
                sample = side.meter.samples.popleft()
                if sample.ending == "ok" or self._settle_error(sample, side):
                    side.meter.health.record(sample, self._settings.guard.window_seconds)
                    if side is self._modern:
                        self._weigh(sample, side)

    def _weigh(self, sample: Sample, modern: NamedMeter) -> None:
        """Raise or end an objection for a sample of the modern server, and tell the guard of it."""
        self._follow_events()
        subject = sample.subject
        if sample.ending == "ok":
            self._is_check_due |= self._has_errors
            for ended in (subject, "") if self._objections else ():
                if ("succeeded", ended) in self._objections:
                    self._history.note("succeeded", "", ended)
            return
        self._is_check_due, self._is_unreached = True, sample.ending == "unreached"
        track = modern.meter.health.tracks.get(subject)
        is_news = self._legacy and is_tool(subject) and ("succeeded", subject) not in self._objections
        if is_news and track and track.failures_in_a_row(0):
            self._history.note("failing", sample.error, subject)

    def _settle_error(self, sample: Sample, side: NamedMeter) -> bool:
        """Give the sample its final ending and subject. False if it is no evidence."""
        if sample.ending == "abandoned":
            sample.ending = "failed"
            return sample.seconds >= self._hang_seconds(sample.subject, side)
        if sample.ending == "refused" and not self._is_offered(sample.subject):
            sample.subject = UNKNOWN
        return True

    def _is_offered(self, subject: str) -> bool:
        healths = [side.meter.health for side in (self._legacy, self._modern) if side]
        if is_tool(subject) and not any(health.listed for health in healths):
            return True
        return subject in ("server/discover", "tools/list") or any(it.offers(subject) for it in healths)

    def _hang_seconds(self, subject: str, side: NamedMeter) -> float:
        """After how long a request counts as hung, by the other server's usual time or else this one's."""
        other = self._legacy if side is self._modern else self._modern
        tracks = (it.meter.health.tracks.get(subject) for it in (other, side) if it)
        usual = next(filter(None, (track.median_seconds() for track in tracks if track)), 0)
        return min(max(FAR_LONGER * usual, LEAST_HANG_SECONDS), self._settings.guard.hang_seconds)

    def _side(self, watched: NamedMeter) -> HealthSnapshot:
        now = self._clock()
        side = watched.meter.health.snapshot(watched.name, now - self._settings.guard.window_seconds)
        side.listed = side.listed and {it for it in side.listed if self._settings.tools.admits(name_of(it))}
        for it in watched.meter.open:
            # A tool that has succeeded after so long before is slow, and not overdue.
            times = (each.seconds for each in side.track(it.subject).last if each.ending == "ok")
            if now - it.began > max(self._hang_seconds(it.subject, watched), 2 * max(times, default=0)):
                side.overdue.append(it.subject)
        return side

    # The guard.

    def _judge(self, is_urgent: bool) -> None:
        self._follow_events()
        self._take_samples()
        if self._is_check_due and (is_urgent or self._clock() >= self._next_check):
            self._check_guard()

    def _follow_events(self) -> None:
        """A trip here or on another replica holds until a reload anywhere, or a start with other routing."""
        if self._events is self._history.events:
            return
        self._events = self._history.events
        self._objections = objections(self._events)
        reload = None
        found: list[MigrationEvent] = []
        for event in self._events:
            if event.kind in RELOADS:
                reload, found = event, []
            elif event.routing == self._routing:
                found.append(event)
        if reload != self._last_reload and self._modern:
            # The errors that came before a reload must not trip the guard again.
            self._last_reload, self._mark = reload, self._modern.meter.health.mark()
        trips = [event for event in found if event.kind == "trip"]
        for trip in trips:
            if trip not in self._trips and self._legacy and self._modern:
                what = "Its calls" if is_tool(trip.subject) else "All calls"
                log.error(
                    "GUARD TRIPPED for upstream %s: %s. %s go to %s until the settings are reloaded",
                    *(self._modern.name, trip.text, what, self._legacy.name),
                )
        last_words = {it.subject: it.kind for it in found if it.kind in ("needs_session", "ported")}
        detours = Detours(
            any(not is_tool(trip.subject) for trip in trips),
            _tools(trip.subject for trip in trips),
            _tools(subject for subject, kind in last_words.items() if kind == "needs_session"),
        )
        self._trips = trips
        if detours != self._detours:
            self._detours = detours
            self.rerouted()

    def _check_guard(self) -> None:
        guard, legacy, modern, now = self._settings.guard, self._legacy, self._modern, self._clock()
        self._is_check_due, self._next_check = False, now + CHECK_SECONDS
        if not (legacy and modern and guard.enabled) or self._detours.is_all_tripped:
            return
        since = now - guard.window_seconds
        candidate = modern.meter.health.snapshot(modern.name, max(since, self._mark))
        # An early burst of errors is judged again by the successes that bring the calls up to enough.
        self._has_errors = candidate.recent.errors > 0 and candidate.recent.calls < guard.calls
        control, moved = legacy.meter.health.snapshot(legacy.name, since), [it.subject for it in self._trips]
        if concern := reason_to_trip(guard, candidate, control, moved):
            is_cut_short = self._last_reload and self._last_reload.time > since
            period = "after a reload" if is_cut_short else f"within {duration(guard.window_seconds)}"
            subject = "" if self._is_unreached else concern.subject  # Then no tool is to blame.
            self._history.note("trip", concern.words(period), subject, self._routing)
            for each, outcomes in candidate.recent.subjects.items():
                if not subject and outcomes.errors and is_tool(each):
                    self._history.note("failing", outcomes.commonest_error, each)
            self._follow_events()


def _tools(subjects: Iterable[str]) -> frozenset[str]:
    return frozenset(name_of(subject) for subject in subjects if is_tool(subject))


def _routing_digest(settings: Settings) -> str:
    """Stored trips hold this digest, so a key that routes nothing must stay out of it."""
    upstreams = sorted((name, it.url, it.command, it.weight) for name, it in settings.upstreams.items())
    rules = [rule.model_dump(exclude={"tool"} if rule.tool is None else None) for rule in settings.rules]
    routing = upstreams, rules, settings.guard.model_dump(exclude={"slower_percent"})
    return sha256(msgspec.json.encode(routing, enc_hook=str)).hexdigest()[:16]
