"""The one way to run a server as a child process: messages in and out, and an end that leaves nothing."""

import asyncio
import logging
import os
import re
import shutil
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

from gateway.background import BackgroundTasks, Usage, is_set_within, until
from gateway.large_messages import read_message
from gateway.protocol.bounds import value_end
from gateway.protocol.jsonrpc import Id, Message, encode, one_line
from gateway.protocol.reading import END_BYTES, Malformed, answered_id, decode_all, ends
from gateway.settings.models import UpstreamSettings
from gateway.settings.secrets import SECRETS
from gateway.upstream.seam import NotSent, OutcomeUnknown
from gateway.upstream.wire import TooLarge, without_secrets

if sys.platform == "win32":
    from gateway.upstream.tree_windows import ProcessTree
else:
    from gateway.upstream.tree_posix import ProcessTree

STOP_SECONDS = 2
"""How long a child gets to exit after each step of a stop: the end of its input, then SIGTERM."""
HURRIED_SECONDS = 0.5
"""Takes the place of `STOP_SECONDS` when the gateway is about to be killed, or the stop is cancelled."""
LAST_WORDS_SECONDS = 0.5
"""How long the gateway waits for more output once a child has ended, if a grandchild keeps a pipe open."""
POLL_SECONDS = 0.01
LEFTOVER_BYTES = 2 << 20
"""More than a child can leave in one pipe and its buffer. What comes beyond that is a grandchild's."""
CHUNK_BYTES = 1 << 18
LINES_AT_ONCE = 32
"""After this many lines, others are served."""

_running: set[ProcessTree] = set()

log = logging.getLogger("eragate")

LOG_LINE_BYTES = 8192
LAST_LINES = 10
HELD_LINES = 200
LAST_CHARACTERS = 1500
STARTS_TRIED = 8
"""How many places in one line are tried as the start of a message."""

TakeMessage = Callable[[Message, bytes], None]
"""Gets each message, decoded and as the child wrote it."""
LoseAnswer = Callable[[Id, OutcomeUnknown], None]
"""Gets the id of a request whose response came but is too large or broken."""
ReadLine = Callable[[bytes, bool], Awaitable[None]]
"""Gets a line, and whether it is whole."""

_MESSAGE_START = re.compile(rb'\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')
_JSON_START = re.compile(rb'\{\s*(?:"|$)')
# The official TypeScript SDK writes a response's members in this order.
_RESULT_FIRST = re.compile(rb'\{\s*"(?:result|error)"')
_ID_LAST = re.compile(rb',\s*"jsonrpc"\s*:\s*"2\.0"\s*,\s*"id"\s*:[^,{}]+\}\s*$')


@dataclass(frozen=True)
class Command:
    """What to start, and where. Its arguments and variables may hold secrets, so it is never logged."""

    argv: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """Variables that the child gets on top of those that it inherits. None withholds one."""
    cwd: Path | None = None
    mount: str = ""
    """The name of the mount that it serves. That of `/mcp` is empty."""

    @classmethod
    def of(cls, settings: UpstreamSettings, mount: str = "") -> Self:
        return cls(settings.command, settings.env, settings.cwd, mount)

    @property
    def label(self) -> str:
        """What the log calls the child."""
        return f"server {self.mount}" if self.mount else "server"

    def environment(self) -> dict[str, str]:
        spelt = str.upper if sys.platform == "win32" else str  # Windows ignores the case of names.
        merged = SECRETS.inherited() | {spelt(name): value for name, value in self.env.items()}
        return {name: value for name, value in merged.items() if value is not None}


async def start_child(command: Command, limit: int, take: TakeMessage, lose: LoseAnswer) -> "ChildProcess":
    """Start a child whose messages, of up to `limit` bytes, go to `take`; or raise `NotSent`.

    The caller must `stop` the child, even one that has ended by itself.
    """
    try:
        tree = ProcessTree(command.argv, command.environment(), command.cwd)
    except (OSError, ValueError) as problem:
        raise NotSent(
            f"Cannot start the server {command.argv[0]}: {_why_not(command, problem)}", remedy="command"
        ) from None
    child = ChildProcess(tree, command.label)
    try:
        await child.connect(limit, MessageReader(limit, take, lose, command.label).read)
    except BaseException:
        child.kill()
        raise
    return child


async def hurry_children() -> None:
    """The gateway is about to be killed. Give the owners of all children a moment, then end what is left."""
    await asyncio.sleep(HURRIED_SECONDS)
    for tree in _running:
        tree.terminate()
    while True:
        await asyncio.sleep(HURRIED_SECONDS)
        for tree in _running:
            tree.kill()


def _why_not(command: Command, problem: OSError | ValueError) -> str:
    if command.cwd and not os.path.isdir(command.cwd):
        return f"its cwd, {command.cwd}, is not a folder"
    if not isinstance(problem, OSError):
        return str(problem)
    program, reason = command.argv[0], problem.strerror or str(problem)
    if isinstance(problem, FileNotFoundError) and _exists(command):
        return "the file is there, but its interpreter is not (see its #! line)"
    if not isinstance(problem, FileNotFoundError) or os.path.isabs(program):
        return reason
    if not os.path.dirname(program):
        return f"{reason} (looked for on PATH)"
    if command.cwd:
        return f"{reason} (looked for from its cwd, {command.cwd})"
    return f"{reason} (looked for from the gateway's working folder, {os.getcwd()}; set cwd to change that)"


def _exists(command: Command) -> bool:
    if os.path.dirname(program := command.argv[0]):
        return os.path.isfile(os.path.join(command.cwd or "", program))
    return shutil.which(program, path=command.environment().get("PATH")) is not None


class ChildProcess:
    """One running child: it takes messages, says when and how it ended, and stops with all it started."""

    def __init__(self, tree: ProcessTree, label: str) -> None:
        self.writable = asyncio.Event()
        """Clear while the child is behind with its input. Wait for it before writing a request."""
        self.writable.set()
        self.ending = asyncio.Event()
        """Set once the child can take no more messages."""
        self._tree = tree
        _running.add(tree)
        self._label = label
        self._last_errors: deque[str] = deque(maxlen=LAST_LINES)
        self._exited = asyncio.Event()
        self._readers = BackgroundTasks()
        self._chunks_in_hand = Usage()
        self._transports: list[asyncio.BaseTransport] = []
        self._is_reading_leftovers = False

    @property
    def last_words(self) -> str:
        """The last lines of its standard error. They may hold secrets: they are for the operator alone."""
        text = "\n".join(self._last_errors)[-LAST_CHARACTERS:]
        # Control characters could drive a terminal.
        return "".join(each if each.isprintable() or each == "\n" else " " for each in text)

    async def connect(self, limit: int, read: ReadLine) -> None:
        """Join the child's pipes to the event loop. Only `start_child` calls this."""
        loop, root = asyncio.get_running_loop(), self._tree.root
        threading.Thread(target=self._await_exit, args=(loop,), daemon=True).start()
        self._input, _ = await loop.connect_write_pipe(lambda: _InputPipe(self), root.stdin)
        messages = await self._follow(root.stdout, limit, read)
        messages.add_done_callback(lambda _: self.end())
        await self._follow(root.stderr, LOG_LINE_BYTES, self._log_error)

    def is_open(self) -> bool:
        if self._input.is_closing():  # A pipe breaks a moment before the loop reports it.
            self.end()
        return not self.ending.is_set()

    def write(self, message: bytes) -> bool:
        """Send one message. False means that the child has ended, and provably did not get it."""
        if is_open := self.is_open():
            self._input.write(one_line(message) + b"\n")
        return is_open

    def end(self) -> None:
        """Take no more messages, and wake whoever waits for `ending` or `writable`."""
        self.ending.set()
        self.writable.set()

    async def describe_end(self) -> str:
        """Wait for what the child wrote before it ended, and say how it ended, in words fit for a client."""
        await is_set_within(self._exited, STOP_SECONDS)
        await self._read_leftovers()
        status = self._tree.root.returncode
        if status is None:
            return "stopped answering"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    async def stop(self) -> None:
        """Close the input, then signal (basic/transports/stdio). Cancelling this hurries it."""
        self.end()
        self._input.close()
        patience: float = HURRIED_SECONDS
        try:
            await is_set_within(self._exited, STOP_SECONDS)
            patience = STOP_SECONDS
        finally:
            await self._terminate(patience)

    def kill(self) -> None:
        """End the child and all that it started, at once."""
        self.end()
        self._tree.kill()
        _running.discard(self._tree)
        self._close_output()

    def _close_output(self) -> None:
        """The readers still get what has left the pipes, with a last line that has no newline."""
        for transport in self._transports:
            transport.close()

    async def _read_leftovers(self) -> None:
        """Polls are counted instead of seconds, so that time spent on other work costs no output."""
        self._is_reading_leftovers = True
        for _ in range(round(LAST_WORDS_SECONDS / POLL_SECONDS)):
            await self._chunks_in_hand.until_idle()
            if not self._readers:
                return
            await asyncio.sleep(POLL_SECONDS)
        self._close_output()
        await self._readers.wait()

    async def _terminate(self, seconds: float) -> None:
        try:
            self._tree.terminate()
            await until(self._tree.is_gone, asyncio.get_running_loop().time() + seconds)
        finally:
            self.kill()
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_WORDS_SECONDS):
                    await self._exited.wait()
                    await self._readers.wait()
            self._readers.cancel()

    async def _follow(self, pipe: object, limit: int, read: ReadLine) -> asyncio.Task[None]:
        output, loop = asyncio.StreamReader(), asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(output), pipe)
        self._transports.append(transport)
        return self._readers.spawn(self._read(transport, output, limit, read))

    async def _read(
        self, pipe: asyncio.BaseTransport, output: asyncio.StreamReader, limit: int, read: ReadLine
    ) -> None:
        """Nothing more is read while a line is decoded, so the pipe fills up and the child waits."""
        lines, is_open, leftover_bytes = LineSplitter(limit), True, 0
        numbers = count(1)
        while is_open:
            is_open = bool(chunk := await output.read(CHUNK_BYTES))
            if self._is_reading_leftovers:
                leftover_bytes += len(chunk)
            if leftover_bytes > LEFTOVER_BYTES:
                pipe.close()
            with self._chunks_in_hand:
                for line, whole in lines.feed(chunk or b"\n"):
                    if line and not line.isspace():
                        await read(line, whole)
                    del line  # It may be large, and the next may be long in coming.
                    if next(numbers) % LINES_AT_ONCE == 0:
                        await asyncio.sleep(0)

    async def _log_error(self, line: bytes, whole: bool) -> None:
        text = _readable(line if whole else line[:END_BYTES] + b" ... " + line[-END_BYTES:])
        self._last_errors.append(text)
        if held := _held_back.get():
            held[0].append(f"{self._label}: {text}")
        else:
            log.info("%s: %s", self._label, text)

    def _await_exit(self, loop: asyncio.AbstractEventLoop) -> None:
        self._tree.root.wait()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._exited.set)
            loop.call_soon_threadsafe(self.end)


class _InputPipe(asyncio.BaseProtocol):
    """Tells a child's owner when its standard input is full, or closed."""

    def __init__(self, child: ChildProcess) -> None:
        self._child = child

    def pause_writing(self) -> None:
        if not self._child.ending.is_set():
            self._child.writable.clear()

    def resume_writing(self) -> None:
        self._child.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._child.end()


class LineSplitter:
    """Cuts chunks into lines, in linear time. Of a line past the limit it keeps only the two ends."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bool]]:
        """Each line that the chunk completes, and whether it is whole."""
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            self._hold(chunk[start:end])
            line, whole = b"".join(self._pieces), self._size <= self._limit
            self._pieces, self._size, start = [], 0, end + 1
            yield line, whole
        self._hold(chunk[start:])

    def _hold(self, piece: bytes) -> None:
        if not piece:
            return
        self._size += len(piece)
        self._pieces.append(piece)
        if self._size > self._limit:
            self._pieces = [ends(b"".join(self._pieces))]


class MessageReader:
    """Finds the messages in the lines of a child's standard output, and logs the rest unless it is JSON."""

    def __init__(self, limit: int, take: TakeMessage, lose: LoseAnswer, label: str) -> None:
        self._label = label
        self._limit = limit
        self._take = take
        self._lose = lose
        self._is_torn = False
        """Set from unreadable JSON until the next message: the lines between may be pieces of a result."""
        self._awaits_id = False
        """Set while what was torn is a response whose id is still to come."""

    async def read(self, line: bytes, whole: bool) -> None:
        if whole and self._deliver(await read_message(_messages_of, line)):
            return
        json = _JSON_START.search(line)
        if (text := line[: json.start()] if json else line).strip() and not self._is_torn:
            log.info("%s: %s", self._label, _readable(text[:LOG_LINE_BYTES]))
        if json and whole and self._deliver(await read_message(_messages_amid_text, line)):
            return
        if self._awaits_id and (end := _ID_LAST.search(line[-END_BYTES:])):
            await self._reject(b'{"result":0' + end[0], whole)
        elif json:
            await self._reject(line[(_MESSAGE_START.search(line) or json).start() :], whole)

    def _deliver(self, messages: list[tuple[Message, bytes]]) -> bool:
        """False if there are none."""
        for message, data in messages:
            self._is_torn = self._awaits_id = False
            clean = without_secrets(message)
            self._take(clean, data if clean == message else encode(clean))
        return bool(messages)

    async def _reject(self, data: bytes, whole: bool) -> None:
        """An unreadable response can still fail its own request, if its id can be made out."""
        broken = OutcomeUnknown("The server's message is not valid JSON-RPC")
        fault = broken if whole else TooLarge(self._limit)
        if not self._is_torn:
            log.warning("%s: %s", self._label, fault)
        self._is_torn = True
        if (id := await read_message(answered_id, data)) is not None:
            self._awaits_id = False
            self._lose(id, fault)
        elif _RESULT_FIRST.match(data):
            self._awaits_id = True


_held_back: ContextVar[list[deque[str]] | None] = ContextVar("held_back", default=None)


@contextmanager
def errors_held_back(seconds: float) -> Iterator[None]:
    """Log the standard error of this block's children only if the block fails, or outlasts `seconds`."""
    held = [deque[str](maxlen=HELD_LINES)]

    def release() -> None:
        for line in held.pop() if held else ():
            log.info("%s", line)

    token, timer = _held_back.set(held), asyncio.get_running_loop().call_later(seconds, release)
    try:
        yield
    except Exception:
        release()
        raise
    finally:
        timer.cancel()
        _held_back.reset(token)


def _messages_of(data: bytes) -> list[tuple[Message, bytes]]:
    try:
        return decode_all(data)
    except Malformed:
        return []


def _messages_amid_text(line: bytes) -> list[tuple[Message, bytes]]:
    """The messages that share a line with other text, such as a progress bar."""
    messages, position = [], 0
    for _ in range(STARTS_TRIED):
        if not (start := _MESSAGE_START.search(line, position)):
            break
        try:
            position, is_whole = value_end(line, start.start())
        except RecursionError:
            break
        if is_whole:
            messages += _messages_of(line[start.start() : position])
        else:
            # What came before the mistake was inside the broken value: data, and no message.
            position = max(start.end(), position - len(b'{"'))
    return messages


def _readable(line: bytes) -> str:
    return SECRETS.scrub(line.decode(errors="replace").rstrip())
