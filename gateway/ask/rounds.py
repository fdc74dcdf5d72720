"""A server's round, split by who can answer, and the questions in it that are the person's."""

from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct

from gateway.ask.capabilities import BOTH_MODES, Modes
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.forms import FormField, read_form
from gateway.protocol.jsonrpc import Fields, Response, field, load, required
from gateway.protocol.rounds import Round, read_input_request, read_result, why_too_large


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


def split_round(method: str, response: Response, modes: Modes) -> InputRound | None:
    """The round in an `input_required` result, else None. A malformed or huge one is left to the client."""
    try:
        round = read_result(method, response)
    except RpcError:
        return None
    if not isinstance(round, Round) or why_too_large(round.requests):
        return None
    for_person = unshowable(round.requests, modes)
    for_client = {key: entry for key, entry in round.requests.items() if key not in for_person}
    return InputRound(round.state, for_client, for_person)


def unshowable(requests: Fields, modes: Modes) -> Fields:
    """The elicitations that a client with these modes cannot show."""
    return {key: entry for key, entry in requests.items() if _mode(entry) in BOTH_MODES - modes}


def read_question(entry: Raw) -> PersonQuestion:
    try:
        request = read_input_request(entry)
        message = required(request.params, "message", str)
        if request.mode == "url":
            if (url := field(request.params, "url", str)) is None:
                raise ValueError("a link needs a url")
            return PersonQuestion(message, url, [], {})
        schema = load(request.params.get("requestedSchema", b"{}"))
        form = read_form(schema)
        for each in form.fields:
            if each.obstacle:
                raise ValueError(f"the field {each.name[:80]!r} cannot be shown: {each.obstacle}")
        return PersonQuestion(message, None, form.fields, schema)
    except (ValueError, RpcError) as problem:
        raise RpcError(INTERNAL_ERROR, f"The server's question is malformed: {problem}") from None


def _mode(entry: Raw) -> str | None:
    with suppress(RpcError):
        return read_input_request(entry).mode
    return None
