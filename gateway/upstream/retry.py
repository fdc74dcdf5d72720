"""Retries of reads, and of requests that never left. A tool call that may have arrived is not repeated."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gateway.backoff import Backoff
from gateway.protocol.envelope import LIST_KEYS, LISTEN, MRTR_FIELDS
from gateway.settings.models import Limits
from gateway.upstream.seam import Notify, NotSent, Request, Sending, Upstream, UpstreamFault
from gateway.upstream.wire import TooLarge

T = TypeVar("T")

BACKOFF = Backoff(first_seconds=0.2, longest_seconds=15)

_READS = frozenset(
    {*LIST_KEYS, "server/discover", "resources/read", "prompts/get", "completion/complete", "tasks/get"}
)
_PASSING_STATUSES = frozenset({None, 200, 408, 429, 500, 502, 503, 504})
"""The HTTP statuses of faults that may pass. A fault with status 200 is a stream that ended early."""


def pause_after(failures: int, fault: BaseException | None) -> float:
    """Seconds until the next attempt: the back-off, on top of any `Retry-After`."""
    return _asked_pause(fault) + BACKOFF.seconds(failures)


def carries_answers(request: Request) -> bool:
    """A person's answer is worth all of `retry_seconds`: a server's restart outlasts a few attempts."""
    return "inputResponses" in request.params


class Retry:
    """Wraps a server, and sends a failed request again where that cannot repeat an effect."""

    def __init__(self, server: Upstream, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True

    def send(self, request: Request, notify: Notify) -> Sending:
        return self.persist(request, lambda: self._server.send(request, notify))

    async def persist(self, request: Request, step: Callable[[], Awaitable[T]]) -> T:
        """Take a step on the request's behalf, and repeat it as often as the request itself may be."""
        until = time.monotonic() + self._limits.retry_seconds
        try:
            return await step()  # Bare, since tenacity would add a tenth to the cost of every call.
        except UpstreamFault as fault:
            if self._is_stopped or not self._has_another_try(request, fault, 1, until):
                raise
            await asyncio.sleep(_pause_within(until, 1, fault))
        return await self._repeat(request, step, until)

    async def _repeat(self, request: Request, step: Callable[[], Awaitable[T]], until: float) -> T:
        """The attempts after the first, which tenacity's count therefore lacks."""
        from tenacity import AsyncRetrying, RetryCallState

        def fault_in(state: RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        async for attempt in AsyncRetrying(
            retry=lambda state: self._has_another_try(
                request, fault_in(state), state.attempt_number + 1, until
            ),
            wait=lambda state: _pause_within(until, state.attempt_number + 1, fault_in(state)),
        ):
            with attempt:
                outcome = await step()
        return outcome

    def _has_another_try(
        self, request: Request, fault: BaseException | None, failures: int, until: float
    ) -> bool:
        has_attempts_left = failures < self._limits.attempts or carries_answers(request)
        is_in_time = time.monotonic() + _asked_pause(fault) < until
        return _may_repeat(request, fault) and has_attempts_left and is_in_time


def _pause_within(until: float, failures: int, fault: BaseException | None) -> float:
    return min(pause_after(failures, fault), until - time.monotonic())


def _asked_pause(fault: BaseException | None) -> float:
    return (fault.retry_after or 0) if isinstance(fault, UpstreamFault) else 0


def _may_repeat(request: Request, problem: BaseException | None) -> bool:
    # Whoever listens must learn of every break, to catch up after it.
    if not isinstance(problem, UpstreamFault) or request.method == LISTEN:
        return False
    if isinstance(problem, NotSent) and problem.status != 429:
        return problem.status is None
    return (
        request.method in _READS
        and problem.status in _PASSING_STATUSES
        and not isinstance(problem, TooLarge)
        and not any(name in request.params for name in MRTR_FIELDS)
    )
