"""JSON-RPC messages. One level is decoded; whatever lies below stays raw bytes."""

from collections.abc import Callable
from decimal import Decimal
from functools import cache
from itertools import count
from typing import Any, Literal, TypeVar, get_origin

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.protocol import bounds
from gateway.protocol.errors import INVALID_PARAMS, Error, RpcError

T = TypeVar("T")

PLAIN_BYTES = 2 * bounds.OPENED_VALUES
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


class Unreadable(RpcError, ValueError):
    """A payload that cannot be opened, such as one with a number of 5,000 digits."""


class TooManyValues(Unreadable):
    """A payload that would cost far more to open than to pass on."""

    def __init__(self, what: str = "A payload", limit: int = bounds.OPENED_VALUES) -> None:
        super().__init__(
            INVALID_PARAMS, f"{what} holds more values than the gateway's limit of {limit:,}", remedy="limit"
        )


class CountedName(str):
    """A member's name. msgspec does not know the type, so it calls a hook for each, which counts them."""


class _TooManyNames(Exception):
    """Stops the decoder. It would turn a `ValueError` into one of its own."""


@cache
def decoder_of(kind: Any) -> Callable[[Raw | bytes], Any]:
    return msgspec.json.Decoder(kind).decode


encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_exact = msgspec.json.Decoder(float_hook=Decimal).decode

NULL = Raw(b"null")
_LF, _CR = b"\n\r"


def raw(value: object) -> Raw:
    return Raw(encode(value))


def fields(**values: object) -> Fields:
    return {name: raw(value) for name, value in values.items()}


def load(payload: Raw | bytes) -> Any:
    """Open a payload whole. Fractions become `Decimal`, so that `raw` writes them back exactly."""
    if len(payload) > PLAIN_BYTES and bounds.has_more_values(payload, bounds.OPENED_VALUES):
        raise TooManyValues
    try:
        return _decode_exact(payload)
    except msgspec.DecodeError as problem:
        raise Unreadable(INVALID_PARAMS, f"A value cannot be read: {problem}") from None
    except (ArithmeticError, RecursionError):
        raise Unreadable(INVALID_PARAMS, "A value is too large, or nested too deeply, to read") from None


def open_as(payload: Raw | bytes, kind: type[T], what: str = "A payload") -> T:
    """Open a payload as far as `kind` says. Raises `TooManyValues`, or what msgspec raises."""
    if len(payload) <= PLAIN_BYTES:
        return decoder_of(kind)(payload)  # type: ignore[no-any-return, arg-type]
    return _open_large(payload, kind, what)  # type: ignore[no-any-return]


def field(source: Fields, name: str, kind: type[T]) -> T | None:
    """The value of one field; None if it is absent or null; -32602 if it has another type."""
    payload = source.get(name)
    if payload is None:
        return None
    try:
        return open_as(payload, kind, name)
    except msgspec.ValidationError as problem:
        if payload == NULL:
            return None
        raise RpcError(INVALID_PARAMS, f"Invalid {name}", quoted=f": {problem}") from None


def required(source: Fields, name: str, kind: type[T]) -> T:
    if (value := field(source, name, kind)) is None:
        raise RpcError(INVALID_PARAMS, f"Missing {name}")
    return value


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
        return plain_names(decode_counted(payload, dict[CountedName, Raw], what))
    if get_origin(kind) is list and bounds.has_more_items(payload, bounds.OPENED_VALUES):
        raise TooManyValues(what)
    if kind == list[Fields]:
        return [plain_names(item) for item in decode_counted(payload, list[dict[CountedName, Raw]], what)]
    is_shallow = kind in (str, int, float, bool, list[Raw], list[str])
    if not is_shallow and bounds.has_more_values(payload, bounds.OPENED_VALUES):
        raise TooManyValues(what)
    return decoder_of(kind)(payload)


def decode_counted(data: Raw | bytes, kind: Any, what: str) -> Any:
    numbers = count(1)

    def counted(_: type, name: str) -> CountedName:
        if next(numbers) > bounds.OPENED_VALUES:
            raise _TooManyNames
        return CountedName(name)

    try:
        return msgspec.json.decode(data, type=kind, dec_hook=counted)
    except _TooManyNames:
        raise TooManyValues(what) from None


def plain_names(counted: dict[CountedName, Raw]) -> Fields:
    return {str(name): value for name, value in counted.items()}
