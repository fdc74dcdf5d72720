"""Which credentials a server has proved. Anyone can invent a token, and an open request accepts them all."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.background import BackgroundTasks
from gateway.protocol.envelope import envelope
from gateway.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND
from gateway.protocol.jsonrpc import Fields, Response, fields
from gateway.upstream.seam import Caller, NotSent, Request, Upstream, UpstreamFault, ignore

FRESH_SECONDS = 60
"""For this long, the server's word on a credential stands in for asking it again."""
GUARD_SECONDS = 300
"""How long it is remembered which request the server refuses without credentials, or that there is none."""
PROOF_SECONDS = 20
PROOFS_IN_BACKGROUND = 4
REMEMBERED_CREDENTIALS = 20_000

DISCOVER = "server/discover"
_TRIALS: dict[str, Fields] = {
    DISCOVER: {},
    "tools/list": {},
    "tools/call": fields(name="eragate-credential-check", arguments={}),
    "resources/read": fields(uri="eragate:credential-check"),
}
"""Requests that change nothing, in the order of trying. Their names are of nothing that exists."""
_NOT_FOUND = (METHOD_NOT_FOUND, INVALID_PARAMS, -32002)
"""Errors for a caller that has been let in. The last is the older "no such resource"."""
_REFUSALS = (401, 403)

SendTrial = Callable[[str, Fields, Caller], Awaitable[Response]]
"""Puts a method and its parameters to the server itself, as that caller. It may raise `UpstreamFault`."""


async def send_modern_trial(server: Upstream, method: str, params: Fields, caller: Caller) -> Response:
    return await server.send(Request(method, params, envelope({}), caller, fresh=True), ignore)


class Proofs:
    """One server's record of the credentials that it has proved, and when.

    A credential is proved when the server accepts it for a request that it refuses without one: the guarded
    request. Only the gateway's own trials decide which that is, since a client can provoke a refusal.
    """

    def __init__(self) -> None:
        self._proved_at: OrderedDict[str, float] = OrderedDict()
        self._guarded: str | None = None
        self._guarded_until = -math.inf
        self._proving: set[str] = set()
        self._background = BackgroundTasks()

    def is_proved(self, caller: Caller) -> bool:
        """The server has proved the credential at some time, and has not refused it since."""
        return caller.credential in self._proved_at

    def is_fresh(self, caller: Caller) -> bool:
        return time.monotonic() - self._proved_at.get(caller.credential, -math.inf) < FRESH_SECONDS

    def note_result(self, request: Request) -> None:
        """Count a client's success as a proof if it is the guarded request. With params it may be public."""
        is_guarded = request.method == self._guarded and not request.params
        if is_guarded and time.monotonic() < self._guarded_until:
            self._record(request.caller)

    def forget(self, caller: Caller) -> None:
        self._proved_at.pop(caller.credential, None)

    async def prove(self, caller: Caller, send: SendTrial) -> bool:
        """Whether the server proves the credential now. If it refuses it, this raises `Challenge`."""
        if not caller.credential:
            return False
        if self.is_fresh(caller):
            return True
        try:
            async with asyncio.timeout(PROOF_SECONDS):
                if (method := await self._find_guarded(send)) is None:
                    return False
                response = await send(method, _TRIALS[method], caller)
        except TimeoutError:
            raise NotSent(
                f"The server did not check the credentials within {PROOF_SECONDS} s", remedy="token"
            ) from None
        except UpstreamFault as fault:
            if fault.status == 401:
                self.forget(caller)
            raise
        _check_health(response.status)
        if response.status in _REFUSALS or (response.error and response.error.code not in _NOT_FOUND):
            return False
        self._record(caller)
        return True

    def prove_in_background(self, caller: Caller, send: SendTrial) -> None:
        """Start a proof, unless `PROOFS_IN_BACKGROUND` are running or the server is open to all."""
        is_open = self._guarded is None and time.monotonic() < self._guarded_until
        is_busy = caller.credential in self._proving or len(self._proving) >= PROOFS_IN_BACKGROUND
        if caller.credential and not is_open and not is_busy:
            self._proving.add(caller.credential)
            self._background.spawn(self._prove_quietly(caller, send))

    async def close(self) -> None:
        await self._background.close()

    async def _prove_quietly(self, caller: Caller, send: SendTrial) -> None:
        try:
            with suppress(UpstreamFault):
                await self.prove(caller, send)
        finally:
            self._proving.discard(caller.credential)

    async def _find_guarded(self, send: SendTrial) -> str | None:
        if time.monotonic() >= self._guarded_until:
            self._guarded = await _first_refused(send)
            self._guarded_until = time.monotonic() + GUARD_SECONDS
        return self._guarded

    def _record(self, caller: Caller) -> None:
        if caller.credential:
            self._proved_at[caller.credential] = time.monotonic()
            self._proved_at.move_to_end(caller.credential)
            if len(self._proved_at) > REMEMBERED_CREDENTIALS:
                self._proved_at.popitem(last=False)


async def _first_refused(send: SendTrial) -> str | None:
    """The first trial that the server refuses without credentials."""
    for method, params in _TRIALS.items():
        try:
            status = (await send(method, params, Caller())).status
        except UpstreamFault as fault:
            if (status := fault.status) is None:
                raise
        if status in _REFUSALS:
            return method
        _check_health(status)
    return None


def _check_health(status: int | None) -> None:
    """A server that is busy or failing has said nothing of credentials, and must cost no one a session."""
    if status and (status == 429 or status >= 500):
        raise NotSent(f"The server cannot check credentials now (HTTP {status})", status, remedy="token")
