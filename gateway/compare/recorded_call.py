"""A finished tool call as a step of a scenario, without its credentials."""

from collections.abc import Collection, Iterator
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
_UNLISTED = "Switched off: the gateway had not seen the tool listed, so any argument might be a password."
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
    secret_arguments: frozenset[str] | None = None
    """None if any argument may be one."""

    def secrets_among(self, arguments: Any) -> Collection[str]:
        if self.secret_arguments is None:
            return arguments if isinstance(arguments, dict) else ()
        return self.secret_arguments


UNLISTED = ToolTraits()


def listed_traits(tools: bytes) -> Iterator[tuple[str, ToolTraits]]:
    """Each tool's name and traits. `tools` is the JSON list in a `tools/list` result."""
    listed = load(tools)
    for tool in listed if isinstance(listed, list) else ():
        if isinstance(name := _at(tool, "name"), str):
            secret = _secret_arguments(_at(tool, "inputSchema"))
            hint = _at(tool, "annotations", "readOnlyHint")
            yield name, ToolTraits(hint if isinstance(hint, bool) else None, secret)


def as_step(call: RecordedCall, traits: ToolTraits, authorization: str | None) -> tuple[Step, list[str]]:
    """The step and its comments. Raises `ValueError` for a call that no step can express."""
    redactor = Redactor([word for word in (authorization or "").split() if len(word) >= _SHORTEST_TOKEN])
    given = load(call.arguments) or {}
    arguments = redactor.clean(given, traits.secrets_among(given))
    roots, answers, samples = None, [], []
    for question in call.questions:
        params, result = load(question.params), load(question.result)
        if question.method == "roots/list":
            roots = redactor.clean([_at(root, "uri") for root in _list(_at(result, "roots"))])
        elif question.method == "sampling/createMessage":
            texts = [_at(block, "text") for block in _list(_at(result, "content"))]
            samples.append(redactor.clean("".join(text for text in texts if isinstance(text, str))))
        elif question.method == "elicitation/create":
            content = redactor.clean(_at(result, "content"), secret_fields(params))
            answers.append(FormAnswer(action=_at(result, "action") or "cancel", content=content))
    cautions = {True: [], False: [_MAY_WRITE], None: [_NO_HINT]}[traits.read_only]
    if redactor.found:
        cautions = [_UNLISTED] if traits is UNLISTED else [*cautions, _REDACTED]
    step = Step(
        tool=call.tool,
        arguments=arguments,
        roots=roots,
        answers=tuple(answers),
        samples=tuple(samples),
        enabled="if read-only" if cautions == [_NO_HINT] else not cautions,
    )
    return step, [f"Answered by {call.server}.", *cautions]


def secret_fields(form: Any) -> set[str]:
    """The fields of a form that may hold a secret. Its message may ask for one in a field named `value`."""
    asks_for_one = names_a_secret(str(_at(form, "message")))
    return {
        name
        for name, schema in _properties(_at(form, "requestedSchema")).items()
        if _marks_a_secret(schema, _at(form, "requestedSchema"))
        or names_a_secret(f"{_at(schema, 'title')} {_at(schema, 'description')}")
        or (asks_for_one and not (_at(schema, "enum") or _at(schema, "oneOf")))
    }


def _secret_arguments(schema: Any) -> frozenset[str] | None:
    if not isinstance(schema, dict):
        return None
    # Under `allOf`, `additionalProperties` and their kin, a mark could be any argument's.
    rest = {key: value for key, value in schema.items() if key not in ("properties", "$defs", "definitions")}
    if _marks_a_secret(rest, schema):
        return None
    return frozenset(name for name, each in _properties(schema).items() if _marks_a_secret(each, schema))


def _marks_a_secret(schema: Any, root: Any) -> bool:
    """Whether a schema has a password at any depth, also behind a `$ref` into `root`."""
    unread, followed = [schema], set()
    while unread:
        if isinstance(part := unread.pop(), list):
            unread += part
        elif isinstance(part, dict):
            if part.get("format") == "password" or part.get("writeOnly") is True:
                return True
            unread += part.values()
            if isinstance(target := part.get("$ref"), str) and target not in followed:
                followed.add(target)
                # What cannot be found may be anywhere in the schema.
                unread.append(_at(root, *target.split("/")[1:]) or root)
    return False


def _properties(schema: Any) -> dict[str, Any]:
    return found if isinstance(found := _at(schema, "properties"), dict) else {}


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
