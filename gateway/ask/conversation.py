"""One client call's part in the life of a parked call."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic

from msgspec.structs import replace

from gateway.ask import chat, record, replies
from gateway.ask.capabilities import InputRound, modes_of, read_question, split, split_round, unshowable
from gateway.ask.open_questions import OpenQuestions
from gateway.ask.parking import CannotPark
from gateway.ask.record import Answered, Outcome, ParkedCall
from gateway.protocol.envelope import PROGRESS_TOKEN
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Notification, Response, field, fields, raw
from gateway.protocol.rounds import Round, Task, first_params, why_too_large, with_answers
from gateway.telemetry.report import outcome_of
from gateway.upstream.rounds import Paused, Place, advance, holds_call_open
from gateway.upstream.seam import (
    Challenge,
    Notify,
    NotSent,
    Request,
    Upstream,
    UpstreamFault,
    ignore,
    lasting,
)

_CANCEL = raw({"action": "cancel"})

log = logging.getLogger("eragate")


class Conversation:
    """Takes a parked call as far as one request can: it waits, collects, and parks the next round.

    The request is the parked call made again or, in the mode `chat`, a call of the answer tool.
    """

    def __init__(
        self, questions: OpenQuestions, server: Upstream, request: Request, notify: Notify, hold_until: float
    ) -> None:
        self._questions = questions
        self._parking = questions.parking
        self._server = server
        self._request = request
        self._notify = notify
        self._hold_until = hold_until
        self._shown_round = ""
        """The ticket of the round for which this request has opened a tab. It opens no second one."""

    async def park(self, parked: ParkedCall, round: InputRound) -> ParkedCall:
        """Store the round. Gives an identical call instead, if one has been parked meanwhile."""
        limits, release = self._questions.limits(), partial(self._release, parked, round)
        is_waited_for = parked.task_id is not None or holds_call_open(round.state)
        kept = None
        try:
            if round.for_person and parked.rounds >= limits.input_rounds:
                raise CannotPark(
                    f"The server still asks after limits.input_rounds ({limits.input_rounds}) rounds"
                )
            for entry in round.for_person.values():
                read_question(entry)  # A malformed question fails the call now, and not the page later.
            parked = replace(parked, is_handed_over=self._questions.tabs.is_watched(parked.id))
            kept = await self._parking.park(record.begin_round(parked, round, limits.input_seconds))
            return kept
        finally:
            if is_waited_for:
                self._questions.tell_soon(release, if_dropped=kept if kept and kept.id == parked.id else None)

    async def take_from_client(self, parked: ParkedCall | None, ticket: str) -> Response:
        """Go on with a request that brings the client's own answers to a round, such as its roots."""
        responses = field(self._request.params, "inputResponses", Fields) or {}
        take = partial(record.take_from_client, ticket=ticket, responses=responses)
        if not (parked and (parked := await self._parking.change(parked.id, take))):
            reason = "requestState has expired, was already used or is another call's; call again without it"
            raise RpcError(INVALID_PARAMS, reason)
        return await self.carry_on(parked)

    async def take_from_model(self, ticket: str | None) -> Response:
        """Go on with a call of the answer tool, in which the model passes on the person's answer."""
        try:
            answer = chat.read_model_answer(self._request.params)
        except ValueError as problem:
            return self._stopped("Invalid arguments", f": {problem}")
        parked = await self._parking.get(answer.call_id)
        if not (parked and parked.is_for(self._request.caller, "chat")):
            return replies.no_such_question()
        self._request = replace(self._request, param_headers=None)  # They mirror the answer tool's arguments.
        if ticket is not None:
            return await self.take_from_client(parked, ticket)
        if not answer.names_a_question_of(parked):
            return self._stopped(
                "That id is wrong, so this answer was not used. Give the question's whole id, "
                "with the number after its hyphen."
            )
        answered = None
        if answer.fits(parked):
            try:
                content = answer.checked_content(question := read_question(parked.question))
            except ValueError as problem:
                return self._stopped(
                    "The answer was not taken, and the question is still open.", f" {problem}"
                )
            given = Answered(parked.number, question.message, answer.action)
            take = partial(record.take_answer, given=given, content=content)
            answered = await self._parking.change(parked.id, take)
        if answered is None:
            advice = f" To go on, {replies.repeat(parked)}." if parked.is_open else ""
            return self._stopped("That question is no longer open, so this answer was not used.", advice)
        log.info("The model answered %s to a question of %r", answer.action, parked.name)
        if answered.stage == "answered" and parked.method != "tools/call":
            return chat.recorded(parked)
        return await self.carry_on(answered)

    async def carry_on(self, parked: ParkedCall) -> Response:
        try:
            return await self._follow(parked)
        except asyncio.CancelledError:
            # A link has been handed over and outlives its call. A tab belongs to the call that waits for it.
            questions = self._questions
            if parked.mode == "browser" and questions.is_holding and parked.id not in questions.held:
                questions.end_soon(parked, "withdrawn", only_from="person")
            raise

    async def _follow(self, parked: ParkedCall) -> Response:
        while True:
            seconds = self._hold_until - monotonic() if self._questions.is_holding else 0
            if parked.stage == "client":
                return replies.for_client(parked)
            if parked.stage == "answered":
                collect = partial(record.collect, seconds=self._questions.limits().input_seconds)
                if collected := await self._parking.change(parked.id, collect):
                    if isinstance(outcome := await self._retry(collected, parked), Response):
                        return outcome
                    parked = outcome
                    continue
            elif parked.stage == "person" and (reply := await self._show(parked, can_wait=seconds > 0)):
                return reply
            elif parked.has_ended or seconds <= 0:
                return replies.closed(parked)
            else:  # The person is thinking, or an identical call is sending the answer, and may give it back.
                await self._questions.hold(parked.id, seconds)
            if (current := await self._parking.get(parked.id)) is None:
                return replies.closed(parked, has_expired=True)
            parked = current

    async def _show(self, parked: ParkedCall, can_wait: bool) -> Response | None:
        """Give the person a way to the question. Returns the reply, if this request is to end with one."""
        questions, caller = self._questions, self._request.caller
        if parked.mode == "chat":
            return chat.as_text(parked, self._request.method)
        url = questions.url_of(parked, caller)
        if parked.mode == "browser":
            has_tab = self._shown_round == parked.ticket or questions.tabs.is_watched(parked.id)
            if not has_tab and (has_tab := await questions.tabs.open(parked, url)):
                self._shown_round = parked.ticket
            return None if can_wait else replies.in_browser(parked, has_tab)
        if not parked.is_handed_over:
            await self._parking.change(parked.id, record.hand_over)
        elif can_wait:
            return None
        if parked.mode == "app":
            return replies.in_app(parked)
        return replies.with_link(parked, url, is_tied_to_session=bool(caller.session and not caller.owner))

    async def _retry(self, parked: ParkedCall, uncollected: ParkedCall) -> Response | ParkedCall:
        """Send the answers with this request's credentials. Gives the outcome, or the next round, parked."""
        following = None
        outcome: Outcome | None = "unknown"
        try:
            if parked.task_id is None:
                response = await self._send(parked.method, parked.retry_params)
                round = split_round(parked.method, response, modes_of(self._request.meta))
            else:
                parked, response, round = await self._follow_task(parked)
            if round:
                outcome = "failed"
                following = await self.park(parked, round)
                return following
            is_running = "taskId" in (response.result or ())
            outcome = None if is_running else "done" if outcome_of(response) == "ok" else "failed"
            return replies.personal(parked.method, response)
        except (NotSent, Challenge):
            # Nothing ran, so the answer is still good for the next call.
            following = await self._parking.park(uncollected)
            raise
        finally:
            if following is None:
                self._questions.end_soon(parked, "finished", "collected", outcome)
                if not (task := asyncio.current_task()) or not task.cancelling():
                    await self._questions.until_last_page(parked.id)

    async def _follow_task(self, parked: ParkedCall) -> tuple[ParkedCall, Response, InputRound | None]:
        """Give a task its answers, and follow it to its end or its next questions."""
        place, polls = Place(task_id=parked.task_id, task_keys=parked.task_keys), count(1)

        async def heard(task: Task) -> None:
            if token := self._request.meta.get(PROGRESS_TOKEN):
                news = fields(progressToken=token, progress=next(polls))
                news |= fields(message=task.message) if task.message else {}
                await self._notify(Notification("notifications/progress", news))

        round, limits = None, self._questions.limits()
        try:
            outcome = await advance(self._send, parked.method, {}, place, parked.answers, limits, heard)
            if not isinstance(outcome, Paused):
                return parked, outcome, None
            if (round := split(Round(outcome.requests, None), modes_of(self._request.meta))) is None:
                raise CannotPark(why_too_large(outcome.requests))
            return replace(parked, task_keys=place.task_keys), Response({}), round
        finally:
            if place.task_id is not None and round is None:
                self._questions.tell_soon(partial(self._release, parked, None))

    async def _release(self, parked: ParkedCall, round: InputRound | None) -> None:
        """Tell a server that waits for answers that none will come. Its next questions get the same."""
        request = replace(self._request, meta=lasting(self._request.meta), param_headers=None)
        with suppress(UpstreamFault, RpcError):
            if parked.task_id is not None:
                cancel = replace(request, method="tasks/cancel", params=fields(taskId=parked.task_id))
                await self._server.send(cancel, ignore)
                return
            for _ in range(self._questions.limits().input_rounds):
                if not (round and (asked := unshowable(round.for_client | round.for_person, frozenset()))):
                    return
                params = with_answers(first_params(parked.params), round.state, dict.fromkeys(asked, _CANCEL))
                retry = replace(request, method=parked.method, params=params)
                round = split_round(parked.method, await self._server.send(retry, ignore), frozenset())

    async def _send(self, method: str, params: Fields) -> Response:
        return await self._server.send(replace(self._request, method=method, params=params), self._notify)

    def _stopped(self, words: str, quoted: str = "") -> Response:
        return replies.not_taken(self._request.method, words, quoted)
