"""LEGACY tool schemas that every old client can list, and check a result against.

Each has an object at the root, and an object for each property (2025-11-25, schema).

The TypeScript 1.x client reads any schema as draft 7, and loses the whole tool list to one that it cannot
compile. The Python 1.x client reads 2020-12, and loses the result. So a schema is put in terms on which the
two agree, and a rule that has no such terms is left out. Whatever the server's schema allows stays allowed.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote, urljoin

from msgspec import Raw

from adapters.legacy.reshape.payloads import UNREADABLE, is_object, members
from gateway.protocol.jsonrpc import NULL, Fields, load, raw

WRAPPER = "result"

Reshaped = tuple[Raw, list[str]]
"""A schema for old clients, and what was done to it, in words."""

_ANY_OBJECT = raw({"type": "object"})

Schema = dict[str, Any]
Pointer = tuple[str, ...]

_LONGEST_POINTER = 128
_TYPES = ("null", "boolean", "object", "array", "number", "integer", "string")
_ONE_SCHEMA = (
    *("additionalItems", "additionalProperties", "contains", "contentSchema", "else", "if", "items"),
    *("not", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
)
_LISTED_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED_SCHEMAS = ("$defs", "definitions", "dependentSchemas", "patternProperties", "properties")
_COUNTS = tuple(
    end + what for end in ("min", "max") for what in ("Contains", "Items", "Length", "Properties")
)
_IDENTIFIERS = ("$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")
"""These are removed: the TypeScript client shares them among tools, and could mix up two schemas."""
_LABELS = ("$comment", "$schema", "contentEncoding", "contentMediaType", "description", "format", "title")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_UNKNOWN_TO_DRAFT_7 = frozenset(
    {"dependentRequired", "dependentSchemas", "maxContains", "minContains", "prefixItems", *_UNEVALUATED}
)
_NEED_EXACT_PARTS = ("not", "if", "then", "else", "oneOf", "maxContains", *_UNEVALUATED)
"""These refuse more when a part of the schema allows more."""

_ESCAPE = r"\\(?:[dDwWsSbnrtfv^$\\.*+?()\[\]{}|/]|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2})"
_CLASS = rf"\[\^?+(?:{_ESCAPE}|\\-|[^\\\]])++\]"
_ATOM = rf"(?:{_ESCAPE}|{_CLASS}|[^\\\[\]{{}}(*+?^$|])"
_REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"
_OPENING = r"\((?:\?(?::|<?[=!]))?"
_COMMON_SYNTAX = re.compile(rf"(?:{_ATOM}(?:{_REPEAT})?|{_OPENING}|\\B|[$^|])*+", re.ASCII)
_LOOKAROUND, _REPEATED_GROUP = re.compile(r"\(\?<?[=!]"), re.compile(r"\)[*+?{]")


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


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return type(value) in (int, Decimal)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(v, str) for v in value) and len({*value}) == len(value)


def _is_type(value: object) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and _is_names(names) and all(name in _TYPES for name in names)


def _is_schemas(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_schema, value))


_READABLE: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_ONE_SCHEMA, _is_schema),
    **dict.fromkeys(_LISTED_SCHEMAS, _is_schemas),
    **dict.fromkeys(_NAMED_SCHEMAS, lambda value: isinstance(value, dict)),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value == round(value, 0)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys((*_LABELS, "$ref"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("deprecated", "readOnly", "uniqueItems", "writeOnly"), lambda v: isinstance(v, bool)),
    **dict.fromkeys(("$async", "$dynamicRef", "$recursiveRef"), lambda _: False),
    "dependencies": lambda v: isinstance(v, dict) and all(_is_schema(d) or _is_names(d) for d in v.values()),
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    "enum": lambda value: isinstance(value, list) and bool(value),
    "examples": lambda value: isinstance(value, list),
    "items": lambda value: _is_schema(value) or _is_schemas(value),
    # Both validators divide in binary floating point, where 19.99 is no multiple of 0.01.
    "multipleOf": lambda value: type(value) is int and value > 0,
    "pattern": lambda value: isinstance(value, str) and is_portable(value),
    "required": _is_names,
    "type": _is_type,
}


class PortableSchema:
    """Changes a decoded schema in place, and keeps the keywords that it `rewrote` and `loosened`."""

    def __init__(self, root: Schema) -> None:
        self.rewrote: set[str] = set()
        self.loosened: set[str] = set()
        self._root = root
        self._nodes: dict[int, Schema] = {}
        """Each schema within the root, by its `id()`."""
        self._exacting: list[tuple[Schema, str]] = []
        """Each use of a keyword that needs exact parts."""
        self._named: dict[str, Pointer] = {"": ()}
        """Where each `$id` and anchor is, by its full URI."""
        self._references: list[tuple[Schema, str]] = []
        """Each schema that has a `$ref`, with its base URI."""
        self._is_before_2020 = any(mark in str(root.get("$schema")) for mark in ("draft-0", "2019-09"))
        self._visit(root, (), "")
        # Following a reference can add to the list.
        for node, base in self._references:
            self._point_directly(node, base)
        self._drop_broken_references()
        if self.loosened or any(_UNKNOWN_TO_DRAFT_7 & node.keys() for node in self._nodes.values()):
            self._relax()
            self._drop_broken_references()

    def move_to(self, pointer: str) -> None:
        """Make the references follow the schema to its place in another."""
        for node, _ in self._references:
            if "$ref" in node:
                node["$ref"] = pointer + node["$ref"].removeprefix("#")

    def _visit(self, node: Schema, at: Pointer, base: str) -> None:
        if len(at) > _LONGEST_POINTER:
            raise RecursionError("The schema is nested too deeply for a client to compile")
        self._nodes[id(node)] = node
        base = self._take_identifiers(node, at, base)
        self._drop(node, *(k for k, value in node.items() if k in _READABLE and not _READABLE[k](value)))
        self._mend_objects(node)
        self._mend_arrays(node)
        # OpenAPI's keyword, which the TypeScript client knows, and refuses unless it agrees with `type`.
        if "nullable" in node and not (node["nullable"] is True and "type" in node):
            del node["nullable"]
            self.rewrote.add("nullable")
        self._exacting += [(node, k) for k in _NEED_EXACT_PARTS if k in node and node[k] != {}]
        if "$ref" in node:
            self._references.append((node, base))
        for steps, part in _parts(node):
            if isinstance(part, dict):
                self._visit(part, (*at, *steps), base)

    def _take_identifiers(self, node: Schema, at: Pointer, base: str) -> str:
        """Remove a node's identifiers, and note where they were. Gives the base URI within that node."""
        for keyword in _IDENTIFIERS:
            if keyword in node:
                self.rewrote.add(keyword)
                if isinstance(name := node.pop(keyword), str):
                    base, anchor = _resolved(base, name if keyword in ("$id", "id") else f"#{name}")
                    self._named.setdefault(f"{base}#{anchor}" if anchor else base, at)
        return base

    def _mend_objects(self, node: Schema) -> None:
        for keyword in _NAMED_SCHEMAS:
            for name, part in node.get(keyword, {}).items():
                if not _is_schema(part):
                    node[keyword][name] = {}
                    self.loosened.add(keyword)
        if not all(map(is_portable, node.get("patternProperties", ()))):
            self._drop(node, "patternProperties", "additionalProperties")

    def _mend_arrays(self, node: Schema) -> None:
        if isinstance(node.get("items"), list) and not self._is_before_2020:
            node["prefixItems"] = node.pop("items")
            if "additionalItems" in node:
                node["items"] = node.pop("additionalItems")
            self.rewrote.add("items")
        # Draft 7 applies `items` to a tuple's own members too.
        if "prefixItems" in node and node.get("items") is False:
            del node["items"]
            length = len(node["prefixItems"])
            node["maxItems"] = min(length, node.get("maxItems", length))
            self.rewrote.add("items")
        elif "prefixItems" in node and node.get("items") not in (True, {}):
            self._drop(node, "items")
        if node.get("minContains") == 0:
            self._drop(node, "contains", "minContains")

    def _point_directly(self, node: Schema, base: str) -> None:
        """Spell a reference as a pointer from the root, since the identifiers are gone."""
        uri, fragment = _resolved(base, node["$ref"])
        is_anchor = fragment and not fragment.startswith("/")
        start = self._named.get(f"{uri}#{fragment}" if is_anchor else uri)
        if start is None:
            self._drop(node, "$ref")
            return
        at = start if is_anchor else (*start, *_steps(fragment))
        if start or is_anchor or not node["$ref"].startswith("#"):
            node["$ref"] = "#" + "".join(f"/{_escaped(step)}" for step in at)
            self.rewrote.add("$ref")
        # A pointer may lead below a keyword that holds no schemas, such as OpenAPI's `components`.
        if isinstance(target := self._find(at), dict) and id(target) not in self._nodes:
            self._visit(target, at, uri)

    def _drop_broken_references(self) -> None:
        for node, _ in self._references:
            if "$ref" in node and not _is_schema(self._find(_steps(node["$ref"]))):
                self._drop(node, "$ref")

    def _relax(self) -> None:
        """Drop the keywords that need exact parts, since some client will read a part as allowing more."""
        if self.loosened or any(keyword not in _UNKNOWN_TO_DRAFT_7 for _, keyword in self._exacting):
            for node, keyword in self._exacting:
                if keyword == "oneOf":
                    node.setdefault("anyOf", node["oneOf"])
                self._drop(node, keyword)

    def _find(self, at: Pointer) -> object:
        found: Any = self._root
        try:
            for step in at:
                found = found[int(step) if isinstance(found, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def _drop(self, node: Schema, *keywords: str) -> None:
        for keyword in keywords:
            if keyword in node:
                del node[keyword]
                (self.rewrote if keyword in _LABELS else self.loosened).add(keyword)


def _parts(node: Schema) -> Iterator[tuple[Pointer, object]]:
    """What may be a schema directly below `node`, and the way there."""
    for keyword, value in node.items():
        if keyword in _NAMED_SCHEMAS or keyword == "dependencies":
            yield from (((keyword, name), part) for name, part in value.items())
        elif keyword in _LISTED_SCHEMAS or (keyword == "items" and isinstance(value, list)):
            yield from (((keyword, str(index)), part) for index, part in enumerate(value))
        elif keyword in _ONE_SCHEMA:
            yield (keyword,), value


def _resolved(base: str, reference: str) -> tuple[str, str]:
    """A reference's full URI, and its fragment. `urljoin` would lose a base such as `urn:a`."""
    uri, _, fragment = reference.partition("#")
    with suppress(ValueError):
        uri = urljoin(base, uri) if uri else base
    return uri, fragment


def _steps(fragment: str) -> Pointer:
    """RFC 6901, sections 4 and 6."""
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/")[1:])


def _escaped(step: str) -> str:
    return quote(step.replace("~", "~0").replace("/", "~1"), safe="$")


def is_portable(pattern: str) -> bool:
    r"""Whether both Python and JavaScript, in its strict Unicode mode, compile a pattern.

    JavaScript refuses `(?P<name>`, `(?i)`, `\Z` and a needless backslash. Python refuses `\p{L}`.
    """
    if not _COMMON_SYNTAX.fullmatch(pattern):
        return False
    # JavaScript refuses a repeated lookaround. This test cannot tell which group is repeated.
    if _LOOKAROUND.search(pattern) and _REPEATED_GROUP.search(pattern):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True
