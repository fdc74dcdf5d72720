"""Recognises the commands that are not servers: mcp-remote around a URL, and the gateway itself."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PureWindowsPath

from gateway.settings.models import CannotRun

_RUNNERS = {"npx", "bunx", "pnpx"}
_RUNNER_COMMANDS = {("pnpm", "dlx"), ("yarn", "dlx"), ("bun", "x"), ("npm", "exec"), ("npm", "x")}
_RUNNER_VALUE_FLAGS = {"-p", "--package", "--registry"}

# mcp-remote's flags about its own logging and transport, which change nothing that a server sees.
_HARMLESS_FLAGS = {"--allow-http", "--debug", "--silent", "--transport"}
_VALUE_FLAGS = {
    "--auth-timeout",
    "--header",
    "--host",
    "--ignore-tool",
    "--resource",
    "--static-oauth-client-info",
    "--static-oauth-client-metadata",
    "--transport",
}


@dataclass(repr=False)
class McpRemote:
    """The arguments of an mcp-remote command, with their variables not yet filled in."""

    url: str = ""
    headers: list[str] = field(default_factory=list)
    ignored_tools: list[str] = field(default_factory=list)
    other_flags: list[str] = field(default_factory=list)


def split_line(line: str) -> list[str]:
    """The words of a command line. Quotes group, and backslashes stay, since they are Windows paths."""
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", line)
    return [re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in words]


def launches_gateway(command: list[str]) -> bool:
    """Whether any launcher runs `eragate stdio` or `serve` here. `eragate notes` is a server."""
    pairs = pairwise(_without_cmd(command))
    return any(_program(word) == "eragate" and after in ("stdio", "serve") for word, after in pairs)


def as_mcp_remote(command: list[str]) -> McpRemote | None:
    words = _without_runner(_without_cmd(command))
    if not words or _program(words[0]) != "mcp-remote":
        return None
    remote, arguments = McpRemote(), iter(words[1:])
    for word in arguments:
        flag, equals, value = word.partition("=")
        if not re.fullmatch(r"--[a-z-]+", flag):
            # After the URL comes the port of mcp-remote's own sign-in page.
            remote.url = remote.url or ("" if word.startswith("-") else word)
            continue
        if flag in _VALUE_FLAGS and not equals:
            value = next(arguments, "")
        if flag == "--header":
            remote.headers.append(value)
        elif flag == "--ignore-tool":
            remote.ignored_tools.append(value)
        elif flag not in {*_HARMLESS_FLAGS, "--", *remote.other_flags}:
            remote.other_flags.append(flag)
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
