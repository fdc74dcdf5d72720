"""LEGACY settings: the gateway's, plus the keys that only sessions need. See docs/settings.md."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from gateway.settings.models import (
    RESERVED_NAMES,
    Address,
    AskSettings,
    Guard,
    Limits,
    Listener,
    Rule,
    Section,
    Settings,
    ShadowSettings,
    ToolFilter,
    UpstreamKeys,
    UpstreamSettings,
    check_routing,
)

S = TypeVar("S", bound=Section)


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


class MountSettings(UpstreamKeys):
    """`[servers.NAME]`: the keys of its one upstream, or else all that the top level can say of a server."""

    upstreams: dict[str, UpstreamSettings] = Field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    shadow: ShadowSettings | None = None
    guard: Guard = Field(default_factory=Guard)
    roots: Roots = Field(default_factory=Roots)
    ask: AskSettings = Field(default_factory=AskSettings)
    tools: ToolFilter = Field(default_factory=ToolFilter)
    audience: str | None = None
    principals: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.upstreams and (own := sorted(self.model_fields_set & UpstreamKeys.model_fields.keys())):
            raise ValueError(f"with upstreams, {', '.join(own)} must be given for each of them")
        if self.url and (self.command or self.env or self.cwd):
            raise ValueError("give either url, or command with its env and cwd")
        if self.names_server:
            check_routing(self.upstreams_as("server"), self.rules, self.shadow)
        return self

    @property
    def names_server(self) -> bool:
        """Whether the table names a server. If not, it adds to the entry of its name in `servers_file`."""
        return bool(self.url or self.command or self.upstreams)

    def upstreams_as(self, name: str) -> dict[str, UpstreamSettings]:
        """The mount's upstreams. If the table gives the keys of just one, that is called `name`."""
        own = {key: getattr(self, key) for key in UpstreamKeys.model_fields}
        return self.upstreams or {name: UpstreamSettings.model_construct(**own)}


def _mount_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name) or not name.strip(".") or name in RESERVED_NAMES:
        taken = ", ".join(sorted(RESERVED_NAMES))
        raise ValueError(f"a name goes in a URL: use letters, digits, '.', '_' and '-', and none of {taken}")
    return name


def _over(defaults: S, own: S) -> S:
    """`defaults`, with the keys that `own` was given in their place."""
    return defaults.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})


_NO_WORKAROUNDS = Workarounds.model_construct()


class LegacySettings(Settings):
    listen_ws: Listener | None = None
    servers: dict[Annotated[str, AfterValidator(_mount_name)], MountSettings] = Field(default_factory=dict)
    servers_file: Path | None = None
    roots: Roots = Field(default_factory=Roots)
    legacy: Legacy = Field(default_factory=Legacy)
    clients: tuple[Workarounds, ...] = ()
    limits: LegacyLimits = Field(default_factory=LegacyLimits)

    @property
    def client_listeners(self) -> dict[str, Address]:
        return super().client_listeners | ({"listen_ws": self.listen_ws} if self.listen_ws else {})

    @property
    def fronts_notes(self) -> bool:
        """With no server named anywhere, or with `[notes]` and no upstream, `/mcp` is the notes handler."""
        return not self.upstreams and (
            "notes" in self.model_fields_set or not (self.servers or self.servers_file)
        )

    def mounts(self) -> dict[str, Self]:
        """The settings as each mount sees them, by its name. That of `/mcp` is empty."""
        mounts = {
            name: self._of_mount(name, mount) for name, mount in self.servers.items() if mount.names_server
        }
        if self.fronts_notes:
            # The notes handler's workspace comes from roots, unless the file says otherwise.
            workspace = Roots(arguments=(RootArgument(tools=("notes_*",), argument="workspaceUri"),))
            return {"": self.model_copy(update={"roots": _over(workspace, self.roots)}), **mounts}
        return {"": self, **mounts} if self.upstreams else mounts

    def _of_mount(self, name: str, mount: MountSettings) -> Self:
        settings = self.model_copy(
            update={
                "upstreams": mount.upstreams_as(name),
                "rules": mount.rules,
                "shadow": mount.shadow,
                "guard": mount.guard,
                "tools": mount.tools.within(self.tools),
                "roots": _over(self.roots, mount.roots),
                "ask": _over(self.ask, mount.ask),
                "auth": self.auth.model_copy(update={"audience": mount.audience}),
            }
        )
        settings._principals = mount.principals
        return settings

    def workarounds_for(self, client_name: str) -> Workarounds:
        for each in self.clients:
            if fnmatchcase(client_name.lower(), each.client.lower()):
                return each
        return _NO_WORKAROUNDS
