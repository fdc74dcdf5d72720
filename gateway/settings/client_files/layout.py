"""Finds the servers in a client's file, with what the rest of the file says about them."""

import os
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.settings.client_files.entry import LOCATION_KEYS, say_ignored
from gateway.settings.client_files.limits import ClientLimits, read_limits, user_folder
from gateway.settings.client_files.syntax import Table, as_table, at, is_toml, read_env_file
from gateway.settings.client_files.variables import Dialect, Variables
from gateway.settings.models import CannotRun
from gateway.settings.secrets import SECRETS

_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".opencode", ".windsurf", ".claude", ".codex", ".zed"}


@dataclass(repr=False)
class ServerListing:
    """The entries of one file by name, as they are written."""

    variables: Variables
    limits: ClientLimits
    entries: Table = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unserved: list[Any] = field(default_factory=list)
    """The entries of other projects, whose secrets are in the same environment."""


def list_servers(document: Any, file: Path) -> ServerListing:
    document = as_table(document)
    mcp = as_table(document.get("mcp"))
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
    warnings = []
    for table in tables:
        warnings += [f"{name!r} is listed twice; the last one counts." for name in table if name in entries]
        entries |= {name: entry for name, entry in table.items() if not _is_comment(name, entry)}
    if isinstance(mcp.get("serverCommand"), str):
        warnings.append(f"The file's {say_ignored(['mcp.serverCommand'])}")

    plugin = _plugin_folder(file, entries) if dialect == "claude" else None
    limits = read_limits(document, file, dialect, plugin)
    if dialect in ("codex", "opencode"):  # They merge a project's entry into the user's of that name.
        key = "mcp_servers" if dialect == "codex" else "mcp"
        entries = {name: limits.merged(key, name) or entry for name, entry in entries.items()}
    listing = ServerListing(_variables(file, limits, plugin), limits, entries, warnings)
    _add_claude_code_project(listing, as_table(document.get("projects")))
    return listing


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


def _add_claude_code_project(listing: ServerListing, projects: Table) -> None:
    """~/.claude.json has servers for each project folder. Those of the current folder count."""
    for folder, project in projects.items():
        servers = as_table(as_table(project).get("mcpServers"))
        if Path(folder) == Path.cwd():
            listing.entries |= servers
        elif servers:
            listing.unserved += servers.values()
            names = ", ".join(map(repr, servers))
            listing.warnings.append(f"Start eragate in {folder!r} to serve that project's {names}.")


def _is_entry(value: Any) -> bool:
    return any(isinstance(as_table(value).get(key), str | list) for key in LOCATION_KEYS)


def _is_comment(name: str, value: Any) -> bool:
    return name.startswith(("//", "#", "_", "$")) and isinstance(value, str)
