"""LEGACY reshaping opens payloads one level at a time, so that whatever it leaves alone stays exact."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from gateway.protocol.bounds import LIST_VALUES, has_more_values
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import NULL, Fields, TooManyValues, load, open_as, raw

TRUE, EMPTY_LIST = Raw(b"true"), Raw(b"[]")

UNREADABLE = (msgspec.DecodeError, RpcError, ArithmeticError, RecursionError)
"""What opening a payload raises if it has the wrong shape, an absurd number or too many levels."""


def members(payload: Raw) -> Fields:
    return open_as(payload, Fields)


def objects(payload: Raw) -> list[Fields]:
    return open_as(payload, list[Fields])


def malformed(what: str, problem: Exception) -> RpcError:
    return RpcError(INTERNAL_ERROR, f"The server sent a malformed {what}", quoted=f": {problem}")


def is_object(payload: Raw) -> bool:
    return memoryview(payload)[0] == ord("{")


def as_object(value: object) -> dict[str, Any] | None:
    """A capability as an object. PHP and Lua write an empty one as `[]`, and some programs write `true`."""
    if isinstance(value, dict):
        return value
    return {} if value is True or value == [] else None


def capabilities_in(source: Fields) -> dict[str, Any]:
    """The capabilities in the params or result of `initialize`, or in a discovery."""
    return as_object(load(source.get("capabilities", NULL))) or {}


def without_nulls(source: Fields, optional: frozenset[str]) -> Fields:
    """A copy without the `optional` fields that are null, which the official TypeScript client refuses."""
    return {name: value for name, value in source.items() if name not in optional or value != NULL}


def reshape_each(source: Fields, name: str, reshape: Callable[[Fields], Fields]) -> None:
    """Reshape each object of the list `source[name]`.

    The list keeps its bytes if no item changes, or if it is too long to open.
    """
    listed = source.get(name, NULL)
    if len(listed) > LIST_VALUES and has_more_values(listed, LIST_VALUES):
        return
    try:
        before = objects(listed) if listed != NULL else None
    except TooManyValues:
        return
    after = [reshape(item) for item in before or ()]
    if after != before:
        source[name] = raw(after)
