"""The limits that a client puts on a server's tools, as our `allow` and `deny` patterns."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from gateway.settings.models import CannotRun, matches

_ALLOW_KEYS = ("includeTools", "enabledTools", "enabled_tools", "allowedTools", "tools")
_DENY_KEYS = ("excludeTools", "excludedTools", "disabledTools", "disabled_tools")
FILTER_KEYS = (*_ALLOW_KEYS, *_DENY_KEYS)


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
        """An entry's list of whole names. A lone `*` is all tools, but not in the keys of Gemini CLI."""
        names = tool_names(key, value)
        is_all = "*" in names and key not in ("includeTools", "excludeTools")
        if key in _DENY_KEYS:
            self.deny += ["*"] if is_all else map(glob.escape, names)
        elif not is_all:
            # Gemini CLI takes "name(arguments)" for the whole tool.
            names = [name.partition("(")[0] if key == "includeTools" else name for name in names]
            kept = [name for name in names if self.allow is None or matches(name, self.allow)]
            self.allow = [*map(glob.escape, kept)]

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


def tool_names(key: str, value: Any) -> list[str]:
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
