"""The admin routes: every worker's evidence added up, as JSON and as pages with nothing to fetch."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec
from aiohttp import web

from gateway.migration.counts import LANES, CensusRow, FailureCount, RecentFailures
from gateway.migration.health import WEEK, HealthSnapshot, Outcomes, add_up, name_of
from gateway.migration.history import RELOADS, EvidenceKind, HistoryTally, MigrationEvent
from gateway.migration.routing import Detours
from gateway.migration.shadow import commonest_first
from gateway.migration.verdicts import Evidence, may_raise_weight, may_retire_adapter
from gateway.migration.wording import ago, counted, duration
from gateway.pages import HEADERS, render
from gateway.telemetry.causes import ADVICE

ECHO_SECONDS = 10
"""Equal events within this time are shown as one, since every worker and replica notes the same reload."""

Collect = Callable[[], Awaitable[list[dict[str, dict[str, Any]]]]]
"""Fetches from every worker a `Monitor.snapshot` of each mount, by the mount's name."""

SHOWN_ROWS = 10
"""How many rows of a long table are shown, unless the query has `all`."""

_HELPERS = {
    "lanes": LANES,
    "ago": ago,
    "counted": counted,
    "duration": duration,
    "number": "{:,}".format,
    "utc": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC",
    "totals": lambda periods: [sum(period[lane] for lane in LANES) for period in periods],
    "path_of": lambda mount: f"/{mount}/mcp" if mount else "/mcp",
}


def status_routes(collect: Collect) -> list[web.RouteDef]:
    async def as_json(request: web.Request) -> web.Response:
        return web.json_response(merge_mounts(await collect()), headers=HEADERS)

    async def as_page(request: web.Request) -> web.Response:
        workers = await collect()
        has_mounts = any(workers[0])
        view = {"rows": None if "all" in request.query else SHOWN_ROWS, **_HELPERS}
        if has_mounts and "mount" not in request.query:
            return render("migration/mounts.html", **_every_mount(merge_mounts(workers)), **view)
        mount = request.query.get("mount", "")
        view |= {"mount": mount, "has_mounts": has_mounts}
        return render("migration/status.html", **_status_of(mount, workers), **view)

    async def as_verdict(request: web.Request) -> web.Response:
        verdict = _status_of(request.query.get("mount", ""), await collect())["raise_weight"]
        status = 200 if verdict["answer"] in ("yes", "done") else 412
        return web.json_response(verdict, status=status, headers=HEADERS)

    verdicts = web.get("/verdict", as_verdict), web.post("/verdict", as_verdict)
    return [web.get("/", as_page), web.get("/status", as_json), *verdicts]


def _status_of(mount: str, workers: list[dict[str, dict[str, Any]]]) -> dict[str, Any]:
    if not (snapshots := [worker[mount] for worker in workers if mount in worker]):
        raise web.HTTPNotFound(text="No mount has that name\n", headers=HEADERS)
    return merge(snapshots)


def _every_mount(status: dict[str, Any]) -> dict[str, Any]:
    """`/mcp` gets a row only if it is served, but its failures include all requests for unknown paths."""
    every = {"": status, **status["mounts"]}
    failures = [it | {"mount": name} for name, mount in every.items() for it in mount["failures"]]
    return status | {
        "mounts": every if status["upstreams"] or status["undetected"] else status["mounts"],
        "failures": sorted(failures, key=lambda it: -it["last_seen"]),
    }


def merge_mounts(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """The status of `/mcp`, with that of each other mount under `mounts`."""
    merged = {name: merge(worker[name] for worker in workers if name in worker) for name in workers[0]}
    return {**merged.pop(""), "mounts": merged}


def merge(snapshots: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """One mount's status. Its settings are the first worker's, since workers differ only during a reload."""
    parts = msgspec.convert(list(snapshots), list[Evidence], str_keys=True)
    first, it = parts[0], add_up(parts)
    it.guard_settings, it.rules, it.shadow_tools = first.guard_settings, first.rules, first.shadow_tools
    it.detours = Detours(*map(add_up, zip(*(part.detours for part in parts), strict=True)))
    stored = max((part.stored for part in parts if part.stored), key=lambda it: it.until, default=None)
    tally, now = HistoryTally([*filter(None, [stored]), *it.not_stored]), it.now
    it.census, it.events = tally.census.rows(), [event for event in tally.events if now - event.time < WEEK]
    refused_reload = _refused_reload(it.events, min(part.started for part in parts))
    # Without a store, a restarted worker has forgotten what it saw.
    it.started = stored.since if stored else it.started
    failures = RecentFailures(it.failures).counts(now)
    trips = sum(part.tripped is not None for part in parts)
    return {
        "time": round(now),
        "started": round(it.started),
        "workers": len(parts),
        "is_stored": stored is not None,
        "store_problem": it.store_problem,
        "problem": _problem(it, failures),
        "raise_weight": may_raise_weight(it),
        "retire_adapter": may_retire_adapter(it),
        "upstreams": [_upstream(era, side, it.share) for era, side in it.sides.items()],
        "failed_connections": it.failed_connections,
        "tools": _tools(it),
        "undetected": sorted(it.undetected),
        "unserved": it.unserved,
        "is_lifted": it.is_lifted,
        "rules": it.rules,
        "guard": {**it.guard_settings, "tripped": it.tripped, "tripped_workers": trips},
        "shadow": None if it.shadow_percent is None else _shadow(it),
        "events": _events([event for event in it.events if event.kind not in get_args(EvidenceKind)]),
        "refused_reload": refused_reload,
        "traffic": {
            scale: [dict(zip(("start", *LANES), period, strict=True)) for period in series.periods(now)]
            for scale, series in tally.traffic.items()
        },
        "census": _census(it.census),
        "failures": [_failure(each) for each in failures],
    }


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
        "percent": round(100 * (share if era == "modern" else 1 - share), 2),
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
        is_same = shown and (shown[-1].kind, shown[-1].text) == (event.kind, event.text)
        if not is_same or event.time > shown[-1].time + ECHO_SECONDS:
            shown.append(event)
    return [{"time": round(it.time), "kind": it.kind, "text": it.text} for it in reversed(shown)]


def _refused_reload(events: list[MigrationEvent], started: float) -> str | None:
    """Why the last reload was refused, unless the settings have been read with success since."""
    last = next((it for it in reversed(events) if it.kind in (*RELOADS, "refused")), None)
    return last.text if last and last.kind == "refused" and last.time >= started else None


def _census(rows: list[CensusRow]) -> list[dict[str, Any]]:
    """The census as JSON. As programs may share a name, `speaks_modern` needs every handshake's probe."""
    unprobed = {(row.client.name, row.client.version) for row in rows if row.fallbacks < row.handshakes}
    probed = {(row.client.name, row.client.version) for row in rows if row.fallbacks} - unprobed
    return [
        {
            **msgspec.to_builtins(row.client),
            "speaks_modern": row.client.era == "modern" or (row.client.name, row.client.version) in probed,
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
