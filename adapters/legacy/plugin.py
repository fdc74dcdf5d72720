"""LEGACY: what the adapter gives the gateway. A command's part is imported only when that command runs."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, cast

from adapters.legacy.app.backends import MountBackends
from adapters.legacy.app.server import LegacyServer, refuse_held_sessions
from adapters.legacy.reshape.versions import REVISIONS
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.runtime import Runtime
from adapters.legacy.settings import LegacySettings, with_legacy_keys
from gateway.app.adapter import Adapter, Host
from gateway.app.generation import Generation
from gateway.app.mounts.members import Member
from gateway.app.mounts.server import Server
from gateway.background import Usage
from gateway.front.auth.sites import SSE_PATH
from gateway.front.modern import ModernEndpoint
from gateway.front.server import Front
from gateway.protocol.jsonrpc import Fields
from gateway.settings.models import Settings, UpstreamSettings, naming_mount
from gateway.upstream.seam import Caller

if TYPE_CHECKING:
    from gateway.app.inspection import CheckReport
    from gateway.compare.client import OlderVersions

_GOODBYE_SECONDS = 1
"""How long a stop waits for servers to be told that their sessions and calls have ended."""


class LegacyAdapter(Adapter):
    """Sessions for old clients, and sessions at old servers."""

    settings = LegacySettings
    versions = REVISIONS

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.runtime = Runtime(cast(Callable[[], LegacySettings], host.settings), host.observe, host.refused)
        self.sessions = Sessions(self.runtime, host.store, lambda name: self.mounts[name])
        self.mounts: dict[str, MountBackends] = {}
        self._prepared = self.mounts

    def open_server(self, server: Server, source: UpstreamSettings, settings: Settings) -> LegacyServer:
        return LegacyServer(
            source,
            with_legacy_keys(settings),
            server.command,
            server.usage,
            server.meter,
            self.sessions,
            lambda: server.session_lost(),
        )

    def sessions_on(self, mount: str, server: Server) -> list[Usage]:
        return self.mounts[mount].sessions_on(server)

    def prepare(self, generation: Generation) -> None:
        prepared = {}
        for name, mount in generation.mounts.items():
            with naming_mount(name):
                previous = self.mounts.get(name)
                prepared[name] = MountBackends(mount, self.sessions, generation.taps, previous)
        self._prepared = prepared

    def adopt(self, closed_mounts: Collection[str] = ()) -> None:
        self.mounts = self._prepared
        for backends in self.mounts.values():
            backends.adopt()
        if closed_mounts:
            self.sessions.end_all_of(closed_mounts)
        self.sessions.follow_reload()

    async def start(self) -> None:
        await self.sessions.start()

    def add_routes(self, front: Front, modern: ModernEndpoint, path: str) -> None:
        from adapters.legacy.transports.http_sse import MESSAGE_PATH, HttpSse
        from adapters.legacy.transports.streamable_http import StreamableHttp

        streamable = StreamableHttp(self.sessions, front.admissions, modern.serve)
        http_sse = HttpSse(self.sessions, front)
        front.route("POST", path, streamable.post)
        front.route("GET", path, streamable.get)
        front.route("DELETE", path, streamable.delete)
        front.route("GET", SSE_PATH, http_sse.get)
        front.route("POST", MESSAGE_PATH, http_sse.post)

    @asynccontextmanager
    async def websockets(self, front: Front) -> AsyncIterator[str | None]:
        if not (address := self.runtime.settings().listen_ws):
            yield None
            return
        from adapters.legacy.transports.websocket import WebSockets

        sockets = WebSockets(self.sessions, front)
        try:
            yield await sockets.start(address)
        finally:
            await sockets.close()

    def count_sessions(self) -> int:
        return len(self.sessions)

    def count_calls(self, only_waiting: bool = False) -> int:
        calls = self.runtime.calls
        return sum(call.is_waiting for call in calls) if only_waiting else len(calls)

    async def finish_calls(self, deadline: float) -> None:
        await self.runtime.finish_calls(deadline)

    def hand_over_calls(self) -> None:
        self.runtime.hand_over_calls()

    def fail_calls(self) -> None:
        self.runtime.fail_calls()

    async def end_sessions(self) -> None:
        await self.sessions.stop(_GOODBYE_SECONDS)

    async def close(self) -> None:
        await self.end_sessions()
        await self.runtime.close(_GOODBYE_SECONDS)

    def check_tools(
        self, discovery: Fields, tools: list[tuple[str, Fields]], settings: Settings, report: "CheckReport"
    ) -> None:
        from adapters.legacy.app.check import check_tools

        check_tools(discovery, tools, with_legacy_keys(settings), report)

    def check_calls(self, report: "CheckReport") -> None:
        from adapters.legacy.app.check import check_calls

        check_calls(report)

    async def check_server(
        self, member: Member, settings: Settings, caller: Caller, report: "CheckReport"
    ) -> bool:
        from adapters.legacy.app.check import check_server

        return await check_server(member, with_legacy_keys(settings), caller, report)

    @staticmethod
    async def check_sharing(settings: Settings) -> None:
        await refuse_held_sessions(with_legacy_keys(settings))

    @staticmethod
    async def serve_stdio(settings: Settings, headers: dict[str, str]) -> None:
        from adapters.legacy.app.stdio import serve_one_client

        await serve_one_client(
            with_legacy_keys(settings), headers, lambda core: cast(LegacyAdapter, core.adapter).sessions
        )

    @staticmethod
    async def play_demo(is_interactive: bool) -> None:
        from adapters.legacy.app.demo import play_demo

        await play_demo(is_interactive)

    @staticmethod
    def older_versions() -> "OlderVersions":
        from adapters.legacy.app.compare import LegacyVersions

        return LegacyVersions()
