"""LEGACY messages of an old server in the shapes of 2026-07-28, and a modern request as it can take it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Raw

from adapters.legacy.reshape.downgrade import RESOURCE_NOT_FOUND
from adapters.legacy.reshape.handshake import client_capabilities, common_capabilities, legacy_capabilities
from adapters.legacy.reshape.payloads import (
    UNREADABLE,
    as_object,
    capabilities_in,
    is_object,
    members,
    objects,
)
from adapters.legacy.reshape.versions import MCP_2025_11_25
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    LIST_KEYS,
    LOG_LEVEL,
    LOG_LEVELS,
    MODERN_VERSION,
    MRTR_FIELDS,
    PROGRESS_TOKEN,
    PROTOCOL_VERSION,
    SERVER_INFO,
    with_meta,
)
from gateway.protocol.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    MISSING_CAPABILITY,
    UNSUPPORTED_VERSION,
    Error,
    RpcError,
    error,
)
from gateway.protocol.jsonrpc import NULL, Fields, Response, encode, field, fields, load, raw
from gateway.protocol.rounds import CAPABILITY_OF, ELICIT, ROOTS, SAMPLE
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.seam import Request

DISCOVER = "server/discover"
LINK_REQUIRED = -32042
"""The user must visit a URL before the client sends the request again (2025-11-25, client/elicitation)."""

_ENVELOPE = frozenset({PROTOCOL_VERSION, CLIENT_CAPABILITIES, CLIENT_INFO, LOG_LEVEL})
_CACHEABLE = frozenset({*LIST_KEYS, DISCOVER, "resources/read"})
_COMPLETE = fields(resultType="complete")
_UNCACHED = fields(resultType="complete", ttlMs=0, cacheScope="private")
"""An old server promises nothing of how long an answer holds, or for whom."""


def declared(meta: Fields) -> dict[str, Any]:
    """The request's capabilities as an old server is told them."""
    return client_capabilities(as_object(load(meta.get(CLIENT_CAPABILITIES, NULL))) or {}, (), ())


def can_be_asked(capabilities: dict[str, Any]) -> bool:
    return not capabilities.keys().isdisjoint(CAPABILITY_OF.values())


def initialize_params(meta: Fields) -> Fields:
    info = {**fields(**GATEWAY_INFO), **(field(meta, CLIENT_INFO, Fields) or {})}
    capabilities = legacy_capabilities(declared(meta))
    return fields(protocolVersion=MCP_2025_11_25, capabilities=capabilities, clientInfo=info)


def legacy_params(request: Request, token: str) -> Fields:
    """The request's params without the modern envelope and fields.

    `token` replaces its progress token, since the calls that share a session may have chosen the same one.
    """
    meta = {name: value for name, value in request.meta.items() if name not in _ENVELOPE}
    if PROGRESS_TOKEN in meta:
        meta[PROGRESS_TOKEN] = raw(token)
    kept = {name: value for name, value in request.params.items() if name not in (*MRTR_FIELDS, "task")}
    return with_meta(kept, meta)


def level_of(source: Fields, name: str) -> int:
    """A log level's rank. An absent or unknown level ranks above all."""
    level = load(source[name]) if name in source else None
    return LOG_LEVELS.index(level) if level in LOG_LEVELS else len(LOG_LEVELS)


def offered(greeting: Fields) -> dict[str, Any]:
    """The capabilities in an `initialize` result that a modern client can use."""
    return common_capabilities(capabilities_in(greeting), ())


def discovery(greeting: Fields) -> Fields:
    result = fields(supportedVersions=[MODERN_VERSION], capabilities=offered(greeting))
    if greeting.get("instructions", NULL) != NULL:
        result["instructions"] = greeting["instructions"]
    return result


def modern_response(request: Request, response: Response, greeting: Fields) -> Response:
    if response.error:
        return Response(error=_modern_error(request, response.error))
    result = (response.result or {}) | (_UNCACHED if request.method in _CACHEABLE else _COMPLETE)
    meta = members(own) if is_object(own := result.pop("_meta", NULL)) else {}
    if is_object(info := greeting.get("serverInfo", NULL)):
        meta[SERVER_INFO] = info
    return Response(with_meta(result, meta))


def _modern_error(request: Request, failure: Error) -> Error:
    if failure.code == RESOURCE_NOT_FOUND and request.method == "resources/read":
        data = failure.data if isinstance(failure.data, Raw) else raw({"uri": request.params.get("uri")})
        return Error(INVALID_PARAMS, failure.message, data)
    if failure.code in (RESOURCE_NOT_FOUND, LINK_REQUIRED):  # 2026-07-28 forbids both codes.
        return Error(INVALID_PARAMS, failure.message, failure.data)
    if failure.code in (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION):
        # The old server means something of its own, and a modern client would send the request again.
        return Error(INTERNAL_ERROR, f"{failure.message} ({failure.code})", failure.data)
    return failure


def input_request(method: str, params: Fields | None) -> Raw:
    kept = {name: it for name, it in (params or {}).items() if name not in ("_meta", "task", "elicitationId")}
    return raw({"method": method, "params": kept})


def links_required(response: Response) -> dict[str, Fields]:
    """The URL elicitations in a -32042, by their URLs."""
    if response.error and response.error.code == LINK_REQUIRED and isinstance(response.error.data, Raw):
        with suppress(*UNREADABLE):
            links = objects(members(response.error.data).get("elicitations", NULL))
            return {str(load(link.get("url", NULL))): link | fields(mode="url") for link in links}
    return {}


def lacking(capabilities: dict[str, Any], method: str, params: Fields | None) -> dict[str, Any] | None:
    """What a client with these capabilities would have to declare before it could be asked this."""
    name, part = CAPABILITY_OF[method], None
    if method == ELICIT:
        part = "url" if load((params or {}).get("mode", NULL)) == "url" else "form"
    elif method == SAMPLE and (params or {}).get("tools", NULL) != NULL:
        part = "tools"
    if name in capabilities and (part is None or part in capabilities[name]):
        return None
    return {name: {part: {}} if part else {}}


def missing_capability(required: dict[str, Any]) -> Response:
    reason = f"The server needs a capability that the client did not declare: {encode(required).decode()}"
    return Response(error=error(MISSING_CAPABILITY, reason, {"requiredCapabilities": required}))


def check_answer(method: str, answer: Fields) -> None:
    """Refuse a malformed answer here, so that the client may try again. The server would fail the call."""
    needed = {ELICIT: "action", SAMPLE: "content", ROOTS: "roots"}[method]
    if answer.get(needed, NULL) == NULL:
        raise RpcError(INVALID_PARAMS, f"Invalid inputResponses: the answer to {method} lacks {needed}")


def losses(greeting: Fields, tools: list[Fields], is_command: bool) -> Iterator[str]:
    """What a lifted client loses, for `eragate check`. `greeting` is the server's `initialize` result."""
    if "tasks" in capabilities_in(greeting):
        yield "tasks: a tool that may run as one runs as a plain call"
    for tool in tools:
        with suppress(*UNREADABLE):
            if field(members(tool.get("execution", NULL)), "taskSupport", str) == "required":
                yield f"{field(tool, 'name', str)} runs only as a task, so it cannot be called"
    yield "what the server keeps in a session: the next call may get another one"
    yield "logs and questions that come outside a call"
    if is_command:
        yield "time: a call that overlaps another, or follows one that gave roots, may have to start a child"
