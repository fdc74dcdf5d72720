"""Servers on free loopback ports, for as long as `demo` or `compare` runs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from gateway.app.adapter import installed
from gateway.app.gateway import Gateway
from gateway.front.auth.sites import MCP_PATH
from gateway.front.entrance import fixed_entrance
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front
from gateway.settings.models import Address, Settings, UpstreamSettings, parse_address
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
    upstream = UpstreamSettings(
        url=url, era="legacy" if lift else "modern", lift=lift, forward_headers=forward_headers
    )
    async with Gateway(_settings(root_arguments, upstreams={"server": upstream}), taps) as gateway:
        yield gateway.url


class BundledServer:
    """The notes server for both eras. Its notes outlast a restart; its sessions do only with a store."""

    def __init__(self, folder: Path, root_arguments: dict[str, str], has_store: bool) -> None:
        """Servers with one `folder` are replicas."""
        store = str(folder / "sessions.db") if has_store else None
        self._settings = _settings(root_arguments, notes={"db": folder / "notes.db"}, store=store)
        self._running = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self.url = (await self._running.enter_async_context(Gateway(self._settings))).url
        address = parse_address(urlsplit(self.url).netloc)
        self._settings = self._settings.model_copy(update={"listen": address})
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()

    async def restart(self) -> None:
        await self._running.aclose()
        await self.__aenter__()


def _settings(root_arguments: dict[str, str], **keys: object) -> Settings:
    rules = [{"tools": [tool], "argument": name} for tool, name in root_arguments.items()]
    if installed().versions:
        keys |= {"roots": {"arguments": rules}, "legacy": {"reconnect_seconds": 0.1}}
    # A cached answer would hide a clock from the search for noise, and the server's time from the cost.
    keys |= {
        "listen": _ANY_PORT,
        "log": {"level": "error"},
        "limits": {"cache_bytes": 0},
        "ask": {"mode": "off"},
    }
    return installed().settings.model_validate(keys)
