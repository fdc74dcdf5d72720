"""A finished call as a step of a scenario, without its credentials."""

from typing import Any

from msgspec import Struct

from gateway.compare.scenario import FormAnswer, Step
from gateway.protocol.jsonrpc import load
from gateway.protocol.rounds import ELICIT, ROOTS, SAMPLE
from gateway.telemetry.redaction import UNLISTED, ListedTools, Redactor, ToolTraits, member_at, secret_fields

STEP_KEYS = {"tools/call": "tool", "prompts/get": "prompt", "resources/read": "resource"}
"""The methods that are recorded, and the key under which a step names the subject of each."""

_MAY_WRITE = "Switched off: the server says that this tool may write."
_NO_HINT = (
    "Switched off unless an arm marks this tool readOnlyHint: the server gave no hint, so it may write."
)
_REDACTED = "Switched off: REDACTED stands where a value looked like a credential."
_UNLISTED = "Switched off: the gateway had not seen the tool listed, so any argument might be a password."
_READ = ToolTraits(read_only=True, secret_arguments=frozenset())
"""A prompt or a resource, neither of which has a schema."""
_SHORTEST_TOKEN = 8
"""A shorter token would match ordinary text."""


class AnsweredQuestion(Struct, frozen=True):
    """A server's request to the client during a call. `params` and `result` are JSON."""

    method: str
    params: bytes
    result: bytes


class RecordedCall(Struct, frozen=True):
    """A call that got a result. `subject` is its tool, prompt or URI, and `arguments` is JSON."""

    mount: str
    method: str
    subject: str
    arguments: bytes
    questions: tuple[AnsweredQuestion, ...] = ()

    @property
    def size(self) -> int:
        asked = sum(len(it.method) + len(it.params) + len(it.result) for it in self.questions)
        return len(self.subject) + len(self.arguments) + asked

    @property
    def kind(self) -> tuple[str, str, str]:
        return kind_of(self.mount, self.method, self.subject)

    def traits(self, tools: ListedTools) -> ToolTraits:
        return tools.traits(self.mount, self.subject) if self.method == "tools/call" else _READ


def kind_of(mount: str, method: str, name: str) -> tuple[str, str, str]:
    """Calls of one kind share a limit. A mount's resources are one kind, since URIs have no end."""
    return mount, method, "" if method == "resources/read" else name


def as_step(call: RecordedCall, traits: ToolTraits, secrets: tuple[str, ...]) -> tuple[Step, list[str]]:
    """The step and its comments. Raises `ValueError` for a call that no step can express."""
    redactor = Redactor([it for it in secrets if len(it) >= _SHORTEST_TOKEN])
    given = load(call.arguments) or {}
    arguments = redactor.clean(given, traits.secrets_among(given))
    roots, answers, samples = None, [], []
    for question in call.questions:
        params, result = load(question.params), load(question.result)
        if question.method == ROOTS:
            roots = redactor.clean([member_at(root, "uri") for root in _list(member_at(result, "roots"))])
        elif question.method == SAMPLE:
            texts = [member_at(block, "text") for block in _list(member_at(result, "content"))]
            samples.append(redactor.clean("".join(text for text in texts if isinstance(text, str))))
        elif question.method == ELICIT:
            content = redactor.clean(member_at(result, "content"), secret_fields(params))
            answers.append(FormAnswer(action=member_at(result, "action") or "cancel", content=content))
    subject = redactor.clean(call.subject) if call.method == "resources/read" else call.subject
    cautions = {True: [], False: [_MAY_WRITE], None: [_NO_HINT]}[traits.read_only]
    if redactor.found:
        cautions = [_UNLISTED] if traits is UNLISTED else [*cautions, _REDACTED]
    step = {
        "mount": call.mount,  # Even that of `/mcp`: a step that names none is sent to every server.
        STEP_KEYS[call.method]: subject,
        "arguments": arguments,
        "roots": roots,
        "answers": answers,
        "samples": samples,
        "enabled": "if read-only" if cautions == [_NO_HINT] else not cautions,
    }
    return Step.model_validate(step), cautions


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
