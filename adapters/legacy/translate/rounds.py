"""LEGACY: the retries of a multi round-trip request (2026-07-28, basic/patterns/mrtr)."""

import asyncio
from time import monotonic

from msgspec import UNSET, Raw

from adapters.legacy.calls.failures import Unanswered
from adapters.legacy.calls.record import Answer, NeedsAnswers
from adapters.legacy.reshape.payloads import NULL
from adapters.legacy.translate import tasks
from adapters.legacy.translate.exchange import Exchange
from adapters.legacy.translate.opened_links import OpenedLinks
from gateway.ask.advice import advice_on_round
from gateway.backoff import Backoff
from gateway.protocol.envelope import MRTR_METHODS, result_type
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, fields

_RETRY_PAUSES = Backoff(0.05, 1)
"""Between rounds that leave the client nothing to answer."""
_ACCEPT = fields(action="accept")


async def run(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    """Send, and send again, until the server has an outcome or a question for the client."""
    work, method = exchange.work, exchange.call.method
    work.step = "round"
    began, retries, links = monotonic(), 0, None
    while True:
        params = work.params
        if answers:
            params = {**params, "inputResponses": exchange.input_responses(answers)}
        if work.state is not UNSET:
            params = {**params, "requestState": work.state}
        response = await exchange.send(method, params)
        if (result := response.result) is None:
            return response
        kind, entries = _kind_and_questions(result, method)
        try:
            prompts = exchange.prompts(entries) if entries else []
        except Unanswered as problem:
            raise Unanswered(
                f"{problem}{advice_on_round(exchange.side.ask, exchange.meta, response)}"
            ) from None
        answers = []
        if work.opened_urls and (prompts or kind != "input_required"):
            links = links or OpenedLinks(exchange)
            answers = [Answer(prompt, _ACCEPT) for prompt in await links.accepted_among(prompts)]
        if kind == "complete":
            return response
        if kind == "task":
            return await tasks.follow(exchange, result)
        work.state = UNSET if (state := _state(result)) is None else state.copy()
        answered = {answer.prompt.key for answer in answers}
        if unanswered := [prompt for prompt in prompts if prompt.key not in answered]:
            return exchange.ask_round(unanswered, answers)
        _check_patience(exchange, monotonic() - began, bool(answers))
        await asyncio.sleep(_RETRY_PAUSES.seconds(retries := retries + 1))


def _kind_and_questions(result: Fields, method: str) -> tuple[str, Fields | None]:
    try:
        kind = result_type(result)
        entries = field(result, "inputRequests", Fields) if kind == "input_required" else None
    except RpcError as problem:
        raise RpcError(INTERNAL_ERROR, f"The server's result is malformed: {problem}") from None
    if kind == "complete" or (kind == "task" and method == "tools/call"):
        return kind, None
    if kind != "input_required" or method not in MRTR_METHODS:
        raise RpcError(INTERNAL_ERROR, f"The server answered {method} with the result type {kind[:64]!r}")
    if not entries and _state(result) is None:
        raise RpcError(INTERNAL_ERROR, "The server requires input, but gave no inputRequests or requestState")
    return kind, entries


def _state(result: Fields) -> Raw | None:
    state = result.get("requestState", NULL)
    return None if state == NULL else state


def _check_patience(exchange: Exchange, seconds: float, for_person: bool) -> None:
    limits = exchange.session.limits
    if for_person and seconds > limits.input_seconds:
        raise Unanswered("The page that the server asked for was not completed within limits.input_seconds")
    if not for_person and seconds > limits.server_seconds:
        raise Unanswered("The server kept asking for a retry for longer than limits.server_seconds")
