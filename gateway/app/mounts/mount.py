"""One public endpoint under one set of settings: its upstreams, routing, roots and status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from yarl import URL

from adapters.legacy.relay.backend import HeldSessions, Relay
from adapters.legacy.reshape.roots import RootsPolicy
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.sessions.lost import NoServer
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Backend
from adapters.legacy.sessions.tapped import SessionTaps
from adapters.legacy.settings import LegacySettings
from adapters.legacy.translate.backend import Translate
from adapters.legacy.translate.exchange import ModernSide
from gateway.app.mounts import members as proving
from gateway.app.mounts.asking import ModernWay
from gateway.app.mounts.era_probes import Prober
from gateway.app.mounts.members import RELAYED, Member, held_name, open_members
from gateway.app.mounts.routed_listens import RoutedListen, RoutedListens
from gateway.app.mounts.server import Server
from gateway.app.mounts.sides import Sides, place
from gateway.app.several_processes import why_not_held
from gateway.ask.desk import QuestionDesk
from gateway.ask.wrapper import with_asking
from gateway.background import Usage
from gateway.front.auth.sites import MCP_PATH, mount_path
from gateway.front.modern import NOT_SERVED, Choice
from gateway.front.tool_filter import FilteredUpstream
from gateway.login.upstreams import announce_shared
from gateway.migration.history import History
from gateway.migration.shadow import check_shadow
from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import INVALID_REQUEST, error
from gateway.protocol.jsonrpc import Response
from gateway.telemetry.causes import Failure
from gateway.telemetry.report import UNDETECTED, CallReport, Client
from gateway.upstream.seam import Caller, Challenge, Notify, NotSent, Request, Upstream, UpstreamFault

if TYPE_CHECKING:
    from adapters.legacy.relay.recording import RelayRecording

log = logging.getLogger("eragate")

PATIENCE_SECONDS = 5
"""How long a client waits for a probe when the legacy server could serve it instead."""


class Surroundings(NamedTuple):
    """What a mount is given by its process, which outlasts every reload."""

    notes: Upstream | None
    """The server to front when the settings name none."""
    is_shared: bool
    """Several users may call."""
    sessions: Callable[[str, str], Usage]
    """Counts the sessions of a mount's backend."""
    desk: QuestionDesk
    recording: "RelayRecording | None" = None
    """Set with `--record`. Its recorder notes the calls of modern servers too."""
    taps: SessionTaps | None = None
    registry: Sessions | None = None
    """The process's sessions, whose store lifting needs. Without them nothing is lifted."""


class Mount:
    """Chooses an upstream for each client of one endpoint. Building one changes nothing in `previous`."""

    def __init__(
        self,
        name: str,
        settings: LegacySettings,
        surroundings: Surroundings,
        previous: "Mount | None",
        is_served: bool,
    ) -> None:
        check_shadow(settings)
        self.name = name
        self.settings = settings
        earlier = previous.members.values() if previous else ()
        self.members: dict[str, Member] = {}
        if is_served:
            lift = surroundings.registry if surroundings.is_shared else None
            self.members = open_members(
                name, settings, surroundings.notes, surroundings.is_shared, earlier, lift
            )
        self._is_shared = surroundings.is_shared
        self._sessions = partial(surroundings.sessions, name)
        self.history: History = previous.history if previous else History()
        self._servers: dict[str, Server] = {
            **(previous._servers_in_use() if previous else {}),
            **self._named_servers(),
        }
        """The servers by the backend's name in a session's record, with removed ones that have sessions."""
        self._desk = surroundings.desk
        self._recording = surroundings.recording
        earlier_stacks = previous._stacks if previous else {}
        stacks: dict[object, Upstream] = {server: server.stack for server in self._servers.values()}
        stacks |= {server.lifted: server.lifted for server in self._servers.values() if server.lifted}
        self._stacks: dict[object, Upstream] = {
            key: earlier_stacks.get(key) or self._recorded(stack) for key, stack in stacks.items()
        }
        """Each server's stack, inside the recorder if there is one. That keeps open calls across reloads."""
        policy = RootsPolicy(settings.roots)
        self._backends = {name: self._backend(name, server, policy) for name, server in self._servers.items()}
        if taps := surroundings.taps:
            self._backends = {name: taps.around(backend) for name, backend in self._backends.items()}
        self._sides = Sides(settings, self.members.values(), self.history)
        self._ways = self._open_ways()
        self._listens: RoutedListens = previous._listens if previous else RoutedListens()
        self._was_tripped = False
        self._prober = Prober(self.members.values(), self.history, self._era_found)
        self._successor: Mount | None = None

    def start(self) -> None:
        """Start probing eras in the background. A client that comes before a probe ends makes its own."""
        for member in self.members.values():
            if self.settings.auth.mode != "forward" and self.settings.upstreams:
                log.info("Upstream %s has identity %s", member.name, member.server.identity)
            if member.server.sign_in and self._is_shared:
                announce_shared(member.name, member.server.sign_in)
            if not (member.era and member.server.children):  # A reload is no reason to start every command.
                self._prober.probe_in_background(member)

    def stop(self, successor: "Mount | None" = None) -> None:
        """Clients that are still waiting here for a probe are passed to `successor`."""
        self._successor = successor
        self._prober.stop()
        self._sides.stop()
        if successor:
            successor._sides.monitor.take_over(self._sides.monitor)
            self._listens.review(successor._side_of_listen)

    def sessions_on(self, server: Server) -> list[Usage]:
        return [self._sessions(name) for name, each in self._servers.items() if each is server]

    async def choose(self, client: Client, caller: Caller) -> Backend:
        member = await self._settled(partial(self._route, client, caller), caller)
        if self._successor:
            return await self._successor.choose(client, caller)
        assert member
        return self._backends[member.relay_name if member.era == "legacy" else member.name]

    def choose_modern(self, client: Client, caller: Caller, method: str) -> Choice | None:
        """The upstream for a modern request, with its name. None if the client is to send `initialize`."""
        presumed = None
        if self._sides.legacy or self._sides.modern:
            if (presumed := self._route_modern(client, caller, method)) is None:
                return None
            if presumed.era:
                name = presumed.name
                return Choice(
                    name, self._way_of_listen(client, name) if method == LISTEN else self._ways[name]
                )
        return _AwaitingProbe(partial(self._choose_modern_later, client, presumed)).choice

    def named(self, name: str) -> Backend:
        """The backend that a session's record names."""
        if (server := self._servers.get(name)) and not server.is_closed:
            return self._backends[name]
        # The session began under other settings: before a restart, or on another replica.
        legacy, modern = self._sides.legacy, self._sides.modern
        if RELAYED not in name and modern:
            return self._backends[modern.name]
        if RELAYED in name and legacy and legacy.server.legacy_link:
            return self._backends[legacy.relay_name]
        return NoServer()

    async def vouches_for(self, caller: Caller, backend: Backend | None) -> bool:
        if backend is None:
            servers = [(member.server, member.era == "legacy") for member in self.members.values()]
            return await proving.vouch_for(caller, servers)
        server = self._servers.get(backend.name)
        return server is not None and await proving.vouch_for(caller, [(server, RELAYED in backend.name)])

    def is_proved(self, caller: Caller, may_ask: bool = True) -> bool:
        """Whether the caller is more than a token that anyone could invent. This never waits."""
        return caller.principal is not None or proving.is_proved(self.members.values(), caller, may_ask)

    def session_ended(self, caller: Caller) -> None:
        if self.settings.ask.is_on:
            self._desk.withdraw(caller)

    def observe(self, reports: list[CallReport]) -> None:
        """Count finished calls. A relay's name in the reports is replaced by that of its upstream."""
        for report in reports:
            if RELAYED in report.upstream:
                report.upstream, report.is_relayed = report.upstream.rpartition(RELAYED)[0], True
                is_refused = report.method == "initialize" and report.outcome in ("refused", "failed")
                if is_refused and self._sides.legacy:
                    self._prober.probe_in_background(self._sides.legacy)
        self._sides.monitor.observe(*reports)
        if self._sides.monitor.has_tripped != self._was_tripped:
            self._was_tripped = not self._was_tripped
            self._listens.review(self._side_of_listen)

    def snapshot(self) -> dict[str, Any]:
        return self._sides.monitor.snapshot([name for name, it in self.members.items() if it.era is None])

    def _has_member(self, server: Server) -> bool:
        return any(member.server is server for member in self.members.values())

    def _named_servers(self) -> dict[str, Server]:
        members = self.members.values()
        relayed = {
            name: member.server
            for member in members
            if member.server.legacy_link
            for name in (member.relay_name, held_name(member.name, member.server))
        }
        return {member.name: member.server for member in members} | relayed

    def _servers_in_use(self) -> dict[str, Server]:
        lingering = {name: server for name, server in self._servers.items() if self._sessions(name).count}
        return lingering | self._named_servers()

    def _recorded(self, stack: Upstream) -> Upstream:
        return (
            self._recording.recorder.wrap(mount_path(self.name) + MCP_PATH, stack)
            if self._recording
            else stack
        )

    def _way(
        self, name: str, server: Server, upstream: Upstream | None = None, is_lifted: bool = False
    ) -> ModernWay:
        ask, shown = self.settings.ask, self.name or (server.url and URL(server.url).host) or name
        upstream = upstream or self._stacks[server]
        if not self.settings.tools.admits_all:
            upstream = FilteredUpstream(upstream, self.settings.tools)
        asking = with_asking(upstream, self._desk, ask, shown)
        return ModernWay(server.lifted if is_lifted and server.lifted else server, asking, ask)

    def _open_ways(self) -> dict[str, ModernWay]:
        """How modern clients reach each member, by its name."""
        ways = {member.name: self._way(member.name, member.server) for member in self.members.values()}
        legacy, modern = self._sides.legacy, self._sides.modern
        if not (legacy and legacy.server.lifted and legacy.is_lifted):
            return ways
        lifted = self._stacks[legacy.server.lifted]
        if modern is None:
            return {legacy.name: self._way(legacy.name, legacy.server, lifted, is_lifted=True)}
        from adapters.legacy.app.server import SideOfState

        for member, usual in (legacy, lifted), (modern, self._stacks[modern.server]):
            side = SideOfState(usual, lifted, self._stacks[modern.server])
            ways[member.name] = self._way(member.name, member.server, side, member is legacy)
        return ways

    def _backend(self, name: str, server: Server, policy: RootsPolicy) -> Backend:
        is_removed = not self._has_member(server)
        if RELAYED not in name or server.legacy_link is None:
            side = ModernSide(server.stack, self._way(name, server).upstream, policy, self.settings.ask)
            return Translate(name, side, server.usage, self.settings, is_removed)
        return Relay(
            name,
            server.legacy_link,
            HeldSessions(held_name(name.rpartition(RELAYED)[0], server), why_not_held(self.settings)),
            RootsFilter(self.settings.roots, self._is_shared) if server.children else None,
            server.usage,
            self.history.used,
            lambda: None if is_removed else self._sides.shadow,
            is_removed,
            server.meter,
            self.settings.tools,
            self._recording,
        )

    def _era_found(self) -> None:
        if place(self.members.values()) != (self._sides.legacy, self._sides.modern):
            self._sides.stop()
            self._sides = Sides(self.settings, self.members.values(), self.history)
        self._ways = self._open_ways()

    def _route(self, client: Client, caller: Caller) -> Member:
        if name := self._sides.monitor.route(client, caller):
            return self.members[name]
        raise NotSent("The upstreams have just been replaced; try again")

    def _route_modern(self, client: Client, caller: Caller, method: str) -> Member | None:
        """Without lifting only `server/discover` is routed: a client that is past it cannot fall back."""
        if self._sides.lifts:
            return self.members[self._sides.monitor.route_lifted(client, caller)]
        if method == "server/discover" and self._route(client, caller) is not self._sides.modern:
            return None
        return self._sides.modern

    def _way_of_listen(self, client: Client, name: str) -> Upstream:
        way = self._ways[name]
        return RoutedListen(self._listens, client, name, way) if self._sides.lifts else way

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
        if self._successor:
            return await self._successor._choose_modern_later(client, None, request)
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
        if not (self._sides.legacy or self._sides.modern):
            # Of two servers, one's era is enough to tell which is which.
            first, second = self.members.values()
            try:
                await self._prober.probe(first, caller)
            except UpstreamFault:
                await self._prober.probe(second, caller)
        if self._successor:
            return None
        if (member := route()) is None or member.era:
            return member
        legacy = self._sides.legacy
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
        return Failure(error=error(INVALID_REQUEST, NOT_SERVED), status=400, cause=NOT_SERVED)
