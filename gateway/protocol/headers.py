"""The HTTP headers that mirror a modern request (2026-07-28, basic/transports/streamable-http)."""

import base64
import re

from gateway.protocol.bounds import HEADER_VALUE_BYTES, check_size
from gateway.protocol.errors import HEADER_MISMATCH, RpcError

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


def encode_value(value: str) -> str:
    # Most values are names like `get_weather`, for which the pattern is needlessly slow.
    if len(value) <= HEADER_VALUE_BYTES and value.isascii() and value.isidentifier():
        return value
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
