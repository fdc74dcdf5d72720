"""Finds the servers in a client's file, with what the rest of the file says about them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.settings.client_json.entry import LOCATION_KEYS, say_ignored
from gateway.settings.client_json.variables import Variables
from gateway.settings.models import CannotRun

Table = dict[str, Any]

_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".opencode", ".windsurf", ".claude"}
# Top-level keys that limit servers or their tools: VS Code's, Gemini CLI's and opencode's.
_LIMITS = ("sandbox", "excludeTools", "tools", "permission")


@dataclass(repr=False)
class ServerListing:
    """The entries of one file by name, as they are written."""

    variables: Variables
    entries: Table = field(default_factory=dict)
    turned_off: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def list_servers(document: Any, file: Path) -> ServerListing:
    document = _table(document)
    mcp = _table(document.get("mcp"))
    tables = _server_tables(document, file)
    if not tables and "projects" not in document:
        raise CannotRun(f'{file} lists no servers: it has no "mcpServers", "servers" or "mcp" object')

    entries: Table = {}
    warnings = []
    for table in tables:
        warnings += [f"{name!r} is listed twice; the last one counts." for name in table if name in entries]
        entries |= {name: entry for name, entry in table.items() if not _is_comment(name, entry)}
    if limits := [key for key in _LIMITS if document.get(key) and key not in entries]:
        warnings.append(f"The file's {say_ignored(limits, widens=True)}")
    if isinstance(mcp.get("serverCommand"), str):
        warnings.append(f"The file's {say_ignored(['mcp.serverCommand'])}")

    from_gemini = file.parent.name == ".gemini" or any("httpUrl" in _table(e) for e in entries.values())
    variables = Variables(
        file.parent,
        _project_folder(file),
        bare_names=from_gemini or any(isinstance(mcp.get(key), list) for key in ("allowed", "excluded")),
        bare_braces=bool(mcp) and "mcpServers" not in document,
    )
    listing = ServerListing(variables, entries, warnings=warnings)
    _add_claude_code_project(listing, _table(document.get("projects")))
    _apply_gemini_lists(listing, document, mcp)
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
        servers = _table(_table(project).get("mcpServers"))
        if Path(folder) == Path.cwd():
            listing.entries |= servers
            for name in _names(_table(project).get("disabledMcpServers")):
                listing.turned_off[name] = "disabledMcpServers names it"
        elif servers:
            names = ", ".join(map(repr, servers))
            listing.warnings.append(f"Start eragate in {folder!r} to serve that project's {names}.")


def _apply_gemini_lists(listing: ServerListing, document: Table, mcp: Table) -> None:
    # The second key of each pair is the older spelling. An empty list of allowed servers allows all.
    allowed = _names(mcp.get("allowed", document.get("allowMCPServers")))
    excluded = _names(mcp.get("excluded", document.get("excludeMCPServers")))
    for name in listing.entries:
        if name in excluded:
            listing.turned_off[name] = "mcp.excluded names it"
        elif allowed and name not in allowed:
            listing.turned_off[name] = "mcp.allowed does not name it"


def _is_entry(value: Any) -> bool:
    return any(isinstance(_table(value).get(key), str | list) for key in LOCATION_KEYS)


def _is_comment(name: str, value: Any) -> bool:
    return name.startswith(("//", "#", "_", "$")) and isinstance(value, str)


def _table(value: Any) -> Table:
    return value if isinstance(value, dict) else {}


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
