"""LEGACY: answering the client of `eragate stdio` during a sign-in, which outlasts a host's patience."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from adapters.legacy.reshape.versions import negotiate
from adapters.legacy.transports.stdio import KINDS, StdioClient
from gateway.front.failures import internal
from gateway.front.stdio import StandardStreams
from gateway.login.sign_in import SignIn
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import Error, RpcError
from gateway.protocol.jsonrpc import (
    Message,
    Response,
    field,
    fields,
    load,
    required,
)
from gateway.upstream.seam import Caller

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


@dataclass
class _Wait:
    """What a client that has no session yet waits for."""

    sign_in: SignIn
    refused: str | None
    """The authorization with which the handshake last failed."""
    retry_at: float = float("inf")
    failure: str | None = None
    """Why the handshake failed after the sign-in."""


class SigningInClient(StdioClient):
    """While `initialize` has to wait for a sign-in, the gateway answers this client itself."""

    def __init__(self, lines: StandardStreams, caller: Caller, sign_ins: Sequence[SignIn]) -> None:
        super().__init__(lines, caller)
        self._sign_ins = sign_ins
        self._wait: _Wait | None = None
        self._has_waited = False

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        """Within this block, a server's 401 sends the person to the browser."""
        async with AsyncExitStack() as attended:
            for sign_in in self._sign_ins:
                await attended.enter_async_context(sign_in.attended(self._hold_seconds))
            yield

    def _hold_seconds(self) -> float:
        return HANDSHAKE_HOLD_SECONDS if self._hello is None or self._wait else CALL_HOLD_SECONDS

    def _first_response(self, initialize: Message, response: Response) -> Response:
        if not (
            _is_about_credentials(response.error)
            and (begun := [it for it in self._sign_ins if it.is_waiting])
        ):
            return response
        self._wait, self._has_waited = _Wait(begun[0], begun[0].authorization), True
        self._reopen_unasked()
        return _stand_in_result(initialize)

    def _answer_here(self, request: Message) -> Response | None:
        if wait := self._wait:
            return _while_waiting(request, wait.failure or wait.sign_in.progress())
        if self._has_waited and request.method == "tools/call" and _names_our_tool(request):
            return Response(fields(content=[{"type": "text", "text": f"{_DONE}."}]))
        return super()._answer_here(request)

    async def _until_next_try(self) -> bool:
        """Wait until there is a new token, or it is time to try the last one again."""
        while wait := self._wait:
            await asyncio.sleep(POLL_SECONDS)
            if not wait.sign_in.is_waiting and (
                wait.sign_in.reread() not in (None, wait.refused) or time.monotonic() > wait.retry_at
            ):
                return True
        return await super()._until_next_try()

    async def _reopen(self) -> Error | None:
        if (refusal := await super()._reopen()) is None:
            self._wait = None
        elif wait := self._wait:
            wait.refused, wait.failure, wait.retry_at = wait.sign_in.authorization, None, float("inf")
            if not wait.sign_in.is_waiting:
                wait.failure = refusal.message
                if not _is_about_credentials(refusal):
                    wait.retry_at = time.monotonic() + RETRY_SECONDS
        return refusal


def _is_about_credentials(refusal: Error | None) -> bool:
    data = load(refusal.data) if refusal and refusal.data else None
    return isinstance(data, dict) and data.get("status") in (401, 403)


def _names_our_tool(call: Message) -> bool:
    with suppress(RpcError):
        return field(call.params or {}, "name", str) == TOOL
    return False


def _stand_in_result(hello: Message) -> Response:
    """The server's capabilities are not known yet, so this promises all three lists."""
    result = fields(
        protocolVersion=negotiate(required(hello.params or {}, "protocolVersion", str)),
        capabilities={kind: {"listChanged": True} for kind in KINDS},
        serverInfo={"name": "eragate", "version": "unknown"},
        instructions=f"While {TOOL} is this server's only tool, the user has yet to sign in to it.",
    )
    return Response(result)


def _while_waiting(request: Message, progress: str) -> Response:
    if request.method == "ping":
        return Response({})
    if key := LIST_KEYS.get(request.method or ""):
        return Response(fields(**{key: [_LISTED] if key == "tools" else []}))
    if request.method == "tools/call":
        return Response(fields(content=[{"type": "text", "text": f"{progress}."}], isError=True))
    return internal(progress)
