"""`--workers N`: a supervisor that serves no client itself. It keeps N gateways alive on one port."""

import asyncio
import errno
import logging
import socket
import sys
from collections import deque
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from aiohttp import web

from gateway.app.core import keep_fixed
from gateway.app.several_processes import check_sharing
from gateway.app.worker import ControlChannel
from gateway.background import BackgroundTasks
from gateway.backoff import Backoff
from gateway.front.entrance import Entrance
from gateway.front.server import serve_admin
from gateway.settings.models import Address, CannotRun, Settings
from gateway.telemetry.metrics import Metrics, Snapshot, add_counters

log = logging.getLogger("eragate")

START_SECONDS = 60
REPLY_SECONDS = 5
EXIT_SECONDS = 10
"""How long a worker gets to stop its children and exit, before it is killed."""
RESTARTS = Backoff(0.2, 10)


class _WorkerProcess:
    """The supervisor's end of one worker."""

    def __init__(self, process: asyncio.subprocess.Process, channel: ControlChannel) -> None:
        self.process = process
        self.metrics: Snapshot = {}
        """The worker's metrics, as they were last scraped."""
        self._channel = channel
        self._replies: deque[asyncio.Future[Any]] = deque()
        self.listening = asyncio.create_task(self._listen())

    async def ask(self, command: str, argument: object = None, seconds: float = REPLY_SECONDS) -> Any:
        """The worker's reply to a command, or None if it has died or is stuck. Raises its `CannotRun`."""
        if self.listening.done():
            return None
        self._replies.append(reply := asyncio.get_running_loop().create_future())
        self._channel.send((command, argument))
        await asyncio.wait([reply, self.listening], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        result = reply.result() if reply.done() else None
        if isinstance(result, CannotRun):
            raise result
        return result

    async def stop(self) -> int:
        self._channel.close()
        try:
            async with asyncio.timeout(EXIT_SECONDS):
                return await self.process.wait()
        except TimeoutError:
            self.process.kill()
            return await self.process.wait()

    async def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                reply = await self._channel.receive()
                self._replies.popleft().set_result(reply)


class Supervisor:
    """Stands in for a `Gateway`, and runs several. It alone reads the settings, so they start alike."""

    def __init__(self, settings: Settings) -> None:
        check_sharing(settings)
        self.url = ""
        self.ws_url: str | None = None
        self.admin_url: str | None = None
        self._settings = settings
        self._entrance = Entrance(settings)
        """The hosts and certificate of the admin listener."""
        self._changing = asyncio.Lock()
        """Held for a reload, and while a replacement starts, so that it cannot miss one."""
        self._ports: dict[str, Address] = {}
        self._workers: set[_WorkerProcess] = set()
        self._keepers = BackgroundTasks()
        self._retired: Snapshot = {}
        """The counters of the workers that have died."""
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with AsyncExitStack() as opened:
            for key, address in settings.client_listeners.items():
                holder = opened.enter_context(_reserve(address, key))
                self._ports[key] = Address(address.host, holder.getsockname()[1])
            opened.push_async_callback(self._stop)
            workers = [await self._spawn() for _ in range(settings.workers)]
            for outcome in await asyncio.gather(*map(self._start, workers), return_exceptions=True):
                if outcome:
                    raise outcome
            for worker in workers:
                self._keepers.spawn(self._keep(worker))
            if settings.admin:
                from gateway.migration.status import status_routes

                routes = [*Metrics().routes(self._metrics), *status_routes(self._statuses)]
                admin = await serve_admin(settings.admin, routes, lambda: self._entrance)
                opened.push_async_callback(admin.close)
                self.admin_url = admin.url
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def reload(self, settings: Settings) -> None:
        """Changes nothing if it raises `CannotRun`: no worker adopts settings until all have built them."""
        async with self._changing:
            settings = keep_fixed(self._settings, settings)
            check_sharing(settings)
            entrance = Entrance(settings, self._entrance)
            for worker in list(self._workers):
                if (
                    not await worker.ask("prepare", self._for_worker(settings))
                    and not worker.listening.done()
                ):
                    raise CannotRun(f"Worker {worker.process.pid} did not answer within {REPLY_SECONDS} s")
            self._settings, self._entrance = settings, entrance
            await asyncio.gather(*(worker.ask("adopt") for worker in self._workers))

    async def note_refused_reload(self, reason: str) -> None:
        await asyncio.gather(*(worker.ask("refused", reason) for worker in self._workers))

    async def drain(self) -> None:
        await self._keepers.close()
        await asyncio.gather(*(worker.ask("drain") for worker in self._workers))
        if ends := [worker.listening for worker in self._workers]:
            await asyncio.wait(ends, timeout=self._settings.limits.drain_seconds + EXIT_SECONDS)

    def _for_worker(self, settings: Settings) -> Settings:
        return settings.model_copy(update={**self._ports, "admin": None})

    async def _spawn(self) -> _WorkerProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a `gateway` folder in the working directory must not be imported in our place.
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                "-m",
                "gateway.app.worker",
                stdin=theirs.fileno(),
            )
        self._workers.add(worker := _WorkerProcess(process, await ControlChannel.on(ours)))
        return worker

    async def _start(self, worker: _WorkerProcess) -> None:
        orders = (self._for_worker(self._settings), self._settings.admin is not None)
        if not (urls := await worker.ask("start", orders, START_SECONDS)):
            raise CannotRun(f"Worker {worker.process.pid} did not start")
        self.url, self.ws_url = urls
        log.info("Worker %d is up", worker.process.pid)

    async def _keep(self, worker: _WorkerProcess) -> None:
        loop, failures = asyncio.get_running_loop(), 0
        while True:
            began = loop.time()
            await asyncio.wait([worker.listening])
            log.warning(
                "Worker %d ended with status %d; replacing it", worker.process.pid, await worker.stop()
            )
            self._workers.remove(worker)
            self._retired = add_counters(self._retired, worker.metrics)
            failures = failures + 1 if loop.time() - began < RESTARTS.longest_seconds else 1
            await asyncio.sleep(RESTARTS.seconds(failures))
            worker = await self._respawn()

    async def _respawn(self) -> _WorkerProcess:
        while True:
            try:
                async with self._changing:
                    worker = await self._spawn()
                    try:
                        await self._start(worker)
                    except CannotRun as problem:
                        log.error("%s", problem)
                        await worker.stop()
                    return worker
            except OSError as problem:
                log.error("Cannot start a worker: %s", problem)
                await asyncio.sleep(RESTARTS.longest_seconds)

    async def _stop(self) -> None:
        await self._keepers.close()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _metrics(self) -> list[Snapshot]:
        async def scrape(worker: _WorkerProcess) -> None:
            worker.metrics = await worker.ask("metrics") or worker.metrics

        await asyncio.gather(*map(scrape, self._workers))
        return [self._retired, *(worker.metrics for worker in self._workers)]

    async def _statuses(self) -> list[dict[str, Any]]:
        replies = await asyncio.gather(*(worker.ask("status") for worker in self._workers))
        if not any(replies):
            raise web.HTTPServiceUnavailable(text="No worker is running\n")
        return [reply for reply in replies if reply]


def _reserve(address: Address, key: str) -> socket.socket:
    """A socket that holds the workers' port. It is bound, which settles port 0, but does not listen.

    It has no SO_REUSEPORT, or a second gateway on the port would silently share it with the first.
    """
    try:
        family, kind, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        holder = socket.socket(family, kind)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(place)
    except OSError as problem:
        reason = "the port is already in use" if problem.errno == errno.EADDRINUSE else problem.strerror
        flag = key.replace("_", "-")
        raise CannotRun(f"Cannot listen on {address}: {reason}. Choose another with --{flag}.") from None
    return holder
