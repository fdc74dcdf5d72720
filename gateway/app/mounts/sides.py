"""A mount's legacy and modern side, and the migration between them."""

import asyncio
import logging
from collections.abc import Collection
from functools import partial
from time import time

from gateway.app.mounts.members import Member, send_trial
from gateway.app.mounts.server import Server
from gateway.migration.health import Probe
from gateway.migration.history import History
from gateway.migration.monitor import Monitor, NamedMeter
from gateway.migration.router import LegacySide, Router
from gateway.migration.shadow import Shadow
from gateway.migration.status import merge
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import Fields, Response, raw
from gateway.protocol.rounds import pages
from gateway.settings.models import Settings
from gateway.upstream.probe import Era, era_of
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Caller, Challenge, Upstream, UpstreamFault

log = logging.getLogger("eragate")

PROBE_SECONDS = 3
"""A supervisor waits five seconds for a worker's status."""
LIST_SECONDS = 60
LIST_SESSION_SECONDS = 2
"""How long a session that only lists stays open, which is enough for a client's first requests."""


class Sides:
    """Which upstream is the legacy one and which the modern, with the monitor and the shadow of that pair."""

    def __init__(self, settings: Settings, members: Collection[Member], history: History) -> None:
        self.legacy, self.modern = legacy, modern = place(members)
        self.lifts = bool(legacy and settings.upstreams[legacy.name].lift)
        """A 2026-07-28 client that belongs to the legacy side is served there, and not told to fall back."""
        self._settings = settings
        self._lifted: Upstream | None = None
        self.monitor = Monitor(settings, _watched(legacy), _watched(modern), history)
        self.router: Router | None = None
        if modern and (old := (legacy or modern).server.old):
            side = LegacySide(
                self.lifted,
                partial(old.lifted, settings, LIST_SESSION_SECONDS),
                old.issued,
                (legacy or modern).server.takes_sessions,
            )
            most = settings.limits.list_pages
            self.router = Router(modern.server.stack, side, self.monitor, lambda: bool(modern.era), most)
        self.shadow: Shadow | None = None
        if (wanted := settings.shadow) and modern and wanted.upstream == modern.name:
            old = legacy.server.old if legacy else None
            self.shadow = Shadow(
                wanted,
                modern.server,
                self.monitor.findings,
                self.monitor.note_comparison,
                old.level if old else None,
            )
        elif wanted and legacy:
            log.warning("Nothing is mirrored: shadow.upstream names %s, the legacy server", legacy.name)

    def on(self, era: Era | None) -> Member | None:
        return self.legacy if era == "legacy" else self.modern if era else None

    def lifted(self) -> Upstream:
        """The legacy side as 2026-07-28 clients reach it. A server of both eras is its own."""
        member = self.legacy or self.modern
        assert member and member.server.old
        self._lifted = self._lifted or member.server.old.lifted(self._settings)
        return self._lifted

    async def probe(self) -> None:
        """Find out whether the servers work, and what they list. Only a look at the status costs this."""
        members = filter(None, (self.legacy, self.modern))
        await asyncio.gather(*(self._probe(member) for member in members if self._is_worth_probing(member)))

    def _is_worth_probing(self, member: Member) -> bool:
        health = member.server.meter.health
        if member.server.command and member.era != "modern":
            # Each probe would start a child, so there is only one, for the list that a migration needs.
            return bool(member.era and self.modern and not health.probe.ended)
        # A worker takes looks in turn, and those that queued behind a slow probe have waited long enough.
        return health.probe.seconds < 1 or time() > health.probe.ended + 1

    async def _probe(self, member: Member) -> None:
        began = time()
        problem: str | None = f"No answer within {PROBE_SECONDS} s"
        era: Era = "modern" if member is self.modern else "legacy"
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                if era == "modern":
                    _check_alive(await send_trial(member.server, False, DISCOVER, {}, Caller()), member.era)
                    problem = None
                await _list_tools(member.server, era, Caller(), self._settings.limits.list_pages)
                problem = None
                if self.monitor.takes_sessions is None and member.server.url and not self.legacy:
                    self.monitor.takes_sessions = await member.server.takes_sessions(Caller())
        except (UpstreamFault, RpcError) as fault:
            if problem:
                problem = None if _wants_a_token(fault, member.server) else fault.cause.words
        except TimeoutError:
            pass
        member.server.meter.health.probe = Probe(time(), time() - began, problem)

    def stop(self) -> None:
        if self.router:
            self.router.stop()
        if self.shadow:
            self.shadow.stop()


async def tool_rows(settings: Settings, members: Collection[Member], caller: Caller) -> list[tuple[str, ...]]:
    """For `check`, the status page's table of tools under its headings. The members' servers get closed."""
    sides = Sides(settings, members, History())
    try:
        async with asyncio.timeout(LIST_SECONDS):
            for member in members:
                await _list_tools(member.server, member.era, caller, settings.limits.list_pages)
    except TimeoutError:
        raise UpstreamFault(f"The tools were not listed within {LIST_SECONDS} s") from None
    finally:
        await asyncio.gather(*(member.server.close() for member in members))
    tools = merge([sides.monitor.snapshot()])["tools"]
    rows = [(it["name"], " and ".join(it["listed_by"]), it["runs_on"], it["why"]) for it in tools]
    return [("tool", "listed by", "runs on", "why"), *rows]


async def _list_tools(server: Server, era: Era | None, caller: Caller, most_pages: int) -> None:
    """Fetch the server's tools for its meter, past the cache. Raises `UpstreamFault` or `RpcError`."""

    async def fetch_page(cursor: Fields) -> Fields:
        response = await send_trial(server, era == "legacy", "tools/list", cursor, caller)
        if response.error and response.error.code != METHOD_NOT_FOUND and not cursor:
            raise RpcError(response.error.code, f"The server refused tools/list ({response.error.code})")
        page = response.result or {}
        server.meter.note_tools(page.get("tools", raw([])), cursor, caller)
        return page

    async for _ in pages(fetch_page, most_pages):
        pass


def _check_alive(discovery: Response, era: Era | None) -> None:
    """Raises `UpstreamFault` for a failing server, or for something else in the place of a modern one."""
    if era_of(discovery) != "modern" and era:
        raise UpstreamFault("It does not answer server/discover as a modern server does")


def _wants_a_token(fault: UpstreamFault | RpcError, server: Server) -> bool:
    """Such a server is alive. One that refuses the gateway's own credentials serves nobody."""
    is_forbidden = isinstance(fault, UpstreamFault) and fault.status == 403 and server.sees_callers
    return is_forbidden or isinstance(fault, Challenge) or fault.cause.remedy == "no_token"


def _watched(member: Member | None) -> NamedMeter | None:
    return NamedMeter(member.name, member.server.meter) if member else None


def place(members: Collection[Member]) -> tuple[Member | None, Member | None]:
    """The legacy and the modern member. One of unknown era takes the free side, and so keeps its callers."""
    known = {member.era: member for member in members if member.era}
    unknown = [member for member in members if not member.era]
    if len(unknown) == 1:
        known["legacy" if "modern" in known else "modern"] = unknown[0]
    return known.get("legacy"), known.get("modern")
