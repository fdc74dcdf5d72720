"""Reads that the legacy server has answered, repeated against the modern one and compared by meaning."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gateway.background import BackgroundTasks
from gateway.compare import paths
from gateway.compare.diff import Difference, Level, differences
from gateway.migration.findings import Mismatch, ShadowFindings, count_mismatch
from gateway.migration.health import TOOL
from gateway.migration.meter import MirroredRequest
from gateway.migration.wording import clip, error_in
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION, result_type
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response, field
from gateway.settings.models import CannotRun, Settings, ShadowSettings
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import Request, Upstream, UpstreamFault, ignore

READS = frozenset({*LIST_KEYS, "resources/read", "prompts/get"})
COMPARED_BYTES = 1 << 20
"""Comparing holds up the event loop, and so every caller: larger results are left out."""
PATH_CHARACTERS = 160
REPEATS = 3
"""How often the legacy server may be asked again. Two answers can agree by chance."""
KNOWN_NOISE = 3
"""After a path has been noise this many times, it counts as one whose value usually varies."""

AskAgain = Callable[[], Awaitable[Response]]
"""Sends the read to the legacy server once more."""

_INDEX = re.compile(r"\[\d+\]")
_REFUSALS = ("tool_error", "refused")
_DESCRIPTIONS = {
    "value": "has another value",
    "type": "has a value of another type",
    "missing": "lacks a part",
    "added": "has an extra part",
}
_ALIGNER = ThreadPoolExecutor(1, "shadow-noise")
"""Aligning two long texts can take seconds, which the event loop does not have."""


def check_shadow(settings: Settings) -> None:
    if settings.shadow is None:
        return
    if settings.upstreams[settings.shadow.upstream].era == "legacy":
        raise CannotRun("shadow.upstream: name the modern upstream, which gets the mirrored reads")
    try:
        for pattern in settings.shadow.ignore:
            paths.parse(pattern)
    except ValueError as problem:
        raise CannotRun(f"shadow.ignore: {problem}") from None


class _Read(NamedTuple):
    """A mirrored read, with the legacy server's answer and the means to ask that server again."""

    request: Request
    control: Response
    version: str
    ask_again: AskAgain

    def mismatch(self, path: str, kind: str, description: str) -> Mismatch:
        params = self.request.params
        name = clip(_text(params, "name") or _text(params, "uri") or "")
        path = clip(_INDEX.sub("[*]", path), PATH_CHARACTERS)
        return Mismatch(self.request.method, name, path, kind, 1, description)

    def mismatch_at(self, difference: Difference, answer: Response) -> Mismatch:
        arguments = self.request.params.get("arguments")
        if difference.kind != "outcome":
            description = _DESCRIPTIONS[difference.kind]
        elif outcome_of(answer) == "ok":
            description = (
                f"succeeds, where the legacy server fails with “{error_in(self.control, arguments)}”"
            )
        else:
            description = f"fails with “{error_in(answer, arguments)}”"
        return self.mismatch(difference.path, difference.kind, description)


class Shadow:
    """Mirrors reads to the modern server in the background, and notes how the answers compare."""

    def __init__(
        self,
        settings: ShadowSettings,
        candidate: Upstream,
        findings: ShadowFindings,
        level: Level | None = None,
    ) -> None:
        self._level = level
        self._settings = settings
        self._candidate = candidate
        self._findings = findings
        self._running = BackgroundTasks()

    def picks(self, method: str, params: Fields) -> bool:
        """Whether to mirror a request.

        A tool must be in `shadow.tools`, since `readOnlyHint` is no proof. A request with a cursor or a task
        is left out, since one server's means nothing to the other.
        """
        is_read = method in READS or (
            method == "tools/call" and _text(params, "name") in self._settings.tools
        )
        if not is_read or "task" in params or bytes(params.get("cursor", b"null")) != b"null":
            return False
        return random.random() * 100 < self._settings.percent

    def mirror(self, request: Request, control: Response, version: str, ask_again: AskAgain) -> None:
        """Mirror in the background a request that `picks` chose. `control` was its answer in `version`."""
        too_large = max(_size(request.params), _size(control.result)) > COMPARED_BYTES
        if too_large or len(self._running) >= self._settings.in_flight:
            self._findings.skipped += 1
            return
        mirrored = MirroredRequest(request.method, request.params, request.meta, request.caller, fresh=True)
        self._running.spawn(self._repeat(_Read(mirrored, control, version, ask_again)))

    def stop(self) -> None:
        self._running.cancel()

    async def _repeat(self, read: _Read) -> None:
        found: list[Mismatch] | None
        try:
            async with asyncio.timeout(self._settings.seconds):
                answer = await self._candidate.send(read.request, ignore)
            found = await self._compare(read, answer)
        except TimeoutError:
            found = [read.mismatch("$", "slower than shadow.seconds", "gets no answer within shadow.seconds")]
        except UpstreamFault as fault:
            kind = f"HTTP {fault.status}" if fault.status else "no answer"
            found = [read.mismatch("$", kind, f"fails with “{fault}”")]
        except RpcError:
            found = [read.mismatch("$", "malformed", "gets a malformed answer")]
        findings, request = self._findings, read.request
        if found is None:
            findings.skipped += 1
        elif found:
            findings.mismatched += 1
            _add_once(findings.mismatches, found)
        else:
            findings.matched += 1
            if outcome_of(read.control) == "ok":
                is_tool = request.method == "tools/call"
                subject = clip(f"{TOOL}{_text(request.params, 'name')}") if is_tool else request.method
                findings.proven[subject] = findings.proven.get(subject, 0) + 1

    async def _compare(self, read: _Read, answer: Response) -> list[Mismatch] | None:
        """How the modern server's answer differs. None if the read is no evidence for or against it."""
        if answer.result is not None and result_type(answer.result) != "complete":
            return None  # It needs input, and nobody is asked a second time.
        if _size(answer.result) > 2 * COMPARED_BYTES:
            return [read.mismatch("$", "much larger", "gets a much larger answer")]
        if not (found := self._differences(read, read.control, answer)):
            return []
        if outcome_of(read.control) in _REFUSALS and outcome_of(answer) in _REFUSALS:
            return None  # The caller's own mistake, which each SDK words in its own way.
        real, was_asked = await self._without_noise(read, answer, found)
        _add_once(self._findings.noise, [read.mismatch_at(it, answer) for it in found if it not in real])
        mismatches = [read.mismatch_at(it, answer) for it in real]
        # A number that usually varies can repeat by chance. A text may hold a real change beside its noise.
        may_be_chance = not was_asked or not any(isinstance(it.b, str) for it in real)
        return None if real and may_be_chance and all(map(self._usually_varies, mismatches)) else mismatches

    async def _without_noise(
        self, read: _Read, answer: Response, found: list[Difference]
    ) -> tuple[list[Difference], bool]:
        """The differences that the legacy server does not show against itself, and whether it answered."""
        from gateway.compare.noise import is_noise

        controls: list[list[Difference]] = []

        def unexplained() -> list[Difference]:
            return [it for it in found if not is_noise(it, controls)]

        for _ in range(REPEATS):
            if again := await self._ask_again(read):
                controls.append(self._differences(read, again, answer))
            real = await asyncio.get_running_loop().run_in_executor(_ALIGNER, unexplained)
            is_known = all(read.mismatch_at(it, answer).key in self._findings.mismatches for it in real)
            if is_known or not again:
                break
        return real, bool(controls)

    async def _ask_again(self, read: _Read) -> Response | None:
        """Another answer of the legacy server. None if it gives none, as when the session has ended."""
        try:
            async with asyncio.timeout(self._settings.seconds):
                again = await read.ask_again()
        except (TimeoutError, UpstreamFault):
            return None
        return None if outcome_of(again) == "failed" or _size(again.result) > 2 * COMPARED_BYTES else again

    def _usually_varies(self, mismatch: Mismatch) -> bool:
        noise = self._findings.noise.get(mismatch.key)
        return mismatch.kind == "value" and noise is not None and noise.count >= KNOWN_NOISE

    def _differences(self, read: _Read, control: Response, answer: Response) -> list[Difference]:
        versions = read.version, MODERN_VERSION
        found = differences(
            read.request.method, control, answer, self._settings.ignore, versions, level=self._level
        )
        return [each for each in found if not each.expected]


def _add_once(table: dict[str, Mismatch], found: list[Mismatch]) -> None:
    for _, mismatch in sorted({it.key: it for it in found}.items()):
        count_mismatch(table, mismatch)


def _text(params: Fields, name: str) -> str | None:
    try:
        return field(params, name, str)
    except RpcError:
        return None


def _size(payload: Fields | None) -> int:
    return sum(map(len, payload.values())) if payload else 0
