"""LEGACY: putting a trial of credentials to an old server."""

from adapters.legacy.servers import handshake
from adapters.legacy.servers.link import Link, discard, own_request
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Caller


async def send_legacy_trial(link: Link, method: str, params: Fields, caller: Caller) -> Response:
    """Each trial has a session of its own: a client's session, or its cookies, might vouch for a stranger."""
    try:
        remote, result = await handshake.initialize(link, caller, handshake.PLAIN_PARAMS)
    except RpcError as refusal:
        return Response(error=refusal.error)
    try:
        if method == DISCOVER:
            return Response(result)
        await link.tell(remote, caller, handshake.INITIALIZED)
        return await link.request(remote, caller, own_request(method, params), discard, can_ask=False)
    finally:
        await handshake.end_quietly(link, remote, caller)
