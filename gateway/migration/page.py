"""The admin routes: the status and the verdict as JSON, and pages with no script and nothing to fetch."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from gateway.migration.counts import LANES
from gateway.migration.status import merge, merge_mounts
from gateway.migration.wording import ago, counted, duration
from gateway.pages import HEADERS, render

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
