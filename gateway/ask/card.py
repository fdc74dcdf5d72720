"""A question or its outcome as HTML, and a posted form as an answer. The page and the view share both."""

import hashlib
import logging
import math
import re
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct
from yarl import URL

from gateway.ask.capabilities import read_question
from gateway.ask.parking import Parking
from gateway.ask.record import Action, Answered, ParkedCall, take_answer
from gateway.ask.replies import subject
from gateway.pages import html_of
from gateway.protocol.forms import FormField, spelled
from gateway.protocol.jsonrpc import Fields, TooManyValues, open_as

ARGUMENT_CHARACTERS = 20_000

_NUMBER = re.compile(r"[+-]?(\d{1,100}\.?\d{0,100}|\.\d{1,100})([eE][+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?(?!0)\d{1,3},\d{3}")
"""Either a thousand or a fraction, depending on who wrote it."""
_SIGNS = str.maketrans(
    "\N{ARABIC DECIMAL SEPARATOR}\N{FULLWIDTH FULL STOP}\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}", "..--"
)
# Browsers drop white space from a URL and read \ as /, so they might find another host than the page names.
_PLAIN_WEB_URL = re.compile(r"https?://[^\s\\\x00-\x1f]+", re.IGNORECASE)

log = logging.getLogger("eragate")


class UnreadableForm(Exception):
    """What was posted is not a question's form."""


class Control(Struct):
    """A field as the page shows it. Inputs and options are numbered, since a name may be any text."""

    name: str
    field: FormField
    entered: list[str]
    """A text, or the positions of the chosen options, or "on" or "off" for a boolean."""
    problem: str | None = None

    @property
    def is_box(self) -> bool:
        """A box cannot be left unanswered, so a boolean that may be is shown as a choice."""
        return self.field.kind == "boolean" and (self.field.is_required or self.field.default is not None)

    @property
    def value(self) -> Any:
        """The entered value, or None. Text that is not of the field's kind stays text, for it to refuse."""
        field, text = self.field, self.entered[0] if self.entered else ""
        chosen = [value for index, (value, _) in enumerate(field.options) if str(index) in self.entered]
        if field.kind == "boolean":
            return text == "on" if text or self.is_box else None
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
        return text if field.kind == "string" else _as_number(text)

    def check(self) -> None:
        value, field = self.value, self.field
        self.problem = field.problem_with(value)
        if value is None and not self.problem and field.default not in (None, "", []):
            usual = next(
                (title for it, title in field.options if it == field.default), spelled(field.default)
            )
            self.problem = f"This cannot be left empty: the tool would use {usual} instead."

    def _clears_default(self) -> bool:
        """If an emptied field were left out, the server would put its default back."""
        return bool(self.field.default)


class Card(Struct):
    """What to show of a parked call, or of one that is gone."""

    parked: ParkedCall | None
    refused: list[Control] | None = None
    """The controls as they were posted, if one has a problem."""
    is_late: bool = False
    """What was posted came too late to be used."""

    @property
    def html(self) -> str:
        if (parked := self.parked) is None:
            return notice("gone")
        kind, _, name = subject(parked).partition(" ")
        values: dict[str, Any] = {"call": parked, "kind": kind, "name": name, "is_late": self.is_late}
        if parked.stage != "person":
            return html_of("ask/outcome.html", state=parked.outcome or parked.stage, **values)
        question = read_question(parked.question)
        return html_of(
            "ask/question.html",
            question=question,
            controls=self.refused or _with_defaults(question.fields),
            host=_host(question.url or ""),
            arguments=_arguments(parked),
            minutes=max(math.ceil((parked.expires - time.time()) / 60), 1),
            salt=secrets.token_hex(16),
            **values,
        )


def notice(state: str) -> str:
    """A page that says nothing of any question."""
    return html_of("ask/outcome.html", state=state, call=None, is_late=False)


async def take_form(parking: Parking, parked: ParkedCall, form: str, who: str) -> Card:
    """Record the answer in a URL-encoded form, and give what to show next."""
    try:
        posted = parse_qs(form, errors="strict")
        [number] = map(int, posted["number"])
        action = msgspec.convert(posted["action"], tuple[Action])[0]
    except (ValueError, KeyError):
        raise UnreadableForm from None
    # The form holds a salt that is not kept, so the digest tells nothing of the values.
    click = hashlib.sha256(form.encode()).hexdigest()[:16]
    if parked.stage == "person" and parked.number == number:
        question, content = read_question(parked.question), None
        if action == "accept" and question.url is None:
            controls = _as_posted(question.fields, posted)
            if any(control.problem for control in controls):
                return Card(parked, controls)
            content = {each.field.name: each.value for each in controls if each.value is not None}
        given = Answered(number, question.message, action, click)
        if answered := await parking.change(parked.id, lambda it: take_answer(it, given, content)):
            log.info("%s answered %s to a question of %r", who, action, parked.name)
            return Card(answered)
    current = await parking.get(parked.id)
    return Card(current, is_late=not (current and any(it.click == click for it in current.history)))


def _with_defaults(fields: list[FormField]) -> list[Control]:
    return [Control(f"f{index}", field, _default(field)) for index, field in enumerate(fields)]


def _as_posted(fields: list[FormField], posted: dict[str, list[str]]) -> list[Control]:
    controls = _with_defaults(fields)
    for control in controls:
        control.entered = posted.get(control.name, [])
        control.check()
    return controls


def _as_number(text: str) -> int | Decimal | str:
    """The number, in any script's digits and with a decimal point or comma. Else the text."""
    plain = text.translate(_SIGNS)
    if _THOUSANDS.fullmatch(plain) or not _NUMBER.fullmatch(plain := plain.replace(",", ".")):
        return text
    number = Decimal(plain)
    return int(number) if number == int(number) else number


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


def _host(url: str) -> str | None:
    """In ASCII, so that no look-alike letter passes. None for a URL that must not be a link."""
    with suppress(ValueError):
        if _PLAIN_WEB_URL.fullmatch(url):
            return URL(url).raw_host
    return None


def _arguments(parked: ParkedCall) -> list[tuple[str, str, int]]:
    """Each argument's name, its text, and how many characters of that are left out."""
    given = parked.params.get("arguments", msgspec.Raw(b"null"))
    try:
        arguments = {} if given == msgspec.Raw(b"null") else open_as(given, Fields)
    except (msgspec.ValidationError, TooManyValues):
        arguments = {"arguments": given}
    shown = []
    for name, value in arguments.items():
        data = bytes(value)
        text = msgspec.json.decode(data) if data.startswith(b'"') else data.decode()
        shown.append((name, text[:ARGUMENT_CHARACTERS], max(len(text) - ARGUMENT_CHARACTERS, 0)))
    return shown
