"""`--record FILE`: real calls, as they reach a server, kept as a scenario for `eragate compare`.

A call only leaves a few bytes in a bounded queue. A thread reads, cleans and writes them later.
"""

import asyncio
import logging
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from gateway.background import BackgroundTasks, is_set_within
from gateway.compare.recording_file import (
    STEP_KEYS,
    STEPS_A_KIND,
    AnsweredQuestion,
    RecordedCall,
    RecordingFile,
    as_step,
)
from gateway.compare.scenario import Step
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field
from gateway.protocol.rounds import (
    CAPABILITY_OF,
    ROOTS,
    Round,
    fingerprint,
    is_retry,
    read_input_request,
    read_result,
    subject_of,
)
from gateway.settings.models import CannotRun
from gateway.telemetry.redaction import UNLISTED, ListedTools
from gateway.telemetry.taps import Crossing

log = logging.getLogger("eragate")

CALL_BYTES = 16 * 1024
"""The most that a recorded call may hold: its arguments, questions and answers together."""
QUEUED_CALLS = 100
OPEN_CALLS = 1024
"""How many rounds are kept for their retries, questions for their answers, and roots for their sessions."""
REMEMBERED_CALLS = 10_000
_BATCH_SECONDS = 0.5

T = TypeVar("T")


class _Question(Struct):
    """A server's question as JSON. It has no `result` until this process has seen an answer."""

    method: str
    params: bytes
    result: bytes | None = None


class Recorder:
    """The tap that joins each call with its questions and their answers, for a `Recording`."""

    def __init__(self, path: Path) -> None:
        self._recording = Recording(path)
        self._rounds: dict[Hashable, tuple[list[_Question], dict[str, _Question]]] = {}
        """A modern call's questions so far, and those of its last round by their keys."""
        self._asked: dict[Hashable, _Question] = {}
        """A legacy server's open questions."""
        self._roots: dict[Hashable, _Question] = {}
        """The roots that a legacy server was given last, which it may remember for later calls."""

    def see(self, crossing: Crossing) -> None:
        message = crossing.message
        if crossing.during and message.method in CAPABILITY_OF:
            question = _Question(message.method, encode(message.params))
            crossing.during.notes.setdefault(self, []).append(question)
            if len(question.params) <= CALL_BYTES:
                _remember(self._asked, (_session_of(crossing), message.id), question)
        elif crossing.server and crossing.is_sent and message.method is None:
            answered = self._asked.pop((_session_of(crossing), message.id), None)
            if len(result := encode(message.result)) > CALL_BYTES:
                return
            if answered:
                answered.result = result
            if "roots" in (message.result or {}):
                _remember(self._roots, _session_of(crossing), _Question(ROOTS, b"null", result))

    def end(self, request: Crossing, response: Response | None, cause: str) -> None:
        if not (request.server and response) or response.result is None:
            return
        if request.message.method == "tools/list":
            self._recording.add_tools(request.call.mount, response.result)
        # What follows a call's result is its mirror, which no client sent.
        elif request.message.method in STEP_KEYS and self not in request.call.notes:
            with suppress(RpcError, RecursionError):
                self._take_round(request, response)

    async def close(self) -> None:
        await self._recording.close()

    def _take_round(self, request: Crossing, response: Response) -> None:
        call, method, params = request.call, request.message.method or "", request.message.params or {}
        arguments, subject = params.get("arguments", b"{}"), subject_of(method, params)
        if not subject or len(subject) + len(arguments) > CALL_BYTES:
            return
        if (questions := self._questions_before(request, method, params)) is None:
            return
        answered = tuple(AnsweredQuestion(it.method, it.params, it.result or b"") for it in questions)
        so_far = RecordedCall(call.mount, method, subject, bytes(arguments), answered)
        if not isinstance(outcome := read_result(method, response), Round):
            call.notes[self] = True
            self._recording.add_call(so_far, call.secrets)
        elif so_far.size + sum(map(len, outcome.requests.values())) <= CALL_BYTES:
            entries = {key: read_input_request(entry) for key, entry in outcome.requests.items()}
            asked = {key: _Question(it.method, encode(it.params)) for key, it in entries.items()}
            _remember(self._rounds, _round_key(request, response.result or {}), (questions, asked))

    def _questions_before(self, request: Crossing, method: str, params: Fields) -> list[_Question] | None:
        """None if an answer is unknown, as when another worker had it: the step would replay wrongly."""
        if not is_retry(params):
            live: list[_Question] = request.notes.get(self, [])
            roots = self._roots.get(_session_of(request))
            return [*filter(None, [roots]), *live] if all(it.result for it in live) else None
        earlier = self._rounds.pop(_round_key(request, params), None)
        if earlier is None or len(params.get("inputResponses", b"")) > CALL_BYTES:
            return None
        (questions, asked), given = earlier, field(params, "inputResponses", Fields) or {}
        return questions + [
            _Question(it.method, it.params, bytes(given[key])) for key, it in asked.items() if key in given
        ]


def _session_of(crossing: Crossing) -> Hashable:
    return crossing.call.mount, crossing.call.session, crossing.server


def _round_key(request: Crossing, holder: Fields) -> str:
    """What a round shares with its retry. `holder` has the state, which a client may encode anew."""
    call, message, state = request.call, request.message, field(holder, "requestState", str) or None
    # A session outlasts its token.
    return fingerprint(
        message.method or "", message.params or {}, call.mount, call.session or call.owner, state
    )


def _remember(table: dict[Hashable, T], key: Hashable, value: T) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > OPEN_CALLS:
        del table[next(iter(table))]


class Recording:
    """The calls that wait to be written to a file, and the task that writes them."""

    def __init__(self, path: Path) -> None:
        """Raises `CannotRun` if steps cannot be added to the file, which is then left as it was."""
        self._path = path
        self._file = RecordingFile(path)
        self._calls: dict[RecordedCall, tuple[str, ...]] = {}
        """The calls to write. Each has its caller's secrets, to look for in the values."""
        self._written: set[int] = set()
        """The hashes of calls that reached the file, so that a repeated call costs no more work."""
        self._tools = ListedTools()
        self._writer = BackgroundTasks()
        self._is_writing = self._has_news = False
        self._closing = asyncio.Event()
        self._last_warning = ""
        self._warn_once(self._fullness())

    def add_tools(self, mount: str, result: Fields) -> None:
        """Take a page of `tools/list`, which says which tools only read, and which arguments are secret."""
        self._tools.add_page(mount, result)
        self._write_soon()

    def add_call(self, call: RecordedCall, secrets: tuple[str, ...]) -> None:
        """Queue a call, or drop it if it is past a limit."""
        if call.size > CALL_BYTES or self._file.is_full or call.kind in self._file.full_kinds:
            return
        if hash(call) in self._written:
            return
        # A busy tool gets only a share of the queue, so that a rare one still finds room.
        if len(self._calls) < QUEUED_CALLS and sum(it.kind == call.kind for it in self._calls) < STEPS_A_KIND:
            self._calls[call] = secrets
            self._write_soon()

    async def close(self) -> None:
        """Write what is still queued."""
        self._closing.set()
        await self._writer.close(grace_seconds=10)

    def _write_soon(self) -> None:
        self._has_news = True
        if not self._is_writing and not self._closing.is_set():
            self._is_writing = True
            self._writer.spawn(self._write_batches())

    async def _write_batches(self) -> None:
        try:
            while self._has_news:
                await is_set_within(self._closing, _BATCH_SECONDS)
                calls, self._calls, self._has_news = self._calls, {}, False
                self._warn_once(await asyncio.to_thread(self._write, calls))
        finally:
            self._is_writing = False

    def _write(self, calls: dict[RecordedCall, tuple[str, ...]]) -> str:
        """Write one batch, in a thread. Returns what the operator should be warned of, if anything."""
        self._tools.read_pages()
        if not calls:
            return self._last_warning
        try:
            self._file.add(list(self._steps(calls)))
        except (CannotRun, OSError) as problem:
            return f"Calls are not being recorded in {self._path}: {problem}"
        if len(self._written) < REMEMBERED_CALLS:
            # A call of an unlisted tool lost its values, so it is worth recording again.
            self._written.update(hash(it) for it in calls if it.traits(self._tools) is not UNLISTED)
        return self._fullness()

    def _fullness(self) -> str:
        return f"The recording {self._path} is full, so no more calls are added" if self._file.is_full else ""

    def _steps(self, calls: dict[RecordedCall, tuple[str, ...]]) -> Iterator[tuple[Step, list[str]]]:
        for call, secrets in calls.items():
            with suppress(ValueError, RecursionError):
                yield as_step(call, call.traits(self._tools), secrets)

    def _warn_once(self, warning: str) -> None:
        if warning and warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning
