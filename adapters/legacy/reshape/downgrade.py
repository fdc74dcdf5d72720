"""LEGACY shapes for modern results, errors and progress. `versions.FEATURES` says what a revision carries."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import UNSET, Raw, Struct

from adapters.legacy.reshape import schemas
from adapters.legacy.reshape.payloads import (
    TRUE,
    UNREADABLE,
    is_object,
    malformed,
    members,
    objects,
    reshape_each,
    without_nulls,
)
from gateway.protocol import errors
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION, PROGRESS_TOKEN, SERVER_INFO
from gateway.protocol.errors import Error
from gateway.protocol.jsonrpc import NULL, Fields, field, fields, load, raw
from gateway.telemetry.causes import STATE_REFUSED

RESOURCE_NOT_FOUND = -32002
REMEMBERED_LISTS, REMEMBERED_BYTES = 16, 4 << 20
"""The limits of the cache of reshaped lists. Every session asks for the same few lists."""

Features = frozenset[str]

_MODERN_ONLY = ("resultType", "ttlMs", "cacheScope")
_OPTIONAL_IN_RESULTS = frozenset({"_meta", "nextCursor", "isError", "description", "instructions"})
_OPTIONAL_IN_ITEMS = frozenset(
    {"_meta", "annotations", "arguments", "description", "execution", "icons", "mimeType"}
    | {"outputSchema", "required", "size", "title", "websiteUrl"}
)
_IN_CONTENT = frozenset({"audio", "resource_link", "last_modified", "title", "icons"})

_TICK = 0.001


def result(method: str, result: Fields, features: Features, wrapped: bool = False) -> Fields:
    """A complete result as the client can take it. `wrapped` is what `wraps_output` says of the tool."""
    try:
        shaped = without_modern_fields(result)
        if method == "tools/call":
            reshape_tool_result(shaped, features, wrapped)
        elif method == "prompts/get":
            reshape_each(shaped, "messages", lambda message: _prompt_message(message, features))
        elif key := LIST_KEYS.get(method):
            listed = bytes(shaped.get(key, NULL))
            reshape = _remembered if len(listed) <= REMEMBERED_BYTES else _changed_list
            shaped |= reshape(key, listed, features)
    except UNREADABLE as problem:
        raise malformed(f"{method} result", problem) from None
    return shaped


def wraps_output(tool: Fields) -> bool:
    """Whether a tool's output is wrapped in an object. Its schema and its results both follow this."""
    try:
        return schemas.needs_wrapper(tool.get("outputSchema", NULL))
    except UNREADABLE as problem:
        raise malformed("outputSchema", problem) from None


def without_modern_fields(result: Fields) -> Fields:
    shaped = without_nulls(result, _OPTIONAL_IN_RESULTS)
    for name in _MODERN_ONLY:
        shaped.pop(name, None)
    if "_meta" in shaped and (meta := members(shaped["_meta"])).pop(SERVER_INFO, None) is not None:
        if meta:
            shaped["_meta"] = raw(meta)
        else:
            del shaped["_meta"]
    return shaped


def described(item: Fields, features: Features) -> Fields:
    """A tool, prompt, resource, content block or server, without the labels that the client cannot take."""
    shaped = without_nulls(item, _OPTIONAL_IN_ITEMS)
    for name in ("title", "icons"):
        if name not in features:
            shaped.pop(name, None)
    if "last_modified" not in features and "annotations" in shaped:
        annotations = members(shaped["annotations"])
        if annotations.pop("lastModified", None) is not None:
            shaped["annotations"] = raw(annotations)
    return shaped


def tool(definition: Fields, features: Features) -> Fields:
    shaped = described(definition, features)
    if "annotations" in shaped:
        shaped["annotations"] = _without_null_hints(shaped["annotations"])
    if "tool_execution" not in features:
        shaped.pop("execution", None)
    if "tool_annotations" not in features:
        shaped.pop("annotations", None)
    elif "title" not in features and (title := definition.get("title", NULL)) != NULL:
        annotations = members(shaped["annotations"]) if "annotations" in shaped else {}
        if annotations.get("title", NULL) == NULL:
            shaped["annotations"] = raw({**annotations, "title": title})
    shaped["inputSchema"], _ = schemas.for_input(shaped.get("inputSchema", NULL))
    if "structured_content" in features and is_object(shaped.get("outputSchema", NULL)):
        shaped["outputSchema"], _ = schemas.for_output(shaped["outputSchema"])
    else:
        shaped.pop("outputSchema", None)
    return shaped


def content_block(block: Fields, features: Features) -> Fields:
    kind = field(block, "type", str)
    shaped = described(block, features)
    if kind == "audio" and "audio" not in features:
        text = f"[Audio ({field(block, 'mimeType', str)}) that this client's MCP version cannot carry]"
    elif kind == "resource_link" and "resource_link" not in features:
        name, uri, description = (field(block, key, str) for key in ("name", "uri", "description"))
        text = f"Resource {name}: {uri}" + (f"\n{description}" if description else "")
    else:
        return shaped
    return fields(type="text", text=text) | {k: shaped[k] for k in ("annotations", "_meta") if k in shaped}


def reshape_tool_result(shaped: Fields, features: Features, wrapped: bool = False) -> None:
    """Changes `shaped` in place. The content stays unopened if nothing in it can need a change."""
    structured = shaped.get("structuredContent")
    if structured == NULL and shaped.get("isError") == TRUE:
        del shaped["structuredContent"]  # A failure has no value, so this null stands for an absent field.
        structured = None
    if shaped.get("content", NULL) == NULL:
        shaped["content"] = raw([])
    as_text = None
    if structured is not None and (
        wrapped or "structured_content" not in features or not is_object(structured)
    ):
        if "structured_content" in features:
            shaped["structuredContent"] = raw({schemas.WRAPPER: structured})
        else:
            del shaped["structuredContent"]
        if not any(field(block, "type", str) == "text" for block in objects(shaped["content"])):
            as_text = fields(type="text", text=bytes(structured).decode())
    if not features >= _IN_CONTENT:
        reshape_each(shaped, "content", lambda block: content_block(block, features))
    if as_text:  # Added last, so that this text, which may be long, is not opened again.
        shaped["content"] = raw([*objects(shaped["content"]), as_text])


def _without_null_hints(annotations: Raw) -> Raw:
    before = members(annotations) if is_object(annotations) else None
    after = {name: value for name, value in (before or {}).items() if value != NULL}
    return annotations if after == before else raw(after)


def _prompt(prompt: Fields, features: Features) -> Fields:
    shaped = described(prompt, features)
    if "arguments" in shaped:
        reshape_each(shaped, "arguments", lambda argument: described(argument, features))
    return shaped


def _prompt_message(message: Fields, features: Features) -> Fields:
    before = members(message.get("content", NULL))
    after = content_block(before, features)
    return message if after == before else {**message, "content": raw(after)}


_LISTED: dict[str, Callable[[Fields, Features], Fields]] = {"tools": tool, "prompts": _prompt}


def _changed_list(key: str, listed: bytes, features: Features) -> Fields:
    """The reshaped list under its key, or nothing if the list can stay as it is."""
    shaped, reshape = {key: Raw(listed)}, _LISTED.get(key, described)
    reshape_each(shaped, key, lambda item: reshape(item, features))
    return {} if shaped[key] == Raw(listed) else shaped


_remembered = lru_cache(REMEMBERED_LISTS)(_changed_list)


def error(method: str, error: Error) -> Error:
    """A server's error as a legacy client should read it (2026-07-28, basic/index)."""
    code, message, data = error.code, error.message, _details(error)
    if code == errors.INVALID_PARAMS and data.get("reason") == "invalid_request_state":
        # The official 2.x SDKs give this reason. The client never saw the state, so it is not at fault.
        code, message = errors.INTERNAL_ERROR, STATE_REFUSED
    elif code == errors.INVALID_PARAMS and method == "resources/read" and "uri" in data:
        code = RESOURCE_NOT_FOUND
    elif code == errors.MISSING_CAPABILITY:
        if missing := ", ".join(_capability_names(data.get("requiredCapabilities"))):
            message = f"The server needs a capability that this client lacks: {missing} ({message})"
    elif code == errors.UNSUPPORTED_VERSION:
        code, message = errors.INTERNAL_ERROR, unsupported_version(data.get("supported"))
    elif code in (errors.PARSE_ERROR, errors.INVALID_REQUEST, errors.HEADER_MISMATCH):
        code, message = errors.INTERNAL_ERROR, f"The server refused the gateway's request: {message}"
    return Error(code, message, error.data)


def unsupported_version(supported: object) -> str:
    offered = ", ".join(map(str, supported)) if isinstance(supported, list) else ""
    return f"The server does not support MCP {MODERN_VERSION}; it offers {offered or 'no version'}"


def _details(error: Error) -> dict[str, Any]:
    try:
        return load(error.data) if error.data is not UNSET and is_object(error.data) else {}
    except UNREADABLE:
        return {}


def _capability_names(required: object) -> list[str]:
    """`{"elicitation": {"url": {}}}` reads as `elicitation.url`."""
    names = []
    for name, parts in required.items() if isinstance(required, dict) else ():
        names += [f"{name}.{part}" for part in parts] if isinstance(parts, dict) and parts else [name]
    return names


class Progress(Struct, omit_defaults=True, gc=False):
    """One call's progress as its client sees it, kept rising across rounds.

    It must only increase (2025-11-25, basic/utilities/progress), but each round starts anew.
    """

    token: Raw
    last: float | None = None
    offset: float = 0
    new_round: bool = True

    def shift(self, params: Fields) -> Fields | None:
        """A server's progress as the client should see it; None if it is no advance."""
        value, total = field(params, "progress", float), field(params, "total", float)
        if value is None:
            return None
        if self.last is not None and value + self.offset <= self.last:
            if not self.new_round:
                return None
            self.offset = self.last if value > 0 else self.last - value + 1
        self.new_round = False
        self.last = value + self.offset
        shown = {**params, PROGRESS_TOKEN: self.token}
        if self.offset:
            shown["progress"] = raw(self.last)
            if total is not None:
                shown["total"] = raw(total + self.offset)
        return shown

    def ticked(self) -> tuple["Progress", Fields]:
        """Progress by the smallest step, which only restarts a client's timeout while a person thinks."""
        last = (self.last or 0) + _TICK
        return Progress(self.token, last, self.offset), {PROGRESS_TOKEN: self.token, "progress": raw(last)}
