"""LEGACY: a mount as its sessions see it: each is relayed whole, or has its calls routed."""

import asyncio
from collections.abc import Sequence
from hashlib import sha256
from typing import cast

from adapters.legacy.app.routed import Routed
from adapters.legacy.app.server import LegacyServer
from adapters.legacy.app.tapped import TappedBackend, WatchedCall
from adapters.legacy.app.watcher import MigrationWatcher
from adapters.legacy.relay import HeldSessions, Relay
from adapters.legacy.reshape.roots import RootsPolicy
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.sessions.record import RELAYED, SessionRecord, Side, read_side
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Backend, NoServer
from adapters.legacy.settings import with_legacy_keys
from adapters.legacy.translate.backend import Translate
from adapters.legacy.translate.rounds import ModernSide
from gateway.app.mounts.members import Member, vouch_for
from gateway.app.mounts.mount import Mount
from gateway.app.mounts.server import Server
from gateway.app.several_processes import why_not_held
from gateway.background import Usage
from gateway.settings.models import CannotRun
from gateway.telemetry.report import Client
from gateway.telemetry.taps import Tap
from gateway.upstream.seam import Caller, Challenge


class MountBackends:
    """The backends of one mount under one set of settings. Building them changes nothing in `previous`."""

    def __init__(
        self, mount: Mount, sessions: Sessions, taps: Sequence[Tap], previous: "MountBackends | None"
    ) -> None:
        if any(RELAYED in name for name in mount.members):
            raise CannotRun(f"upstreams: a name must not contain {RELAYED}")
        self.settings = with_legacy_keys(mount.settings)
        self._mount = mount
        self._sessions = sessions
        self._watched: dict[str, WatchedCall] = previous._watched if previous else {}
        self._policy = RootsPolicy(self.settings.roots)
        self._servers: dict[Side, Server] = {
            **(previous._servers_in_use() if previous else {}),
            **self._named_servers(),
        }
        """With them, the removed ones that still have sessions."""
        self.opening: dict[str, asyncio.Task[None]] = previous.opening if previous else {}
        self._taps = taps
        self._untapped = {side: self._backend(side, server) for side, server in self._servers.items()}
        self._backends = {side: self._tapped(it) for side, it in self._untapped.items()}

    def adopt(self) -> None:
        self._mount.rerouted = self._sessions.follow_reload

    async def choose(self, client: Client, caller: Caller) -> Backend:
        if (member := await self._mount.choose(client, caller)) is None:
            return await self._sessions.backends(self._mount.name).choose(client, caller)
        if member.era != "legacy":
            return self._backends[Side(member.name)]
        split, modern = self._mount.sides.monitor.split, self._mount.sides.modern
        if split and split.names_tools and modern:
            return self._tapped(self._routed(modern.name, modern.server, starts_on_legacy=True))
        return self._backends[_at_url(member)]

    async def was_misjudged(self, backend: Backend, caller: Caller, failure: Exception) -> bool:
        side = read_side(backend.name)
        if (member := self._mount.members.get(side.upstream)) is None or isinstance(failure, Challenge):
            return False
        if not side.is_relayed:  # The mount has looked already.
            return member.era == "legacy"
        return await self._mount.has_changed_era(member, "legacy", caller, failure)

    def present_relay(self) -> Relay:
        member = self._mount.sides.legacy or self._mount.sides.modern
        assert member
        return cast(Relay, self._untapped[_at_url(member)])

    def relay_of(self, record: SessionRecord) -> Relay | None:
        if not record.upstream_side:
            return None
        if (server := self._servers.get(side := read_side(record.upstream_side))) and not server.is_closed:
            return cast(Relay, self._untapped[side])
        return self.present_relay() if self._mount.sides.legacy else None

    def named(self, name: str) -> Backend:
        side = read_side(name)
        if (server := self._servers.get(side)) and not server.is_closed:
            return self._backends[side]
        # The session began under other settings: before a restart, or on another replica.
        legacy, modern = self._mount.sides.legacy, self._mount.sides.modern
        if not side.is_relayed and modern:
            return self._backends[Side(modern.name)]
        if side.is_relayed and legacy and legacy.server.old:
            return self._backends[_at_url(legacy)]
        return NoServer()

    async def vouches_for(self, caller: Caller, backend: Backend | None) -> bool:
        if backend is None or (self._mount.sides.monitor.split and not read_side(backend.name).is_relayed):
            members = self._mount.members.values()
            return await vouch_for(caller, [(it.server, it.era == "legacy") for it in members])
        server = self._servers.get(side := read_side(backend.name))
        return server is not None and await vouch_for(caller, [(server, side.is_relayed)])

    def session_ended(self, caller: Caller) -> None:
        if self.settings.ask.mode != "off":
            self._mount.process.questions.withdraw(caller)

    def sessions_on(self, server: Server) -> list[Usage]:
        return [self._usage(side) for side, each in self._servers.items() if each is server]

    def _usage(self, side: Side) -> Usage:
        return self._sessions.usage(self._mount.name, str(side))

    def _named_servers(self) -> dict[Side, Server]:
        servers = {}
        for member in self._mount.members.values():
            servers[Side(member.name)] = member.server
            if isinstance(old := member.server.old, LegacyServer):
                servers[_at_url(member)] = servers[Side(member.name, old.id)] = member.server
        return servers

    def _servers_in_use(self) -> dict[Side, Server]:
        lingering = {side: server for side, server in self._servers.items() if self._usage(side).count}
        return lingering | self._named_servers()

    def _tapped(self, backend: Backend) -> Backend:
        return cast(Backend, TappedBackend(backend, self._taps, self._watched)) if self._taps else backend

    def _routed(self, name: str, server: Server, starts_on_legacy: bool = False) -> Routed:
        modern = ModernSide(server.stack, self._mount.upstream, self._policy, self.settings.ask)
        return Routed(name, modern, server.usage, self._mount, self, starts_on_legacy)

    def _backend(self, side: Side, server: Server) -> Backend:
        mount, settings, old = self._mount, self.settings, server.old
        is_removed = all(member.server is not server for member in mount.members.values())
        if not (side.is_relayed and isinstance(old, LegacyServer)):
            if not is_removed:
                return self._routed(side.upstream, server)
            modern = ModernSide(
                server.stack, mount.upstream_of(server.stack, server), self._policy, settings.ask
            )
            return Translate(side.upstream, modern, server.usage, settings, is_removed)
        return Relay(
            str(side),
            old.link,
            HeldSessions(str(Side(side.upstream, old.id)), why_not_held(settings)),
            RootsFilter(settings.roots, mount.process.is_shared) if server.command else None,
            server.usage,
            MigrationWatcher(mount, server, is_removed),
            is_removed,
            settings.tools,
        )


def _at_url(member: Member) -> Side:
    """The side of relayed sessions. It changes with the URL, as a session lives at one."""
    return Side(member.name, sha256(str(member.server.url).encode()).hexdigest()[:8])
