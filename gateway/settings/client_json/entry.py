"""Turns one server's entry into the keys of an upstream."""

import io
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from gateway.settings.client_json.commands import McpRemote, as_mcp_remote, launches_gateway, split_line
from gateway.settings.client_json.limits import ClientLimits, Skipped, at
from gateway.settings.client_json.syntax import BACKSLASH_HINT, read_text
from gateway.settings.client_json.tools import FILTER_KEYS, ToolLimits
from gateway.settings.client_json.variables import SURELY_A_VARIABLE, Variables
from gateway.settings.models import HEADER_NAME, CannotRun, check_url

_URL_KEYS = ("httpUrl", "serverUrl", "url")
LOCATION_KEYS = (*_URL_KEYS, "command")

_NO_SANDBOX = "{} asks for a sandbox, and the gateway has none. Remove that key to run it unconfined"

# "C:\new\tools" is valid JSON, with a line feed and a tab in it.
_ESCAPED_PATH = re.compile(r"(?:[A-Za-z]:|\.\.?)(?:\\.*)?[\b\f\n\r\t]")


def say_ignored(keys: Iterable[str]) -> str:
    """The end of a warning about keys that the gateway does not honour."""
    names = [repr(key) for key in keys]
    return f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} ignored."


class EntryReader:
    """Reads one entry, once. Each key is taken as it is honoured, so what is left gets a warning."""

    def __init__(self, entry: Any, variables: Variables, limits: ClientLimits, name: str) -> None:
        if not isinstance(entry, dict):
            raise CannotRun("It should be an object with a command or a url")
        self._unread = {key: value for key, value in entry.items() if value is not None}
        self._variables = variables
        self._limits = limits
        self._name = name
        self._ignored_tools: list[str] = []
        self.warnings: list[str] = []

    def read(self) -> dict[str, Any]:
        """Raises `Skipped`, or `CannotRun` with the reason why this entry cannot be served."""
        if self._switch("disabled", False) | (not self._switch("enabled", True)):
            raise Skipped("it is disabled")
        # The gateway probes for the transport, so the type only chooses between a command and a URL.
        local = self._unread.pop("type", None) in ("stdio", "local") and self._unread.get("command")
        url_key = next((key for key in _URL_KEYS if self._unread.get(key)), None)
        if url_key and not local:
            upstream = self._from_url(url_key)
        elif self._unread.get("command"):
            upstream = self._from_command()
        else:
            raise CannotRun("It has no command and no url")
        self._refuse_sandbox("command" in upstream)
        upstream["tools"] = self._tools().as_keys()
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
            if key in self._unread:
                tools.add_list(key, self._unread.pop(key))
        for pattern in self._ignored_tools:
            tools.add_ignored(pattern)
        return tools

    def _from_url(self, key: str) -> dict[str, Any]:
        url = self._variables.expand(_text(self._unread.pop(key), key))
        return _remote(url, self._expanded(self._table("headers"), "headers").items())

    def _from_command(self) -> dict[str, Any]:
        words = self._command()
        if launches_gateway(words):
            raise Skipped("it runs eragate itself")
        env = self._environment()
        if remote := as_mcp_remote(words):
            return self._from_mcp_remote(remote, env)
        command = [*map(self._variables.falling_back_on(env).expand, words)]
        if launches_gateway(command):
            raise Skipped("it runs eragate itself")
        if not command[0].strip():
            raise CannotRun("The command is empty")
        command[0] = os.path.expanduser(command[0])
        written = _text(self._unread.pop("cwd", ""), "cwd")
        cwd = self._variables.path(written, "cwd") if written else self._variables.project
        return {"command": command, "env": env, "cwd": cwd and str(cwd)}

    def _from_mcp_remote(self, remote: McpRemote, env: dict[str, str]) -> dict[str, Any]:
        # mcp-remote fills in its headers itself, from the environment that the entry gives it.
        expand = self._variables.overridden_by(env).expand
        headers = [expand(header).partition(":") for header in remote.headers]
        if not all(colon for _, colon, _ in headers):
            raise CannotRun("A --header of mcp-remote should be NAME:VALUE")
        self._ignored_tools = [*map(expand, remote.ignored_tools)]
        words = set(re.findall(r"\w+", " ".join([remote.url, *remote.headers])))
        self._warn_of([*remote.other_flags, *(f"env.{name}" for name in env if name not in words)])
        if not headers:
            self.warnings.append("its URL is used without mcp-remote, and so without mcp-remote's sign-in.")
        return _remote(expand(remote.url), [(name, value) for name, _, value in headers])

    def _command(self) -> list[str]:
        command, arguments = self._unread.pop("command"), self._unread.pop("args", [])
        if not isinstance(arguments, list):
            raise CannotRun('args should be a list, such as ["a", "b"]')
        if not isinstance(command, list):
            line = _text(command, "command").strip()
            # Cursor takes a whole command line here. A path with a space in it is still one word.
            command = split_line(line) if re.match(r"[\w.-]+\s", line) and not arguments else [line]
        return [_text(word, "command") for word in command] + [_text(word, "args") for word in arguments]

    def _environment(self) -> dict[str, str]:
        env: dict[str, str] = {}
        if written := _text(self._unread.pop("envFile", ""), "envFile"):
            from dotenv import dotenv_values

            file = self._variables.path(written, "envFile")
            lines = io.StringIO(read_text(file, f"the envFile {str(file)!r}"))
            found = dotenv_values(stream=lines, interpolate=False)
            env = {name: value for name, value in found.items() if value is not None}
        for key in ("env", "environment"):
            table = self._table(key)
            if not all(re.fullmatch(r"[^=\0]+", name) for name in table):
                raise CannotRun(f"A name in {key} is not a variable's name")
            env |= self._expanded(table, key)
        return env

    def _expanded(self, table: dict[str, Any], key: str) -> dict[str, str]:
        if key == "headers" and not all(HEADER_NAME.fullmatch(name.strip()) for name in table):
            raise CannotRun("A header's name is not valid")
        expanded = {}
        for name, value in table.items():
            place = f"{key}.{name}"
            if value is None:
                self._warn_of([place])
                continue
            text = _text(value, repr(place))
            if not self._variables.bare_names and SURELY_A_VARIABLE.search(text):
                self.warnings.append(f"{place!r} is passed on as written; for a variable, write ${{NAME}}.")
            expanded[name] = self._variables.expand(text)
        return expanded

    def _table(self, key: str) -> dict[str, Any]:
        table = self._unread.pop(key, None) or {}
        if not isinstance(table, dict):
            raise CannotRun(f'{key} should be an object, such as {{"NAME": "value"}}')
        return table

    def _switch(self, key: str, default: bool) -> bool:
        value = self._unread.pop(key, default)
        if not isinstance(value, bool):
            raise CannotRun(f"{key} should be true or false, without quotes")
        return value

    def _warn_of(self, keys: list[str]) -> None:
        if keys:
            self.warnings.append(say_ignored(keys))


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
