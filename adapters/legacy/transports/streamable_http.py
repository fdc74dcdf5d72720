"""LEGACY Streamable HTTP (2025-11-25, basic/transports): sessions on `/mcp`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from aiohttp import web

from adapters.legacy.calls.driver import CallDriver
from adapters.legacy.calls.stored import parse_event_id
from adapters.legacy.reshape.versions import FEATURES, MCP_2025_03_26, REVISIONS
from adapters.legacy.sessions.across_processes import hold_stream
from adapters.legacy.sessions.handshake import open_session
from adapters.legacy.sessions.record import public_id
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Session
from adapters.legacy.transports import dispatch
from adapters.legacy.transports.dispatch import keep_alive
from gateway.front.body import read_body
from gateway.front.entrance import Admissions
from gateway.front.failures import EXPECTED_FAILURES
from gateway.front.http import Refusal, accepted_types
from gateway.front.modern import is_modern
from gateway.front.responder import Outgoing, Responder
from gateway.large_messages import read_message
from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON, SESSION_HEADER, VERSION_HEADER
from gateway.protocol.jsonrpc import Id, Message, Response, encode_response
from gateway.protocol.reading import Malformed, decode, is_batch
from gateway.telemetry.report import tool_of
from gateway.upstream.identity import Denial
from gateway.upstream.seam import Caller, Challenge

TRANSPORT = "streamable-http"
HANDSHAKE_BYTES = 1 << 20
"""No `initialize` is this long, so a longer message is parsed only if the session that it names exists."""

Modern = Callable[[web.Request, Caller, Message], Awaitable[web.StreamResponse]]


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


class StreamableHttp:
    """POST, GET and DELETE on `/mcp`. It hands 2026-07-28 requests to `modern`.

    An HTTP error can end a client's session, so a request's own failure is an answer with status 200.
    """

    def __init__(self, sessions: Sessions, admissions: Admissions, modern: Modern) -> None:
        self._sessions = sessions
        self._runtime = sessions.runtime
        self._admissions = admissions
        self._modern = modern

    async def post(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        limits, headers = self._runtime.settings().limits, request.headers
        has_session = SESSION_HEADER in headers
        try:
            body = await read_body(request, limits, skim=has_session)
            if is_batch(body):
                return await self._post_batch(request, caller, body)
            if has_session and len(body) > HANDSHAKE_BYTES:
                await self._check_session(request, caller)
            message = await read_message(decode, body, limits.nesting)
        except Malformed as problem:
            if has_session and problem.id is not None:
                return await self._answer(request, problem.id, self._runtime.refuse(problem, caller))
            if not has_session or problem.answers is None:
                raise
            message = decode(problem.as_answer())
        id = dispatch.request_id(message)
        version = headers.get(VERSION_HEADER)
        session = (
            self._sessions.known(headers.get(SESSION_HEADER, ""), caller)
            if _is_legacy_version(version)
            else None
        )
        if session is None and is_modern(headers, message):
            return await self._modern(request, caller, message)
        try:
            if id is None:
                return await self._receive(request, caller, session, message)
            if message.method == "initialize":
                return await self._initialize(request, caller, id, message)
            if session := session or await self._find(request, caller):
                return await _call(request, caller, session, id, message)
            return await self._without_session(request, caller, id, message)
        except Refusal as refusal:
            refused = refusal.response(id)
            refused.tool = tool_of(message)
            return refused
        except EXPECTED_FAILURES as problem:
            if id is None or (isinstance(problem, Challenge) and not isinstance(problem, Denial)):
                raise
            return await self._answer(request, id, self._runtime.refuse(problem, caller))

    async def get(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        _require_session_header(request, "A stream")
        if not _accepted(request)[1]:
            raise Refusal(406, f"Accept must list {EVENT_STREAM}", remedy="client_url")
        session = await self._require(request, caller)
        reply = Reply(request, session, takes_json=False, takes_stream=True)
        if (place := parse_event_id(request.headers.get("Last-Event-ID", ""))) is None:
            return await self._serve_own_stream(caller, session, reply)
        with session.call_named(place[0]) as call:
            if not await call.resume(reply, place[1]):
                raise Refusal(410, "That stream was cancelled, is complete, or has expired")
        return await reply.wait(call)

    async def delete(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        _require_session_header(request, "DELETE")
        session = await self._require(request, caller)
        await asyncio.shield(self._runtime.spawn(self._sessions.delete(session)))
        return web.Response()

    async def _initialize(
        self, request: web.Request, caller: Caller, id: Id, message: Message
    ) -> web.StreamResponse:
        _accepted(request)  # No session is opened for a client that could not take the answer.
        # A client that kept the id of a lost session is starting anew, as it should.
        current = await self._sessions.find(request.headers.get(SESSION_HEADER, ""), caller)
        if current and not self._runtime.settings().legacy.sessionless:
            return await _call(request, caller, current, id, message)
        params = message.params or {}
        session, result = await open_session(self._sessions, params, caller, TRANSPORT, stored=True)
        return await self._answer(request, id, Response(result), {SESSION_HEADER: public_id(session.id)})

    async def _answer(
        self, request: web.Request, id: Id, response: Response, headers: dict[str, str] | None = None
    ) -> web.StreamResponse:
        responder = Responder(request, _accepted(request)[0], self._runtime.settings().limits.client_seconds)
        return await responder.end((None, encode_response(id, response)), headers=headers)

    async def _receive(
        self, request: web.Request, caller: Caller, session: Session | None, message: Message
    ) -> web.Response:
        if session := session or await self._find(request, caller):
            await dispatch.receive(session, message, caller)
        elif not self._runtime.settings().legacy.sessionless:
            raise _no_session(request)
        return web.Response(status=202)

    async def _without_session(
        self, request: web.Request, caller: Caller, id: Id, message: Message
    ) -> web.StreamResponse:
        if message.method == "ping" and not request.headers.get(SESSION_HEADER):
            return await self._answer(request, id, Response({}))
        if not self._runtime.settings().legacy.sessionless:
            raise _no_session(request)
        version = request.headers.get(VERSION_HEADER) or MCP_2025_03_26
        session = await dispatch.stand_in(self._sessions, version, caller, TRANSPORT)
        try:
            return await _call(request, caller, session, id, message)
        finally:
            session.end("closed")

    async def _check_session(self, request: web.Request, caller: Caller) -> None:
        if self._runtime.settings().legacy.sessionless or not _is_legacy_version(
            request.headers.get(VERSION_HEADER)
        ):
            return
        with suppress(*EXPECTED_FAILURES):  # It will recur, and is then an answer to the request's id.
            if await self._find(request, caller) is None:
                raise _no_session(request)

    async def _post_batch(self, request: web.Request, caller: Caller, body: bytes) -> web.StreamResponse:
        session = await self._require(request, caller)
        reply = Reply(request, session, *_accepted(request))
        if await dispatch.batch(session, body, caller, reply):
            return await reply.wait(None)
        return web.Response(status=202)

    async def _serve_own_stream(self, caller: Caller, session: Session, reply: Reply) -> web.StreamResponse:
        limit = self._runtime.settings().limits.session_calls
        if session.streams >= limit:
            raise Refusal(429, f"Too many streams at once: limits.session_calls ({limit})", remedy="limit")

        if session.is_refused:
            # The last stream ended for this reason. A real challenge makes the client get another token.
            session.is_refused = False
            raise Challenge(401, 'Bearer error="invalid_token"')

        async def hold() -> None:
            await hold_stream(session, reply, ends_if_refused=True)
            await reply.finish(None)

        tasks = [session.spawn(hold()), session.spawn(reply.keep_alive())]
        try:
            with self._admissions.watching(lambda: caller, lambda: session.spawn(reply.finish(None))):
                return await reply.wait(None)
        finally:
            for task in tasks:
                task.cancel()

    async def _find(self, request: web.Request, caller: Caller) -> Session | None:
        # The session's version governs: real clients send another known one, or none.
        if not _is_legacy_version(version := request.headers.get(VERSION_HEADER, "")):
            known = ", ".join(REVISIONS)
            raise Refusal(
                400, f"{VERSION_HEADER} is {version[:64]!r}; a session takes one of {known}", remedy="version"
            )
        return await self._sessions.find(request.headers.get(SESSION_HEADER, ""), caller)

    async def _require(self, request: web.Request, caller: Caller) -> Session:
        if session := await self._find(request, caller):
            session.accept(caller)
            return session
        raise _no_session(request)


async def _call(
    request: web.Request, caller: Caller, session: Session, id: Id, message: Message
) -> web.StreamResponse:
    reply = Reply(request, session, *_accepted(request))
    return await reply.wait(await dispatch.request(session, id, message, caller, reply))


def _require_session_header(request: web.Request, subject: str) -> None:
    if not request.headers.get(SESSION_HEADER):
        reason = f"{subject} needs a session: send {SESSION_HEADER}"
        raise Refusal(405, reason, {"Allow": "POST"}, remedy="client_url")


def _is_legacy_version(version: str | None) -> bool:
    """Whether the header is absent or names legacy versions. Clients that set it twice send two, joined."""
    return not version or version in FEATURES or all(v.strip() in FEATURES for v in version.split(","))


def _accepted(request: web.Request) -> tuple[bool, bool]:
    accepted = accepted_types(",".join(request.headers.getall("Accept", ())))
    if accepted == (False, False):
        raise Refusal(406, f"Accept must list {JSON} or {EVENT_STREAM}", remedy="client_url")
    return accepted


def _no_session(request: web.Request) -> Refusal:
    if request.headers.get(SESSION_HEADER):
        return Refusal(404, "The session is unknown or has ended: send initialize", remedy="session")
    return Refusal(400, f"{SESSION_HEADER} is missing: send initialize first", remedy="session")
