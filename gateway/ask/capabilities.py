"""Which of a round's questions a client can show (2026-07-28, client/elicitation), and the others."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.envelope import CLIENT_CAPABILITIES, QUESTION_EXTENSIONS
from gateway.protocol.errors import INTERNAL_ERROR, MISSING_CAPABILITY, Error, RpcError
from gateway.protocol.forms import FormField, read_form
from gateway.protocol.jsonrpc import Fields, Response, TooManyValues, field, load, open_as, raw, required
from gateway.protocol.rounds import Round, read_input_request, read_result, why_too_large
from gateway.settings.models import AskSettings, matches
from gateway.upstream.seam import Notify, Request, Sending, Upstream

Modes = frozenset[str]
BOTH_MODES: Modes = frozenset({"form", "url"})

_REMEMBERED_BYTES = 1024


class _Capabilities(Struct):
    elicitation: Fields | None = None


class _Refusal(Struct, rename="camel"):
    required_capabilities: _Capabilities


def modes_of(meta: Fields) -> Modes:
    """The client's elicitation modes. If unreadable they count as both, for the server to judge."""
    declared = bytes(meta.get(CLIENT_CAPABILITIES, b""))
    return _remembered_modes(declared) if len(declared) <= _REMEMBERED_BYTES else _read_modes(declared)


class DeclaringBoth(NamedTuple):
    """A server that is told that each client can show forms and links."""

    server: Upstream

    def send(self, request: Request, notify: Notify) -> Sending:
        capabilities = field(request.meta, CLIENT_CAPABILITIES, Fields) or {}
        own = field(capabilities, "elicitation", Fields) or {}
        if "form" not in modes_of(request.meta):
            for group in capabilities.keys() & {"extensions", "experimental"}:
                named = (field(capabilities, group, Fields) or {}).items()
                capabilities[group] = raw({k: v for k, v in named if not matches(k, QUESTION_EXTENSIONS)})
        modes = {"form": Raw(b"{}"), "url": Raw(b"{}"), **own}
        meta = {**request.meta, CLIENT_CAPABILITIES: raw({**capabilities, "elicitation": modes})}
        return self.server.send(msgspec.structs.replace(request, meta=meta), notify)


def wants_elicitation(failure: Error | None) -> bool:
    """Whether the error says that the client lacks the elicitation capability (-32021)."""
    if failure and failure.code == MISSING_CAPABILITY and isinstance(failure.data, Raw):
        with suppress(msgspec.DecodeError, TooManyValues):
            refusal = open_as(failure.data, _Refusal)
            return refusal.required_capabilities.elicitation is not None
    return False


def _read_modes(declared: bytes) -> Modes:
    try:
        modes = msgspec.json.decode(declared, type=_Capabilities).elicitation
    except msgspec.DecodeError:
        return BOTH_MODES
    # An empty object means forms alone.
    return frozenset() if modes is None else BOTH_MODES.intersection(modes or ["form"])


_remembered_modes = lru_cache(256)(_read_modes)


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


_ADVICE = ". Start eragate with --ask link (or browser, or chat), and it will put the question to the user."


def advised(settings: AskSettings, error: Error) -> Error:
    """The error, with advice if it says that the client lacks elicitation."""
    if settings.is_on or not wants_elicitation(error):
        return error
    return Error(error.code, error.message.rstrip(".") + _ADVICE, error.data)


def advice_on_round(settings: AskSettings, meta: Fields, requests: Fields) -> str:
    """Words to end an error with, if the round has a question that the client of `meta` cannot show."""
    is_helpful = not settings.is_on and not why_too_large(requests) and unshowable(requests, modes_of(meta))
    return _ADVICE if is_helpful else ""
