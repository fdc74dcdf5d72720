"""Reads the settings: flags beat ERAGATE_* variables, which beat the TOML file."""

import json
import logging
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.settings.documents import Table, merge, parse_toml
from gateway.settings.models import CannotRun, MountSettings, Settings, ToolFilter, UpstreamSettings
from gateway.settings.secrets import SECRETS

S = TypeVar("S", bound=BaseModel)
Key = tuple[str | int, ...]

PREFIX = "ERAGATE_"
FLAG_UPSTREAM = "default"

log = logging.getLogger("eragate")


def upstream_flags(url: str | None, command: Sequence[str] | None, era: str | None = None) -> Table:
    """The flags for `--upstream URL` or `-- COMMAND...`; empty if neither was given."""
    if url is not None and command:
        raise CannotRun("Give either --upstream URL or -- COMMAND, not both")
    if url is None and not command:
        if era:
            raise CannotRun("--era goes with --upstream URL or -- COMMAND. In a file, set the upstream's era")
        return {}
    server: Table = {"command": list(command)} if command else {"url": url}
    return {"upstreams": {FLAG_UPSTREAM: server | ({"era": era} if era else {})}}


def load_settings(model: type[S], file: Path | None, flags: Table) -> S:
    flags = _without_unset(flags)
    written = _resolve_paths(model, _read(file), file.absolute().parent) if file else {}
    # Also those of an upstream that a flag replaces.
    secrets = {SECRETS.note_variable(name) for table in (written, flags) for _, name in _secret_names(table)}
    variables = _variables(model, secrets)
    if any(upstream.keys() & {"url", "command"} for upstream in flags.get("upstreams", {}).values()):
        _replace_upstreams(flags["upstreams"], written, variables)
    merged = merge(merge(written, variables), flags)

    mistakes = [
        (key, "should be the name of a variable that holds the secret, such as MY_TOKEN")
        for key, name in _secret_names(merged)
        if not re.fullmatch(r"(?!\d)\w+", name)
    ]
    try:
        settings = model.model_validate(merged)
    except ValidationError as invalid:
        mistakes += [(error["loc"], _explain(model, error)) for error in invalid.errors()]
    if not mistakes:
        return settings
    sources = (("the command line", flags), (f"{PREFIX}* variables", variables), (str(file), written))
    lines = []
    for key, text in mistakes:
        source = next((f" (in {name})" for name, table in sources if _holds(table, key)), "")
        lines.append(f"{_dotted(key)}{source}: {text}" if key else text)
    raise CannotRun("\n  ".join(["The settings need a fix:", *lines]))


def describe_mistakes(model: type[BaseModel], invalid: ValidationError) -> str:
    """The validation errors on one line, which repeats no value that may be a secret."""
    return "; ".join(
        f"{_dotted(e['loc'])}: {_explain(model, e)}".removeprefix(": ") for e in invalid.errors()
    )


def _read(file: Path) -> Table:
    try:
        content = file.read_bytes()
    except OSError as problem:
        raise CannotRun(f"Cannot read {file}: {problem.strerror}") from None
    if not content.removeprefix(BOM_UTF8).strip():
        # An editor empties a file while saving it. Read as the defaults, that turns authentication off.
        raise CannotRun(f"{file} is empty")
    return parse_toml(content, file)


def _without_unset(flags: Table) -> Table:
    nested = {
        key: _without_unset(value) if isinstance(value, dict) else value for key, value in flags.items()
    }
    return {key: value for key, value in nested.items() if value is not None and value != {}}


def _replace_upstreams(flagged: Table, written: Table, variables: Table) -> None:
    """Let the flags' upstream replace all others and their routing. Variables may still add keys to it."""
    extras = variables.get("upstreams")
    for key in ("upstreams", "rules", "shadow"):
        written.pop(key, None)
        variables.pop(key, None)
    if isinstance(extras, dict):
        variables["upstreams"] = {
            name: {key: value for key, value in extra.items() if key not in ("url", "command")}
            for name, extra in extras.items()
            if name in flagged and isinstance(extra, dict)
        }


def _resolve_paths(shape: Any, value: Any, folder: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _resolve_paths(_type_under(shape, k), v, folder, f"{key}/{k}") for k, v in value.items()}
    if isinstance(value, str) and value and (shape is Path or (key == "/store" and "://" not in value)):
        return str(folder / os.path.expanduser(value))
    return value


def _secret_names(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """The variables that `*_env` keys name."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _secret_names(inner, (*key, name))
    elif isinstance(value, str) and any(_names_secrets(key[:end]) for end in (len(key), -1)):
        yield key, value


def _names_secrets(key: Key) -> bool:
    return bool(key) and str(key[-1]).endswith("_env") and key[-2:-1] not in (("upstreams",), ("servers",))


def _variables(model: type[BaseModel], secrets: set[str]) -> Table:
    found = {name: value for name, value in os.environ.items() if name.startswith(PREFIX) and value.strip()}
    for name, value in found.items():
        if "_env" in (name + value).lower():
            secrets.update(re.findall(r"\w+", value))
    found = {n: v.strip() for n, v in found.items() if n not in secrets and _is_setting(model, n)}
    if not found:
        return {}

    from pydantic_settings import EnvSettingsSource

    class LenientEnvSource(EnvSettingsSource):
        """Reads variables as JSON where they hold a list or a table, and otherwise as text."""

        def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
            try:
                decoded = json.loads(value)
            except ValueError:
                return value  # The text is an address, or a mistake that validation will explain.
            return decoded if isinstance(decoded, list | dict) else value

    source = LenientEnvSource(model, case_sensitive=False, env_prefix=PREFIX, env_nested_delimiter="__")  # type: ignore[arg-type]
    source.env_vars = {name.lower(): value for name, value in found.items()}
    return source()


def _is_setting(model: type[BaseModel], variable: str) -> bool:
    name = variable.removeprefix(PREFIX).lower()
    first, nested, _ = name.partition("__")
    if first in model.model_fields:
        shape = _type_under(model, first)
        if nested and not _is_model(shape) and get_origin(shape) is not dict:
            raise CannotRun(f"The variable {variable} is not a setting; set {PREFIX}{first.upper()} whole")
        return True
    if near := get_close_matches(name, ["__".join(key) for key in _keys(model)], 1, 0.85):
        meant = "upstreams__name__url" if near[0] == "upstreams" else near[0]
        raise CannotRun(f"The variable {variable} is not a setting; did you mean {PREFIX}{meant.upper()}?")
    # An unknown variable is no error: Kubernetes sets ERAGATE_PORT and more for a service named eragate.
    if not re.fullmatch(r"(\w+_)?(service_host|port)(_\w+)?", name):
        log.warning("Ignoring the variable %s, which is not a setting", variable)
    return False


def _explain(model: type[BaseModel], error: ErrorDetails) -> str:
    """Advice on how to fix a validation error. It never repeats a value that may be a secret."""
    kind, key = error["type"], error["loc"]
    if kind == "extra_forbidden":
        return "unknown key; " + _suggest_key(model, key)
    if kind == "bool_parsing" and key[-1] == "listen":
        return "is true or false here; the gateway's address belongs at the top, before any [table]"
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        near = get_close_matches(str(error["input"]).lower(), choices, 1)
        return f"should be {error['ctx']['expected']}" + (f"; did you mean {near[0]!r}?" if near else "")
    if kind == "tuple_type":
        tables = isinstance(error["input"], dict)
        return "should be a list" + (f": write [[{_dotted(key)}]]" if tables else ', such as ["a", "b"]')
    if kind in ("model_type", "dict_type"):
        named = ".NAME" if key[-1] in ("upstreams", "servers") else ""
        if key[-2:-1] in (("upstreams",), ("servers",)):
            return f"should be a table: each {str(key[-2])[:-1]} has a name, as in [{_dotted(key[:-1])}.NAME]"
        return f"should be a table: write [{_dotted(key)}{named}] above its keys"
    if kind == "missing":
        return "is required"
    if kind == "string_pattern_mismatch":
        return "is not a valid header name"
    if kind == "path_type":
        return "should be a path, in quotes"
    text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    # A mistyped URL is quoted without its credentials and query.
    return re.sub(r"(?<=['\"])[^'\"]*@|(?<=\?)[^'\"]+", "...", text)


def _suggest_key(model: type[BaseModel], key: Key) -> str:
    shape: Any = model
    for part in key[:-1]:
        shape = _type_under(shape, part)
    name, here = str(key[-1]).lower().replace("-", "_"), list(shape.model_fields)
    if f"{name}_env" in here:
        return f"secrets are named, not written here; did you mean {name}_env?"
    # A mount repeats the top level's keys, and is the less likely place.
    elsewhere = sorted((k for k in _keys(model) if k[-1] == name), key=lambda k: k[0] == "servers")
    if elsewhere and name not in here and not get_close_matches(name, here, 1, 0.85):
        table = ".".join(elsewhere[0][:-1])
        return f"it belongs {f'in [{table}]' if table else 'at the top, before any [table]'}"
    near = get_close_matches(name, here, 1) or [known for known in here if name in known]
    return f"did you mean {near[0]}?" if near else f"the keys here are {', '.join(here)}"


def _type_under(shape: Any, part: str | int) -> Any:
    """The type that `shape` holds under a key or index, or None."""
    if _is_model(shape):
        inner = field.annotation if (field := shape.model_fields.get(part)) else None
    else:
        inner = next((arg for arg in reversed(get_args(shape)) if arg is not ...), None)
    while get_origin(inner) in (Union, UnionType, Annotated):
        inner = next(arg for arg in get_args(inner) if arg is not NoneType)
    return inner


def _is_model(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, BaseModel)


def _keys(shape: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Every setting, with NAME for a name that the user chooses."""
    if _is_model(shape):
        for name in shape.model_fields:
            yield (*key, name)
        for name in shape.model_fields:
            yield from _keys(_type_under(shape, name), (*key, name))
    elif get_origin(shape) is dict:
        yield from _keys(_type_under(shape, ""), (*key, "NAME"))


def _holds(table: Any, key: Key) -> bool:
    for part in key:
        if not isinstance(table, dict) or part == "[key]":
            return True
        if part not in table:
            return False
        table = table[part]
    return True


def _dotted(key: Key) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in key if part != "[key]")
    return "".join(parts).removeprefix(".")


class Served(NamedTuple):
    """Settings whose `servers` are complete, and what became of the entries of `servers_file`."""

    settings: Settings
    warnings: list[str]
    skipped: dict[str, str]
    failed: dict[str, str]

    def check_follows(self, running: "Served") -> None:
        """Refuse a reload with a newly broken entry of `servers_file`, whose server may be in use."""
        for name in self.failed.keys() - running.failed.keys():
            raise CannotRun(f"server {name!r} in servers_file: {self.failed[name]}")

    def log(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)
        for name, reason in self.skipped.items():
            log.info("Server %r is skipped: %s", name, reason)
        for name, reason in self.failed.items():
            log.error("Server %r is not served: %s", name, reason)


def read_served(model: type[Settings], config: Path | None, flags: Table, lift: bool = False) -> Served:
    """The settings, with the entries of `servers_file` among their `servers`.

    `[servers.NAME]` adds its keys to the file's entry of that name, or replaces it with a server.
    `lift` sets that key on every upstream.
    """
    settings = load_settings(model, config, flags)
    served, listed, variables = Served(settings, [], {}, {}), {}, {}
    if settings.servers_file:
        from gateway.settings.servers_file import read_servers_file

        file = read_servers_file(
            settings.servers_file, [settings.listen, *filter(None, [settings.http.public_url])]
        )
        served, listed = Served(settings, file.warnings, file.skipped, file.failed), file.servers
        variables = file.variables
    servers = {}
    for name in {**listed, **settings.servers}:
        own = settings.servers.get(name)
        if own and own.names_server:
            servers[name] = own
        elif name in listed:
            try:
                servers[name] = _mount_of(model.mount_model, listed[name], variables[name], own)
            except ValidationError as invalid:
                served.failed[name] = describe_mistakes(model.mount_model, invalid)
        elif served.skipped or served.failed:
            served.warnings.append(
                f"servers.{name} is unused: servers_file has no usable server of that name."
            )
        else:
            raise CannotRun(f"servers.{name}: give url, command or upstreams")
    settings.unserved.update(served.failed)
    upstreams = settings.upstreams
    if lift:
        upstreams = _lifted(upstreams)
        servers = {
            name: mount.model_copy(update={"lift": True, "upstreams": _lifted(mount.upstreams)})
            for name, mount in servers.items()
        }
    return served._replace(settings=settings.model_copy(update={"servers": servers, "upstreams": upstreams}))


def _mount_of(
    model: type[MountSettings], entry: Table, variables: set[str], own: MountSettings | None
) -> MountSettings:
    keys = entry | (own.model_dump(exclude_unset=True) if own else {})
    if "oauth" in entry:
        keys["oauth"] = merge(entry["oauth"], keys["oauth"])
    if "command" in keys and (returned := SECRETS.returned(variables)):
        keys["env"] = returned | keys.get("env", {})
    mount = model.model_validate(keys)
    if own and "tools" in entry:
        tools = own.tools.within(ToolFilter.model_validate(entry["tools"]))
        return mount.model_copy(update={"tools": tools})
    return mount


def _lifted(upstreams: dict[str, UpstreamSettings]) -> dict[str, UpstreamSettings]:
    return {name: each.model_copy(update={"lift": True}) for name, each in upstreams.items()}
