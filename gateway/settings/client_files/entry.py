"""Turns one server's entry into the keys of an upstream. mcp-remote around a URL becomes that URL."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from gateway.settings.client_files.limits import FILTER_KEYS, ClientLimits, Skipped, ToolLimits
from gateway.settings.client_files.variables import SURELY_A_VARIABLE, Variables, used_in
from gateway.settings.documents import BACKSLASH_HINT, at, read_env_file, read_text
from gateway.settings.models import HEADER_NAME, CannotRun, check_url

_URL_KEYS = ("httpUrl", "serverUrl", "url")
LOCATION_KEYS = (*_URL_KEYS, "command")
# An entry's `type`, or mcp-remote's `--transport`.
_TRANSPORTS = {"sse": "sse", "sse-only": "sse", "http": "http", "http-only": "http"}
_CODEX_PASSES = {"HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"}

_NO_SANDBOX = "{} asks for a sandbox, and the gateway has none. Remove that key to run it unconfined"

# The keys for what only the client can do, each with the value that asks for nothing.
_ONLY_THE_CLIENT = {
    "headersHelper": "",
    "http_headers_helper": "",
    "authProviderType": "dynamic_discovery",
    "environment_id": "local",
    "experimental_environment": "local",
}

# "C:\new\tools" is valid JSON, with a line feed and a tab in it.
_ESCAPED_PATH = re.compile(r"(?:[A-Za-z]:|\.\.?)(?:\\.*)?[\b\f\n\r\t]")

_RUNNERS = {"npx", "bunx", "pnpx"}
_RUNNER_COMMANDS = {("pnpm", "dlx"), ("yarn", "dlx"), ("bun", "x"), ("npm", "exec"), ("npm", "x")}
_RUNNER_VALUE_FLAGS = {"-p", "--package", "--registry"}

# mcp-remote's flags that need no warning: the gateway honours them, or they are about its own log.
_SWITCHES = {"--allow-http", "--debug", "--silent"}
_VALUE_FLAGS = {"--header", "--header-file", "--ignore-tool", "--resource", "--transport"}


def say_ignored(keys: Iterable[str]) -> str:
    """The end of a warning about keys that the gateway does not honour."""
    names = [repr(key) for key in keys]
    return f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} ignored."


@dataclass(repr=False)
class McpRemote:
    """The arguments of an mcp-remote command, with their variables not yet filled in."""

    url: str = ""
    flags: list[tuple[str, str]] = field(default_factory=list)

    def values(self, flag: str) -> list[str]:
        return [value for each, value in self.flags if each == flag]

    @property
    def other_flags(self) -> list[str]:
        return [flag for flag in dict(self.flags) if flag not in _SWITCHES | _VALUE_FLAGS]


class EntryReader:
    """Reads one entry, once. Each key is taken as it is honoured, so what is left gets a warning."""

    def __init__(self, entry: Any, variables: Variables, limits: ClientLimits, name: str) -> None:
        if not isinstance(entry, dict):
            raise CannotRun("It should be an object with a command or a url")
        if isinstance(nested := entry.get("command"), dict):  # Zed's older form
            entry = entry | nested | {"command": nested.get("path"), "path": None}
        self._unread = {key: value for key, value in entry.items() if value is not None}
        self._variables = variables
        self._dialect = variables.dialect
        self._limits = limits
        self._name = name
        self._ignored_tools: list[str] = []
        self.warnings: list[str] = []
        self.variables_used: set[str] = set()
        """Those that are named in other files than the entry's."""

    def read(self) -> dict[str, Any]:
        """Raises `Skipped`, or `CannotRun` with the reason why this entry cannot be served."""
        if self._switch("disabled", False) | (not self._switch("enabled", True)):
            raise Skipped("it is disabled")
        for key, nothing in _ONLY_THE_CLIENT.items():
            if self._unread.pop(key, nothing) != nothing:
                raise CannotRun(f"Only the client can honour {key}. Remove that key to serve it without")
        self._unread.pop("source", None)  # Zed's note of where the entry came from
        kind = self._unread.pop("type", None)
        local = kind in ("stdio", "local") and self._unread.get("command")
        url_key = next((key for key in _URL_KEYS if self._unread.get(key)), None)
        if url_key and not local:
            upstream = self._from_url(url_key)
            # VS Code tries both transports whatever the type, and Gemini CLI's httpUrl has one of its own.
            if self._dialect != "vscode" and url_key != "httpUrl":
                upstream["transport"] = _TRANSPORTS.get(str(kind))
        elif self._unread.get("command"):
            upstream = self._from_command()
        elif self._dialect == "zed":
            raise CannotRun("It has no command and no url. Only Zed can start an extension's server")
        else:
            raise CannotRun("It has no command and no url")
        self._refuse_sandbox("command" in upstream)
        upstream["tools"] = self._tools().as_keys()
        if upstream["tools"].get("allow") == []:
            self.warnings.append("the client's settings hide all its tools.")
        self._warn_of([key for key, value in self._unread.items() if value])
        return {key: value for key, value in upstream.items() if value}

    def _refuse_sandbox(self, is_command: bool) -> None:
        own = {key: self._unread.pop(key) for key in ("sandboxEnabled", "sandbox") if key in self._unread}
        if own.get("sandboxEnabled") is False:
            return
        for key, value in own.items():
            if value and at(value, "enabled") is not False:
                raise CannotRun(_NO_SANDBOX.format(key))
        if is_command and self._limits.wants_sandbox:
            raise CannotRun(_NO_SANDBOX.format("The client's setting 'sandbox'"))

    def _tools(self) -> ToolLimits:
        tools = self._limits.tools_of(self._name)
        for key in FILTER_KEYS:
            # Codex's `tools` says how each is approved.
            if key in self._unread and (key, self._dialect) != ("tools", "codex"):
                tools.add_list(key, self._unread.pop(key))
        for pattern in self._ignored_tools:
            tools.add_ignored(pattern)
        return tools

    def _from_url(self, key: str) -> dict[str, Any]:
        url = self._variables.expand(_text(self._unread.pop(key), key))
        headers = self._expanded("headers") | self._expanded("http_headers")
        for name, variable in self._expanded("env_http_headers").items():
            if value := self._variables.values.get(variable, "").strip():
                headers[name] = value
        if variable := _text(self._unread.pop("bearer_token_env_var", ""), "bearer_token_env_var"):
            if not (token := self._variables.values.get(variable)):
                # People paste the token itself there.
                raise CannotRun("The variable that bearer_token_env_var names is not set")
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = f"Bearer {token}"
        return _remote(url, headers.items())

    def _from_command(self) -> dict[str, Any]:
        words = self._command()
        remote = as_mcp_remote(words, self._name)
        if launches_gateway(words) and not remote:
            raise Skipped("it runs eragate itself")
        withheld = self._withheld()
        env = self._environment()
        written = _text(self._unread.pop("cwd", ""), "cwd")
        cwd = self._variables.path(written, "cwd") if written else self._variables.start
        if remote:
            return self._from_mcp_remote(remote, env, cwd)
        command = [*map(self._variables.falling_back_on(env).expand, words)]
        if launches_gateway(command):
            raise Skipped("it runs eragate itself")
        if not command[0].strip():
            raise CannotRun("The command is empty")
        command[0] = os.path.expanduser(command[0])
        if self._dialect == "vscode":
            command = [_with_home(word) for word in command]
        variables = dict.fromkeys(withheld) | self._variables.passed_on | env
        return {"command": command, "env": variables, "cwd": cwd and str(cwd)}

    def _from_mcp_remote(self, remote: McpRemote, env: dict[str, str], cwd: Path | None) -> dict[str, Any]:
        expand = self._variables.of_mcp_remote(env).expand
        lines = []
        for flag, value in remote.flags:
            if flag == "--header":
                lines.append(value)
            elif flag == "--header-file":
                text = read_text(Path(cwd or "", _with_home(expand(value))), "mcp-remote's --header-file")
                lines += re.findall(r"^[ \t]*([^#\s].*)", text, re.MULTILINE)
        self.variables_used |= used_in(lines)
        headers = [expand(line).partition(":") for line in lines]
        if not all(colon for _, colon, _ in headers):
            raise CannotRun("Each header for mcp-remote should be NAME:VALUE")
        self._ignored_tools = [*map(expand, remote.values("--ignore-tool"))]
        words = set(re.findall(r"\w+", " ".join([remote.url, *remote.values("--resource"), *lines])))
        self._warn_of([*remote.other_flags, *(f"env.{name}" for name in env if name not in words)])
        if not headers:
            self.warnings.append("its URL is used without the command, and so without the command's sign-in.")
        upstream = _remote(expand(remote.url), [(name, value) for name, _, value in headers])
        oauth: dict[str, Any] = {"allow_http": True} if remote.values("--allow-http") else {}
        for resource in (expand(it).strip() for it in remote.values("--resource")[:1]):
            oauth |= {"resource": resource} if resource else {"params": {"resource": ""}}  # Empty: send none.
        return upstream | {
            "transport": _TRANSPORTS.get("".join(remote.values("--transport"))),
            "oauth": oauth,
        }

    def _command(self) -> list[str]:
        command, arguments = self._unread.pop("command"), self._unread.pop("args", [])
        if not isinstance(arguments, list):
            raise CannotRun('args should be a list, such as ["a", "b"]')
        if not isinstance(command, list):
            line = _text(command, "command").strip()
            if self._dialect == "zed" and not arguments and re.search(r"[$|&;<>*]|\s~|^\w+=", line):
                raise CannotRun("Zed gives this line to a shell. Name the shell as command, and use args")
            # Cursor and Zed take a whole command line here. A path with a space in it is still one word.
            command = split_line(line) if re.match(r"[\w.-]+\s", line) and not arguments else [line]
        return [_text(word, "command") for word in command] + [_text(word, "args") for word in arguments]

    def _withheld(self) -> list[str]:
        """Those of the gateway's variables that the client would not pass on."""
        if self._dialect == "codex" and os.name == "posix":
            return [name for name in os.environ if name not in _CODEX_PASSES]
        if self._dialect != "vscode" or not isinstance(table := self._unread.get("env"), dict):
            return []
        self._unread["env"] = {name: value for name, value in table.items() if value is not None}
        return [name for name, value in table.items() if value is None]

    def _environment(self) -> dict[str, str]:
        known = self._variables.values
        names = used_in({"env_vars": self._unread.pop("env_vars", None)})
        env = {name: known[name] for name in sorted(names) if name in known}
        if written := _text(self._unread.pop("envFile", ""), "envFile"):
            file = self._variables.path(written, "envFile")
            env |= read_env_file(file, f"the envFile {str(file)!r}")
        for name, value in (self._expanded("env") | self._expanded("environment")).items():
            if self._dialect == "vscode" and name.upper() == "PATH":
                value = os.pathsep.join(filter(None, [env.get(name, known.get(name)), value]))
            env[name] = value
        return env

    def _expanded(self, key: str) -> dict[str, str]:
        table = self._unread.pop(key, None) or {}
        if not isinstance(table, dict):
            raise CannotRun(f'{key} should be an object, such as {{"NAME": "value"}}')
        expanded = {}
        for name, value in table.items():
            if key.endswith("headers") and not HEADER_NAME.fullmatch(name.strip()):
                raise CannotRun("A header's name is not valid")
            if not re.fullmatch(r"[^=\0]+", name):
                raise CannotRun(f"A name in {key} is not a variable's name")
            place = f"{key}.{name}"
            if value is None:
                self._warn_of([place])
                continue
            text = _text(value, repr(place))
            if self._dialect != "gemini" and SURELY_A_VARIABLE.search(text):
                advice = "" if self._variables.is_literal else "; for a variable, write ${NAME}"
                self.warnings.append(f"{place!r} is passed on as written{advice}.")
            expanded[name] = self._variables.expand(text)
        return expanded

    def _switch(self, key: str, default: bool) -> bool:
        value = self._unread.pop(key, default)
        if not isinstance(value, bool):
            raise CannotRun(f"{key} should be true or false, without quotes")
        return value

    def _warn_of(self, keys: list[str]) -> None:
        if keys:
            self.warnings.append(say_ignored(keys))


def _with_home(word: str) -> str:
    return os.path.expanduser("~") + word[1:] if re.match(r"~($|[/\\])", word) else word


def _text(value: Any, key: str) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise CannotRun(f"Expected text in {key}")
    if re.search(r"[\0\ud800-\udfff]", value):
        raise CannotRun(f"The text in {key} holds a null character, or half of a surrogate pair")
    if _ESCAPED_PATH.match(value):
        raise CannotRun(f"A path in {key} holds a control character. {BACKSLASH_HINT}")
    return value


def _remote(url: str, headers: Iterable[tuple[str, str]]) -> dict[str, Any]:
    try:
        url = check_url(url)
    except ValueError:
        raise CannotRun("The URL should be http(s), with no user or password in it") from None
    checked = {name.strip(): value.strip() for name, value in headers}
    for name, value in checked.items():
        if not HEADER_NAME.fullmatch(name):
            raise CannotRun("A header's name is not valid")
        if not value.isprintable():
            raise CannotRun(f"The header {name} holds a line break, a no-break space or a control character")
    return {"url": url, "headers": checked}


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
