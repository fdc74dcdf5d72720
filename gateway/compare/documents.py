"""An answer as plain JSON, with the questions on its way under `questions`. Any part may be malformed."""

from collections.abc import Iterator
from typing import Any

from gateway.protocol.envelope import LIST_KEYS, SERVER_INFO

Object = dict[str, Any]

INDEXED_BY = {"tools": "name", "prompts": "name", "resources": "uri", "resourceTemplates": "uriTemplate"}
SCHEMAS = frozenset({"inputSchema", "outputSchema", "requestedSchema"})
_FORM_KEYS = frozenset({"$schema", "type", "properties", "required"})


def objects(value: object) -> Iterator[Object]:
    return (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())


def member(parent: Object, name: str) -> Object:
    value = parent.get(name)
    return value if isinstance(value, dict) else {}


def drop(parent: Object, name: str, key: str) -> None:
    member(parent, name).pop(key, None)
    if parent.get(name) == {}:
        del parent[name]


def _drop_nulls(item: Object) -> Object:
    for key in [key for key, value in item.items() if value is None]:
        del item[key]
    return item


def listed(document: Object) -> list[Object]:
    return [item for name in LIST_KEYS.values() for item in objects(document.get(name))]


def blocks(document: Object) -> list[Object]:
    in_messages = [member(message, "content") for message in objects(document.get("messages"))]
    return [*objects(document.get("content")), *in_messages]


def forms(document: Object) -> list[Object]:
    asked = member(document, "questions").get("elicitation/create")
    return [member(params, "requestedSchema") for params in objects(asked)]


def drop_incidentals(method: str, document: Object) -> None:
    """Drop the server's identity, the handles that it made up, and fields that no version defines."""
    if method == "tools/call" and "error" not in document:
        document["content"] = document.get("content") or []
    document.pop("resultType", None)
    drop(document, "_meta", SERVER_INFO)
    if "nextCursor" in document:
        document["nextCursor"] = True
    for item in (*listed(document), *blocks(document)):
        for part in (item, *objects(item.get("arguments"))):
            _drop_nulls(part)
    for form in forms(document):
        for name, field in member(form, "properties").items():
            if isinstance(field, dict):
                shared = member(member(form, "$defs"), str(field.pop("$ref", "")).removeprefix("#/$defs/"))
                form["properties"][name] = _drop_nulls(shared | field)
        for key in form.keys() - _FORM_KEYS:
            del form[key]
    for asked in member(document, "questions").values():
        for params in objects(asked):
            params.pop("elicitationId", None)
            drop(params, "_meta", "progressToken")
            if params.get("mode") == "form":
                del params["mode"]
