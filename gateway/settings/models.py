"""The settings: one frozen object. docs/settings.md explains each key."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from gateway.settings.secrets import SECRETS, Secrets, shown_command

MIB = 1 << 20

RESERVED_NAMES = frozenset({"mcp", "sse", "messages", "ask", "healthz", "readyz", ".well-known"})
"""The first path segments of the gateway's own routes, which no mount may have."""

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
"""RFC 9110, 5.1."""

_LOOPBACK_REDIRECT = re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+(/[^?#]*)?")


class CannotRun(Exception):
    """A mistake in the settings or the environment. Commands print it and exit with status 2."""


def missing_extra(feature: str, extra: str) -> str:
    """Advice on installing an extra. It names a source: a bare `eragate[...]` would be looked up on PyPI."""
    return (
        f"{feature} needs the extra `{extra}`. Give pip, pipx or uv the place that eragate came from, "
        f"as 'eragate[{extra}] @ git+URL' or './WHEEL_OR_FOLDER[{extra}]'"
    )


def needs_adapter(what: str) -> str:
    return f"{what} needs the legacy adapter, and this copy of eragate has none"


@contextmanager
def naming_mount(mount: str) -> Iterator[None]:
    """Say which mount a `CannotRun` within the block is about."""
    try:
        yield
    except CannotRun as problem:
        raise CannotRun(f"servers.{mount}: {problem}" if mount else str(problem)) from None


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise ValueError(f"{value!r} is not HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def check_url(value: str) -> str:
    parts = urlsplit(value := value.strip())
    if parts.username or parts.password:
        raise ValueError("a URL must not hold credentials; name them with token_env or headers_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{value!r} is not an http(s) URL, such as http://127.0.0.1:9000/mcp")
    return value


def read_secret(variable: str | None = None, file: Path | None = None) -> str | None:
    """The secret that a `*_env` or `*_file` key names, if either is set."""
    try:
        if variable is not None:
            secret = os.environ.get(SECRETS.note_variable(variable), "").strip()
        elif file is not None:
            secret = file.read_text(encoding="utf-8-sig").strip()
            SECRETS.note_renewed(file, secret)
        else:
            return None
    except (OSError, UnicodeError) as problem:
        raise CannotRun(f"Cannot read the secret in {file}: {problem}") from None
    if not secret or not secret.isprintable():
        source = f"the variable {variable}" if variable is not None else f"the file {file}"
        raise CannotRun(f"Expected a secret, on one line, in {source}")
    return secret


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _check_scope(value: str) -> str:
    """RFC 6749, 3.3. A scope goes between quotes in a challenge."""
    if not re.fullmatch(r"[!#-\[\]-~]+", value := value.strip()):
        raise ValueError(f"{value!r} is not one scope: list each by itself, in ASCII and without quotes")
    return value


Listener = Annotated[Address, BeforeValidator(parse_address)]
Url = Annotated[str, AfterValidator(check_url)]
Scope = Annotated[str, AfterValidator(_check_scope)]
HeaderName = Annotated[str, Field(pattern=f"^{HEADER_NAME.pattern}$")]
SecretVariable = Annotated[str, AfterValidator(SECRETS.note_variable)]
"""Naming a variable withholds it from children, before its server is opened and after it is gone."""

AskMode = Literal["auto", "browser", "link", "app", "chat", "off"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


S = TypeVar("S", bound=Section)


class OAuthSettings(Section):
    """`[upstreams.NAME.oauth]`: how the gateway is registered at the server's issuer."""

    client_id: str | None = None
    client_secret_env: SecretVariable | None = None
    client_metadata_url: Url | None = None
    scopes: tuple[str, ...] = ()
    issuer: Url | None = None
    redirect_url: Url | None = None
    client_credentials: bool = False
    assume_pkce: bool = False
    any_issuer: bool = False
    allow_http: bool = False
    resource: str | None = None
    params: dict[str, str] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.client_secret_env and not self.client_id:
            raise ValueError("client_secret_env is for a client_id")
        if self.resource == "" or self.params.get("resource"):
            raise ValueError("resource names the resource, and an empty resource in params leaves it out")
        if self.client_credentials and not self.client_secret_env:
            raise ValueError("client_credentials needs client_id and client_secret_env")
        if self.client_metadata_url and not re.fullmatch(r"https://[^/]+/.+", self.client_metadata_url):
            raise ValueError("client_metadata_url must be an https URL with a path")
        if self.redirect_url and not _LOOPBACK_REDIRECT.fullmatch(self.redirect_url):
            raise ValueError("redirect_url must be a loopback URL, such as http://127.0.0.1:8765/callback")
        if any(scope.split() != [scope] for scope in self.scopes):
            raise ValueError('scopes: give each scope by itself, as in ["read", "write"]')
        return self


class UpstreamKeys(Section):
    """The keys of one upstream, which may not say where its server is."""

    url: Url | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str | None] = {}
    """None, which a servers file can give, withholds a variable."""
    cwd: Path | None = None
    era: Literal["auto", "modern", "legacy"] = "auto"
    transport: Literal["http", "sse"] | None = None
    weight: NonNegativeFloat = 100
    identity: Literal["header", "caller", "shared"] = "header"
    principal_header: HeaderName = "X-Eragate-Principal"
    token_env: SecretVariable | None = None
    token_file: Path | None = None
    headers: dict[HeaderName, str] = {}
    headers_env: dict[HeaderName, SecretVariable] = {}
    forward_headers: tuple[HeaderName, ...] = ()
    ca_file: Path | None = None
    shared_state: bool = False
    listen: bool = True
    lift: bool = False
    login: bool | None = None
    """Whether the gateway signs in to the server. Unset, each command has its own default."""
    oauth: OAuthSettings = Field(default_factory=OAuthSettings)

    @property
    def has_token(self) -> bool:
        named = (name.lower() for name in (*self.headers, *self.headers_env))
        return bool(self.token_env or self.token_file) or "authorization" in named

    @model_validator(mode="after")
    def _note_secrets(self) -> Self:
        SECRETS.note_written([("url", self.url or ""), *self.headers.items()])
        SECRETS.note_written((name, value or "") for name, value in self.env.items())
        SECRETS.note_arguments(self.command)
        return self

    @model_validator(mode="after")
    def _login_fits(self) -> Self:
        if self.login and self.identity == "caller":
            raise ValueError('login makes all callers one account, so identity cannot be "caller"')
        if self.command and (self.login or self.oauth.model_fields_set):
            raise ValueError("login and oauth are for a url, not a command")
        return self

    @model_validator(mode="before")
    @classmethod
    def _sse_is_legacy(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("transport") != "sse":
            return keys
        if keys.get("era") == "modern":
            raise ValueError('transport = "sse" is only for a legacy server, but era is "modern"')
        return keys | {"era": "legacy"} if keys.get("era", "auto") == "auto" else keys


class UpstreamSettings(UpstreamKeys):
    """`[upstreams.NAME]`: one server, and how to reach it."""

    @property
    def location(self) -> str:
        """Where the server is, in words that tell it from the others and hold none of its secrets."""
        if self.url:
            return SECRETS.scrub(self.url.partition("?")[0])
        return shown_command(self.command, self.cwd)

    @model_validator(mode="after")
    def _one_location(self) -> Self:
        if (self.url is None) == (not self.command):
            raise ValueError("give either url or command")
        if self.url and (self.env or self.cwd):
            raise ValueError("env and cwd are for a command, not a url")
        if self.command and self.transport:
            raise ValueError("transport is for a url, not a command")
        return self


class Rule(Section):
    client: str | None = None
    version: str | None = None
    principal: str | None = None
    header: dict[HeaderName, str] = {}
    tool: str | None = None
    upstream: str


class ShadowSettings(Section):
    upstream: str
    percent: Annotated[float, Field(ge=0, le=100)] = 100
    tools: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    in_flight: PositiveInt = 32
    seconds: PositiveFloat = 30


class Guard(Section):
    enabled: bool = True
    margin_percent: Annotated[float, Field(gt=0, le=100)] = 10
    calls: PositiveInt = 50
    window_seconds: PositiveFloat = 300
    hang_seconds: PositiveFloat = 20
    slower_percent: PositiveFloat = 100


class ToolFilter(Section):
    """`[tools]`: patterns for the tools that are listed and may be called."""

    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()

    _outer: tuple["ToolFilter", ...] = ()

    @cached_property
    def admits_all(self) -> bool:
        return all(each.allow is None and not each.deny for each in (self, *self._outer))

    def admits(self, name: str) -> bool:
        return all(
            (each.allow is None or matches(name, each.allow)) and not matches(name, each.deny)
            for each in (self, *self._outer)
        )

    def within(self, outer: "ToolFilter") -> "ToolFilter":
        """A filter that admits only what both admit. Two lists of patterns do not merge into one."""
        both = ToolFilter(allow=self.allow, deny=self.deny)
        both._outer = (*self._outer, outer, *outer._outer)
        return both


class Auth(Section):
    mode: Literal["forward", "tokens", "jwt"] = "forward"
    allow_anyone: bool = False
    tokens_env: dict[str, SecretVariable] = {}
    tokens_file: dict[str, Path] = {}
    issuer: str | None = None
    audience: str | None = None
    jwks_url: Url | None = None
    ca_file: Path | None = None
    principal_claim: str = "sub"
    scopes: tuple[str, ...] = ()
    request_scopes: tuple[Scope, ...] | None = None
    task_key_env: SecretVariable | None = None

    @property
    def advertised_scopes(self) -> tuple[str, ...]:
        """What clients are told to ask the issuer for."""
        return self.scopes if self.request_scopes is None else self.request_scopes

    @model_validator(mode="after")
    def _complete(self) -> Self:
        has_tokens = bool(self.tokens_env or self.tokens_file)
        if self.mode == "tokens" and not has_tokens:
            raise ValueError('mode = "tokens" needs tokens_env or tokens_file, and [auth] has neither')
        if has_tokens and self.mode != "tokens":
            raise ValueError('tokens_env and tokens_file need mode = "tokens"')
        if (self.mode == "jwt") != bool(self.issuer):
            raise ValueError('mode = "jwt" and issuer go together')
        return self


class Http(Section):
    public_url: Url | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    trusted_proxies: tuple[str, ...] = ()
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    keep_alive_seconds: PositiveFloat = 15


class Log(Section):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
    trace: Path | None = None
    server_errors: bool = False


class Notes(Section):
    db: Path | None = None
    export_folder: Path | None = None
    tokens_env: dict[str, SecretVariable] = {}
    workspaces: dict[str, tuple[str, ...]] = {}


class AskSettings(Section):
    mode: AskMode = "auto"
    tools: tuple[str, ...] = ("*",)
    hold_seconds: NonNegativeFloat = 25
    always: bool = True
    principal_header: str | None = None


class Limits(Section):
    message_bytes: PositiveInt = 32 * MIB
    nesting: Annotated[int, Field(ge=8, le=512)] = 256
    buffer_bytes: PositiveInt = 1024 * MIB
    connections: PositiveInt | None = None
    calls: PositiveInt = 50_000
    calls_per_minute: PositiveInt | None = None
    connect_seconds: PositiveFloat = 10
    server_seconds: PositiveFloat = 600
    call_seconds: PositiveFloat = 3600
    client_seconds: PositiveFloat = 60
    attempts: PositiveInt = 4
    retry_seconds: NonNegativeFloat = 10
    drain_seconds: NonNegativeFloat = 25
    cache_bytes: NonNegativeInt = 64 * MIB
    list_pages: PositiveInt = 100
    listen_streams: PositiveInt = 16
    sessions: PositiveInt = 250_000
    session_calls: PositiveInt = 256
    input_rounds: PositiveInt = 10
    input_seconds: PositiveFloat = 600
    replay_events: PositiveInt = 1000
    store_bytes: PositiveInt = 1024 * MIB
    store_seconds: PositiveFloat = 5


def check_routing(
    upstreams: dict[str, UpstreamSettings], rules: Sequence[Rule], shadow: ShadowSettings | None
) -> None:
    """Raises `ValueError` unless these keys of one mount fit together."""
    eras = [upstream.era for upstream in upstreams.values()]
    if len(eras) > 2 or eras.count("modern") > 1 or eras.count("legacy") > 1:
        raise ValueError("upstreams: a mount has at most one modern and one legacy upstream")
    if upstreams and not any(upstream.weight for upstream in upstreams.values()):
        raise ValueError("upstreams: at least one weight must be above 0")
    named = [("rules", rule.upstream) for rule in rules]
    for key, name in [*named, *([("shadow", shadow.upstream)] if shadow else [])]:
        if name not in upstreams:
            raise ValueError(f"{key}: there is no upstream {name!r}; there are {list(upstreams)}")


class MountSettings(UpstreamKeys):
    """`[servers.NAME]`: the keys of its one upstream, or else all that the top level can say of a server."""

    upstreams: dict[str, UpstreamSettings] = Field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    shadow: ShadowSettings | None = None
    guard: Guard = Field(default_factory=Guard)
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


def over(defaults: S, own: S) -> S:
    """`defaults`, with the keys that `own` was given in their place."""
    return defaults.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})


MountName = Annotated[str, AfterValidator(_mount_name)]


class Settings(Section):
    listen: Listener = Address("127.0.0.1", 8080)
    admin: Listener | None = None
    store: str | None = None
    store_password_env: SecretVariable | None = None
    workers: PositiveInt = 1
    record: Path | None = None
    upstreams: dict[str, UpstreamSettings] = {}
    servers: dict[MountName, MountSettings] = {}
    servers_file: Path | None = None
    rules: tuple[Rule, ...] = ()
    shadow: ShadowSettings | None = None
    guard: Guard = Field(default_factory=Guard)
    tools: ToolFilter = Field(default_factory=ToolFilter)
    auth: Auth = Field(default_factory=Auth)
    http: Http = Field(default_factory=Http)
    log: Log = Field(default_factory=Log)
    notes: Notes = Field(default_factory=Notes)
    ask: AskSettings = Field(default_factory=AskSettings)
    limits: Limits = Field(default_factory=Limits)

    mount_model: ClassVar[type[MountSettings]] = MountSettings
    _principals: tuple[str, ...] | None = None
    _unserved: dict[str, str] = {}
    _secrets: Secrets = PrivateAttr(default_factory=lambda: SECRETS)
    """They travel with the settings to a worker, which has read no servers file and no earlier settings."""

    @property
    def principals(self) -> tuple[str, ...] | None:
        """In the settings of one mount, patterns for who may use it. None: all whom `[auth]` lets in."""
        return self._principals

    @property
    def unserved(self) -> dict[str, str]:
        """By name, why each broken entry of `servers_file` is not served."""
        return self._unserved

    @property
    def client_listeners(self) -> dict[str, Address]:
        """The addresses on which clients are served, by their keys."""
        return {"listen": self.listen}

    def mask_for(self, client_name: str) -> tuple[str, ...]:
        """The capabilities that this client is taken not to have."""
        return ()

    @model_validator(mode="after")
    def _upstreams_fit(self) -> Self:
        check_routing(self.upstreams, self.rules, self.shadow)
        return self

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
            return {"": self._of_notes(), **mounts}
        return {"": self, **mounts} if self.upstreams else mounts

    def _of_notes(self) -> Self:
        return self

    def _of_mount(self, name: str, mount: MountSettings) -> Self:
        settings = self.model_copy(
            update={
                "upstreams": mount.upstreams_as(name),
                "rules": mount.rules,
                "shadow": mount.shadow,
                "guard": mount.guard,
                "tools": mount.tools.within(self.tools),
                "ask": over(self.ask, mount.ask),
                "auth": self.auth.model_copy(update={"audience": mount.audience}),
            }
        )
        settings._principals = mount.principals
        return settings
