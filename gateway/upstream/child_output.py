"""What a child writes: JSON-RPC messages amid stray text on standard output, and its standard error."""

import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from gateway.large_messages import read_message
from gateway.protocol.jsonrpc import Id, Message, encode
from gateway.protocol.reading import END_BYTES, Malformed, answered_id, decode_all, ends
from gateway.protocol.scan import value_end
from gateway.settings.secrets import SECRETS
from gateway.upstream.rejections import without_secrets
from gateway.upstream.seam import OutcomeUnknown
from gateway.upstream.wire import TooLarge

log = logging.getLogger("eragate")

LOG_LINE_BYTES = 8192
LAST_LINES = 10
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


class ErrorLog:
    """Logs the lines of a child's standard error, each after `label`, and keeps the last ones."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)

    async def read(self, line: bytes, whole: bool) -> None:
        text = _readable(line if whole else line[:END_BYTES] + b" ... " + line[-END_BYTES:])
        self._last_lines.append(text)
        log.info("%s: %s", self._label, text)

    def last_words(self) -> str:
        """The last lines, without control characters, which could drive a terminal."""
        text = "\n".join(self._last_lines)[-LAST_CHARACTERS:]
        return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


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
