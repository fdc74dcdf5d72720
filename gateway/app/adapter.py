"""The one place where the legacy adapter plugs in. Without `adapters/`, the class here stands in for it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from pydantic import model_validator

from gateway.protocol.envelope import MODERN_VERSION
from gateway.settings.models import CannotRun, Settings, UpstreamSettings, needs_adapter

if TYPE_CHECKING:
    from gateway.app.generation import Generation
    from gateway.app.inspection import CheckReport
    from gateway.app.mounts.members import Member
    from gateway.app.mounts.server import OldServer, Server
    from gateway.background import Usage
    from gateway.compare.client import OlderVersions
    from gateway.front.modern import ModernEndpoint
    from gateway.front.server import Front
    from gateway.protocol.jsonrpc import Fields
    from gateway.store.base import Store
    from gateway.telemetry.report import Observer, RefusalObserver
    from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")


class _SettingsWithoutAdapter(Settings):
    @model_validator(mode="before")
    @classmethod
    def _no_key_of_the_adapter(cls, table: dict[str, object]) -> dict[str, object]:
        keys = sorted(table.keys() & {"listen_ws", "roots", "legacy", "clients"})
        if isinstance(mounts := table.get("servers"), dict):
            keys += [
                f"servers.{name}.roots"
                for name, it in mounts.items()
                if isinstance(it, dict) and "roots" in it
            ]
        if keys:
            raise CannotRun(needs_adapter(f"The setting {keys[0]}"))
        return table


class _NoSessions(NamedTuple):
    """The `StoreWatcher` of a process without sessions."""

    store: Store

    def changed(self, session: str, name: str) -> None: ...

    def signalled(self, session: str, note: bytes) -> None: ...

    def missed(self) -> None: ...

    async def evict(self, session: str) -> bool:
        if is_idle := not await self.store.open_calls(session):
            await self.store.drop(session)
        return is_idle


class Host(NamedTuple):
    """What a process gives its adapter."""

    settings: Callable[[], Settings]
    is_shared: bool
    """Several users may call."""
    store: Store
    observe: Observer
    refused: RefusalObserver


class Adapter:
    """All that a process does for versions before 2026-07-28. Here that is nothing."""

    settings: type[Settings] = _SettingsWithoutAdapter
    versions: Sequence[str] = ()

    def __init__(self, host: Host) -> None:
        self.host = host

    # Servers.

    def open_server(self, server: Server, source: UpstreamSettings, settings: Settings) -> OldServer | None:
        if source.era == "legacy" or source.lift:
            raise CannotRun(needs_adapter("An upstream with a legacy era or with lift"))
        return None

    def sessions_on(self, mount: str, server: Server) -> list[Usage]:
        """What keeps a server open after a reload has removed it."""
        return []

    # Clients.

    def prepare(self, generation: Generation) -> None:
        """Build what sessions need under new settings. May raise `CannotRun`, and changes nothing."""

    def adopt(self, closed_mounts: Collection[str] = ()) -> None:
        """Put in force what was prepared last, and end the sessions of those mounts."""

    async def start(self) -> None:
        """Start the store, whose changes concern sessions alone."""
        await self.host.store.start(_NoSessions(self.host.store))

    def add_routes(self, front: Front, modern: ModernEndpoint, path: str) -> None:
        log.info(needs_adapter(f"Serving clients older than {MODERN_VERSION}"))
        front.route("POST", path, modern.post)

    def websockets(self, front: Front) -> AbstractAsyncContextManager[str | None]:
        """Listens at `listen_ws` while it is entered, and gives the URL."""
        return nullcontext()

    def count_sessions(self) -> int:
        return 0

    def count_calls(self, only_waiting: bool = False) -> int:
        return 0

    async def finish_calls(self, deadline: float) -> None:
        """Begin to drain, and wait for the calls of this moment."""

    def hand_over_calls(self) -> None:
        """Let go of the calls that another process can go on with."""

    def fail_calls(self) -> None: ...

    async def end_sessions(self) -> None: ...

    async def close(self) -> None: ...

    # Commands.

    def check_tools(
        self, discovery: Fields, tools: list[tuple[str, Fields]], settings: Settings, report: CheckReport
    ) -> None:
        """Report what old clients lose of a modern server's tools."""

    def check_calls(self, report: CheckReport) -> None:
        """Report what old clients lose of any modern server's results and questions."""

    async def check_server(
        self, member: Member, settings: Settings, caller: Caller, report: CheckReport
    ) -> bool:
        """Report on a server that seems to be a legacy one, and say whether it is."""
        return False

    @staticmethod
    async def check_sharing(settings: Settings) -> None:
        """Raise `CannotRun` for a server that turns out to need one process, if there will be several."""

    @staticmethod
    async def serve_stdio(settings: Settings, headers: dict[str, str]) -> None:
        raise CannotRun(needs_adapter("eragate stdio"))

    @staticmethod
    async def play_demo(is_interactive: bool) -> None:
        raise CannotRun(needs_adapter("eragate demo"))

    @staticmethod
    def older_versions() -> OlderVersions | None:
        """What `compare` needs for an arm older than 2026-07-28."""
        return None


@cache
def installed() -> type[Adapter]:
    if find_spec("adapters") is None:
        return Adapter
    from adapters.legacy.plugin import LegacyAdapter

    return LegacyAdapter
