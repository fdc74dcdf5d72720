"""LEGACY stdio (2025-11-25, basic/transports): one message a line, from a client that shakes hands once.

A host does not restart a server that has lost its session. So the gateway repeats the client's handshake.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from time import monotonic

from msgspec import Raw
from msgspec.structs import replace

from adapters.legacy.reshape.payloads import UNREADABLE, as_object, capabilities_in
from adapters.legacy.servers.link import SessionLost, is_question, own_request
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.transports.connection import ClientConnection
from adapters.legacy.transports.dispatch import request_id
from gateway.background import BackgroundTasks, until
from gateway.backoff import Backoff
from gateway.front.failures import internal
from gateway.front.stdio import StandardStreams
from gateway.large_messages import read_message
from gateway.protocol.errors import Error, RpcError
from gateway.protocol.jsonrpc import (
    NULL,
    Fields,
    Message,
    Response,
    encode,
    encode_notification,
    encode_response,
    field,
    fields,
    load,
    raw,
)
from gateway.protocol.reading import Malformed, decode, is_batch
from gateway.upstream.seam import Caller, Challenge
from gateway.upstream.wire import CANCELLED

PATIENCE_SECONDS = 10
"""How long a request waits for a new session: its server may be restarting, or its era being found again."""
PAUSES = Backoff(0.2, 30)
KINDS = ("tools", "prompts", "resources")
RESET = "Note: the server's session was reset. What it remembered of earlier calls may be gone."

_repeatable: ContextVar[Message | None] = ContextVar("repeatable", default=None)
"""In the task of a call, its request, unless that has been repeated already."""


class StdioClient:
    """The one client of `eragate stdio`, on as many sessions, one after another, as its server needs."""

    _sessions: Sessions
    _connection: ClientConnection

    def __init__(self, lines: StandardStreams, caller: Caller) -> None:
        self._lines = lines
        self._caller = caller
        self._hello: Fields | None = None
        """The params of the client's `initialize`, once it has had a result."""
        self._greeting: Fields = {}
        """That result."""
        self._settings: dict[bytes | None, Message] = {}
        """What a new session is sent again: the subscriptions by their URIs, and under None the log level."""
        self._awaited: dict[object, asyncio.Future[Message]] = {}
        self._resets = 0
        self._owes_note = False
        self._tries = 0
        """How often a session has been tried unasked since the client's last request."""
        self._gave_up_at = -math.inf
        self._turn = asyncio.Lock()
        """Keeps the client's messages in order while a session is opened."""
        self._repeats = BackgroundTasks()
        self._reopening = BackgroundTasks()

    async def serve(self, sessions: Sessions) -> None:
        """Until the input has ended and its calls are answered. Then, or if cancelled, the session ends."""
        self._sessions = sessions
        self._connection = self._connect()
        try:
            while await self._take_line():
                await self._connection.until_read()
            self._reopening.cancel()
            finished = None
            while self._repeats or finished is not self._connection:  # A repeat goes to a new session.
                await self._repeats.wait()
                await (finished := self._connection).finish_calls()
        finally:
            self._repeats.cancel()
            self._reopening.cancel()
            self._connection.close()

    async def until_answered(self, deadline: float) -> None:
        await until(lambda: not self._repeats, deadline)
        await self._connection.until_answered(deadline)

    @property
    def _has_session(self) -> bool:
        return (session := self._connection.session) is not None and not session.ended

    # From the client.

    async def _take_line(self) -> bool:
        try:
            if (line := await self._lines.read()) and not line.isspace():
                await self._take(line)
            return bool(line)
        except Malformed as problem:
            is_answer = self._has_session and problem.answers is not None
            await (self._take(problem.as_answer()) if is_answer else self._connection.refuse(problem))
            return True

    async def _take(self, line: bytes) -> None:
        nesting = self._sessions.runtime.settings().limits.nesting
        message = None if is_batch(line) else await read_message(decode, line, nesting)
        async with self._turn:
            if message is None:
                await self._until_session()
                _repeatable.set(None)
                await self._connection.receive(line)
            elif request_id(message) is not None:
                await self._request(message, may_repeat=True)
            elif self._has_session and (passed := self._with_servers_id(message)):
                await self._connection.receive(b"", passed)

    async def _request(self, request: Message, may_repeat: bool) -> None:
        self._tries = 0
        response = self._answer_here(request)
        if response is None and request.method == "initialize" and self._hello is None:
            response = await self._greet(request)
        elif response is None and request.method != "ping" and (refusal := await self._until_session()):
            response = internal(
                f"The server's session has ended, and the request was not sent: {refusal.message}"
            )
        if response:
            await self._lines.write(encode_response(request_id(request), response))
            return
        if request.method == "logging/setLevel":
            self._settings[None] = request
        elif request.method == "resources/subscribe":
            self._settings[_uri_in(request)] = request
        elif request.method == "resources/unsubscribe":
            self._settings.pop(_uri_in(request), None)
        _repeatable.set(request if may_repeat else None)
        await self._connection.receive(b"", request)

    async def _repeat(self, request: Message) -> None:
        async with self._turn:
            await self._request(request, may_repeat=False)

    def _answer_here(self, request: Message) -> Response | None:
        return Response({}) if request.method == "ping" and not self._has_session else None

    def _with_servers_id(self, message: Message) -> Message | None:
        """None for an answer to a question of an earlier session, whose id the server may have used again."""
        if not self._resets or message.method is not None:
            return message
        resets, _, id = str(message.id).partition(" ")
        with suppress(*UNREADABLE):
            return replace(message, id=load(id.encode())) if resets == f"session-{self._resets}" else None
        return None

    # To the client.

    async def _write(self, line: bytes) -> None:
        if self._awaited or self._resets:
            with suppress(Malformed, RpcError):
                message = await read_message(decode, line)
                if message.method is None and (awaited := self._awaited.pop(message.id, None)):
                    awaited.set_result(message)
                    return
                line = encode(self._after_reset(message)) if self._resets else line
        await self._lines.write(line)

    def _after_reset(self, message: Message) -> Message:
        def unique(id: Raw) -> str:
            return f"session-{self._resets} {bytes(id).decode()}"

        params, result = message.params or {}, message.result or {}
        if is_question(message):
            return replace(message, id=unique(raw(message.id)))
        if message.method == CANCELLED and "requestId" in params:
            return replace(message, params=params | fields(requestId=unique(params["requestId"])))
        if self._owes_note and (content := field(result, "content", list[Raw])) is not None:
            self._owes_note = False
            return replace(
                message, result=result | fields(content=[*content, {"type": "text", "text": RESET}])
            )
        return message

    # Sessions.

    def _connect(self) -> ClientConnection:
        connection = _Connection(self._sessions, "stdio", self._caller, self._write, self._reopen_unasked)
        connection.repeat = lambda request: self._repeats.spawn(self._repeat(request))
        return connection

    async def _greet(self, initialize: Message) -> Response:
        answer = await (await self._ask(initialize))
        response = self._first_response(initialize, Response(answer.result, answer.error))
        if response.result is not None:
            self._greeting = response.result
            self._hello = (initialize.params or {}) | {"protocolVersion": response.result["protocolVersion"]}
        return response

    def _first_response(self, initialize: Message, response: Response) -> Response:
        return response

    async def _ask(self, request: Message) -> asyncio.Future[Message]:
        """Send a request whose response is not for the client."""
        response = self._awaited[request.id] = asyncio.Future()
        _repeatable.set(None)
        await self._connection.receive(b"", request)
        return response

    async def _until_session(self) -> Error | None:
        """Why there is no session, if none can be opened. Requests that queued meanwhile try only once."""
        has_just_given_up = monotonic() < self._gave_up_at + PATIENCE_SECONDS
        deadline = 0 if has_just_given_up else monotonic() + PATIENCE_SECONDS
        for failures in count(1):
            if (refusal := await self._reopen()) is None:
                return None
            if monotonic() >= deadline:
                break
            await asyncio.sleep(min(PAUSES.seconds(failures), 1))
        self._gave_up_at = monotonic()
        return refusal

    async def _reopen(self) -> Error | None:
        """Repeat the client's handshake, if its session is gone, and tell it that its lists have changed."""
        if self._connection.session and not self._has_session:
            self._connection = self._connect()
            self._resets, self._owes_note = self._resets + 1, True
        if self._hello is None or self._has_session:
            return None
        answer = await (await self._ask(own_request("initialize", self._hello)))
        if answer.error:
            return answer.error
        await self._connection.receive(encode_notification("notifications/initialized"))
        if restored := [
            await self._ask(own_request(it.method or "", it.params)) for it in self._settings.values()
        ]:
            await asyncio.wait(restored, timeout=PATIENCE_SECONDS)
        promised, offered = capabilities_in(self._greeting), capabilities_in(answer.result or {})
        for kind in KINDS:
            if (as_object(promised.get(kind)) or {}).get("listChanged") and (
                kind == "tools" or kind in offered
            ):
                await self._lines.write(encode_notification(f"notifications/{kind}/list_changed"))
        return None

    def _reopen_unasked(self) -> None:
        async def keep_trying() -> None:
            while not self._has_session and await self._until_next_try():
                async with self._turn:
                    await self._reopen()

        if not self._reopening:
            self._reopening.spawn(keep_trying())

    async def _until_next_try(self) -> bool:
        """False if the session can wait for the client's next request. A subscriber may never send one."""
        self._tries += 1
        await asyncio.sleep(PAUSES.seconds(self._tries))
        return any(uri is not None for uri in self._settings)


class _Connection(ClientConnection):
    """One of the client's sessions. It hands back the requests that the server refused unread."""

    repeat: Callable[[Message], object]

    def challenge(self, challenge: Challenge) -> bool:
        if not isinstance(challenge, SessionLost) or (request := _repeatable.get()) is None:
            return False
        self.repeat(request)
        return True


def _uri_in(request: Message) -> bytes:
    return bytes((request.params or {}).get("uri", NULL))
