"""The status: every worker's snapshot, added up. docs/migration.md describes the JSON."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from gateway.migration.census import CensusRow
from gateway.migration.failures import FailureCount, RecentFailures
from gateway.migration.findings import ShadowFindings, commonest_first
from gateway.migration.health import HealthSnapshot, Outcomes, name_of
from gateway.migration.history import EVENT_SECONDS, RELOADS, HistoryRecord, HistoryTally, MigrationEvent
from gateway.migration.traffic import LANES
from gateway.migration.verdicts import MigrationFacts, may_raise_weight, may_retire_adapter
from gateway.settings.models import Guard

ECHO_SECONDS = 10
"""Equal events within this time are shown as one, since every worker and replica notes the same reload."""


class MonitorSnapshot(Struct):
    """All that one worker knows of one mount."""

    taken: float
    started: float
    legacy: HealthSnapshot | None
    modern: HealthSnapshot | None
    undetected: list[str]
    share: float
    is_lifted: bool
    rules: int
    guard: dict[str, Any]
    tripped: str | None
    shadow_percent: float | None
    shadow_tools: list[str]
    findings: ShadowFindings
    stored: HistoryRecord | None
    not_stored: list[HistoryRecord]
    store_problem: str | None
    failures: list[FailureCount]
    failed_connections: int


def merge_mounts(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """The status of `/mcp`, with that of each other mount under `mounts`."""
    merged = {name: merge(worker[name] for worker in workers if name in worker) for name in workers[0]}
    return {**merged.pop(""), "mounts": merged}


def merge(snapshots: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """One mount's status. Its settings are the first worker's, since workers differ only during a reload."""
    parts = msgspec.convert(list(snapshots), list[MonitorSnapshot])
    first, now = parts[0], max(part.taken for part in parts)
    stored = max((part.stored for part in parts if part.stored), key=lambda it: it.until, default=None)
    tally = HistoryTally([*filter(None, [stored]), *(record for part in parts for record in part.not_stored)])
    trips = [part.tripped for part in parts if part.tripped]
    findings = ShadowFindings()
    for part in parts:
        findings.absorb(part.findings)
    facts = MigrationFacts(
        now=now,
        # Without a store, a restarted worker has forgotten what it saw.
        started=stored.since if stored else max(part.started for part in parts),
        legacy=_side(part.legacy for part in parts),
        modern=_side(part.modern for part in parts),
        undetected=sorted({name for part in parts for name in part.undetected}),
        share=first.share,
        is_lifted=first.is_lifted,
        guard=Guard(**first.guard),
        is_mirroring=bool(first.shadow_percent),
        shadow_tools=first.shadow_tools,
        tripped=trips[0] if trips else None,
        findings=findings,
        census=tally.census.rows(),
        events=[event for event in tally.events if now - event.time < EVENT_SECONDS],
        store_problem=next((part.store_problem for part in parts if part.store_problem), None),
    )
    sides = [("legacy", facts.legacy, 1 - first.share), ("modern", facts.modern, first.share)]
    return {
        "time": round(now),
        "started": round(facts.started),
        "workers": len(parts),
        "is_stored": stored is not None,
        "store_problem": facts.store_problem,
        "raise_weight": may_raise_weight(facts)._asdict(),
        "retire_adapter": may_retire_adapter(facts)._asdict(),
        "upstreams": [_upstream(era, side, share) for era, side, share in sides if side],
        "failed_connections": sum(part.failed_connections for part in parts),
        "tools": _tools(facts),
        "undetected": facts.undetected,
        "is_lifted": first.is_lifted,
        "rules": first.rules,
        "guard": {**first.guard, "tripped": facts.tripped, "tripped_workers": len(trips)},
        "shadow": None if first.shadow_percent is None else _shadow(first.shadow_percent, facts),
        "events": _events(facts.events),
        "refused_reload": _refused_reload(facts.events, min(part.started for part in parts)),
        "traffic": {
            scale: [dict(zip(("start", *LANES), period, strict=True)) for period in series.periods(now)]
            for scale, series in tally.traffic.items()
        },
        "census": _census(facts.census),
        "failures": RecentFailures(it for part in parts for it in part.failures).status(now),
    }


def _side(each: Iterable[HealthSnapshot | None]) -> HealthSnapshot | None:
    known = [side for side in each if side]
    for other in known[1:]:
        known[0].absorb(other)
    return known[0] if known else None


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


def _tools(facts: MigrationFacts) -> list[dict[str, Any]]:
    def recent(side: HealthSnapshot | None, tool: str) -> dict[str, Any]:
        it = side.recent.subjects.get(tool, Outcomes()) if side else Outcomes()
        return {"calls": it.calls, "errors": it.errors, "commonest_error": it.commonest_error or None}

    return [
        {
            "name": name_of(tool),
            "percent": round(100 * share, 2),
            "legacy": recent(facts.legacy, tool),
            "modern": recent(facts.modern, tool),
            "matched": facts.findings.proven.get(tool, 0),
        }
        for tool, share in facts.traffic_shares().items()
    ]


def _shadow(percent: float, facts: MigrationFacts) -> dict[str, Any]:
    findings = facts.findings
    return {
        "percent": percent,
        "matched": findings.matched,
        "mismatched": findings.mismatched,
        "skipped": findings.skipped,
        "mismatches": msgspec.to_builtins(commonest_first(findings.mismatches)),
        "noise": msgspec.to_builtins(commonest_first(findings.noise)),
        "unknown_tools": facts.unknown_shadow_tools,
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
