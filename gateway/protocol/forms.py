"""The fields of a form, and which values they take (2026-07-28, client/elicitation, "Requested Schema").

The question page and the reshaping for old clients both read a form here, so they agree on what it means.
"""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct
from pydantic_core import SchemaError, SchemaValidator, core_schema

from gateway.protocol.jsonrpc import encode

Kind = Literal["string", "number", "integer", "boolean", "choice", "choices"]
Definition = dict[str, Any]
Amount = Decimal | int

_TYPES: dict[Kind, list[type]] = {
    "string": [str],
    "boolean": [bool],
    "integer": [int],
    "number": [int, Decimal],
}
_EXPECTED = {
    "string": "Enter text.",
    "number": "Enter a number, such as 12.5.",
    "integer": "Enter a whole number.",
    "boolean": "Answer true or false.",
    "choice": "Choose one of the options.",
    "choices": "Choose from the options.",
    "email": "Enter an email address, such as name@example.com.",
    "uri": "Enter a whole address, such as https://example.com.",
    "date": "Enter a date, such as 2026-07-28.",
    "date-time": "Enter a date and a time, such as 2026-07-28T14:30:00Z.",
}
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_FORMATS = {
    "email": re.compile(r"[^@\s]+@[^@\s]+"),
    "uri": re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S+"),
    "date": re.compile(_DATE),
    "date-time": re.compile(_DATE + r"T[0-9:]{8}(\.[0-9]+)?(Z|[+-][0-9:]{5})"),
}


class Bounds(Struct, frozen=True):
    """The limits on a number, on the length of a text, or on how many options are chosen."""

    least: Amount | None = None
    most: Amount | None = None
    excludes_least: bool = False
    excludes_most: bool = False

    def admit(self, amount: Amount) -> bool:
        least, most = self.least, self.most
        is_too_small = least is not None and (amount <= least if self.excludes_least else amount < least)
        is_too_large = most is not None and (amount >= most if self.excludes_most else amount > most)
        return not (is_too_small or is_too_large)

    @property
    def words(self) -> str:
        """Such as "at least 1 and less than 5". Empty if there are no limits."""
        ends = [
            ("more than" if self.excludes_least else "at least", self.least),
            ("less than" if self.excludes_most else "at most", self.most),
        ]
        return " and ".join(f"{words} {amount}" for words, amount in ends if amount is not None)


class FormField(Struct):
    """One property of a requested schema."""

    name: str
    definition: Definition
    """Its schema without references and nulls, which many clients cannot follow."""
    is_required: bool
    kind: Kind = "string"
    title: str = ""
    description: str = ""
    format: str | None = None
    pattern: str | None = None
    options: list[tuple[Any, str]] = []
    """Each value with its title."""
    bounds: Bounds = Bounds()
    obstacle: str | None = None
    """Why the specification's forms cannot show it. Only the first three fields are then set."""

    @property
    def default(self) -> Any:
        return self.definition.get("default")

    @property
    def limits(self) -> str:
        """The bounds in words, such as "1 to 5 characters"; empty if there are none."""
        bounds, words = self.bounds, self.bounds.words
        least, most = bounds.least, bounds.most
        if least is not None and most is not None and not (bounds.excludes_least or bounds.excludes_most):
            words = f"exactly {most}" if least == most else f"{least} to {most}"
        unit = {"string": " character", "choices": " option"}.get(self.kind, "") if words else ""
        return words + unit + ("s" if unit and (least if most is None else most) != 1 else "")

    def problem_with(self, value: Any) -> str | None:
        """What to tell whoever gave `value`, which is None for no answer."""
        if value is None:
            return "This needs an answer." if self.is_required else None
        if not self._has_kind(value):
            return _EXPECTED[self.kind]
        if self.format and not _has_format(value, self.format):
            return _EXPECTED[self.format]
        if not self.bounds.admit(len(value) if self.kind in ("string", "choices") else value):
            verb = {"string": "Use", "choices": "Choose"}.get(self.kind, "The number must be")
            return f"{verb} {self.limits}."
        if self.pattern and not _may_match(value, self.pattern):
            return f"This must match the pattern {self.pattern}"
        return None

    def _has_kind(self, value: Any) -> bool:
        values = [option for option, _ in self.options]
        if self.kind == "choice":
            return value in values
        if self.kind == "choices":
            return isinstance(value, list) and all(each in values for each in value)
        return type(value) in _TYPES[self.kind]


class Form(Struct):
    """A `requestedSchema`."""

    fields: list[FormField]
    required: list[str] | None
    dialect: str | None


class _Schema(Struct):
    properties: dict[str, Definition] | tuple[()] | None = None
    """It may be `[]`, which is how PHP and Lua write an empty object."""
    required: list[str] | None = None
    dialect: str | None = msgspec.field(default=None, name="$schema")
    shared: dict[str, Definition] = msgspec.field(default_factory=dict, name="$defs")
    definitions: dict[str, Definition] = {}


class _Option(Struct):
    const: Any
    title: str | None = None


class _Property(Struct, rename="camel"):
    type: Literal["string", "number", "integer", "boolean", "array"] = "string"
    title: str = ""
    description: str = ""
    format: str | None = None
    pattern: str | None = None
    minimum: Decimal | None = None
    maximum: Decimal | None = None
    exclusive_minimum: Decimal | None = None
    exclusive_maximum: Decimal | None = None
    min_length: int | None = None
    max_length: int | None = None
    min_items: int | None = None
    max_items: int | None = None
    enum: list[Any] = []
    enum_names: list[str] = []
    one_of: list[_Option] = []
    any_of: list[_Option] = []
    items: "_Property | None" = None

    def options(self) -> list[tuple[Any, str]]:
        titles = dict(enumerate(self.enum_names))
        plain = [_Option(value, titles.get(index)) for index, value in enumerate(self.enum)]
        return [
            (each.const, each.title or spelled(each.const)) for each in self.one_of or self.any_of or plain
        ]

    def number_bounds(self) -> Bounds:
        given = self.minimum, self.maximum, self.exclusive_minimum, self.exclusive_maximum
        if not all(bound is None or bound.is_finite() for bound in given):
            raise ValueError("minimum and maximum must be numbers")
        least, most, above, below = given
        excludes_least = above is not None and (least is None or above >= least)
        excludes_most = below is not None and (most is None or below <= most)
        return Bounds(
            above if excludes_least else least,
            below if excludes_most else most,
            excludes_least,
            excludes_most,
        )


def read_form(schema: Any) -> Form:
    """The form in a decoded `requestedSchema`. Raises `ValueError` if it is none."""
    root = msgspec.convert(schema, _Schema)
    references = {f"#/$defs/{name}": it for name, it in root.shared.items()}
    references |= {f"#/definitions/{name}": it for name, it in root.definitions.items()}
    fields = []
    for name, declared in (root.properties or {}).items():
        field = FormField(name, _self_contained(declared, references), name in (root.required or ()))
        try:
            _describe(field, msgspec.convert(field.definition, _Property))
        except ValueError as problem:
            field.obstacle = str(problem)
        fields.append(field)
    return Form(fields, root.required, root.dialect)


def spelled(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def _self_contained(
    field: Definition, references: dict[str, Definition], is_item: bool = False
) -> Definition:
    """pydantic and zod write an optional field as a union with null, and an enum as a reference."""
    match field:
        case {"anyOf": [dict() as inner, {"type": "null"}] | [{"type": "null"}, dict() as inner]}:
            field = {**inner, **field, "anyOf": inner.get("anyOf")}
        case {"allOf": [dict() as inner]}:
            field = {**inner, **field, "allOf": None}
        case {"type": [kind, "null"] | ["null", kind]}:
            field = {**field, "type": kind}
    if (referred := references.get(str(field.get("$ref")))) is not None:
        field = {**referred, **field, "$ref": None}
    if not is_item and isinstance(items := field.get("items"), dict):
        field = {**field, "items": _self_contained(items, references, is_item=True)}
    return {keyword: value for keyword, value in field.items() if value is not None}


def _describe(field: FormField, given: _Property) -> None:
    if "$ref" in field.definition:
        raise ValueError("its $ref leads nowhere")
    field.title, field.description = given.title or field.name, given.description
    if given.type == "array":
        if not (options := given.items.options() if given.items else []):
            raise ValueError("a list needs options to choose from")
        field.kind, field.options, field.bounds = "choices", options, Bounds(given.min_items, given.max_items)
    elif given.type != "boolean" and (options := given.options()):
        field.kind, field.options = "choice", options
    elif given.type == "string":
        field.bounds, field.pattern = Bounds(given.min_length or None, given.max_length), given.pattern
        field.format = given.format if given.format in _FORMATS else None
    else:
        field.kind, field.bounds = given.type, Bounds() if given.type == "boolean" else given.number_bounds()


def _may_match(value: str, pattern: str) -> bool:
    """pydantic's engine takes linear time, unlike `re`. What it cannot run is left to the server."""
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(value)
    return True


def _has_format(value: str, format: str) -> bool:
    if not _FORMATS[format].fullmatch(value):
        return False
    try:
        if format.startswith("date"):
            (date if format == "date" else datetime).fromisoformat(value)
    except ValueError:
        return False
    return True
