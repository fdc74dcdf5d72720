"""LEGACY: what the taps see of a session's wire. It passes between the session and its backend."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.failures import response_for_call
from adapters.legacy.calls.record import NeedsAnswers
from adapters.legacy.sessions.ids import public_id
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Backend, Session
from gateway.front.tapped import CANCELLED, origin_of, tapping_call
from gateway.protocol.jsonrpc import Fields, Message, Response, raw
from gateway.protocol.reading import Malformed, decode
from gateway.telemetry.taps import CallOrigin, Tap, TappedCall, TappedRequest
from gateway.upstream.seam import Caller

_GRACE_SECONDS = 1


class _WatchedCall:
    """A call and its open questions. To a backend it is the `Call`, so that it sees what is emitted."""

    def __init__(self, call: Call, tapped: TappedCall) -> None:
        self.call = call
        self.tapped = tapped
        self.questions: dict[object, TappedRequest] = {}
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
                self.questions[message.id] = self.tapped.request("client", message)
            else:
                self.tapped.message("client", True, message)


class SessionTaps:
    """A process's taps, with the legacy calls that they are watching. It outlasts reloads."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        self.taps = taps
        self.calls: dict[str, _WatchedCall] = {}

    def around(self, backend: Backend) -> Backend:
        return cast(Backend, _TappedBackend(backend, self))

    def forget(self, name: str, cause: str = "") -> TappedCall | None:
        if watched := self.calls.pop(name, None):
            watched.settle(cause)
        return watched.tapped if watched else None

    def end(self, name: str, cause: str = "") -> None:
        if tapped := self.forget(name, cause):
            tapped.end(None, cause)


class _TappedBackend:
    """A `Backend` that shows the taps what its client sends and is sent."""

    def __init__(self, backend: Backend, taps: SessionTaps) -> None:
        self._backend = backend
        self._taps = taps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        request = Message("2.0", method="initialize", params=params)
        tapped = TappedCall(self._taps.taps, origin_of(draft.client, caller), request)
        with tapping_call(tapped):
            record, result = await self._backend.initialize(draft, params, caller)
        tapped.end(Response(result))
        return record, result

    async def serve(self, session: Session, call: Call) -> Response | NeedsAnswers:
        watched = self._taps.calls.get(call.name) or self._begin(session, call)
        watched.settle()
        try:
            with tapping_call(watched.tapped, partial(response_for_call, call.method)):
                result = await self._backend.serve(session, cast(Call, watched))
        except BaseException:
            self._taps.forget(call.name, CANCELLED)
            raise
        if isinstance(result, Response):
            self._taps.forget(call.name)
            watched.tapped.end(result)
            return result
        for prompt in result.prompts:
            question = Message("2.0", method=prompt.question.method, params=prompt.question.params)
            watched.questions[prompt.key] = watched.tapped.request("client", question)
        # Another process may take the answer, and this one is not told.
        watched.timer = session.loop.call_later(result.seconds + _GRACE_SECONDS, self._taps.end, call.name)
        return result

    async def abandon(self, session: Session, call: Call) -> None:
        self._taps.end(call.name, call.cause or CANCELLED)
        await self._backend.abandon(session, call)

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        watched, question = self._question_of(session, message)
        if watched and question:
            tapped = watched.tapped
            question.end(Response(message.result, message.error))
        else:
            tapped = (
                watched.tapped if watched else TappedCall(self._taps.taps, _origin(session, caller), None)
            )
            tapped.message("client", False, message)
        with tapped.running():
            await self._backend.receive(session, message, caller)

    def _begin(self, session: Session, call: Call) -> _WatchedCall:
        params = call.params
        if call.claimed and call.work:  # Another process asked the question.
            params = {**call.work.params, "_meta": raw(call.work.meta)}
        request = Message("2.0", call.request_id, call.method, params)
        tapped = TappedCall(self._taps.taps, _origin(session, call.caller, call.name), request)
        watched = self._taps.calls[call.name] = _WatchedCall(call, tapped)
        return watched

    def _question_of(
        self, session: Session, message: Message
    ) -> tuple[_WatchedCall | None, TappedRequest | None]:
        for name, driver in session.calls.items() if message.method is None else ():
            key = driver.prompt_key(message.id)
            if (watched := self._taps.calls.get(name)) and (
                key is not None or message.id in watched.questions
            ):
                return watched, watched.questions.pop(message.id if key is None else key, None)
        return None, None


def _origin(session: Session, caller: Caller, name: str = "") -> CallOrigin:
    origin = origin_of(session.client, caller, name)
    ids = filter(None, (public_id(session.id), session.record.upstream_session))
    return origin._replace(secrets=(*origin.secrets, *ids))
