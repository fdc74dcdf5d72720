"""Servers on free loopback ports, for as long as `demo` or `compare` runs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from gateway.app.adapter import installed
from gateway.app.gateway import Gateway
from gateway.front.auth.sites import MCP_PATH
from gateway.front.entrance import fixed_entrance
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front
from gateway.settings.models import Address, Settings, UpstreamSettings
from gateway.telemetry.taps import Tap
from gateway.upstream.seam import Upstream

_ANY_PORT = Address("127.0.0.1", 0)


@asynccontextmanager
async def modern_server(handler: Upstream) -> AsyncIterator[str]:
    """The URL at which the handler speaks 2026-07-28 and nothing else."""
    front = Front(fixed_entrance(Settings(listen=_ANY_PORT)))
    endpoint = ModernEndpoint(front, lambda *_: Choice("local", handler), lambda _: None)
    front.route("POST", MCP_PATH, endpoint.post)
    await front.start()
    try:
        yield front.url + MCP_PATH
    finally:
        endpoint.end_listens()
        await front.close()


@asynccontextmanager
async def gateway_to(
    url: str,
    root_arguments: dict[str, str],
    forward_headers: tuple[str, ...] = (),
    lift: bool = False,
    taps: Sequence[Tap] = (),
) -> AsyncIterator[str]:
    """The URL of a gateway in front of `url`. `root_arguments` names, by tool, what roots may fill.

    `lift`: the server is a legacy one.
    """
    rules = [{"tools": [tool], "argument": name} for tool, name in root_arguments.items()]
    upstream = UpstreamSettings(
        url=url, era="legacy" if lift else "modern", lift=lift, forward_headers=forward_headers
    )
    # A cached answer would hide a clock from the search for noise, and the server's time from the cost.
    keys = {"listen": _ANY_PORT, "log": {"level": "error"}, "limits": {"cache_bytes": 0}}
    keys["ask"] = {"mode": "off"}  # Nobody is there to be asked.
    roots = {"roots": {"arguments": rules}} if installed().versions else {}
    settings = installed().settings.model_validate({**keys, **roots, "upstreams": {"server": upstream}})
    async with Gateway(settings, taps) as gateway:
        yield gateway.url
