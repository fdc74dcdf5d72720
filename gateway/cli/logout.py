"""`eragate logout`: forget a sign-in, and have its issuer revoke it."""

from pathlib import Path

import click

from gateway.cli import flags
from gateway.login import SignInFailed
from gateway.login.record import SignInKeeper


@click.command("logout", short_help="Forget the sign-in to a server.")
@click.argument("url")
@click.option("--config", metavar="FILE", type=Path, help="TOML settings with an upstream at this URL.")
@flags.header
@flags.header_env
def command(url: str, config: Path | None, header: tuple[str, ...], header_env: tuple[str, ...]) -> None:
    """Forget the sign-in to the server at URL, and ask its issuer to revoke it."""
    headers = flags.read_headers(header, header_env)
    keeper = SignInKeeper(flags.with_headers(flags.upstream_at(url, config, {}), headers))
    if not keeper.file.path.exists():
        return click.echo("There is no sign-in for this URL.")
    try:
        outcome = "The issuer has revoked the tokens." if keeper.forget() else "No tokens were revoked."
    except SignInFailed as problem:
        if keeper.file.path.exists():
            raise
        outcome = f"The tokens could not be revoked: {problem}"
    return click.echo(f"Signed out. {outcome}")
