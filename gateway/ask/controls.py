"""A form's fields as HTML controls: values as the text of inputs, and posted text as values."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct

from gateway.protocol.forms import FormField

_NUMBER = re.compile(r"[+-]?([0-9]{1,100}\.?[0-9]{0,100}|\.[0-9]{1,100})([eE][+-]?[0-9]{1,2})?")


class Control(Struct):
    """A field as the page shows it. Inputs and options are numbered, since a name may be any text."""

    name: str
    field: FormField
    entered: list[str]
    """A text, or the positions of the chosen options, or "on" for a ticked box."""
    problem: str | None = None

    @property
    def value(self) -> Any:
        """The entered value, or None. Text that is not of the field's kind stays text, for it to refuse."""
        field, text = self.field, self.entered[0] if self.entered else ""
        chosen = [value for index, (value, _) in enumerate(field.options) if str(index) in self.entered]
        if field.kind == "boolean":
            return bool(text)
        if field.kind == "choice":
            return chosen[0] if chosen else None
        if field.kind == "choices":
            return chosen if chosen or field.is_required or self._clears_default() else None
        if field.kind == "string" and not field.format:
            # Browsers send every line break as CRLF.
            return text.replace("\r\n", "\n") or ("" if self._clears_default() else None)
        if not (text := text.strip()):
            return None
        if field.format == "date-time":
            return f"{moment.isoformat()}Z" if (moment := _in_utc(text)) else text
        if field.kind == "string" or not _NUMBER.fullmatch(text):
            return text
        number = Decimal(text)
        return int(number) if number == int(number) else number

    def _clears_default(self) -> bool:
        """If an emptied field were left out, the server would put its default back."""
        return bool(self.field.default)


def with_defaults(fields: list[FormField]) -> list[Control]:
    return [Control(f"f{index}", field, _default(field)) for index, field in enumerate(fields)]


def as_posted(fields: list[FormField], posted: dict[str, list[str]]) -> list[Control]:
    controls = with_defaults(fields)
    for control in controls:
        control.entered = posted.get(control.name, [])
        control.problem = control.field.problem_with(control.value)
    return controls


def _default(field: FormField) -> list[str]:
    default = field.default
    if field.kind == "boolean":
        return ["on"] if default is True else []
    if default is None:
        return []
    if field.options:
        chosen = default if isinstance(default, list) else [default]
        return [str(index) for index, (value, _) in enumerate(field.options) if value in chosen]
    if field.format == "date-time" and (moment := _in_utc(str(default))):
        return [moment.isoformat(timespec="seconds")]
    return [str(default)]


def _in_utc(text: str) -> datetime | None:
    """A page without a script cannot learn the person's time zone, so its times are in UTC."""
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    return None
