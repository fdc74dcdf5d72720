"""Measures requests where they meet a server. What the gateway or its cache answers never gets here."""

import asyncio
from collections import deque
from contextlib import suppress
from time import time
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from gateway.migration.health import TOOL, Ending, Health, Sample, subject_of
from gateway.migration.wording import blank_unprintable, clip, error_in
from gateway.protocol.envelope import CLIENT_INFO, COMPLETE, LIST_KEYS, LISTEN
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Response, TooManyValues, field, open_as
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import Caller, Notify, NotSent, Request, Upstream, UpstreamFault

HELD_SAMPLES = 4096
_OPTIONAL_LISTS = frozenset(LIST_KEYS) - {"tools/list"}
_REQUEST_STATUSES = frozenset({400, 413, 414, 422, 429, 431})
"""HTTP statuses that one caller can bring on itself."""


class MirroredRequest(Request, gc=False):
    """A request that the shadow repeats. No client waits for it, so it never trips the guard."""


class _Named(Struct, gc=False):
    """A tool in a list."""

    name: str


class Meter:
    """Takes one server's samples, which the monitor judges in batches. It lasts as long as that server."""

    def __init__(self) -> None:
        self.health = Health()
        self.samples: deque[Sample] = deque(maxlen=HELD_SAMPLES)
        self.open: set[Measurement] = set()
        self._last_page: tuple[int, str] | None = None

    def measure(self, method: str, params: Fields | None, caller: Caller, client: str = "") -> "Measurement":
        """`client` tells apart anonymous callers that have no session."""
        params = params or {}
        if method != "tools/call":
            subject = blank_unprintable(clip(method))
        else:
            try:
                subject = subject_of(field(params, "name", str) or "")
            except RpcError:
                subject = TOOL
        return Measurement(self, subject, caller, client, time(), params)

    def note_tools(self, page: Raw, params: Fields, caller: Caller) -> None:
        """Remember the tools on a page that was fetched with `params`, unless it was also the last one."""
        if (seen := (crc32(page), caller.credential)) != self._last_page:
            self._last_page = seen
            with suppress(msgspec.DecodeError, RecursionError, UnicodeError, TooManyValues):
                names = [tool.name for tool in open_as(page, list[_Named])]
                self.health.note_list(names, caller.credential, params.get("cursor", NULL) == NULL, time())


class Measurement(Struct, eq=False):
    """Measures one request, as a context manager. The block sets `response`, unless it raises."""

    _meter: Meter
    subject: str
    _caller: Caller
    _client: str
    began: float
    _params: Fields
    response: Response | None = None
    is_mirrored: bool = False
    is_repeat: bool = False
    """An earlier attempt has been counted as this request's failure."""

    def __enter__(self) -> "Measurement":
        self._meter.open.add(self)
        return self

    def note_wait(self, seconds: float) -> None:
        """Leave out of the request's duration the time in which the server waited for the client."""
        self.began += seconds

    def __exit__(self, kind: object, problem: BaseException | None, traceback: object) -> None:
        self._meter.open.discard(self)
        judged = self._of_response(self.response) if self.response else _of_problem(problem)
        if judged and not (self.is_repeat and problem):
            now, caller = time(), self._caller
            who = caller.principal or caller.session or caller.credential or self._client
            sample = Sample(self.subject, who, now, now - self.began, *judged, self.is_mirrored)
            self._meter.samples.append(sample)

    def _of_response(self, response: Response) -> tuple[Ending, str] | None:
        """The ending and the error. None for a question, a task, or a list that the server does not offer."""
        outcome = outcome_of(response)
        if outcome == "ok" and (result := response.result) is not None:
            if self.subject == "tools/list" and "tools" in result:
                self._meter.note_tools(result["tools"], self._params, self._caller)
            return ("ok", "") if result.get("resultType", COMPLETE) == COMPLETE else None
        if response.error and response.error.code == METHOD_NOT_FOUND and self.subject in _OPTIONAL_LISTS:
            return None
        return "failed" if outcome == "failed" else "refused", error_in(
            response, self._params.get("arguments")
        )


def _of_problem(problem: BaseException | None) -> tuple[Ending, str] | None:
    if isinstance(problem, asyncio.CancelledError):
        return "abandoned", "no answer before the client gave up"
    if not isinstance(problem, UpstreamFault):
        return None
    if problem.outcome == "denied":
        return "denied", problem.cause.words
    if problem.status in _REQUEST_STATUSES:
        return "refused", problem.cause.words
    return "unreached" if isinstance(problem, NotSent) else "failed", problem.cause.words


class MeasuredUpstream:
    """Wraps a modern server, beneath its cache, and tells a meter of each request."""

    def __init__(self, server: Upstream, meter: Meter) -> None:
        self._server = server
        self._meter = meter

    async def send(self, request: Request, notify: Notify) -> Response:
        if request.method == LISTEN:
            return await self._server.send(request, notify)
        caller = request.caller
        client = "" if caller.session else str(crc32(request.meta.get(CLIENT_INFO, b"")))
        with self._meter.measure(request.method, request.params, caller, client) as measurement:
            measurement.is_mirrored = type(request) is MirroredRequest
            # The retry sends the same object again. An attempt may fail before it gets an id.
            measurement.is_repeat, request.sent_id = request.sent_id is not None, request.sent_id or 0
            measurement.response = response = await self._server.send(request, notify)
        return response
