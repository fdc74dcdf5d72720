"""What a client notes about its servers outside their entries: in the same file, or in others of its own."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.settings.client_json.syntax import read_json
from gateway.settings.client_json.tools import ToolLimits, tool_names
from gateway.settings.models import CannotRun

Table = dict[str, Any]

_ENABLEMENT = "mcp-server-enablement.json"


class Skipped(Exception):
    """An entry that is rightly not served. The message says why."""


@dataclass(repr=False)
class ClientLimits:
    """`settings` are the servers file and the client's other settings that bear on it."""

    settings: list[Table]
    enablement: list[Table] = field(default_factory=list)

    @property
    def wants_sandbox(self) -> bool:
        asked = (at(each, *key) for each in self.settings for key in (["sandbox"], ["tools", "sandbox"]))
        return any(each and at(each, "enabled") is not False for each in asked)

    def check_on(self, server: str) -> None:
        """Raises `Skipped` if the client has turned the server off."""
        folded = server.strip().lower()  # Gemini CLI compares names so.
        if any(at(each, folded, "enabled") is False for each in self.enablement):
            raise Skipped(f"{_ENABLEMENT} turns it off")
        for each in self.settings:
            for key in ("disabledMcpServers", "disabledMcpjsonServers"):
                if server in _names(each.get(key)):
                    raise Skipped(f"{key} names it")
            # The second key of each pair is the older spelling. An empty list of allowed servers allows all.
            if folded in _folded(at(each, "mcp", "excluded") or each.get("excludeMCPServers")):
                raise Skipped("mcp.excluded names it")
        lists = (at(each, "mcp", "allowed") or each.get("allowMCPServers") for each in self.settings)
        if any(allowed and folded not in allowed for allowed in map(_folded, lists)):
            raise Skipped("mcp.allowed does not name it")

    def tools_of(self, server: str) -> ToolLimits:
        limits, own = ToolLimits(), self.settings[0]
        if isinstance(own.get("tools"), list) and "*" not in own["tools"]:
            raise CannotRun("The gateway cannot follow the file's list of tools; use the entry's own")
        limits.add_rules(server, _opencode_rules(own))
        for each in self.settings:
            limits.add_excluded(server, tool_names("excludeTools", each.get("excludeTools") or []))
            limits.add_excluded(server, tool_names("tools.exclude", at(each, "tools", "exclude") or []))
            limits.add_denied(server, _names(at(each, "permissions", "deny")))
        return limits


def read_limits(document: Table, file: Path, from_gemini: bool) -> ClientLimits:
    home = Path(os.path.expanduser("~"))
    limits = ClientLimits([document], [_read(file.with_name(_ENABLEMENT))])
    if from_gemini:
        folder = Path(os.environ.get("GEMINI_CLI_HOME") or home) / ".gemini"
        limits.enablement.append(_read(folder / _ENABLEMENT))
        if folder / "settings.json" != file:
            limits.settings.append(_read(folder / "settings.json"))
    if file.name == ".mcp.json" or "projects" in document:
        project = Path.cwd() if "projects" in document else file.parent
        moved = os.environ.get("CLAUDE_CONFIG_DIR")
        state = document if "projects" in document else _read(Path(moved or home) / ".claude.json")
        projects = as_table(state.get("projects"))
        limits.settings += [as_table(each) for folder, each in projects.items() if Path(folder) == project]
        files = [project / ".claude/settings.json", project / ".claude/settings.local.json"]
        for each in map(_read, [*files, Path(moved or home / ".claude") / "settings.json"]):
            # Claude Code's sandbox is for its shell, and confines no server.
            limits.settings.append({key: each.get(key) for key in ("disabledMcpjsonServers", "permissions")})
    return limits


def _opencode_rules(document: Table) -> list[tuple[str, bool]]:
    """`ask` allows: whoever calls through the gateway does its own approving."""
    rules = [(rule, on) for rule, on in as_table(document.get("tools")).items() if isinstance(on, bool)]
    permission = document.get("permission")
    for rule, action in ({"*": permission} if isinstance(permission, str) else as_table(permission)).items():
        if action := (action if isinstance(action, str) else at(action, "*")):
            rules.append((rule, action in ("allow", "ask")))
    return rules


def _read(file: Path) -> Table:
    """A file that is there but unreadable stops everything, since it may be what turns a server off."""
    return as_table(read_json(file)[0]) if os.path.isfile(file) and os.path.getsize(file) else {}


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = as_table(value).get(key)
    return value


def as_table(value: Any) -> Table:
    return value if isinstance(value, dict) else {}


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def _folded(value: Any) -> set[str]:
    return {name.strip().lower() for name in _names(value)}
