"""The output of `eragate check`."""

import asyncio
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import click

from adapters.legacy.reshape import handshake, losses
from adapters.legacy.reshape.payloads import NULL, UNREADABLE, malformed, objects
from adapters.legacy.reshape.roots import RootsPolicy
from adapters.legacy.reshape.scope_arguments import ScopeArgument
from adapters.legacy.reshape.versions import MCP_2025_11_25, REVISIONS
from adapters.legacy.settings import LegacySettings
from gateway.compare.caption import printable
from gateway.protocol.envelope import envelope
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, fields, load, required
from gateway.protocol.pages import next_cursor, pages
from gateway.protocol.params import InvalidAnnotation, find_mirrors
from gateway.upstream.probe import PROBE_SECONDS
from gateway.upstream.seam import Caller, Request, Upstream, ignore

LINE_CHARACTERS = 400


class CheckReport:
    """Prints the findings of `eragate check` as they come, and counts the problems."""

    def __init__(self) -> None:
        self.problems = 0

    def heading(self, text: str) -> None:
        click.echo()
        self.line(text, 0, bold=True)

    def line(self, text: str, depth: int = 1, **style: Any) -> None:
        """A server's control characters are spelled out, so that they cannot drive the terminal."""
        click.secho("  " * depth + printable(text, LINE_CHARACTERS), **style)

    def problem(self, text: str, depth: int = 1) -> None:
        self.problems += 1
        self.line(f"Problem: {text}", depth, fg="red")

    def warning(self, text: str, depth: int = 1) -> None:
        """Unlike a problem, a warning changes no exit status."""
        self.line(f"Warning: {text}", depth, fg="yellow")

    def conclude(self) -> None:
        self.heading(f"{self.problems or 'No'} problem{'' if self.problems == 1 else 's'} found.")


class Inspection:
    """Looks at one modern server. It only discovers and lists, and lets `UpstreamFault` through."""

    def __init__(
        self, server: Upstream, caller: Caller, settings: LegacySettings, report: CheckReport, over_http: bool
    ) -> None:
        self._server = server
        self._caller = caller
        self._settings = settings
        self._report = report
        self._over_http = over_http
        self._policy = RootsPolicy(settings.roots)

    async def run(self) -> None:
        try:
            discovery = await self._ask("server/discover", {})
            result = handshake.initialize_result(
                discovery, MCP_2025_11_25, self._settings.legacy.deny_extensions
            )
            info, offered = load(result["serverInfo"]), load(result["capabilities"])
            self._report.line(f"server: {info['name']} {info['version']}")
            self._report.line(f"offers: {', '.join(offered) or 'nothing'}")
            tools = await self._tools() if "tools" in offered else []
        except RpcError as problem:
            self._report.problem(str(problem))
            return
        left_out = [name for name, _ in tools if not self._settings.tools.admits(name)]
        tools = [(name, tool) for name, tool in tools if name not in left_out]
        self._report.line(f"tools: {len(tools)}")
        if left_out:
            self._report.line(f"left out by the tool filter: {', '.join(left_out)}")
        filled = {name: self._report_tool(name, tool) for name, tool in tools}
        for rule in self._settings.roots.arguments:
            names = [name for name, argument in filled.items() if argument == rule.argument]
            if not any(fnmatchcase(name, glob) for glob in rule.tools for name in names):
                wanted = f"{', '.join(rule.tools)} has a string argument {rule.argument}"
                self._report.problem(f"roots.arguments: no tool that matches {wanted}")
        for name in self._settings.shadow.tools if self._settings.shadow else ():
            if name not in filled:
                self._report.problem(f"shadow.tools: the server lists no tool {name}")

    async def _ask(self, method: str, params: Fields) -> Fields:
        request = Request(method, params, envelope(losses.ABLE_CLIENT), self._caller)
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
            try:
                tools += [(required(tool, "name", str), tool) for tool in objects(page.get("tools", NULL))]
                is_whole = next_cursor(page) is None
            except UNREADABLE as problem:
                raise malformed("tools/list result", problem) from None
        if not is_whole:
            raise RpcError(INTERNAL_ERROR, f"The tool list has more pages than limits.list_pages ({limit})")
        return tools

    def _report_tool(self, name: str, tool: Fields) -> str | None:
        """Print what each version loses of a tool. Gives the argument that roots fill, if there is one."""
        report, argument = self._report, None
        report.line(name, 2, bold=True)
        try:
            if self._over_http and "inputSchema" in tool:
                find_mirrors(tool["inputSchema"])
            if argument := self._policy.argument_for(name, tool):
                self._report_argument(argument)
            changes = {version: losses.of_tool(tool, version) for version in reversed(REVISIONS)}
        except InvalidAnnotation as problem:
            report.problem(f"legacy clients are not shown this tool: {problem}", 3)
        except RpcError as problem:
            report.problem(str(problem), 3)
        else:
            for version, changed in changes.items():
                if changed:
                    report.line(f"{version}  {'; '.join(changed)}", 3)
            if not any(changes.values()):
                report.line("unchanged in every version", 3)
        return argument.name if argument else None

    def _report_argument(self, argument: ScopeArgument) -> None:
        source = "all roots" if argument.as_array else "roots"
        self._report.line(f"{argument.name} is filled from {source}{', as a path' * argument.as_path}", 3)
        if form := argument.likely_form:
            given, wanted = ("a path", "a URI") if argument.as_path else ("a file:// URI", "a path")
            advice = f'If so, set form = "{form}" in roots.arguments'
            self._report.warning(f"{argument.name} gets {given}, but seems to want {wanted}. {advice}", 3)


def report_calls(report: CheckReport) -> None:
    """Print the table of what each legacy version makes of a call's results and questions."""
    rows: dict[str, list[str]] = defaultdict(list)
    for version in REVISIONS:
        rows[""].append(version)
        for feature, fate in losses.of_calls(version):
            rows[feature].append(fate)
    report.heading("What a call may return or ask, which no list reveals")
    width = max(map(len, rows))
    for feature, cells in rows.items():
        report.line(
            "  ".join([feature.ljust(width), *(cell.ljust(len(MCP_2025_11_25)) for cell in cells)]).rstrip()
        )
