"""The mode `chat`: a question as text for the model, and the tool with which the model answers."""

from typing import Any

import msgspec
from msgspec import Struct

from gateway.ask import replies
from gateway.ask.capabilities import PersonQuestion, read_question
from gateway.ask.record import Action, ParkedCall
from gateway.ask.replies import ANSWER_TOOL
from gateway.protocol.jsonrpc import Fields, Response, encode, load, raw

DEFINITION = raw(
    {
        "name": ANSWER_TOOL,
        "title": "Pass on the user's answer",
        "description": (
            "Pass on the user's answer to a question that another tool asked, and get that tool's result. "
            "Use it only with an id from such a question, and only after the user has answered."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "id": {"type": "string", "description": "The question's id"},
                "action": {
                    "type": "string",
                    "enum": ["accept", "decline", "cancel"],
                    "description": "accept if the user answered, decline if they said no, else cancel",
                },
                "content": {
                    "type": "object",
                    "description": "With accept: the user's values, by the names in the question's schema",
                    "additionalProperties": True,
                },
            },
            "required": ["id", "action"],
        },
        # It finishes whichever tool asked, so it must claim to be no safer than any.
        "annotations": {"readOnlyHint": False, "destructiveHint": True},
    }
)


class ModelAnswer(Struct):
    """The arguments of the answer tool."""

    id: str
    action: Action
    content: dict[str, Any] | str | None = None

    @property
    def call_id(self) -> str:
        return self.id.strip().partition("-")[0]

    def names_a_question_of(self, parked: ParkedCall) -> bool:
        """Whether the id is that of the call's present question, or of an earlier one."""
        return any(self.id.strip() == f"{parked.id}-{number + 1}" for number in range(parked.number))

    def fits(self, parked: ParkedCall) -> bool:
        return parked.stage == "person" and self.id.strip() == _question_id(parked)

    def checked_content(self, question: PersonQuestion) -> dict[str, Any] | None:
        """The content to send to the server. Raises `ValueError`, with what the model should correct."""
        if self.action != "accept" or question.url is not None:
            return None
        # Some models write a nested object as a string of JSON.
        given = load(self.content.encode() or b"{}") if isinstance(self.content, str) else self.content or {}
        if not isinstance(given, dict):
            raise ValueError("content must be an object")
        names = {each.name for each in question.fields}
        problems = [f"{name}: The question has no such field." for name in given if name not in names]
        for each in question.fields:
            if problem := each.problem_with(given.get(each.name)):
                problems.append(f"{each.name}: {problem}")
        if problems:
            raise ValueError(" ".join(problems))
        return {name: value for name, value in given.items() if value is not None}


def read_model_answer(params: Fields) -> ModelAnswer:
    """The arguments of a call of the answer tool. Raises `ValueError` if they do not fit its schema."""
    return msgspec.convert(load(params.get("arguments", b"{}")), ModelAnswer)


def as_text(parked: ParkedCall, method: str) -> Response:
    question = read_question(parked.question)
    if question.url is None:
        detail = f"The answer's schema: {encode(question.schema).decode()}"
        accept = '"accept" and their values as content'
    else:
        detail = f"The page for the user to open (do not open it yourself): {question.url}"
        accept = '"accept" once they have finished there'
    return replies.waiting(
        method,
        f"The {replies.subject(parked)} has not finished: it waits for the user to answer a question. "
        f"Ask the user, and do not answer for them.\n\nThe question: {question.message}\n{detail}\n\n"
        f'Then call {ANSWER_TOOL} with the id "{_question_id(parked)}" and the action {accept}, '
        'or "decline" if they say no, or "cancel" if they do not choose.',
    )


def recorded(parked: ParkedCall) -> Response:
    """A prompt or a resource cannot be a tool's result, so its own request must collect the answer."""
    return replies.said(
        f"The answer is recorded. To get the {replies.subject(parked)}, {replies.repeat(parked)}."
    )


def _question_id(parked: ParkedCall) -> str:
    return f"{parked.id}-{parked.number}"
