"""`--record FILE`: real tool calls, kept as a scenario for `eragate compare`.

A call only leaves a few bytes in a bounded queue. A thread reads, cleans and writes them later.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Raw, Struct, json

from gateway.background import BackgroundTasks, is_set_within
from gateway.compare.recorded_call import (
    UNLISTED,
    AnsweredQuestion,
    RecordedCall,
    ToolTraits,
    as_step,
    listed_traits,
)
from gateway.compare.recording_file import STEPS_A_TOOL, RecordingFile
from gateway.compare.scenario import Step
from gateway.protocol.envelope import result_type
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, load
from gateway.settings.models import MIB, CannotRun
from gateway.upstream.seam import Notify, Request, Sending, Upstream

log = logging.getLogger("eragate")

CALL_BYTES = 16 * 1024
"""The most that a recorded call may hold: its arguments, questions and answers together."""
QUEUED_CALLS = 100
OPEN_CALLS = 256
"""How many calls may wait for their next round. Past that, the oldest is not recorded."""
LIST_BYTES = MIB
QUEUED_LISTS = 16
KNOWN_TOOLS = 10_000
REMEMBERED_CALLS = 10_000
_BATCH_SECONDS = 0.5

QuestionAndAnswer = tuple[str, Fields | None, Fields | None]
"""The method and params of a server's request, and the client's result: None if it gave an error."""


class CallRecorder:
    """Records the tool calls of one process in a file. It outlives reloads, and never raises into a call."""

    def __init__(self, path: Path) -> None:
        """Raises `CannotRun` if steps cannot be added to the file, which is then left as it was."""
        self._path = path
        self._file = RecordingFile(path)
        self._calls: dict[RecordedCall, str | None] = {}
        """The calls to write. Each has its caller's Authorization header, to look for in the values."""
        self._written: set[int] = set()
        """The hashes of calls that reached the file, so that a repeated call costs no more work."""
        self._lists: deque[tuple[str, bytes]] = deque(maxlen=QUEUED_LISTS)
        self._traits: dict[tuple[str, str], ToolTraits] = {}
        self._writer = BackgroundTasks()
        self._writing = False
        self._closing = asyncio.Event()
        self._last_warning = ""
        self._warn_once(self._fullness())

    def wrap(self, server: str, upstream: Upstream) -> Upstream:
        """`upstream`, with its calls recorded. `server` is its name, here and in the methods below."""
        return RecordingUpstream(self, server, upstream)

    def record_tools(self, server: str, result: Fields) -> None:
        """Take a page of `tools/list`, which says which tools only read, and which arguments are secret."""
        if tools := result.get("tools", b""):
            page = server, bytes(tools) if len(tools) <= LIST_BYTES else b""
            with suppress(ValueError):
                self._lists.remove(page)
            self._lists.append(page)
            self._write_soon()

    def record_call(
        self,
        server: str,
        params: Fields,
        questions: Iterable[QuestionAndAnswer] = (),
        authorization: str | None = None,
    ) -> None:
        """Take the params of a `tools/call` that got a result, and its questions in the order asked.

        Roots that the server asked for before the call belong among the questions.
        """
        if (call := _call_of(server, params)) is None:
            return
        for method, asked, answer in questions:
            if call.size + _size(asked) + _size(answer) > CALL_BYTES:
                return
            call = _with_answers(call, [AnsweredQuestion(method, encode(asked), encode(answer))])
        self.enqueue(call, authorization)

    def enqueue(self, call: RecordedCall, authorization: str | None) -> None:
        """Queue a call whose rounds are joined, or drop it if it is past a limit."""
        if call.size > CALL_BYTES or self._file.is_full or call.tool in self._file.full_tools:
            return
        if hash(call) in self._written:
            return
        # A busy tool gets only a share of the queue, so that a rare one still finds room.
        if len(self._calls) < QUEUED_CALLS and sum(it.tool == call.tool for it in self._calls) < STEPS_A_TOOL:
            self._calls[call] = authorization
            self._write_soon()

    async def close(self) -> None:
        """Write what is still queued."""
        self._closing.set()
        await self._writer.close(grace_seconds=10)

    def _write_soon(self) -> None:
        if not self._writing and not self._closing.is_set():
            self._writing = True
            self._writer.spawn(self._write_batches())

    async def _write_batches(self) -> None:
        try:
            while self._calls or self._lists:
                await is_set_within(self._closing, _BATCH_SECONDS)
                lists, calls, self._calls = list(self._lists), self._calls, {}
                self._lists.clear()
                self._warn_once(await asyncio.to_thread(self._write, lists, calls))
        finally:
            self._writing = False

    def _write(self, lists: list[tuple[str, bytes]], calls: dict[RecordedCall, str | None]) -> str:
        """Write one batch, in a thread. Returns what the operator should be warned of, if anything."""
        for server, tools in lists:
            if not tools:  # It was too long to read, and may have changed any tool.
                self._traits = {key: it for key, it in self._traits.items() if key[0] != server}
            with suppress(ValueError):
                for name, traits in listed_traits(tools):
                    if len(self._traits) < KNOWN_TOOLS or (server, name) in self._traits:
                        self._traits[server, name] = traits
        if not calls:
            return self._last_warning
        try:
            self._file.add(list(self._steps(calls)))
        except (CannotRun, OSError) as problem:
            return f"Calls are not being recorded in {self._path}: {problem}"
        if len(self._written) < REMEMBERED_CALLS:
            # A call of an unlisted tool lost its values, so it is worth recording again.
            self._written.update(hash(it) for it in calls if (it.server, it.tool) in self._traits)
        return self._fullness()

    def _fullness(self) -> str:
        return f"The recording {self._path} is full, so no more calls are added" if self._file.is_full else ""

    def _steps(self, calls: dict[RecordedCall, str | None]) -> Iterator[tuple[Step, list[str]]]:
        for call, authorization in calls.items():
            with suppress(ValueError, RecursionError):
                yield as_step(call, self._traits.get((call.server, call.tool), UNLISTED), authorization)

    def _warn_once(self, warning: str) -> None:
        if warning and warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning


class _AskedInput(Struct):
    """One entry of `inputRequests`, with its params left as JSON."""

    method: str
    params: Raw = Raw(b"{}")


class _UnfinishedCall(Struct):
    """A call between two rounds: what it has gathered, and each open question's method and params by key."""

    so_far: RecordedCall
    asked: dict[str, tuple[str, bytes]]


class RecordingUpstream:
    """An upstream whose tool calls are recorded, with the rounds of each joined (basic/patterns/mrtr)."""

    def __init__(self, recorder: CallRecorder, server: str, upstream: Upstream) -> None:
        self._recorder = recorder
        self._server = server
        self._upstream = upstream
        self._unfinished: dict[int, _UnfinishedCall] = {}

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.method in ("tools/call", "tools/list"):
            return self._send_and_record(request, notify)
        return self._upstream.send(request, notify)

    async def _send_and_record(self, request: Request, notify: Notify) -> Response:
        response = await self._upstream.send(request, notify)
        if response.result is not None and request.method == "tools/list":
            self._recorder.record_tools(self._server, response.result)
        elif response.result is not None:
            with suppress(RpcError, RecursionError):
                self._take_round(request, response.result)
        return response

    def _take_round(self, request: Request, result: Fields) -> None:
        if (call := _call_of(self._server, request.params)) is None:
            return
        if "requestState" in request.params or "inputResponses" in request.params:
            earlier = self._unfinished.pop(_round_key(request, call, request.params), None)
            # A call whose earlier rounds are unknown, as when another worker had them, would replay wrongly.
            if earlier is None or len(request.params.get("inputResponses", b"")) > CALL_BYTES:
                return
            given = field(request.params, "inputResponses", Fields) or {}
            answered = (
                AnsweredQuestion(*it, bytes(given[key])) for key, it in earlier.asked.items() if key in given
            )
            call = _with_answers(earlier.so_far, answered)
        if result_type(result) != "input_required":
            self._recorder.enqueue(call, request.caller.authorization)
        elif call.size + len(result.get("inputRequests", b"")) <= CALL_BYTES:
            entries = field(result, "inputRequests", dict[str, _AskedInput]) or {}
            asked = {key: (it.method, bytes(it.params)) for key, it in entries.items()}
            self._unfinished[_round_key(request, call, result)] = _UnfinishedCall(call, asked)
            if len(self._unfinished) > OPEN_CALLS:
                del self._unfinished[next(iter(self._unfinished))]


def _round_key(request: Request, call: RecordedCall, holder: Fields) -> int:
    """A key that a round and its retry share, even if the client encodes the state and arguments anew."""
    state = field(holder, "requestState", str) or None
    arguments = json.encode(load(call.arguments), order="sorted")
    return hash((request.caller.owner, request.caller.session, call.tool, state, arguments))


def _call_of(server: str, params: Fields) -> RecordedCall | None:
    """The call that `params` make. None if it is too large to record, or has no name."""
    arguments = params.get("arguments", b"{}")
    with suppress(RpcError):
        if len(arguments) + len(params.get("name", b"")) <= CALL_BYTES and (
            tool := field(params, "name", str)
        ):
            return RecordedCall(server, tool, bytes(arguments))
    return None


def _with_answers(call: RecordedCall, answered: Iterable[AnsweredQuestion]) -> RecordedCall:
    return RecordedCall(call.server, call.tool, call.arguments, (*call.questions, *answered))


def _size(source: Fields | None) -> int:
    return sum(map(len, source.values())) if source else 0
