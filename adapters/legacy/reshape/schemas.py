"""LEGACY tool schemas: an object at the root, and an object for each property (2025-11-25, schema)."""

from msgspec import Raw

from adapters.legacy.reshape.payloads import UNREADABLE, is_object, members
from adapters.legacy.reshape.portable import PortableSchema
from gateway.protocol.jsonrpc import NULL, Fields, load, raw

WRAPPER = "result"

Reshaped = tuple[Raw, list[str]]
"""A schema for old clients, and what was done to it, in words."""

_ANY_OBJECT = raw({"type": "object"})


def needs_wrapper(schema: Raw) -> bool:
    return is_object(schema) and load(members(schema).get("type", NULL)) != "object"


def properties_of(schema: Raw) -> Fields:
    properties = members(schema).get("properties", NULL) if is_object(schema) else NULL
    return members(properties) if is_object(properties) else {}


def for_input(schema: Raw) -> Reshaped:
    """Clients check only the root of an `inputSchema`, and refuse the whole list for one bad root."""
    root = members(schema) if is_object(schema) else {}
    changes = []
    if load(root.get("type", NULL)) != "object":
        root["type"] = raw("object")
        changes.append('inputSchema gets "type": "object"')
    malformed = [] if is_object(root.get("properties", _ANY_OBJECT)) else ["properties"]
    required = load(root.get("required", b"[]"))
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        malformed.append("required")
    if malformed:
        changes.append(f"inputSchema is loosened ({', '.join(malformed)})")
    if changes:
        schema = raw({keyword: value for keyword, value in root.items() if keyword not in malformed})
    return _with_object_properties("inputSchema", schema, changes)


def for_output(schema: Raw) -> Reshaped:
    """Clients also compile an `outputSchema`, and check each result against it."""
    is_wrapped = needs_wrapper(schema)
    try:
        schema, changes = _portable(schema, is_wrapped)
    except UNREADABLE:
        schema, changes = _ANY_OBJECT, ["outputSchema is loosened to any object: it cannot be read"]
    if is_wrapped:
        changes.append(f'outputSchema and results are wrapped in {{"{WRAPPER}": ...}}')
    return _with_object_properties("outputSchema", schema, changes)


def _portable(schema: Raw, is_wrapped: bool) -> Reshaped:
    root = load(schema)
    portable = PortableSchema(root)
    changes = [
        f"outputSchema is {verb} ({', '.join(sorted(keywords))})"
        for verb, keywords in (("rewritten", portable.rewrote), ("loosened", portable.loosened))
        if keywords
    ]
    if is_wrapped:
        portable.move_to(f"#/properties/{WRAPPER}")
        dialect = {"$schema": root.pop("$schema")} if "$schema" in root else {}
        root = {**dialect, "type": "object", "properties": {WRAPPER: root}, "required": [WRAPPER]}
    return raw(root) if changes or is_wrapped else schema, changes


def _with_object_properties(name: str, schema: Raw, changes: list[str]) -> Reshaped:
    properties = properties_of(schema)
    others = {key: value for key, value in properties.items() if not is_object(value)}
    if not others:
        return schema, changes
    objects = {
        key: Raw(b'{"not":{}}' if bytes(value) == b"false" else b"{}") for key, value in others.items()
    }
    change = f"true and false in {name} become objects ({', '.join(others)})"
    return raw({**members(schema), "properties": {**properties, **objects}}), [*changes, change]
