"""The endpoint for 2026-07-28 clients: requests are validated, then passed on as they are."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from msgspec import UNSET, Struct

from gateway.background import BackgroundTasks
from gateway.front.auth.task_ids import TaskIds
from gateway.front.body import read_body
from gateway.front.failures import DRAINED, explain, for_model, response_for
from gateway.front.http import Refusal, RefusalResponse, accepted_types
from gateway.front.open_listens import Listen, OpenListens
from gateway.front.responder import Responder
from gateway.front.server import Front
from gateway.front.validation import client_of, read_request, unsupported_version
from gateway.large_messages import read_message
from gateway.protocol import errors, sse
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    LISTEN,
    MODERN_VERSION,
    PROTOCOL_VERSION,
    of_subscription,
)
from gateway.protocol.errors import RpcError
from gateway.protocol.faults import Cause, Outcome
from gateway.protocol.headers import EVENT_STREAM, JSON, SESSION_HEADER, VERSION_HEADER
from gateway.protocol.jsonrpc import (
    Fields,
    Id,
    Message,
    Notification,
    Response,
    encode_notification,
    encode_response,
    field,
    fields,
)
from gateway.protocol.reading import Malformed, decode
from gateway.quota import Quota
from gateway.telemetry.causes import Failure, with_id
from gateway.telemetry.report import (
    CallReport,
    Client,
    Observer,
    capability_names,
    leaves_question_open,
    outcome_of,
    requires_input,
)
from gateway.upstream.seam import Caller, Challenge, OutcomeUnknown, Request, Upstream, UpstreamFault


class Choice(Struct):
    """The upstream that is to serve one request."""

    name: str
    """What the call's report says. It is read at the call's end, since a probe may settle it on the way."""
    upstream: Upstream


Choose = Callable[[Client, Caller, str], Choice | None]
"""Picks the upstream for a client and its method. None sends the client back to `initialize`."""

NOT_SERVED = (
    f"{MODERN_VERSION} is not served to this client: send initialize, "
    "or have the gateway set lift = true on its legacy upstream"
)

_STATUS_BY_CODE = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


def not_served() -> Failure:
    """A 400 without a modern error code is what makes a dual-era client fall back."""
    return Failure(None, errors.error(errors.INVALID_REQUEST, NOT_SERVED), 400, Cause(NOT_SERVED, "version"))


def is_modern(headers: Mapping[str, str], message: Message) -> bool:
    """Whether a POST is for the modern endpoint, if only to be refused there as faulty."""
    declared = headers.get(VERSION_HEADER, "") >= MODERN_VERSION
    if SESSION_HEADER in headers:
        return declared and _has_envelope(message)
    return (declared and message.method != "initialize") or _has_envelope(message)


def _has_envelope(message: Message) -> bool:
    try:
        return PROTOCOL_VERSION in (field(message.params or {}, "_meta", Fields) or ())
    except RpcError:
        return False


class _ModernReply(Responder):
    """The way back to one 2026-07-28 client."""

    __slots__ = ("deadline", "id", "is_quiet", "may_stream", "task_ids")

    def __init__(
        self, request: web.Request, id: Id, takes_json: bool, takes_stream: bool, seconds: float
    ) -> None:
        super().__init__(request, takes_json, seconds)
        self.id = id
        self.may_stream = takes_stream
        self.task_ids: TaskIds | None = None
        self.is_quiet = False
        self.deadline: asyncio.Timeout | None = None

    async def keep_alive(self) -> None:
        await self._send_early(sse.KEEP_ALIVE)

    async def notify(self, notification: Notification) -> None:
        await self._send_early(sse.frame(encode_notification(notification.method, notification.params)))

    async def notify_subscriber(self, notification: Notification) -> None:
        params = of_subscription(notification.params, self.id)
        if self.task_ids:
            params = self.task_ids.to_client(params)
        await self.notify(Notification(notification.method, params))

    async def _send_early(self, frames: bytes) -> None:
        if self.may_stream:
            self.is_quiet = False
            await self.write(frames)


class ModernEndpoint:
    """Serves each 2026-07-28 request from the upstream that `choose` names, and reports on it."""

    def __init__(self, front: Front, choose: Choose, observe: Observer) -> None:
        self._entrance = front.entrance
        self._admissions = front.admissions
        self.is_ported: Callable[[Caller], Awaitable[bool]] | None = None
        """Asked before a client is turned away, in case the choice rests on a stale guess."""
        self._choose = choose
        self._observe = observe
        self._sweeper: asyncio.TimerHandle | None = None
        self._open: set[_ModernReply] = set()
        self._quota = Quota()
        self._listens = OpenListens()
        self._keep_alives = BackgroundTasks()

    @property
    def in_flight(self) -> int:
        return len(self._open) - len(self._listens)

    def end_listens(self) -> None:
        self._listens.end()

    def fail_calls(self) -> None:
        """The drain is over: each call that is still running gets its one answer."""
        for reply in self._open:
            if reply.deadline and not reply.deadline.expired():
                reply.deadline.reschedule(0)

    async def post(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        """The whole handler of POST `/mcp`, for a server that has no legacy clients."""
        limits = self._entrance().settings.limits
        body = await read_body(request, limits)
        message = await read_message(decode, body, limits.nesting)
        if message.method == "initialize" and message.id is not UNSET and not _has_envelope(message):
            try:
                requested = field(message.params or {}, "protocolVersion", str)
            except RpcError:
                requested = None
            return _refuse(message.id, unsupported_version(requested or ""), 400)
        return await self.serve(request, caller, message)

    async def serve(self, request: web.Request, caller: Caller, message: Message) -> web.StreamResponse:
        id, method = message.id, message.method
        if method is None:
            raise Malformed(errors.INVALID_REQUEST, f"In {MODERN_VERSION}, clients send no responses")
        if id is UNSET or id is None:
            return web.Response(status=202)
        try:
            call, name = read_request(request.headers, method, message.params, caller)
        except RpcError as problem:
            return _refuse(id, problem, 400)
        takes_json, takes_stream = accepted_types(request.headers.get("Accept", ""))
        if not takes_stream:  # The list may go on in a second header line (RFC 9110, 5.3).
            takes_json, takes_stream = accepted_types(",".join(request.headers.getall("Accept")))
            if not takes_stream and (method == LISTEN or not takes_json):
                return Refusal(
                    406, f"Accept must list {JSON} and {EVENT_STREAM}", remedy="client_url"
                ).response(id)
        if method == "initialize":
            return _refuse(id, RpcError(errors.METHOD_NOT_FOUND, f"{MODERN_VERSION} has no initialize"), 404)
        client = client_of(call.meta)
        chosen = self._choose(client, caller, method)
        if chosen is None and self.is_ported and await self.is_ported(caller):
            chosen = self._choose(client, caller, method)
        if chosen is None:
            return RefusalResponse(id, not_served(), 400)

        seconds = self._entrance().settings.limits.client_seconds
        reply = _ModernReply(request, id, takes_json, takes_stream, seconds)
        outcome: Outcome = "cancelled"
        headers, asked, cause = None, False, None
        is_follow_up = "requestState" in call.params or "inputResponses" in call.params
        started = time.perf_counter()
        try:
            response = await self._send(chosen.upstream, call, reply)
            outcome, asked = outcome_of(response), leaves_question_open(response)
            if outcome != "ok":
                response = with_id(response)
                cause = response.cause
        except Exception as problem:
            failure, outcome = explain(problem)
            response = with_id(failure)
            cause = response.cause
            if isinstance(problem, Challenge) and not reply.is_streaming:
                raise
            if isinstance(problem, UpstreamFault) and problem.retry_after is not None:
                headers = {"Retry-After": str(math.ceil(problem.retry_after))}
        finally:
            reply.may_stream = False
            tool = name if method == "tools/call" else None
            seconds = time.perf_counter() - started
            self._observe(
                CallReport(
                    client,
                    caller.principal,
                    chosen.name,
                    method,
                    tool,
                    outcome,
                    seconds,
                    mount=caller.mount,
                    asked=asked,
                    cause=cause,
                    capabilities=capability_names(call.meta[CLIENT_CAPABILITIES])
                    if method == "server/discover"
                    else None,
                    requires_input=asked and requires_input(response),
                    is_follow_up=is_follow_up,
                )
            )
        return await reply.end((None, encode_response(id, response)), _status_of(response), headers)

    async def _send(self, upstream: Upstream, call: Request, reply: _ModernReply) -> Response:
        entrance = self._entrance()
        limits, account = entrance.settings.limits, call.caller.account
        if not self._quota.admits(account.name, 1, limits.calls):
            raise UpstreamFault(
                f"More than limits.calls ({limits.calls}) are running", 503, 1, remedy="limit"
            )
        if limits.calls_per_minute and (
            too_soon := account.rate.refusal(account.name, limits.calls_per_minute)
        ):
            return _too_soon(call.method, *too_soon)
        self._open.add(reply)
        self._quota.add(account.name, 1)
        if self._sweeper is None:
            self._sweep_later()
        try:
            if call.caller.principal is not None:
                reply.task_ids = TaskIds(entrance.task_keys, call.caller)
                call.params = await reply.task_ids.to_server(call.method, call.params)
            if call.method == LISTEN:
                return await self._listen(upstream, call, reply)
            async with asyncio.timeout(None) as reply.deadline:
                response = await upstream.send(call, reply.notify)
                if reply.task_ids:
                    response = await reply.task_ids.response_to_client(call.method, response)
            return response
        except TimeoutError:
            if reply.deadline and reply.deadline.expired():
                raise OutcomeUnknown(DRAINED, remedy="limit") from None
            raise
        finally:
            self._open.remove(reply)
            self._quota.add(account.name, -1)

    async def _listen(self, upstream: Upstream, call: Request, reply: _ModernReply) -> Response:
        """Serve a listen until its token lapses. A client that then listens again gets a real challenge."""
        listen = Listen()
        with self._admissions.watching(lambda: call.caller, listen.end):
            response = await self._listens.send(upstream, call, reply.notify_subscriber, listen)
        return response if response.result is None else Response(of_subscription(response.result, reply.id))

    def _sweep_later(self) -> None:
        seconds = self._entrance().settings.http.keep_alive_seconds / 2
        self._sweeper = asyncio.get_running_loop().call_later(seconds, self._sweep) if self._open else None

    def _sweep(self) -> None:
        """One timer serves all calls: whatever was silent for a whole sweep gets a keep-alive."""
        for reply in self._open:
            if reply.is_quiet:
                self._keep_alives.spawn(reply.keep_alive())
            reply.is_quiet = True
        self._sweep_later()


def _too_soon(method: str, reason: str, seconds: int) -> Response:
    """Refuse a request past the rate limit. A tool call gets a result, which the model can read."""
    if method != "tools/call":
        raise UpstreamFault(reason, 429, seconds, remedy="limit")
    failure = for_model(method, Cause(reason, "limit"))
    failure.result = fields(resultType="complete") | (failure.result or {})
    return failure


def _status_of(response: Response) -> int:
    if response.error is None:
        return 200
    return _STATUS_BY_CODE.get(response.error.code) or response.status or 200


def _refuse(id: Id | None, problem: RpcError, status: int) -> web.Response:
    return RefusalResponse(id, response_for(problem), status)
