"""A mount's legacy and modern side, and the migration between them."""

import logging
from collections.abc import Collection

from gateway.app.mounts.members import Member
from gateway.migration.history import History
from gateway.migration.monitor import Monitor, NamedMeter
from gateway.migration.router import LegacySide, Router
from gateway.migration.shadow import Shadow
from gateway.settings.models import Settings
from gateway.upstream.probe import Era
from gateway.upstream.seam import Upstream

log = logging.getLogger("eragate")


class Sides:
    """Which upstream is the legacy one and which the modern, with the monitor and the shadow of that pair."""

    def __init__(self, settings: Settings, members: Collection[Member], history: History) -> None:
        self.legacy, self.modern = legacy, modern = place(members)
        self.lifts = bool(legacy and settings.upstreams[legacy.name].lift)
        """A 2026-07-28 client that belongs to the legacy side is served there, and not told to fall back."""
        self._settings = settings
        self._lifted: Upstream | None = None
        self.monitor = Monitor(settings, _watched(legacy), _watched(modern), history)
        self.router: Router | None = None
        if modern and (old := (legacy or modern).server.old):
            side = LegacySide(self.lifted, old.issued, (legacy or modern).takes_sessions)
            pages = settings.limits.list_pages
            self.router = Router(modern.server.stack, side, self.monitor, lambda: bool(modern.era), pages)
        self.shadow: Shadow | None = None
        if (wanted := settings.shadow) and modern and wanted.upstream == modern.name:
            old = legacy.server.old if legacy else None
            self.shadow = Shadow(wanted, modern.server, self.monitor.findings, old.level if old else None)
        elif wanted and legacy:
            log.warning("Nothing is mirrored: shadow.upstream names %s, the legacy server", legacy.name)

    def on(self, era: Era | None) -> Member | None:
        return self.legacy if era == "legacy" else self.modern if era else None

    def lifted(self) -> Upstream:
        """The legacy side as 2026-07-28 clients reach it. A server of both eras is its own."""
        member = self.legacy or self.modern
        assert member and member.server.old
        self._lifted = self._lifted or member.server.old.lifted(self._settings)
        return self._lifted

    def stop(self) -> None:
        if self.router:
            self.router.stop()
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
