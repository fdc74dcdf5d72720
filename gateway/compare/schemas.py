"""Whether one JSON Schema takes every value that another does. What cannot be shown counts as no."""

import operator
import re
from typing import Any

import msgspec

from gateway.compare.documents import Object, member

PROSE = frozenset({"title", "description", "examples", "deprecated", "enumNames", "$comment", "$schema"})
DEFINITIONS = ("$defs", "definitions")
LOST = "something is lost"
UNDECIDED = "its effect cannot be decided"
_NARROWER = "an input takes fewer values"

_ALL_TYPES = ("null", "boolean", "number", "string", "array", "object")
_KEYWORDS = {
    "number": ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("minItems", "maxItems", "uniqueItems", "items"),
    "object": ("minProperties", "maxProperties", "required"),
}
_ABOUT = {keyword: kind for kind, keywords in _KEYWORDS.items() for keyword in keywords}
_ENTANGLED = re.compile(r"patternProperties|prefixItems|additionalItems|unevaluated.*|minContains")
"""Keywords whose meaning and that of their neighbours depend on each other."""
_REFERENCE = re.compile(r'"\$ref":"(#[^"]*)"')
_encode = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


def why_not_within(given: Any, taken: Any, is_output: bool) -> str | None:
    """Why `taken` may refuse a value that fits `given`, or lacks a field. None if it is sure to take all.

    For an input, `given` is the old schema. For an output it is the new one. Nobody is taken to send or read
    a field that their schema does not name.
    """
    try:
        return _Containment(given, taken, is_output).why_not(given, taken)
    except (RecursionError, TypeError, AttributeError, LookupError):  # A malformed schema.
        return UNDECIDED


class _Containment:
    """One question of `why_not_within`, with the two roots that references start from."""

    def __init__(self, given: Any, taken: Any, is_output: bool) -> None:
        self._given, self._taken = given, taken
        self._is_output = is_output
        self._known: dict[bytes, str | None] = {}

    def why_not(self, given: Any, taken: Any) -> str | None:
        if (pair := _encode([given, taken])) not in self._known:
            self._known[pair] = None  # A schema may refer to itself.
            self._known[pair] = self._decide(given, taken)
        return self._known[pair]

    def _decide(self, given: Any, taken: Any) -> str | None:
        if given is False or self._same(given, taken):
            return None
        if taken is False:
            return _NARROWER
        is_root = given is self._given
        given, taken = _rules(given), _rules(taken)
        if (cases := self._cases(given, taken)) is not None:
            return next(filter(None, (self.why_not(case, taken) for case in cases)), None)
        if any(map(_ENTANGLED.fullmatch, given | taken)):
            return UNDECIDED
        if not self._is_output and given.get("default") not in (None, taken.get("default")):
            return "a default has changed"
        for keyword in sorted(taken, key=lambda it: it != "type"):
            if reason := self._unmet(keyword, given, taken):
                return reason
        return self._unmet_fields(given, taken, is_root) if "object" in _types(given) else None

    def _cases(self, given: Object, taken: Object) -> list[Object] | None:
        """`given` as simpler schemas that together take all its values, if it has any."""
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            is_shared = keyword != "$ref" and self._same(given.get(keyword), taken.get(keyword))
            if keyword in given and not is_shared:
                rest = {name: rule for name, rule in given.items() if name != keyword}
                parts = [_resolve(self._given, given[keyword])] if keyword == "$ref" else given[keyword]
                cases = [_rules(part) for part in parts if part is not False]
                if not any(rest.keys() & case.keys() - {"default"} for case in cases):
                    return [case | rest for case in cases]
        return [given | {"type": it} for it in given["type"]] if isinstance(given.get("type"), list) else None

    def _unmet(self, keyword: str, given: Object, taken: Object) -> str | None:
        """Why a value of `given` may break this rule of `taken`."""
        had, rule, types = given.get(keyword), taken[keyword], _types(given)
        is_idle = keyword in _ABOUT and _ABOUT[keyword] not in {
            it.replace("integer", "number") for it in types
        }
        if is_idle or (keyword in given and self._same({keyword: had}, {keyword: rule})):
            return None
        bare = {name: it for name, it in given.items() if name != "default"}
        match keyword:
            case "default" | "properties" | "additionalProperties":
                return None
            case "type":
                allowed = _types(taken) | ({"integer"} if "number" in _types(taken) else set())
                return None if types <= allowed else "the type has changed"
            case "enum" | "const":
                values = _values(given)
                fits = values is not None and values <= set(
                    map(_encode, rule if keyword == "enum" else [rule])
                )
                return None if fits else _NARROWER
            case "required":
                return None if set(rule) <= set(had or ()) else "something is newly required"
            case "items":
                return self.why_not(given.get("items", True), rule)
            case "$ref" | "allOf":
                parts = [_resolve(self._taken, rule)] if keyword == "$ref" else rule
                return next(filter(None, (self.why_not(bare, part) for part in parts)), None)
            case "anyOf":
                reasons = [self.why_not(bare, part) for part in rule] or [_NARROWER]
                return None if None in reasons else reasons[0]
            case _ if keyword in _ABOUT:
                is_within = operator.ge if "min" in keyword.lower() else operator.le
                is_bound = re.search("min|max", keyword.lower()) and had is not None
                return None if is_bound and is_within(given[keyword], rule) else _NARROWER
        return UNDECIDED

    def _unmet_fields(self, given: Object, taken: Object, is_root: bool) -> str | None:
        sent, read = member(given, "properties"), member(taken, "properties")
        old, new = (read, sent) if self._is_output else (sent, read)
        if old.keys() - new.keys() and taken.keys().isdisjoint({"$ref", "anyOf", "allOf"}):
            return LOST
        is_closed = (is_root or "properties" in given) and given.keys() <= {"type", "properties", "required"}
        others_sent = given.get("additionalProperties", not is_closed)
        others_read = taken.get("additionalProperties", True)
        pairs = [(given.get("additionalProperties", True), others_read)]
        for name in sent | read if "additionalProperties" in taken and not self._is_output else read:
            unnamed = (
                given.get("additionalProperties", True) if name in given.get("required", ()) else others_sent
            )
            pairs.append((sent.get(name, unnamed), read.get(name, others_read)))
        return next(filter(None, (self.why_not(*pair) for pair in pairs)), None)

    def _same(self, given: Any, taken: Any) -> bool:
        """Whether the two are alike, and so is all that they refer to."""
        pairs, seen = [(given, taken)], set[str]()
        for first, second in pairs:
            if (text := _encode(first)) != _encode(second):
                return False
            references = set(_REFERENCE.findall(text.decode())) - seen
            seen |= references
            pairs += [(_resolve(self._given, it), _resolve(self._taken, it)) for it in references]
        return True


def _rules(schema: Any) -> Object:
    entries = () if schema is True else schema.items()
    return {name: rule for name, rule in entries if name not in PROSE and name not in DEFINITIONS}


def _resolve(root: Any, reference: str) -> Any:
    start, *keys = reference.split("/")
    place = {"#": root}[start]
    for key in keys:
        place = place[int(key) if isinstance(place, list) and key.isdecimal() else key]
    return place


def _types(schema: Object) -> set[str]:
    kind = schema.get("type", _ALL_TYPES)
    return {kind} if isinstance(kind, str) else set(kind)


def _values(schema: Object) -> set[bytes] | None:
    """All the values that a schema can take, if it lists them."""
    if "const" in schema:
        return {_encode(schema["const"])}
    values = [None] if schema.get("type") == "null" else schema.get("enum")
    return None if values is None else set(map(_encode, values))
