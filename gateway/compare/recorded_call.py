"""A finished tool call as a step of a scenario, without its credentials."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from gateway.compare.redaction import Redactor, names_a_secret
from gateway.compare.scenario import FormAnswer, Step
from gateway.protocol.jsonrpc import load

_MAY_WRITE = "Switched off: the server says that this tool may write."
_NO_HINT = (
    "Switched off unless an arm marks this tool readOnlyHint: the server gave no hint, so it may write."
)
_REDACTED = "Switched off: REDACTED stands where a value looked like a credential."
_SHORTEST_TOKEN = 8
"""A shorter word of an Authorization header is its scheme, or would match ordinary text."""


class AnsweredQuestion(Struct, frozen=True):
    """A server's request to the client during a call. `params` and `result` are JSON."""

    method: str
    params: bytes
    result: bytes


class RecordedCall(Struct, frozen=True):
    """A tool call that got a result. `arguments` is JSON, and `server` the path that served it."""

    server: str
    tool: str
    arguments: bytes
    questions: tuple[AnsweredQuestion, ...] = ()

    @property
    def size(self) -> int:
        asked = sum(len(it.method) + len(it.params) + len(it.result) for it in self.questions)
        return len(self.tool) + len(self.arguments) + asked


class ToolTraits(Struct, frozen=True):
    """What a tool's definition says that matters to a recording."""

    read_only: bool | None = None
    """None if the server gave no hint."""
    secret_arguments: frozenset[str] = frozenset()


def listed_traits(tools: bytes) -> Iterator[tuple[str, ToolTraits]]:
    """Each tool's name and traits. `tools` is the JSON list in a `tools/list` result."""
    listed = load(tools)
    for tool in listed if isinstance(listed, list) else ():
        if isinstance(name := _at(tool, "name"), str):
            properties = _properties(_at(tool, "inputSchema"))
            secret = frozenset(key for key, schema in properties.items() if _is_marked_secret(schema))
            hint = _at(tool, "annotations", "readOnlyHint")
            yield name, ToolTraits(hint if isinstance(hint, bool) else None, secret)


def as_step(call: RecordedCall, traits: ToolTraits, authorization: str | None) -> tuple[Step, list[str]]:
    """The step and its comments. Raises `ValueError` for a call that no step can express."""
    redactor = Redactor([word for word in (authorization or "").split() if len(word) >= _SHORTEST_TOKEN])
    arguments = redactor.clean(load(call.arguments) or {}, traits.secret_arguments)
    roots, answers, samples = None, [], []
    for question in call.questions:
        params, result = load(question.params), load(question.result)
        if question.method == "roots/list":
            roots = redactor.clean([_at(root, "uri") for root in _list(_at(result, "roots"))])
        elif question.method == "sampling/createMessage":
            texts = [_at(block, "text") for block in _list(_at(result, "content"))]
            samples.append(redactor.clean("".join(text for text in texts if isinstance(text, str))))
        elif question.method == "elicitation/create":
            content = redactor.clean(_at(result, "content"), _secret_fields(params))
            answers.append(FormAnswer(action=_at(result, "action") or "cancel", content=content))
    cautions = {True: [], False: [_MAY_WRITE], None: [_NO_HINT]}[traits.read_only]
    if redactor.found:
        cautions.append(_REDACTED)
    step = Step(
        tool=call.tool,
        arguments=arguments,
        roots=roots,
        answers=tuple(answers),
        samples=tuple(samples),
        enabled="if read-only" if cautions == [_NO_HINT] else not cautions,
    )
    return step, [f"Answered by {call.server}.", *cautions]


def _secret_fields(form: Any) -> set[str]:
    """The fields of a form that may hold a secret. Its message may ask for one in a field named `value`."""
    asks_for_one = names_a_secret(str(_at(form, "message")))
    return {
        name
        for name, schema in _properties(_at(form, "requestedSchema")).items()
        if _is_marked_secret(schema)
        or names_a_secret(f"{_at(schema, 'title')} {_at(schema, 'description')}")
        or (asks_for_one and not (_at(schema, "enum") or _at(schema, "oneOf")))
    }


def _is_marked_secret(schema: Any) -> bool:
    """Pydantic marks an optional `SecretStr` inside `anyOf`."""
    options = [schema, *_list(_at(schema, "anyOf"))]
    return any(_at(it, "format") == "password" or _at(it, "writeOnly") is True for it in options)


def _properties(schema: Any) -> dict[str, Any]:
    return found if isinstance(found := _at(schema, "properties"), dict) else {}


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
