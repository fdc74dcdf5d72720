"""Keeps the log from flooding its reader with repeats, and from stalling the gateway if nobody reads it."""

import atexit
import io
import logging
import os
import queue
import stat
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from logging.handlers import QueueHandler

from gateway.settings.secrets import SECRETS

log = logging.getLogger("eragate")

SUMMARY_SECONDS = 60
DISTINCT_CAUSES = 50
"""How many different lines one logging statement gets in a period. Its others are counted together."""
_COMPARED_CHARACTERS = 2000
_OTHERS = "various causes"
_SUMMARY = "%s %d more within %d s: %s"

BACKLOG_LINES = 4096
WHOLE_WRITE_BYTES = 4096
"""PIPE_BUF on Linux: a longer write to a full pipe can get another worker's lines in its middle."""
GATHER_SECONDS = 0.02
"""Waking the thread for every line would slow the calls."""
EXIT_SECONDS = 1


class RepeatFilter(logging.Filter):
    """Passes a warning at once, and sums up its repeats in one line at the end of the period.

    Anyone can cause a warning or a refusal.
    A record with `extra={"refusal": cause}` is throttled at any level, and by that cause alone.
    The line of a call always passes, and so does a child's standard error, which is information.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._repeats = defaultdict[tuple[str, int, int, str], Counter[str]](Counter)

    def filter(self, record: logging.LogRecord) -> bool:
        refusal = getattr(record, "refusal", None)
        is_warning = record.levelno == logging.WARNING and not hasattr(record, "calls")
        if record.msg is _SUMMARY or not (refusal or is_warning):
            return True
        try:
            cause = SECRETS.scrub(refusal or record.getMessage())[:_COMPARED_CHARACTERS]
        except (TypeError, ValueError):
            return True  # The handler reports a bad format, without failing whoever logged it.
        with self._lock:
            if not self._repeats:
                timer = threading.Timer(SUMMARY_SECONDS, self.flush)
                timer.daemon = True
                timer.start()
            verb = "Refused" if refusal else "Left out"
            repeats = self._repeats[record.pathname, record.lineno, record.levelno, verb]
            if cause not in repeats and len(repeats) < DISTINCT_CAUSES:
                repeats[cause] = 0
                return True
            if cause not in repeats:
                cause = _OTHERS if refusal else f"various warnings like {next(iter(repeats))}"
            repeats[cause] += 1
        return False

    def flush(self) -> None:
        with self._lock:
            counted, self._repeats = self._repeats, defaultdict(Counter)
        for (_, _, level, verb), repeats in counted.items():
            for cause, count in (+repeats).items():
                log.log(level, _SUMMARY, verb, count, SUMMARY_SECONDS, cause)


def stderr_handler() -> logging.Handler:
    """From now on `sys.stderr` is queued, unless it is a file, which needs no reader.

    A non-blocking descriptor would not do: the host may share it, and Windows has none.
    """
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
        for line in text.splitlines(keepends=True):
            if self._waiting.qsize() < BACKLOG_LINES:
                self._waiting.put(line)
            else:
                self._dropped += 1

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
