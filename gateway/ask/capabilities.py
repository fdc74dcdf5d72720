"""Which of a round's questions a client can show (2026-07-28, client/elicitation), and the others."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.envelope import APPS_EXTENSION, CLIENT_CAPABILITIES, CLIENT_INFO, QUESTION_EXTENSIONS
from gateway.protocol.errors import INTERNAL_ERROR, MISSING_CAPABILITY, Error, RpcError
from gateway.protocol.forms import FormField, read_form
from gateway.protocol.jsonrpc import Fields, Response, TooManyValues, field, load, open_as, raw, required
from gateway.protocol.rounds import Round, read_input_request, read_result, why_too_large
from gateway.settings.models import AskSettings, matches
from gateway.upstream.seam import Notify, Request, Sending, Upstream

Modes = frozenset[str]
BOTH_MODES: Modes = frozenset({"form", "url"})

VIEW_TYPE = "text/html;profile=mcp-app"

_REMEMBERED_BYTES = 1024
_ADVICE = (
    '. eragate can ask the user instead: by default on a desktop or with auth.mode = "tokens", '
    "and anywhere with --ask link or --ask chat."
)

T = TypeVar("T")


class _Capabilities(Struct):
    elicitation: Fields | None = None


class _Refusal(Struct, rename="camel"):
    required_capabilities: _Capabilities


def _of_meta(key: str) -> Callable[[Callable[[bytes], T]], Callable[[Fields], T]]:
    """Makes a function of one member of `_meta`, and remembers its results: clients repeat themselves."""

    def decorate(read: Callable[[bytes], T]) -> Callable[[Fields], T]:
        remembered = lru_cache(256)(read)

        def of_meta(meta: Fields) -> T:
            member = bytes(meta.get(key, b"{}"))
            return remembered(member) if len(member) <= _REMEMBERED_BYTES else read(member)

        return of_meta

    return decorate


@_of_meta(CLIENT_CAPABILITIES)
def modes_of(declared: bytes) -> Modes:
    """The client's elicitation modes. If unreadable they count as both, for the server to judge."""
    try:
        modes = msgspec.json.decode(declared, type=_Capabilities).elicitation
    except msgspec.DecodeError:
        return BOTH_MODES
    # An empty object means forms alone.
    return frozenset() if modes is None else BOTH_MODES.intersection(modes or ["form"])


@_of_meta(CLIENT_CAPABILITIES)
def shows_apps(declared: bytes) -> bool:
    with suppress(RpcError, LookupError, TypeError):
        return VIEW_TYPE in load(declared)["extensions"][APPS_EXTENSION]["mimeTypes"]
    return False


@_of_meta(CLIENT_INFO)
def client_name(info: bytes) -> str:
    with suppress(RpcError, LookupError, TypeError):
        return str(load(info)["name"])[:200]
    return ""


@_of_meta(CLIENT_CAPABILITIES)
def _with_both_modes(declared: bytes) -> Raw:
    meta = {CLIENT_CAPABILITIES: Raw(declared)}
    capabilities = field(meta, CLIENT_CAPABILITIES, Fields) or {}
    own = field(capabilities, "elicitation", Fields) or {}
    if "form" not in modes_of(meta):
        for group in capabilities.keys() & {"extensions", "experimental"}:
            named = (field(capabilities, group, Fields) or {}).items()
            capabilities[group] = raw({k: v for k, v in named if not matches(k, QUESTION_EXTENSIONS)})
    return raw({**capabilities, "elicitation": {"form": {}, "url": {}, **own}})


class DeclaringBoth(NamedTuple):
    """A server that is told that each client can show forms and links."""

    server: Upstream

    def send(self, request: Request, notify: Notify) -> Sending:
        return self.server.send(_declaring(request, _with_both_modes(request.meta)), notify)


def masked(request: Request, mask: Collection[str]) -> Request:
    capabilities = field(request.meta, CLIENT_CAPABILITIES, Fields) or {}
    return _declaring(request, raw({name: it for name, it in capabilities.items() if name not in mask}))


def _declaring(request: Request, capabilities: Raw) -> Request:
    return msgspec.structs.replace(request, meta={**request.meta, CLIENT_CAPABILITIES: capabilities})


def wants_elicitation(failure: Error | None) -> bool:
    """Whether the error says that the client lacks the elicitation capability (-32021)."""
    if failure and failure.code == MISSING_CAPABILITY and isinstance(failure.data, Raw):
        with suppress(msgspec.DecodeError, TooManyValues):
            refusal = open_as(failure.data, _Refusal)
            return refusal.required_capabilities.elicitation is not None
    return False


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
    return split(round, modes) if isinstance(round, Round) else None


def split(round: Round, modes: Modes) -> InputRound | None:
    if why_too_large(round.requests):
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


def advised(settings: AskSettings, error: Error) -> Error:
    """The error, with advice if it says that the client lacks elicitation."""
    if not _may_lack_a_way(settings) or not wants_elicitation(error):
        return error
    return Error(error.code, error.message.rstrip(".") + _ADVICE, error.data)


def advice_on_round(settings: AskSettings, meta: Fields, requests: Fields) -> str:
    """Words to end an error with, if the round has a question that the client of `meta` cannot show."""
    is_unshowable = not why_too_large(requests) and unshowable(requests, modes_of(meta))
    return _ADVICE if is_unshowable and _may_lack_a_way(settings) else ""


def _may_lack_a_way(settings: AskSettings) -> bool:
    return settings.mode == "off" or (settings.always and settings.mode in ("auto", "app"))
