"""What `serve` and `stdio` have in common: the generation in force, and all that outlasts a reload."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

from aiohttp import web

from gateway.app.adapter import Host, installed
from gateway.app.generation import Generation, OpenServers
from gateway.app.mounts.server import Process
from gateway.ask.open_questions import OpenQuestions
from gateway.ask.page import page_routes
from gateway.background import BackgroundTasks
from gateway.migration.history import History, HistoryKeeper
from gateway.settings.models import CannotRun, Settings, missing_extra
from gateway.store.opening import open_store
from gateway.telemetry.batches import ReportBatches
from gateway.telemetry.logs import call_logger
from gateway.telemetry.refusals import log_refusal
from gateway.telemetry.report import CallReport, Observer, RefusalReport
from gateway.telemetry.taps import Tap, wants_spans

if TYPE_CHECKING:
    from gateway.notes import NotesHandler

log = logging.getLogger("eragate")

NEED_RESTART = (
    "listen",
    "listen_ws",
    "admin",
    "workers",
    "store",
    "store_password_env",
    "notes",
    "log",
    "record",
)


def keep_fixed(running: Settings, wanted: Settings) -> Settings:
    """`wanted`, but with the running value of each key that needs a restart. Two of `log` need none."""
    changing = wanted.log.model_dump(include={"trace", "server_errors"})
    running = running.model_copy(update={"log": running.log.model_copy(update=changing)})
    kept = {key: value for key, value in running if key in NEED_RESTART and value != getattr(wanted, key)}
    if kept:
        log.warning("These settings change only with a restart: %s", ", ".join(kept))
    return wanted.model_copy(update=kept)


class Core:
    """A gateway without its listeners: the store, the sessions, the open servers and the reports.

    With no upstream in the settings, it fronts the notes handler. `is_shared`: several users may call.
    `base_url` gives the root at which a person reaches `pages()`.
    """

    def __init__(
        self,
        settings: Settings,
        base_url: Callable[[], str],
        is_shared: bool = True,
        taps: Sequence[Tap] = (),
    ) -> None:
        self.notes: NotesHandler | None = None
        if settings.fronts_notes:
            from gateway.app.notes_hosting import open_notes

            self.notes = open_notes(settings.notes)
        self.observers: list[Observer] = []
        self.reports = ReportBatches(self._pass_on)
        self._log_calls = call_logger(settings.log, lambda: self.generation.settings.log.server_errors)
        self.store = store = open_store(settings, lambda: self.generation.settings.limits)
        self.questions = OpenQuestions(store, lambda: self.generation.entrance, base_url, not is_shared)
        host = Host(lambda: self.generation.settings, is_shared, store, self.reports.add, self.note_refusal)
        self.adapter = installed()(host)
        taps = [*taps, *_open_taps(settings)]
        self.process = Process(self.notes, is_shared, self.questions, taps, self.adapter.open_server)
        self.generation: Generation = Generation(settings, self.process)
        self.adapter.prepare(self.generation)
        self.adapter.adopt()
        self.keeper = HistoryKeeper(store, self._histories)
        self._servers = OpenServers(self.adapter.sessions_on)
        self._closing_taps = BackgroundTasks()
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as opened:
            if self.notes:
                opened.push_async_callback(self.notes.close)
            opened.push_async_callback(self._close_taps)
            opened.callback(self.reports.flush)
            opened.push_async_callback(self._close_servers)
            self._start_generation()
            opened.push_async_callback(self.store.close)
            opened.push_async_callback(self.questions.close)
            opened.push_async_callback(self.adapter.close)
            await self.adapter.start()
            if self.store.shared:
                await opened.enter_async_context(self.keeper)
                keys = self.generation.entrance.made_task_keys
                await opened.enter_async_context(keys.kept_in(self.store, self._needs_task_keys))
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    def prepare(self, settings: Settings) -> Generation:
        """The generation to follow the present one. Raises `CannotRun`, and changes nothing either way."""
        generation = Generation(settings, self.process, self.generation)
        self.adapter.prepare(generation)
        return generation

    def adopt(self, generation: Generation) -> None:
        """Put in force what `prepare` gave last. This cannot fail."""
        self.reports.flush()  # The calls that have ended are evidence about the old settings.
        previous, self.generation = self.generation, generation
        for name, mount in previous.mounts.items():
            mount.stop(generation.mounts[name])
        self.adapter.adopt(_closed_mounts(previous, generation))
        if previous.trace and previous.trace is not generation.trace:
            self._closing_taps.spawn(previous.trace.close())
        self._start_generation()

    def pages(self) -> list[web.RouteDef]:
        return [*page_routes(self.questions), *(self.notes.routes() if self.notes else ())]

    async def probed_snapshot(self) -> dict[str, dict[str, Any]]:
        await asyncio.gather(*(mount.sides.probe() for mount in self.generation.mounts.values()))
        return self.snapshot()

    def snapshot(self) -> dict[str, dict[str, Any]]:
        """The `Monitor.snapshot` of `/mcp`, and of each other mount that is served, by name."""
        self.reports.flush()
        return {
            name: mount.snapshot()
            for name, mount in self.generation.mounts.items()
            if mount.members or not name
        }

    def note_refusal(self, report: RefusalReport) -> None:
        if not report.cause:
            return  # The refusal belongs to a call, which has a report of its own.
        log_refusal(report)
        mounts = self.generation.mounts
        history = mounts.get(report.mount, mounts[""]).history
        history.failures.add(report.cause, report.client, report.request, history.clock())

    def note_refused_reload(self, reason: str) -> None:
        for history in self._histories().values():
            history.note("refused", reason)

    def _pass_on(self, *reports: CallReport) -> None:
        self._log_calls(*reports)
        for report in reports:
            self.generation.mounts[report.mount].observe(report)
            for observer in self.observers:
                observer(report)

    def _histories(self) -> dict[str, History]:
        self.reports.flush()
        return {name: mount.history for name, mount in self.generation.mounts.items()}

    def _needs_task_keys(self) -> bool:
        auth = self.generation.settings.auth
        return auth.mode != "forward" and not auth.task_key_env

    def _start_generation(self) -> None:
        self._servers.follow(self.generation)
        for mount in self.generation.mounts.values():
            mount.start()

    async def _close_taps(self) -> None:
        for tap in self.generation.taps:
            self._closing_taps.spawn(tap.close())
        await self._closing_taps.wait()

    async def _close_servers(self) -> None:
        for mount in self.generation.mounts.values():
            mount.stop()
        await self._servers.close()


def _closed_mounts(before: Generation, after: Generation) -> set[str]:
    """The mounts whose sessions a reload must end: the removed ones, or all if `auth.mode` changes sides.

    Under "forward" a session belongs to a token, and otherwise to a principal, so none outlasts that change.
    """
    served = set(before.entrance.resources)
    if (before.settings.auth.mode == "forward") != (after.settings.auth.mode == "forward"):
        return served
    return served - after.entrance.resources.keys()


def _open_taps(settings: Settings) -> Iterator[Tap]:
    """The taps that outlast reloads. Each is imported only if it is wanted."""
    if settings.record:
        from gateway.compare.recording import Recorder

        yield Recorder(settings.record)
    if wants_spans():
        try:
            from gateway.telemetry.spans import Spans

            yield Spans()
        except ImportError:
            # The variables may be meant for a child, or for every program on the machine.
            log.warning(missing_extra("Sending the spans that OTEL_* asks for", "otel"))
        except ValueError as problem:
            raise CannotRun(f"An OTEL_* variable is not valid: {problem}") from None
