"""LEGACY: one modern request at an old server, which stays open there while the client is asked."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import Any

from msgspec import UNSET, Raw

from adapters.legacy.lift import shapes
from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.lift.session import LOG, LiftedSession
from adapters.legacy.reshape.questions import is_same_page
from adapters.legacy.servers.link import SessionLost, is_question
from adapters.legacy.servers.roots import RootsFilter
from gateway.backoff import Backoff
from gateway.protocol.envelope import LOG_LEVEL, LOG_LEVELS, MRTR_METHODS, PROGRESS_TOKEN
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, error
from gateway.protocol.jsonrpc import Fields, Message, Notification, Response, raw
from gateway.protocol.rounds import ELICIT, ROOTS
from gateway.settings.models import Limits
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import Caller, Notify, NotSent, OutcomeUnknown, Request, UpstreamFault
from gateway.upstream.wire import PROGRESS

OPEN_QUESTIONS = 64
"""The most questions that one call has open at a time. Further ones are refused."""
ROOTS_SECONDS = 0.1
"""A server that asked for roots at its start gets this long to take them in. It never says that it has."""
PAGE_PAUSES = Backoff(8, 30)
"""How long a call waits for word that its pages are complete, before it tries the server anyway."""

_ACCEPT = raw("accept")


@dataclass(slots=True)
class _OpenQuestion:
    """A question that the client has yet to answer."""

    message: Message
    answer: asyncio.Future[Fields] | None
    """Set if the call itself waits for the answer. Otherwise the server does."""


class LiftedCall:
    """A request from its first round to its last. `notify` is None between rounds, when nobody listens."""

    _session: LiftedSession

    def __init__(
        self, request: Request, notify: Notify, pool: SessionPool, roots: RootsFilter | None, limits: Limits
    ) -> None:
        self.request = request
        self.notify: Notify | None = notify
        self.asked = asyncio.Event()
        """Set when a question comes."""
        self._meta = request.meta
        self._caller = request.caller
        self._pool = pool
        self._roots = roots
        self._limits = limits
        self._questions: dict[str, _OpenQuestion] = {}
        """The open questions by their keys in `inputRequests`, which are the server's ids for them."""
        self._numbers = count(1)
        self._lacking: dict[str, Any] | None = None
        """What the client would have needed for a question that was refused."""

    async def run(self) -> Response:
        try:
            async with asyncio.timeout(self._limits.call_seconds):
                try:
                    return await self._run_in_session(must_be_new=False)
                except SessionLost:  # The server has not read the request, so this is its first sending.
                    return await self._run_in_session(must_be_new=True)
        except SessionLost as loss:
            raise NotSent(loss.reason, 502) from None
        except TimeoutError:
            seconds = self._limits.call_seconds
            raise OutcomeUnknown(
                f"The call took longer than limits.call_seconds ({seconds:g})", remedy="limit"
            ) from None

    def input_requests(self) -> dict[str, Raw]:
        return {
            key: shapes.input_request(it.message.method or "", it.message.params)
            for key, it in self._questions.items()
        }

    def check(self, answers: dict[str, Fields]) -> None:
        for key in answers.keys() & self._questions.keys():
            shapes.check_answer(self._questions[key].message.method or "", answers[key])

    async def resume(
        self, answers: dict[str, Fields], meta: Fields, caller: Caller | None, notify: Notify
    ) -> None:
        """Begin the next round. A question that `answers` leaves out stays open."""
        self._meta, self._caller, self.notify = meta, caller or self._caller, notify
        for key, answer in answers.items():
            if (question := self._questions.pop(key, None)) is None:
                continue
            if question.answer is None:
                await self._answer(question.message, answer)
            elif not question.answer.done():
                question.answer.set_result(answer)

    async def _take(self, message: Message) -> None:
        params = message.params or {}
        if is_question(message):
            if not self._ask(message):
                await self._session.refuse(message)
        elif message.method == PROGRESS:
            if self.notify and (token := self._meta.get(PROGRESS_TOKEN)):
                await self.notify(Notification(PROGRESS, {**params, PROGRESS_TOKEN: token}))
        elif message.method == LOG:
            wanted, level = shapes.level_of(self._meta, LOG_LEVEL), shapes.level_of(params, "level")
            if self.notify and wanted <= level < len(LOG_LEVELS):
                await self.notify(Notification(LOG, params))
        else:  # The server has cancelled one of its questions.
            withdrawn = params.get("requestId")
            self._questions = {
                key: it for key, it in self._questions.items() if it.answer or raw(it.message.id) != withdrawn
            }

    async def _run_in_session(self, must_be_new: bool) -> Response:
        with self._pool.lend(self.request, must_be_new) as session:
            self._session = session
            await self._pool.until_open(session, may_replace=not must_be_new)
            try:
                return shapes.modern_response(self.request, await self._converse(), session.greeting)
            except SessionLost:
                self._pool.lose(session)
                raise
            except _Incapable:
                return shapes.missing_capability(self._lacking or {})

    async def _converse(self) -> Response:
        session, method = self._session, self.request.method
        if method == shapes.DISCOVER:
            return Response(shapes.discovery(session.greeting))
        if LOG_LEVEL in self._meta:
            await session.log_from(shapes.level_of(self._meta, LOG_LEVEL), self._caller)
        if method in MRTR_METHODS and (kept := session.begin_call()):
            session.is_spent = True  # The question is this call's now, whether or not it is answered.
            await self._answer(kept, *await self._ask_and_wait([kept]))
            await asyncio.sleep(ROOTS_SECONDS)
        response = await self._exchange()
        if method in MRTR_METHODS and shapes.links_required(response):
            try:
                response = await self._open_links(response)
            finally:
                session.pages.clear()
        if self._lacking and method in MRTR_METHODS and outcome_of(response) != "ok":
            raise _Incapable
        return response

    async def _open_links(self, response: Response) -> Response:
        """By -32042 the server asks to be sent the request again, once the person has finished its pages.

        Accepting a link only opens it. The server may say when the page is complete, but need not.
        """
        opened: dict[str, asyncio.Event] = {}
        earlier: dict[str, Fields] = {}
        asked_at, tries = monotonic(), 0
        while links := shapes.links_required(response):
            # A link that changes each time is the same page with a fresh token. One that stays is not.
            same = {
                url: page
                for url in links
                for page, is_complete in opened.items()
                if not is_complete.is_set()
                and (url == page or (url not in earlier and is_same_page(url, page)))
            }
            new = {url: link for url, link in links.items() if url not in same}
            opened = {page: opened[page] for page in same.values()}
            opened |= {url: self._session.completion_of(link) for url, link in new.items()}
            if new:
                answers = await self._ask_and_wait(
                    [Message("2.0", method=ELICIT, params=it) for it in new.values()]
                )
                if any(answer.get("action") != _ACCEPT for answer in answers):
                    return Response(
                        error=error(INVALID_PARAMS, "The user did not open the link that this needs")
                    )
                asked_at, tries = monotonic(), 0
            elif monotonic() - asked_at > self._limits.input_seconds:
                reason = "The page that the server asked for was not completed within limits.input_seconds"
                return Response(error=error(INTERNAL_ERROR, reason))
            with suppress(TimeoutError):
                async with asyncio.timeout(PAGE_PAUSES.seconds(tries := tries + 1)):
                    for is_complete in opened.values():
                        await is_complete.wait()
            earlier, response = links, await self._exchange()
        return response

    async def _exchange(self) -> Response:
        session, id = self._session, secrets.token_hex(8)
        request = Message("2.0", id, self.request.method, shapes.legacy_params(self.request, id))
        is_call, is_running = self.request.method in MRTR_METHODS, False
        if is_call:
            session.calls[id] = self._take
        try:
            return await session.request(self._caller, request)
        except (asyncio.CancelledError, OutcomeUnknown):
            is_running = True
            # A call that runs on could put its question to the session's next call.
            session.is_spent |= is_call and session.can_ask
            raise
        finally:
            session.calls.pop(id, None)
            if is_running or self._questions:
                session.abandon([it.message for it in self._questions.values()], id if is_running else None)
                self._questions.clear()

    def _ask(self, question: Message, answer: asyncio.Future[Fields] | None = None) -> bool:
        """Put the question to the client in the next `input_required`, if it can be asked that."""
        lacking = shapes.lacking(shapes.declared(self.request.meta), question.method or "", question.params)
        self._lacking = lacking or self._lacking
        if lacking or not self._session.can_ask or len(self._questions) >= OPEN_QUESTIONS:
            return False
        key = f"link-{next(self._numbers)}" if question.id is UNSET else str(question.id)
        self._questions[key] = _OpenQuestion(question, answer)
        self.asked.set()
        return True

    async def _ask_and_wait(self, questions: list[Message]) -> list[Fields]:
        answers: list[asyncio.Future[Fields]] = [asyncio.Future() for _ in questions[:OPEN_QUESTIONS]]
        if not all(map(self._ask, questions, answers)):
            raise _Incapable
        return await asyncio.gather(*answers)

    async def _answer(self, question: Message, answer: Fields) -> None:
        if question.method == ROOTS:
            self._session.is_spent = True  # Old servers remember roots, and the next call may have others.
        if self._roots and (passed := self._roots.passed(Message("2.0", question.id, result=answer))):
            answer = passed.result or {}
        try:
            await self._session.reply(question, Response(answer), self._caller)
        except UpstreamFault as fault:
            cause = fault.reason if isinstance(fault, SessionLost) else fault
            raise OutcomeUnknown(f"The answer did not reach the server: {cause}") from None


class _Incapable(Exception):
    """The call failed for want of a capability of the client."""
