"""`Mcp-Param-*` headers checked for a server that cannot see them, such as a child process.

A proxy in front may have acted on a header, so the body must say the same (2026-07-28,
basic/transports/streamable-http, Server Validation).
"""

import re
from collections.abc import Iterator
from decimal import Decimal

import msgspec
from msgspec import Raw

from gateway.protocol.errors import HEADER_MISMATCH, RpcError
from gateway.protocol.headers import InvalidAnnotation, Mirrors, decode_value, find_mirrors, mirror
from gateway.protocol.jsonrpc import NULL, Fields, Response, open_as, required
from gateway.upstream.catalog import ToolCatalog
from gateway.upstream.seam import Notify, Request
from gateway.upstream.tool_index import ListedTool

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


async def send_checked(catalog: ToolCatalog, request: Request, notify: Notify) -> Response:
    """Send a modern client's `tools/call` if its headers agree with its body."""
    try:
        try:
            request = await _checked(catalog, request)
        except RpcError:
            # The client may know a newer list than ours.
            catalog.invalidate(request.caller)
            request = await _checked(catalog, request)
    except RpcError as problem:
        return Response(error=problem.error, status=400)
    return await catalog.send(request, notify)


async def _checked(catalog: ToolCatalog, request: Request) -> Request:
    tool = await catalog.find(required(request.params, "name", str), request.meta, request.caller)
    if tool is None or not (mirrors := _mirrors_of(tool)):
        return request
    arguments, expected = mirror(request.params.get("arguments", NULL), mirrors)
    sent = {name.lower(): value for name, value in (request.param_headers or {}).items()}
    for header, argument in _mirrored(arguments, mirrors):
        if not _agree(sent.get(header.lower()), expected.get(header), argument):
            problem = "does not match the body" if header.lower() in sent else "is missing"
            raise RpcError(HEADER_MISMATCH, f"The {header} header {problem}")
    if "arguments" not in request.params:
        return request
    # The arguments are written anew, with no duplicate key that the server might read the other way.
    return msgspec.structs.replace(request, params={**request.params, "arguments": arguments})


def _mirrors_of(tool: ListedTool) -> Mirrors:
    if "mirrors" not in tool.memo:
        try:
            tool.memo["mirrors"] = find_mirrors(tool.definition.get("inputSchema", NULL))
        except InvalidAnnotation:
            tool.memo["mirrors"] = {}  # Clients drop such a tool, and send no header for it.
    mirrors: Mirrors = tool.memo["mirrors"]
    return mirrors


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
