"""LEGACY: what an old client loses, found by comparing the input and output of the real reshaping."""

from collections.abc import Iterator
from typing import Any

from adapters.legacy.reshape import downgrade, questions, schemas
from adapters.legacy.reshape.handshake import client_capabilities
from adapters.legacy.reshape.payloads import objects
from adapters.legacy.reshape.versions import FEATURES
from gateway.protocol.jsonrpc import NULL, Fields, fields, load, raw
from gateway.protocol.rounds import ABLE_CLIENT, ELICIT, ROOTS, SAMPLE

KEPT, RESHAPED, DROPPED, REFUSED = "yes", "reshaped", "dropped", "no"

_TEXT = {"type": "text", "text": "text"}
_AUDIO = {"type": "audio", "data": "", "mimeType": "audio/wav"}
_OPTIONS = [{"const": "a", "title": "A"}]


def _form(**field: object) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"field": field}}
    return {"method": ELICIT, "params": {"message": "", "requestedSchema": schema}}


def _sampling(content: object, **params: object) -> dict[str, Any]:
    return {"method": SAMPLE, "params": {"messages": [{"content": content}], **params}}


_RESULTS = {
    "Audio content": fields(content=[_AUDIO]),
    "Resource links": fields(content=[{"type": "resource_link", "name": "a", "uri": "file:///a"}]),
    "Structured content: an object": fields(content=[_TEXT], structuredContent={}),
    "Structured content: any other value": fields(content=[_TEXT], structuredContent=[]),
}
_QUESTIONS = {
    "Roots": {"method": ROOTS, "params": {}},
    "Sampling": _sampling(_TEXT),
    "Sampling: several blocks a message": _sampling([_TEXT, _TEXT]),
    "Sampling: audio": _sampling(_AUDIO),
    "Sampling: tools": _sampling(_TEXT, tools=[{"name": "a", "inputSchema": {"type": "object"}}]),
    "Forms": _form(type="string"),
    "Forms: defaults": _form(type="string", default="a"),
    "Forms: titled choices": _form(type="string", oneOf=_OPTIONS),
    "Forms: multi-select": _form(type="array", items={"anyOf": _OPTIONS}),
    "URL elicitation": {"method": ELICIT, "params": {"mode": "url", "message": "", "url": "a:"}},
}


def of_tool(definition: Fields, version: str) -> list[str]:
    """What a client of `version` misses in a tool, or sees otherwise. It may raise `RpcError`."""
    shown = objects(downgrade.result("tools/list", fields(tools=[definition]), FEATURES[version])["tools"])[0]
    lost = [name for name, value in definition.items() if name not in shown and value != NULL]
    changes = []
    if "title" in lost and shown.get("annotations") not in (None, definition.get("annotations")):
        lost.remove("title")
        changes.append("title moves to annotations.title")
    changes += schemas.for_input(definition.get("inputSchema", NULL))[1]
    if "outputSchema" in shown:
        changes += schemas.for_output(definition["outputSchema"])[1]
    return [f"loses {', '.join(lost)}", *changes] if lost else changes


def usual_capabilities(version: str) -> dict[str, Any]:
    """All that a client declares if it keeps to its version."""
    features = FEATURES[version]
    if "url_elicitation" in features:
        return ABLE_CLIENT
    return {"roots": {}, "sampling": {}} | ({"elicitation": {}} if "elicitation" in features else {})


def of_calls(version: str) -> Iterator[tuple[str, str]]:
    """What becomes of each thing that a tool may return or ask, which no list reveals."""
    for feature, result in _RESULTS.items():
        shown = downgrade.result("tools/call", result, FEATURES[version])
        yield feature, KEPT if shown == result else RESHAPED if shown.keys() == result.keys() else DROPPED
    capabilities = client_capabilities(usual_capabilities(version), (), ())
    for feature, entry in _QUESTIONS.items():
        try:
            asked = load(raw(questions.translate(raw(entry), version, capabilities).params or {}))
        except questions.CannotAsk:
            yield feature, REFUSED
        else:
            yield feature, KEPT if entry["params"].items() <= asked.items() else RESHAPED
