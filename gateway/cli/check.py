"""`eragate check`: are the settings sound, what is each server, and what would each legacy version lose."""

from pathlib import Path

import click

from gateway.app.commands.check.report import CheckReport
from gateway.app.commands.check.run import check
from gateway.app.commands.event_loop import run
from gateway.app.commands.served_settings import read_served
from gateway.cli import flags
from gateway.settings.loading import upstream_flags
from gateway.settings.models import read_secret
from gateway.upstream.seam import Caller


@click.command("check", short_help="Check the settings and the servers.")
@flags.upstream
@flags.servers
@flags.lift
@flags.allow_anyone
@flags.allow_tool
@flags.deny_tool
@click.option("--config", metavar="FILE", type=Path, help="TOML settings.")
@click.option("--token-env", metavar="VARIABLE", help="The variable that holds a caller's bearer token.")
@click.option("--principal", metavar="NAME", help='Whom to call as, with identity = "header".')
@flags.server_command
def command(
    upstream: str | None,
    servers_file: str | None,
    lift: bool,
    allow_anyone: bool | None,
    allow_tool: tuple[str, ...],
    deny_tool: tuple[str, ...],
    config: Path | None,
    token_env: str | None,
    principal: str | None,
    server_command: tuple[str, ...],
) -> None:
    """Check the settings and the servers, and say what each legacy version loses.

    It calls no tool. Exit status: 0 if all is well, 1 if it found a problem, 2 if the settings need a fix.
    """
    given = {"servers_file": servers_file, "auth": {"allow_anyone": allow_anyone}}
    served = read_served(config, given | upstream_flags(upstream, server_command), lift)
    served = served._replace(settings=flags.with_tools(served.settings, allow_tool, deny_tool))
    token = read_secret(token_env)
    caller = Caller(token and f"Bearer {token.removeprefix('Bearer ')}", principal, is_private=True)
    report = CheckReport()
    run(check(served, caller, report))
    report.conclude()
    raise SystemExit(1 if report.problems else 0)
