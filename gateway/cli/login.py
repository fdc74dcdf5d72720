"""`eragate login`: sign in to a server, for the other commands to use."""

from pathlib import Path
from typing import Any

import click

from gateway.app.event_loop import run
from gateway.cli import flags
from gateway.login.visit import sign_in_at_terminal


@click.command("login", short_help="Sign in to a server that wants OAuth.")
@click.argument("url")
@click.option("--config", metavar="FILE", type=Path, help="TOML settings with an upstream at this URL.")
@flags.header
@flags.header_env
@flags.oauth
@click.option("--no-browser", is_flag=True, help="Only print the link.")
def command(
    url: str,
    config: Path | None,
    header: tuple[str, ...],
    header_env: tuple[str, ...],
    no_browser: bool,
    **oauth: Any,
) -> None:
    """Sign in to the server at URL. stdio, check and compare then use that sign-in."""
    upstream = flags.with_headers(
        flags.upstream_at(url, config, oauth), flags.read_headers(header, header_env)
    )
    run(sign_in_at_terminal(upstream, opens_browser=not no_browser))
    click.echo("Signed in.")
