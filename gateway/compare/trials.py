"""What each arm does when things go wrong, found by making them go wrong."""

from typing import Any, NamedTuple

from gateway.compare.arm import Arm, TimedRun
from gateway.compare.client import Client
from gateway.compare.diff import Question
from gateway.compare.findings import TrialResult
from gateway.compare.scenario import ScriptedAnswers, Step
from gateway.protocol.jsonrpc import Response
from gateway.protocol.rounds import ROOTS
from gateway.telemetry.report import outcome_of


class Mishap(NamedTuple):
    """What goes wrong in one trial."""

    name: str
    restarts: bool = False
    in_question: bool = False
    alternates: bool = False


MISHAPS = (
    Mishap("The server restarts between calls", restarts=True),
    Mishap("The server restarts while a question is open", restarts=True, in_question=True),
    Mishap("The connection drops during a question", in_question=True),
    Mishap("Each request goes to the other of two replicas", alternates=True),
)


class Subject(NamedTuple):
    """A step that may run twice and has succeeded in both arms, with the questions that it always asks."""

    step: Step
    roots: tuple[str, ...]
    questions: int


def put_to_person(questions: list[Question]) -> list[Question]:
    """Roots are left out: a legacy server may ask for them once a session, or outside any call."""
    return [it for it in questions if it["method"] != ROOTS]


def subject_for(mishap: Mishap, subjects: list[Subject]) -> Subject | None:
    """A tool is preferred, and one that asks if the mishap can come between a question and its answer."""
    wants_question = mishap.in_question or mishap.alternates
    fitting = [it for it in subjects if it.questions or not mishap.in_question]
    return min(fitting, key=lambda it: (bool(it.questions) != wants_question, not it.step.tool), default=None)


async def run_trial(mishap: Mishap, arm: Arm, subject: Subject | None) -> TrialResult:
    """Make the call through the mishap. If it fails, start again as a client would: with a new connection."""
    if (obstacle := _obstacle(mishap, arm)) or subject is None:
        asking = " that asks a question" * mishap.in_question
        return TrialResult("not run", reason=obstacle or f"It needs a step{asking} with repeatable = true")
    result = TrialResult("failed", first_rounds=0)
    for is_first in (True, False):
        run = await _attempt(mishap, arm, subject, is_first)
        asked = put_to_person(run.questions)
        if is_first and mishap.in_question and not asked:
            return TrialResult("not run", reason="This time the step asked no question")
        is_finished = outcome_of(run.response) == "ok" and len(asked) == subject.questions
        result.first_rounds += asked.count(asked[0]) if asked else is_finished
        if is_finished:
            result.outcome = "finished" if is_first else "finished after starting again"
            break
        failure = run.response.error
        result.reason = failure.message if failure else "The call did not end as it does undisturbed"
    return result


def _obstacle(mishap: Mishap, arm: Arm) -> str | None:
    target = arm.target
    if mishap.restarts:
        return None if target.command or target.restart else "compare restarts only what it has started"
    if target.command:
        return "On stdio a client has one process, and that is its connection"
    return f"It needs --{arm.label.lower()}-replica" if mishap.alternates and not target.replica else None


async def _attempt(mishap: Mishap, arm: Arm, subject: Subject, is_first: bool) -> TimedRun:
    async with arm.another_client(mishap.alternates) as client:
        script = _Saboteur(mishap, arm, client, subject, is_first and mishap.in_question)

        async def answer() -> Response:
            await client.open()
            if is_first and mishap.restarts and not mishap.in_question:
                await client.call("tools/list", {}, script)
                await script.strike()
            return await arm.answer(client, script)

        return await arm.timed(client, script, answer())


class _Saboteur(ScriptedAnswers):
    """Answers as the scenario says, but can bring about a mishap while the first question is open."""

    def __init__(self, mishap: Mishap, arm: Arm, client: Client, subject: Subject, is_due: bool) -> None:
        super().__init__(subject.step, subject.roots)
        self._restart = arm.target.restart if mishap.restarts else None
        self._client = client
        self._is_due = is_due

    async def __call__(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        answer = await super().__call__(method, params)
        if self._is_due and method != ROOTS:
            self._is_due = False
            await self.strike()
        return answer

    async def strike(self) -> None:
        await self._client.cut()
        if self._restart:
            await self._restart()
