"""`eragate serve`: the gateway."""

from pathlib import Path

import click

from gateway.app.commands.event_loop import run
from gateway.app.commands.serve.run import serve
from gateway.app.commands.served_settings import Served, read_served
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
@flags.allow_anyone
@flags.allow_tool
@flags.deny_tool
@flags.server_command
def command(
    upstream: str | None,
    config: Path | None,
    trace: str | None,
    ask: str | None,
    lift: bool,
    allow_anyone: bool | None,
    allow_tool: tuple[str, ...],
    deny_tool: tuple[str, ...],
    server_command: tuple[str, ...],
    **keys: object,
) -> None:
    """Serve clients of both eras on one URL."""
    given = keys | upstream_flags(upstream, server_command)
    given |= {"ask": {"mode": ask}, "log": {"trace": trace}, "auth": {"allow_anyone": allow_anyone}}

    def read() -> Served:
        served = read_served(config, given, lift)
        return served._replace(settings=flags.with_tools(served.settings, allow_tool, deny_tool))

    served = read()
    configure_logging(served.settings.log)
    run(serve(served, read))
