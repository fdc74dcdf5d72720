"""One public endpoint under one set of settings: its upstreams, routing, roots and status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from yarl import URL

from gateway.app.mounts.asking import ModernWay
from gateway.app.mounts.era_probes import Prober
from gateway.app.mounts.members import Member, is_proved, open_members
from gateway.app.mounts.routed_listens import RoutedListen, RoutedListens
from gateway.app.mounts.server import Process, Server
from gateway.app.mounts.sides import SideOfState, Sides, place
from gateway.ask.wrapper import AskingUpstream
from gateway.front.modern import NOT_SERVED, Choice
from gateway.front.tool_filter import FilteredUpstream
from gateway.login.upstreams import announce_shared
from gateway.migration.history import History
from gateway.migration.shadow import check_shadow
from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import INVALID_REQUEST, error
from gateway.protocol.faults import Cause
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import Settings
from gateway.telemetry.causes import Failure
from gateway.telemetry.report import UNDETECTED, CallReport, Client
from gateway.upstream.seam import Caller, Challenge, Notify, NotSent, Request, Upstream, UpstreamFault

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
        self.sides = Sides(settings, self.members.values(), self.history)
        self.process = process
        self._ways = self._open_ways()
        self._listens: RoutedListens = previous._listens if previous else RoutedListens()
        self._was_tripped = False
        self._prober = Prober(self.members.values(), self.history, self._era_found)
        self.successor: Mount | None = None

    def start(self) -> None:
        """Start probing eras in the background. A client that comes before a probe ends makes its own."""
        for member in self.members.values():
            if self.settings.auth.mode != "forward" and self.settings.upstreams:
                log.info("Upstream %s has identity %s", member.name, member.server.identity)
            if member.server.sign_in and self.process.is_shared:
                announce_shared(member.name, member.server.sign_in)
            if not (member.era and member.server.command):  # A reload is no reason to start every command.
                self._prober.probe_in_background(member)

    def stop(self, successor: "Mount | None" = None) -> None:
        """Clients that are still waiting here for a probe are passed to `successor`."""
        self.successor = successor
        self._prober.stop()
        self.sides.stop()
        if successor:
            successor.sides.monitor.take_over(self.sides.monitor)
            self._listens.review(successor._side_of_listen)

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
                name = presumed.name
                return Choice(
                    name, self._way_of_listen(client, name) if method == LISTEN else self._ways[name]
                )
        return _AwaitingProbe(partial(self._choose_modern_later, client, presumed)).choice

    def is_proved(self, caller: Caller, may_ask: bool = True) -> bool:
        """Whether the caller is more than a token that anyone could invent. This never waits."""
        return caller.principal is not None or is_proved(self.members.values(), caller, may_ask)

    def observe(self, report: CallReport) -> None:
        is_refused = report.method == "initialize" and report.outcome in ("refused", "failed")
        if is_refused and report.is_relayed and self.sides.legacy:
            self._prober.probe_in_background(self.sides.legacy)
        self.sides.monitor.observe(report)
        if self.sides.monitor.has_tripped != self._was_tripped:
            self._was_tripped = not self._was_tripped
            self._listens.review(self._side_of_listen)

    def snapshot(self) -> dict[str, Any]:
        return self.sides.monitor.snapshot([name for name, it in self.members.items() if it.era is None])

    def upstream_of(self, server: Server, upstream: Upstream | None = None) -> AskingUpstream:
        """A server behind the mount's tool filter and `ask`."""
        shown = self.name or (server.url and URL(server.url).host) or ""
        upstream = upstream or server.stack
        if not self.settings.tools.admits_all:
            upstream = FilteredUpstream(upstream, self.settings.tools)
        return AskingUpstream(upstream, self.process.questions, self.settings, shown)

    def _open_ways(self) -> dict[str, ModernWay]:
        """How modern clients reach each member, by its name."""
        ways, legacy, modern = {}, self.sides.legacy, self.sides.modern
        for member in self.members.values():
            name, server = member.name, member.server
            upstream: Upstream = server.lifted if server.lifted and member.is_lifted else server.stack
            if legacy and modern and legacy.is_lifted and (lifted := legacy.server.lifted):
                upstream = SideOfState(lifted.issued, upstream, lifted, modern.server.stack)
            listened_to = server.lifted if server.lifted and member.is_lifted else server
            upstream = self.upstream_of(server, upstream)
            ways[name] = ModernWay(server.usage, listened_to, upstream, self.settings.ask)
        return ways

    def _era_found(self) -> None:
        if place(self.members.values()) != (self.sides.legacy, self.sides.modern):
            self.sides.stop()
            self.sides = Sides(self.settings, self.members.values(), self.history)
        self._ways = self._open_ways()

    def _route(self, client: Client, caller: Caller) -> Member:
        if name := self.sides.monitor.route(client, caller):
            return self.members[name]
        raise NotSent("The upstreams have just been replaced; try again")

    def _route_modern(self, client: Client, caller: Caller, method: str) -> Member | None:
        """Without lifting only `server/discover` is routed: a client that is past it cannot fall back."""
        if self.sides.lifts:
            return self.members[self.sides.monitor.route_lifted(client, caller)]
        if method == "server/discover" and self._route(client, caller) is not self.sides.modern:
            return None
        return self.sides.modern

    def _way_of_listen(self, client: Client, name: str) -> Upstream:
        way = self._ways[name]
        return RoutedListen(self._listens, client, name, way) if self.sides.lifts else way

    def _side_of_listen(self, client: Client, caller: Caller) -> str | None:
        member = self._route_modern(client, caller, LISTEN)
        return member.name if member else None

    async def _choose_modern_later(
        self, client: Client, presumed: Member | None, request: Request
    ) -> Choice | None:
        caller = request.caller
        member = await self._settled(
            lambda: presumed or self._route_modern(client, caller, request.method), caller
        )
        if self.successor:
            return await self.successor._choose_modern_later(client, None, request)
        if not (member and (member.era == "modern" or member.is_lifted)):
            return None
        name = member.name
        return Choice(
            name, self._way_of_listen(client, name) if request.method == LISTEN else self._ways[name]
        )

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


class _AwaitingProbe:
    """Stands in for the modern server while finding it takes a probe. Then `choice` gets its name."""

    def __init__(self, choose: Callable[[Request], Awaitable[Choice | None]]) -> None:
        self.choice = Choice(UNDETECTED, self)
        self._choose = choose

    async def send(self, request: Request, notify: Notify) -> Response:
        if found := await self._choose(request):
            self.choice.name = found.name
            return await found.upstream.send(request, notify)
        return Failure(
            error=error(INVALID_REQUEST, NOT_SERVED), status=400, cause=Cause(NOT_SERVED, "version")
        )
