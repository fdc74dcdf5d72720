"""LEGACY: a server's rounds and tasks as live prompts, for a client that just waits for its result."""

import asyncio
from time import monotonic

from msgspec import UNSET
from msgspec.structs import replace

from adapters.legacy.calls.record import Answer, NeedsAnswers, Prompt, Unanswered
from adapters.legacy.reshape.links import is_same_page
from adapters.legacy.translate.exchange import Exchange
from gateway.ask.capabilities import advice_on_round
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Response, encode_notification, fields
from gateway.protocol.rounds import Task
from gateway.upstream.rounds import RETRY_PAUSES, EndlessRetries, Paused, advance
from gateway.upstream.seam import Request, UpstreamFault

SETTLED_SECONDS = 5.0
"""A server that keeps to one new URL for this long is not minting fresh links: it means another page."""

_ACCEPT = fields(action="accept")


async def run(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    """Go on until the server has an outcome or a question. A task that is left behind is cancelled."""
    try:
        outcome = await _until_question(exchange, answers)
    except (Unanswered, RpcError, UpstreamFault):
        _cancel_unfinished_task(exchange)
        raise
    if isinstance(outcome, Response):
        _cancel_unfinished_task(exchange)
    return outcome


async def cancel_task(exchange: Exchange) -> None:
    """The client cannot: it never learns the task's id."""
    await exchange.send("tasks/cancel", fields(taskId=exchange.work.task_id))


def _cancel_unfinished_task(exchange: Exchange) -> None:
    if exchange.work.task_id is not None:
        exchange.session.spawn(cancel_task(exchange))


async def _until_question(exchange: Exchange, answers: list[Answer]) -> Response | NeedsAnswers:
    """Accepting a link is consent, not completion (2026-07-28, client/elicitation). So while the server asks
    for the same page, the acceptance is repeated.
    """
    work, limits, links = exchange.work, exchange.session.limits, _OpenedLinks(exchange)
    began, retries = monotonic(), 0

    async def heard(task: Task) -> None:
        if work.step != "task":  # Then the links were opened before the task began.
            await links.complete_all()
        await _report_progress(exchange, task)

    while True:
        responses = exchange.input_responses(answers)
        try:
            outcome = await advance(
                exchange.send, exchange.call.method, work.params, work, responses, limits, heard
            )
        except EndlessRetries as problem:
            raise Unanswered(str(problem)) from None
        if not isinstance(outcome, Paused):
            await links.complete_all()
            return outcome
        if work.task_id is not None and await _park_task(exchange, outcome):
            answers = []
            continue
        prompts = _prompts(exchange, outcome)
        answers = [Answer(prompt, _ACCEPT) for prompt in await links.accepted_among(prompts)]
        answered = {answer.prompt.key for answer in answers}
        if unanswered := [prompt for prompt in prompts if prompt.key not in answered]:
            work.step = "round" if work.task_id is None else "task"
            return exchange.ask_round(unanswered, answers)
        if monotonic() - began > limits.input_seconds:
            raise Unanswered(
                "The page that the server asked for was not completed within limits.input_seconds"
            )
        await asyncio.sleep(RETRY_PAUSES.seconds(retries := retries + 1))


async def _report_progress(exchange: Exchange, task: Task) -> None:
    """A client may give up on a call that reports none, however healthy the task is."""
    work = exchange.work
    if work.progress:
        work.progress, params = work.progress.ticked()
        if task.message and "progress_message" in exchange.session.features:
            params |= fields(message=task.message)
        await exchange.call.emit_progress(encode_notification("notifications/progress", params))


async def _park_task(exchange: Exchange, paused: Paused) -> bool:
    """Leave the task to `ask`, if that takes its questions. The call, sent again, then finds it there."""
    work, call = exchange.work, exchange.call
    request = Request(call.method, work.params, exchange.meta, call.caller)
    if is_parked := await exchange.side.upstream.park_task(request, work, paused.requests):
        work.task_id, work.task_keys, work.state = None, (), UNSET
    return is_parked


def _prompts(exchange: Exchange, paused: Paused) -> list[Prompt]:
    try:
        return exchange.prompts(paused.requests)
    except Unanswered as problem:
        advice = advice_on_round(exchange.side.ask, exchange.meta, paused.requests)
        raise Unanswered(problem.cause.words, problem.cause.remedy, problem.cause.quoted + advice) from None


class _OpenedLinks:
    """The links that the person has agreed to open. Each is called complete when the server moves on."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._fresh_since: dict[str, float] = {}

    async def complete_all(self) -> None:
        if self._exchange.work.opened_urls:
            await self.accepted_among([])

    async def accepted_among(self, prompts: list[Prompt]) -> list[Prompt]:
        """The prompts that ask for an opened page again, each with the URL that the person saw.

        Every other opened page is announced as complete.
        """
        opened = self._exchange.work.opened_urls
        urls = [prompt.question.url for prompt in prompts]
        self._fresh_since = {url: self._fresh_since.get(url, monotonic()) for url in urls if url}
        awaited = [self._opened_url(prompt) for prompt in prompts]
        for url in opened.keys() - set(awaited):
            params = fields(elicitationId=opened.pop(url))
            await self._exchange.call.emit(encode_notification("notifications/elicitation/complete", params))
        return [
            replace(prompt, question=replace(prompt.question, url=url))
            for prompt, url in zip(prompts, awaited, strict=True)
            if url
        ]

    def _opened_url(self, prompt: Prompt) -> str | None:
        work, url = self._exchange.work, prompt.question.url
        if url is None or url in work.opened_urls:
            return url
        earlier = work.opened_keys.get(prompt.key, "")
        is_fresh = monotonic() - self._fresh_since[url] < SETTLED_SECONDS
        return earlier if earlier in work.opened_urls and is_fresh and is_same_page(url, earlier) else None
