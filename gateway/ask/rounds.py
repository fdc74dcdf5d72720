"""A server's `input_required` result, split by who can answer (2026-07-28, basic/patterns/mrtr)."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.ask.capabilities import BOTH_MODES, Modes
from gateway.ask.forms import FormField, read_fields
from gateway.protocol.bounds import ROUND_QUESTIONS
from gateway.protocol.envelope import COMPLETE, result_type
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, load, open_as


class InputRound(Struct):
    """The entries of one round. Roots, sampling and the modes that the client declares are the client's."""

    state: Raw | None
    for_client: Fields
    for_person: Fields


class PersonQuestion(Struct):
    """A form with its fields, or a link with its `url`."""

    message: str
    url: str | None
    fields: list[FormField]
    schema: dict[str, Any]


class _Elicitation(Struct, rename="camel"):
    message: str
    mode: Literal["form", "url"] | None = None
    url: str | None = None
    requested_schema: dict[str, Any] | None = None


def read_round(response: Response, modes: Modes) -> InputRound | None:
    """The round in an `input_required` result, else None. A malformed or huge one is left to the client."""
    result = response.result
    if result is None or result.get("resultType", COMPLETE) == COMPLETE:
        return None
    try:
        if result_type(result) != "input_required":
            return None
        entries = field(result, "inputRequests", Fields) or {}
    except RpcError:
        return None
    if len(entries) > ROUND_QUESTIONS:
        return None
    state = result.get("requestState")
    for_person = {key: entry for key, entry in entries.items() if _mode(entry) in BOTH_MODES - modes}
    for_client = {key: entry for key, entry in entries.items() if key not in for_person}
    return InputRound(None if state == Raw(b"null") else state, for_client, for_person)


def read_question(entry: Raw) -> PersonQuestion:
    try:
        asked = msgspec.convert(load(entry).get("params"), _Elicitation)
        if asked.mode == "url":
            if asked.url is None:
                raise ValueError("a link needs a url")
            return PersonQuestion(asked.message, asked.url, [], {})
        schema = asked.requested_schema or {}
        return PersonQuestion(asked.message, None, read_fields(schema), schema)
    except ValueError as problem:
        raise RpcError(INTERNAL_ERROR, f"The server's question is malformed: {problem}") from None


def _mode(entry: Raw) -> str | None:
    try:
        request = open_as(entry, Fields)
        if field(request, "method", str) == "elicitation/create":
            return field(field(request, "params", Fields) or {}, "mode", str) or "form"
    except (msgspec.DecodeError, RpcError):
        pass
    return None
