"""JSON-RPC messages. One level is decoded; whatever lies below stays raw bytes."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from itertools import count
from typing import Any, Literal, TypeVar, get_origin

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.protocol import scan
from gateway.protocol.bounds import OPENED_VALUES
from gateway.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, Error, RpcError
from gateway.protocol.steps import Steps, at_once

T = TypeVar("T")

END_BYTES = 512
_SMALL_BYTES = 2 * OPENED_VALUES
"""No shorter text can hold too many values, so only longer ones are counted."""

Id = int | float | str
Fields = dict[str, Raw]
"""A JSON object opened one level. Values pin their message's buffer: copy what you keep."""


class Message(Struct, omit_defaults=True, gc=False):
    """A request, a notification or a response."""

    jsonrpc: Literal["2.0"]
    id: Id | UnsetType | None = UNSET
    method: str | None = None
    params: Fields | None = None
    result: Fields | None = None
    error: Error | None = None


class Response(Struct, gc=False):
    """A result or an error, without its id. It may be cached, so never change one in place."""

    result: Fields | None = None
    error: Error | None = None
    status: int | None = None
    """The HTTP status that came with it, if it came over HTTP."""


class Notification(Struct, gc=False):
    """A message that expects no response."""

    method: str
    params: Fields


class Malformed(RpcError):
    """Bytes that are no message. `id` is set if they are recognisably a request, `answers` if a response."""

    def __init__(self, code: int, message: str, id: Id | None = None, answers: Id | None = None) -> None:
        super().__init__(code, message)
        self.id = id
        self.answers = answers

    @classmethod
    def of(cls, data: bytes, code: int, message: str) -> "Malformed":
        """The error for `data`, with its id if that can be found: in a large message, only at its `ends`."""
        if len(data) > _SMALL_BYTES:
            data = ends(data)
        for candidate in (data, _outline(data)):
            with suppress(Malformed):
                found = at_once(_parsing(candidate, _reading_address))
                return cls(code, message, *((None, found.id) if found.method is UNSET else (found.id, None)))
        return cls(code, message)

    def as_answer(self) -> bytes:
        """An error in place of an unreadable response, so that whoever waits for it need not time out."""
        return encode_response(self.answers, Response(error=self.error))


class Unreadable(RpcError, ValueError):
    """A payload that cannot be opened, such as one with a number of 5,000 digits."""


class TooManyValues(Unreadable):
    """A payload that would cost far more to open than to pass on."""

    def __init__(self, what: str = "A payload", limit: int = OPENED_VALUES) -> None:
        super().__init__(INVALID_PARAMS, f"{what} holds more values than the gateway's limit of {limit:,}")


class _Name(str):
    """A member's name. msgspec does not know the type, so it calls a hook for each, which counts them."""


class _TooManyNames(Exception):
    """Stops the decoder. It would turn a `ValueError` into one of its own."""


class _CountedMessage(Message):
    """A message whose members are counted as they are read."""

    params: dict[_Name, Raw] | None = None  # type: ignore[assignment]
    result: dict[_Name, Raw] | None = None  # type: ignore[assignment]


class _Addressed(Struct):
    """As much of a broken message as says whom to answer."""

    id: Id
    method: Raw | UnsetType = UNSET


@cache
def _decoder(kind: Any) -> Callable[[Raw | bytes], Any]:
    return msgspec.json.Decoder(kind).decode


encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_message: Callable[[bytes], Message] = _decoder(Message)
_decode_exact = msgspec.json.Decoder(float_hook=Decimal).decode

_NULL = Raw(b"null")
_LF, _CR = b"\n\r"
_EMPTY_ARRAY = re.compile(rb"\[\s*+\]")
is_batch = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\[").match
_SCALAR = rb'\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)\s*'
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{(?:%b,)*\s*"\w+"' % _SCALAR)
_CLOSING = re.compile(rb"(?:,%b)+\}\s*$" % _SCALAR)


def raw(value: object) -> Raw:
    return Raw(encode(value))


def fields(**values: object) -> Fields:
    return {name: raw(value) for name, value in values.items()}


def load(payload: Raw | bytes) -> Any:
    """Open a payload whole. Fractions become `Decimal`, so that `raw` writes them back exactly."""
    if len(payload) > _SMALL_BYTES and scan.has_more_values(payload, OPENED_VALUES):
        raise TooManyValues
    try:
        return _decode_exact(payload)
    except msgspec.DecodeError as problem:
        raise Unreadable(INVALID_PARAMS, f"A value cannot be read: {problem}") from None
    except (ArithmeticError, RecursionError):
        raise Unreadable(INVALID_PARAMS, "A value is too large, or nested too deeply, to read") from None


def open_as(payload: Raw | bytes, kind: type[T], what: str = "A payload") -> T:
    """Open a payload as far as `kind` says. Raises `TooManyValues`, or what msgspec raises."""
    if len(payload) <= _SMALL_BYTES:
        return _decoder(kind)(payload)  # type: ignore[no-any-return, arg-type]
    return _open_large(payload, kind, what)  # type: ignore[no-any-return]


def field(source: Fields, name: str, kind: type[T]) -> T | None:
    """The value of one field; None if it is absent or null; -32602 if it has another type."""
    payload = source.get(name)
    if payload is None:
        return None
    try:
        if len(payload) > _SMALL_BYTES:
            return _open_large(payload, kind, name)  # type: ignore[no-any-return]
        return _decoder(kind)(payload)  # type: ignore[no-any-return, arg-type]
    except msgspec.ValidationError as problem:
        if payload == _NULL:
            return None
        raise RpcError(INVALID_PARAMS, f"Invalid {name}: {problem}") from None


def required(source: Fields, name: str, kind: type[T]) -> T:
    if (value := field(source, name, kind)) is None:
        raise RpcError(INVALID_PARAMS, f"Missing {name}")
    return value


def decode(data: bytes) -> Message:
    """Read one message, or raise `Malformed`."""
    return _usual_message(data) or at_once(decoding(data))


def decoding(data: bytes, nesting: int | None = None) -> Steps[Message]:
    """`decode` in steps. With `nesting`, a message that is nested deeper is `Malformed` too."""
    if nesting:
        yield from _checking_nesting(data, nesting)
    return _usual_message(data) or _checked((yield from _parsing(data, _reading_message)), data)


def decoding_all(data: bytes) -> Steps[list[tuple[Message, bytes]]]:
    """A server's message, or all those of its batch, each with its own bytes."""
    if not is_batch(data):
        return [((yield from decoding(data)), data)]
    found = []
    for item in (yield from splitting(data)) or [data]:  # An empty batch is no message.
        yield
        found.append(((yield from decoding(item)), item))
    return found


def splitting(
    batch: bytes, nesting: int | None = None, limit: int = OPENED_VALUES, setting: str = ""
) -> Steps[list[bytes]]:
    """The items of what `is_batch`, unless there are more than `limit`, which `setting` names."""

    def reading_items(array: bytes) -> Steps[list[Raw]]:
        yield
        if scan.has_more_items(array.rstrip(), limit):
            most = f"{setting} ({limit})" if setting else limit
            raise Malformed(INVALID_REQUEST, f"A batch holds from 1 to {most} messages")
        yield
        return _decoder(list[Raw])(array)  # type: ignore[no-any-return]

    if nesting:
        yield from _checking_nesting(batch, nesting)
    return [bytes(item) for item in (yield from _parsing(batch, reading_items))]


def ends(data: bytes) -> bytes:
    """The first and last bytes of a message that is too large to hold, which is where its id is."""
    return data if len(data) <= 2 * END_BYTES else data[:END_BYTES] + data[-END_BYTES:]


def too_large(data: bytes, limit: int) -> Malformed:
    reason = f"The message is larger than limits.message_bytes ({limit})"
    return Malformed.of(ends(data), INVALID_REQUEST, reason)


def encode_request(id: Id, method: str, params: Fields | None = None) -> bytes:
    return encode(Message("2.0", id, method, params))


def encode_notification(method: str, params: Fields | None = None) -> bytes:
    return encode(Message("2.0", UNSET, method, params or None))


def encode_response(id: Id | None, response: Response) -> bytes:
    """A response as bytes. An unknown id is left out: the official clients cannot parse `"id": null`."""
    return encode(Message("2.0", UNSET if id is None else id, None, None, response.result, response.error))


def one_line(message: bytes) -> bytes:
    """The same JSON without anything that a reader could take for the end of a line.

    Raw payloads keep their CR and LF, which in valid JSON are only ever white space. Unicode's other line
    ends occur only in strings, and cut them for a user of `str.splitlines`, such as httpx-sse 0.4.0.
    """
    if _LF in message or _CR in message:
        message = message.replace(b"\n", b" ").replace(b"\r", b" ")
    # A search for one byte is some forty times as fast as one for a sequence, and mostly settles it.
    if 0xE2 in message and (0xA8 in message or 0xA9 in message):
        message = message.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    if 0xC2 in message and 0x85 in message:
        message = message.replace(b"\xc2\x85", rb"\u0085")
    return message


def _open_large(payload: Raw | bytes, kind: Any, what: str) -> Any:
    if kind == Fields:
        return _plain(_decode_counted(payload, dict[_Name, Raw], what))
    if get_origin(kind) is list and scan.has_more_items(payload, OPENED_VALUES):
        raise TooManyValues(what)
    if kind == list[Fields]:
        return [_plain(item) for item in _decode_counted(payload, list[dict[_Name, Raw]], what)]
    is_shallow = kind in (str, int, float, bool, list[Raw], list[str])
    if not is_shallow and scan.has_more_values(payload, OPENED_VALUES):
        raise TooManyValues(what)
    return _decoder(kind)(payload)


def _decode_large(data: bytes) -> Message:
    found = _decode_counted(data, _CountedMessage, "The top level of params or result")
    params, result = (each and _plain(each) for each in (found.params, found.result))
    return Message("2.0", found.id, found.method, params, result, found.error)


def _decode_counted(data: Raw | bytes, kind: Any, what: str) -> Any:
    numbers = count(1)

    def counted(_: type, name: str) -> _Name:
        if next(numbers) > OPENED_VALUES:
            raise _TooManyNames
        return _Name(name)

    try:
        return msgspec.json.decode(data, type=kind, dec_hook=counted)
    except _TooManyNames:
        raise TooManyValues(what) from None


def _plain(counted: dict[_Name, Raw]) -> Fields:
    return {str(name): value for name, value in counted.items()}


def _usual_message(data: bytes) -> Message | None:
    """Most messages are small and sound, and are spared the steps."""
    try:
        return _checked(_decode_message(data), data) if len(data) <= _SMALL_BYTES and data.isascii() else None
    except (msgspec.DecodeError, RecursionError):
        return None


def _checking_nesting(data: bytes, limit: int) -> Steps[None]:
    # Counting spares most small messages the scan. For a large one it would cost as much.
    may_be_deeper = len(data) > scan.CHUNK_BYTES or data.count(b"[") + data.count(b"{") > limit
    if may_be_deeper and (yield from scan.nests_deeper(data, limit)):
        reason = f"The message is nested deeper than limits.nesting ({limit})"
        raise Malformed.of(data, INVALID_REQUEST, reason)


def _parsing(data: bytes, reading: Callable[[bytes], Steps[T]]) -> Steps[T]:
    try:
        if not data.isascii():
            data = data.removeprefix(codecs.BOM_UTF8)
            yield from scan.checking_utf8(data)  # Raw would let invalid UTF-8 through.
        try:
            return (yield from reading(data))
        except msgspec.DecodeError:
            if (mended := (yield from scan.mending_surrogates(data))) is data:
                raise
        return (yield from reading(mended))
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        raise Malformed(PARSE_ERROR, f"Not valid JSON: {problem}") from None
    except TooManyValues as problem:
        raise Malformed.of(data, INVALID_REQUEST, str(problem)) from None
    except RecursionError:
        raise Malformed(PARSE_ERROR, "The message is nested too deeply to read") from None


def _reading_address(data: bytes) -> Steps[_Addressed]:
    yield
    return _decoder(_Addressed)(data)  # type: ignore[no-any-return]


def _reading_message(data: bytes) -> Steps[Message]:
    yield
    try:
        return _decode_message(data) if len(data) <= _SMALL_BYTES else _decode_large(data)
    except msgspec.ValidationError as problem:
        return (yield from _salvaging(data, problem))


def _salvaging(data: bytes, problem: msgspec.ValidationError) -> Steps[Message]:
    """Accept `[]` for an empty object, as PHP and Lua write it; refuse any other wrong shape."""
    yield
    with suppress(msgspec.ValidationError):
        members = open_as(data, Fields, "The message")
        empty = [name for name in ("params", "result") if _EMPTY_ARRAY.match(members.get(name, b""))]
        if empty:
            yield
            return _decode_large(encode(members | dict.fromkeys(empty, Raw(b"{}"))))
    code = INVALID_PARAMS if "$.params" in str(problem) else INVALID_REQUEST
    raise Malformed.of(data, code, f"Not a JSON-RPC message: {problem}")


def _checked(message: Message, data: bytes) -> Message:
    if message.method is None:
        if (message.result is None) != (message.error is None):
            return message
        raise Malformed.of(data, INVALID_REQUEST, "A message needs a method, or else one of result and error")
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
