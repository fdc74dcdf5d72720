"""The HTTP headers that mirror a modern request (2026-07-28, basic/transports/streamable-http)."""

import base64
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from gateway.protocol.bounds import HEADER_VALUE_BYTES, check_size
from gateway.protocol.errors import HEADER_MISMATCH, INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Unreadable, load, open_as, raw

VERSION_HEADER = "MCP-Protocol-Version"
METHOD_HEADER = "Mcp-Method"
NAME_HEADER = "Mcp-Name"
PARAM_PREFIX = "Mcp-Param-"
SESSION_HEADER = "Mcp-Session-Id"
"""Only legacy clients and servers send it, so it helps to tell the eras apart."""

JSON = "application/json"
EVENT_STREAM = "text/event-stream"

NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
"""The parameter that `Mcp-Name` mirrors, by method."""

_OPEN, _CLOSE = "=?base64?", "?="
_PLAIN = re.compile(r"(?!=\?base64(?=\?).*\?=\Z)(?! )[ -~]*(?<! )")
"""Printable ASCII with no space at either end, which cannot be taken for the Base64 form."""

ANNOTATION = "x-mcp-header"
MAX_SAFE_INTEGER = 2**53 - 1

Mirrors = dict[str, "str | Mirrors"]
"""By property: the header that mirrors it, or the mirrors of its own properties."""

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_PRIMITIVES = ("string", "integer", "boolean")
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}


def encode_value(value: str) -> str:
    check_size("A name, URI or argument that goes in a header", value, HEADER_VALUE_BYTES)
    if _PLAIN.fullmatch(value):
        return value
    return _OPEN + base64.b64encode(value.encode()).decode() + _CLOSE


def decode_value(value: str) -> str:
    if not (value.startswith(_OPEN) and value.endswith(_CLOSE)):
        return value
    try:
        return base64.b64decode(value[len(_OPEN) : -len(_CLOSE)], validate=True).decode()
    except ValueError:
        raise RpcError(HEADER_MISMATCH, "A header holds invalid Base64 or UTF-8") from None


class InvalidAnnotation(Exception):
    """An `x-mcp-header` breaks the rules. Over HTTP, a client must not offer the tool that has it."""


def find_mirrors(input_schema: Raw) -> Mirrors:
    mirrors: Mirrors = {}
    if ANNOTATION.encode() not in bytes(input_schema):
        return mirrors
    taken = set()
    for path, schema in _annotated(input_schema):
        name = schema[ANNOTATION]
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise InvalidAnnotation(f"{ANNOTATION} {name!r} is not a header name")
        if not path:
            raise InvalidAnnotation(f"{ANNOTATION} {name!r} is not reached through properties alone")
        if not _is_primitive(schema.get("type")):
            raise InvalidAnnotation(f"{ANNOTATION} {name!r} is not on a string, an integer or a boolean")
        if name.lower() in taken:
            raise InvalidAnnotation(f"{ANNOTATION} {name!r} is used twice")
        taken.add(name.lower())
        level: str | Mirrors = mirrors
        for step in path:
            if isinstance(level, str):
                raise InvalidAnnotation(f"{ANNOTATION} {name!r} is inside a property that is no object")
            parent, level = level, level.setdefault(step, {})
        parent[path[-1]] = PARAM_PREFIX + name
    return mirrors


def mirror(arguments: Raw, mirrors: Mirrors) -> tuple[Raw, dict[str, str]]:
    """The arguments and their headers.

    Each level that feeds a header is written anew, so that no duplicate key lets body and header disagree.
    """
    headers: dict[str, str] = {}
    try:
        members = open_as(arguments, Fields, "An object with an argument that goes in a header")
    except msgspec.ValidationError:
        return arguments, headers
    for name, target in mirrors.items():
        if name not in members:
            continue
        if not isinstance(target, str):
            members[name], nested = mirror(members[name], target)
            headers |= nested
        elif (text := _header_text(name, members[name])) is not None:
            headers[target] = encode_value(text)
    return raw(members), headers


def check_mirrored(arguments: Raw, mirrors: Mirrors, headers: Mapping[str, str]) -> Raw:
    """The arguments as `mirror` writes them, or -32020 if a client's headers say something else.

    A proxy in front may have acted on a header, so the body must agree (Server Validation).
    """
    arguments, expected = mirror(arguments, mirrors)
    sent = {name.lower(): value for name, value in headers.items()}
    for header, argument in _mirrored(arguments, mirrors):
        if not _agree(sent.get(header.lower()), expected.get(header), argument):
            problem = "does not match the body" if header.lower() in sent else "is missing"
            raise RpcError(HEADER_MISMATCH, f"The {header} header {problem}")
    return arguments


def _mirrored(arguments: Raw, mirrors: Mirrors) -> Iterator[tuple[str, Raw]]:
    """Every header that the tool declares, with its argument: null if there is none."""
    try:
        members = open_as(arguments, Fields, "The arguments object")
    except msgspec.ValidationError:
        members = {}
    for name, target in mirrors.items():
        if isinstance(target, str):
            yield target, members.get(name, NULL)
        else:
            yield from _mirrored(members.get(name, NULL), target)


def _agree(sent: str | None, expected: str | None, argument: Raw) -> bool:
    if sent is None or expected is None:
        return sent is expected
    text = decode_value(sent)
    if _NUMBER.match(bytes(argument)[:2].decode("latin-1")) and _NUMBER.fullmatch(text):
        return Decimal(text) == Decimal(expected)
    return text == decode_value(expected)


def _annotated(input_schema: Raw) -> Iterator[tuple[tuple[str, ...] | None, dict[str, Any]]]:
    """Annotated subschemas, parents first. The path is None unless `properties` alone leads there."""
    try:
        pending: list[tuple[tuple[str, ...] | None, Any]] = [((), load(input_schema))]
    except Unreadable as problem:
        raise InvalidAnnotation(f"its inputSchema cannot be read: {problem}") from None
    for path, schema in pending:
        if not isinstance(schema, dict):
            continue
        if ANNOTATION in schema:
            yield path, schema
        for keyword, value in schema.items():
            if keyword == "properties" and path is not None and isinstance(value, dict):
                pending += [((*path, name), child) for name, child in value.items()]
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                pending += [(None, child) for child in value.values()]
            elif keyword in _SCHEMAS:
                pending += [(None, child) for child in (value if isinstance(value, list) else [value])]


def _is_primitive(declared: object) -> bool:
    """Whether a schema's `type` fits a header. It may allow null, which the specification provides for."""
    types = [kind for kind in (declared if isinstance(declared, list) else [declared]) if kind != "null"]
    return bool(types) and all(kind in _PRIMITIVES for kind in types)


def _header_text(name: str, payload: Raw) -> str | None:
    """An argument as a header's text. None for null, an object or an array: the server judges those."""
    if memoryview(payload)[0] in b"[{":
        return None
    try:
        value = load(payload)
        if isinstance(value, str):
            return value
        if isinstance(value, bool):
            return "true" if value else "false"
        if not isinstance(value, int | Decimal):
            return None
        if -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
            return str(int(value) if value == int(value) else value)
    except (Unreadable, ArithmeticError):
        pass  # A number too long even to read.
    raise RpcError(INVALID_PARAMS, f"The argument {name} goes in a header: it must lie within ±(2^53-1)")
