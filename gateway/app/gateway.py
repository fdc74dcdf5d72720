"""A whole gateway in one process: the core, with its listeners around it."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from gateway.app.core import Core, keep_fixed
from gateway.app.generation import Generation
from gateway.app.several_processes import check_sharing
from gateway.background import until
from gateway.front.auth.sites import MCP_PATH, refuse_lending
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front, serve_admin, warn_if_exposed
from gateway.front.tapped import TappedClient
from gateway.settings.models import Settings
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.report import Client
from gateway.telemetry.taps import Tap
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

_BUSY = 0.1
"""Past this part of any limit, tokens are proved, so that callers at one address get shares of their own."""
_LAST_ANSWERS_SECONDS = 1
_QUIET_SECONDS = 1
"""A proxy cannot repeat a POST that it sent on a connection just as we closed it, so wait for a lull."""


class Gateway:
    """A whole gateway, which listens while it is entered. Leaving cuts off what is open, so `drain` first."""

    def __init__(self, settings: Settings, taps: Sequence[Tap] = ()) -> None:
        check_sharing(settings)
        refuse_lending(settings)
        self.url = ""
        self.ws_url: str | None = None
        self.admin_url: str | None = None
        self.front: Front = Front(lambda: self.core.generation.entrance, self._is_proved)
        self.core: Core = Core(settings, lambda: self.front.base_url, taps=taps)
        core = self.core
        self.front.refused = core.note_refusal
        self._opened = AsyncExitStack()
        self._modern = ModernEndpoint(self.front, self._choose_modern, core.reports.add)
        self._modern.is_ported = lambda caller: core.generation.mounts[caller.mount].is_ported(caller)
        core.adapter.add_routes(self.front, self._modern, MCP_PATH)
        self._is_draining = False
        self.front.readiness_checks += [lambda: "draining" if self._is_draining else None, core.store.problem]
        self.front.add_pages(core.pages())

    async def __aenter__(self) -> Self:
        core, settings = self.core, self.core.generation.settings
        async with AsyncExitStack() as opened:
            await opened.enter_async_context(core)
            if settings.admin:
                from gateway.migration.status import status_routes

                routes = [*self.measure().routes(), *status_routes(self._snapshots)]
                admin = await serve_admin(settings.admin, routes, self.front.entrance)
                opened.push_async_callback(admin.close)
                self.admin_url = admin.url
            self.ws_url = await opened.enter_async_context(core.adapter.websockets(self.front))
            opened.push_async_callback(self.front.close)
            await self.front.start()
            self.url = self.front.url + MCP_PATH
            self._tell_of_address()
            opened.push_async_callback(self._end_streams)
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def reload(self, settings: Settings) -> None:
        """Changes nothing if it raises `CannotRun`."""
        self.adopt(self.prepare(settings))

    async def note_refused_reload(self, reason: str) -> None:
        self.core.note_refused_reload(reason)

    def prepare(self, settings: Settings) -> Generation:
        """The half of a reload that may raise `CannotRun`, and changes nothing."""
        settings = keep_fixed(self.core.generation.settings, settings)
        check_sharing(settings)
        refuse_lending(settings)
        return self.core.prepare(settings)

    def adopt(self, generation: Generation) -> None:
        """The half of a reload that changes everything, and cannot fail."""
        mode_before, settings = self.core.generation.settings.auth.mode, generation.settings
        self.core.adopt(generation)
        if settings.auth.mode != mode_before:
            log.warning("auth.mode has changed from %s to %s", mode_before, settings.auth.mode)
            warn_if_exposed(settings.listen, settings)
        self.front.admissions.check_now()
        self._tell_of_address()

    async def drain(self) -> None:
        """Fail `/readyz`, and go on serving until the calls are done or `limits.drain_seconds` is over."""
        adapter, loop = self.core.adapter, asyncio.get_running_loop()
        deadline = loop.time() + self.core.generation.settings.limits.drain_seconds
        self._is_draining = True
        self.core.questions.stop_holding()
        await adapter.finish_calls(deadline)
        await self.front.stop_accepting()
        lull = _QUIET_SECONDS if self.core.store.shared else 0
        seen, quiet_since = self.front.posts_ended, loop.time()

        def is_idle() -> bool:
            nonlocal seen, quiet_since
            adapter.hand_over_calls()
            self._modern.end_listens()
            # The lull counts from the last response, which frees a connection for a proxy to reuse.
            if seen != self.front.posts_ended:
                seen, quiet_since = self.front.posts_ended, loop.time()
            return (
                not adapter.count_calls()
                and self.front.posts_begun == seen
                and loop.time() >= quiet_since + lull
                and not self.front.connections.is_sending
            )

        await until(is_idle, deadline)

    def _tell_of_address(self) -> None:
        if self.core.notes:
            self.core.notes.base_url = self.front.base_url

    def _is_proved(self, caller: Caller) -> bool:
        return self.core.generation.mounts[caller.mount].is_proved(caller, self._needs_shares())

    def _needs_shares(self) -> bool:
        """Proving tokens costs servers requests, so it waits until something could run short."""
        core, budget = self.core, self.front.accounts.budget
        limits = core.generation.settings.limits
        return (
            limits.calls_per_minute is not None
            or core.store.has_been_full
            or core.adapter.count_sessions() > limits.sessions * _BUSY
            or self._count_calls() > limits.calls * _BUSY
            or budget.total > limits.buffer_bytes * _BUSY
            or self.front.connections.used > _BUSY
        )

    def _count_calls(self) -> int:
        return self.core.adapter.count_calls() + self._modern.in_flight

    def _choose_modern(self, client: Client, caller: Caller, method: str) -> Choice | None:
        chosen = self.core.generation.mounts[caller.mount].choose_modern(client, caller, method)
        if chosen and (taps := self.core.generation.taps):
            chosen.upstream = TappedClient(chosen.upstream, taps, client)
        return chosen

    async def _snapshots(self) -> list[dict[str, Any]]:
        return [await self.core.probed_snapshot()]

    async def _end_streams(self) -> None:
        self._is_draining = True
        self.core.adapter.fail_calls()
        self._modern.fail_calls()
        deadline = asyncio.get_running_loop().time() + _LAST_ANSWERS_SECONDS
        await until(lambda: not self._count_calls(), deadline)
        self._modern.end_listens()
        await self.core.adapter.end_sessions()
        await asyncio.sleep(0)  # The streams of those sessions write their ends.

    def measure(self) -> Metrics:
        """Start measuring calls and sessions, and return the metrics."""
        core = self.core
        metrics = Metrics(core.reports.flush)
        core.observers.append(metrics.observe)
        adapter = core.adapter
        metrics.gauge("sessions", "Legacy sessions that a process holds in memory.", adapter.count_sessions)
        metrics.gauge("open_calls", "Calls in flight.", self._count_calls)
        metrics.gauge("waiting_calls", "Calls that wait for a client.", lambda: adapter.count_calls(True))
        return metrics
