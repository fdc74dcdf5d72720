"""One side of a comparison: an endpoint, the client of its era, and timed runs of a step."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct

from gateway.compare.diff import Question
from gateway.compare.modern import ModernClient
from gateway.compare.scenario import Catalogue, ScriptedAnswers, Step
from gateway.compare.wire import EitherEraClient, HttpWire, Traffic, Wire, opened
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, error
from gateway.protocol.jsonrpc import Fields, Response, encode, load, raw
from gateway.protocol.pages import next_cursor, pages
from gateway.settings.models import CannotRun
from gateway.telemetry.caption import printable
from gateway.upstream.seam import UpstreamFault

LIST_PAGES = 100

MakeClient = Callable[[Wire, str | None], EitherEraClient]
"""Given a wire and the version to insist on, if any, a client for the versions before 2026-07-28."""


class ArmTarget(Struct):
    """Where an arm connects, and with which protocol version and headers."""

    description: str
    url: str
    version: str | None = None
    headers: Mapping[str, str] = {}
    command_wire: Callable[[], Wire] | None = None
    """Makes the wire to a server on stdio, which is then used in place of the URL."""
    is_legacy: bool = False
    """The server is known to be legacy, so it gets no `server/discover`, which can crash one on stdio."""

    def new_wire(self) -> Wire:
        """A connection of its own: an arm keeps one for its steps, and takes one for each cold start."""
        return self.command_wire() if self.command_wire else HttpWire(self.url, self.headers)


class TimedRun(Struct):
    """One run of a step on one arm: the answer, the questions on the way, the traffic and the time."""

    response: Response
    questions: list[Question]
    traffic: Traffic
    ms: float


class Arm:
    """One side of a comparison: a connected client that runs steps and times them."""

    version: str
    _wire: Wire
    _client: EitherEraClient

    def __init__(self, label: str, target: ArmTarget, older_client: MakeClient, seconds: float) -> None:
        self.label = label
        self.target = target
        self._older_client = older_client
        self._seconds = seconds

    async def __aenter__(self) -> "Arm":
        self._wire = self.target.new_wire()
        self._client = ModernClient(self._wire)
        try:
            async with self._blamed("connecting"):
                await self._connect(self._client)
        except BaseException:
            await self.__aexit__()
            raise
        self.version = self._client.version
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
        await self._wire.close()

    async def _connect(self, modern: ModernClient) -> None:
        wanted = self.target.version
        if wanted in (None, MODERN_VERSION) and not self.target.is_legacy:
            if (objection := await modern.objection()) is None:
                return
            if wanted:
                raise CannotRun(f"it does not speak {MODERN_VERSION}; {objection}")
        self._client = self._older_client(self._wire, wanted)
        await self._client.open()

    async def catalogue(self, roots: tuple[str, ...] = ()) -> Catalogue:
        """All that the server lists. A list that it refuses is left out."""
        listed = {}
        for method, key in LIST_KEYS.items():
            if (result := (await self.run(Step(method=method), roots)).response.result) is not None:
                listed[key] = [item for item in load(result[key]) if isinstance(item, dict)]
        if isinstance(self._client, ModernClient):
            self._client.note_param_headers(listed.get("tools", []))
        return listed

    async def run(self, step: Step, roots: tuple[str, ...] = ()) -> TimedRun:
        self._wire.take_traffic()
        root = roots[0] if roots and self.version == MODERN_VERSION else None
        script = ScriptedAnswers(step, roots)
        async with self._blamed(f"step {step.title!r}"):
            started = time.perf_counter()
            try:
                response = await _whole_answer(self._client, *step.request(root), script)
            except UpstreamFault as problem:
                if problem.status != 500:
                    raise
                # A handler that crashes is a finding, and the other steps can still run.
                response = Response(error=error(INTERNAL_ERROR, "HTTP 500, without an MCP response"))
            return _timed_run(response, script, self._wire, started)

    async def run_cold(self) -> TimedRun:
        """Time the way from no connection to the first page of tools, for a client that knows the version."""
        wire = self.target.new_wire()
        modern = self.version == MODERN_VERSION
        client = ModernClient(wire) if modern else self._older_client(wire, self.version)
        script = ScriptedAnswers(Step(method="tools/list"), ())
        try:
            async with self._blamed("a cold start"):
                started = time.perf_counter()
                await client.open()
                return _timed_run(await client.call("tools/list", {}, script), script, wire, started)
        finally:
            await client.close()
            await wire.close()

    @asynccontextmanager
    async def _blamed(self, doing: str) -> AsyncIterator[None]:
        """Limit the time of the block, and report its failure with this arm's name."""
        try:
            async with asyncio.timeout(self._seconds):
                yield
        except (CannotRun, UpstreamFault, RpcError, TimeoutError, ValueError, ArithmeticError) as problem:
            cause = str(problem) or f"no answer within --seconds ({self._seconds:g})"
            raise CannotRun(
                printable(f"Arm {self.label} ({self.target.description}), {doing}: {cause}", 1000)
            ) from None


def _timed_run(response: Response, script: ScriptedAnswers, wire: Wire, started: float) -> TimedRun:
    """The clock stops when the answer arrives, however long its stream then stays open."""
    traffic, now = wire.take_traffic(), time.perf_counter()
    load(encode([it.message for it in traffic.crossings]))  # A number too long to read is this arm's fault.
    answers = (it.at for it in traffic.crossings if not it.sent and it.message.method is None)
    ended = max(answers, default=now)
    return TimedRun(response, script.questions, traffic, round((ended - started) * 1000, 3))


async def _whole_answer(
    client: EitherEraClient, method: str, params: dict[str, Any], script: ScriptedAnswers
) -> Response:
    """The answer to one request. A list's pages are joined, since where they break is not behaviour."""
    response = await client.call(method, params, script)
    key = LIST_KEYS.get(method)
    if key is None or response.result is None:
        return response

    async def fetch(cursor: Fields) -> Fields:
        following = await client.call(method, params | opened(cursor), script)
        if following.error:
            raise _PageRefused(following)
        return following.result or {}

    items: list[Any] = []
    page = response.result
    try:
        async for page in pages(fetch, LIST_PAGES, first=response.result):
            if not isinstance(listed := opened(page).get(key), list):
                raise CannotRun(f"its result has no list of {key}")
            items += listed
    except _PageRefused as refusal:
        return refusal.response
    if next_cursor(page) is not None:
        raise CannotRun(f"it has more than {LIST_PAGES} pages")
    return Response({name: value for name, value in page.items() if name != "nextCursor"} | {key: raw(items)})


class _PageRefused(Exception):
    """A server answered a later page of a list with an error, which is then the answer for the list."""

    def __init__(self, response: Response) -> None:
        self.response = response
