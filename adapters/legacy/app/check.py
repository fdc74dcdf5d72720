"""LEGACY: what `eragate check` says of old servers, and of what old clients lose."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from adapters.legacy.app.server import LegacyServer
from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.lift.shapes import losses
from adapters.legacy.reshape.handshake import initialize_result
from adapters.legacy.reshape.losses import of_calls, of_tool
from adapters.legacy.reshape.payloads import EMPTY_LIST, UNREADABLE, objects
from adapters.legacy.reshape.roots import RootsPolicy, ScopeArgument
from adapters.legacy.reshape.versions import MCP_2025_11_25, REVISIONS
from adapters.legacy.servers.link import own_request
from adapters.legacy.settings import LegacySettings
from gateway.app.inspection import CheckReport
from gateway.app.mounts.members import Member
from gateway.app.several_processes import why_not_held
from gateway.protocol.envelope import MODERN_VERSION, envelope
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields
from gateway.protocol.rounds import ABLE_CLIENT, pages
from gateway.settings.models import matches
from gateway.upstream.probe import PROBE_SECONDS
from gateway.upstream.seam import Caller, Request, UpstreamFault


def check_tools(
    discovery: Fields, tools: list[tuple[str, Fields]], settings: LegacySettings, report: CheckReport
) -> None:
    initialize_result(discovery, MCP_2025_11_25, settings.legacy.deny_extensions)  # It may be malformed.
    policy = RootsPolicy(settings.roots)
    filled = {name: _report_tool(name, tool, policy, report) for name, tool in tools}
    for rule in settings.roots.arguments:
        if not any(
            argument == rule.argument and matches(name, rule.tools) for name, argument in filled.items()
        ):
            wanted = f"{', '.join(rule.tools)} has a string argument {rule.argument}"
            report.problem(f"roots.arguments: no tool that matches {wanted}")


def _report_tool(name: str, tool: Fields, policy: RootsPolicy, report: CheckReport) -> str | None:
    """Print what each version loses of a tool. Gives the argument that roots fill, if there is one."""
    report.line(name, 2, bold=True)
    argument = None
    try:
        if argument := policy.argument_for(name, tool):
            _report_argument(argument, report)
        changes = {version: of_tool(tool, version) for version in reversed(REVISIONS)}
    except RpcError as problem:
        report.problem(str(problem), 3)
    else:
        for version, changed in changes.items():
            if changed:
                report.line(f"{version}  {'; '.join(changed)}", 3)
        if not any(changes.values()):
            report.line("unchanged in every version", 3)
    return argument.name if argument else None


def _report_argument(argument: ScopeArgument, report: CheckReport) -> None:
    source = "all roots" if argument.as_array else "roots"
    report.line(f"{argument.name} is filled from {source}{', as a path' * argument.as_path}", 3)
    if form := argument.likely_form:
        given, wanted = ("a path", "a URI") if argument.as_path else ("a file:// URI", "a path")
        advice = f'If so, set form = "{form}" in roots.arguments'
        report.warning(f"{argument.name} gets {given}, but seems to want {wanted}. {advice}", 3)


def check_calls(report: CheckReport) -> None:
    """Print the table of what each legacy version makes of a call's results and questions."""
    rows: dict[str, list[str]] = defaultdict(list)
    for version in REVISIONS:
        rows[""].append(version)
        for feature, fate in of_calls(version):
            rows[feature].append(fate)
    report.heading("What a call may return or ask, which no list reveals")
    width = max(map(len, rows))
    for feature, cells in rows.items():
        report.line(
            "  ".join([feature.ljust(width), *(cell.ljust(len(MCP_2025_11_25)) for cell in cells)]).rstrip()
        )


async def check_server(member: Member, settings: LegacySettings, caller: Caller, report: CheckReport) -> bool:
    """A wrong path refuses the probe just as a legacy server does, so only a session proves one."""
    old = member.server.old
    assert isinstance(old, LegacyServer)
    try:
        session = await old.try_session(caller)
    except (UpstreamFault, RpcError) as problem:
        if isinstance(problem, UpstreamFault) and problem.status in (None, 401, 403):
            raise
        report.problem(f"It takes no legacy session: {problem}")
        if member.era == "legacy":
            report.line(f'upstreams.{member.name}.era is "legacy".', is_brief=True)
        else:
            report.line("Nor does it answer server/discover.", is_brief=True)
        if member.server.url:
            report.line("The url must be an MCP endpoint, whose path is often /mcp or /sse.", is_brief=True)
        return False
    report.line(f"era: legacy, up to {session.version}")
    report.line("Legacy clients are relayed to it, with their messages unchanged.")
    if member.server.command:
        report.line(f"Each session gets a child process, up to limits.children ({settings.limits.children}).")
        if settings.roots.allow is None:
            report.line("Under serve it is told of no roots, as roots.allow is not set.")
    elif session.remote.is_held:
        report.line("It speaks HTTP+SSE, so each session keeps a connection to it open.")
    if session.remote.is_held and (reason := why_not_held(settings)):
        report.problem(f"upstreams.{member.name}: {reason}")
    await _report_lifting(member, settings.upstreams[member.name].lift, settings, caller, report)
    if member.era == "modern":
        report.problem(f'upstreams.{member.name}.era is "modern", but the server is legacy')
    return True


async def _report_lifting(
    member: Member, is_on: bool, settings: LegacySettings, caller: Caller, report: CheckReport
) -> None:
    """Print what lifted clients lose. The server is asked for its tools only if lifting is on."""
    if not is_on:
        report.line(f"It serves no {MODERN_VERSION} client. Set lift = true, or give --lift, and it will.")
        return
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            greeting, tools = await _greeting_and_tools(member, settings, caller)
    except (UpstreamFault, TimeoutError) as fault:
        report.problem(f"It cannot be lifted: {str(fault) or f'no answer within {PROBE_SECONDS} s'}")
        return
    report.line(f"{MODERN_VERSION} clients are lifted: the gateway translates for them. They lose:")
    for loss in losses(greeting, tools, member.server.command is not None):
        report.line(loss, 2)


async def _greeting_and_tools(
    member: Member, settings: LegacySettings, caller: Caller
) -> tuple[Fields, list[Fields]]:
    async def fetch(params: Fields) -> Fields:
        return (await session.request(caller, own_request("tools/list", params))).result or {}

    old = member.server.old
    assert isinstance(old, LegacyServer)
    pool = SessionPool(old.link, None, 1, PROBE_SECONDS)
    tools: list[Fields] = []
    try:
        with pool.lend(Request("tools/list", {}, envelope(ABLE_CLIENT), caller)) as session:
            await session.until_open()
            with suppress(*UNREADABLE):
                async for page in pages(fetch, settings.limits.list_pages):
                    tools += objects(page.get("tools", EMPTY_LIST))
            return session.greeting, tools
    finally:
        await pool.close()
