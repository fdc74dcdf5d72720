"""Refusing to start several processes in front of a server whose sessions live in only one."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from adapters.legacy.settings import LegacySettings
from gateway.app.mounts.members import Member
from gateway.app.mounts.opened_server import Server
from gateway.app.several_processes import why_not_held
from gateway.protocol.errors import RpcError
from gateway.settings.models import CannotRun, UpstreamSettings, naming_mount
from gateway.upstream.seam import Caller, UpstreamFault

LOOK_SECONDS = 5
"""How long start-up waits to learn that a server's sessions cannot be shared."""


async def refuse_held_sessions(settings: LegacySettings) -> None:
    """Raise `CannotRun` for a server that turns out to need one process, which its settings did not say.

    A server that does not show this within `LOOK_SECONDS` has each `initialize` refused instead.
    """
    if (reason := why_not_held(settings)) is None:
        return
    looks = {
        (mount, name): _is_held(mount, name, upstream, mounted)
        for mount, mounted in settings.mounts().items()
        for name, upstream in mounted.upstreams.items()
        if _may_be_held(upstream)
    }
    for (mount, name), is_held in zip(looks, await asyncio.gather(*looks.values()), strict=True):
        if is_held:
            with naming_mount(mount):
                raise CannotRun(f"upstreams.{name}: {reason}")


def _may_be_held(upstream: UpstreamSettings) -> bool:
    is_suspect = upstream.url is None or urlsplit(upstream.url).path.rstrip("/").endswith("/sse")
    return is_suspect and upstream.era != "modern"


async def _is_held(mount: str, name: str, upstream: UpstreamSettings, settings: LegacySettings) -> bool:
    server = Server(upstream, settings, mount, is_shared=True)
    try:
        with suppress(TimeoutError, UpstreamFault, RpcError):
            async with asyncio.timeout(LOOK_SECONDS):
                if server.children:
                    return await server.probe(Caller()) == "legacy"
                remote, _ = await Member(name, server, upstream.era).try_session(Caller())
                return remote.is_held
        return False
    finally:
        await server.close()
