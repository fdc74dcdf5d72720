"""LEGACY: a session that lives as long as one connection, as on stdio, WebSocket and HTTP+SSE."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from adapters.legacy.reshape.versions import MCP_2024_11_05
from adapters.legacy.sessions.across_processes import hold_stream
from adapters.legacy.sessions.handshake import open_session
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Session
from adapters.legacy.transports import dispatch
from gateway.background import until
from gateway.front.failures import internal
from gateway.front.modern import is_modern
from gateway.front.responder import Outgoing, within_budget
from gateway.large_messages import read_message
from gateway.protocol.envelope import MODERN_VERSION
from gateway.protocol.errors import INVALID_REQUEST, METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import Id, Message, Response, encode_response
from gateway.protocol.reading import Malformed, decode, is_batch
from gateway.upstream.seam import Caller, Challenge

Write = Callable[[bytes], Awaitable[None]]
"""Sends one message. It never raises. On a socket, it gives up on a reader that stalls."""

_SESSIONS_ONLY = (
    f"{MODERN_VERSION} is not served to this client on this transport: send initialize. If the client "
    "cannot, run eragate serve (with --lift for a legacy server) and give the client its /mcp URL"
)
_LAST_RESULTS_SECONDS = 2.0
"""What running calls get once the token is refused. The client can answer none of their questions."""
_LAST_ERRORS_SECONDS = 1.0
"""What the client gets to take the errors of calls that were cut short."""


class ClientConnection:
    """One client's connection and the session on it. It is also the channel of all its calls."""

    resumable = False
    can_ask = True

    def __init__(
        self,
        sessions: Sessions,
        transport: str,
        caller: Caller,
        write: Write,
        hang_up: Callable[[], object],
        ends_if_refused: bool = False,
    ) -> None:
        """`ends_if_refused`: hang up once the server refuses the token, as no other can come this way."""
        self.session: Session | None = None
        self.caller = caller
        """The newest credentials."""
        self._sessions = sessions
        self._transport = transport
        self._write = write
        self._hang_up = hang_up
        self._ends_if_refused = ends_if_refused
        self._is_closed = False
        self._handshake: asyncio.Timeout | None = None
        self._writes = 0
        self._opening = asyncio.Lock()
        self._own_stream: asyncio.Task[None] | None = None

    async def receive(self, data: bytes, message: Message | None = None) -> None:
        """Returns before a request is answered, so that the answer to its question can be read.

        `message` is the data, if the transport has already checked and decoded it.
        """
        id = None
        try:
            if is_batch(data):
                if self.session is None:
                    raise Malformed(
                        INVALID_REQUEST, "Send initialize first, and not in a batch", remedy="session"
                    )
                await dispatch.batch(self.session, data, self.caller, self)
                return
            if message is None:
                nesting = self._sessions.runtime.settings().limits.nesting
                message = await read_message(decode, data, nesting)
            id = dispatch.request_id(message)
            if self._own_stream is None and id is not None:
                async with self._opening:
                    if self.session is None and await self._answer_early(id, message):
                        return
            if self.session and id is not None:
                await dispatch.request(self.session, id, message, self.caller, self)
            elif self.session:
                await dispatch.receive(self.session, message, self.caller)
        except Malformed as problem:
            await self.refuse(problem)
        except Exception as problem:
            # Even an unexpected one must not end the connection, and all its calls with it.
            response = self._sessions.runtime.refuse(problem, self.caller)
            if id is not None:
                await self._answer(id, response)

    async def refuse(self, problem: Malformed) -> None:
        if self.session and problem.answers is not None:
            await self.receive(problem.as_answer())
        else:
            await self._answer(problem.id, self._sessions.runtime.refuse(problem, self.caller))

    async def until_read(self) -> None:
        """Take no more from a client that is not taking its answers, or they would pile up without end."""
        limit = self._sessions.runtime.settings().limits.session_calls
        await until(lambda: self._writes < limit, math.inf)
        await asyncio.sleep(0)  # Awaiting a message that has already arrived lets nobody else run.

    async def finish_calls(self) -> None:
        """The client sends no more, but still reads: answer all that it has asked."""
        if (session := self.session) is None:
            return

        if session.is_refused:
            cause, seconds = "The server refused the token", _LAST_RESULTS_SECONDS
        else:
            cause, seconds = "The client closed its input", session.limits.drain_seconds

        def is_finished() -> bool:
            for call in session.calls.values():
                if call.is_waiting:
                    session.spawn(call.fail(internal(f"{cause} before an answer came"), "unanswered"))
            return not session.calls

        deadline = session.loop.time() + seconds
        await until(is_finished, deadline)
        late = cause if session.is_refused else "Not done within limits.drain_seconds"
        for call in session.calls.values():
            session.spawn(call.fail(internal(f"{late}; the outcome is unknown")))
        await self.until_answered(deadline)

    async def until_answered(self, deadline: float) -> None:
        """Wait for the calls of this moment and for all writes: a call ends before its answer is written."""
        runtime = self._sessions.runtime
        calls = set(self.session.calls.values() if self.session else ())
        await until(
            lambda: not self._writes and runtime.calls.keys().isdisjoint(calls),
            max(deadline, runtime.loop.time() + _LAST_ERRORS_SECONDS),
        )

    def close(self) -> None:
        self._is_closed = True
        if self._handshake and not self._handshake.expired():
            self._handshake.reschedule(0)
        if self._own_stream:
            self._own_stream.cancel()
        if self.session:
            self.session.end("closed")

    async def send(self, messages: Sequence[Outgoing]) -> None:
        self._writes += 1
        try:
            for _, message in messages:
                if message:
                    await self._write(message)
        finally:
            self._writes -= 1

    async def finish(self, response: Outgoing | None) -> None:
        await self.send([(None, within_budget(response[1], self.caller.account))] if response else [])

    def challenge(self, challenge: Challenge) -> bool:
        return False

    async def _answer(self, id: Id | None, response: Response) -> None:
        await self.send([(None, encode_response(id, response))])

    async def _answer_early(self, id: Id, message: Message) -> bool:
        """False if the request is to be served in a session after all."""
        sessions, method = self._sessions, message.method
        if method == "ping":
            await self._answer(id, Response({}))
            return True
        if method == "server/discover":
            # This code is how a dual-era client learns to fall back to initialize.
            raise RpcError(METHOD_NOT_FOUND, _SESSIONS_ONLY)
        if method != "initialize" and not sessions.runtime.settings().legacy.sessionless:
            raise RpcError(
                INVALID_REQUEST, _SESSIONS_ONLY if is_modern({}, message) else "Send initialize first"
            )
        if not self._is_closed:
            with suppress(TimeoutError):  # The client has hung up meanwhile.
                await self._open_session(id, message)
        if self._is_closed:
            self.close()  # Once more, for a session that was opened as the client hung up.
        elif self.session:
            self._own_stream = sessions.runtime.spawn(self._hold(self.session))
        return method == "initialize" or self._is_closed

    async def _open_session(self, id: Id, message: Message) -> None:
        sessions, params = self._sessions, message.params or {}
        try:
            async with asyncio.timeout(None) as self._handshake:
                if message.method != "initialize":
                    self.session = await dispatch.stand_in(
                        sessions, MCP_2024_11_05, self.caller, self._transport
                    )
                    return
                self.session, result = await open_session(
                    sessions, params, self.caller, self._transport, False
                )
        finally:
            self._handshake = None
        await self._answer(id, Response(result))

    async def _hold(self, session: Session) -> None:
        await hold_stream(session, self, self._ends_if_refused)
        await self.finish_calls()
        self._hang_up()
