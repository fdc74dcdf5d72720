"""A legacy server with `lift = true`, as 2026-07-28 clients reach it. It is imported only for that."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from adapters.legacy.lift.forwarding import PostOffice
from adapters.legacy.lift.pool import NoRoom, SessionPool
from adapters.legacy.lift.upstream import LiftedUpstream, has_handle
from adapters.legacy.servers.link import Link
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.settings import LegacySettings
from gateway.app.mounts.members import Member
from gateway.app.mounts.server import Server
from gateway.app.several_processes import why_not_held
from gateway.background import Usage
from gateway.front.open_listens import OpenListens
from gateway.migration.meter import MeasuredUpstream, Meter
from gateway.protocol.envelope import LISTEN, MRTR_FIELDS
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import CannotRun, UpstreamSettings, naming_mount
from gateway.upstream.seam import Caller, Notify, Request, Sending, Upstream, UpstreamFault
from gateway.upstream.stack import Stack

URL_SESSIONS = 4096
"""The most sessions that one process holds at one URL. A command has `limits.children`."""

_LIFT_LIMITS = {"call_seconds", "input_seconds", "store_seconds", "session_subscriptions", "replay_events"}


class LiftedServer:
    """The lifted upstream behind the usual stack. It shares its server's link, meter and usage."""

    def __init__(
        self,
        link: Link,
        is_command: bool,
        settings: LegacySettings,
        meter: Meter,
        usage: Usage,
        post: PostOffice,
    ) -> None:
        limits = settings.limits
        roots = RootsFilter(settings.roots, is_shared=True) if is_command else None
        most = limits.children if is_command else URL_SESSIONS
        pool = SessionPool(link, roots, most, limits.child_idle_seconds)
        self.usage = usage
        self.listens = OpenListens()
        self.fingerprint = (
            is_command and settings.roots,
            limits.model_dump(include=_LIFT_LIMITS),
        )
        self._upstream = LiftedUpstream(pool, roots, limits, usage, post)
        # An old server checks no `Mcp-Param-*` header, so the stack does.
        verified = settings.auth.mode != "forward"
        self.stack = Stack(MeasuredUpstream(self._upstream, meter), limits, verified, mirrors_params=False)

    async def send(self, request: Request, notify: Notify) -> Response:
        try:
            with self.usage:
                if request.method == LISTEN:
                    return await self.listens.send(self.stack, request, notify)
                return await self.stack.send(request, notify)
        except RpcError as refusal:
            return Response(error=refusal.error, status=503 if isinstance(refusal, NoRoom) else None)

    async def close(self) -> None:
        await self.stack.close()
        await self._upstream.close()


@dataclass(frozen=True)
class SideOfState:
    """An `Upstream` that keeps a call on the server where it began, even if the routing has changed.

    A retry goes to the side that issued its state, a task's requests to the modern side, and the rest to
    `usual`. It lies beneath `ask`, which wraps a server's state in its own.
    """

    usual: Upstream
    lifted: Upstream
    modern: Upstream

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.params.keys().isdisjoint(MRTR_FIELDS) and not request.method.startswith("tasks/"):
            return self.usual.send(request, notify)
        return (self.lifted if has_handle(request.params) else self.modern).send(request, notify)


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
