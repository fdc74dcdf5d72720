"""LEGACY: one call as a record, and the pure transitions between its phases.

    sending --ask--> waiting --last answer--> sending --finish--> done
    waiting --an answer with a mistake--> waiting
    sending or waiting --cancel, conclude, expire--> done

A transition gives the next record and the messages for the client. Where it does not apply it gives
the same record back, so a late, repeated or racing one is harmless.
"""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from adapters.legacy.reshape.downgrade import Progress
from adapters.legacy.reshape.forms import BadAnswer, Mistake
from adapters.legacy.reshape.questions import Question, read_answer, repeated
from gateway.front.failures import for_model, internal
from gateway.protocol.faults import Cause, Fault, Outcome, Remedy
from gateway.protocol.jsonrpc import (
    Fields,
    Id,
    Message,
    Response,
    encode_notification,
    encode_request,
    encode_response,
    fields,
)
from gateway.protocol.rounds import CAPABILITY_OF
from gateway.telemetry.causes import with_id
from gateway.upstream.rounds import Place

FORMAT: Literal[1] = 1
FORM_REPEATS = 3
"""How often a form is shown again for a mistake. A program that answers forms would never stop making it."""


class Unanswered(Fault):
    """A call needs input that its client cannot or did not give."""

    remedy = "answer"
    outcome = "unanswered"


class Work(Place, omit_defaults=True):
    """All that another process needs to go on with a call."""

    params: Fields
    meta: Fields
    """The client's own keys, without the envelope."""
    progress: Progress | None = None
    step: Literal["roots", "choice", "round", "task"] = "round"
    rounds: int = 0
    opened_urls: dict[str, str] = field(default_factory=dict)
    """The elicitation id of each URL that the person agreed to open."""
    opened_keys: dict[str, str] = field(default_factory=dict)
    """Those URLs by the server's key for them, under which it may give a fresh link to the same page."""
    argument: str = ""
    """The tool's argument that the client's roots will fill. The next four fields serve that step too."""
    as_path: bool = False
    as_array: bool = False
    choices: tuple[str, ...] = ()
    roots_epoch: int = 0


class Prompt(Struct, omit_defaults=True, gc=False):
    """A question for the client, under the key that the server gave it."""

    key: str
    question: Question
    has_fallback: bool = False


class Answer(Struct, gc=False):
    """What the client said to a prompt."""

    prompt: Prompt
    value: Fields | None
    """None stands for the prompt's fallback."""


class NeedsAnswers(Struct):
    """What a backend returns in place of a response, when the client has to answer first."""

    prompts: list[Prompt]
    work: Work
    seconds: float
    setting: str
    """The name of the limit that `seconds` comes from."""
    answers: list[Answer] = []
    advice: str = ""
    """What the client is told to do instead, should no usable answer come."""


class CallRecord(Struct, frozen=True, omit_defaults=True):
    """A call as it is stored, for any process to go on with. It holds no token."""

    format: Literal[1]
    request_id: Id
    method: str
    phase: Literal["sending", "waiting", "done"]
    since: float
    deadline: float
    """When waiting, the time for the answers; when sending, the runner's lease."""
    runner: str
    tool: str | None = None
    events: int = 0
    """How many messages the call has had for the client. The last one has this number in its event id."""
    work: Work | None = None
    prompts: dict[str, Prompt] = {}
    answers: list[Answer] = []
    setting: str = ""
    advice: str = ""
    """This and `setting` come from `NeedsAnswers`, for the error if no answer comes."""
    outcome: Outcome | None = None
    server_seconds: float = 0
    person_seconds: float = 0
    last_wait_seconds: float = 0
    features: tuple[str, ...] = ()
    cause: str = ""
    remedy: Remedy = "trace"
    quoted: str = ""
    error_id: str = ""


class Lease(Struct, frozen=True, gc=False):
    """Who runs a call, and until when the other processes believe that it is alive."""

    runner: str
    until: float


Step = tuple[CallRecord, list[bytes]]


def emit(record: CallRecord, messages: list[bytes], lease: Lease) -> Step:
    """Pass messages on, if any, and renew the lease. The runner holds the work now."""
    if not is_run_by(record, lease.runner):
        return record, []
    return replace(record, deadline=lease.until, work=None, answers=[]), messages


def ask(record: CallRecord, asked: NeedsAnswers, ids: list[str], runner: str, now: float) -> Step:
    if not is_run_by(record, runner):
        return record, []
    prompts = dict(zip(ids, asked.prompts, strict=True))
    waiting = replace(
        record,
        phase="waiting",
        since=now,
        deadline=now + asked.seconds,
        setting=asked.setting,
        advice=asked.advice,
        work=asked.work,
        prompts=prompts,
        answers=asked.answers,
        server_seconds=record.server_seconds + now - record.since,
        features=tuple({*record.features, *(CAPABILITY_OF[p.question.method] for p in asked.prompts)}),
    )
    return waiting, [encode_request(id, p.question.method, p.question.params) for id, p in prompts.items()]


def answer(record: CallRecord, message: Message, lease: Lease, now: float) -> Step:
    """The last answer claims the call for `lease.runner`."""
    if record.phase != "waiting" or message.id not in record.prompts:
        return record, []
    if now >= record.deadline:
        return expire(record, lease, now)
    prompts = dict(record.prompts)
    prompt = prompts.pop(str(message.id))
    try:
        if message.error:
            raise BadAnswer(f"error {message.error.code}, {message.error.message}")
        value = read_answer(prompt.question, message.result or {})
    except BadAnswer as problem:
        if isinstance(problem, Mistake) and prompt.question.repeats < FORM_REPEATS:
            # The deadline stays, since the server's state expires meanwhile.
            id, question = f"{message.id}r", repeated(prompt.question, problem)
            prompts[id] = replace(prompt, question=question)
            return replace(record, prompts=prompts), [encode_request(id, question.method, question.params)]
        if not prompt.has_fallback:
            reason = f"The client gave no usable answer to {prompt.question.method}"
            return _give_up(replace(record, prompts=prompts), reason, now, f": {problem}")
        value = None
    answers = [*record.answers, Answer(prompt, value)]
    if prompts:
        return replace(record, prompts=prompts, answers=answers), []
    return _claim(record, answers, lease, now), []


def expire(record: CallRecord, lease: Lease, now: float) -> Step:
    if record.phase == "done" or now < record.deadline:
        return record, []
    if record.phase == "sending":
        reason = "The gateway process that was running this call has stopped; the outcome is unknown"
        return conclude(record, internal(reason), "failed", now)
    prompts = record.prompts.values()
    if all(prompt.has_fallback for prompt in prompts):
        answers = [*record.answers, *(Answer(prompt, None) for prompt in prompts)]
        return _claim(record, answers, lease, now), _withdrawals(record)
    methods = ", ".join(sorted({prompt.question.method for prompt in prompts}))
    return _give_up(record, f"The client did not answer {methods} within {record.setting}", now)


def tick(record: CallRecord) -> Step:
    if record.phase != "waiting" or not record.work or not record.work.progress:
        return record, []
    progress, params = record.work.progress.ticked()
    ticked = replace(record, work=replace(record.work, progress=progress))
    return ticked, [encode_notification("notifications/progress", params)]


def finish(record: CallRecord, response: Response, outcome: Outcome, runner: str, now: float) -> Step:
    return conclude(record, response, outcome, now) if is_run_by(record, runner) else (record, [])


def conclude(record: CallRecord, response: Response, outcome: Outcome, now: float) -> Step:
    """End a call in any phase. The response is its last message."""
    if record.phase == "done":
        return record, []
    if outcome != "ok":
        response = with_id(response)
        cause = response.cause
        record = replace(
            record, cause=cause.words, remedy=cause.remedy, quoted=cause.quoted, error_id=cause.id
        )
    return _end(record, outcome, now), [*_withdrawals(record), encode_response(record.request_id, response)]


def cancel(record: CallRecord, now: float) -> Step:
    if record.phase == "done":
        return record, []
    return _end(record, "cancelled", now), _withdrawals(record)


def is_run_by(record: CallRecord, runner: str) -> bool:
    return record.phase == "sending" and record.runner == runner


def _claim(record: CallRecord, answers: list[Answer], lease: Lease, now: float) -> CallRecord:
    return replace(
        record,
        phase="sending",
        since=now,
        deadline=lease.until,
        runner=lease.runner,
        prompts={},
        answers=answers,
        person_seconds=record.person_seconds + now - record.since,
        last_wait_seconds=now - record.since,
    )


def _give_up(record: CallRecord, reason: str, now: float, quoted: str = "") -> Step:
    cause = Cause(reason, "answer", f"{quoted}. {record.advice}".rstrip())
    return conclude(record, for_model(record.method, cause), "unanswered", now)


def _end(record: CallRecord, outcome: Outcome, now: float) -> CallRecord:
    spent = "person_seconds" if record.phase == "waiting" else "server_seconds"
    total = {spent: getattr(record, spent) + now - record.since}
    return replace(record, phase="done", outcome=outcome, work=None, prompts={}, answers=[], **total)


def _withdrawals(record: CallRecord) -> list[bytes]:
    return [
        encode_notification("notifications/cancelled", fields(requestId=id, reason="No longer needed"))
        for id in record.prompts
    ]
