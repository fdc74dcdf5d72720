"""The upstreams of one mount: each a server under a name, opened anew or carried over from before."""

import asyncio
from collections.abc import Collection
from functools import partial
from hashlib import sha256
from typing import Literal, NamedTuple

from adapters.legacy.servers.link import ServerSession
from adapters.legacy.servers.session import send_trial, try_session
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.settings import LegacySettings
from gateway.app.mounts.server import Server
from gateway.protocol.jsonrpc import Fields, Response
from gateway.settings.models import CannotRun
from gateway.upstream.probe import PROBE_SECONDS, Era
from gateway.upstream.proofs import send_modern_trial
from gateway.upstream.seam import Caller, OutcomeUnknown, Upstream

RELAYED = "@"
"""In a backend's name, it joins a legacy upstream's name to a digest of its URL."""


class Member(NamedTuple):
    """A server under the name, and with the era, that a mount's settings give it."""

    name: str
    server: Server
    stated_era: Era | Literal["auto"]

    @property
    def era(self) -> Era | None:
        return self.server.found_era if self.stated_era == "auto" else self.stated_era

    @property
    def is_lifted(self) -> bool:
        return self.server.lifted is not None and self.era == "legacy"

    @property
    def relay_name(self) -> str:
        """The backend's name for relayed sessions. It changes with the URL, as a session lives at one."""
        return self.name + RELAYED + sha256(str(self.server.url).encode()).hexdigest()[:8]

    async def try_session(self, caller: Caller) -> tuple[ServerSession, Fields]:
        """Open and end a legacy session, and give its handshake. Raises `UpstreamFault` or `RpcError`."""
        assert self.server.legacy_link
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                with self.server.usage:
                    session = await try_session(self.server.legacy_link, caller)
                    return session.remote, session.greeting
        except TimeoutError:
            raise OutcomeUnknown(f"The server did not answer initialize within {PROBE_SECONDS} s") from None


def held_name(name: str, server: Server) -> str:
    """The backend's name for sessions on a child or on HTTP+SSE, which live in one `Server` object."""
    return name + RELAYED + server.id


def open_members(
    mount: str,
    settings: LegacySettings,
    notes: Upstream | None,
    is_shared: bool,
    previous: Collection[Member],
    lift: Sessions | None,
) -> dict[str, Member]:
    """`notes` stands in when the settings name no upstream. Nothing in `previous` is changed."""
    if any(RELAYED in name for name in settings.upstreams):
        raise CannotRun(f"upstreams: a name must not contain {RELAYED}")
    if settings.upstreams:
        fresh = [
            Member(name, Server(each, settings, mount, is_shared, lift), each.era)
            for name, each in settings.upstreams.items()
        ]
    elif notes:
        fresh = [Member("notes", Server(notes, settings, mount, is_shared), "modern")]
    else:
        raise CannotRun("upstreams: none is left; the notes handler starts only with the gateway")
    members: dict[str, Member] = {}
    for member in fresh:
        spare = [old for old in previous if all(old.server is not taken.server for taken in members.values())]
        members[member.name] = _carry_over(member, spare)
    eras = [member.era for member in members.values()]
    if len(eras) == 2 and eras[0] and eras[0] == eras[1]:
        raise CannotRun(f"upstreams: they are both {eras[0]}; set era for a server that speaks both")
    return members


def _carry_over(member: Member, previous: list[Member]) -> Member:
    """The member with an unchanged server from before the reload in place of its own, if there is one."""
    for old in sorted(previous, key=lambda old: old.name != member.name):
        if old.server.fingerprint == member.server.fingerprint:
            return member._replace(server=old.server)
    for old in previous:
        if (old.name, old.server.location) == (member.name, member.server.location):
            # A new token or limit leaves it the same server, whose era need not be found again.
            member.server.found_era = old.server.found_era
    return member


async def vouch_for(caller: Caller, servers: Collection[tuple[Server, bool]]) -> bool:
    """Whether one of the servers accepts the caller's credentials, or none of them is sent any.

    Each server comes with whether it is a legacy one. A token that no server ever sees opens nothing, so a
    session there rests on its id alone.
    """
    judges = [(server, is_legacy) for server, is_legacy in servers if server.sees_callers]
    for server, is_legacy in judges:
        if await server.stack.proofs.prove(caller, partial(_send, server, is_legacy)):
            return True
    return not judges


def is_proved(members: Collection[Member], caller: Caller, may_ask: bool) -> bool:
    """Whether a server has accepted the caller. If not, with `may_ask` they are asked in the background."""
    if any(member.server.stack.proofs.is_proved(caller) for member in members):
        return True
    for member in members:
        if may_ask and member.era and member.server.sees_callers:
            send = partial(_send, member.server, member.era == "legacy")
            member.server.stack.proofs.prove_in_background(caller, send)
    return False


async def _send(server: Server, is_legacy: bool, method: str, params: Fields, caller: Caller) -> Response:
    """Send a trial of credentials. It bypasses the cache, and is no evidence of the server's health."""
    with server.usage:
        if is_legacy and server.legacy_link:
            return await send_trial(server.legacy_link, method, params, caller)
        return await send_modern_trial(server.bare, method, params, caller)
