"""Fills in the variables of a client's file, and finds the files and folders that it names."""

import json
import os
import re
from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

from gateway.settings.documents import as_list, as_table, at, read_text
from gateway.settings.models import CannotRun

Dialect = Literal["claude", "codex", "gemini", "opencode", "vscode", "zed", "plain"]

_REFERENCE = re.compile(
    r"""
      \$\{ (?P<braced> (?: \$\{[^{}]*\} | [^{}] )* ) \}    # a default may hold one more reference
    | \{ (?P<bare_braces> (?:env|file): [^{}]+ ) \}
    | \$ (?P<bare_name> [A-Za-z_]\w* )
    """,
    re.VERBOSE | re.ASCII,
)
_ENVIRONMENT = re.compile(r"(?:env:)?(?P<name>[A-Za-z_][\w()]*)(?::-(?P<default>.*))?", re.DOTALL)
_PROJECT_NAMES = ("workspaceFolder", "workspaceRoot", "workspaceFolderBasename", "CLAUDE_PROJECT_DIR")
# A password may hold a dollar sign. Only a word in capitals is surely a variable, and safe to name.
SURELY_A_VARIABLE = re.compile(r"(?<![^\s=:/])\$[A-Z_][A-Z0-9_]+\b")
# Besides references, the variables that a shell or `docker run -e NAME` will look up.
_USE = re.compile(r'(?:\$\{?(?:env:)?|\{env:|"(?:-e|--env)", "(?=\w+"))(\w+)')


def used_in(entry: Any) -> set[str]:
    """The names of the variables that an entry uses, even one that is turned off or broken."""
    codex = [at(each, "name") or each for each in as_list(at(entry, "env_vars"))]
    codex += [at(entry, "bearer_token_env_var"), *as_table(at(entry, "env_http_headers")).values()]
    return {*_USE.findall(json.dumps(entry, default=str)), *(it for it in codex if isinstance(it, str))}


@dataclass(frozen=True, repr=False)
class Variables:
    """What references mean in one file. Raises `CannotRun` for one that has no value."""

    folder: Path
    project: Path | None
    dialect: Dialect
    values: MutableMapping[str, str]
    passed_on: dict[str, str]
    """What the client adds to the environment of every command."""

    @property
    def start(self) -> Path | None:
        """Where commands and paths start. None is the current folder."""
        return self.project or (Path(os.path.expanduser("~")) if self.dialect == "vscode" else None)

    @property
    def is_literal(self) -> bool:
        return self.dialect in ("codex", "zed")

    def of_mcp_remote(self, env: dict[str, str]) -> Self:
        """mcp-remote fills in its headers itself, from the environment that the entry gives it."""
        dialect = "plain" if self.is_literal else self.dialect
        return replace(self, dialect=dialect, values=ChainMap(env, self.values))

    def falling_back_on(self, values: dict[str, str]) -> Self:
        return replace(self, values=ChainMap(self.values, values))

    def expand(self, text: str) -> str:
        """The text with its references filled in. What a reference brings in is not expanded again."""
        return text if self.is_literal else _REFERENCE.sub(self._replace, text)

    def path(self, text: str, key: str) -> Path:
        return _absolute(self.expand(text), self.start or Path.cwd(), key)

    def _replace(self, match: re.Match[str]) -> str:
        if match["braced"] is not None:
            value = self._resolve(match["braced"])
        elif match["bare_braces"]:
            value = self._resolve(match["bare_braces"]) if self.dialect == "opencode" else None
        elif self.dialect != "gemini":
            value = None
        elif SURELY_A_VARIABLE.match(match.string, match.start()):
            value = self._lookup(match["bare_name"])
        else:
            value = self.values.get(match["bare_name"])
        return match[0] if value is None else value

    def _resolve(self, reference: str) -> str | None:
        """A reference's value. None if no client takes it for a reference, such as a shell's ${1}."""
        if reference in ("/", "pathSeparator"):
            return os.sep
        if reference == "userHome":
            return os.path.expanduser("~")
        if reference == "extensionPath":
            return str(self.folder)
        if variable := _ENVIRONMENT.fullmatch(reference):
            return self._lookup(variable["name"], variable["default"])
        kind, colon, rest = reference.partition(":")
        if colon and kind == "file":
            called = f"the file {rest!r}"
            return read_text(_absolute(self.expand(rest), self.folder, called), called).strip()
        if colon and kind in ("input", "command", "config", "env", "workspaceFolder"):
            raise CannotRun(f"Only the client can fill in {'${' + reference + '}'!r}; use ${{env:NAME}}")
        return None

    def _lookup(self, name: str, default: str | None = None) -> str:
        value = self.values.get(name)
        if name in _PROJECT_NAMES and self.project:
            value = self.project.name if name.endswith("Basename") else str(self.project)
        if default is not None:
            return value or self.expand(default)
        if value is not None:
            return value
        if name in _PROJECT_NAMES:
            raise CannotRun(f"${{{name}}} has no value in a file for all projects; write the folder out")
        raise CannotRun(f"The variable {name} is not set")


def _absolute(text: str, start: Path, called: str) -> Path:
    if "\0" in text:
        raise CannotRun(f"The path of {called} holds a null character")
    text = text.replace("\\", "/")
    if PureWindowsPath(text).drive.endswith(":") and not Path(text).drive:
        raise CannotRun(f"The path of {called} names a Windows drive, and this is not Windows")
    return Path(os.path.normpath(start / os.path.expanduser(text)))
