"""Finds the servers in a client's file, with what the rest of the file says about them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.settings.client_json.entry import LOCATION_KEYS, say_ignored
from gateway.settings.client_json.limits import ClientLimits, Table, as_table, read_limits
from gateway.settings.client_json.variables import Variables
from gateway.settings.models import CannotRun

_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".opencode", ".windsurf", ".claude"}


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
    tables = _server_tables(document, file)
    if not tables and "projects" not in document:
        raise CannotRun(f'{file} lists no servers: it has no "mcpServers", "servers" or "mcp" object')

    entries: Table = {}
    warnings = []
    for table in tables:
        warnings += [f"{name!r} is listed twice; the last one counts." for name in table if name in entries]
        entries |= {name: entry for name, entry in table.items() if not _is_comment(name, entry)}
    if isinstance(mcp.get("serverCommand"), str):
        warnings.append(f"The file's {say_ignored(['mcp.serverCommand'])}")

    from_gemini = file.parent.name == ".gemini" or any("httpUrl" in as_table(e) for e in entries.values())
    from_gemini |= any(isinstance(mcp.get(key), list) for key in ("allowed", "excluded"))
    variables = Variables(
        file.parent,
        _project_folder(file),
        bare_names=from_gemini,
        bare_braces=bool(mcp) and "mcpServers" not in document,
    )
    listing = ServerListing(variables, read_limits(document, file, from_gemini), entries, warnings)
    _add_claude_code_project(listing, as_table(document.get("projects")))
    return listing


def _server_tables(document: Table, file: Path) -> list[Table]:
    found: Table = {key: document[key] for key in ("mcpServers", "servers", "mcp.servers") if key in document}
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
