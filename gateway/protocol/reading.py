"""From bytes to JSON-RPC messages, or to an error that says whom to answer."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.protocol import bounds
from gateway.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, RpcError
from gateway.protocol.faults import Remedy
from gateway.protocol.jsonrpc import (
    PLAIN_BYTES,
    CountedName,
    Fields,
    Id,
    Message,
    Response,
    TooManyValues,
    decode_counted,
    decoder_of,
    encode,
    encode_response,
    open_as,
    plain_names,
)

T = TypeVar("T")

END_BYTES = 512

is_batch = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\[").match
_EMPTY_ARRAY = re.compile(rb"\[\s*+\]")
_OBJECT_OR_NONE = re.compile(rb"\{|null|\[\s*+\]")
_SCALAR = rb'\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)\s*'
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{(?:%b,)*\s*"\w+"' % _SCALAR)
_CLOSING = re.compile(rb"(?:,%b)+\}\s*$" % _SCALAR)
_decode_message: Callable[[bytes], Message] = decoder_of(Message)


class Malformed(RpcError):
    """Bytes that are no message. `id` is set if they are recognisably a request, `answers` if a response."""

    def __init__(
        self,
        code: int,
        message: str,
        id: Id | None = None,
        answers: Id | None = None,
        *,
        remedy: Remedy | None = None,
        quoted: str = "",
    ) -> None:
        super().__init__(code, message, remedy=remedy, quoted=quoted)
        self.id = id
        self.answers = answers

    def within(self, data: bytes) -> Self:
        """Take the id from `data`, if it can be found there. `data` may be only a message's `ends`."""
        if (found := _address_in(data)) and found.method is UNSET:
            self.answers = found.id
        elif found:
            self.id = found.id
        return self

    @property
    def is_addressed(self) -> bool:
        return self.id is not None or self.answers is not None

    def as_answer(self) -> bytes:
        """An error in place of an unreadable response, so that whoever waits for it need not time out."""
        return encode_response(self.answers, Response(error=self.error))


class _CountedMessage(Message):
    """A message whose members are counted as they are read."""

    params: dict[CountedName, Raw] | None = None  # type: ignore[assignment]
    result: dict[CountedName, Raw] | None = None  # type: ignore[assignment]


class _Addressed(Struct):
    """As much of a broken message as says whom to answer."""

    id: Id
    jsonrpc: Raw | UnsetType = UNSET
    method: Raw | UnsetType = UNSET


_decode_address: Callable[[bytes], _Addressed] = decoder_of(_Addressed)


def decode(data: bytes, nesting: int | None = None) -> Message:
    """Read one message, or raise `Malformed`. With `nesting`, so is one that is nested deeper."""
    try:
        if nesting:
            _check_nesting(data, nesting)
        return _checked(_parse(data, _read_message))
    except Malformed as problem:
        code, cause = problem.error.code, problem.cause
        if code == PARSE_ERROR:
            raise
    raise Malformed(code, cause.words, remedy=cause.remedy, quoted=cause.quoted).within(data)


def decode_all(data: bytes) -> list[tuple[Message, bytes]]:
    """A server's message, or all those of its batch, each with its own bytes."""
    items = split(data) if is_batch(data) else []
    return [(decode(item), item) for item in items or [data]]  # An empty batch is no message.


def split(
    batch: bytes, nesting: int | None = None, limit: int = bounds.OPENED_VALUES, setting: str = ""
) -> list[bytes]:
    """The items of what `is_batch`, unless there are more than `limit`, which `setting` names."""

    def read_items(array: bytes) -> list[Raw]:
        if bounds.has_more_items(array.rstrip(), limit):
            most = f"{setting} ({limit})" if setting else limit
            raise Malformed(INVALID_REQUEST, f"A batch holds from 1 to {most} messages")
        return decoder_of(list[Raw])(array)  # type: ignore[no-any-return]

    if nesting:
        _check_nesting(batch, nesting)
    return [bytes(item) for item in _parse(batch, read_items)]


def answered_id(data: bytes) -> Id | None:
    """The id of what is unreadable, yet calls itself a JSON-RPC response. Log lines have ids too."""
    found = _address_in(data)
    return found.id if found and found.jsonrpc is not UNSET and found.method is UNSET else None


def ends(data: bytes) -> bytes:
    """The first and last bytes of a message that is too large to hold, which is where its id is."""
    return data if len(data) <= 2 * END_BYTES else data[:END_BYTES] + data[-END_BYTES:]


def too_large(data: bytes, limit: int) -> Malformed:
    reason = f"The message is larger than limits.message_bytes ({limit})"
    return Malformed(INVALID_REQUEST, reason, remedy="limit").within(ends(data))


def _address_in(data: bytes) -> _Addressed | None:
    for candidate in (data, _outline(data)):
        with suppress(Malformed):
            return _parse(candidate, _decode_address)
    return None


def _check_nesting(data: bytes, limit: int) -> None:
    # Counting spares most small messages the scan. For a large one it would cost as much.
    may_be_deeper = len(data) > bounds.CHUNK_BYTES or data.count(b"[") + data.count(b"{") > limit
    if may_be_deeper and bounds.nests_deeper(data, limit):
        raise Malformed(
            INVALID_REQUEST, f"The message is nested deeper than limits.nesting ({limit})", remedy="limit"
        )


def _parse(data: bytes, read: Callable[[bytes], T]) -> T:
    try:
        if not data.isascii():
            data = data.removeprefix(codecs.BOM_UTF8)
            bounds.check_utf8(data)  # Raw would let invalid UTF-8 through.
        try:
            return read(data)
        except msgspec.DecodeError:
            if (mended := bounds.mend_surrogates(data)) is data:
                raise
        return read(mended)
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        raise Malformed(PARSE_ERROR, "Not valid JSON", quoted=f": {problem}") from None
    except TooManyValues as problem:
        raise Malformed(INVALID_REQUEST, str(problem)) from None
    except RecursionError:
        raise Malformed(PARSE_ERROR, "The message is nested too deeply to read") from None


def _read_message(data: bytes) -> Message:
    try:
        return _decode_message(data) if len(data) <= PLAIN_BYTES else _decode_large(data)
    except msgspec.ValidationError as problem:
        return _salvage(data, problem)


def _decode_large(data: bytes) -> Message:
    found = decode_counted(data, _CountedMessage, "The top level of params or result")
    params, result = (each and plain_names(each) for each in (found.params, found.result))
    return Message("2.0", found.id, found.method, params, result, found.error)


def _salvage(data: bytes, problem: msgspec.ValidationError) -> Message:
    """Accept `[]` for an empty object, as PHP and Lua write it; refuse any other wrong shape."""
    code = INVALID_REQUEST
    with suppress(msgspec.ValidationError):
        members = open_as(data, Fields, "The message")
        if "params" in members and not _OBJECT_OR_NONE.match(members["params"]):
            code = INVALID_PARAMS
        empty = [name for name in ("params", "result") if _EMPTY_ARRAY.match(members.get(name, b""))]
        if empty:
            return _decode_large(encode(members | dict.fromkeys(empty, Raw(b"{}"))))
    raise Malformed(code, "Not a JSON-RPC message", quoted=f": {problem}")


def _checked(message: Message) -> Message:
    if message.method is None:
        if (message.result is None) != (message.error is None):
            return message
        raise Malformed(INVALID_REQUEST, "A message needs a method, or else one of result and error")
    if message.id is None:
        # Serialisers that write absent fields as null send notifications this way.
        if not message.method.startswith("notifications/"):
            raise Malformed(INVALID_REQUEST, "A request's id must not be null")
        message.id = UNSET
    return message


def _outline(data: bytes) -> bytes:
    """The small members before and after the large one, which is where serialisers put the id."""
    opening, closing = _OPENING.match(data[:END_BYTES]), _CLOSING.search(data[-END_BYTES:])
    return b"%b:0%b" % (opening[0], closing[0] if closing else b"}") if opening else b""
