"""The life of `eragate serve`: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import logging
from collections.abc import Callable

from gateway.app.commands.event_loop import STOP_SIGNALS, first_of, signals, until_stop_signal
from gateway.app.commands.serve.held_sessions import refuse_held_sessions
from gateway.app.commands.serve.supervisor import Supervisor
from gateway.app.commands.served_settings import Served
from gateway.app.gateway import Gateway
from gateway.front.auth.sites import MCP_PATH, mount_path
from gateway.settings.models import CannotRun

log = logging.getLogger("eragate")


async def serve(served: Served, read_again: Callable[[], Served]) -> None:
    served.log()
    settings = served.settings
    await refuse_held_sessions(settings)
    received = signals()
    gateway = Supervisor(settings) if settings.workers > 1 else Gateway(settings)
    async with gateway:
        if gateway.admin_url:
            log.info("admin on %s", gateway.admin_url)
        mounts = list(settings.mounts())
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
