"""LEGACY: opening a session at an old server, on any link (2025-11-25, basic/lifecycle)."""

from contextlib import suppress

from adapters.legacy.reshape.payloads import NULL
from adapters.legacy.reshape.versions import FEATURES, MCP_2025_11_25
from adapters.legacy.servers.link import Link, ServerSession, own_request
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import Fields, Message, Response, fields, load
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.seam import Caller, UpstreamFault

INITIALIZED = Message("2.0", method="notifications/initialized")
PLAIN_PARAMS = fields(protocolVersion=MCP_2025_11_25, capabilities={}, clientInfo=GATEWAY_INFO)
"""The `initialize` of a session of the gateway's own, in which the server may ask nothing."""


async def initialize(link: Link, caller: Caller, params: Fields) -> tuple[ServerSession, Fields]:
    """A session and the server's result. If this raises, no session stays."""
    response, remote = await link.open(caller, own_request("initialize", params))
    try:
        remote.protocol = _agreed_version(response)
    except RpcError:
        await end_quietly(link, remote, caller)
        raise
    return remote, response.result or {}


async def try_session(link: Link, caller: Caller) -> tuple[ServerSession, Fields]:
    """A session that has been opened and ended again, and the server's result."""
    remote, result = await initialize(link, caller, PLAIN_PARAMS)
    await end_quietly(link, remote, caller)
    return remote, result


async def end_quietly(link: Link, remote: ServerSession, caller: Caller) -> None:
    with suppress(UpstreamFault):
        await link.end(remote, caller)


def _agreed_version(response: Response) -> str:
    if response.error:
        raise ServerRefusal(response.error)
    version = load((response.result or {}).get("protocolVersion", NULL))
    if not isinstance(version, str) or version not in FEATURES:
        raise RpcError(
            INTERNAL_ERROR, f"The server chose a protocol version other than {', '.join(FEATURES)}"
        )
    return version
