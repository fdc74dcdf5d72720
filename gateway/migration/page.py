"""The admin routes: the status as JSON, and as pages with no script and nothing to fetch."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from gateway.migration.status import merge, merge_mounts
from gateway.migration.traffic import LANES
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
        mount = request.query.get("mount", None if has_mounts else "")
        if mount is None:
            return _list_of_mounts(merge_mounts(workers))
        if not (snapshots := [worker[mount] for worker in workers if mount in worker]):
            raise web.HTTPNotFound(text="No mount has that name\n", headers=HEADERS)
        view = {
            "mount": mount,
            "has_mounts": has_mounts,
            "rows": None if "all" in request.query else SHOWN_ROWS,
        }
        return render("migration/status.html", **merge(snapshots), **view, **_HELPERS)

    return [web.get("/", as_page), web.get("/status", as_json)]


def _list_of_mounts(status: dict[str, Any]) -> web.Response:
    """`/mcp` gets a row only if it is served, but its failures include all requests for unknown paths."""
    every = {"": status, **status["mounts"]}
    served = every if status["upstreams"] or status["undetected"] else status["mounts"]
    failures = [it | {"mount": name} for name, mount in every.items() for it in mount["failures"]]
    newest = sorted(failures, key=lambda it: -it["last_seen"])[:SHOWN_ROWS]
    return render("migration/mounts.html", mounts=served, failures=newest, **_HELPERS)
