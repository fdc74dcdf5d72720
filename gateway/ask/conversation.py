"""One client call's part in the life of a parked call."""

import asyncio
import logging
from functools import partial
from time import monotonic

from msgspec.structs import replace

from gateway.ask import chat, record, replies
from gateway.ask.capabilities import InputRound, modes_of, read_question, split_round
from gateway.ask.open_questions import OpenQuestions
from gateway.ask.parking import CannotPark
from gateway.ask.record import ParkedCall
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field
from gateway.upstream.seam import Challenge, Notify, NotSent, Request, Upstream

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
        self._owes_link = False
        """This request has brought up a question that the person has no way to see yet."""

    async def begin(self, call: ParkedCall, round: InputRound) -> Response:
        return await self.carry_on(await self._park(call, round))

    async def take_from_client(self, parked: ParkedCall | None, ticket: str) -> Response:
        """Go on with a request that brings the client's own answers to a round, such as its roots."""
        responses = field(self._request.params, "inputResponses", Fields) or {}
        take = partial(record.take_from_client, ticket=ticket, responses=responses)
        if not (parked and (parked := await self._parking.change(parked.id, take))):
            reason = "requestState has expired, was already used or is another call's; call again without it"
            raise RpcError(INVALID_PARAMS, reason)
        self._owes_link = not self._questions.tabs.is_watched(parked.id)
        return await self.carry_on(parked)

    async def take_from_model(self, ticket: str | None) -> Response:
        """Go on with a call of the answer tool, in which the model passes on the person's answer."""
        try:
            answer = chat.read_model_answer(self._request.params)
        except ValueError as problem:
            return self._stopped(f"Invalid arguments: {problem}")
        parked = await self._parking.get(answer.call_id)
        if not parked or parked.mode != "chat" or parked.scope != record.scope_of(self._request.caller):
            return self._stopped(
                "No question has that id. It may have expired, or ended with the session of a client that "
                "sends no token: make the first call again."
            )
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
                content = answer.checked_content(read_question(parked.question))
            except ValueError as problem:
                return self._stopped(f"The answer was not taken, and the question is still open. {problem}")
            take = partial(record.take_answer, number=parked.number, action=answer.action, content=content)
            answered = await self._parking.change(parked.id, take)
        if answered is None:
            advice = f" To go on, {replies.repeat(parked)}." if parked.is_open else ""
            return self._stopped(f"That question is no longer open, so this answer was not used.{advice}")
        log.info("The model answered %s to a question of %r", answer.action, parked.name)
        if answered.stage == "answered" and parked.method != "tools/call":
            return chat.recorded(parked)
        return await self.carry_on(answered)

    async def carry_on(self, parked: ParkedCall) -> Response:
        try:
            return await self._follow(parked)
        except asyncio.CancelledError:
            # A link has been handed over and outlives its call. A tab belongs to the call that waits for it.
            if (
                parked.mode == "browser"
                and self._questions.is_holding
                and not self._parking.is_awaited(parked.id)
            ):
                self._questions.end_soon(parked, "withdrawn", only_from="person")
            raise

    async def _follow(self, parked: ParkedCall) -> Response:
        while True:
            if parked.stage == "client":
                return replies.for_client(parked)
            if parked.stage == "person":
                if reply := await self._hold(parked):
                    return reply
            elif parked.stage != "answered":
                return self._stopped(replies.why_closed(parked))
            elif collected := await self._collect(parked):
                if isinstance(outcome := await self._retry(collected, parked.expires), Response):
                    return outcome
                parked = outcome
                continue
            if (current := await self._parking.get(parked.id)) is None:
                return self._stopped(replies.why_closed(parked, has_expired=True))
            parked = current

    async def _hold(self, parked: ParkedCall) -> Response | None:
        """Wait a moment for the person, or give the reply that ends this request's wait."""
        questions = self._questions
        if parked.mode == "chat":
            return chat.as_text(parked, self._request.method)
        if parked.mode == "browser" and not parked.has_tab:
            await questions.tabs.open(parked, questions.url_of(parked))
            parked = await self._parking.get(parked.id) or parked
        seconds = self._hold_until - monotonic() if questions.is_holding else 0
        if parked.mode == "link" and (self._owes_link or seconds <= 0):
            return replies.with_link(parked, questions.url_of(parked))
        if seconds <= 0:
            return replies.in_browser(parked)
        await self._parking.wait(parked.id, seconds)
        return None

    async def _collect(self, parked: ParkedCall) -> ParkedCall | None:
        seconds = self._questions.limits().input_seconds
        return await self._parking.change(parked.id, partial(record.collect, seconds=seconds))

    async def _retry(self, parked: ParkedCall, answer_expires: float) -> Response | ParkedCall:
        """Send the answers with this request's credentials. Gives the outcome, or the next round, parked."""
        request = replace(self._request, method=parked.method, params=parked.retry_params)
        following = None
        try:
            response = await self._server.send(request, self._notify)
            if round := split_round(parked.method, response, modes_of(self._request.meta)):
                following = await self._park(parked, round)
            return following or replies.personal(parked.method, response)
        except (NotSent, Challenge):
            # Nothing ran, so the answer is still good for the next call.
            following = await self._parking.park(replace(parked, stage="answered", expires=answer_expires))
            raise
        finally:
            if following is None:
                self._questions.end_soon(parked, "finished", only_from="collected")

    async def _park(self, parked: ParkedCall, round: InputRound) -> ParkedCall:
        limits = self._questions.limits()
        if round.for_person and parked.rounds >= limits.input_rounds:
            raise CannotPark(
                f"The server still asks after limits.input_rounds ({limits.input_rounds}) rounds"
            )
        for entry in round.for_person.values():
            read_question(entry)  # A malformed question fails the call now, and not the page later.
        is_watched = self._questions.tabs.is_watched(parked.id)
        self._owes_link = not is_watched
        parked = replace(parked, has_tab=is_watched)
        return await self._parking.park(
            record.begin_round(parked, round.state, round.for_client, round.for_person, limits.input_seconds),
            self._request.caller.account.name,
        )

    def _stopped(self, text: str) -> Response:
        return replies.stopped(self._request.method, text)
