"""LEGACY: the life of `eragate stdio`: one client, until its input ends or a signal comes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Self

from msgspec.structs import replace

from adapters.legacy.app.sign_in import SigningInClient
from adapters.legacy.sessions import drain
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.settings import LegacySettings
from adapters.legacy.transports.stdio import StdioClient
from gateway.app.core import Core
from gateway.app.event_loop import first_of, signals
from gateway.ask.wrapper import how_people_are_asked, needs_page
from gateway.background import BackgroundTasks
from gateway.front.auth.gate import Gate
from gateway.front.entrance import fixed_entrance
from gateway.front.http import Refusal
from gateway.front.server import Front
from gateway.front.stdio import StandardStreams
from gateway.login.upstreams import for_one_person, sign_in_of
from gateway.settings.models import Address, CannotRun
from gateway.upstream.child import hurry_children

log = logging.getLogger("eragate")


class Host:
    """Watches the host's signals and streams while it is entered, and hurries the children once it has left.

    The official SDKs close the input, send SIGTERM after 2 s, and SIGKILL after 2 s more.
    """

    def __init__(self, lines: StandardStreams) -> None:
        self.has_signalled = asyncio.Event()
        """The host asks for a stop, but may still read answers."""
        self.has_left = asyncio.Event()
        """The host has signalled twice, signalled and closed the input, or closed both streams."""
        self.is_answered = asyncio.Event()
        """Set by the gateway once, after a signal, the host has had all its answers."""
        self._lines = lines
        self._signals = signals()
        self._watching = BackgroundTasks()

    async def __aenter__(self) -> Self:
        self._watching.spawn(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._watching.close()

    async def _watch(self) -> None:
        await first_of(self._until_it_insists(), self._lines.until_abandoned())
        self.has_left.set()
        await hurry_children()

    async def _until_it_insists(self) -> None:
        await self._signals.get()
        self.has_signalled.set()
        await first_of(self._signals.get(), self._lines.input_ended.wait(), self.is_answered.wait())


async def serve_one_client(
    settings: LegacySettings, headers: dict[str, str], sessions_of: Callable[[Core], Sessions]
) -> None:
    settings = _for_one_client(settings, headers)
    try:
        caller = replace(await Gate(settings).identify(headers), is_private=True)
    except Refusal as refusal:
        raise CannotRun(f"{refusal}. Give it with --header-env Authorization:VARIABLE") from None
    sign_ins = [*filter(None, map(sign_in_of, settings.upstreams.values()))]
    lines = StandardStreams(settings.limits.message_bytes)
    client = SigningInClient(lines, caller, sign_ins)
    # The pages are for a browser on this machine alone. Another class of settings would slow the launch.
    pages = Front(fixed_entrance(LegacySettings(listen=Address("127.0.0.1", 0))))
    async with (
        Host(lines) as host,
        client.attending(),
        Core(settings, lambda: pages.url, is_shared=False) as core,
        AsyncExitStack() as opened,
    ):
        for line in how_people_are_asked(settings, is_stdio=True):
            log.info("%s", line)
        if needs_page(settings) or (core.notes and settings.notes.export_folder):
            pages.add_pages(core.pages())
            opened.push_async_callback(pages.close)
            await pages.start()
            if core.notes:
                core.notes.base_url = pages.url
        sessions = sessions_of(core)
        serving = asyncio.create_task(client.serve(sessions))
        await first_of(
            asyncio.wait([serving]), host.has_left.wait(), _drain_at_signal(host, core, sessions, client)
        )
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def _drain_at_signal(host: Host, core: Core, sessions: Sessions, client: StdioClient) -> None:
    await host.has_signalled.wait()
    core.questions.stop_holding()
    runtime = sessions.runtime
    deadline = runtime.loop.time() + runtime.settings().limits.drain_seconds
    await drain.finish_calls(runtime, deadline)
    drain.fail_calls(runtime)
    await client.until_answered(deadline)
    host.is_answered.set()


def _for_one_client(settings: LegacySettings, headers: dict[str, str]) -> LegacySettings:
    """The settings without the store and the listeners' secrets, which are there for `serve`."""
    if not settings.upstreams and not settings.fronts_notes:
        raise CannotRun(
            "eragate stdio serves one server, and [servers] are for eragate serve: give --upstream URL"
        )
    has_token = "Authorization" in headers and settings.auth.mode == "forward"
    upstreams = {name: for_one_person(each, has_token) for name, each in settings.upstreams.items()}
    http = settings.http.model_copy(update={"tls_cert_file": None, "tls_key_file": None})
    auth = settings.auth.model_copy(update={"task_key_env": None})
    changed = {"upstreams": upstreams, "servers": {}, "store": None, "http": http, "auth": auth}
    return settings.model_copy(update=changed)
