"""All that one set of settings becomes."""

from collections.abc import Callable

from gateway.app.mounts.mount import Mount
from gateway.app.mounts.server import Process, Server
from gateway.background import BackgroundTasks, Usage
from gateway.front.entrance import Entrance
from gateway.settings.models import CannotRun, Settings, naming_mount
from gateway.telemetry.taps import Tap


class Generation:
    """The entrance and the mounts of one set of settings, built whole before anything uses them.

    Building one reads every file and makes every check. It starts nothing, and changes nothing in
    `previous`, so after `CannotRun` there is nothing to undo.
    """

    def __init__(self, settings: Settings, process: Process, previous: "Generation | None" = None) -> None:
        if previous and settings.auth.mode == "forward" != previous.settings.auth.mode:
            raise CannotRun(
                f'auth.mode is "{previous.settings.auth.mode}", and the new settings would check no tokens. '
                "Put [auth] back, or restart the gateway if that is meant"
            )
        self.settings: Settings = settings
        self.entrance: Entrance = Entrance(settings, previous.entrance if previous else None)
        earlier, served = previous.mounts if previous else {}, settings.mounts()
        if not served:
            raise CannotRun("There is no server to serve: none of those in the settings is usable")
        self.mounts: dict[str, Mount] = {}
        """By name; that of `/mcp` is empty. A removed one stays, with no upstream, for its last calls."""
        unserved = settings.model_copy(update={"upstreams": {}, "rules": (), "shadow": None})
        for name in {"": None, **served, **earlier}:
            with naming_mount(name):
                self.mounts[name] = Mount(
                    name, served.get(name, unserved), process, earlier.get(name), name in served
                )
        self.trace: Tap | None = None
        if previous and previous.settings.log.trace == settings.log.trace:
            self.trace = previous.trace
        elif settings.log.trace:
            from gateway.telemetry.wire_trace import WireTrace

            self.trace = WireTrace(settings.log.trace)
        self.taps = [*process.taps, *filter(None, [self.trace])]

    def servers(self) -> dict[Server, str]:
        """Each server that the settings name, with the name of its mount."""
        mounts = self.mounts.items()
        return {member.server: name for name, mount in mounts for member in mount.members.values()}


class OpenServers:
    """Every open server, including removed ones that still have sessions or calls."""

    def __init__(self, sessions_on: Callable[[str, Server], list[Usage]]) -> None:
        self._sessions_on = sessions_on
        self._mount_names: dict[Server, str] = {}
        self._waiting = BackgroundTasks()
        self._closing = BackgroundTasks()

    def follow(self, generation: Generation) -> None:
        """Take on the servers of a new generation, and retire those that it no longer names."""
        named = generation.servers()
        self._mount_names |= named
        self._waiting.cancel()  # Which sessions a server has depends on the generation.
        for server, mount in self._mount_names.items():
            if server not in named:
                server.end_listens()
                server.stack.stop_retrying()
                self._waiting.spawn(self._close_when_unused(server, mount))

    async def close(self) -> None:
        await self._waiting.close()
        for server in list(self._mount_names):
            self._close(server)
        await self._closing.wait()

    async def _close_when_unused(self, server: Server, mount: str) -> None:
        users = [server.usage, *self._sessions_on(mount, server)]
        while busy := next((usage for usage in users if usage.count), None):
            await busy.until_idle()
        self._close(server)

    def _close(self, server: Server) -> None:
        del self._mount_names[server]
        self._closing.spawn(server.close())
