"""The upstreams of one mount: each a server under a name, opened anew or carried over from before."""

from collections.abc import Collection
from functools import partial
from typing import Literal, NamedTuple

from gateway.app.mounts.server import Process, Server
from gateway.protocol.jsonrpc import Fields, Response
from gateway.settings.models import CannotRun, Settings
from gateway.upstream.probe import Era
from gateway.upstream.proofs import send_modern_trial
from gateway.upstream.seam import Caller


class Member(NamedTuple):
    """A server under the name, and with the era, that a mount's settings give it."""

    name: str
    server: Server
    stated_era: Era | Literal["auto"]

    @property
    def era(self) -> Era | None:
        return self.server.found_era if self.stated_era == "auto" else self.stated_era


def open_members(
    mount: str, settings: Settings, process: Process, previous: Collection[Member]
) -> dict[str, Member]:
    """The notes handler stands in when the settings name no upstream. Nothing in `previous` is changed."""
    if settings.upstreams:
        fresh = [
            Member(name, Server(each, settings, mount, process), each.era)
            for name, each in settings.upstreams.items()
        ]
    elif process.notes:
        fresh = [Member("notes", Server(process.notes, settings, mount, process), "modern")]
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
        if await server.stack.proofs.prove(caller, partial(send_trial, server, is_legacy)):
            return True
    return not judges


def is_proved(members: Collection[Member], caller: Caller, may_ask: bool) -> bool:
    """Whether a server has accepted the caller. If not, with `may_ask` they are asked in the background."""
    if any(member.server.stack.proofs.is_proved(caller) for member in members):
        return True
    for member in members:
        if may_ask and member.era and member.server.sees_callers:
            send = partial(send_trial, member.server, member.era == "legacy")
            member.server.stack.proofs.prove_in_background(caller, send)
    return False


async def send_trial(
    server: Server, is_legacy: bool, method: str, params: Fields, caller: Caller
) -> Response:
    """Send a request of the gateway's own. It bypasses the cache and the meter."""
    with server.usage:
        if is_legacy and server.old:
            return await server.old.send_trial(method, params, caller)
        return await send_modern_trial(server.bare, method, params, caller)
