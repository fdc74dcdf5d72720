"""Reads that the legacy server has answered, repeated against the modern one and compared by meaning."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gateway.background import BackgroundTasks
from gateway.compare import paths
from gateway.compare.diff import Difference, Level, differences
from gateway.migration.health import subject_of
from gateway.migration.meter import MirroredRequest
from gateway.migration.wording import clip, error_in
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION, result_type
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field
from gateway.settings.models import CannotRun, Settings, ShadowSettings
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import Request, Upstream, UpstreamFault, ignore

READS = frozenset({*LIST_KEYS, "resources/read", "prompts/get"})
COMPARED_BYTES = 1 << 20
"""Comparing holds up the event loop, and so every caller: larger results are left out."""
PATH_CHARACTERS = 160
PLACES = 200
REPEATS = 3
"""How often the legacy server may be asked again. Two answers can agree by chance."""
KNOWN_NOISE = 3
"""After a path has been noise this many times, it counts as one whose value usually varies."""

NOT_LISTED = "the modern server does not offer it"

AskAgain = Callable[[], Awaitable[Response]]
"""Sends the read to the legacy server once more."""
Obstacle = Callable[[], Awaitable[str | None]]
"""Finds out why the modern server should not get the read, if there is a reason."""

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


class Mismatch(Struct, gc=False):
    """Where answers differed, and how often. The values are users' data, so they are not kept."""

    method: str
    name: str
    """The tool, the prompt or the resource's URI."""
    path: str
    kind: str
    count: int = 0
    description: str = ""

    @property
    def key(self) -> str:
        return f"{self.method} {self.name} {self.path} {self.kind}"

    @property
    def words(self) -> str:
        place = "" if self.path in ("$", "") else f" at {self.path}"
        return f"{self.name or self.method} {self.description}{place}"


class ShadowFindings(Struct, gc=False):
    """How the reads that were mirrored since the last reload compared."""

    matched: int = 0
    mismatched: int = 0
    skipped: dict[str, int] = {}
    """By the reason."""
    mismatches: dict[str, Mismatch] = {}
    noise: dict[str, Mismatch] = {}
    """Differences that were set aside, because the legacy server's own answers differ there."""
    proven: dict[str, int] = {}
    """By subject, the matches in which both servers succeeded."""

    def skip(self, reason: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1


def count_mismatch(table: dict[str, Mismatch], found: Mismatch) -> None:
    if found.key not in table and len(table) >= PLACES:
        found = Mismatch("(others)", "", "", "", found.count, "differs in other places")
    table.setdefault(found.key, replace(found, count=0)).count += found.count


def commonest_first(table: dict[str, Mismatch]) -> list[Mismatch]:
    return sorted(table.values(), key=lambda it: -it.count)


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
        compared: Callable[[str, str | None], None],
        level: Level | None = None,
    ) -> None:
        """`compared` hears each read's subject and how it differed, or None if it matched."""
        self._compared = compared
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

    def mirror(
        self, request: Request, control: Response, version: str, ask_again: AskAgain, obstacle: Obstacle
    ) -> None:
        """Mirror in the background a request that `picks` chose. `control` was its answer in `version`."""
        if max(_size(request.params), _size(control.result)) > COMPARED_BYTES:
            self._findings.skip("the request or its answer is over 1 MiB")
        elif len(self._running) >= self._settings.in_flight:
            self._findings.skip("shadow.in_flight reads were running")
        else:
            again = MirroredRequest(request.method, request.params, request.meta, request.caller, fresh=True)
            self._running.spawn(self._repeat(_Read(again, control, version, ask_again), obstacle))

    def stop(self) -> None:
        self._running.cancel()

    async def _repeat(self, read: _Read, obstacle: Obstacle) -> None:
        findings, request = self._findings, read.request
        try:
            async with asyncio.timeout(self._settings.seconds):
                answer = await obstacle() or await self._candidate.send(request, ignore)
            found = answer if isinstance(answer, str) else await self._compare(read, answer)
        except TimeoutError:
            found = [read.mismatch("$", "slower than shadow.seconds", "gets no answer within shadow.seconds")]
        except UpstreamFault as fault:
            kind = f"HTTP {fault.status}" if fault.status else "no answer"
            found = [read.mismatch("$", kind, f"fails with “{fault.cause.words}”")]
        except RpcError:
            found = [read.mismatch("$", "malformed", "gets a malformed answer")]
        is_tool = request.method == "tools/call"
        subject = subject_of(_text(request.params, "name") or "") if is_tool else request.method
        if isinstance(found, str):
            findings.skip(found)
        elif found:
            findings.mismatched += 1
            _add_once(findings.mismatches, found)
            self._compared(subject, found[0].words)
        else:
            findings.matched += 1
            if outcome_of(read.control) == "ok":
                findings.proven[subject] = findings.proven.get(subject, 0) + 1
                self._compared(subject, None)

    async def _compare(self, read: _Read, answer: Response) -> list[Mismatch] | str:
        """How the modern server's answer differs, or why the read is no evidence for or against it."""
        if answer.result is not None and result_type(answer.result) != "complete":
            return "the modern server asked for input"
        if _size(answer.result) > 2 * COMPARED_BYTES:
            return [read.mismatch("$", "much larger", "gets a much larger answer")]
        if read.request.method in LIST_KEYS and answer.error and answer.error.code == METHOD_NOT_FOUND:
            return NOT_LISTED
        if not (found := self._differences(read, read.control, answer)):
            return []
        if outcome_of(read.control) in _REFUSALS and outcome_of(answer) in _REFUSALS:
            return "both servers refused it, each in its own words"
        real, was_asked = await self._without_noise(read, answer, found)
        _add_once(self._findings.noise, [read.mismatch_at(it, answer) for it in found if it not in real])
        mismatches = [read.mismatch_at(it, answer) for it in real]
        # A number that usually varies can repeat by chance. A text may hold a real change beside its noise.
        may_be_chance = not was_asked or not any(isinstance(it.b, str) for it in real)
        if real and may_be_chance and all(map(self._usually_varies, mismatches)):
            return "it differed only where answers usually vary"
        return mismatches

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
        # What only one side lists is routed there, so a port that is half done has no wrong list.
        is_list = read.request.method in LIST_KEYS
        return [it for it in found if not (it.expected or (is_list and _is_whole_entry(it)))]


def _is_whole_entry(difference: Difference) -> bool:
    return difference.kind in ("missing", "added") and len(paths.parse(difference.path)) == 2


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
