"""`--trace`: both wires in a file, as `eragate demo` shows them, with what could be misused masked."""

import asyncio
import io
import os
import queue
import re
import stat
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from time import time_ns
from typing import Any, NamedTuple, TextIO

from msgspec import UNSET
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from gateway.protocol.errors import Error, RpcError
from gateway.protocol.jsonrpc import Fields, Message, Response, fields
from gateway.protocol.rounds import ELICIT
from gateway.settings.models import CannotRun
from gateway.settings.secrets import REDACTED
from gateway.telemetry.caption import Caption, caption, opened, printable
from gateway.telemetry.redaction import ListedTools, Redactor, secret_fields
from gateway.telemetry.report import WAITING_MARK, waits_for_answer
from gateway.telemetry.taps import Crossing, TappedCall

BACKLOG_MESSAGES = 500
MESSAGE_BYTES = 1 << 16
"""The most that the trace keeps of one message. Larger members are shown by their size."""
CLOSE_SECONDS = 2

_ALL = "(all)"
"""The name under which arguments that are too large are shown by their size."""
_LINK = re.compile(r"(?<=/ask/)[\w-]+|\b[0-9a-f]{32}(?=-\d)")
"""What lets its holder answer a question of `ask`: the end of its link, or its id in a chat."""
_ANY_LINK = re.compile(rf"\w+://\S+|{_LINK.pattern}")
"""What is masked in the messages of `ask` itself, which may pass on the link of a server's question."""

WIDEST = 120
CLIENT_COLOUR, SERVER_COLOUR = "yellow", "cyan"


@dataclass(eq=False)
class _TracedCall:
    """A call's heading, and what its messages have shown to be secret, for masking its later ones."""

    heading: str
    mount: str
    redactor: Redactor
    form_fields: set[str] | None = None
    """None until it has shown a form, so that an answer to an unseen one is masked whole."""


class _Entry(NamedTuple):
    """One message that waits to be written."""

    call: _TracedCall
    is_servers: bool
    is_sent: bool
    shown: Message | Caption
    at_ns: int
    request_at_ns: int | None
    """Set for a response."""


class WireTrace:
    """The tap that writes messages for a person to read. A thread does that, and no call waits for it."""

    def __init__(self, path: Path) -> None:
        self._file = sys.stderr if path.name == "-" else _open_privately(path)
        self._entries: queue.Queue[_Entry | None] = queue.Queue(BACKLOG_MESSAGES)
        self._dropped = 0
        self._tools = ListedTools()
        self._writer = threading.Thread(target=self._write_entries, daemon=True)
        self._is_closed = False

    def see(self, crossing: Crossing) -> None:
        self._add(crossing, _bounded(crossing.message), is_response=False)

    def end(self, request: Crossing, response: Response | None, cause: str) -> None:
        if response:
            # A client may be shown simpler schemas, which no longer say what is a password.
            if request.server and request.message.method == "tools/list":
                self._tools.add_page(request.call.mount, response.result or {})
            self._add(request, _bounded(Message("2.0", result=response.result, error=response.error)), True)
        elif cause:
            self._add(request, Caption("no result", [printable(cause)]), is_response=True)

    async def close(self) -> None:
        self._start()
        self._is_closed = True
        with suppress(queue.Full):
            await asyncio.to_thread(self._entries.put, None, timeout=CLOSE_SECONDS)
            await asyncio.to_thread(self._writer.join, CLOSE_SECONDS)

    def _start(self) -> None:
        """Not before there is a need, since the settings that opened the file may yet be refused."""
        if self._writer.ident is None:
            self._writer.start()

    def _add(self, crossing: Crossing, shown: Message | Caption, is_response: bool) -> None:
        if self._is_closed:
            return
        self._start()
        if (traced := (call := crossing.call).notes.get(self)) is None:
            traced = call.notes[self] = _TracedCall(_heading(call), call.mount, Redactor(call.secrets))
        is_servers, is_sent = crossing.server is not None, crossing.is_sent != is_response
        request_at_ns = crossing.at_ns if is_response else None
        try:
            self._entries.put_nowait(_Entry(traced, is_servers, is_sent, shown, time_ns(), request_at_ns))
        except queue.Full:
            self._dropped += 1

    def _write_entries(self) -> None:
        console = Console(file=io.StringIO(), width=WIDEST, color_system=None, markup=False, highlight=False)
        columns, last_call, told = WireColumns(console), None, 0
        while entry := self._entries.get():
            self._tools.read_pages()
            with console.capture() as captured:
                if entry.call is not last_call:
                    console.print(f"\n{(last_call := entry.call).heading}", soft_wrap=True, emoji=False)
                columns.show(entry.is_servers, entry.is_sent, _words(entry, self._tools), _timing(entry))
                if self._entries.empty() and (dropped := self._dropped) > told:
                    console.print(f"\n{dropped - told} messages are left out: the trace could not keep up")
                    last_call, told = None, dropped
            with suppress(OSError):  # A full disk costs the trace, and nothing else.
                self._file.write(captured.get())
                self._file.flush()
        if self._file is not sys.stderr:
            with suppress(OSError):
                self._file.close()


def _open_privately(path: Path) -> TextIO:
    try:
        file = open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            path.chmod(0o600)
    except OSError as problem:
        raise CannotRun(f"--trace: cannot write {path}: {problem.strerror}") from None
    return file


def _bounded(message: Message) -> Message:
    """A copy of at most `MESSAGE_BYTES`, which pins no larger buffer while it waits."""
    if message.error:
        data = WAITING_MARK if message.error.data == WAITING_MARK else UNSET
        return Message("2.0", error=Error(message.error.code, message.error.message[:MESSAGE_BYTES], data))
    kept: Fields = {}
    room = MESSAGE_BYTES
    for name, value in ((message.params if message.method else message.result) or {}).items():
        if (room := room - len(name) - 1) < 0:
            break
        if len(value) <= room:
            kept[name], room = value.copy(), room - len(value)
        else:
            size = f"{len(value):,} bytes, not shown"
            stand_ins = {
                "arguments": {_ALL: size},
                "content": [{"text": size}],
                "contents": [{"text": size}],
            }
            kept |= fields(**{name: stand_ins.get(name, size)})
    if message.method:
        return Message("2.0", method=message.method[:MESSAGE_BYTES], params=kept)
    return Message("2.0", result=kept)


def _heading(call: TappedCall) -> str:
    client = call.client
    session = f"session {call.session}, " if call.session else ""
    who = printable(f"{client.name}/{client.version}", 80)
    return f"== {session}call {call.name[:8]}: {who}, {printable(client.protocol, 80)} on {client.transport}"


def _timing(entry: _Entry) -> str:
    clock = f"  {datetime.fromtimestamp(entry.at_ns / 1e9, UTC):%H:%M:%S.%f}"[:-3]
    if entry.request_at_ns is None:
        return clock
    return f"{clock}, after {(entry.at_ns - entry.request_at_ns) / 1e6:.1f} ms"


def _words(entry: _Entry, tools: ListedTools) -> Caption:
    if isinstance(message := entry.shown, Caption):
        return message
    call, redactor = entry.call, entry.call.redactor
    links = _ANY_LINK if waits_for_answer(Response(message.result, message.error)) else _LINK

    def masked(source: Fields | None) -> Fields:
        values = opened(source)
        if message.method == "tools/call" and (arguments := values.get("arguments")):
            hidden = tools.traits(call.mount, str(values.get("name"))).secrets_among(arguments)
            values["arguments"] = redactor.clean(arguments, {*hidden} - {_ALL})
        if message.method == ELICIT and isinstance(values.get("requestedSchema"), dict):
            call.form_fields = secret_fields(values) | (call.form_fields or set())
        if "action" in values and isinstance(content := values.get("content"), dict):
            hidden = content if call.form_fields is None else call.form_fields
            values["content"] = redactor.clean(content, hidden)
        cleaned = _without(links, redactor.clean(values))
        if isinstance(state := values.get("requestState"), str):
            cleaned["requestState"] = "*" * len(state)
        if "url" in values:  # The page of a question.
            cleaned["url"] = REDACTED
        return fields(**cleaned)

    try:
        error = message.error and Error(
            message.error.code, _without(links, redactor.clean(message.error.message))
        )
        return caption(
            Message("2.0", None, message.method, masked(message.params), masked(message.result), error)
        )
    except (RpcError, RecursionError):
        return Caption(printable(message.method or "result"), ["It holds a value that cannot be read"])


def _without(links: re.Pattern[str], value: Any) -> Any:
    match value:
        case str():
            return links.sub(REDACTED, value)
        case list():
            return [_without(links, item) for item in value]
        case dict():
            return {name: _without(links, member) for name, member in value.items()}
    return value


class WireColumns:
    """Prints two wires in order of time: the client's on the left, the server's on the right."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar, self.line, self.right, self.left = "|-><" if console.options.ascii_only else "│─▶◀"

    def show(self, is_servers: bool, is_sent: bool, words: Caption, note: str = "") -> None:
        """Print a message that the gateway sent or received, on the server's wire or the client's."""
        if is_servers:
            self.row("", self._message(is_sent, words, note, SERVER_COLOUR))
        else:
            self.row(self._message(not is_sent, words, note, CLIENT_COLOUR), "")

    def _message(self, rightwards: bool, words: Caption, note: str, colour: str) -> Table:
        arrow = self.line * 2 + self.right if rightwards else self.left + self.line * 2
        block = Table.grid(padding=(0, 1))
        block.add_column(width=3)
        block.add_column(overflow="fold")
        block.add_row(Text(arrow, colour), Text.assemble((words.title, f"bold {colour}"), (note, "dim")))
        for line in words.details:
            block.add_row("", Text(line))
        return block

    def row(self, left: RenderableType, right: RenderableType) -> None:
        options = self._console.options.update_width((self._console.width - 3) // 2)
        sides = [self._console.render_lines(side, options) for side in (left, right)]
        height = max(map(len, sides))
        bar = Segment(f" {self._bar} ", self._console.get_style("dim"))
        shaped = (Segment.set_shape(side, options.max_width, height) for side in sides)
        for first, second in zip(*shaped, strict=True):
            line = Text.assemble(*((part.text, part.style or "") for part in (*first, bar, *second)))
            line.rstrip()
            self._console.print(line)
