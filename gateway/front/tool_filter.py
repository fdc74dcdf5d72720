"""`[tools]`: all that a mount passes to a server, of either era, goes through `filtered`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocol.errors import INVALID_PARAMS, RpcError, error
from gateway.protocol.faults import Cause
from gateway.protocol.jsonrpc import Fields, Response, field, open_as, raw
from gateway.settings.models import ToolFilter
from gateway.telemetry.causes import Failure
from gateway.upstream.seam import Notify, Request, Sending, Upstream

LEFT_OUT = "The gateway's tool filter leaves out this tool"


async def filtered(
    tools: ToolFilter, method: str, params: Fields, send: Callable[[], Awaitable[Response]]
) -> Response:
    """The response of `send`, without the tools that are left out. A call of one is not sent."""
    if method == "tools/call" and not _names_admitted_tool(tools, params):
        return Failure(
            error=error(INVALID_PARAMS, f"Unknown tool. {LEFT_OUT}"), cause=Cause(LEFT_OUT, "tool_list")
        )
    response = await send()
    if method != "tools/list" or not (listed := field(response.result or {}, "tools", list[Raw])):
        return response
    kept = [entry for entry in listed if _is_admitted_entry(tools, entry)]
    return Response({**(response.result or {}), "tools": raw(kept)}, None, response.status)


class FilteredUpstream(NamedTuple):
    """A server with only the admitted tools. It lies above the cache, which outlasts reloads."""

    server: Upstream
    tools: ToolFilter

    def send(self, request: Request, notify: Notify) -> Sending:
        return filtered(self.tools, request.method, request.params, lambda: self.server.send(request, notify))


def _names_admitted_tool(tools: ToolFilter, source: Fields) -> bool:
    """Every spelling of the key counts: Go's JSON decoder, for one, takes `Name` for `name`."""
    with suppress(RpcError):
        names = [field(source, key, str) for key in source if key.casefold() == "name"]
        return bool(names) and all(name is not None and tools.admits(name) for name in names)
    return False


def _is_admitted_entry(tools: ToolFilter, entry: Raw) -> bool:
    with suppress(msgspec.ValidationError):
        return _names_admitted_tool(tools, open_as(entry, Fields))
    return False
