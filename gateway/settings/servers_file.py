"""Reads the file in which an MCP client lists its servers (`--servers FILE`), as one upstream a mount."""

import hashlib
import os
import re
import socket
import unicodedata
from collections import ChainMap, Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gateway.settings.client_files.entry import LOCATION_KEYS, EntryReader, say_ignored
from gateway.settings.client_files.limits import ClientLimits, Skipped, read_limits, user_folder
from gateway.settings.client_files.variables import Dialect, Variables, used_in
from gateway.settings.documents import Table, as_table, at, is_toml, read_document, read_env_file
from gateway.settings.models import RESERVED_NAMES, Address, CannotRun
from gateway.settings.secrets import SECRETS

_ANY_HOST = {"0.0.0.0", "::"}
_LOCALHOST = {"localhost", "127.0.0.1", "::1"}

_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".opencode", ".windsurf", ".claude", ".codex", ".zed"}


@dataclass
class ServersFile:
    """What a client's file comes to. `skipped` and `failed` give a reason for each name in the file."""

    # An upstream's keys, by mount name. They may hold secrets.
    servers: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    variables: dict[str, set[str]] = field(default_factory=dict, repr=False)
    """The variables that each entry uses, by mount name."""
    warnings: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def read_servers_file(path: Path, own_addresses: Collection[Address | str] = ()) -> ServersFile:
    """`own_addresses` are where the gateway listens, and its public URL. A bad entry fails alone."""
    document, repeated = read_document(path)
    result = ServersFile(warnings=[f"{key!r} is written twice; the last one counts." for key in repeated])
    entries, limits, variables = _list_servers(
        as_table(document), Path(os.path.abspath(path)), result.warnings
    )
    if not entries:
        result.warnings.append(f"{path} lists no servers.")

    mounts = _mount_names(entries)
    for name, entry in entries.items():
        upstream, used = {}, used_in(entry)
        try:
            limits.check_on(name, entry)
            reader = EntryReader(entry, variables, limits, name)
            upstream = reader.read()
            used |= reader.variables_used
            if "url" in upstream and any(_reaches(upstream["url"], own) for own in own_addresses):
                raise Skipped("it points at this gateway")
        except Skipped as reason:
            result.skipped[name] = str(reason)
        except CannotRun as problem:
            result.failed[name] = str(problem)
        else:
            result.servers[mounts[name]] = upstream
            if mounts[name] != name:
                why = "the gateway's own route" if name in RESERVED_NAMES else "not fit for a URL"
                result.warnings.append(f"{name!r} is served on /{mounts[name]}/mcp: its name is {why}.")
            result.warnings += [f"Server {name!r}: {warning}" for warning in reader.warnings]
        result.variables[mounts[name]] = used
        SECRETS.note_references(used, upstream.get("url", ""))
    return result


def _mount_names(names: Collection[str]) -> dict[str, str]:
    """Each entry's mount name. It is independent of order and state, so moving an entry changes no URL."""
    mounts = {name: _path_segment(name) for name in names}
    uses = Counter(mounts.values())
    for name, segment in mounts.items():
        if not segment or (segment != name and uses[segment] > 1):
            digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
            mounts[name] = f"{segment or 'server'}-{digest[:6]}"
            while mounts[name] in uses:
                mounts[name] += "_"
            uses[mounts[name]] += 1
    return mounts


def _path_segment(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name) or not name.strip("."):
        letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
        name = re.sub(r"-*[^A-Za-z0-9._-][^A-Za-z0-9._]*", "-", letters).strip("-.")
    return f"{name.lstrip('.')}-server" if name in RESERVED_NAMES else name


def _reaches(url: str, own: Address | str) -> bool:
    host, port = _address(url)
    if isinstance(own, str):
        # People give the URL that clients use as the public URL too.
        root = urlsplit(own).path.rstrip("/").removesuffix("/mcp")
        return (host, port) == _address(own) and f"{urlsplit(url).path}/".startswith(f"{root}/")
    hosts = {own.host.lower()}
    if own.host in _ANY_HOST:
        hosts |= {*_LOCALHOST, *_ANY_HOST, socket.gethostname().lower()}
    elif hosts & _LOCALHOST:
        hosts |= {*_LOCALHOST, *_ANY_HOST}
    return port == own.port and host in hosts


def _address(url: str) -> Address:
    parts = urlsplit(url)
    return Address(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))


def _list_servers(document: Table, file: Path, warnings: list[str]) -> tuple[Table, ClientLimits, Variables]:
    """The entries by name, as they are written, with what the client's settings say about them."""
    if isinstance(at(document, "mcp", "serverCommand"), str):
        warnings.append(f"The file's {say_ignored(['mcp.serverCommand'])}")
    dialect = _dialect_of(document, file)
    if dialect == "codex":
        # Nothing else in it bears on a server, and its `projects` are not Claude Code's.
        document = {key: value for key, value in document.items() if key == "mcp_servers"}
    tables = _server_tables(document, file)
    if not tables and "projects" not in document:
        wanted = '"mcpServers", "servers", "mcp" or "context_servers" object'
        raise CannotRun(
            f"{file} lists no servers: it has no {'[mcp_servers.NAME]' if dialect == 'codex' else wanted}"
        )

    entries: Table = {}
    for table in tables:
        warnings += [f"{name!r} is listed twice; the last one counts." for name in table if name in entries]
        entries |= {name: entry for name, entry in table.items() if not _is_comment(name, entry)}

    plugin = _plugin_folder(file, entries) if dialect == "claude" else None
    limits = read_limits(document, file, dialect, plugin)
    if dialect in ("codex", "opencode"):  # They merge a project's entry into the user's of that name.
        key = "mcp_servers" if dialect == "codex" else "mcp"
        entries = {name: limits.merged(key, name) or entry for name, entry in entries.items()}
    entries |= _claude_code_project(as_table(document.get("projects")), warnings)
    return entries, limits, _variables(file, limits, plugin)


def _dialect_of(document: Table, file: Path) -> Dialect:
    if is_toml(file):
        return "codex"
    if "context_servers" in document:
        return "zed"
    if (
        file.parent.name == ".gemini"
        or any(at(entry, "httpUrl") for entry in as_table(document.get("mcpServers")).values())
        or any(isinstance(at(document, "mcp", key), list) for key in ("allowed", "excluded"))
    ):
        return "gemini"
    if "servers" in document or "mcp.servers" in document:
        return "vscode"
    if "mcp" in document and "mcpServers" not in document:
        return "vscode" if at(document, "mcp", "servers") and file.stem != "opencode" else "opencode"
    is_claude = file.name == ".mcp.json" or file.parent.name == ".claude-plugin" or "projects" in document
    return "claude" if is_claude else "plain"


def _variables(file: Path, limits: ClientLimits, plugin: Path | None) -> Variables:
    project, dialect = None if plugin else _project_folder(file), limits.dialect
    passed_on: dict[str, str] = {}
    loaded: dict[str, str] = {}
    if dialect == "claude":
        passed_on = {name: str(value) for name, value in limits.merged("env").items()}
        passed_on["CLAUDE_PROJECT_DIR"] = str(project or Path.cwd())
        passed_on |= {"CLAUDE_PLUGIN_ROOT": str(plugin)} if plugin else {}
    elif dialect in ("gemini", "codex") and file.parent.name == f".{dialect}":
        folders = [*([file.parent, project] if dialect == "gemini" else []), user_folder(dialect)]
        if found := next((it / ".env" for it in folders if it and os.path.isfile(it / ".env")), None):
            loaded = read_env_file(found, str(found))
            SECRETS.note_written(loaded.items())
    values = ChainMap(loaded if dialect == "codex" else {}, os.environ, loaded, passed_on)
    return Variables(file.parent, project, dialect, values, passed_on)


def _plugin_folder(file: Path, entries: Table) -> Path | None:
    """The folder of the Claude Code plugin that a file belongs to. A plugin needs no manifest."""
    if file.parent.name == ".claude-plugin":
        return file.parent.parent
    is_plugin = file.with_name(".claude-plugin").is_dir() or "${CLAUDE_PLUGIN_ROOT}" in str(entries)
    return file.parent if is_plugin else None


def _server_tables(document: Table, file: Path) -> list[Table]:
    keys = ("mcpServers", "servers", "mcp.servers", "context_servers", "mcp_servers")
    found: Table = {key: document[key] for key in keys if key in document}
    mcp = document.get("mcp")
    if isinstance(mcp, dict):
        if "servers" in mcp and not _is_entry(mcp["servers"]):
            found["mcp.servers"] = mcp["servers"]
        else:
            # opencode lists its servers here, where Gemini CLI keeps lists and a string.
            found["mcp"] = {name: entry for name, entry in mcp.items() if isinstance(entry, dict)}
    for key, table in found.items():
        if not isinstance(table, dict):
            raise CannotRun(f'{file}: "{key}" should be an object, with a key for each server')
    if not found and document and all(map(_is_entry, document.values())):
        return [document]  # the .mcp.json of a Claude Code plugin
    return list(found.values())


def _project_folder(file: Path) -> Path | None:
    """The project that a file belongs to. A client's file for all projects, in the home folder, has none."""
    folder, home = file.parent, Path(os.path.expanduser("~"))
    if folder.is_relative_to(home):
        first = next(iter(folder.relative_to(home).parts), ".")
        if first.startswith(".") or first in ("Library", "AppData"):
            return None
    return folder.parent if folder.name in _CLIENT_FOLDERS else folder


def _claude_code_project(projects: Table, warnings: list[str]) -> Table:
    """~/.claude.json has servers for each project folder. Those of the current folder count."""
    entries: Table = {}
    for folder, project in projects.items():
        servers = as_table(at(project, "mcpServers"))
        if Path(folder) == Path.cwd():
            entries |= servers
        elif servers:
            SECRETS.note_references(used_in([*servers.values()]))  # They are in the same environment.
            names = ", ".join(map(repr, servers))
            warnings.append(f"Start eragate in {folder!r} to serve that project's {names}.")
    return entries


def _is_entry(value: Any) -> bool:
    return any(isinstance(as_table(value).get(key), str | list) for key in LOCATION_KEYS)


def _is_comment(name: str, value: Any) -> bool:
    return name.startswith(("//", "#", "_", "$")) and isinstance(value, str)
