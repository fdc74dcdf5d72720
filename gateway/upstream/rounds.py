"""The one loop that takes a call through a server's rounds and tasks, to its end or its next question."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.backoff import Backoff
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, Response, fields
from gateway.protocol.rounds import USUAL_POLL_SECONDS, Task, read_result, read_task, with_answers
from gateway.settings.models import Limits
from gateway.upstream.seam import Challenge, OutcomeUnknown, UpstreamFault

RETRY_PAUSES = Backoff(0.05, 1)
"""Between rounds that leave the client nothing to answer."""

HELD_PREFIX = "eragate-lift."
"""Begins a `requestState` that stands for a call which a gateway holds open at an old server."""

Send = Callable[[str, Fields], Awaitable[Response]]
"""Sends a method and its params to the call's server, with the caller's newest credentials."""


class Place(Struct, kw_only=True, omit_defaults=True):
    """How far a call has come. `advance` keeps it up to date, and it is stored while a question is open."""

    state: Raw | UnsetType = UNSET
    """The server's `requestState`, for the next round."""
    task_id: str | None = None
    """The server's task, while it is unfinished."""
    task_keys: tuple[str, ...] = ()
    """The task's questions that have been asked, which a later poll may list again."""


class Paused(Struct):
    """The server waits for answers to these input requests, by their keys."""

    requests: Fields


class EndlessRetries(Exception):
    """The server asks for one retry after another, and for no input."""


def holds_call_open(state: Raw | None) -> bool:
    return state is not None and bytes(state).startswith(f'"{HELD_PREFIX}'.encode())


async def _unheard(task: Task) -> None:
    """For a caller that has no use for news of a task."""


async def advance(
    send: Send,
    method: str,
    params: Fields,
    place: Place,
    answers: Fields,
    limits: Limits,
    heard: Callable[[Task], Awaitable[None]] = _unheard,
) -> Response | Paused:
    """Send the answers, if any, and go on until the call ends or needs more. `heard` gets news of a task."""
    if place.task_id is not None:
        update = fields(taskId=place.task_id, inputResponses=answers)
        response = await _send_patiently(send, "tasks/update", update, USUAL_POLL_SECONDS, limits)
        return response if response.error else await _poll(send, place, 0, limits, heard)
    began, retries = monotonic(), 0
    while True:
        response = await send(method, with_answers(params, place.state or None, answers))
        if (outcome := read_result(method, response)) is None:
            return response
        if isinstance(outcome, Task):
            place.task_id = outcome.id
            await heard(outcome)
            pause = outcome.poll_seconds if outcome.status == "working" else 0
            return await _poll(send, place, pause, limits, heard)
        place.state, answers = UNSET if outcome.state is None else outcome.state.copy(), {}
        if outcome.requests:
            return Paused(outcome.requests)
        if monotonic() - began > limits.server_seconds:
            raise EndlessRetries("The server kept asking for a retry for longer than limits.server_seconds")
        await asyncio.sleep(RETRY_PAUSES.seconds(retries := retries + 1))


async def _poll(
    send: Send, place: Place, pause: float, limits: Limits, heard: Callable[[Task], Awaitable[None]]
) -> Response | Paused:
    address = fields(taskId=place.task_id)
    while True:
        await asyncio.sleep(pause)
        response = await _send_patiently(send, "tasks/get", address, pause or USUAL_POLL_SECONDS, limits)
        if response.result is None:
            return response
        task = read_task(response.result)
        if task.status in ("completed", "failed", "cancelled"):
            place.task_id = None
            return _outcome(task)
        await heard(task)
        # A key is listed until its update takes effect.
        if requests := {key: entry for key, entry in task.requests.items() if key not in place.task_keys}:
            place.task_keys += tuple(requests)
            return Paused(requests)
        pause = task.poll_seconds


async def _send_patiently(send: Send, method: str, params: Fields, pace: float, limits: Limits) -> Response:
    """Send until the server has a word on the task, every `pace` seconds at most.

    A task outlives its server's process and its caller's token. A poll changes nothing, and a repeated
    answer is ignored, so both can be sent again.
    """
    began = monotonic()
    while True:
        pause, patience, setting = pace, limits.server_seconds, "limits.server_seconds"
        try:
            response = await send(method, params)
            if not _is_passing(response):
                return response
            cause = f"HTTP {response.status}"
        except Challenge as refusal:
            # As a real challenge this would make the client send its call again, and start a second task.
            if refusal.status != 401:
                raise OutcomeUnknown(f"The server's task could not be followed ({refusal})") from None
            cause, patience, setting = str(refusal), limits.client_seconds, "limits.client_seconds"
        except UpstreamFault as fault:
            cause, pause = str(fault), max(pace, fault.retry_after or 0)
        if monotonic() - began + pause - pace > patience:
            raise OutcomeUnknown(f"The server's task could not be reached within {setting} ({cause})")
        await asyncio.sleep(pause)


def _is_passing(response: Response) -> bool:
    """Whether an error speaks of the server's load or health, rather than of the task."""
    status = response.status or 200
    return response.error is not None and (status in (408, 429) or status >= 500)


def _outcome(task: Task) -> Response:
    if task.status == "completed" and task.result is not None:
        return Response(task.result)
    if task.error:
        return Response(error=task.error)
    raise RpcError(
        INTERNAL_ERROR, f"The server's task ended as {task.status}", quoted=f": {task.message or 'no result'}"
    )
