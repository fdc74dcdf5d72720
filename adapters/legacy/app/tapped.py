"""LEGACY: what the taps see: of a session's wire, at its backend, and of an old server's, at its link."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.record import NeedsAnswers
from adapters.legacy.servers.link import Deliver, Link, ServerSession
from adapters.legacy.sessions.record import SessionRecord, public_id
from adapters.legacy.sessions.session import Backend, Session
from gateway.front.failures import response_for
from gateway.front.tapped import CANCELLED, awaiting, tap_call
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Message, Response, field, raw
from gateway.protocol.reading import Malformed, decode
from gateway.telemetry.taps import Crossing, ServerEnd, Tap, TappedCall, running_call
from gateway.upstream.seam import Caller

_GRACE_SECONDS = 1


class WatchedCall:
    """A call and its open questions. To a backend it is the `Call`, so that it sees what is emitted."""

    def __init__(self, call: Call, request: Crossing) -> None:
        self.call = call
        self.request = request
        self.questions: dict[object, Crossing] = {}
        """By a prompt's key, or by the id that a legacy server gave."""
        self.timer: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.call, name)

    async def emit(self, *messages: bytes) -> None:
        for message in messages:
            self._show(message)
        await self.call.emit(*messages)

    async def emit_progress(self, message: bytes) -> None:
        self._show(message)
        await self.call.emit_progress(message)

    def ask(self, key: object, question: Message) -> None:
        self.questions[key] = Crossing(self.request.call, True, question, is_request=True).show()

    def settle(self, cause: str = "") -> None:
        """End the wait for answers."""
        if self.timer:
            self.timer.cancel()
        while self.questions:
            self.questions.popitem()[1].end(None, cause)

    def _show(self, data: bytes) -> None:
        with suppress(Malformed):
            message = decode(data)
            if isinstance(message.id, int | float | str):
                self.ask(message.id, message)
            else:
                Crossing(self.request.call, True, message).show()


class TappedBackend:
    """A `Backend` that shows the taps what its client sends and is sent. `calls` outlasts reloads."""

    def __init__(self, backend: Backend, taps: Sequence[Tap], calls: dict[str, WatchedCall]) -> None:
        self._backend = backend
        self._taps = taps
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        message = Message("2.0", method="initialize", params=params)
        request = Crossing(tap_call(self._taps, draft.client, caller), False, message, is_request=True)
        with awaiting(request.show()):
            record, result = await self._backend.initialize(draft, params, caller)
        request.end(Response(result))
        return record, result

    async def serve(self, session: Session, call: Call) -> Response | NeedsAnswers:
        watched = self._calls.get(call.name) or self._begin(session, call)
        watched.settle()
        try:
            with awaiting(watched.request, partial(response_for, method=call.method)):
                result = await self._backend.serve(session, cast(Call, watched))
        except BaseException:
            self._end(call.name, None, CANCELLED)
            raise
        if isinstance(result, Response):
            self._end(call.name, result)
            return result
        for prompt in result.prompts:
            question = prompt.question
            watched.ask(prompt.key, Message("2.0", method=question.method, params=question.params))
        # Another process may take the answer, and this one is not told.
        watched.timer = session.loop.call_later(result.seconds + _GRACE_SECONDS, self._end, call.name, None)
        return result

    async def abandon(self, session: Session, call: Call) -> None:
        self._end(call.name, None, str(call.cause or CANCELLED))
        await self._backend.abandon(session, call)

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        if crossing := self._question_of(session, message):
            crossing.message.id = message.id  # A prompt gets its id only after it has left the backend.
            crossing.end(Response(message.result, message.error))
        else:
            crossing = Crossing(self._tap_call(session, caller), False, message).show()
        with awaiting(crossing):
            await self._backend.receive(session, message, caller)

    def _begin(self, session: Session, call: Call) -> WatchedCall:
        params = call.params
        if call.claimed and call.work:  # It asked in another process, or before there was a tap.
            params = {**call.work.params, "_meta": raw(call.work.meta)}
        message = Message("2.0", call.request_id, call.method, params)
        request = Crossing(self._tap_call(session, call.caller, call.name), False, message, is_request=True)
        watched = self._calls[call.name] = WatchedCall(call, request.show())
        return watched

    def _end(self, name: str, response: Response | None, cause: str = "") -> None:
        if watched := self._calls.pop(name, None):
            watched.settle(cause)
            watched.request.end(response, cause)

    def _question_of(self, session: Session, answer: Message) -> Crossing | None:
        for name, driver in session.calls.items() if answer.method is None else ():
            key = driver.prompt_key(answer.id)
            watched = self._calls.get(name)
            if watched and (question := watched.questions.pop(answer.id if key is None else key, None)):
                return question
        return None

    def _tap_call(self, session: Session, caller: Caller, name: str = "") -> TappedCall:
        call = tap_call(self._taps, session.client, caller, name)
        call.secrets += tuple(filter(None, (public_id(session.id), session.record.upstream_session)))
        return call


class TappedLink:
    """A `Link` that shows the running call's taps what passes."""

    def __init__(self, link: Link, url: str | None) -> None:
        self._link = link
        self._url = url

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        if (call := running_call.get()) is None:
            return await self._link.open(caller, initialize)
        sent = Crossing(call, True, initialize, ServerEnd(self._url, None), is_request=True).show()
        with awaiting(sent):
            response, remote = await self._link.open(caller, _with_context(initialize, sent.context))
        sent.server = self._end_of(remote)
        sent.end(response)
        return response, remote

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        if (call := running_call.get()) is None:
            return await self._link.request(remote, caller, request, deliver, can_ask)

        async def show(message: Message) -> None:
            Crossing(call, False, message, sent.server, during=sent).show()
            await deliver(message)

        sent = Crossing(call, True, request, self._end_of(remote), is_request=True).show()
        with awaiting(sent):
            request = _with_context(request, sent.context)
            response = await self._link.request(remote, caller, request, show, can_ask)
        sent.end(response)
        return response

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        if call := running_call.get():
            Crossing(call, True, message, self._end_of(remote)).show()
        await self._link.tell(remote, caller, message)

    def _end_of(self, remote: ServerSession) -> ServerEnd:
        return ServerEnd(self._url, remote.protocol, remote.id)


def _with_context(request: Message, context: Fields) -> Message:
    params = request.params or {}
    with suppress(RpcError):  # A `_meta` that is no object is for the server to refuse.
        if context:
            meta = (field(params, "_meta", Fields) or {}) | context
            return replace(request, params={**params, "_meta": raw(meta)})
    return request
