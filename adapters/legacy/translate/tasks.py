"""LEGACY: a server's task (SEP-2663), polled for a client that just waits for its result."""

import asyncio
from collections.abc import Awaitable

from msgspec import Struct

from adapters.legacy.calls.failures import Unanswered
from adapters.legacy.calls.record import Answer, NeedsAnswers
from adapters.legacy.reshape.payloads import UNREADABLE, malformed
from adapters.legacy.translate.exchange import Exchange
from gateway.protocol.errors import INTERNAL_ERROR, Error, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, fields, required
from gateway.upstream.seam import Challenge, OutcomeUnknown, UpstreamFault

_USUAL_POLL_MS, _SHORTEST_POLL_MS = 1000, 10


class _Task(Struct):
    """A server's task, as its last poll showed it."""

    id: str
    status: str
    poll_seconds: float
    message: str | None
    input_requests: Fields
    result: Fields | None
    error: Error | None


async def follow(exchange: Exchange, created: Fields) -> Response | NeedsAnswers:
    task = _read(created)
    exchange.work.step, exchange.work.task_id = "task", task.id
    return await _or_cancel(exchange, _poll(exchange, task.poll_seconds if task.status == "working" else 0))


async def update(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    return await _or_cancel(exchange, _answer(exchange, answers))


async def cancel(exchange: Exchange) -> None:
    await exchange.send("tasks/cancel", fields(taskId=exchange.work.task_id))


async def _or_cancel(exchange: Exchange, step: Awaitable[Response | NeedsAnswers]) -> Response | NeedsAnswers:
    """Run a step, and cancel the task if the call ends first. The client cannot: it never learns the id."""

    def cancel_if_unfinished() -> None:
        if exchange.work.task_id is not None:
            exchange.session.spawn(cancel(exchange))

    try:
        outcome = await step
    except (Unanswered, RpcError, UpstreamFault):
        cancel_if_unfinished()
        raise
    if isinstance(outcome, Response):
        cancel_if_unfinished()
    return outcome


async def _answer(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    params = fields(taskId=exchange.work.task_id, inputResponses=exchange.input_responses(answers))
    response = await _send_patiently(exchange, "tasks/update", params, _USUAL_POLL_MS / 1000)
    return response if response.error else await _poll(exchange, 0)


async def _poll(exchange: Exchange, pause: float) -> Response | NeedsAnswers:
    work = exchange.work
    while True:
        await asyncio.sleep(pause)
        pace = pause or _USUAL_POLL_MS / 1000
        response = await _send_patiently(exchange, "tasks/get", fields(taskId=work.task_id), pace)
        if response.result is None:
            return response
        task = _read(response.result)
        if task.status in ("completed", "failed", "cancelled"):
            work.task_id = None
            return _outcome(task)
        # A key is listed until its update takes effect.
        if entries := {key: e for key, e in task.input_requests.items() if key not in work.task_keys}:
            work.task_keys += tuple(entries)
            return exchange.ask_round(exchange.prompts(entries))
        pause = task.poll_seconds


async def _send_patiently(exchange: Exchange, method: str, params: Fields, pace: float) -> Response:
    """Send until the server has a word on the task, every `pace` seconds at most.

    A task outlives its server's process and its caller's token. A poll changes nothing, and a repeated
    answer is ignored, so both can be sent again.
    """
    session, limits = exchange.session, exchange.session.limits
    began = session.loop.time()
    while True:
        caller, pause = exchange.call.caller, pace
        patience, setting = limits.server_seconds, "limits.server_seconds"
        try:
            response = await exchange.send(method, params)
            if not _is_passing(response):
                return response
            cause = f"HTTP {response.status}"
        except Challenge as refusal:
            # As a real challenge this would make the client send its call again, and start a second task.
            if refusal.status != 401:
                raise OutcomeUnknown(f"The server's task could not be followed ({refusal})") from None
            session.note_refusal(caller)
            cause, patience, setting = str(refusal), limits.client_seconds, "limits.client_seconds"
        except UpstreamFault as fault:
            cause, pause = str(fault), max(pace, fault.retry_after or 0)
        if session.loop.time() - began + pause - pace > patience:
            raise OutcomeUnknown(f"The server's task could not be reached within {setting} ({cause})")
        await asyncio.sleep(pause)


def _is_passing(response: Response) -> bool:
    """Whether an error speaks of the server's load or health, rather than of the task."""
    status = response.status or 200
    return response.error is not None and (status in (408, 429) or status >= 500)


def _outcome(task: _Task) -> Response:
    if task.status == "completed" and task.result is not None:
        return Response(task.result)
    if task.error:
        return Response(error=task.error)
    raise RpcError(INTERNAL_ERROR, f"The server's task ended as {task.status}: {task.message or 'no result'}")


def _read(task: Fields) -> _Task:
    try:
        interval = field(task, "pollIntervalMs", float)
        poll_ms = _USUAL_POLL_MS if interval is None else interval
        return _Task(
            required(task, "taskId", str),
            required(task, "status", str),
            max(poll_ms, _SHORTEST_POLL_MS) / 1000,
            field(task, "statusMessage", str),
            field(task, "inputRequests", Fields) or {},
            field(task, "result", Fields),
            field(task, "error", Error),
        )
    except UNREADABLE as problem:
        raise malformed("task", problem) from None
