"""Standard input and output, a message a line."""

import asyncio
import math
import queue
import select
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from gateway.background import until
from gateway.protocol.jsonrpc import one_line
from gateway.protocol.reading import ends, too_large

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
