"""One public endpoint under one set of settings: its upstreams, routing, roots and status."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from yarl import URL

from gateway.app.mounts.era_probes import Prober, is_stale
from gateway.app.mounts.members import Member, is_proved, open_members
from gateway.app.mounts.modern_calls import AwaitingProbe, ModernCall, RoutedCall, RoutedListen
from gateway.app.mounts.server import Process, Server
from gateway.app.mounts.sides import Sides, place
from gateway.ask.wrapper import AskingUpstream
from gateway.front.modern import Choice, not_served
from gateway.front.tool_filter import FilteredUpstream
from gateway.login.sign_in import announce_shared
from gateway.migration.history import History
from gateway.migration.shadow import check_shadow
from gateway.protocol.envelope import LISTEN
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import Settings
from gateway.telemetry.causes import after_answers
from gateway.telemetry.report import CallReport, Client
from gateway.upstream.probe import GLANCE_SECONDS, Era, fits_other_era
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import (
    Caller,
    Challenge,
    Notify,
    NotSent,
    Request,
    Sending,
    Upstream,
    UpstreamFault,
)

log = logging.getLogger("eragate")

PATIENCE_SECONDS = 5
"""How long a client waits for a probe when the legacy server could serve it instead."""


class Mount:
    """Chooses an upstream for each client of one endpoint. Building one changes nothing in `previous`."""

    def __init__(
        self, name: str, settings: Settings, process: Process, previous: "Mount | None", is_served: bool
    ) -> None:
        check_shadow(settings)
        self.name = name
        self.settings = settings
        earlier = previous.members.values() if previous else ()
        self.members: dict[str, Member] = open_members(name, settings, process, earlier) if is_served else {}
        self.history: History = previous.history if previous else History()
        self.process = process
        self.reroutes: int = previous.reroutes if previous else 0
        """Counts the reloads and trips that may have changed what clients' lists hold."""
        self.rerouted: Callable[[], None] = lambda: None
        """Called when that count goes up between reloads."""
        self.sides = self._open_sides()
        servers = [member.server for member in self.members.values()]
        self.upstream = self.upstream_of(self, servers[0] if len(servers) == 1 else None)
        """What serves each call but a relayed one: `ask`, the tool filter and then `send`."""
        self._listens: set[RoutedListen] = previous._listens if previous else set()
        self._prober = Prober(self.members.values(), self.history, self._era_found)
        self.successor: Mount | None = None

    def start(self) -> None:
        """Start probing eras in the background. A client that comes before a probe ends makes its own."""
        self.history.loaded = lambda: self.sides.monitor.detours
        for member in self.members.values():
            if self.settings.auth.mode != "forward" and self.settings.upstreams:
                log.info("Upstream %s has identity %s", member.name, member.server.identity)
            if member.server.sign_in and self.process.is_shared:
                announce_shared(member.name, member.server.sign_in)
            member.server.session_lost = partial(self._doubt, member)
            # A reload is no reason to start every command.
            if member.era != "modern" and not (member.era and member.server.command):
                self._prober.probe_in_background(member)

    def stop(self, successor: "Mount | None" = None) -> None:
        """Clients that are still waiting here for a probe are passed to `successor`."""
        self.successor = successor
        self._prober.stop()
        self.sides.stop()
        if successor:
            successor.sides.monitor.take_over(self.sides.monitor)
            is_rerouted = bool(self.sides.monitor.split or successor.sides.monitor.split)
            successor.reroutes = self.reroutes + is_rerouted
            successor._review_listens(is_rerouted)

    async def choose(self, client: Client, caller: Caller) -> Member | None:
        """The upstream for a new session. None if a reload came meanwhile: then ask the mount's successor."""
        member = await self._settled(partial(self._route, client, caller), caller)
        return None if self.successor else member

    def choose_modern(self, client: Client, caller: Caller, method: str) -> Choice | None:
        """The upstream for a modern request, with its name. None if the client is to send `initialize`."""
        presumed = None
        if self.sides.legacy or self.sides.modern:
            if (presumed := self._route_modern(client, caller, method)) is None:
                return None
            if presumed.era:
                return self._choice(presumed, client, caller, method)
        return AwaitingProbe(partial(self._choose_modern_later, client, presumed)).choice

    async def is_ported(self, caller: Caller) -> bool:
        """Before a modern client is turned away: whether the only server has become a modern one."""
        sides = self.sides
        if sides.legacy and not sides.modern and (sides.legacy.server.url or is_stale(sides.legacy)):
            await self._prober.reconsider(sides.legacy, caller, GLANCE_SECONDS)
        return self.sides is not sides

    async def has_changed_era(self, member: Member, era: Era, caller: Caller, failure: object) -> bool:
        """After a failure of a member that was taken for `era`: whether it has turned out to be the other."""
        # A command that crashes must not be started for each request.
        has_answered = not isinstance(failure, UpstreamFault) or failure.status or member.server.url
        if member.era == era and has_answered:
            await self._prober.reconsider(member, caller)
        return member.era != era

    async def send(self, request: Request, notify: Notify) -> Response:
        """A request that was refused unread, for a wrong guess of the era, is sent the other way."""
        sides = self.sides
        try:
            response = await self._send(request, notify)
        except UpstreamFault as fault:
            if not await self._was_misjudged(sides, request, fault):
                raise
        else:
            if not (response.error and sides.modern and await self._was_misjudged(sides, request, response)):
                return after_answers(request.params.get("inputResponses"), response)
        if not (self.sides.modern or self.sides.lifts or request.caller.session):
            return not_served()
        return await self._send(request, notify)

    async def _was_misjudged(self, sides: Sides, request: Request, failure: Response | UpstreamFault) -> bool:
        member = sides.modern or sides.legacy
        if not (member and len(self.members) == 1 and fits_other_era(request.method, failure)):
            return False
        return await self.has_changed_era(
            member, "modern" if sides.modern else "legacy", request.caller, failure
        )

    def _send(self, request: Request, notify: Notify) -> Sending:
        sides = self.sides
        server = sides.router or (sides.modern.server.stack if sides.modern else sides.lifted())
        return server.send(request, notify)

    def is_proved(self, caller: Caller, may_ask: bool = True) -> bool:
        """Whether the caller is more than a token that anyone could invent. This never waits."""
        return caller.principal is not None or is_proved(self.members.values(), caller, may_ask)

    def observe(self, report: CallReport) -> None:
        member = self.members.get(report.upstream)
        if member and report.outcome in ("refused", "failed") and is_stale(member):
            self._prober.probe_in_background(member)
        self.sides.monitor.observe(report)
        if report.cause and report.cause.remedy == "tool_list" and self.sides.router:
            self.sides.router.doubt_lists()

    def snapshot(self) -> dict[str, Any]:
        return self.sides.monitor.snapshot([name for name, it in self.members.items() if it.era is None])

    def upstream_of(self, upstream: Upstream, server: Server | None) -> AskingUpstream:
        """An upstream behind the mount's tool filter and `ask`, whose page names the server's host."""
        shown = self.name or (server and server.url and URL(server.url).host) or ""
        if not self.settings.tools.admits_all:
            upstream = FilteredUpstream(upstream, self.settings.tools)
        return AskingUpstream(upstream, self.process.questions, self.settings, shown)

    def _open_sides(self) -> Sides:
        sides = Sides(self.settings, self.members.values(), self.history)
        sides.monitor.rerouted = self._follow_detours
        return sides

    def _follow_detours(self) -> None:
        if self.sides.monitor.split and not self.successor:
            self.reroutes += 1
            self._review_listens(is_rerouted=True)
            self.rerouted()

    def _era_found(self) -> None:
        if place(self.members.values()) != (self.sides.legacy, self.sides.modern):
            self.sides.stop()
            self.sides = self._open_sides()
            self._review_listens(is_rerouted=False)

    def _doubt(self, member: Member) -> None:
        if member.server.url or is_stale(member):
            self._prober.probe_in_background(member)

    def _route(self, client: Client, caller: Caller) -> Member:
        if name := self.sides.monitor.route(client, caller):
            return self.members[name]
        raise NotSent("The upstreams have just been replaced; try again")

    def _route_modern(self, client: Client, caller: Caller, method: str) -> Member | None:
        """Without `lift`, a probe that lands on the legacy side is turned away, so its client falls back."""
        sides = self.sides
        if method == DISCOVER and not sides.lifts:
            return sides.modern if self._route(client, caller) is sides.modern else None
        if sides.router and sides.legacy:
            return sides.on(sides.router.usual_side(sides.router.route_of(client, caller), caller))
        return sides.legacy if sides.lifts else sides.modern

    def _choice(self, member: Member, client: Client, caller: Caller, method: str) -> Choice:
        sides = self.sides
        if method == LISTEN:
            listen = RoutedListen(
                self._listens, client, caller, self._listened_to(member), bool(sides.monitor.split)
            )
            return Choice(member.name, listen)
        call = ModernCall((sides.modern or member).server.usage, self.upstream, self.settings.ask)
        if not (sides.router and sides.legacy):
            return Choice(member.name, call)
        route = sides.router.route_of(client, caller)
        if sides.modern and not sides.modern.era and member is sides.legacy:
            route.home = "legacy"
        return RoutedCall(member.name, call, route, sides).choice

    def _listened_to(self, member: Member) -> Upstream:
        return self.sides.lifted() if member is self.sides.legacy else member.server

    def _review_listens(self, is_rerouted: bool) -> None:
        for listen in list(self._listens):
            member = None if is_rerouted else self._route_modern(listen.client, listen.caller, LISTEN)
            if member is None or self._listened_to(member) is not listen.server:
                listen.end(is_rerouted)

    async def _choose_modern_later(
        self, client: Client, presumed: Member | None, request: Request
    ) -> Choice | None:
        caller = request.caller
        member = await self._settled(
            lambda: presumed or self._route_modern(client, caller, request.method), caller
        )
        if self.successor:
            return await self.successor._choose_modern_later(client, None, request)
        sides = self.sides
        is_lifted = sides.lifts or (sides.modern is not None and request.method != DISCOVER)
        if member is None or (member.era != "modern" and not is_lifted):
            return None
        return self._choice(member, client, caller, request.method)

    async def _settled(self, route: Callable[[], Member | None], caller: Caller) -> Member | None:
        """The member that `route` gives, once its era is known; else the legacy one, which served before."""
        if not self.members:
            raise NotSent("This server has been removed from the gateway")
        if not (self.sides.legacy or self.sides.modern):
            # Of two servers, one's era is enough to tell which is which.
            first, second = self.members.values()
            try:
                await self._prober.probe(first, caller)
            except UpstreamFault:
                await self._prober.probe(second, caller)
        if self.successor:
            return None
        if (member := route()) is None or member.era:
            return member
        legacy = self.sides.legacy
        fallback = legacy if legacy and legacy.era else None
        try:
            async with asyncio.timeout(PATIENCE_SECONDS if fallback else None):
                await self._prober.probe(member, caller)
        except (UpstreamFault, TimeoutError) as fault:
            if fallback is None or isinstance(fault, Challenge):
                raise
            return fallback
        return member
