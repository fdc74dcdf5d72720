"""Standard input and output, a message a line (2026-07-28, basic/transports/stdio)."""

import asyncio
import math
import queue
import select
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET

from gateway.background import BackgroundTasks, until
from gateway.front.failures import explain
from gateway.front.open_listens import OpenListens
from gateway.large_messages import read_message
from gateway.protocol.envelope import LISTEN, of_subscription, split_meta
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from gateway.protocol.jsonrpc import (
    Fields,
    Id,
    Message,
    Notification,
    Response,
    encode_notification,
    encode_response,
    one_line,
    required,
)
from gateway.protocol.reading import Malformed, decode, ends, too_large
from gateway.settings.models import Limits
from gateway.upstream.seam import Caller, Request, Upstream

T = TypeVar("T")


class _BlockingThread:
    """A thread for blocking calls. Unlike an executor's, it lets the process exit in the middle of one."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    async def run(self, job: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as problem:
                    future.set_exception(problem)


class StandardStreams:
    """Standard input and output. Threads serve files and terminals too, which the event loop cannot."""

    def __init__(self, limit: int) -> None:
        self.input_ended = asyncio.Event()
        self._limit = limit
        self._is_output_broken = False
        self._input = open(0, "rb", closefd=False)  # noqa: SIM115 (open until the process ends)
        self._output = open(1, "wb", closefd=False)  # noqa: SIM115
        self._reader, self._writer = _BlockingThread(), _BlockingThread()

    async def read(self) -> bytes:
        """The next line; empty at the end of the input. One that is too long is skipped: `Malformed`."""
        if not (line := await self._reader.run(self._read)):
            self.input_ended.set()
        return line

    async def write(self, message: bytes) -> None:
        await self._writer.run(partial(self._write, message))

    async def until_abandoned(self) -> None:
        """Wait until the client has closed both streams. With only the input closed, it still reads."""
        await self.input_ended.wait()
        await until(self._has_no_reader, math.inf)

    def _has_no_reader(self) -> bool:
        if self._is_output_broken or sys.platform == "win32":
            return self._is_output_broken
        output = select.poll()
        output.register(self._output, select.POLLOUT)
        return any(events & (select.POLLERR | select.POLLHUP) for _, events in output.poll(0))

    def _read(self) -> bytes:
        line = self._input.readline(self._limit + len(b"\r\n"))
        if len(line.rstrip(b"\r\n")) <= self._limit:
            return line
        while not line.endswith(b"\n") and (more := self._input.readline(self._limit)):
            line = ends(line) + more
        raise too_large(line, self._limit)

    def _write(self, message: bytes) -> None:
        try:
            self._output.write(one_line(message) + b"\n")
            self._output.flush()
        except OSError:  # The client has left; its end of our input closes too. Windows says EINVAL.
            self._is_output_broken = True


class StdioServer:
    """Serves one 2026-07-28 client on standard input and output."""

    def __init__(self, upstream: Upstream, caller: Caller, limits: Limits) -> None:
        self._upstream = upstream
        self._caller = caller
        self._limits = limits
        self._lines = StandardStreams(limits.message_bytes)
        self._tasks = BackgroundTasks()
        self._unanswered: dict[Id, asyncio.Task[None]] = {}
        self._listens = OpenListens()

    async def serve(self) -> None:
        """Serve until the input ends. Call `close` afterwards."""
        while True:
            try:
                if not (line := await self._lines.read()):
                    return
                if not line.isspace():
                    self._receive(await read_message(decode, line, self._limits.nesting))
            except Malformed as problem:
                await self._lines.write(encode_response(problem.id, Response(error=problem.error)))

    async def close(self) -> None:
        """End each listen with its final result, and let running calls finish."""
        self._listens.end()
        await self._tasks.close(self._limits.drain_seconds)

    def _receive(self, message: Message) -> None:
        id = message.id
        if message.method is None:
            return
        if id is UNSET or id is None:
            if message.method == "notifications/cancelled":
                self._cancel(message.params or {})
        elif id in self._unanswered:
            raise Malformed(INVALID_REQUEST, "That id belongs to a request that is still running", id)
        elif len(self._tasks) >= self._limits.calls:
            raise Malformed(
                INTERNAL_ERROR,
                f"Already running limits.calls ({self._limits.calls}) calls",
                id,
                remedy="limit",
            )
        else:
            self._unanswered[id] = self._tasks.spawn(self._answer(id, message.method, message.params))

    def _cancel(self, params: Fields) -> None:
        with suppress(RpcError, KeyError):  # An invalid or late cancellation is ignored.
            self._unanswered.pop(required(params, "requestId", Id)).cancel()  # type: ignore[arg-type]

    async def _answer(self, id: Id, method: str, params: Fields | None) -> None:
        try:
            request = Request(method, *split_meta(params), self._caller)
            if method == LISTEN:
                response = await self._listen(id, request)
            else:
                response = await self._upstream.send(request, self._notify)
        except Exception as problem:
            response, _ = explain(problem)
        if self._unanswered.pop(id, None):
            await self._lines.write(encode_response(id, response))

    async def _notify(self, notification: Notification) -> None:
        await self._lines.write(encode_notification(notification.method, notification.params))

    async def _listen(self, id: Id, request: Request) -> Response:
        async def notify(notification: Notification) -> None:
            await self._notify(Notification(notification.method, of_subscription(notification.params, id)))

        response = await self._listens.send(self._upstream, request, notify)
        return response if response.result is None else Response(of_subscription(response.result, id))
