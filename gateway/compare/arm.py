"""One side of a comparison: an endpoint, the client of its era, and timed runs of a step."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from msgspec import Struct

from gateway.compare.client import Client, ModernClient, OlderVersions
from gateway.compare.diff import Question
from gateway.compare.documents import objects
from gateway.compare.scenario import Catalogue, ScriptedAnswers, Step
from gateway.compare.wire import ArmTarget, Traffic, Wire
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.protocol.errors import INTERNAL_ERROR, error
from gateway.protocol.faults import Fault
from gateway.protocol.headers import InvalidAnnotation, Mirrors, find_mirrors
from gateway.protocol.jsonrpc import Fields, Response, encode, load, raw
from gateway.protocol.rounds import next_cursor, pages
from gateway.settings.models import CannotRun, needs_adapter
from gateway.settings.secrets import SECRETS
from gateway.telemetry.caption import opened, printable
from gateway.upstream.rounds import EndlessRetries
from gateway.upstream.seam import UpstreamFault

LIST_PAGES = 100

_FAILURES = (CannotRun, Fault, EndlessRetries, TimeoutError, ValueError, ArithmeticError)


class TimedRun(Struct):
    """One run of a step on one arm: the answer, the questions on the way, the traffic and the time."""

    response: Response
    questions: list[Question]
    traffic: Traffic
    ms: float | None
    """None for a run that was read from a file."""
    is_unanswered: bool = False
    """No response came, and the error in its place says why."""


class Arm:
    """One side of a comparison: a connected client that runs steps and times them."""

    version: str
    _client: Client

    def __init__(self, label: str, target: ArmTarget, older: OlderVersions | None, seconds: float) -> None:
        self.label = label
        self.target = target
        self.older = older
        self._seconds = seconds
        self._mirrors: dict[str | None, Mirrors] = {}

    async def __aenter__(self) -> "Arm":
        try:
            async with asyncio.timeout(self._seconds), AsyncExitStack() as unless_open:
                self._client = self._new_client(await self._version_to_speak())
                unless_open.push_async_callback(self._client.close)
                await self._client.open()
                unless_open.pop_all()
        except _FAILURES as problem:
            raise self.blamed("connecting", self._cause(problem)) from None
        self.version = self._client.version
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def catalogue(self, roots: tuple[str, ...] = ()) -> Catalogue:
        """All that the server lists. A list that it refuses is left out."""
        listed: dict[str, list[dict[str, Any]]] = {}
        for method, key in LIST_KEYS.items():
            run = await self.run(Step(method=method), roots)
            if run.response.result is not None:
                listed[key] = list(objects(load(run.response.result[key])))
            elif run.is_unanswered and run.response.error:
                if key == "tools":
                    raise self.blamed("listing its tools", run.response.error.message)
                listed[key] = []
        for tool in listed.get("tools", ()):
            with suppress(InvalidAnnotation):
                self._mirrors[str(tool.get("name"))] = find_mirrors(raw(tool.get("inputSchema")))
        return listed

    async def run(self, step: Step, roots: tuple[str, ...] = ()) -> TimedRun:
        script = ScriptedAnswers(step, roots)
        run = await self.timed(self._client, script, self.answer(self._client, script))
        if run.is_unanswered and (await self.list_once(self._client, opens=False)).is_unanswered:
            # The step has taken the session or the process with it, and the next step needs one.
            await self._client.close()
            self._client = self._new_client(self.version)
            await self.list_once(self._client)
        return run

    async def run_cold(self) -> TimedRun:
        """Time the way from no connection to the first page of tools, for a client that knows the version."""
        async with self.another_client() as client:
            return await self.list_once(client)

    @asynccontextmanager
    async def another_client(self, alternates: bool = False) -> AsyncIterator[Client]:
        """A client with connections, or a process, of its own. It has yet to be opened."""
        client = self._new_client(self.version, alternates)
        try:
            yield client
        finally:
            await client.close()

    async def list_once(self, client: Client, opens: bool = True) -> TimedRun:
        script = ScriptedAnswers(Step(method="tools/list"), ())

        async def first_page() -> Response:
            if opens:
                await client.open()
            return await client.call("tools/list", {}, script)

        return await self.timed(client, script, first_page())

    async def answer(self, client: Client, script: ScriptedAnswers) -> Response:
        root = script.roots[0] if script.roots and self.version == MODERN_VERSION else None
        return await _whole_answer(client, *script.step.request(root), script)

    async def timed(self, client: Client, script: ScriptedAnswers, answer: Awaitable[Response]) -> TimedRun:
        """A failure is a finding, and the other steps can still run. Only a refused token ends them all."""
        client.wire.take_traffic()
        started = time.perf_counter()
        try:
            async with asyncio.timeout(self._seconds):
                response = await answer
            ms, traffic = _ms_since(started), client.wire.take_traffic()
            load(encode([it.message for it in traffic.crossings]))  # A number may be too long to read.
            return TimedRun(response, script.questions, traffic, ms)
        except _FAILURES as problem:
            status = problem.status if isinstance(problem, UpstreamFault) else None
            if status == 401:
                raise self.blamed(f"step {script.step.title!r}", self._cause(problem)) from None
            ms, traffic = _ms_since(started), client.wire.take_traffic()
            if isinstance(problem, ValueError):
                traffic.crossings = []
            failure = Response(error=error(INTERNAL_ERROR, self._cause(problem)))
            # A 500 is how many servers answer when a handler has crashed.
            return TimedRun(failure, script.questions, traffic, ms, is_unanswered=status != 500)

    def blamed(self, doing: str, cause: str) -> CannotRun:
        return CannotRun(printable(f"Arm {self.label} ({self.target.description}), {doing}: {cause}", 2000))

    def _cause(self, problem: Exception) -> str:
        is_denied = isinstance(problem, UpstreamFault) and problem.status in (401, 403)
        cause = str(problem) or f"no answer within --seconds ({self._seconds:g})"
        return SECRETS.scrub(cause) + "; see --token-env" * is_denied

    async def _version_to_speak(self) -> str | None:
        """None for a legacy server, whose handshake will tell."""
        wanted, command = self.target.version, self.target.command
        if wanted not in (None, MODERN_VERSION):
            return wanted
        if command and self.older and not wanted:
            era = await self.older.probe_command(command)
        else:
            era = await ModernClient(Wire(self.target), {}).probe()
        if wanted and era != "modern":
            raise CannotRun(f"It does not speak {MODERN_VERSION}")
        return MODERN_VERSION if era == "modern" else None

    def _new_client(self, version: str | None, alternates: bool = False) -> Client:
        if version == MODERN_VERSION:
            return ModernClient(Wire(self.target, alternates), self._mirrors)
        if self.older is None:
            raise CannotRun(needs_adapter(f"It does not speak {MODERN_VERSION}. Reaching it"))
        return self.older.client(Wire(self.target, alternates), version)


def _ms_since(started: float) -> float:
    return round((time.perf_counter() - started) * 1000, 3)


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
