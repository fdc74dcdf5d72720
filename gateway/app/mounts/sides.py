"""A mount's legacy and modern side, and the migration between them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gateway.app.mounts.members import Member
from gateway.migration.history import History
from gateway.migration.monitor import Monitor, NamedMeter
from gateway.migration.shadow import Shadow
from gateway.protocol.envelope import MRTR_FIELDS
from gateway.protocol.jsonrpc import Fields
from gateway.settings.models import Settings
from gateway.upstream.seam import Notify, Request, Sending, Upstream

log = logging.getLogger("eragate")


class Sides:
    """Which upstream is the legacy one and which the modern, with the monitor and the shadow of that pair."""

    def __init__(self, settings: Settings, members: Collection[Member], history: History) -> None:
        self.legacy, self.modern = legacy, modern = place(members)
        self.lifts = bool(legacy and legacy.server.lifted)
        """Modern clients may be sent to the legacy side."""
        self.monitor = Monitor(settings, _watched(legacy), _watched(modern), history)
        self.shadow: Shadow | None = None
        if (wanted := settings.shadow) and modern and wanted.upstream == modern.name:
            old = legacy.server.old if legacy else None
            self.shadow = Shadow(wanted, modern.server, self.monitor.findings, old.level if old else None)
        elif wanted and legacy:
            log.warning("Nothing is mirrored: shadow.upstream names %s, the legacy server", legacy.name)

    def stop(self) -> None:
        if self.shadow:
            self.shadow.stop()


def _watched(member: Member | None) -> NamedMeter | None:
    return NamedMeter(member.name, member.server.meter) if member else None


def place(members: Collection[Member]) -> tuple[Member | None, Member | None]:
    """The legacy and the modern member. One of unknown era takes the free side, and so keeps its callers."""
    known = {member.era: member for member in members if member.era}
    unknown = [member for member in members if not member.era]
    if len(unknown) == 1:
        known["legacy" if "modern" in known else "modern"] = unknown[0]
    return known.get("legacy"), known.get("modern")


@dataclass(frozen=True)
class SideOfState:
    """An `Upstream` that keeps a call on the server where it began, even if the routing has changed.

    A retry goes to the side that issued its state, a task's requests to the modern side, and the rest to
    `usual`. It lies beneath `ask`, which wraps a server's state in its own.
    """

    is_lifted: Callable[[Fields], bool]
    usual: Upstream
    lifted: Upstream
    modern: Upstream

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.params.keys().isdisjoint(MRTR_FIELDS) and not request.method.startswith("tasks/"):
            return self.usual.send(request, notify)
        return (self.lifted if self.is_lifted(request.params) else self.modern).send(request, notify)
