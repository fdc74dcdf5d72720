"""LEGACY: a server's rounds and tasks as live prompts, for a client that just waits for its result."""

import asyncio
from time import monotonic
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.record import Answer, NeedsAnswers, Prompt, Unanswered, Work
from adapters.legacy.reshape.questions import CannotAsk, is_same_page, translate
from adapters.legacy.reshape.roots import Root, RootsPolicy
from adapters.legacy.sessions.session import Session, envelope_of
from gateway.ask.capabilities import advice_on_round
from gateway.ask.wrapper import AskingUpstream
from gateway.protocol.envelope import LOG_LEVEL
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Notification, Response, encode_notification, fields, load, raw
from gateway.protocol.rounds import ELICIT, ROOTS, Task, why_too_large
from gateway.settings.models import AskSettings
from gateway.upstream.rounds import RETRY_PAUSES, EndlessRetries, Paused, advance
from gateway.upstream.seam import Challenge, Request, Sending, UpstreamFault
from gateway.upstream.stack import Stack
from gateway.upstream.wire import PROGRESS

_INSTANT_SECONDS = 0.2
"""No person reads a form this fast: the host turned it away without showing it."""

SETTLED_SECONDS = 5.0
"""A server that keeps to one new URL for this long is not minting fresh links: it means another page."""

_ACCEPT = fields(action="accept")


class ModernSide(NamedTuple):
    """A modern server as one mount's legacy sessions reach it."""

    stack: Stack
    upstream: AskingUpstream
    """Where requests go: the stack, inside `ask`."""
    policy: RootsPolicy
    ask: AskSettings


class Exchange:
    """One call's dealings with a modern server, from its start or its last answer to its next question."""

    __slots__ = ("call", "can_ask", "meta", "session", "side", "work")

    def __init__(self, session: Session, call: Call, work: Work, side: ModernSide) -> None:
        self.call = call
        self.session = session
        self.work = work
        self.side = side
        self.can_ask = call.can_ask
        envelope = envelope_of(session, self.can_ask)
        self.meta = {**work.meta, **envelope} if work.meta else envelope

    @property
    def capabilities(self) -> dict[str, Any]:
        return load(self.session.record.capabilities) if self.can_ask else {}

    def send(self, method: str, params: Fields) -> Sending:
        if self.work.progress:
            self.work.progress.new_round = True
        request = Request(method, params, self.meta, self.call.caller)
        if self.work.task_id:
            return self._send_for_task(request)
        return self.side.upstream.send(request, self._notify)

    async def _send_for_task(self, request: Request) -> Response:
        """No challenge reaches the client from here, so its own stream must tell it to get another token."""
        try:
            return await self.side.upstream.send(request, self._notify)
        except Challenge as refusal:
            if refusal.status == 401:
                self.session.note_refusal(request.caller)
            raise

    def prompts(self, entries: Fields) -> list[Prompt]:
        """A round's `inputRequests` as prompts for this client. Raises `Unanswered` if one cannot be."""
        if reason := why_too_large(entries):
            raise Unanswered(reason)
        version, simple = self.session.client.protocol, self.session.workarounds.simple_forms
        capabilities = self.capabilities
        try:
            asked = {key: translate(entry, version, capabilities, simple) for key, entry in entries.items()}
        except CannotAsk as problem:
            hint = "" if self.can_ask else " (it accepts only JSON, and has no GET stream open)"
            raise Unanswered(problem.cause.words + hint, problem.cause.remedy, problem.cause.quoted) from None
        has_fallback = bool(self.side.policy.fallback)
        prompts = [Prompt(key, q, has_fallback and q.method == ROOTS) for key, q in asked.items()]
        # The Python 1.x client answers in turn, and roots need no person.
        return sorted(prompts, key=lambda prompt: prompt.question.method != ROOTS)

    def ask(
        self, prompts: list[Prompt], answers: list[Answer] | None = None, advice: str = ""
    ) -> NeedsAnswers:
        limits = self.session.limits
        is_quick = all(prompt.question.method == ROOTS for prompt in prompts)
        # A client that answers in turn may be held up by a person in another call.
        if is_quick and not any(other.waits_for_person for other in self.session.calls.values()):
            seconds, setting = limits.roots_seconds, "limits.roots_seconds"
        else:
            seconds, setting = limits.input_seconds, "limits.input_seconds"
        return NeedsAnswers(prompts, self.work, seconds, setting, answers or [], advice)

    def ask_round(self, prompts: list[Prompt], answers: list[Answer] | None = None) -> NeedsAnswers:
        """Ask on the server's behalf, which it may do only so often."""
        limit = self.session.limits.input_rounds
        if self.work.rounds >= limit:
            raise Unanswered(
                f"The server still wants input after limits.input_rounds ({limit}) rounds; "
                "the client may be unable to show its form"
            )
        self.work.rounds += 1
        return self.ask(prompts, answers)

    def input_responses(self, answers: list[Answer]) -> Fields:
        return {answer.prompt.key: raw(self._input_response(answer)) for answer in answers}

    def roots_in(self, answer: Answer) -> list[Root]:
        return self.side.policy.fallback if answer.value is None else self.side.policy.admit(answer.value)

    def note_if_instant(self, elicited: Fields) -> None:
        claimed = self.call.claimed
        if claimed and claimed.last_wait_seconds < _INSTANT_SECONDS and load(elicited["action"]) != "accept":
            self.call.note_feature("instant_decline")

    def _input_response(self, answer: Answer) -> Fields:
        question, value = answer.prompt.question, answer.value or {}
        if question.method == ROOTS:
            return value | fields(roots=self.roots_in(answer))
        if question.method == ELICIT:
            self.note_if_instant(value)
            if question.url and load(value["action"]) == "accept":
                self.work.opened_urls.setdefault(question.url, question.elicitation_id or "")
                self.work.opened_keys[answer.prompt.key] = question.url
        return value

    async def emit_progress(self, params: Fields) -> None:
        if "progress_message" not in self.session.features:
            params.pop("message", None)
        await self.call.emit_progress(encode_notification(PROGRESS, params))

    async def _notify(self, notification: Notification) -> None:
        method, params, progress = notification.method, notification.params, self.work.progress
        if method == "notifications/message" and LOG_LEVEL in self.meta and params:
            await self.call.emit(encode_notification(method, params))
        elif method == PROGRESS and progress and (shifted := progress.shift(params)):
            await self.emit_progress(shifted)


async def run(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    """Go on until the server has an outcome or a question. A task that is left behind is cancelled."""
    try:
        outcome = await _until_question(exchange, answers)
    except (Unanswered, RpcError, UpstreamFault):
        _cancel_unfinished_task(exchange)
        raise
    if isinstance(outcome, Response):
        _cancel_unfinished_task(exchange)
    return outcome


async def cancel_task(exchange: Exchange) -> None:
    """The client cannot: it never learns the task's id."""
    await exchange.send("tasks/cancel", fields(taskId=exchange.work.task_id))


def _cancel_unfinished_task(exchange: Exchange) -> None:
    if exchange.work.task_id is not None:
        exchange.session.spawn(cancel_task(exchange))


async def _until_question(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    """Accepting a link is consent, not completion (2026-07-28, client/elicitation). So while the server asks
    for the same page, the acceptance is repeated.
    """
    work, limits, links = exchange.work, exchange.session.limits, _OpenedLinks(exchange)
    began, retries = monotonic(), 0

    async def heard(task: Task) -> None:
        if work.step != "task":  # Then the links were opened before the task began.
            await links.complete_all()
        if work.progress:  # A client may give up on a call that reports none, however healthy the task is.
            work.progress, params = work.progress.ticked()
            await exchange.emit_progress(params | fields(message=task.message) if task.message else params)

    while True:
        responses = exchange.input_responses(answers)
        try:
            outcome = await advance(
                exchange.send, exchange.call.method, work.params, work, responses, limits, heard
            )
        except EndlessRetries as problem:
            raise Unanswered(str(problem)) from None
        if not isinstance(outcome, Paused):
            await links.complete_all()
            return outcome
        if work.task_id is not None and await _park_task(exchange, outcome):
            answers = []
            continue
        prompts = _prompts(exchange, outcome)
        answers = [Answer(prompt, _ACCEPT) for prompt in await links.accepted_among(prompts)]
        answered = {answer.prompt.key for answer in answers}
        if unanswered := [prompt for prompt in prompts if prompt.key not in answered]:
            work.step = "round" if work.task_id is None else "task"
            return exchange.ask_round(unanswered, answers)
        if monotonic() - began > limits.input_seconds:
            raise Unanswered(
                "The page that the server asked for was not completed within limits.input_seconds"
            )
        await asyncio.sleep(RETRY_PAUSES.seconds(retries := retries + 1))


async def _park_task(exchange: Exchange, paused: Paused) -> bool:
    """Leave the task to `ask`, if that takes its questions. The call, sent again, then finds it there."""
    work, call = exchange.work, exchange.call
    request = Request(call.method, work.params, exchange.meta, call.caller)
    if is_parked := await exchange.side.upstream.park_task(request, work, paused.requests):
        work.task_id, work.task_keys, work.state = None, (), UNSET
    return is_parked


def _prompts(exchange: Exchange, paused: Paused) -> list[Prompt]:
    try:
        return exchange.prompts(paused.requests)
    except Unanswered as problem:
        advice = advice_on_round(exchange.side.ask, exchange.meta, paused.requests)
        raise Unanswered(problem.cause.words, problem.cause.remedy, problem.cause.quoted + advice) from None


class _OpenedLinks:
    """The links that the person has agreed to open. Each is called complete when the server moves on."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._fresh_since: dict[str, float] = {}

    async def complete_all(self) -> None:
        if self._exchange.work.opened_urls:
            await self.accepted_among([])

    async def accepted_among(self, prompts: list[Prompt]) -> list[Prompt]:
        """The prompts that ask for an opened page again, each with the URL that the person saw.

        Every other opened page is announced as complete.
        """
        opened = self._exchange.work.opened_urls
        urls = [prompt.question.url for prompt in prompts]
        self._fresh_since = {url: self._fresh_since.get(url, monotonic()) for url in urls if url}
        awaited = [self._opened_url(prompt) for prompt in prompts]
        for url in opened.keys() - set(awaited):
            params = fields(elicitationId=opened.pop(url))
            await self._exchange.call.emit(encode_notification("notifications/elicitation/complete", params))
        return [
            replace(prompt, question=replace(prompt.question, url=url))
            for prompt, url in zip(prompts, awaited, strict=True)
            if url
        ]

    def _opened_url(self, prompt: Prompt) -> str | None:
        work, url = self._exchange.work, prompt.question.url
        if url is None or url in work.opened_urls:
            return url
        earlier = work.opened_keys.get(prompt.key, "")
        is_fresh = monotonic() - self._fresh_since[url] < SETTLED_SECONDS
        return earlier if earlier in work.opened_urls and is_fresh and is_same_page(url, earlier) else None
