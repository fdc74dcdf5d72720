"""LEGACY: what the protocol versions make different, from their five schemas.

Both answers are cut down to what the older version can say; whatever still differs is real. This shares no
code with the gateway's own translation, so a comparison can catch that out too.
"""

from gateway.compare.documents import Object, blocks, drop, forms, listed, member, objects
from gateway.protocol.envelope import MODERN_VERSION
from gateway.protocol.errors import INVALID_PARAMS

_V2, _V3, _V4 = "2025-03-26", "2025-06-18", "2025-11-25"
_RESOURCE_NOT_FOUND = -32002
_FIELD_SINCE = {"title": _V3, "outputSchema": _V3, "icons": _V4}
_BLOCK_SINCE = {"audio": _V2, "resource_link": _V3}


def remove_mandated_differences(
    method: str, documents: tuple[Object, Object], versions: tuple[str, str]
) -> None:
    """Cut both documents down, in place, to what the older version can say. Versions sort as text."""
    oldest, newest = sorted(versions)
    if oldest == newest:
        return
    older, newer = documents if versions[0] == oldest else documents[::-1]
    if newest == MODERN_VERSION:
        _level_eras(method, older, newer)
    _level_content(older, newer, oldest)
    for document in documents:
        for item in listed(document):
            _level_listed(item, oldest, is_tool="tools" in document)
    if oldest < _V4:
        for old, new in zip(forms(older), forms(newer), strict=False):
            _level_form(old, new)


def _level_eras(method: str, older: Object, newer: Object) -> None:
    for document in (older, newer):
        document.pop("ttlMs", None)
        document.pop("cacheScope", None)
        if method == "resources/read" and member(document, "error").get("code") == _RESOURCE_NOT_FOUND:
            document["error"]["code"] = INVALID_PARAMS
        for tool in objects(document.get("tools")):
            tool.pop("execution", None)
            _level_schemas(tool)
    old, new = (_is_wrapper(document.get("structuredContent")) for document in (older, newer))
    if old and not new and "structuredContent" in newer:
        newer["structuredContent"] = {"result": newer["structuredContent"]}
        _drop_text_fallback(older, newer)


def _is_wrapper(value: object) -> bool:
    return isinstance(value, dict) and list(value) == ["result"]


def _level_schemas(tool: Object) -> None:
    """Before 2026-07-28 an output schema describes an object, and a property's schema is one."""
    output = member(tool, "outputSchema")
    if "outputSchema" in tool and output.get("type") != "object":
        dialect = {"$schema": output.pop("$schema")} if "$schema" in output else {}
        wrapper = {"type": "object", "properties": {"result": output}, "required": ["result"]}
        tool["outputSchema"] = dialect | wrapper
    _shorten_references(tool.get("outputSchema"))
    for name in ("inputSchema", "outputSchema"):
        properties = member(member(tool, name), "properties")
        for key, schema in properties.items():
            if isinstance(schema, bool):
                properties[key] = {} if schema else {"not": {}}


def _shorten_references(schema: object) -> None:
    if isinstance(schema, dict):
        for key in ("$ref", "$dynamicRef"):
            if isinstance(schema.get(key), str):
                schema[key] = schema[key].replace("#/properties/result", "#", 1)
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        _shorten_references(child)


def _drop_text_fallback(older: Object, newer: Object) -> None:
    """A client that cannot read the structured content is given it as one more block of text."""
    old, new = list(objects(older.get("content"))), list(objects(newer.get("content")))
    has_text = any(block.get("type") == "text" for block in new)
    if not has_text and len(old) == len(new) + 1 and old[-1].get("type") == "text":
        older["content"] = old[:-1]


def _level_content(older: Object, newer: Object, oldest: str) -> None:
    if oldest < _V3 and "structuredContent" in newer:
        _drop_text_fallback(older, newer)
        older.pop("structuredContent", None)
        del newer["structuredContent"]
    for old, new in zip(blocks(older), blocks(newer), strict=False):
        if old.get("type") == "text" and oldest < _BLOCK_SINCE.get(str(new.get("type")), ""):
            new.clear()
            new.update(old)
        for block in (old, new):
            if oldest < _V3:
                drop(block, "annotations", "lastModified")
            if oldest < _V4:
                block.pop("icons", None)


def _level_listed(item: Object, oldest: str, is_tool: bool) -> None:
    for part in (item, *objects(item.get("arguments"))):
        for name, since in _FIELD_SINCE.items():
            if oldest < since:
                part.pop(name, None)
    if oldest < _V4:
        item.pop("execution", None)
    if oldest < _V3:
        drop(item, "annotations", "title" if is_tool else "lastModified")
    if oldest < _V2 and is_tool:
        item.pop("annotations", None)


def _level_form(older: Object, newer: Object) -> None:
    """2025-06-18 has no titled choices, and a default only for a boolean."""
    for form in (older, newer):
        form.pop("$schema", None)
    for name in member(newer, "properties"):
        old, new = (member(member(form, "properties"), name) for form in (older, newer))
        if "oneOf" in new and "oneOf" not in old:
            options = list(objects(new.pop("oneOf")))
            new["enum"] = [option.get("const") for option in options]
            new["enumNames"] = [option.get("title") for option in options]
        if "default" in new and "default" not in old and new.get("type") != "boolean":
            del new["default"]
            if str(old.get("description", "")).startswith(str(new.get("description", ""))):
                old["description"] = new["description"] = None
