"""All that one set of settings becomes."""

from adapters.legacy.settings import LegacySettings
from gateway.app.mounts.mount import Mount, Surroundings
from gateway.app.mounts.opened_server import Server
from gateway.front.entrance import Entrance
from gateway.settings.models import CannotRun, naming_mount


class Generation:
    """The entrance and the mounts of one set of settings, built whole before anything uses them.

    Building one reads every file and makes every check. It starts nothing, and changes nothing in
    `previous`, so after `CannotRun` there is nothing to undo.
    """

    def __init__(
        self, settings: LegacySettings, surroundings: Surroundings, previous: "Generation | None" = None
    ) -> None:
        if previous and settings.auth.mode == "forward" != previous.settings.auth.mode:
            raise CannotRun(
                f'auth.mode is "{previous.settings.auth.mode}", and the new settings would check no tokens. '
                "Put [auth] back, or restart the gateway if that is meant"
            )
        self.settings: LegacySettings = settings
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
                    name, served.get(name, unserved), surroundings, earlier.get(name), name in served
                )

    def servers(self) -> dict[Server, str]:
        """Each server that the settings name, with the name of its mount."""
        mounts = self.mounts.items()
        return {member.server: name for name, mount in mounts for member in mount.members.values()}
