"""LEGACY elicitation forms: fields that a client cannot show, and their answers read back.

2025-06-18 has no multi-select, no titled enum and no default but a boolean's (client/elicitation).
"""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from adapters.legacy.reshape.payloads import NULL
from gateway.protocol.jsonrpc import Fields, Unreadable, encode, load, raw

REMEMBERED_FORMS, REMEMBERED_BYTES = 256, 8192

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)", re.ASCII)

Property = dict[str, Any]


class BadAnswer(Exception):
    """A client's answer cannot be passed on. The error's text never quotes the answer."""


class Mistake(BadAnswer):
    """A person filled in a stand-in wrongly, which the client could not check. They can put it right."""

    def __init__(self, complaints: list[str], content: Fields) -> None:
        super().__init__(". ".join(complaints))
        self.content = content


class MultiSelectAsCheckboxes(Struct, tag="checkboxes", omit_defaults=True):
    """Stands in for a multi-select: shown as one boolean for each option, and read back as a list."""

    options: Fields
    """By the name of each box, the value that it stands for."""
    optional: bool
    least: int | None
    most: int | None
    title: str = ""

    def read(self, name: str, content: Fields) -> Raw | None:
        boxes = {box: load(content.pop(box)) for box in self.options if box in content}
        if not all(isinstance(ticked, bool) for ticked in boxes.values()):
            raise BadAnswer(f"Each option of {self.title or name!r} must be true or false")
        chosen = [self.options[box] for box, ticked in boxes.items() if ticked]
        if self.optional and not chosen and (self.least or not boxes):
            return None
        if not _within(len(chosen), self.least, self.most):
            raise BadAnswer(
                f"Choose{_bounds_in_words(self.least, self.most)} of the options of {self.title or name!r}"
            )
        return raw(chosen)


class NumberAsText(Struct, tag="number", omit_defaults=True):
    """Stands in for a number field: shown as text, and read back as a number."""

    whole: bool
    least: Decimal | None
    most: Decimal | None
    required: bool = False
    title: str = ""

    @property
    def wanted(self) -> str:
        bounds = _bounds_in_words(self.least, self.most)
        return ("a whole number" if self.whole else "a number") + (bounds and f",{bounds}")

    def read(self, name: str, content: Fields) -> Raw | None:
        text = str(load(content.pop(name))).strip() if name in content else ""
        if not text and not self.required:
            return None
        if _NUMBER.fullmatch(text) and _within(number := Decimal(text), self.least, self.most):
            if not self.whole:
                return raw(number)
            if number == number.to_integral_value():
                return raw(number.to_integral_value())
        label = self.title or name
        raise BadAnswer(f"{label!r} must be {self.wanted}, in digits with no separator but a decimal point")


StandIn = MultiSelectAsCheckboxes | NumberAsText


class _FormSchema(Struct):
    """The parts of a form's `requestedSchema` that reshaping reads."""

    properties: dict[str, Property] | tuple[()] | None = None
    """`properties` may be `[]`, which is how PHP and Lua write an empty object."""
    required: list[str] | None = None
    dialect: str | None = msgspec.field(default=None, name="$schema")
    definitions: dict[str, Property] = msgspec.field(default_factory=dict, name="$defs")


class _TitledOption(Struct):
    """One entry of a `oneOf` or `anyOf`: a value and its label."""

    const: Any
    title: str | None = None


class _ChoiceSchema(Struct, rename="camel"):
    """The schema of a choice, in any of the ways that its options can be listed."""

    enum: list[Any] = []
    enum_names: list[str] = []
    one_of: list[_TitledOption] = []
    any_of: list[_TitledOption] = []

    def options(self) -> list[tuple[Any, str]]:
        titles = dict(enumerate(self.enum_names))
        listed = [_TitledOption(value, titles.get(index)) for index, value in enumerate(self.enum)]
        return [(o.const, o.title or _spelled(o.const)) for o in self.one_of or self.any_of or listed]


class _MultiSelectSchema(Struct, rename="camel"):
    """The schema of a field in which several options can be chosen."""

    items: _ChoiceSchema
    default: list[Any] = []
    min_items: int | None = None
    max_items: int | None = None


def reshape(schema: Raw, rich: bool, simple: bool) -> tuple[Raw, dict[str, StandIn]]:
    """The form to show, and by field name what stands in for the fields that it replaces.

    Only the specified keys stay at the root: Codex refuses a form that has a `title` there.
    """
    return (_remembered if len(schema) <= REMEMBERED_BYTES else _reshape)(bytes(schema), rich, simple)


def _reshape(schema: bytes, rich: bool, simple: bool) -> tuple[Raw, dict[str, StandIn]]:
    form = msgspec.convert(load(schema), _FormSchema)
    asked, required = form.properties or {}, form.required or []
    shown: dict[str, Property] = {}
    stand_ins: dict[str, StandIn] = {}
    for name, declared in asked.items():
        field = _self_contained(declared, form.definitions)
        if field.get("type") == "array" and (simple or not rich):
            boxes, stand_ins[name] = _as_checkboxes(name, field, name in required, {*asked, *shown})
            shown |= boxes
            required = [other for other in required if other != name]
            continue
        if simple and field.get("type") in ("number", "integer"):
            field, stand_ins[name] = _as_text(field, name in required)
        shown[name] = field if rich else _for_2025_06_18(field)
    root: dict[str, Any] = {"$schema": form.dialect} if rich and form.dialect else {}
    root |= {"type": "object", "properties": shown}
    if form.required is not None:
        root["required"] = required
    return raw(root), stand_ins


_remembered = lru_cache(REMEMBERED_FORMS)(_reshape)


def restore(content: Fields, stand_ins: dict[str, StandIn]) -> Fields:
    """The content that the server asked for. Python clients send a skipped field as null."""
    restored = {name: value for name, value in content.items() if value != NULL}
    complaints = []
    for name, stand_in in stand_ins.items():
        try:
            if (value := stand_in.read(name, restored)) is not None:
                restored[name] = value
        except BadAnswer as complaint:
            complaints.append(str(complaint))
    if complaints:
        raise Mistake(complaints, content)
    return restored


def prefilled(shown: Raw, content: Fields, hides_defaults: bool) -> Raw:
    """A form that was shown, with the values of an answer to it as its defaults."""
    form = load(shown)
    for name, field in form["properties"].items():
        try:
            value = load(content.get(name, NULL))
        except Unreadable:
            continue
        is_box = field.get("type") == "boolean"
        if not isinstance(value, str | int | Decimal) or isinstance(value, bool) != is_box or value == "":
            continue
        field["default"] = _spelled(value) if field.get("type") == "string" else value
        if hides_defaults and not is_box:
            field["description"] = _description_with(field, f"you entered: {_spelled(value)}")
    return raw(form)


def _self_contained(field: Property, definitions: dict[str, Property]) -> Property:
    """The field without `$ref` and nulls. Pydantic writes those for an enum and for an optional field."""
    match field.get("anyOf"):
        case [dict() as kind, {"type": "null"}]:
            field = {**kind, **field, "anyOf": None}
    name = str(field.get("$ref")).removeprefix("#/$defs/")
    if name in definitions:
        field = {**definitions[name], **field, "$ref": None}
    if isinstance(items := field.get("items"), dict):
        field = {**field, "items": _self_contained(items, definitions)}
    return {keyword: value for keyword, value in field.items() if value is not None}


def _for_2025_06_18(field: Property) -> Property:
    """The field with a titled enum as `enumNames`, and any default but a boolean's in its description."""
    field = dict(field)
    options = msgspec.convert(field, _ChoiceSchema).options() if "oneOf" in field else []
    if options:
        del field["oneOf"]
        field |= {"enum": [value for value, _ in options], "enumNames": [title for _, title in options]}
    if "default" in field and field.get("type") != "boolean":
        default = field.pop("default")
        label = next((title for value, title in options if value == default), _spelled(default))
        field["description"] = _description_with(field, f"default: {label}")
    return field


def _as_checkboxes(
    name: str, field: Property, required: bool, taken: set[str]
) -> tuple[dict[str, Property], MultiSelectAsCheckboxes]:
    select = msgspec.convert(field, _MultiSelectSchema)
    bounds = _bounds_in_words(select.min_items or None, select.max_items)
    description = _description_with(field, f"choose{bounds or ' any'}")
    boxes: dict[str, Property] = {}
    options: Fields = {}
    for number, (value, title) in enumerate(select.items.options(), 1):
        box = f"{name}_{number}"
        while box in taken:
            box += "_"
        options[box] = raw(value)
        boxes[box] = {
            "type": "boolean",
            "title": f"{field.get('title', name)}: {title}",
            "description": description,
            "default": value in select.default,
        }
    if not options:
        raise msgspec.ValidationError(f"the list {name!r} has no options to choose from")
    # Leaving the field out would bring back a default that the person has just unticked.
    optional = not required and not (select.default and select.min_items)
    return boxes, MultiSelectAsCheckboxes(
        options, optional, select.min_items, select.max_items, str(field.get("title", ""))
    )


def _as_text(field: Property, required: bool) -> tuple[Property, NumberAsText]:
    bounds = field.get("minimum"), field.get("maximum")
    least, most = (Decimal(bound) if isinstance(bound, int | Decimal) else None for bound in bounds)
    number = NumberAsText(
        field["type"] == "integer",
        least,
        most,
        required and "default" not in field,
        str(field.get("title", "")),
    )
    text = {"type": "string", "description": _description_with(field, number.wanted)}
    if "title" in field:
        text["title"] = field["title"]
    if "default" in field:
        text["default"] = _spelled(field["default"])
    return text, number


def _description_with(field: Property, note: str) -> str:
    return f"{field['description']} ({note})" if field.get("description") else note[0].upper() + note[1:]


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def _within(amount: Decimal | int, least: Decimal | int | None, most: Decimal | int | None) -> bool:
    return (least is None or amount >= least) and (most is None or amount <= most)


def _bounds_in_words(least: object, most: object) -> str:
    limits = [f" {word} {n}" for word, n in (("at least", least), ("at most", most)) if n is not None]
    return " and".join(limits)
