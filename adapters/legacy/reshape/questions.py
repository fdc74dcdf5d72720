"""LEGACY live requests for the entries of `inputRequests`, and their answers as input responses."""

import re
import secrets
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.legacy.reshape import downgrade, forms
from adapters.legacy.reshape.forms import BadAnswer, Mistake, StandIn
from adapters.legacy.reshape.payloads import (
    UNREADABLE,
    is_object,
    members,
    objects,
    reshape_each,
    without_nulls,
)
from adapters.legacy.reshape.versions import features_of
from gateway.protocol import bounds
from gateway.protocol.faults import Fault
from gateway.protocol.jsonrpc import NULL, Fields, field, load, raw, required
from gateway.protocol.rounds import CAPABILITY_OF, ELICIT, ROOTS, SAMPLE, read_input_request

_BLOCK_FEATURES = {"audio": "audio", "tool_use": "sampling_tools", "tool_result": "sampling_tools"}
_OPTIONAL_IN_ANSWERS = frozenset({"_meta", "content", "stopReason"})

_URL_WORD = re.compile(r"[^/?#&=;]+")
_ORIGIN = re.compile(r"[^/?#]*(?://[^/?#]*)?")
_TOKEN = re.compile(r"(?=.*\d).{8,}|(?=.*[a-z])(?=.*[A-Z]).{16,}")
"""What a nonce, a signature or a time looks like, and a name or a step's number does not."""


class CannotAsk(Fault):
    """This client cannot be asked what the server wants to know."""

    remedy = "capability"


class Question(Struct, omit_defaults=True):
    """A server's input request as a legacy client is asked it, with what is needed to read the answer."""

    method: str
    params: Fields | None = None
    url: str | None = None
    elicitation_id: str | None = None
    stand_ins: dict[str, StandIn] = {}
    hides_defaults: bool = False
    """The form has stand-ins, and its client may show no default but a boolean's."""
    repeats: int = 0
    first_params: Fields | None = None
    """Once a form is repeated, how it was shown at first."""


class _Abilities(Struct):
    """What a client can be asked, by its version or by its own word."""

    version: str
    features: frozenset[str]

    def need(self, feature: str, what: str) -> None:
        if feature not in self.features:
            raise CannotAsk(
                f"The server needs {what}, which this client's MCP version ({self.version}) lacks"
            )


def translate(entry: Raw, version: str, capabilities: dict[str, Any], simple_forms: bool = False) -> Question:
    """An entry of `inputRequests` as a question. `capabilities` come from `client_capabilities`."""
    try:
        request = read_input_request(entry)
        method, params = request.method, request.params
        if method not in CAPABILITY_OF:
            raise CannotAsk(f"The server asked for {method!r}, which is not a kind of input request", "trace")
        name, client = CAPABILITY_OF[method], _Abilities(version, features_of(version, capabilities))
        if method == ELICIT:
            client.need("elicitation", "elicitation")
        _need_capability(name in capabilities, name)
        if method == ELICIT:
            return _elicitation(params, client, capabilities[name], simple_forms)
        if method == SAMPLE:
            return _sampling(params, client, capabilities[name])
        return Question(ROOTS, params or None)
    except UNREADABLE as problem:
        raise CannotAsk("The server sent a malformed input request", "trace", f": {problem}") from None


def read_answer(question: Question, result: Fields) -> Fields:
    answer = without_nulls(result, _OPTIONAL_IN_ANSWERS)
    try:
        if question.method == ELICIT:
            return _elicited(question, answer)
        if question.method == ROOTS:
            _check_roots(answer)
        else:
            required(answer, "role", str)
            required(answer, "model", str)
            _blocks(answer)
    except UNREADABLE as problem:
        raise BadAnswer(f"The client's answer to {question.method} is malformed: {problem}") from None
    return answer


def repeated(question: Question, mistake: Mistake) -> Question:
    """The whole form again, with what is wrong and the values so far, so that its answer stands alone."""
    first = question.first_params or question.params or {}
    params = first | {
        "message": raw(f"{mistake}.\n\n{required(first, 'message', str)}"),
        "requestedSchema": forms.prefilled(
            first["requestedSchema"], mistake.content, question.hides_defaults
        ),
    }
    return replace(question, params=params, repeats=question.repeats + 1, first_params=first)


def _check_roots(answer: Fields) -> None:
    bounds.check_size("The list of roots", answer.get("roots", b""), bounds.ROOTS_BYTES)
    if len(roots := required(answer, "roots", list[Fields])) > bounds.ROOTS:
        raise BadAnswer(f"The client has more roots than the gateway's limit of {bounds.ROOTS:,}")
    for root in roots:
        required(root, "uri", str)


def _need_capability(declared: bool, name: str) -> None:
    if not declared:
        raise CannotAsk(f"The server needs input through {name}, a capability that this client lacks")


def _elicitation(params: Fields, client: _Abilities, modes: dict[str, Any], simple_forms: bool) -> Question:
    required(params, "message", str)
    mode = field(params, "mode", str) or "form"
    if mode == "url":
        client.need("url_elicitation", "a link to be opened (elicitation.url)")
    # 2025-11-25, client/elicitation: an empty capability means forms only.
    _need_capability(mode in ("form", "url") and mode in (modes or ("form",)), f"elicitation.{mode}")
    if mode == "url":
        # 2026-07-28 has no `elicitationId`; the official 1.x clients refuse a request without one.
        identifier = field(params, "elicitationId", str) or secrets.token_urlsafe(16)
        params["elicitationId"] = raw(identifier)
        return Question(ELICIT, params, required(params, "url", str), identifier)
    rich = "rich_forms" in client.features
    if not rich:
        params.pop("mode", None)
    required(params, "requestedSchema", Fields)
    params["requestedSchema"], stand_ins = forms.reshape(params["requestedSchema"], rich, simple_forms)
    return Question(ELICIT, params, stand_ins=stand_ins, hides_defaults=bool(stand_ins) and not rich)


def _elicited(question: Question, answer: Fields) -> Fields:
    action = required(answer, "action", str)
    if action not in ("accept", "decline", "cancel"):
        raise msgspec.ValidationError("action must be accept, decline or cancel")
    content = answer.pop("content", None)
    if action == "accept" and question.url is None:
        # PHP and Lua write an empty object as `[]`.
        is_empty = content is None or (not is_object(content) and load(content) == [])
        restored = forms.restore({} if is_empty else members(content or NULL), question.stand_ins)
        if restored or content is not None:
            answer["content"] = raw(restored)
    return answer


def _sampling(params: Fields, client: _Abilities, declared: dict[str, Any]) -> Question:
    features = client.features
    if field(params, "tools", list[Raw]) or "toolChoice" in params:
        client.need("sampling_tools", "sampling with tools (sampling.tools)")
        _need_capability("tools" in declared, "sampling.tools")
        reshape_each(params, "tools", lambda tool: downgrade.tool(tool, features))
    else:
        params.pop("tools", None)
    if "sampling_context" in features and "context" not in declared:
        params.pop("includeContext", None)
    messages = []
    for message in required(params, "messages", list[Fields]):
        blocks = [_sampling_block(block, client) for block in _blocks(message)]
        as_array = "sampling_arrays" in features and not is_object(message["content"])
        messages += [{**message, "content": raw(content)} for content in ([blocks] if as_array else blocks)]
    params["messages"] = raw(messages)
    return Question(SAMPLE, params)


def _blocks(message: Fields) -> list[Fields]:
    content = message.get("content", NULL)
    return [members(content)] if is_object(content) else objects(content)


def _sampling_block(block: Fields, client: _Abilities) -> Fields:
    kind = required(block, "type", str)
    if kind in _BLOCK_FEATURES:
        # Unsupported content is refused: with a placeholder, the model would answer what it never saw.
        client.need(_BLOCK_FEATURES[kind], f"sampling with {kind} content")
    shaped = downgrade.content_block(block, client.features)
    if kind == "tool_result":
        downgrade.reshape_tool_result(shaped, client.features)
    return shaped


def is_same_page(url: str, other: str) -> bool:
    """Whether two URLs differ only in tokens, after the same scheme and host."""
    return _without_tokens(url) == _without_tokens(other)


def _without_tokens(url: str) -> tuple[str, str]:
    rest = _ORIGIN.sub("", url, count=1)
    return url.removesuffix(rest), _URL_WORD.sub(lambda word: "*" if _TOKEN.match(word[0]) else word[0], rest)
