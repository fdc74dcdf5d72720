"""One side of a comparison: an endpoint, the client of its era, and timed runs of a step."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct

from gateway.compare.client import Client, ModernClient, OlderVersions
from gateway.compare.diff import Question
from gateway.compare.scenario import Catalogue, ScriptedAnswers, Step
from gateway.compare.wire import ArmTarget, Traffic, Wire
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, error
from gateway.protocol.jsonrpc import Fields, Response, encode, load, raw
from gateway.protocol.rounds import next_cursor, pages
from gateway.settings.models import CannotRun, needs_adapter
from gateway.settings.secrets import SECRETS
from gateway.telemetry.caption import opened, printable
from gateway.upstream.seam import UpstreamFault

LIST_PAGES = 100


class TimedRun(Struct):
    """One run of a step on one arm: the answer, the questions on the way, the traffic and the time."""

    response: Response
    questions: list[Question]
    traffic: Traffic
    ms: float


class Arm:
    """One side of a comparison: a connected client that runs steps and times them."""

    _client: Client

    def __init__(self, label: str, target: ArmTarget, older: OlderVersions | None, seconds: float) -> None:
        self.label = label
        self.target = target
        self.older = older
        self._seconds = seconds

    async def __aenter__(self) -> "Arm":
        async with self._blamed("connecting"):
            self._client = self._new_client(await self._version_to_speak())
            try:
                await self._client.open()
            except BaseException:
                await self._client.close()
                raise
        self.version = self._client.version
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def _version_to_speak(self) -> str | None:
        """None for a legacy server, whose handshake will tell."""
        wanted, command = self.target.version, self.target.command
        if wanted not in (None, MODERN_VERSION):
            return wanted
        if command and self.older and not wanted:
            era = await self.older.probe_command(command)
        else:
            era = await ModernClient(Wire(self.target)).probe()
        if wanted and era != "modern":
            raise CannotRun(f"It does not speak {MODERN_VERSION}")
        return MODERN_VERSION if era == "modern" else None

    def _new_client(self, version: str | None) -> Client:
        if version == MODERN_VERSION:
            return ModernClient(Wire(self.target))
        if self.older is None:
            raise CannotRun(needs_adapter(f"It does not speak {MODERN_VERSION}. Reaching it"))
        return self.older.client(Wire(self.target), version)

    async def catalogue(self, roots: tuple[str, ...] = ()) -> Catalogue:
        """All that the server lists. A list that it refuses is left out."""
        listed = {}
        for method, key in LIST_KEYS.items():
            if (result := (await self.run(Step(method=method), roots)).response.result) is not None:
                listed[key] = [item for item in load(result[key]) if isinstance(item, dict)]
        if isinstance(self._client, ModernClient):
            self._client.note_tools(listed.get("tools", []))
        return listed

    async def run(self, step: Step, roots: tuple[str, ...] = ()) -> TimedRun:
        self._client.wire.take_traffic()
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
            return _timed_run(response, script, self._client.wire, started)

    async def run_cold(self) -> TimedRun:
        """Time the way from no connection to the first page of tools, for a client that knows the version."""
        client = self._new_client(self.version)
        script = ScriptedAnswers(Step(method="tools/list"), ())
        try:
            async with self._blamed("a cold start"):
                started = time.perf_counter()
                await client.open()
                return _timed_run(await client.call("tools/list", {}, script), script, client.wire, started)
        finally:
            await client.close()

    @asynccontextmanager
    async def _blamed(self, doing: str) -> AsyncIterator[None]:
        """Limit the time of the block, and report its failure with this arm's name."""
        try:
            async with asyncio.timeout(self._seconds):
                yield
        except (CannotRun, UpstreamFault, RpcError, TimeoutError, ValueError, ArithmeticError) as problem:
            cause = str(problem) or f"no answer within --seconds ({self._seconds:g})"
            if isinstance(problem, UpstreamFault) and problem.status in (401, 403):
                cause += "; see --token-env"
            blame = f"Arm {self.label} ({self.target.description}), {doing}: {cause}"
            raise CannotRun(printable(SECRETS.scrub(blame), 2000)) from None


def _timed_run(response: Response, script: ScriptedAnswers, wire: Wire, started: float) -> TimedRun:
    ms, traffic = round((time.perf_counter() - started) * 1000, 3), wire.take_traffic()
    load(encode([it.message for it in traffic.crossings]))  # A number too long to read is this arm's fault.
    return TimedRun(response, script.questions, traffic, ms)


async def _whole_answer(
    client: Client, method: str, params: dict[str, Any], script: ScriptedAnswers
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
