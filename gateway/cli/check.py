"""`eragate check`: are the settings sound, what is each server, and what would each legacy version lose."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import click

from gateway.app.adapter import installed
from gateway.app.core import Core
from gateway.app.event_loop import run
from gateway.app.inspection import CheckReport, Inspection
from gateway.app.mounts.members import Member
from gateway.app.mounts.server import Server
from gateway.app.mounts.sides import tool_rows
from gateway.app.several_processes import check_sharing
from gateway.ask.wrapper import how_people_are_asked
from gateway.cli import flags
from gateway.front.auth.sites import MCP_PATH, mount_path, public_base, refuse_lending
from gateway.login.sign_in import for_check
from gateway.protocol.faults import Fault
from gateway.settings.client_files.writing import CLIENTS, write_entries
from gateway.settings.loading import Served, read_served, upstream_flags
from gateway.settings.models import Address, CannotRun, Log, Settings, read_secret
from gateway.store.base import StoreError
from gateway.store.opening import open_store
from gateway.store.shared import StoreRefused
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller, Challenge, NotSent, UpstreamFault


@click.command("check", short_help="Check the settings and the servers.")
@flags.upstream
@flags.era
@flags.servers
@flags.lift
@flags.allow_anyone
@flags.allow_tool
@flags.deny_tool
@click.option("--config", metavar="FILE", type=Path, help="TOML settings.")
@click.option("--token-env", metavar="VARIABLE", help="The variable that holds a caller's bearer token.")
@click.option("--principal", metavar="NAME", help='Whom to call as, with identity = "header".')
@click.option(
    "--entries", type=click.Choice(CLIENTS), help="Only print the mounts as this client's settings."
)
@click.option("--listen", metavar="HOST:PORT", help="Where serve listens, for --entries.")
@click.option("--verbose", is_flag=True, help="Also print each server and tool, and what old versions lose.")
@flags.server_command
def command(
    upstream: str | None,
    era: str | None,
    servers_file: str | None,
    lift: bool,
    allow_anyone: bool | None,
    allow_tool: tuple[str, ...],
    deny_tool: tuple[str, ...],
    config: Path | None,
    token_env: str | None,
    principal: str | None,
    entries: str | None,
    listen: str | None,
    verbose: bool,
    server_command: tuple[str, ...],
) -> None:
    """Check the settings and the servers.

    It calls no tool. Exit status: 0 if all is well, 1 if it found a problem, 2 if the settings need a fix.
    """
    given = {"servers_file": servers_file, "listen": listen, "auth": {"allow_anyone": allow_anyone}}
    served = read_served(
        installed().settings, config, given | upstream_flags(upstream, server_command, era), lift
    )
    served = served._replace(settings=flags.with_tools(served.settings, allow_tool, deny_tool))
    if entries:
        served.log()
        with_token = served.settings.auth.mode == "tokens"
        click.echo(write_entries(entries, _mount_urls(served.settings), with_token), nl=False)
        raise SystemExit(1 if served.failed else 0)
    token = read_secret(token_env)
    caller = Caller(token and f"Bearer {token.removeprefix('Bearer ')}", principal, is_private=True)
    report = CheckReport()
    run(check(served, caller, report))
    report.print(everything=False)
    if verbose:
        report.print(everything=True)
    click.secho(f"\n{report.problems or 'No'} problem{'' if report.problems == 1 else 's'} found.", bold=True)
    raise SystemExit(1 if report.problems else 0)


log = logging.getLogger("eragate")

START_SECONDS = 60
"""How long a command gets to show its era, which may take a download."""
SIDE_BY_SIDE = 8
"""How many servers are checked at once. More commands would starve each other of `START_SECONDS`."""

_NEXT_STEP = {
    "modern": "nothing: clients of both eras are served",
    "legacy": "to serve 2026-07-28 clients too, give --lift or port it",
    None: "mend the problem below",
}


async def check(served: Served, caller: Caller, report: CheckReport) -> None:
    settings = served.settings
    check_sharing(settings)
    refuse_lending(settings)
    core = _unstarted_core(settings) if settings.mounts() or not served.failed else None
    mounts, turns = settings.mounts(), asyncio.Semaphore(SIDE_BY_SIDE)
    parts = {name: CheckReport() for name in mounts}

    async def check_mount(name: str) -> dict[str, str | None]:
        assert core
        async with turns:
            return await _check_mount(name, mounts[name], core, caller, parts[name])

    try:
        _report_settings(served, report)
        await _check_store(settings, report)
        eras = dict(zip(mounts, await asyncio.gather(*map(check_mount, mounts)), strict=True))
    finally:
        if core and core.notes:
            await core.notes.close()
    for part in parts.values():
        report.extend(part)
    if core and any("modern" in each.values() for each in eras.values()):
        core.adapter.check_calls(report)
    _print_eras(eras, served)


def _mount_urls(settings: Settings) -> dict[str, str]:
    """By a name for each mount, the URL at which clients reach it."""
    host, port = settings.listen
    address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    base = public_base(settings) or f"{'https' if settings.http.tls_cert_file else 'http'}://{address}"
    unnamed = "eragate"
    while unnamed in settings.servers:
        unnamed += "_"
    return {name or unnamed: base + mount_path(name) + MCP_PATH for name in settings.mounts()}


def _unstarted_core(settings: Settings) -> Core:
    """Building one reads every secret, certificate and pattern. A check makes and touches no file."""
    notes = {"notes": settings.notes.model_copy(update={"db": None})} if settings.fronts_notes else {}
    return Core(settings.model_copy(update={**notes, "log": Log(), "record": None}), str)


def _print_eras(eras: dict[str, dict[str, str | None]], served: Served) -> None:
    rows = [("server", "path", "era", "to do")]
    for mount, upstreams in eras.items():
        for name, era in upstreams.items():
            is_migrating = era == "legacy" and "modern" in upstreams.values()
            step = "move its weight to the modern upstream" if is_migrating else _NEXT_STEP[era]
            if era == "legacy" and not is_migrating and served.settings.mounts()[mount].upstreams[name].lift:
                step = "nothing: it is lifted, so clients of both eras are served"
            label = name if mount in ("", name) else f"{mount}.{name}"
            rows.append((label, mount_path(mount) + MCP_PATH, era or "unknown", step))
    rows += [(name, "", "not served", "mend the problem below") for name in served.failed]
    rows += [(name, "", "skipped", reason) for name, reason in served.skipped.items()]
    table = CheckReport()
    table.heading("Servers")
    _report_table(rows, table)
    table.print(everything=True)


async def _check_mount(
    mount: str, settings: Settings, core: Core, caller: Caller, report: CheckReport
) -> dict[str, str | None]:
    """Check one mount, and give the era of each of its upstreams, if that could be found."""
    if not settings.upstreams:
        return {"notes": await _check_notes(core, settings, report)}
    eras = {
        name: await _check_upstream(mount, name, settings, core, caller, report)
        for name in settings.upstreams
    }
    for era in ("modern", "legacy"):
        if [*eras.values()].count(era) > 1:
            report.problem(f"Both upstreams are {era}; a mount takes at most one of each era")
    if set(eras.values()) == {"legacy", "modern"}:
        await _report_tools(mount, settings, eras, core, caller, report)
    if settings.shadow and eras[settings.shadow.upstream] == "legacy":
        report.problem("shadow.upstream must be the modern server")
    if settings.auth.mode == "forward" and any(rule.principal is not None for rule in settings.rules):
        report.problem('rules: principal never matches, as auth.mode = "forward" verifies nobody')
    return eras


async def _report_tools(
    mount: str,
    settings: Settings,
    eras: dict[str, str | None],
    core: Core,
    caller: Caller,
    report: CheckReport,
) -> None:
    report.heading(f"Tools on {mount_path(mount)}{MCP_PATH}")
    members = [
        Member(name, Server(for_check(it, caller), settings, mount, core.process), cast(Era, eras[name]))
        for name, it in settings.upstreams.items()
    ]
    try:
        _report_table(await tool_rows(settings, members, caller), report)
    except Fault as fault:
        report.problem(str(fault))


def _report_table(rows: Sequence[tuple[str, ...]], report: CheckReport) -> None:
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for row in rows:
        report.line("  ".join([*map(str.ljust, row, widths), row[-1]]), is_brief=True)


def _report_settings(served: Served, report: CheckReport) -> None:
    settings = served.settings
    report.heading("Settings")
    report.line(f"valid; auth.mode is {settings.auth.mode}")
    if settings.auth.mode == "jwt":
        report.line("The issuer is not contacted here. A running gateway reads its keys at the first token.")
    for line in how_people_are_asked(settings):
        report.line(line)
    for warning in served.warnings:
        report.warning(warning)
    for name, reason in served.failed.items():
        report.problem(f"server {name!r} cannot be served: {reason}")


async def _check_store(settings: Settings, report: CheckReport) -> None:
    if not settings.store:
        return
    if "://" not in settings.store:  # Opening a file would make it.
        report.line("The store is not opened here. A running gateway's /readyz says whether it works.")
        return
    from gateway.store.redis import RedisStore

    store = open_store(settings, lambda: settings.limits)
    assert isinstance(store, RedisStore)
    try:
        await store.check()
        report.line("Redis meets the store's requirements")
    except (CannotRun, StoreRefused) as problem:
        report.problem(str(problem))
    except StoreError as outage:
        report.warning(f"{outage}, so Redis is not checked. serve stays unready until it answers")


async def _check_notes(core: Core, settings: Settings, report: CheckReport) -> str:
    report.heading("The notes handler, as no upstream is given")
    report.line("era: modern")
    report.line("identity: a verified principal that [notes] knows, or else the caller's token")
    caller = Caller(principal=next(iter(settings.notes.tokens_env), None))
    assert core.notes
    await Inspection(core.notes, caller, settings, report, over_http=False).run(core.adapter.check_tools)
    return "modern"


async def _check_upstream(
    mount: str, name: str, settings: Settings, core: Core, caller: Caller, report: CheckReport
) -> str | None:
    upstream = settings.upstreams[name]
    report.heading(f"Upstream {name}{mount and f' on {mount_path(mount)}{MCP_PATH}'}: {upstream.location}")
    server = Server(for_check(upstream, caller), settings, mount, core.process)
    report.line(f"identity: {server.identity}")
    if server.sign_in and not upstream.login:
        report.line("serve uses that sign-in only if the upstream has login = true.", is_brief=True)
    is_modern = False
    try:
        if upstream.era == "legacy" or await _probe(server, caller) == "legacy":
            member = Member(name, server, upstream.era)
            return "legacy" if await core.adapter.check_server(member, settings, caller, report) else None
        is_modern = True
        report.line("era: modern")
        await Inspection(server.bare, caller, settings, report, over_http=bool(upstream.url)).run(
            core.adapter.check_tools
        )
        return "modern"
    except Challenge as challenge:
        advice = "Give a token that it accepts with --token-env VARIABLE, or run eragate login URL"
        report.problem(f"{challenge}. {advice}")
        advice = "For serve, give the upstream token_env or login = true, unless clients send a token."
        report.line(advice, is_brief=True)
    except UpstreamFault as fault:
        report.problem(str(fault))
    finally:
        await server.close()
    # The upstream of a modern child has logged its last words already.
    if server.old and not is_modern and (last_words := server.old.last_words):
        log.warning("The end of the standard error of %s:\n%s", mount or name, last_words)
    return None


async def _probe(server: Server, caller: Caller) -> str:
    try:
        async with asyncio.timeout(START_SECONDS):
            return await server.probe(caller)
    except TimeoutError:
        hint = ". The command may not speak stdio: if it serves HTTP, give its URL" if server.command else ""
        raise NotSent(f"The server answered nothing within {START_SECONDS} s{hint}") from None
