"""Closing the servers that a reload has changed or removed, each when its last session or call has ended."""

from gateway.app.generation import Generation
from gateway.app.mounts.mount import Mount
from gateway.app.mounts.opened_server import Server
from gateway.background import BackgroundTasks


class OpenServers:
    """Every open server, including removed ones that still have sessions or calls."""

    def __init__(self) -> None:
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
                self._waiting.spawn(self._close_when_unused(server, generation.mounts[mount]))

    async def close(self) -> None:
        await self._waiting.close()
        for server in list(self._mount_names):
            self._close(server)
        await self._closing.wait()

    async def _close_when_unused(self, server: Server, mount: Mount) -> None:
        users = [server.usage, *mount.sessions_on(server)]
        while busy := next((usage for usage in users if usage.count), None):
            await busy.until_idle()
        self._close(server)

    def _close(self, server: Server) -> None:
        del self._mount_names[server]
        self._closing.spawn(server.close())
