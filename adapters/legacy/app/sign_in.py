"""LEGACY: answering the client of `eragate stdio` during a sign-in, which outlasts a host's patience."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from adapters.legacy.reshape.versions import negotiate
from gateway.front.failures import internal
from gateway.front.lines import StandardStreams
from gateway.login.sign_in import SignIn
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import (
    Message,
    Response,
    encode_notification,
    encode_response,
    field,
    fields,
    load,
    required,
)
from gateway.protocol.reading import Malformed, decode

HANDSHAKE_HOLD_SECONDS = 5
"""How long a sign-in may delay `initialize`. Codex gives a server 10 s to start."""
CALL_HOLD_SECONDS = 15
"""How long a sign-in may delay any later request."""
POLL_SECONDS = 0.2
RETRY_SECONDS = 5

TOOL = "eragate_sign_in"
_LISTED = {
    "name": TOOL,
    "description": "This server's tools appear once the user has signed in. Call this to learn how.",
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},
}
_DONE = "The user is signed in. If the server's tools are not listed yet, the user must restart the client"
_KINDS = ("tools", "prompts", "resources")


@dataclass
class _Wait:
    """What a client that has no session yet waits for."""

    sign_in: SignIn
    refused: str | None
    """The authorization with which the handshake last failed."""
    retry_at: float = float("inf")
    failure: str | None = None
    """Why the handshake failed after the sign-in."""


class SignInStreams(StandardStreams):
    """Standard streams that answer the client themselves while `initialize` has to wait for a sign-in.

    Once the person has signed in, they repeat the client's handshake to the gateway, tell the client that
    its lists have changed, and pass on everything.
    """

    def __init__(self, limit: int, sign_ins: Sequence[SignIn]) -> None:
        super().__init__(limit)
        self._sign_ins = sign_ins
        self._has_session = False
        self._is_out_of_the_way = not sign_ins
        self._hello = b""
        """The client's `initialize`."""
        self._awaits_result = False
        self._wait: _Wait | None = None
        self._owes_initialized = False
        self._reading: asyncio.Task[bytes] | None = None

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        """Within this block, a server's 401 sends the person to the browser."""
        async with AsyncExitStack() as attended:
            for sign_in in self._sign_ins:
                await attended.enter_async_context(sign_in.attended(self._hold_seconds))
            yield

    def _hold_seconds(self) -> float:
        return CALL_HOLD_SECONDS if self._has_session else HANDSHAKE_HOLD_SECONDS

    def read(self) -> Coroutine[Any, Any, bytes]:
        return super().read() if self._is_out_of_the_way else self._read_for_gateway()

    def write(self, message: bytes) -> Coroutine[Any, Any, None]:
        return self._take_result(message) if self._awaits_result else super().write(message)

    async def _read_for_gateway(self) -> bytes:
        if self._owes_initialized:
            self._owes_initialized = False
            return encode_notification("notifications/initialized")
        while True:
            self._reading = self._reading or asyncio.create_task(super().read())
            wait = None if self._has_session else self._wait
            if wait and self._may_enter(wait):
                self._awaits_result = True
                return self._hello
            done, _ = await asyncio.wait([self._reading], timeout=POLL_SECONDS if wait else None)
            if done:
                reading, self._reading = self._reading, None
                if not (line := reading.result()) or not await self._answer(line, wait):
                    return line

    def _may_enter(self, wait: _Wait) -> bool:
        """Whether to repeat the handshake: there is a new token, or it is time to try the last one again."""
        if wait.sign_in.is_waiting:
            return False
        return wait.sign_in.reread() not in (None, wait.refused) or time.monotonic() > wait.retry_at

    async def _answer(self, line: bytes, wait: _Wait | None) -> bool:
        """Deal with a line of the client here, if that is needed. False if the line is for the gateway."""
        if self._has_session and TOOL.encode() not in line:
            return False
        try:
            message = decode(line)
        except Malformed:
            return False
        if message.method is None or not isinstance(message.id, int | str):
            return wait is not None
        if wait:
            response = _while_waiting(message, wait.failure or wait.sign_in.progress())
        elif self._has_session and message.method == "tools/call" and _names_our_tool(message):
            response = Response(fields(content=[{"type": "text", "text": f"{_DONE}."}]))
        else:
            if message.method == "initialize" and not self._has_session:
                self._hello, self._awaits_result = line, True
            return False
        await super().write(encode_response(message.id, response))
        return True

    async def _take_result(self, line: bytes) -> None:
        """Take the gateway's answer to `initialize`. If that needs a sign-in, the client gets a stand-in."""
        self._awaits_result = False
        answer = decode(line)
        if answer.error is None:
            self._has_session = True
            if self._wait:
                return await self._announce(answer)
            self._is_out_of_the_way = True
        elif self._wait:
            wait = self._wait
            wait.refused, wait.failure, wait.retry_at = wait.sign_in.authorization, None, float("inf")
            if not wait.sign_in.is_waiting:
                wait.failure = answer.error.message
                if not _is_about_credentials(answer):
                    wait.retry_at = time.monotonic() + RETRY_SECONDS
            return None
        elif _is_about_credentials(answer) and (begun := [it for it in self._sign_ins if it.is_waiting]):
            self._wait = _Wait(begun[0], begun[0].authorization)
            line = _stand_in_result(decode(self._hello))
        return await super().write(line)

    async def _announce(self, answer: Message) -> None:
        self._owes_initialized = True
        offered = field(answer.result or {}, "capabilities", dict[str, Any]) or {}
        for kind in _KINDS:
            if kind == "tools" or kind in offered:
                await super().write(encode_notification(f"notifications/{kind}/list_changed"))


def _is_about_credentials(answer: Message) -> bool:
    data = load(answer.error.data) if answer.error and answer.error.data else None
    return isinstance(data, dict) and data.get("status") in (401, 403)


def _names_our_tool(call: Message) -> bool:
    with suppress(RpcError):
        return field(call.params or {}, "name", str) == TOOL
    return False


def _stand_in_result(hello: Message) -> bytes:
    """The server's capabilities are not known yet, so this promises all three lists."""
    assert isinstance(hello.id, int | str)
    result = fields(
        protocolVersion=negotiate(required(hello.params or {}, "protocolVersion", str)),
        capabilities={kind: {"listChanged": True} for kind in _KINDS},
        serverInfo={"name": "eragate", "version": "unknown"},
        instructions=f"While {TOOL} is this server's only tool, the user has yet to sign in to it.",
    )
    return encode_response(hello.id, Response(result))


def _while_waiting(request: Message, progress: str) -> Response:
    if request.method == "ping":
        return Response({})
    if key := LIST_KEYS.get(request.method or ""):
        return Response(fields(**{key: [_LISTED] if key == "tools" else []}))
    if request.method == "tools/call":
        return Response(fields(content=[{"type": "text", "text": f"{progress}."}], isError=True))
    return internal(progress)
