"""A scenario to start from, for `--write-scenario`: a step for every tool, sketched from its schema."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal

from msgspec import UNSET

from gateway.compare.scenario import (
    Catalogue,
    Step,
    derive_steps,
    offered_value,
    read_only_tools,
    vouched_tools,
)
from gateway.compare.scenario_text import step_text

_HEADING = """\
# A scenario for `eragate compare --scenario FILE`, with a step for every tool.
# The arguments are sketched from each tool's schema. Replace them with values that your data has.

# What both clients answer when they are asked for their roots, such as "file:///work/project".
roots = []

# Compare the lists of tools, prompts, resources and templates first.
lists = true
"""
_CAUTIONS = {
    False: "Switched off: this tool may write.",
    "if read-only": "Only one arm marks this tool readOnlyHint. The step runs as long as one does.",
}
_VALUES_A_TOOL = 200
_DEPTH = 8
"""A sketch's values and depth are limited, since a schema may refer to itself."""
_BY_FORMAT = {
    "date": "2026-01-31",
    "date-time": "2026-01-31T12:00:00Z",
    "time": "12:00:00Z",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def starter_scenario(a: Catalogue, b: Catalogue) -> str:
    read_only, vouched = read_only_tools(a, b), vouched_tools(a, b)
    tools = {str(tool.get("name")): tool for catalogue in (a, b) for tool in catalogue.get("tools", ())}
    calls = [
        _tool_step(name, tool, "if read-only" if name in vouched - read_only else name in read_only)
        for name, tool in tools.items()
    ]
    reads = [step_text(step) for step in derive_steps(a, frozenset())]
    return "".join([_HEADING, *calls, *reads])


def _tool_step(name: str, tool: dict[str, Any], enabled: bool | Literal["if read-only"]) -> str:
    schema = _object(tool.get("inputSchema"))
    sketch = _ArgumentSketch(schema).value(schema, name)
    step = Step(tool=name, arguments=_object(sketch), enabled=enabled)
    about = str(tool.get("description") or tool.get("title") or "").strip() or name
    return step_text(step, [about, *_argument_notes(schema), *filter(None, [_CAUTIONS.get(enabled)])])


def _argument_notes(schema: dict[str, Any]) -> Iterator[str]:
    for name, member in _object(schema.get("properties")).items():
        kind, description = (_object(member).get(key) for key in ("type", "description"))
        need = "required" if name in _required(schema) else "optional"
        facts = f"{kind}, {need}" if isinstance(kind, str) else need
        yield f"- {name} ({facts})" + (f": {description}" if description else "")


class _ArgumentSketch:
    """Makes up the least that a tool's input schema asks for."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._left = _VALUES_A_TOOL

    def value(self, schema: Any, name: str, depth: int = 0) -> Any:
        self._left -= 1
        if (offered := offered_value(schema)) is not UNSET and offered is not None:
            return offered
        match schema if depth < _DEPTH and self._left > 0 else None:
            case {"properties": {**properties}}:
                return {key: self.value(properties.get(key), key, depth + 1) for key in _required(schema)}
            case {"$ref": str(reference)}:
                return self.value(self._resolved(reference), name, depth + 1)
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
                option = next((it for it in options if _object(it).get("type") != "null"), None)
                return self.value(option, name, depth + 1)
            case {"type": [*kinds]}:
                kind = next((it for it in kinds if it != "null"), None)
                return self.value(schema | {"type": kind}, name, depth + 1)
            case {"type": "object"}:
                return {}
            case {"type": "array"}:
                return [self.value(schema.get("items"), name, depth + 1)]
            case {"type": "boolean"}:
                return False
            case {"type": "integer" | "number"}:
                return _number(schema)
            case {"format": str(format)} if format in _BY_FORMAT:
                return _BY_FORMAT[format]
        return f"<{name}>"

    def _resolved(self, reference: str) -> Any:
        place: Any = self._root
        for key in reference.split("/")[1:]:
            place = _object(place).get(key)
        return place


def _number(schema: dict[str, Any]) -> int | Decimal:
    match schema:
        case {"minimum": int() | Decimal() as least} if least > 1:
            return least
        case {"exclusiveMinimum": int() as below} if below >= 1:
            return below + 1
        case {"maximum": int() | Decimal() as most} if most < 1:
            return most
    return 1


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _required(schema: dict[str, Any]) -> list[str]:
    names = schema.get("required")
    return list(map(str, names)) if isinstance(names, list) else []
