"""`eragate serve`: the gateway."""

from pathlib import Path

import click

from gateway.app.commands.event_loop import run
from gateway.app.commands.serve.run import serve
from gateway.app.commands.served_settings import read_served
from gateway.cli import flags
from gateway.settings.loading import upstream_flags
from gateway.telemetry.logs import configure_logging


@click.command("serve")
@flags.upstream
@flags.servers
@click.option("--config", metavar="FILE", type=Path, help="TOML settings. SIGHUP reads them again.")
@click.option("--listen", metavar="HOST:PORT", help="Where to serve HTTP.  [default: 127.0.0.1:8080]")
@click.option("--listen-ws", metavar="HOST:PORT", help="Where to serve WebSocket.")
@click.option("--admin", metavar="HOST:PORT", help="Where to serve the status page and the metrics.")
@click.option("--store", metavar="FILE|redis://...", help="Keep sessions in SQLite, or in Redis.")
@click.option("--workers", metavar="N", type=int, help="Processes on the one port. Needs --store.")
@flags.trace
@flags.ask
@flags.lift
@flags.record
@flags.server_command
def command(
    upstream: str | None,
    config: Path | None,
    trace: str | None,
    ask: str | None,
    lift: bool,
    server_command: tuple[str, ...],
    **keys: object,
) -> None:
    """Serve clients of both eras on one URL."""
    given = keys | {"ask": {"mode": ask}, "log": {"trace": trace}} | upstream_flags(upstream, server_command)
    served = read_served(config, given, lift)
    configure_logging(served.settings.log)
    run(serve(served, lambda: read_served(config, given, lift)))
