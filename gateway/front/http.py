"""What every HTTP endpoint answers with: a refusal, JSON or an event stream."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache

from aiohttp import web
from aiohttp.abc import AbstractStreamWriter

from gateway.aiohttp_internals import HeadFirstResponse, HeadWithBodyResponse, is_writing_paused
from gateway.front.connections import OpenConnections, connection_of, cut_off
from gateway.front.failures import explain, response_for
from gateway.protocol.errors import INVALID_REQUEST, error
from gateway.protocol.faults import Cause, Fault, Remedy
from gateway.protocol.headers import EVENT_STREAM, JSON
from gateway.protocol.jsonrpc import Id, encode_response
from gateway.protocol.reading import Malformed
from gateway.quota import SMALL_BYTES
from gateway.telemetry.causes import Failure, with_id
from gateway.upstream.seam import Caller, Challenge

Endpoint = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]

RETRY_SOON = {"Retry-After": "1"}

_BUFFERED_BYTES = 1 << 15
"""A write that leaves less than this pending on a connection does not wait for its reader."""
_PIECE_BYTES = 4 << 20
"""A large message is written in pieces, since aiohttp copies each to frame it."""
_TLS_PIECE_BYTES = 1 << 20
"""TLS takes one write of any size without waiting, and notices a stalled reader only at the next."""
_STREAM_HEADERS = {
    "Content-Type": EVENT_STREAM,
    "Cache-Control": "no-cache, no-transform",
    "X-Accel-Buffering": "no",
}


class RefusalResponse(web.Response):
    """The answer to a request that is turned away. It carries its cause back to the front, to be logged."""

    def __init__(
        self, id: Id | None, failure: Failure, status: int, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(body=encode_response(id, failure), status=status, headers=headers, content_type=JSON)
        self.cause: Cause | None = failure.cause
        self.tool: str | None = None
        self._id = id
        self._error = failure.error

    def show_id(self, error_id: str) -> None:
        failure = Failure(error=self._error, cause=Cause("", id=error_id))
        self.body = encode_response(self._id, with_id(failure))

    @property
    def needs_challenge(self) -> bool:
        """A 401 must carry a challenge (RFC 9110, 15.5.2), even if the server's did not."""
        return self.status == 401 or "WWW-Authenticate" in self.headers


class Refusal(Fault):
    """Raised to answer with a real HTTP status, and a JSON-RPC error that says why."""

    def __init__(
        self,
        status: int,
        message: str,
        headers: Mapping[str, str] | None = None,
        id: Id | None = None,
        *,
        remedy: Remedy | None = None,
        quoted: str = "",
    ) -> None:
        super().__init__(message, remedy, quoted)
        self.status = status
        self.headers = headers
        self.id = id

    def response(self, id: Id | None = None) -> RefusalResponse:
        failure = Failure(error=error(INVALID_REQUEST, str(self)), cause=self.cause)
        return RefusalResponse(self.id if id is None else id, failure, self.status, self.headers)


def refusal_for(problem: Exception) -> RefusalResponse:
    """A real HTTP status, for a failure that cannot be the answer to a request."""
    match problem:
        case Refusal():
            return problem.response()
        case Malformed():
            return RefusalResponse(problem.id, response_for(problem), 400)
        case Challenge():
            headers = {"WWW-Authenticate": problem.header} if problem.header else None
            response = Refusal(problem.status, str(problem), headers).response()
            response.cause = None if problem.is_reported else problem.cause
            if problem.is_reported:
                response.show_id(problem.cause.id)
            return response
    cause = explain(problem)[0].cause
    return Refusal(503, cause.words, RETRY_SOON, remedy=cause.remedy, quoted=cause.quoted).response()


def too_many_connections(all_open: OpenConnections) -> Refusal:
    reason = f"Too many connections: limits.connections ({all_open.limit})"
    return Refusal(503, reason, RETRY_SOON, remedy="limit")


def bearer_refusal(problem: str | None, message: str, scopes: Sequence[str] = ()) -> Refusal:
    """A 401 or 403 with a Bearer challenge. `problem` is None if no token was sent (RFC 6750, 3)."""
    named = {"error": problem, "scope": " ".join(scopes)}
    parameters = "".join(f', {name}="{value}"' for name, value in named.items() if value)
    status = 403 if problem == "insufficient_scope" else 401
    return Refusal(
        status, message, {"WWW-Authenticate": f'Bearer realm="eragate"{parameters}'}, remedy="token"
    )


class _TimedResponse(HeadFirstResponse):
    """A response with a deadline: aiohttp would hold the body for as long as its reader stalled."""

    seconds: float
    _request: web.BaseRequest

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter | None:
        self._request = request
        return await super().prepare(request)

    async def write_eof(self, data: bytes = b"") -> None:
        if isinstance(self.body, bytes):
            await _write_in_time(self._request, self, self.body, self.seconds, last=True)


async def _write_in_time(
    request: web.BaseRequest, response: web.StreamResponse, data: bytes, seconds: float, last: bool
) -> bool:
    """Write `data` within `seconds`. False if the client was too slow, and has been cut off."""
    transport = request.transport
    piece = _TLS_PIECE_BYTES if transport and transport.get_extra_info("sslcontext") else _PIECE_BYTES
    starts = range(0, len(data) or 1, piece)
    try:
        async with asyncio.timeout(seconds):
            for start in starts[:-1]:
                await response.write(memoryview(data)[start : start + piece])
            rest = data[starts[-1] :]
            # A `Response`'s own `write_eof` would send its whole body.
            await (web.StreamResponse.write_eof(response, rest) if last else response.write(rest))
    except TimeoutError:
        cut_off(transport, connection_of(request).account)
        return False
    return True


def whole_response(
    body: bytes, content_type: str, status: int, headers: Mapping[str, str] | None, seconds: float
) -> web.Response:
    """A response of any size, which the client has `seconds` to take."""
    if len(body) < _BUFFERED_BYTES:
        return web.Response(body=body, status=status, headers=headers, content_type=content_type)
    response = _TimedResponse(body=body, status=status, headers=headers, content_type=content_type)
    response.seconds = seconds
    return response


@lru_cache(maxsize=64)
def accepted_types(accept: str) -> tuple[bool, bool]:
    """Whether an `Accept` header allows JSON, and an event stream. An empty one allows both."""
    allowed = {}
    for item in (accept.strip() or "*/*").lower().replace(" ", "").replace("\t", "").split(","):
        media_range, *parameters = item.split(";")
        allowed[media_range] = not any(p.startswith("q=0") and not p[2:].strip("0.") for p in parameters)
    anything = allowed.get("*/*", False)
    return (
        allowed.get(JSON, allowed.get("application/*", anything)),
        allowed.get(EVENT_STREAM, allowed.get("text/*", anything)),
    )


class EventStream:
    """An SSE response that any task may write to. A reader that is gone or stalled is cut off."""

    __slots__ = ("_backlog", "_request", "_seconds", "alive", "response")

    def __init__(self, request: web.Request, seconds: float) -> None:
        self.response = HeadWithBodyResponse(headers=_STREAM_HEADERS)
        if request.method == "GET":
            # Shutdown ends these streams last. A proxy would reuse the connection just as it closes.
            self.response.force_close()
        self.alive = True
        self._request = request
        self._seconds = seconds
        self._backlog: asyncio.Task[None] | None = None
        """The newest of the writes that may have to wait for the reader."""

    async def write(self, frames: bytes, last: bool = False) -> None:
        """Send the frames. Cancelling this ends only the wait: they still go out, in their turn."""
        if self.alive:
            self.alive = not last
            transport, response = self._request.transport, self.response
            try:
                await response.prepare(self._request)
                if self._backlog is None and transport and self._has_room(transport, len(frames)):
                    await (response.write_eof if last else response.write)(frames)
                else:
                    self._queue(frames, last)
            except ConnectionError:
                self.alive = False
        if self._backlog:
            # aiohttp has one future for all who wait on a connection, and a cancelled waiter cancels it.
            await asyncio.shield(self._backlog)

    def _queue(self, frames: bytes, last: bool) -> None:
        """Write after the earlier writes. A large one stays in the budget until its reader has taken it."""
        hold = connection_of(self._request).account.hold() if len(frames) >= SMALL_BYTES else None
        before = hold.size if hold else 0
        if hold and not hold.fits(len(frames)):
            self.alive = False
            cut_off(self._request.transport, hold.account, "whose message had no room in limits.buffer_bytes")
            return
        self._backlog = asyncio.create_task(self._write_after(self._backlog, frames, last))
        if hold:
            hold.keep()
            self._backlog.add_done_callback(lambda _: hold.release(down_to=before))

    def _has_room(self, transport: asyncio.Transport, size: int) -> bool:
        pending = transport.get_write_buffer_size()
        return pending + size < _BUFFERED_BYTES and not is_writing_paused(self._request)

    async def _write_after(self, previous: asyncio.Task[None] | None, frames: bytes, last: bool) -> None:
        try:
            if previous:
                await previous
            if not await _write_in_time(self._request, self.response, frames, self._seconds, last):
                self.alive = False
        except ConnectionError:
            self.alive = False
        finally:
            if self._backlog is asyncio.current_task():
                self._backlog = None
