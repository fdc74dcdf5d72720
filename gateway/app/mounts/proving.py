"""Having a mount's servers, of either era, prove a caller's credentials."""

from collections.abc import Collection
from functools import partial

from adapters.legacy.servers.session import send_trial
from gateway.app.mounts.members import Member
from gateway.app.mounts.opened_server import Server
from gateway.protocol.jsonrpc import Fields, Response
from gateway.upstream.proofs import send_modern_trial
from gateway.upstream.seam import Caller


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
