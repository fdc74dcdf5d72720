"""The two questions of a migration, each answered with its reason and what to do next."""

from typing import Literal, NamedTuple

from gateway.migration.census import CensusRow
from gateway.migration.findings import ShadowFindings, commonest_first
from gateway.migration.guard import LEAST_ERRORS, Concern, callers_own_errors, concerns
from gateway.migration.health import TOOL, HealthSnapshot, name_of, tools_in
from gateway.migration.history import MigrationEvent
from gateway.migration.wording import ago, clip, counted, duration, listing
from gateway.settings.models import Guard

QUIET_SECONDS = 7 * 24 * 3600
"""A week without a legacy client covers the jobs that run only weekly."""

_CONTENT_READS = ("resources/read", "prompts/get")
_TRY_IT = "through [shadow] or a rule"


class Verdict(NamedTuple):
    """The answer to one question."""

    answer: Literal["yes", "no", "wait", "done"]
    reason: str
    next: str


class MigrationFacts(NamedTuple):
    """What the verdicts rest on, added up over all workers."""

    now: float
    started: float
    legacy: HealthSnapshot | None
    modern: HealthSnapshot | None
    undetected: list[str]
    share: float
    is_lifted: bool
    guard: Guard
    is_mirroring: bool
    shadow_tools: list[str]
    tripped: str | None
    findings: ShadowFindings
    census: list[CensusRow]
    events: list[MigrationEvent]
    store_problem: str | None

    @property
    def tools(self) -> set[str]:
        """The subjects of the tools that either server has listed, or run with success."""
        sides = list(filter(None, (self.legacy, self.modern)))
        worked = {name for side in sides for name in tools_in(side.tracks) if side.tracks[name].last_ok}
        return worked.union(*(side.listed for side in sides))

    @property
    def unknown_shadow_tools(self) -> list[str]:
        tools, has_list = self.tools, any(side and side.listed for side in (self.legacy, self.modern))
        return [name for name in self.shadow_tools if has_list and clip(TOOL + name) not in tools]

    def traffic_shares(self) -> dict[str, float]:
        """Each tool's part in all tool calls, the busiest first."""
        sides = list(filter(None, (self.legacy, self.modern)))
        calls = {
            tool: sum(side.tracks[tool].ever.calls for side in sides if tool in side.tracks)
            for tool in sorted(self.tools)
        }
        everything = max(sum(calls.values()), 1)
        return {tool: calls[tool] / everything for tool in sorted(calls, key=lambda tool: -calls[tool])}


def may_raise_weight(facts: MigrationFacts) -> Verdict:
    legacy, modern = facts.legacy, facts.modern
    if facts.undetected:
        reason = f"The era of {' and '.join(facts.undetected)} is still unknown."
        return Verdict("no", reason, "See the log, and check that the server is running.")
    if modern is None:
        return Verdict("no", "There is no modern upstream yet.", "Add it with weight 0, and with [shadow].")
    if legacy is None:
        return Verdict("done", "The modern server is the only upstream.", "Watch the legacy clients leave.")
    found = concerns(facts.guard, modern, legacy)
    if objection := _failure(facts, modern, found) or _open_trip(facts, modern):
        if facts.is_lifted:
            return objection
        # Without lifting only a modern client's probe is routed, so no trip or weight moves its calls.
        unmoved = f"Modern clients still reach it, even at weight 0: lift = true on {legacy.name} moves them."
        return objection._replace(next=f"{objection.next} {unmoved}")
    if facts.share == 1 and not (found or facts.findings.mismatched or modern.overdue >= LEAST_ERRORS):
        return Verdict(
            "done", "The modern server has all the weight.", "Remove the legacy upstream once it is quiet."
        )
    return _mismatch(facts.findings) or _doubt(facts, modern, found) or _by_evidence(facts, modern)


def _failure(facts: MigrationFacts, modern: HealthSnapshot, found: list[Concern]) -> Verdict | None:
    if facts.tripped:
        whom = "" if facts.is_lifted else " for new sessions"
        reason = f"The guard has shut off the modern server{whom}: {facts.tripped}."
        return Verdict("no", reason, "Fix the server or set its weight to 0. A reload clears the trip.")
    fix = "Set its weight to 0, and fix it." if facts.share else f"Fix it, then try it {_TRY_IT}."
    if found and found[0].grade == "worse":
        others = [name_of(it.subject) for it in found[1:] if it.subject and it.grade == "worse"]
        also = f" Also failing: {listing(others)}." if others else ""
        return Verdict("no", f"On the modern server, {found[0].words()}.{also}", f"{fix} {_linger(facts)}")
    if modern.failed_in_a_row >= LEAST_ERRORS:
        failed = f"The modern server's last {modern.failed_in_a_row:,} requests failed"
        return Verdict("no", f"{failed}, the latest with “{modern.last_failure}”.", fix)
    return None


def _linger(facts: MigrationFacts) -> str:
    return f"These errors count for {duration(facts.guard.window_seconds)}, even after a fix in place."


def _open_trip(facts: MigrationFacts, modern: HealthSnapshot) -> Verdict | None:
    """A reload clears a trip, but only a later success shows that its cause is gone."""
    trip = next((event for event in reversed(facts.events) if event.kind == "trip"), None)
    if trip is None:
        return None
    is_tool = trip.subject.startswith(TOOL)
    culprits = {trip.subject} if is_tool else facts.tools or set(modern.tracks)
    if any(track.last_ok > trip.time for subject, track in modern.tracks.items() if subject in culprits):
        return None
    what = name_of(trip.subject) if is_tool else "the modern server"
    reason = f"The guard tripped {ago(facts.now - trip.time)}: {trip.text}."
    return Verdict(
        "no", f"{reason} Nothing since shows that {what} works.", f"Fix it, then try it {_TRY_IT}."
    )


def _mismatch(findings: ShadowFindings) -> Verdict | None:
    if not findings.mismatched:
        return None
    first, mirrored = commonest_first(findings.mismatches)[0], findings.matched + findings.mismatched
    place = "" if first.path in ("$", "") else f" at {first.path}"
    reason = (
        f"{findings.mismatched:,} of {mirrored:,} mirrored reads got a different answer. "
        f"Most often, {first.name or first.method} {first.description}{place}."
    )
    harmless = ", or add a harmless path to shadow.ignore" if place else ""
    return Verdict("no", reason, f"Fix the modern server{harmless}. Then reload, to count afresh.")


def _doubt(facts: MigrationFacts, modern: HealthSnapshot, found: list[Concern]) -> Verdict | None:
    if modern.overdue >= LEAST_ERRORS:
        reason = f"{modern.overdue:,} calls are waiting for the modern server, far longer than usual."
        return Verdict("wait", reason, "Check whether it hangs.")
    if found:
        reason = f"On the modern server, {found[0].words()}."
        if found[0].grade == "one caller":
            reason += " One caller had all those errors, so they may be its own mistakes."
            return Verdict("wait", reason, f"Have another caller try {name_of(found[0].subject)}.")
        if found[0].grade == "within margin":
            margin = f"the guard's margin of {facts.guard.margin_percent:g} points"
            reason += f" That is too many for chance, though within {margin}."
            return Verdict("wait", reason, f"Look into the error. {_linger(facts)}")
        return Verdict(
            "wait", f"{reason} That may be chance.", "Look into the error, or wait for more calls."
        )
    if unknown := facts.unknown_shadow_tools:
        reason = f"shadow.tools names {listing(unknown)}, which neither server lists."
        return Verdict("wait", reason, "Correct shadow.tools, and reload.")
    return None


def _by_evidence(facts: MigrationFacts, modern: HealthSnapshot) -> Verdict:
    """The verdict by how many tool calls succeeded. Without tools, reads of resources and prompts count."""
    counting, enough, window = facts.tools, facts.guard.calls, duration(facts.guard.window_seconds)
    noun, counting = ("tool calls", counting) if counting else ("reads", set(_CONTENT_READS))
    recent = modern.recent.subjects
    answered = {it: recent[it].calls - recent[it].errors for it in counting if it in recent}
    matched = {it: times for it, times in facts.findings.proven.items() if it in counting}
    had = sum(answered.values()) + (0 if facts.share else sum(matched.values()))
    if had < enough and facts.share:
        reason = f"The modern server has answered {had} of the {enough} {noun} needed within {window}."
        return Verdict("wait", reason, "Wait, or on a quiet deployment lengthen guard.window_seconds.")
    if had < enough:
        reason = f"{had} of the {enough} {noun} needed have succeeded on the modern server."
        if not facts.is_mirroring:
            return Verdict("wait", f"{reason} Nothing is mirrored.", "Add [shadow], or give it a rule.")
        if facts.tools and not facts.shadow_tools:
            return Verdict("wait", f"{reason} No tool is mirrored.", "Name read-only tools in shadow.tools.")
        return Verdict("wait", reason, "Wait for more calls to be mirrored.")
    silence = facts.now - max((track.last_ok for track in modern.tracks.values()), default=facts.started)
    if silence > facts.guard.window_seconds:
        reason = f"The modern server last answered {ago(silence)}."
        return Verdict("wait", reason, "Make a call that is mirrored, to show that it still runs.")
    step = "Raise the weight by a step" if facts.share else "Give it a small weight"
    return Verdict("yes", _grounds(facts, modern, answered, matched), f"{step}, reload, and look again.")


def _grounds(
    facts: MigrationFacts, modern: HealthSnapshot, answered: dict[str, int], matched: dict[str, int]
) -> str:
    """The reason for a yes: which tools have worked on the modern server, and which are unproven."""

    def names(counts: dict[str, int]) -> str:
        return listing([name_of(it) for it in sorted(counts, key=lambda it: (-counts[it], it)) if counts[it]])

    parts = []
    if calls := sum(answered.values()):
        parts.append(f"{names(answered)} answered {counted(calls, 'call')}, with errors within the margin")
    if matches := sum(matched.values()):
        parts.append(f"{names(matched)} matched {counted(matches, 'time')}")
    else:
        parts.append("no answer was compared with the legacy server's")
    shares = facts.traffic_shares()
    unproven = [it for it in shares if not (answered.get(it) or matched.get(it))]
    earlier = [it for it in unproven if it in modern.tracks and modern.tracks[it].last_ok]

    def part_of(tools: list[str]) -> str:
        share = sum(shares[tool] for tool in tools)
        part = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
        return f"{listing([name_of(it) for it in tools])}, {part} of traffic"

    if earlier:
        parts.append(f"{part_of(earlier)}, ran earlier, but nothing recent shows a right answer")
    if untried := [it for it in unproven if it not in earlier]:
        was = "was" if len(untried) == 1 else "were"
        fate = "never succeeded" if any(it in modern.tracks for it in untried) else f"{was} never tried"
        parts.append(f"{part_of(untried)}, {fate}")
    mistakes = callers_own_errors(modern)
    aside = f" Set aside as callers' own mistakes: {counted(mistakes, 'error')}." if mistakes else ""
    return f"On the modern server, {'; '.join(parts)}.{aside}"


def may_retire_adapter(facts: MigrationFacts) -> Verdict:
    legacy = [row for row in facts.census if row.client.era == "legacy"]
    recent = [row for row in legacy if facts.now - row.last_seen < QUIET_SECONDS]
    week = duration(QUIET_SECONDS)
    if recent:
        kinds = counted(len({row.client.name for row in recent}), "client")
        last = ago(facts.now - max(row.last_seen for row in recent))
        reason = f"{kinds} used it in the last {week}, most recently {last}."
        return Verdict("no", reason, "Upgrade the clients that the census says need it.")
    if facts.legacy or facts.undetected:
        reason = "The settings still name an upstream that may need it."
        return Verdict("no", reason, "Finish the migration, and remove the legacy upstream.")
    if facts.store_problem:
        reason = f"What other replicas have seen cannot be read. {facts.store_problem}."
        return Verdict("wait", reason, "Check the store.")
    if facts.now - facts.started < QUIET_SECONDS:
        watched = duration(facts.now - facts.started)
        reason = f"No legacy client so far, but the census covers only {watched} of {week}."
        return Verdict("wait", reason, "Keep watching. Without a store, a restart begins the count again.")
    return Verdict("yes", f"No legacy client has called for {week}.", "Point clients at the server itself.")
