"""What `eragate check` prints, and what it finds out about a modern server."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import click

from gateway.protocol.envelope import MODERN_VERSION, SERVER_INFO, envelope, split_meta
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.headers import InvalidAnnotation, find_mirrors
from gateway.protocol.jsonrpc import Fields, field, fields, required
from gateway.protocol.rounds import ABLE_CLIENT, next_cursor, pages
from gateway.settings.models import Settings
from gateway.telemetry.caption import printable
from gateway.upstream.probe import PROBE_SECONDS
from gateway.upstream.seam import Caller, Request, Upstream, ignore

LINE_CHARACTERS = 400


class _Line(NamedTuple):
    """A brief line is printed even without `--verbose`, under the lines that it belongs to."""

    text: str
    depth: int
    style: dict[str, Any]
    is_brief: bool


class CheckReport:
    """Collects findings of `eragate check`, and counts the problems."""

    def __init__(self) -> None:
        self.problems = 0
        self._lines: list[_Line] = []

    def heading(self, text: str) -> None:
        self.line(text, 0, bold=True)

    def line(self, text: str, depth: int = 1, is_brief: bool = False, **style: Any) -> None:
        self._lines.append(_Line(text, depth, style, is_brief))

    def problem(self, text: str, depth: int = 1) -> None:
        self.problems += 1
        self.line(f"Problem: {text}", depth, is_brief=True, fg="red")

    def warning(self, text: str, depth: int = 1) -> None:
        """Unlike a problem, a warning changes no exit status."""
        self.line(f"Warning: {text}", depth, is_brief=True, fg="yellow")

    def extend(self, other: "CheckReport") -> None:
        self.problems += other.problems
        self._lines += other._lines

    def print(self, everything: bool) -> None:
        """A server's control characters are spelled out, so that they cannot drive the terminal."""
        unprinted: list[_Line] = []
        for line in self._lines:
            unprinted = [*(above for above in unprinted if above.depth < line.depth), line]
            while unprinted and (everything or line.is_brief):
                text, depth, style, _ = unprinted.pop(0)
                click.secho(("  " * depth or "\n") + printable(text, LINE_CHARACTERS), **style)


CheckTools = Callable[[Fields, list[tuple[str, Fields]], Settings, CheckReport], None]


class Inspection:
    """Looks at one modern server. It only discovers and lists, and lets `UpstreamFault` through."""

    def __init__(
        self, server: Upstream, caller: Caller, settings: Settings, report: CheckReport, over_http: bool
    ) -> None:
        self._server = server
        self._caller = caller
        self._settings = settings
        self._report = report
        self._over_http = over_http

    async def run(self, check_tools: CheckTools) -> None:
        try:
            discovery = await self._ask("server/discover", {})
            offered = self._report_server(discovery)
            listed = await self._tools() if "tools" in offered else []
            tools = [(name, tool) for name, tool in listed if self._settings.tools.admits(name)]
            self._report.line(f"tools: {len(tools)}")
            if left_out := [name for name, _ in listed if not self._settings.tools.admits(name)]:
                self._report.line(f"left out by the tool filter: {', '.join(left_out)}")
            check_tools(discovery, [it for it in tools if self._is_usable(*it)], self._settings, self._report)
        except RpcError as problem:
            self._report.problem(str(problem))
            return
        for name in self._settings.shadow.tools if self._settings.shadow else ():
            if name not in dict(tools):
                self._report.problem(f"shadow.tools: the server lists no tool {name}")

    def _report_server(self, discovery: Fields) -> Fields:
        """Print who the server is, and give its capabilities."""
        with _reading("server/discover"):
            supported = field(discovery, "supportedVersions", list[str]) or []
            offered = field(discovery, "capabilities", Fields) or {}
            info = field(split_meta(discovery)[1], SERVER_INFO, Fields) or {}
            name, version = (field(info, key, str) or "unknown" for key in ("name", "version"))
        if MODERN_VERSION not in supported:
            versions = ", ".join(supported) or "no version"
            raise RpcError(
                INTERNAL_ERROR, f"The server does not support MCP {MODERN_VERSION}; it offers {versions}"
            )
        self._report.line(f"server: {name} {version}")
        self._report.line(f"offers: {', '.join(offered) or 'nothing'}")
        return offered

    def _is_usable(self, name: str, tool: Fields) -> bool:
        try:
            if self._over_http and "inputSchema" in tool:
                find_mirrors(tool["inputSchema"])
        except InvalidAnnotation as problem:
            self._report.line(name, 2, bold=True)
            self._report.problem(f"legacy clients are not shown this tool: {problem}", 3)
            return False
        return True

    async def _ask(self, method: str, params: Fields) -> Fields:
        request = Request(method, params, envelope(ABLE_CLIENT), self._caller)
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                response = await self._server.send(request, ignore)
        except TimeoutError:
            raise RpcError(INTERNAL_ERROR, f"No answer to {method} within {PROBE_SECONDS} s") from None
        if response.error and params == fields(cursor=""):
            return fields(tools=[])  # Some servers write an empty cursor for none.
        if refusal := response.error:
            raise RpcError(refusal.code, f"The server refused {method} ({refusal.code}): {refusal.message}")
        return response.result or {}

    async def _tools(self) -> list[tuple[str, Fields]]:
        limit = self._settings.limits.list_pages
        tools: list[tuple[str, Fields]] = []
        async for page in pages(partial(self._ask, "tools/list"), limit):
            with _reading("tools/list"):
                tools += [
                    (required(tool, "name", str), tool) for tool in required(page, "tools", list[Fields])
                ]
                is_whole = next_cursor(page) is None
        if not is_whole:
            raise RpcError(INTERNAL_ERROR, f"The tool list has more pages than limits.list_pages ({limit})")
        return tools


@contextmanager
def _reading(method: str) -> Iterator[None]:
    try:
        yield
    except RpcError as problem:
        raise RpcError(INTERNAL_ERROR, f"The server sent a malformed {method} result: {problem}") from None
