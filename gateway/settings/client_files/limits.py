"""What a client has turned off or confined: servers, and their tools as our `allow` and `deny` patterns."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any

from gateway.settings.client_files.variables import Dialect
from gateway.settings.documents import Table, as_list, as_table, at, merge, read_document
from gateway.settings.models import CannotRun, matches

_ALLOW_KEYS = ("includeTools", "enabledTools", "enabled_tools", "allowedTools", "tools")
_DENY_KEYS = ("excludeTools", "excludedTools", "disabledTools", "disabled_tools")
FILTER_KEYS = (*_ALLOW_KEYS, *_DENY_KEYS)

_ENABLEMENT = "mcp-server-enablement.json"
# Claude Code's `sandbox` is for its shell, and confines no server.
_CLAUDE_KEYS = ("disabledMcpjsonServers", "deniedMcpServers", "enabledPlugins", "permissions", "env")


class Skipped(Exception):
    """An entry that is rightly not served. The message says why."""


@dataclass
class ToolLimits:
    """Gathers the limits on one server. Each can only narrow what the others leave."""

    allow: list[str] | None = None
    deny: list[str] = field(default_factory=list)

    def as_keys(self) -> dict[str, list[str]]:
        return ({} if self.allow is None else {"allow": self.allow}) | (
            {"deny": self.deny} if self.deny else {}
        )

    def add_list(self, key: str, value: Any) -> None:
        """An entry's list of whole names. A lone `*` is all tools, but not to Gemini CLI or Codex."""
        names = _tool_names(key, value)
        is_all = "*" in names and key not in ("includeTools", "excludeTools", "enabled_tools")
        if key in _DENY_KEYS:
            self.deny += ["*"] if is_all else map(glob.escape, names)
        elif not is_all:
            # Gemini CLI takes "name(arguments)" for the whole tool.
            names = [name.partition("(")[0] if key == "includeTools" else name for name in names]
            self._keep(names)

    def add_zed_switches(self, server: str, agent: Table) -> None:
        """Zed's default profile, and its permissions. Of its own profiles, only `write` has all servers."""
        name, prefix = str(agent.get("default_profile", "write")), f"mcp:{server}:"
        profile, permissions = as_table(at(agent, "profiles", name)), agent.get("tool_permissions")
        shown = as_table(at(profile, "context_servers", server, "tools"))
        permitted = {
            key.removeprefix(prefix): rule["default"] != "deny"
            for key, rule in as_table(at(permissions, "tools")).items()
            if key.startswith(prefix) and at(rule, "default")
        }
        for switches, others_are_on in (
            (shown, profile.get("enable_all_context_servers", name == "write")),
            (permitted, at(permissions, "default") != "deny"),
        ):
            self.deny += [glob.escape(tool) for tool, is_on in switches.items() if not is_on]
            if not others_are_on:
                self._keep([*switches])

    def _keep(self, names: list[str]) -> None:
        self.allow = [glob.escape(name) for name in names if self.allow is None or matches(name, self.allow)]

    def add_ignored(self, pattern: str) -> None:
        """mcp-remote's `--ignore-tool`, which knows only `*` and ignores case."""
        self.deny.append("".join(map(_in_either_case, pattern)))

    def add_excluded(self, server: str, names: Iterable[str]) -> None:
        """Gemini CLI's names for all servers: bare, or after the server's in an older or a newer way."""
        prefixes = ("", f"{server}__", f"mcp_{server}_", f"mcp_{_as_identifier(server)}_", "mcp_*_")
        for name in names:
            tools = ["*"] if name == "mcp_*" else [name[len(it) :] for it in prefixes if name.startswith(it)]
            self.deny += [tool if tool == "*" else glob.escape(tool) for tool in dict.fromkeys(tools)]

    def add_denied(self, server: str, rules: Iterable[str]) -> None:
        """Claude Code's `permissions.deny`."""
        own = f"mcp__{_as_identifier(server)}"
        for rule in rules:
            self.deny += ["*"] if rule == own else map(_loosely, _after(f"{own}__", rule))

    def add_rules(self, server: str, rules: Iterable[tuple[str, bool]]) -> None:
        """opencode's patterns for SERVER_TOOL, each with whether it allows. The last that matches counts.

        This comes before any list of allowed names.
        """
        allow: list[str] | None = None
        deny: list[str] = []
        for rule, allows in rules:
            for pattern in _after(f"{_as_identifier(server)}_", rule):
                if pattern == "*":
                    allow, deny = None if allows else [], []
                elif not allows:
                    deny.append(pattern)
                else:
                    deny = [each for each in deny if each != pattern]
                    if any(_may_overlap(pattern, each) for each in deny):
                        raise CannotRun(
                            f"The file's rule {rule!r} allows some of the tools that an earlier one denies, "
                            f"which the gateway cannot follow. Deny all of {server}_*, then allow by name"
                        )
                    allow = None if allow is None else [*allow, pattern]
        self.allow = None if allow is None else [each.replace("[", "[[]") for each in allow]
        self.deny += map(_loosely, deny)


@dataclass(repr=False)
class ClientLimits:
    """`settings` are the servers file and the client's other settings that bear on it, the nearest first."""

    dialect: Dialect
    settings: list[Table]
    enablement: list[Table] = field(default_factory=list)
    plugin: str = ""
    """The name of the Claude Code plugin that the file belongs to."""

    @property
    def wants_sandbox(self) -> bool:
        if self.dialect in ("codex", "vscode"):
            return False  # Codex's is for its shell, and VS Code's for the entries with `sandboxEnabled`.
        asked = (at(each, *key) for each in self.settings for key in (["sandbox"], ["tools", "sandbox"]))
        return any(each and at(each, "enabled") is not False for each in asked)

    def merged(self, *keys: str) -> Table:
        """The table under `keys`, in which nearer settings override the others."""
        return reduce(merge, (as_table(at(each, *keys)) for each in self.settings[::-1]))

    def check_on(self, server: str, entry: Any) -> None:
        """Raises `Skipped` if the client has turned the server off."""
        folded = server.strip().lower()  # Gemini CLI compares names so.
        if any(at(each, folded, "enabled") is False for each in self.enablement):
            raise Skipped(f"{_ENABLEMENT} turns it off")
        plugins = [
            on for name, on in self.merged("enabledPlugins").items() if name.split("@")[0] == self.plugin
        ]
        if plugins and not any(plugins):
            raise Skipped("enabledPlugins turns its plugin off")
        server = self._in_claude_code(server)
        for each in self.settings:
            for key in ("disabledMcpServers", "disabledMcpjsonServers"):
                if server in _names(each.get(key)):
                    raise Skipped(f"{key} names it")
            if any(_describes(rule, server, entry) for rule in as_list(each.get("deniedMcpServers"))):
                raise Skipped("deniedMcpServers names it")
            # The second key of each pair is the older spelling. An empty list of allowed servers allows all.
            if folded in _folded(at(each, "mcp", "excluded") or each.get("excludeMCPServers")):
                raise Skipped("mcp.excluded names it")
        lists = (at(each, "mcp", "allowed") or each.get("allowMCPServers") for each in self.settings)
        if any(allowed and folded not in allowed for allowed in map(_folded, lists)):
            raise Skipped("mcp.allowed does not name it")

    def tools_of(self, server: str) -> ToolLimits:
        limits, own = ToolLimits(), self.settings[0]
        if self.dialect == "codex":
            return limits  # Its `tools` are its own.
        if isinstance(own.get("tools"), list) and "*" not in own["tools"]:
            raise CannotRun("The gateway cannot follow the file's list of tools; use the entry's own")
        limits.add_rules(server, self._opencode_rules())
        for each in self.settings:
            limits.add_excluded(server, _tool_names("excludeTools", each.get("excludeTools") or []))
            limits.add_excluded(server, _tool_names("tools.exclude", at(each, "tools", "exclude") or []))
            limits.add_denied(self._in_claude_code(server), _names(at(each, "permissions", "deny")))
            if self.dialect == "zed":
                limits.add_zed_switches(server, as_table(each.get("agent")))
        return limits

    def _in_claude_code(self, server: str) -> str:
        return f"plugin:{self.plugin}:{server}" if self.plugin else server

    def _opencode_rules(self) -> list[tuple[str, bool]]:
        """`ask` allows: whoever calls through the gateway does its own approving."""
        rules = {rule: on for rule, on in self.merged("tools").items() if isinstance(on, bool)}
        for permission in (each.get("permission") for each in self.settings[::-1]):
            for rule, action in (
                {"*": permission} if isinstance(permission, str) else as_table(permission)
            ).items():
                if action := (action if isinstance(action, str) else at(action, "*")):
                    rules[rule] = action in ("allow", "ask")
        return [*rules.items()]


def read_limits(document: Table, file: Path, dialect: Dialect, plugin: Path | None) -> ClientLimits:
    others = [_read(each) for each in _user_files(file, dialect) if each != file]
    limits = ClientLimits(dialect, [document, *others], [_read(file.with_name(_ENABLEMENT))])
    if dialect == "gemini":
        limits.enablement.append(_read(user_folder(dialect) / _ENABLEMENT))
    if plugin:
        limits.plugin = str(_read(plugin / ".claude-plugin/plugin.json").get("name", plugin.name))
    if dialect == "claude" or file.name == ".mcp.json":
        project = Path.cwd() if plugin or "projects" in document else file.parent
        moved = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~")
        state = document if "projects" in document else _read(Path(moved, ".claude.json"))
        projects = as_table(state.get("projects"))
        limits.settings += [as_table(each) for folder, each in projects.items() if Path(folder) == project]
        files = [project / ".claude/settings.local.json", project / ".claude/settings.json"]
        for each in map(_read, [*files, user_folder("claude") / "settings.json"]):
            limits.settings.append({key: each.get(key) for key in _CLAUDE_KEYS})
    return limits


def user_folder(dialect: Dialect) -> Path:
    """Where a client keeps its settings for all projects."""

    def folder(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable) or os.path.expanduser(default))

    if dialect == "gemini":
        return folder("GEMINI_CLI_HOME", "~") / ".gemini"
    if dialect in ("claude", "codex"):
        return folder("CODEX_HOME" if dialect == "codex" else "CLAUDE_CONFIG_DIR", f"~/.{dialect}")
    return (
        folder("APPDATA" if (dialect, os.name) == ("zed", "nt") else "XDG_CONFIG_HOME", "~/.config") / dialect
    )


def _user_files(file: Path, dialect: Dialect) -> list[Path]:
    """The settings for all projects that lie beneath a project's file."""
    if dialect == "opencode" and file.stem == "opencode":
        return [user_folder(dialect) / name for name in ("opencode.jsonc", "opencode.json")]
    if dialect == "gemini" or (dialect in ("codex", "zed") and file.parent.name == f".{dialect}"):
        return [user_folder(dialect) / ("config.toml" if dialect == "codex" else "settings.json")]
    return []


def _describes(rule: Any, server: str, entry: Any) -> bool:
    """Whether one of Claude Code's rules is for this server, by its name, its whole command or its URL."""
    command, url = [at(entry, "command"), *as_list(at(entry, "args"))], at(entry, "url")
    if url and (pattern := at(rule, "serverUrl")):
        return fnmatchcase(str(url), str(pattern))
    return bool(at(rule, "serverName") == server or at(rule, "serverCommand") == command)


def _read(file: Path) -> Table:
    """A file that is there but unreadable stops everything, since it may be what turns a server off."""
    return as_table(read_document(file)[0]) if os.path.isfile(file) and os.path.getsize(file) else {}


def _names(value: Any) -> list[str]:
    return [name for name in as_list(value) if isinstance(name, str)]


def _folded(value: Any) -> set[str]:
    return {name.strip().lower() for name in _names(value)}


def _tool_names(key: str, value: Any) -> list[str]:
    names = [value] if value == "*" else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CannotRun(f'{key} should be a list of tools\' names, such as ["a", "b"]')
    return names


def _in_either_case(character: str) -> str:
    if character.isascii() and character.isalpha():
        return f"[{character.lower()}{character.upper()}]"
    return character if character == "*" else glob.escape(character)


def _as_identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _loosely(pattern: str) -> str:
    """A pattern for names that went through `_as_identifier`, as one for the server's own names."""
    return pattern.replace("[", "[[]").replace("_", "[!A-Za-z0-9-]")


def _after(prefix: str, pattern: str) -> list[str]:
    """The patterns for what may follow `prefix` in a text that `pattern` matches. It has `*` and `?`."""
    rests = {re.sub(r"\*+", "*", pattern)}
    for character in prefix:
        starred = {rest for rest in rests if rest.startswith("*")}
        rests |= {rest[1:] for rest in starred}
        rests = starred | {rest[1:] for rest in rests if rest[:1] in (character, "?")}
    return ["*"] if "*" in rests else sorted(rests - {""})


def _may_overlap(first: str, second: str) -> bool:
    """False if the fixed starts or ends of two patterns show that no name matches both."""
    ours, theirs = re.split(r"[*?]", first), re.split(r"[*?]", second)
    if len(ours) == 1 or len(theirs) == 1:
        return fnmatchcase(first, second) or fnmatchcase(second, first)
    return (ours[0].startswith(theirs[0]) or theirs[0].startswith(ours[0])) and (
        ours[-1].endswith(theirs[-1]) or theirs[-1].endswith(ours[-1])
    )
