"""LEGACY: a relayed call joined with its live questions and their answers, for `--record`."""

from typing import TypeVar

from adapters.legacy.calls.call import Call
from gateway.compare.recording import CALL_BYTES, CallRecorder, QuestionAndAnswer
from gateway.protocol.jsonrpc import Message, Response, encode
from gateway.protocol.reading import decode
from gateway.protocol.rounds import ROOTS

REMEMBERED = 1024
"""How many open questions are kept, and how many sessions' roots. Past this the oldest is forgotten."""

K = TypeVar("K")
V = TypeVar("V")


class RelayRecording:
    """What one process has seen of relayed questions. It outlasts a reload, as the calls that ask do."""

    def __init__(self, recorder: CallRecorder) -> None:
        self.recorder = recorder
        self._answers: dict[tuple[str, object], Message | None] = {}
        """By session and question id. None until the client has answered, in this process."""
        self._roots: dict[str, Message] = {}
        """By session, the answer to its last `roots/list`. Old servers remember it for later calls."""

    def note_question(self, session: str, question: Message) -> None:
        _remember(self._answers, (session, question.id), None)

    def note_answer(self, session: str, answer: Message) -> None:
        if (session, answer.id) in self._answers and len(data := encode(answer)) <= CALL_BYTES:
            self._answers[session, answer.id] = kept = decode(data)  # A copy, which pins no larger buffer.
            if "roots" in (kept.result or {}):
                _remember(self._roots, session, kept)

    def note_call(
        self, server: str, session: str, call: Call, questions: list[Message], response: Response
    ) -> None:
        """A call is left out if one of its answers is unknown, since it would replay wrongly."""
        answered: list[QuestionAndAnswer] = []
        for question in questions:
            if answer := self._answers.pop((session, question.id), None):
                answered.append((question.method or "", question.params, answer.result))
        if response.result is None or len(answered) < len(questions):
            return
        if call.method == "tools/list":
            self.recorder.record_tools(server, response.result)
        elif call.method == "tools/call":
            if (roots := self._roots.get(session)) and all(
                question.method != ROOTS for question in questions
            ):
                answered.insert(0, (ROOTS, None, roots.result))
            self.recorder.record_call(server, call.params or {}, answered, call.caller.authorization)


def _remember(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        del table[next(iter(table))]
