"""LEGACY: the response to one Streamable HTTP request. It is JSON unless something must go out early."""

import asyncio
from collections.abc import Sequence
from itertools import count

from aiohttp import web

from adapters.legacy.calls.driver import CallDriver
from adapters.legacy.sessions.session import Session
from adapters.legacy.settings import Workarounds
from adapters.legacy.transports.dispatch import KEEP_ALIVE_ID
from gateway.front.failures import explain
from gateway.front.http import Refusal
from gateway.front.responder import Outgoing, Responder
from gateway.protocol import sse
from gateway.protocol.jsonrpc import encode_request
from gateway.protocol.reading import Malformed
from gateway.upstream.rejections import Denial
from gateway.upstream.seam import Challenge

_pings = count(1)


def keep_alive(workarounds: Workarounds) -> bytes:
    if workarounds.keep_alive == "ping":
        return sse.frame(encode_request(f"{KEEP_ALIVE_ID}{next(_pings)}", "ping"))
    return sse.KEEP_ALIVE if workarounds.keep_alive == "comment" else b""


def as_status(problem: Exception) -> Exception:
    """What to raise for a failure that has no request to answer, so that it becomes an HTTP status."""
    if isinstance(problem, Challenge | Malformed):
        return problem
    cause = explain(problem)[0].cause
    return Refusal(503, cause.words, {"Retry-After": "1"}, remedy=cause.remedy, quoted=cause.quoted)


class Reply(Responder):
    """The channel of a request on Streamable HTTP. Any task may write to it while its handler waits."""

    __slots__ = ("_call", "_done", "_session", "_timer", "can_ask", "resumable")

    def __init__(self, request: web.Request, session: Session, takes_json: bool, takes_stream: bool) -> None:
        super().__init__(request, takes_json, session.limits.client_seconds)
        self.resumable = takes_stream
        self.can_ask = takes_stream or session.record.stream is not None
        self._session = session
        self._timer: asyncio.TimerHandle | None = None
        self._done: asyncio.Future[web.StreamResponse | Challenge] = session.runtime.loop.create_future()

    async def wait(self, call: CallDriver | None) -> web.StreamResponse:
        """Wait for the reply to finish, or raise its `Challenge`. A client that hangs up cancels this."""
        self._call = call
        if self.resumable:
            # The 1.x OAuth client sends nothing else, not even a cancellation, until it has seen headers.
            self._timer = self._session.runtime.loop.call_later(1, self._on_timer)
        try:
            response = await self._done
        finally:
            if self._timer:
                self._timer.cancel()
            if call:
                call.detach(self)
        if isinstance(response, Challenge):
            raise response
        return response

    async def send(self, messages: Sequence[Outgoing]) -> None:
        if self.resumable:
            await self._write_unless_done(self.frames(messages))
            return
        for _, message in messages:
            if message:
                await self._session.push(message, self._call.caller if self._call else self._session.caller)

    async def finish(self, response: Outgoing | None) -> None:
        if self._done.done():
            return
        try:
            ended = await self.end(response) if response or self.resumable else web.Response(status=202)
        except asyncio.CancelledError:
            # The frames go out all the same, and then the request must end.
            self._session.spawn(self.finish(None))
            raise
        if not self._done.done():
            self._done.set_result(ended)

    def challenge(self, challenge: Challenge) -> bool:
        if self._stream or self._done.done() or isinstance(challenge, Denial):
            return False
        self._done.set_result(challenge)
        return True

    async def keep_alive(self) -> None:
        await self._write_unless_done(keep_alive(self._session.workarounds))

    def _on_timer(self) -> None:
        call, runtime = self._call, self._session.runtime
        self._timer = runtime.loop.call_later(runtime.settings().http.keep_alive_seconds, self._on_timer)
        runtime.spawn(call.emit() if call and self._stream is None else self.keep_alive())

    def frames(self, messages: Sequence[Outgoing]) -> bytes:
        session = self._session
        # Clients before 2025-11-25 cannot parse an event without data.
        primes = "priming" in session.features
        retry_ms = None
        if self._stream is None and (primes or session.is_shared):
            retry_ms = int(session.runtime.settings().legacy.reconnect_seconds * 1000)
        frames = [
            sse.frame(data, id, retry_ms if id else None) for id, data in messages if data or (id and primes)
        ]
        # Some proxies hold the headers back until the body begins.
        return b"".join(frames) or (b"" if self._stream else keep_alive(session.workarounds))

    async def _write_unless_done(self, frames: bytes) -> None:
        if not self._done.done():
            await self.write(frames)
