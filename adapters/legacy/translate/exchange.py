"""LEGACY: what one call sends to the server, and the questions that it puts to the client."""

from typing import Any, NamedTuple

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.record import Answer, NeedsAnswers, Prompt, Unanswered, Work
from adapters.legacy.reshape.questions import CannotAsk, translate
from adapters.legacy.reshape.roots import Root, RootsPolicy
from adapters.legacy.sessions.envelope import envelope_of
from adapters.legacy.sessions.session import Session
from gateway.ask.wrapper import AskingUpstream
from gateway.protocol.envelope import LOG_LEVEL
from gateway.protocol.jsonrpc import (
    Fields,
    Notification,
    Response,
    encode_notification,
    fields,
    load,
    raw,
)
from gateway.protocol.rounds import ELICIT, ROOTS, why_too_large
from gateway.settings.models import AskSettings
from gateway.upstream.seam import Challenge, Request, Sending
from gateway.upstream.stack import Stack

_INSTANT_SECONDS = 0.2
"""No person reads a form this fast: the host turned it away without showing it."""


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
        return (
            self._send_for_task(request)
            if self.work.task_id
            else self.side.upstream.send(request, self._notify)
        )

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

    async def _notify(self, notification: Notification) -> None:
        params: Fields | None = None
        if notification.method == "notifications/message" and LOG_LEVEL in self.meta:
            params = notification.params
        elif notification.method == "notifications/progress" and self.work.progress:
            params = self.work.progress.shift(notification.params)
            if params and "progress_message" not in self.session.features:
                params.pop("message", None)
        if params:
            is_progress = notification.method == "notifications/progress"
            emit = self.call.emit_progress if is_progress else self.call.emit
            await emit(encode_notification(notification.method, params))
