"""The status: every worker's snapshot, added up. docs/migration.md describes the JSON."""

from collections import Counter
from collections.abc import Iterable
from operator import or_
from typing import Any, get_args

import msgspec

from gateway.migration.counts import LANES, CensusRow, FailureCount, RecentFailures
from gateway.migration.health import WEEK, HealthSnapshot, Outcomes, name_of
from gateway.migration.history import RELOADS, EvidenceKind, HistoryTally, MigrationEvent
from gateway.migration.routing import Detours
from gateway.migration.shadow import commonest_first
from gateway.migration.verdicts import Evidence, may_raise_weight, may_retire_adapter
from gateway.telemetry.causes import ADVICE

ECHO_SECONDS = 10
"""Equal events within this time are shown as one, since every worker and replica notes the same reload."""


def merge_mounts(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """The status of `/mcp`, with that of each other mount under `mounts`."""
    merged = {name: merge(worker[name] for worker in workers if name in worker) for name in workers[0]}
    return {**merged.pop(""), "mounts": merged}


def merge(snapshots: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """One mount's status. Its settings are the first worker's, since workers differ only during a reload."""
    it, *others = parts = msgspec.convert(list(snapshots), list[Evidence])
    it.now = now = max(part.now for part in parts)
    starts, trips = [part.started for part in parts], [part.tripped for part in parts if part.tripped]
    stored = max((part.stored for part in parts if part.stored), key=lambda it: it.until, default=None)
    tally = HistoryTally([*filter(None, [stored]), *(record for part in parts for record in part.not_stored)])
    # Without a store, a restarted worker has forgotten what it saw.
    it.started = stored.since if stored else max(starts)
    it.census, it.events = tally.census.rows(), [event for event in tally.events if now - event.time < WEEK]
    for other in others:
        _absorb(it, other)
    failures = RecentFailures(each for part in parts for each in part.failures).counts(now)
    return {
        "time": round(now),
        "started": round(it.started),
        "workers": len(parts),
        "is_stored": stored is not None,
        "store_problem": it.store_problem,
        "problem": _problem(it, failures),
        "raise_weight": may_raise_weight(it),
        "retire_adapter": may_retire_adapter(it),
        "upstreams": [
            _upstream(era, side, it.share if era == "modern" else 1 - it.share)
            for era, side in it.sides.items()
        ],
        "failed_connections": sum(part.failed_connections for part in parts),
        "tools": _tools(it),
        "undetected": it.undetected,
        "unserved": it.unserved,
        "is_lifted": it.is_lifted,
        "rules": it.rules,
        "guard": {**it.guard_settings, "tripped": it.tripped, "tripped_workers": len(trips)},
        "shadow": None if it.shadow_percent is None else _shadow(it),
        "events": _events([event for event in it.events if event.kind not in get_args(EvidenceKind)]),
        "refused_reload": _refused_reload(it.events, min(starts)),
        "traffic": {
            scale: [dict(zip(("start", *LANES), period, strict=True)) for period in series.periods(now)]
            for scale, series in tally.traffic.items()
        },
        "census": _census(it.census),
        "failures": [_failure(each) for each in failures],
    }


def _absorb(it: Evidence, other: Evidence) -> None:
    for era, side in other.sides.items():
        if era in it.sides:
            it.sides[era].absorb(side)
    it.findings.absorb(other.findings)
    it.undetected = sorted({*it.undetected, *other.undetected})
    it.ruled |= other.ruled
    it.detours = Detours(*map(or_, it.detours, other.detours))
    it.tripped, it.store_problem = it.tripped or other.tripped, it.store_problem or other.store_problem


def _problem(it: Evidence, failures: list[FailureCount]) -> str | None:
    """Why one of the mount's servers does not work. A server that is not probed shows it to its clients."""
    for side in it.sides.values():
        if side.probe.problem:
            return f"{side.name}: {side.probe.problem}"
    is_served = any(side.probe.ended or side.recent.calls > side.recent.errors for side in it.sides.values())
    if (it.undetected or it.failed_connections) and not is_served and failures:
        return failures[0].cause.words
    return None


def _failure(it: FailureCount) -> dict[str, Any]:
    advice = ADVICE[it.cause.remedy]
    return msgspec.structs.asdict(it) | {
        "cause": it.cause.words,
        "last_seen": round(it.last_seen),
        "advice": advice.words,
        "page": f"docs/troubleshooting.md#{advice.section}",
    }


def _upstream(era: str, side: HealthSnapshot, share: float) -> dict[str, Any]:
    return {
        "name": side.name,
        "era": era,
        "percent": round(100 * share, 2),
        "calls": side.recent.calls,
        "errors": side.recent.errors,
        "error_percent": round(100 * side.recent.rate, 2),
        "p50_ms": side.recent.milliseconds(0.5),
        "p95_ms": side.recent.milliseconds(0.95),
        "total_calls": side.ever.calls,
        "total_errors": side.ever.errors,
    }


def _tools(it: Evidence) -> list[dict[str, Any]]:
    """A row for each tool, the busiest first."""

    def figures(side: HealthSnapshot | None, tool: str) -> dict[str, Any]:
        recent = (side and side.recent.subjects.get(tool)) or Outcomes()
        seconds = side.track(tool).median_seconds() if side else None
        return {
            "calls": recent.calls,
            "errors": recent.errors,
            "commonest_error": recent.commonest_error or None,
            "p50_ms": seconds and round(1000 * seconds, 1),
        }

    calls = Counter(
        {tool: sum(side.track(tool).ever.calls for side in it.sides.values()) for tool in it.tools}
    )
    everything = max(calls.total(), 1)
    return [
        {
            "name": name_of(tool),
            "listed_by": it.tools[tool],
            **dict(zip(("runs_on", "why"), it.whereabouts(tool), strict=True)),
            "percent": round(100 * count / everything, 2),
            "legacy": figures(it.legacy, tool),
            "modern": figures(it.modern, tool),
            "matched": it.findings.proven.get(tool, 0),
        }
        for tool, count in calls.most_common()
    ]


def _shadow(it: Evidence) -> dict[str, Any]:
    findings = it.findings
    return {
        "percent": it.shadow_percent,
        "matched": findings.matched,
        "mismatched": findings.mismatched,
        "skipped": sum(findings.skipped.values()),
        "skipped_for": findings.skipped,
        "mismatches": msgspec.to_builtins(commonest_first(findings.mismatches)),
        "noise": msgspec.to_builtins(commonest_first(findings.noise)),
        "unknown_tools": it.unknown_shadow_tools,
    }


def _events(events: list[MigrationEvent]) -> list[dict[str, Any]]:
    shown: list[MigrationEvent] = []
    for event in events:
        last = shown[-1] if shown else None
        if (
            not last
            or (last.kind, last.text) != (event.kind, event.text)
            or event.time > last.time + ECHO_SECONDS
        ):
            shown.append(event)
    return [{"time": round(it.time), "kind": it.kind, "text": it.text} for it in reversed(shown)]


def _refused_reload(events: list[MigrationEvent], started: float) -> str | None:
    """Why the last reload was refused, unless the settings have been read with success since."""
    last = next((it for it in reversed(events) if it.kind in (*RELOADS, "refused")), None)
    return last.text if last and last.kind == "refused" and last.time >= started else None


def _census(rows: list[CensusRow]) -> list[dict[str, Any]]:
    """The census as JSON. As programs may share a name, `speaks_modern` needs every handshake's probe."""
    handshakes, fallbacks = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for row in rows:
        handshakes[row.client.name, row.client.version] += row.handshakes
        fallbacks[row.client.name, row.client.version] += row.fallbacks

    def speaks_modern(row: CensusRow) -> bool:
        if row.client.era == "modern" or row.handshakes:
            return row.fallbacks == row.handshakes
        # The server chose another protocol version, so the handshake is in the row of the one asked for.
        name = row.client.name, row.client.version
        return 0 < fallbacks[name] == handshakes[name]

    return [
        {
            **msgspec.to_builtins(row.client),
            "speaks_modern": speaks_modern(row),
            "features": sorted(row.features),
            "calls": row.calls,
            "errors": row.errors,
            "open_questions": max(row.questions - row.follow_ups, 0),
            "lifted": row.lifted,
            "last_seen": round(row.last_seen),
        }
        for row in sorted(rows, key=lambda row: (row.client.era == "modern", -row.calls))
        if row.calls or not row.handshakes
    ]
