"""`--trace`: both wires in a file, as `eragate demo` shows them, with what could be misused masked."""

import io
import os
import queue
import re
import stat
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from msgspec import UNSET
from rich.console import Console

from gateway.app.tracing.wire_columns import WIDEST, WireColumns
from gateway.compare.caption import Caption, caption, printable
from gateway.compare.recorded_call import UNLISTED, ToolTraits, listed_traits, secret_fields
from gateway.compare.recording import KNOWN_TOOLS, LIST_BYTES, QUEUED_LISTS
from gateway.compare.redaction import Redactor
from gateway.compare.wire import opened
from gateway.protocol.errors import Error, RpcError
from gateway.protocol.jsonrpc import Fields, Message, Response, fields
from gateway.settings.models import CannotRun
from gateway.settings.secrets import REDACTED
from gateway.telemetry.report import WAITING_MARK, waits_for_answer
from gateway.telemetry.taps import CallOrigin, Wire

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


@dataclass
class _CallSecrets:
    """What one call's messages have shown to be secret, for masking its later ones."""

    redactor: Redactor
    form_fields: set[str] = field(default_factory=set)


class _Entry(NamedTuple):
    """One message that waits to be written."""

    origin: CallOrigin
    secrets: _CallSecrets
    time: float
    wire: Wire
    is_sent: bool
    shown: Message | Caption
    seconds: float | None
    """For a response, the time since its request."""


class WireTrace:
    """The tap that writes messages for a person to read. A thread does that, and no call waits for it."""

    def __init__(self, path: Path) -> None:
        self._file = sys.stderr if path.name == "-" else _open_privately(path)
        self._entries: queue.Queue[_Entry | None] = queue.Queue(BACKLOG_MESSAGES)
        self._dropped = 0
        self._lists: deque[bytes] = deque(maxlen=QUEUED_LISTS)
        self._tools: dict[str, ToolTraits] = {}
        self._writer = threading.Thread(target=self._write_entries, daemon=True)
        self._writer.start()

    def begin(self, origin: CallOrigin, request: Message | None) -> "_TracedCall":
        return _TracedCall(self, origin, request)

    def add(self, entry: _Entry) -> None:
        try:
            self._entries.put_nowait(entry)
        except queue.Full:
            self._dropped += 1

    def note_tools(self, result: Fields | None) -> None:
        """Take a page of `tools/list`, which says which arguments are passwords."""
        if 0 < len(tools := (result or {}).get("tools", b"")) <= LIST_BYTES:
            self._lists.append(bytes(tools))

    def _read_lists(self) -> None:
        """Mounts may share a tool's name, so an argument is secret if it is in any of them."""
        while self._lists:
            with suppress(ValueError, RecursionError):
                for name, traits in listed_traits(self._lists.popleft()):
                    old, new = self._tools.get(name, traits).secret_arguments, traits.secret_arguments
                    if name in self._tools or len(self._tools) < KNOWN_TOOLS:
                        self._tools[name] = ToolTraits(
                            None, None if old is None or new is None else old | new
                        )

    def close(self) -> None:
        with suppress(queue.Full):
            self._entries.put(None, timeout=CLOSE_SECONDS)
            self._writer.join(CLOSE_SECONDS)

    def _write_entries(self) -> None:
        console = Console(file=io.StringIO(), width=WIDEST, color_system=None, markup=False, highlight=False)
        columns, last_origin, told = WireColumns(console), None, 0
        while entry := self._entries.get():
            self._read_lists()
            with console.capture() as captured:
                if entry.origin is not last_origin:
                    console.print(f"\n{_heading(last_origin := entry.origin)}", soft_wrap=True, emoji=False)
                is_client = entry.wire == "client"
                show = columns.client if is_client else columns.server
                show(entry.is_sent != is_client, _words(entry, self._tools), _timing(entry))
                if self._entries.empty() and (dropped := self._dropped) > told:
                    console.print(f"\n{dropped - told} messages are left out: the trace could not keep up")
                    last_origin, told = None, dropped
            with suppress(OSError):  # A full disk costs the trace, and nothing else.
                self._file.write(captured.get())
                self._file.flush()
        if self._file is not sys.stderr:
            with suppress(OSError):
                self._file.close()


class _TracedCall:
    """One call's messages in the trace."""

    def __init__(self, trace: WireTrace, origin: CallOrigin, request: Message | None) -> None:
        self._trace = trace
        self._origin = origin
        self._secrets = _CallSecrets(Redactor(origin.secrets))
        self._response = _TracedResponse(self, "client", is_sent=True)
        if request:
            self.message("client", False, request)

    def request(self, wire: Wire, message: Message) -> "_TracedResponse":
        self.message(wire, True, message)
        return _TracedResponse(self, wire, is_sent=False)

    def message(
        self, wire: Wire, is_sent: bool, message: Message | Caption, seconds: float | None = None
    ) -> None:
        if isinstance(message, Message):
            self._trace.note_tools(message.result)
        shown = _bounded(message) if isinstance(message, Message) else message
        self._trace.add(_Entry(self._origin, self._secrets, time.time(), wire, is_sent, shown, seconds))

    def end(self, response: Response | None, cause: str) -> None:
        self._response.end(response, cause)


class _TracedResponse:
    """The response that a request in the trace has yet to get."""

    def __init__(self, call: _TracedCall, wire: Wire, is_sent: bool) -> None:
        self.context: Fields = {}
        self._call = call
        self._wire: Wire = wire
        self._is_sent = is_sent
        self._began = time.perf_counter()

    def end(self, response: Response | None, cause: str) -> None:
        shown: Message | Caption = Caption("no result", [printable(cause)])
        if response:
            shown = Message("2.0", result=response.result, error=response.error)
        if response or cause:
            self._call.message(self._wire, self._is_sent, shown, time.perf_counter() - self._began)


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


def _heading(origin: CallOrigin) -> str:
    client = origin.client
    session = f"session {origin.session}, " if origin.session else ""
    who = printable(f"{client.name}/{client.version}", 80)
    return (
        f"== {session}call {origin.name[:8]}: {who}, {printable(client.protocol, 80)} on {client.transport}"
    )


def _timing(entry: _Entry) -> str:
    clock = f"  {datetime.fromtimestamp(entry.time, UTC):%H:%M:%S.%f}"[:-3]
    return clock if entry.seconds is None else f"{clock}, after {entry.seconds * 1000:.1f} ms"


def _words(entry: _Entry, tools: dict[str, ToolTraits]) -> Caption:
    if isinstance(message := entry.shown, Caption):
        return message
    redactor, form_fields = entry.secrets.redactor, entry.secrets.form_fields
    links = _ANY_LINK if waits_for_answer(Response(message.result, message.error)) else _LINK

    def masked(source: Fields | None) -> Fields:
        values = opened(source)
        if message.method == "tools/call" and (arguments := values.get("arguments")):
            hidden = tools.get(str(values.get("name")), UNLISTED).secrets_among(arguments)
            values["arguments"] = redactor.clean(arguments, {*hidden} - {_ALL})
        form_fields.update(secret_fields(values))
        if "action" in values and "content" in values:
            values["content"] = redactor.clean(values["content"], form_fields)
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
