"""Recognises the commands that are not servers: mcp-remote around a URL, and the gateway itself."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PureWindowsPath

from gateway.settings.models import CannotRun

_RUNNERS = {"npx", "bunx", "pnpx"}
_RUNNER_COMMANDS = {("pnpm", "dlx"), ("yarn", "dlx"), ("bun", "x"), ("npm", "exec"), ("npm", "x")}
_RUNNER_VALUE_FLAGS = {"-p", "--package", "--registry"}

# mcp-remote's flags about its own logging and checks, which change nothing that a server sees.
_HARMLESS_FLAGS = {"--allow-http", "--debug", "--silent"}
_VALUE_FLAGS = {"--header", "--header-file", "--ignore-tool", "--transport"}


@dataclass(repr=False)
class McpRemote:
    """The arguments of an mcp-remote command, with their variables not yet filled in."""

    url: str = ""
    flags: list[tuple[str, str]] = field(default_factory=list)

    def values(self, flag: str) -> list[str]:
        return [value for each, value in self.flags if each == flag]

    @property
    def other_flags(self) -> list[str]:
        return [flag for flag in dict(self.flags) if flag not in _HARMLESS_FLAGS | _VALUE_FLAGS]


def split_line(line: str) -> list[str]:
    """The words of a command line. Quotes group, and backslashes stay, since they are Windows paths."""
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", line)
    return [re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in words]


def launches_gateway(command: list[str]) -> bool:
    """Whether any launcher runs `eragate stdio` or `serve` here. `eragate notes` is a server."""
    pairs = pairwise(_without_cmd(command))
    return any(_program(word) == "eragate" and after in ("stdio", "serve") for word, after in pairs)


def as_mcp_remote(command: list[str], name: str) -> McpRemote | None:
    """Also for `eragate stdio` as `check --entries` writes it for the mount `name`."""
    words = _without_runner(_without_cmd(command))
    if launches_gateway(words) and words[1:3] == ["stdio", "--upstream"] and {*words[4::2]} <= {"--header"}:
        words = ["mcp-remote", *words[3:]] if "".join(words[3:4]).endswith(f"/{name}/mcp") else []
    # Only mcp-remote itself can renew the headers that a command gives.
    if not words or _program(words[0]) != "mcp-remote" or "--header-command" in words:
        return None
    remote, arguments = McpRemote(), iter(words[1:])
    for word in arguments:
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--[a-z][a-z\d-]*", flag):
            remote.flags.append((flag, next(arguments, "") if flag in _VALUE_FLAGS and not equals else value))
        elif not word.startswith("-"):
            # The words after the URL are the port of mcp-remote's sign-in page, and other flags' values.
            remote.url = remote.url or word
    if not remote.url:
        raise CannotRun("mcp-remote is given no URL")
    return remote


def _program(word: str) -> str:
    """A program's or package's name, without its folder, Windows extension or version."""
    if word.startswith("@"):
        return word  # a scoped package is somebody else's program
    name = re.split(r"[@=\[:]", PureWindowsPath(word).name.lower())[0]
    return re.sub(r"\.(exe|cmd|bat|ps1)$", "", name)


def _without_cmd(words: list[str]) -> list[str]:
    switches = [word.lower() for word in words]
    if _program(words[0]) != "cmd" or "/c" not in switches:
        return words
    rest = words[switches.index("/c") + 1 :]
    return split_line(rest[0]) if len(rest) == 1 else rest


def _without_runner(words: list[str]) -> list[str]:
    if words and _program(words[0]) in _RUNNERS:
        words = words[1:]
    elif len(words) > 1 and (_program(words[0]), words[1]) in _RUNNER_COMMANDS:
        words = words[2:]
    while words and words[0].startswith("-"):
        words = words[2 if words[0] in _RUNNER_VALUE_FLAGS else 1 :]
    return words
