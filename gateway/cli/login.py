"""`eragate login`: sign in to a server, for the other commands to use."""

from pathlib import Path
from typing import Any

import click

from gateway.app.event_loop import run
from gateway.cli import flags
from gateway.login.terminal import sign_in_at_terminal


@click.command("login", short_help="Sign in to a server that wants OAuth.")
@click.argument("url")
@click.option("--config", metavar="FILE", type=Path, help="TOML settings with an upstream at this URL.")
@flags.oauth
@click.option("--no-browser", is_flag=True, help="Only print the link.")
def command(url: str, config: Path | None, no_browser: bool, **oauth: Any) -> None:
    """Sign in to the server at URL. stdio, check and compare then use that sign-in."""
    run(sign_in_at_terminal(flags.upstream_at(url, config, oauth), opens_browser=not no_browser))
    click.echo("Signed in.")
