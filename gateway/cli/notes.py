"""`eragate notes`: the modern handler alone."""

from pathlib import Path

import click

from gateway.app.commands.event_loop import run
from gateway.app.commands.notes import NotesSettings, serve_notes
from gateway.app.notes_hosting import token_in
from gateway.settings.loading import load_settings
from gateway.settings.models import CannotRun, Settings
from gateway.telemetry.logs import configure_logging


@click.command("notes")
@click.option("--listen", metavar="HOST:PORT", help="Where to serve HTTP.  [default: 127.0.0.1:9000]")
@click.option("--stdio", is_flag=True, help="Serve standard input and output instead.")
@click.option("--db", metavar="FILE", help="The SQLite file, made if it is absent.  [default: in memory]")
@click.option("--config", metavar="FILE", type=Path, help="A TOML file with a [notes] table.")
@click.option("--token-env", metavar="VARIABLE", help="With --stdio: the variable with the caller's token.")
def command(
    listen: str | None, stdio: bool, db: str | None, config: Path | None, token_env: str | None
) -> None:
    """Run the notes handler alone. It speaks only 2026-07-28."""
    if stdio and listen:
        raise click.UsageError("Give either --listen or --stdio, not both")
    if token_env and not stdio:
        raise click.UsageError("--token-env goes with --stdio; over HTTP, each request carries a token")
    settings = Settings(**dict(load_settings(NotesSettings, config, {"listen": listen, "notes": {"db": db}})))
    if stdio and not token_env and (settings.notes.tokens_env or settings.auth.mode != "forward"):
        raise CannotRun("These settings ask callers for a token, so --stdio needs --token-env VARIABLE")
    configure_logging(settings.log)
    run(serve_notes(settings, stdio, token_env and token_in(token_env)))
