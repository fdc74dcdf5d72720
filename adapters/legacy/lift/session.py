"""LEGACY: one session that the gateway holds at an old server, for the modern requests of one credential."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from adapters.legacy.lift import shapes
from adapters.legacy.servers.link import (
    GOODBYE_SECONDS,
    Deliver,
    Link,
    OwnSession,
    SessionLost,
    is_question,
    own_request,
)
from gateway.background import BackgroundTasks
from gateway.protocol.envelope import LIST_KEYS, LOG_LEVELS, PROGRESS_TOKEN
from gateway.protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, RpcError, error
from gateway.protocol.jsonrpc import NULL, Fields, Message, Response, fields, load, raw
from gateway.protocol.rounds import CAPABILITY_OF, ELICIT, ROOTS
from gateway.upstream.seam import Caller, NotSent, OutcomeUnknown, UpstreamFault
from gateway.upstream.wire import CANCELLED, PROGRESS

KEEP_SECONDS = 2
"""How long a kept `roots/list` may seem to hold up a request that cannot ask."""
OPEN_LISTS = 16
LOG = "notifications/message"
PAGE_COMPLETE = "notifications/elicitation/complete"


class LiftedSession:
    """A session at an old server, which gives each message of the server to whom it concerns.

    `changed` hears of changes to lists and resources. `lost` is called if the server drops the session.
    """

    def __init__(
        self,
        link: Link,
        caller: Caller,
        params: Fields,
        changed: Callable[["LiftedSession", Message], None],
        lost: Callable[["LiftedSession"], None],
    ) -> None:
        self.greeting: Fields = {}
        """The result of `initialize`."""
        self.offered: dict[str, Any] = {}
        declared: dict[str, Any] = load(params["capabilities"])
        self.can_ask = shapes.can_be_asked(declared)
        self.calls: dict[str, Deliver] = {}
        """By its request id, which is also its progress token, what takes each running call's messages."""
        self.subscriptions: Counter[str] = Counter()
        self.pages: dict[str, asyncio.Event] = {}
        """The pages that the running call waits for, by their `elicitationId`. Each is set once complete."""
        self.cursors: deque[tuple[str, object]] = deque(maxlen=OPEN_LISTS)
        """The method and the next cursor of each list that has been begun here."""
        self.is_spent = False
        """The session is lent to no further request, except for the rest of a list."""
        self._calls_overlap = False
        self._changed = changed
        self._lost = lost
        self._own: OwnSession | None = None
        self._log_level = len(LOG_LEVELS)
        self._awaits_first_call = "roots" in declared
        self._kept: Message | None = None
        """A `roots/list` that came before the session's first call, for that call to ask."""
        self._tasks = BackgroundTasks((UpstreamFault,))
        self._last_words = BackgroundTasks((UpstreamFault,))
        self._opening = self._tasks.spawn(self._open(link, caller, params))

    @property
    def is_opening(self) -> bool:
        return not self._opening.done()

    async def until_open(self) -> None:
        if self.is_opening:
            await asyncio.wait([self._opening])  # Awaiting the task would cancel it for all who wait.
        if self._opening.cancelled():
            raise NotSent("The gateway is shutting down")
        if fault := self._opening.result():
            raise fault

    def begin_call(self) -> Message | None:
        """The `roots/list` that was kept for the first call, if there is one."""
        kept, self._kept, self._awaits_first_call = self._kept, None, False
        return kept

    def completion_of(self, link: Fields) -> asyncio.Event:
        page = self.pages[str(load(link.get("elicitationId", NULL)))] = asyncio.Event()
        return page

    def retire(self) -> None:
        self.is_spent = True
        self.cursors.clear()

    async def request(self, caller: Caller, request: Message) -> Response:
        """Send a request. Unless it is among the `calls`, any question on it is refused."""
        assert self._own
        call = self.calls.get(str(request.id))
        self._own.caller = caller
        patience = self._tasks.spawn(self._refuse_kept()) if self._awaits_first_call else None
        if call:
            self._calls_overlap = len(self.calls) > 1
        try:
            sort = partial(self._sort, call=call or self._refuse_questions)
            response = await self._own.request(request, sort, can_ask=call is not None)
        except (asyncio.CancelledError, OutcomeUnknown) as problem:
            # The request may have wedged the server. But clients drop completions as the person types on.
            is_unanswered = not isinstance(problem, OutcomeUnknown) or problem.status is None
            if is_unanswered and request.method != "completion/complete":
                self.retire()
            raise
        finally:
            if patience:
                patience.cancel()
        cursor = (response.result or {}).get("nextCursor", NULL)
        if request.method in LIST_KEYS and cursor != NULL:
            self.cursors.append((request.method, load(cursor)))
        return response

    async def reply(self, question: Message, response: Response, caller: Caller | None = None) -> None:
        assert self._own
        self._own.caller = caller or self._own.caller
        await self._own.reply(question, response)

    async def refuse(self, question: Message) -> None:
        refusal = error(METHOD_NOT_FOUND, f"The client cannot be asked {question.method} here")
        with suppress(UpstreamFault):
            await self.reply(question, Response(error=refusal))

    def abandon(self, questions: list[Message], request_id: str | None) -> None:
        """Tell the server that nobody will answer these questions, or wait for this request."""
        self._last_words.spawn(self._abandon(questions, request_id))

    async def log_from(self, level: int, caller: Caller) -> None:
        """The old era has one level for a session, so it is the lowest that any call has asked for."""
        if level < self._log_level and "logging" in self.offered:
            await self.request(caller, own_request("logging/setLevel", fields(level=LOG_LEVELS[level])))
            self._log_level = min(level, self._log_level)

    def unsubscribe(self, uri: str) -> None:
        self.subscriptions[uri] -= 1
        if not self.subscriptions[uri]:
            del self.subscriptions[uri]
            self._tasks.spawn(self._unsubscribe(uri))

    async def end(self) -> None:
        await self._last_words.close(GOODBYE_SECONDS)
        await self._tasks.close()
        if self._own:
            await self._own.end()

    async def _open(self, link: Link, caller: Caller, params: Fields) -> UpstreamFault | None:
        """Open the session. A fault is returned for the requests that wait, none of which has been sent."""
        fault: UpstreamFault
        try:
            await self._shake_hands(link, caller, params)
            return None
        except RpcError as refusal:
            fault = NotSent("The server refused initialize", 502, quoted=f": {refusal}")
        except SessionLost as loss:
            fault = NotSent(loss.reason)
        except OutcomeUnknown as failure:
            fault = NotSent.because_of(failure, "No session could be opened: ", failure.status or 502)
        except UpstreamFault as failure:
            fault = failure
        self._lost(self)
        return fault

    async def _shake_hands(self, link: Link, caller: Caller, params: Fields) -> None:
        self._own = own = await _initialize(link, caller, params)
        self.greeting, self.offered = own.greeting, shapes.offered(own.greeting)
        own.listen(self._sort, lambda: self._lost(self))
        await own.until_listening()
        await own.confirm()
        if self._awaits_first_call:
            # A server that wants roots at once has asked by the time that it answers this.
            await self.request(caller, own_request("ping"))

    async def _sort(self, message: Message, call: Deliver | None = None) -> None:
        """Give a server's message to whom it concerns. `call` is the one on whose stream it came."""
        method, params = message.method, message.params or {}
        assert self._own
        if call is None or self._own.remote.is_held:  # Nothing says which request caused the message.
            call = None if self._calls_overlap else next(iter(self.calls.values()), None)
        if is_question(message):
            await self._sort_question(message, call)
        elif method == PROGRESS:
            token = bytes(params.get(PROGRESS_TOKEN, NULL)).strip(b'"').decode()
            if owner := self.calls.get(token):
                await owner(message)
        elif method == CANCELLED and self._kept and params.get("requestId") == raw(self._kept.id):
            self._kept, self.is_spent = None, True  # The server has gone on without the roots that it wanted.
        elif method == PAGE_COMPLETE:
            if page := self.pages.get(str(load(params.get("elicitationId", NULL)))):
                page.set()
        elif method not in (LOG, CANCELLED):
            self._changed(self, message)
        elif call:
            await call(message)

    async def _sort_question(self, question: Message, call: Deliver | None) -> None:
        if question.method == "ping":
            with suppress(UpstreamFault):
                await self.reply(question, Response({}))
        elif question.method == ROOTS and self._awaits_first_call and not self._kept:
            self._kept = question
        elif call and question.method in CAPABILITY_OF:
            await call(question)
        else:
            await self.refuse(question)

    async def _refuse_questions(self, message: Message) -> None:
        if is_question(message):
            await self.refuse(message)

    async def _refuse_kept(self) -> None:
        """Refuse the kept `roots/list` after a while: the server may be holding up a request for it."""
        while True:
            await asyncio.sleep(KEEP_SECONDS)
            if kept := self._kept:
                self._kept = None
                self._last_words.spawn(self.refuse(kept))

    async def _abandon(self, questions: list[Message], request_id: str | None) -> None:
        with suppress(UpstreamFault):
            for question in questions:
                unanswered = Response(error=error(INTERNAL_ERROR, "The client gave no answer"))
                await self.reply(
                    question, Response(fields(action="cancel")) if question.method == ELICIT else unanswered
                )
            if request_id and self._own:  # In the old era a closed stream cancels nothing.
                await self._own.tell(Message("2.0", method=CANCELLED, params=fields(requestId=request_id)))

    async def _unsubscribe(self, uri: str) -> None:
        if self._own and uri not in self.subscriptions:
            with suppress(UpstreamFault):
                await self.request(self._own.caller, own_request("resources/unsubscribe", fields(uri=uri)))


async def _initialize(link: Link, caller: Caller, params: Fields) -> OwnSession:
    """The Java SDK before 0.17.1 refuses any member inside `elicitation` or `sampling`."""
    try:
        return await OwnSession.open(link, caller, params)
    except (RpcError, NotSent, OutcomeUnknown) as refusal:
        declared = load(params["capabilities"])
        emptied: dict[str, Any] = {name: {} for name in ("elicitation", "sampling") if declared.get(name)}
        if not emptied or (isinstance(refusal, UpstreamFault) and refusal.status not in (400, 422, 500)):
            raise
    return await OwnSession.open(link, caller, params | fields(capabilities=declared | emptied))
