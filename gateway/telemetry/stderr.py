"""A standard error that never makes the gateway wait, even if nobody reads it.

A non-blocking descriptor would not do: the host may share it, and Windows has none.
"""

import atexit
import io
import logging
import os
import queue
import stat
import sys
import threading
import time
from contextlib import suppress
from logging.handlers import QueueHandler

log = logging.getLogger("eragate")

BACKLOG_LINES = 4096
WHOLE_WRITE_BYTES = 4096
"""PIPE_BUF on Linux: a longer write to a full pipe can get another worker's lines in its middle."""
GATHER_SECONDS = 0.02
"""Waking the thread for every line would slow the calls."""
EXIT_SECONDS = 1


def stderr_handler() -> logging.Handler:
    """From now on `sys.stderr` is queued, unless it is a file, which needs no reader."""
    if sys.stderr and sys.stderr is sys.__stderr__ and not stat.S_ISREG(os.fstat(2).st_mode):
        handler = _StderrQueue()
        sys.stderr = _Redirected(handler)
        atexit.register(handler.finish)
        return handler
    return logging.StreamHandler()


class _StderrQueue(QueueHandler):
    """Queues lines for a thread to write. Past the backlog they are dropped, and counted.

    `QueueListener` cannot be that thread: it wakes for each line, and its `stop` waits without a limit.
    """

    def __init__(self) -> None:
        self._waiting = queue.SimpleQueue[str]()
        super().__init__(self._waiting)
        self._dropped = 0
        self._is_closed = False
        self._writer = threading.Thread(target=self._write_lines, daemon=True)
        self._writer.start()

    def prepare(self, record: logging.LogRecord) -> str:
        return self.format(record) + "\n"

    def enqueue(self, text: str) -> None:  # type: ignore[override]
        if self._waiting.qsize() < BACKLOG_LINES:
            self._waiting.put(text)
        else:
            self._dropped += text.count("\n")

    def finish(self) -> None:
        self._is_closed = True
        self._waiting.put("")
        self._writer.join(EXIT_SECONDS)

    def _write_lines(self) -> None:
        while not (self._is_closed and self._waiting.empty()):
            piece = b""
            for _ in range(max(self._waiting.qsize(), 1)):
                line = self._waiting.get().encode(errors="backslashreplace")
                if len(piece) + len(line) > WHOLE_WRITE_BYTES:
                    _write(piece)
                    piece = b""
                piece += line
            _write(piece)
            if dropped := self._dropped:
                self._dropped = 0
                log.warning("Dropped %d lines of the log, as standard error was not being read", dropped)
            time.sleep(GATHER_SECONDS)


class _Redirected(io.TextIOBase):
    """Takes what does not come through `logging`, such as a trace or a last error, to the same queue."""

    def __init__(self, handler: _StderrQueue) -> None:
        self._handler = handler

    def write(self, text: str) -> int:
        self._handler.enqueue(text + "")  # A stream refuses bytes, which is how click tells its kind.
        return len(text)


def _write(piece: bytes) -> None:
    with suppress(OSError):  # The reader has left.
        while piece:
            try:
                piece = piece[os.write(2, piece) :]
            except BlockingIOError:  # The host has made the descriptor non-blocking, and it is full.
                time.sleep(GATHER_SECONDS)
