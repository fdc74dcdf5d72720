"""LEGACY: what the adapter holds of one server: the link to it and, with `lift`, a pool of sessions."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import cast
from urllib.parse import urlsplit

from msgspec.structs import replace

from adapters.legacy.app.mandated import remove_mandated_differences
from adapters.legacy.app.tapped import TappedLink
from adapters.legacy.lift.parked import SignalRouter
from adapters.legacy.lift.pool import NoRoom, SessionPool
from adapters.legacy.lift.upstream import LiftedUpstream, has_handle
from adapters.legacy.servers.access import HttpAccess
from adapters.legacy.servers.child import HUNG_SECONDS, Children, probe_command
from adapters.legacy.servers.held import HeldLink
from adapters.legacy.servers.http import UrlLink
from adapters.legacy.servers.link import Link, OwnSession, send_trial, try_session
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.settings import LegacySettings, with_legacy_keys
from gateway.app.several_processes import why_not_held
from gateway.background import Usage
from gateway.compare.diff import Level
from gateway.front.failures import response_for
from gateway.login.sign_in import sign_in_of
from gateway.migration.meter import MeasuredUpstream, Meter
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response
from gateway.settings.models import CannotRun, Settings, UpstreamSettings, naming_mount
from gateway.upstream.child import Command, errors_held_back
from gateway.upstream.probe import PROBE_SECONDS, Era
from gateway.upstream.seam import Caller, Notify, OutcomeUnknown, Request, UpstreamFault
from gateway.upstream.stack import Stack

URL_SESSIONS = 4096
"""The most sessions that one process holds at one URL. A command has `limits.children`."""

_LIFT_LIMITS = {"call_seconds", "input_seconds", "store_seconds", "session_subscriptions", "replay_events"}


class LegacyServer:
    """A server as a legacy one. Making this starts nothing."""

    level: Level = staticmethod(remove_mandated_differences)

    def __init__(
        self,
        source: UpstreamSettings,
        settings: LegacySettings,
        command: Command | None,
        usage: Usage,
        meter: Meter,
        signals: SignalRouter | None,
        on_loss: Callable[[], None] = lambda: None,
    ) -> None:
        limits = settings.limits
        self.id = secrets.token_hex(8)
        """The place of sessions on a child or on HTTP+SSE, which live in this object."""
        self._lifted: dict[str, LiftedServer] = {}
        """By the settings that each depends on. An earlier one keeps its parked calls, and then idles."""
        self._meter = meter
        self._signals = signals
        self._on_loss = on_loss
        self.fingerprint: object = command and limits.children
        self._settings = settings
        self._usage = usage
        self._children = Children(command, limits.message_bytes) if command else None
        link: Link
        if self._children:
            link = HeldLink(self._children.open, limits, limits.children)
        else:
            access = HttpAccess(source, limits, settings.auth.mode != "forward", sign_in_of(source))
            link = UrlLink(access, limits, source.transport)
        self.link = cast(Link, TappedLink(link, source.url))

    def lifted(self, settings: Settings, idle_seconds: float | None = None) -> "LiftedServer":
        assert self._signals is not None
        settings, is_command = with_legacy_keys(settings), self._children is not None
        key = repr(
            (is_command and settings.roots, settings.limits.model_dump(include=_LIFT_LIMITS), idle_seconds)
        )
        if key not in self._lifted:
            self._lifted[key] = LiftedServer(
                self.link, is_command, settings, self._meter, self._usage, self._signals, idle_seconds
            )
            self._lifted[key].pool.on_loss = self._on_loss
        return self._lifted[key]

    def issued(self, params: Fields) -> bool:
        return has_handle(params)

    @property
    def last_words(self) -> str:
        return self._children.last_words if self._children else ""

    async def probe_command(self) -> Era:
        assert self._children
        with errors_held_back(HUNG_SECONDS):
            return await probe_command(self._children.open, self._settings.limits)

    async def try_session(self, caller: Caller) -> OwnSession:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                with self._usage:
                    return await try_session(self.link, caller)
        except TimeoutError:
            raise OutcomeUnknown(f"The server did not answer initialize within {PROBE_SECONDS} s") from None

    async def send_trial(self, method: str, params: Fields, caller: Caller) -> Response:
        return await send_trial(self.link, method, params, caller)

    async def close(self) -> None:
        for lifted in self._lifted.values():
            await lifted.close()
        await self.link.close()


class LiftedServer:
    """The lifted upstream behind the usual stack. It shares its server's link, meter and usage."""

    def __init__(
        self,
        link: Link,
        is_command: bool,
        settings: LegacySettings,
        meter: Meter,
        usage: Usage,
        post: SignalRouter,
        idle_seconds: float | None,
    ) -> None:
        limits = settings.limits
        roots = RootsFilter(settings.roots, is_shared=True) if is_command else None
        most = limits.children if is_command else URL_SESSIONS
        self.pool = pool = SessionPool(link, roots, most, idle_seconds or limits.child_idle_seconds)
        self.usage = usage
        self._upstream = LiftedUpstream(pool, roots, limits, usage, post)
        # An old server checks no `Mcp-Param-*` header, so the stack does.
        verified = settings.auth.mode != "forward"
        self.stack = Stack(MeasuredUpstream(self._upstream, meter), limits, verified, mirrors_params=False)

    async def send(self, request: Request, notify: Notify) -> Response:
        try:
            with self.usage:
                return await self.stack.send(request, notify)
        except RpcError as refusal:
            return replace(response_for(refusal), status=503 if isinstance(refusal, NoRoom) else None)

    async def close(self) -> None:
        await self.stack.close()
        await self._upstream.close()


LOOK_SECONDS = 5
"""How long start-up waits to learn that a server's sessions cannot be shared."""


async def refuse_held_sessions(settings: LegacySettings) -> None:
    """Raise `CannotRun` for a server that turns out to need one process, which its settings did not say.

    A server that does not show this within `LOOK_SECONDS` has each `initialize` refused instead.
    """
    if (reason := why_not_held(settings)) is None:
        return
    looks = {
        (mount, name): _is_held(mount, upstream, mounted)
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


async def _is_held(mount: str, upstream: UpstreamSettings, settings: LegacySettings) -> bool:
    server = LegacyServer(
        upstream, settings, Command.of(upstream, mount) if upstream.command else None, Usage(), Meter(), None
    )
    try:
        with suppress(TimeoutError, UpstreamFault, RpcError):
            async with asyncio.timeout(LOOK_SECONDS):
                if upstream.command:
                    return await server.probe_command() == "legacy"
                return (await server.try_session(Caller())).remote.is_held
        return False
    finally:
        await server.close()
