"""LEGACY elicitation forms: fields that a client cannot show, and their answers read back.

2025-06-18 has no multi-select, no titled enum and no default but a boolean's (client/elicitation).
"""

import re
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.forms import Bounds, Definition, FormField, read_form, spelled
from gateway.protocol.jsonrpc import NULL, Fields, Unreadable, load, raw

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)", re.ASCII)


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
        if not (bounds := Bounds(self.least, self.most)).admit(len(chosen)):
            raise BadAnswer(f"Choose {bounds.words} of the options of {self.title or name!r}")
        return raw(chosen)


class NumberAsText(Struct, tag="number", omit_defaults=True):
    """Stands in for a number field: shown as text, and read back as a number."""

    whole: bool
    least: Decimal | None
    most: Decimal | None
    required: bool = False
    title: str = ""
    excludes_least: bool = False
    excludes_most: bool = False

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.least, self.most, self.excludes_least, self.excludes_most)

    @property
    def wanted(self) -> str:
        return ", ".join(filter(None, ["a whole number" if self.whole else "a number", self.bounds.words]))

    def read(self, name: str, content: Fields) -> Raw | None:
        text = str(load(content.pop(name))).strip() if name in content else ""
        if not text and not self.required:
            return None
        if _NUMBER.fullmatch(text) and self.bounds.admit(number := Decimal(text)):
            if not self.whole:
                return raw(number)
            if number == number.to_integral_value():
                return raw(number.to_integral_value())
        label = self.title or name
        raise BadAnswer(f"{label!r} must be {self.wanted}, in digits with no separator but a decimal point")


StandIn = MultiSelectAsCheckboxes | NumberAsText


def reshape(schema: Raw, rich: bool, simple: bool) -> tuple[Raw, dict[str, StandIn]]:
    """The form to show, and by field name what stands in for the fields that it replaces.

    Only the specified keys stay at the root: Codex refuses a form that has a `title` there.
    """
    form = read_form(load(schema))
    required = form.required or []
    shown: dict[str, Definition] = {}
    stand_ins: dict[str, StandIn] = {}
    for field in form.fields:
        if field.definition.get("type") == "array" and (simple or not rich):
            boxes, stand_ins[field.name] = _as_checkboxes(field, {*(it.name for it in form.fields), *shown})
            shown |= boxes
            required = [other for other in required if other != field.name]
            continue
        if simple and field.kind in ("number", "integer"):
            text, stand_ins[field.name] = _as_text(field)
            field = FormField(field.name, text, field.is_required)
        shown[field.name] = field.definition if rich else _for_2025_06_18(field)
    root: dict[str, Any] = {"$schema": form.dialect} if rich and form.dialect else {}
    root |= {"type": "object", "properties": shown}
    if form.required is not None:
        root["required"] = required
    return raw(root), stand_ins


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
        field["default"] = spelled(value) if field.get("type") == "string" else value
        if hides_defaults and not is_box:
            field["description"] = _description_with(field, f"you entered: {spelled(value)}")
    return raw(form)


def _for_2025_06_18(field: FormField) -> Definition:
    """The field with a titled enum as `enumNames`, and any default but a boolean's in its description."""
    shown = dict(field.definition)
    if field.kind == "choice" and shown.keys() & {"oneOf", "anyOf"}:
        shown = {keyword: value for keyword, value in shown.items() if keyword not in ("oneOf", "anyOf")}
        shown["enum"], shown["enumNames"] = map(list, zip(*field.options, strict=True))
    if "default" in shown and field.kind != "boolean":
        default = shown.pop("default")
        label = next((title for value, title in field.options if value == default), spelled(default))
        shown["description"] = _description_with(shown, f"default: {label}")
    return shown


def _as_checkboxes(
    field: FormField, taken: set[str]
) -> tuple[dict[str, Definition], MultiSelectAsCheckboxes]:
    if field.obstacle:
        raise msgspec.ValidationError(f"the list {field.name!r} has no options to show ({field.obstacle})")
    least, most = field.definition.get("minItems"), field.definition.get("maxItems")
    ticked = msgspec.convert(field.default or [], list[Any])
    description = _description_with(field.definition, f"choose {Bounds(least or None, most).words or 'any'}")
    boxes: dict[str, Definition] = {}
    options: Fields = {}
    for number, (value, title) in enumerate(field.options, 1):
        box = f"{field.name}_{number}"
        while box in taken:
            box += "_"
        options[box] = raw(value)
        boxes[box] = {
            "type": "boolean",
            "title": f"{field.title}: {title}",
            "description": description,
            "default": value in ticked,
        }
    # Leaving the field out would bring back a default that the person has just unticked.
    optional = not field.is_required and not (ticked and least)
    return boxes, MultiSelectAsCheckboxes(options, optional, least, most, field.title)


def _as_text(field: FormField) -> tuple[Definition, NumberAsText]:
    bounds = field.bounds
    least, most = (None if bound is None else Decimal(bound) for bound in (bounds.least, bounds.most))
    is_required = field.is_required and field.default is None
    number = NumberAsText(
        field.kind == "integer",
        least,
        most,
        is_required,
        field.title,
        bounds.excludes_least,
        bounds.excludes_most,
    )
    text = {"type": "string", "description": _description_with(field.definition, number.wanted)}
    if "title" in field.definition:
        text["title"] = field.title
    if field.default is not None:
        text["default"] = spelled(field.default)
    return text, number


def _description_with(field: Definition, note: str) -> str:
    return f"{field['description']} ({note})" if field.get("description") else note[0].upper() + note[1:]
