"""`eragate serve`: the gateway."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import click

from gateway.app.adapter import installed
from gateway.app.event_loop import STOP_SIGNALS, first_of, run, signals, until_stop_signal
from gateway.app.gateway import Gateway
from gateway.app.supervisor import Supervisor
from gateway.ask.wrapper import how_people_are_asked
from gateway.cli import flags
from gateway.front.auth.sites import MCP_PATH, mount_path
from gateway.settings.loading import Served, read_served, upstream_flags
from gateway.settings.models import CannotRun
from gateway.telemetry.logs import configure_logging


@click.command("serve")
@flags.upstream
@flags.era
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
    era: str | None,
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
    given = keys | upstream_flags(upstream, server_command, era)
    given |= {"ask": {"mode": ask}, "log": {"trace": trace}, "auth": {"allow_anyone": allow_anyone}}

    def read() -> Served:
        served = read_served(installed().settings, config, given, lift)
        return served._replace(settings=flags.with_tools(served.settings, allow_tool, deny_tool))

    served = read()
    configure_logging(served.settings.log)
    run(serve(served, read))


log = logging.getLogger("eragate")


async def serve(served: Served, read_again: Callable[[], Served]) -> None:
    served.log()
    settings = served.settings
    await installed().check_sharing(settings)
    received = signals()
    gateway = Supervisor(settings) if settings.workers > 1 else Gateway(settings)
    async with gateway:
        if gateway.admin_url:
            log.info("admin on %s", gateway.admin_url)
        mounts = list(settings.mounts())
        for line in how_people_are_asked(settings):
            log.info("%s", line)
        _announce(gateway, mounts)
        while await received.get() not in STOP_SIGNALS:
            try:
                wanted = await asyncio.to_thread(read_again)
                wanted.check_follows(served)
                await gateway.reload(wanted.settings)
            except CannotRun as problem:
                log.error("The reload is refused, and the old settings stay: %s", problem)
                await gateway.note_refused_reload(str(problem))
            else:
                served = wanted
                served.log()
                earlier, mounts = mounts, list(served.settings.mounts())
                _announce(gateway, [name for name in mounts if name not in earlier])
                for name in earlier:
                    if name not in mounts:
                        log.info("no longer serving %s", mount_path(name) + MCP_PATH)
                log.info("Reloaded the settings")
        log.info("Draining; another signal stops at once")
        await first_of(gateway.drain(), until_stop_signal(received))


def _announce(gateway: Gateway | Supervisor, mounts: list[str]) -> None:
    for name in mounts:
        if gateway.ws_url:
            log.info("listening on %s%s", gateway.ws_url, name and mount_path(name) + MCP_PATH)
        log.info("listening on %s", gateway.url.removesuffix(MCP_PATH) + mount_path(name) + MCP_PATH)
