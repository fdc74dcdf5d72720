"""The two questions of a migration, each answered from the evidence alone. This does no I/O."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gateway.migration.counts import CensusRow, FailureCount
from gateway.migration.guard import concerns
from gateway.migration.health import FEW, UNKNOWN, WEEK, HealthSnapshot, is_tool, name_of, subject_of
from gateway.migration.history import HistoryRecord, MigrationEvent, objections
from gateway.migration.routing import Detours, Facts, whereabouts
from gateway.migration.shadow import ShadowFindings, commonest_first
from gateway.migration.wording import ago, counted, duration, listing
from gateway.settings.models import Guard
from gateway.upstream.probe import Era

FRESH_SECONDS = 15
"""For this long, an answer to the probe shows that a server is alive."""
SLOWER_SECONDS = 0.1

_CONTENT_READS = ("resources/read", "prompts/get")
_TRY_IT = "Fix it, then have it succeed there: through [shadow] or a rule, if it gets no calls."


class Evidence(Struct, dict=True):
    """All that is known of one mount: in one worker, and then added up over all."""

    now: float
    started: float
    legacy: HealthSnapshot | None
    modern: HealthSnapshot | None
    undetected: set[str]
    unserved: dict[str, str]
    takes_sessions: bool
    share: float
    is_lifted: bool
    rules: int
    ruled: dict[str, Era | None]
    detours: Detours
    guard_settings: dict[str, Any]
    tripped: str | None
    shadow_percent: float | None
    shadow_tools: list[str]
    findings: ShadowFindings
    stored: HistoryRecord | None
    not_stored: list[HistoryRecord]
    store_problem: str | None
    failures: list[FailureCount]
    failed_connections: int
    census: list[CensusRow] = []
    events: list[MigrationEvent] = []
    """These two are filled in from the records when the workers are added up."""

    @cached_property
    def guard(self) -> Guard:
        return Guard(**self.guard_settings)

    @property
    def sides(self) -> dict[Era, HealthSnapshot]:
        sides: dict[Era, HealthSnapshot | None] = {"legacy": self.legacy, "modern": self.modern}
        return {era: side for era, side in sides.items() if side}

    @cached_property
    def tools(self) -> dict[str, list[Era]]:
        """By each tool's subject, the sides that have it."""
        having = {era: side.tools for era, side in self.sides.items()}
        listed = set[str]().union(*having.values())
        for era, side in self.sides.items():
            # A tool may be hidden from all who have listed, and still work.
            worked = {tool for tool, it in side.recent.subjects.items() if it.calls > it.errors}
            having[era] = having[era] | set(filter(is_tool, worked - listed))
        every = sorted(set[str]().union(*having.values()))
        return {tool: [era for era in having if tool in having[era]] for tool in every}

    @cached_property
    def has_lists(self) -> bool:
        return all(side.listed is not None for side in self.sides.values())

    @property
    def unknown_shadow_tools(self) -> list[str]:
        return [name for name in self.shadow_tools if not self.exists(subject_of(name))]

    def exists(self, subject: str) -> bool:
        """A name that neither side lists never counts."""
        return subject in self.tools or not self.has_lists if is_tool(subject) else subject != UNKNOWN

    def whereabouts(self, tool: str) -> tuple[str, str]:
        having, name, detours = self.tools[tool], name_of(tool), self.detours
        needs_session = name in detours.needing_session
        if len(self.sides) == 1 and not needs_session:
            return having[0], "the only upstream"
        only_on = having[0] if len(having) < len(self.sides) and self.has_lists else None
        is_tripped = detours.is_all_tripped or name in detours.tripped
        ruled = self.ruled.get(tool)
        return whereabouts(Facts("modern", self.share, ruled, is_tripped, needs_session, only_on))

    def standing(self, *kinds: str) -> list[MigrationEvent]:
        return [it for it in objections(self.events).values() if it.kind in kinds and self.exists(it.subject)]


class Finding(NamedTuple):
    """How one condition stands. It is met if there is nothing to do next."""

    text: str
    next: str = ""
    is_certain: bool = False
    """Statistics or a comparison show a fault, so waiting will not help."""


def may_raise_weight(it: Evidence) -> dict[str, Any]:
    """Not yet, unless every condition is met."""
    modern, legacy = it.modern, it.legacy
    if modern is None or it.undetected:
        found = {"answers": _is_known(it)}
    else:
        found = {"answers": _answers(it, modern), "tools_work": _tools_work(it, modern)}
        found["none_overdue"] = _none_overdue(modern)
        if legacy:
            found["guard"] = _guard(it, modern)
            found["reads_match"] = _reads_match(it)
            found["error_rates"] = _error_rates(it, modern, legacy)
            found["speed"] = _speed(it, modern, legacy)
        if it.share == 1:
            found["nothing_left"] = _nothing_left(it, modern)
        else:
            found["enough_calls"] = _enough_calls(it, modern)
    lines = [{"name": name, "met": not f.next, "text": f.text, "next": f.next} for name, f in found.items()]
    if unmet := sorted((f for f in found.values() if f.next), key=lambda f: not f.is_certain):
        verdict = _verdict("no" if unmet[0].is_certain else "wait", unmet[0].text, unmet[0].next)
    elif it.share < 1:
        step = "Move another tool with a rule, or raise the weight by a step. Then reload, and look again."
        verdict = _verdict("yes", found["enough_calls"].text, step)
    elif legacy:
        step = "Remove the legacy upstream once it is quiet."
        verdict = _verdict("done", "The modern server has all the weight, and every tool.", step)
    else:
        verdict = _verdict("done", "The modern server is the only upstream.", "Watch legacy clients leave.")
    return verdict | {"conditions": lines}


def _verdict(answer: Literal["yes", "no", "wait", "done"], reason: str, step: str) -> dict[str, Any]:
    return {"answer": answer, "reason": reason, "next": step}


def _names(subjects: list[str]) -> str:
    return listing([name_of(subject) for subject in subjects])


def _is_known(it: Evidence) -> Finding:
    if it.undetected:
        text = f"The era of {listing(sorted(it.undetected))} is still unknown."
        return Finding(text, "See the log, and check that the server is running.")
    return Finding("There is no modern upstream yet.", "Add it with weight 0, and with [shadow].")


def _answers(it: Evidence, modern: HealthSnapshot) -> Finding:
    if modern.probe.problem or it.now - modern.probe.ended > FRESH_SECONDS:
        problem = modern.probe.problem or "It has not been asked"
        return Finding(f"The modern server fails our probe. {problem}.", "Check that it is running.")
    return Finding("The modern server answers.")


def _failing(it: Evidence, modern: HealthSnapshot) -> Iterator[tuple[str, str]]:
    """Each subject whose last requests all failed, with the error. Events keep that over a restart."""
    last_ok = max((track.last_ok for track in modern.tracks.values()), default=0)
    for event in it.standing("failing"):
        if modern.track(event.subject).last_ok <= event.time:
            yield event.subject, event.text
    for subject, track in modern.tracks.items():
        # A cached list is seldom fetched again, so any success speaks for what is no tool.
        since = max(it.now - WEEK, 0 if is_tool(subject) else last_ok)
        if it.exists(subject) and (failed := track.failures_in_a_row(since)):
            yield subject, failed[-1].error


def _tools_work(it: Evidence, modern: HealthSnapshot) -> Finding:
    failing = {
        subject: error
        for subject, error in _failing(it, modern)
        if not (it.legacy and it.legacy.track(subject).failures_in_a_row(it.now - it.guard.window_seconds))
    }
    if failing:
        text = f"{_names([*failing])} failed on the modern server, and no call has succeeded since"
        return Finding(f"{text}: “{next(iter(failing.values()))}”.", _TRY_IT)
    return Finding("No tool keeps failing there.")


def _none_overdue(modern: HealthSnapshot) -> Finding:
    if waiting := modern.overdue:
        text = f"{counted(len(waiting), 'call')} of {_names(sorted(set(waiting)))}: far longer than usual."
        return Finding(f"The modern server has not answered {text}", "Check whether it hangs.")
    return Finding("No call is overdue.")


def _guard(it: Evidence, modern: HealthSnapshot) -> Finding:
    if it.tripped:
        step = "Fix the server. A reload then ends the trip."
        return Finding(f"The guard has tripped: {it.tripped}.", step, is_certain=True)
    for trip in it.standing("trip"):
        if modern.track(trip.subject).last_ok <= trip.time:
            since = f"Nothing since shows that {name_of(trip.subject) or 'the modern server'} works."
            return Finding(f"The guard tripped {ago(it.now - trip.time)}: {trip.text}. {since}", _TRY_IT)
    return Finding("No trip of the guard stands.")


def _reads_match(it: Evidence) -> Finding:
    findings, fix = it.findings, "Fix the modern server, or add a harmless path to shadow.ignore."
    if findings.mismatched:
        text = (
            f"{findings.mismatched:,} of {findings.matched + findings.mismatched:,} mirrored reads differed."
        )
        commonest = commonest_first(findings.mismatches)[0].words
        return Finding(f"{text} Most often, {commonest}.", f"{fix} Then reload.", is_certain=True)
    for event in it.standing("differed"):
        text = (
            f"A mirrored read differed {ago(it.now - event.time)}, and has not matched since: {event.text}."
        )
        return Finding(text, f"{fix} Then have it mirrored again, from the legacy side.")
    if unknown := it.unknown_shadow_tools:
        text = f"shadow.tools names {listing(unknown)}, which neither server lists."
        return Finding(text, "Correct shadow.tools, and reload.")
    if matches := sum(findings.proven.values()):
        return Finding(f"{_names(sorted(findings.proven))} matched {counted(matches, 'time')}.")
    return Finding("No answer has been compared since the last reload, so a wrong one would go unseen.")


def _error_rates(it: Evidence, modern: HealthSnapshot, legacy: HealthSnapshot) -> Finding:
    for concern in concerns(it.guard, modern, legacy, [s for s in modern.tracks if not it.exists(s)]):
        step = f"Look into the error. It counts for {duration(it.guard.window_seconds)}, even after a fix."
        return Finding(f"On the modern server, {concern.words('lately')}.", step, concern.is_certain)
    return Finding("Its error rates are within the guard's margin.")


def _speed(it: Evidence, modern: HealthSnapshot, legacy: HealthSnapshot) -> Finding:
    for tool in it.tools:
        new, old = (side.track(tool).median_seconds(FEW) for side in (modern, legacy))
        if new is None or old is None or it.now - modern.track(tool).last_ok > WEEK:
            continue
        if new - old > max(old * it.guard.slower_percent / 100, SLOWER_SECONDS):
            text = f"{name_of(tool)} takes {new:.2f} s on the modern server, and {old:.2f} s on the other."
            return Finding(text, "Speed it up, or raise guard.slower_percent.")
    return Finding("No tool is clearly slower.")


def _enough_calls(it: Evidence, modern: HealthSnapshot) -> Finding:
    """Handshakes and lists prove nothing. At weight 0, matches count as well as live calls."""
    recent, proven = modern.recent.subjects, {} if it.share else it.findings.proven
    good = {
        subject: proven.get(subject, 0)
        + (recent[subject].calls - recent[subject].errors if subject in recent else 0)
        for subject in it.tools or _CONTENT_READS
    }
    had, enough = sum(good.values()), it.guard.calls
    if had >= enough:
        untried = [tool for tool, having in it.tools.items() if "modern" in having and not good[tool]]
        rest = f" Nothing recent speaks for {_names(untried)}." if untried else ""
        busiest = sorted(filter(good.get, good), key=lambda subject: -good[subject])
        return Finding(f"{counted(had, 'call')} of {_names(busiest)} succeeded on the modern server.{rest}")
    step = "Wait, or on a quiet deployment lengthen guard.window_seconds."
    if not (it.share or it.shadow_tools or it.rules):
        step = "Name read-only tools in shadow.tools, or move a tool with a rule."
    return Finding(f"{had} of the {enough} calls needed have succeeded on the modern server.", step)


def _nothing_left(it: Evidence, modern: HealthSnapshot) -> Finding:
    if it.legacy and not it.has_lists:
        return Finding("A server has not listed its tools yet.", "Have a client list them.")
    left = [tool for tool in it.tools if it.whereabouts(tool)[0] != "modern"]
    read = it.legacy.recent.subjects if it.legacy else ()
    if left := left + [each for each in _CONTENT_READS if each in read and not modern.track(each).last_ok]:
        return Finding(f"The legacy side still serves {_names(left)}.", "Port or move what is left there.")
    return Finding("No tool is left on the legacy side.")


def may_retire_adapter(it: Evidence) -> dict[str, Any]:
    """A week without a client that needs it covers the jobs that run only weekly."""
    losses: dict[str, set[str]] = {}
    for row in it.census:
        if row.client.era == "legacy" and it.now - row.last_seen < WEEK:
            # A server of both eras keeps its legacy clients, but not what the gateway did for them.
            used = row.features | ({row.client.transport} - {"streamable-http"})
            lost = used if it.takes_sessions else {"the server"}
            if lost:
                losses.setdefault(row.client.name or "(unnamed)", set()).update(lost)
    week = duration(WEEK)
    if losses and it.takes_sessions:
        each = listing([f"{name} ({', '.join(sorted(lost))})" for name, lost in losses.items()])
        reason = f"The server takes legacy sessions itself, but these may lose what they use here: {each}."
        return _verdict("no", reason, "Try those clients on the server itself, or upgrade them.")
    if losses:
        reason = f"{listing([*losses])} used it in the last {week}, and would lose the server."
        return _verdict("no", reason, "Upgrade the clients that the census says need it.")
    if it.legacy or it.undetected:
        reason = "The settings still name an upstream that may need it."
        return _verdict("no", reason, "Finish the migration, and remove the legacy upstream.")
    if it.store_problem:
        reason = f"What other replicas have seen cannot be read. {it.store_problem}."
        return _verdict("wait", reason, "Check the store.")
    if it.now - it.started < WEEK:
        reason = (
            f"No client has needed it, but the census covers only {duration(it.now - it.started)} of {week}."
        )
        return _verdict("wait", reason, "Keep watching. Without a store, a restart begins the count again.")
    return _verdict("yes", f"No client has needed it for {week}.", "Point clients at the server itself.")
