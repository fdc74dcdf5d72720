"""LEGACY settings: the gateway's, plus the keys that only sessions need. See docs/settings.md."""

from fnmatch import fnmatchcase
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from gateway.settings.models import (
    Address,
    Limits,
    Listener,
    MountName,
    MountSettings,
    Section,
    Settings,
    over,
)


class RootArgument(Section):
    tools: tuple[str, ...]
    argument: str
    form: Literal["uri", "path"] | None = None


class Roots(Section):
    allow: tuple[str, ...] | None = None
    map: dict[str, str] = Field(default_factory=dict)
    arguments: tuple[RootArgument, ...] = ()
    fallback: tuple[str, ...] = ()


class Workarounds(Section):
    """For the clients whose name matches `client`. The defaults follow the specification."""

    client: str = "*"
    keep_alive: Literal["comment", "ping", "none"] = "comment"
    mask: tuple[Literal["roots", "sampling", "elicitation"], ...] = ()
    progress_ticks: bool = False
    merge_pages: bool = False
    simple_forms: bool = False
    logs: bool = True


class Legacy(Section):
    sessionless: bool = False
    absolute_endpoint: bool = False
    deny_extensions: tuple[str, ...] = ()
    reconnect_seconds: PositiveFloat = 5


class LegacyLimits(Limits):
    session_idle_seconds: PositiveFloat = 7 * 24 * 3600
    session_subscriptions: PositiveInt = 1000
    roots_seconds: PositiveFloat = 10
    replay_seconds: PositiveFloat = 120
    lease_seconds: PositiveFloat = 15
    children: PositiveInt = 64
    child_idle_seconds: PositiveFloat = 1800


class LegacyMountSettings(MountSettings):
    roots: Roots = Field(default_factory=Roots)


_NO_WORKAROUNDS = Workarounds.model_construct()


class LegacySettings(Settings):
    listen_ws: Listener | None = None
    servers: dict[MountName, LegacyMountSettings] = Field(default_factory=dict)  # type: ignore[assignment]
    roots: Roots = Field(default_factory=Roots)
    legacy: Legacy = Field(default_factory=Legacy)
    clients: tuple[Workarounds, ...] = ()
    limits: LegacyLimits = Field(default_factory=LegacyLimits)
    mount_model = LegacyMountSettings

    @property
    def client_listeners(self) -> dict[str, Address]:
        return super().client_listeners | ({"listen_ws": self.listen_ws} if self.listen_ws else {})

    def _of_notes(self) -> Self:
        """The notes handler's workspace comes from roots, unless the file says otherwise."""
        workspace = Roots(arguments=(RootArgument(tools=("notes_*",), argument="workspaceUri"),))
        return self.model_copy(update={"roots": over(workspace, self.roots)})

    def _of_mount(self, name: str, mount: MountSettings) -> Self:
        assert isinstance(mount, LegacyMountSettings)
        return super()._of_mount(name, mount).model_copy(update={"roots": over(self.roots, mount.roots)})

    def mask_for(self, client_name: str) -> tuple[str, ...]:
        return self.workarounds_for(client_name).mask

    def workarounds_for(self, client_name: str) -> Workarounds:
        for each in self.clients:
            if fnmatchcase(client_name.lower(), each.client.lower()):
                return each
        return _NO_WORKAROUNDS


def with_legacy_keys(settings: Settings) -> LegacySettings:
    """The gateway's settings as what they are: it reads them with the adapter's class."""
    assert isinstance(settings, LegacySettings)
    return settings
