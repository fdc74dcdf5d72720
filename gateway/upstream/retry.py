"""Retries of reads, and of requests that never left. A tool call that may have arrived is not repeated."""

import time

from gateway.backoff import Backoff
from gateway.protocol.envelope import LIST_KEYS, LISTEN, MRTR_FIELDS
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import Limits
from gateway.upstream.seam import Notify, NotSent, Request, Upstream, UpstreamFault
from gateway.upstream.wire import TooLarge

BACKOFF = Backoff(first_seconds=0.2, longest_seconds=15)

_READS = frozenset(
    {*LIST_KEYS, "server/discover", "resources/read", "prompts/get", "completion/complete", "tasks/get"}
)
_PASSING_STATUSES = frozenset({None, 200, 408, 429, 500, 502, 503, 504})
"""The HTTP statuses of faults that may pass. A fault with status 200 is a stream that ended early."""


def pause_after(failures: int, fault: BaseException | None) -> float:
    """Seconds until the next attempt: the back-off, on top of any `Retry-After`."""
    asked = fault.retry_after if isinstance(fault, UpstreamFault) else None
    return (asked or 0) + BACKOFF.seconds(failures)


class Retry:
    """Wraps a server, and sends a failed request again where that cannot repeat an effect."""

    def __init__(self, server: Upstream, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True

    async def send(self, request: Request, notify: Notify) -> Response:
        began = time.monotonic()
        try:
            return await self._server.send(request, notify)
        except UpstreamFault as fault:
            if self._is_stopped or not _may_repeat(request, fault):
                raise
            first = fault
        return await self._repeat(request, notify, first, began + self._limits.retry_seconds)

    async def _repeat(self, request: Request, notify: Notify, first: UpstreamFault, until: float) -> Response:
        """tenacity takes a sixth of a whole call's time, so it is entered only after a failure."""
        import tenacity

        def wait(state: tenacity.RetryCallState) -> float:
            return pause_after(state.attempt_number, state.outcome.exception() if state.outcome else None)

        stop: tenacity.stop.stop_base = tenacity.stop_before_delay(until - time.monotonic())
        # A person's answer is worth the whole time: a server's restart takes longer than a few attempts.
        if "inputResponses" not in request.params:
            stop |= tenacity.stop_after_attempt(self._limits.attempts)
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda problem: _may_repeat(request, problem)),
            wait=wait,
            stop=stop,
            reraise=True,
        ):
            with attempt:
                if attempt.retry_state.attempt_number == 1:
                    raise first
                response = await self._server.send(request, notify)
        return response


def _may_repeat(request: Request, problem: BaseException) -> bool:
    # Whoever listens must learn of every break, to catch up after it.
    if not isinstance(problem, UpstreamFault) or request.method == LISTEN:
        return False
    if isinstance(problem, NotSent):
        return problem.status is None
    return (
        request.method in _READS
        and problem.status in _PASSING_STATUSES
        and not isinstance(problem, TooLarge)
        and not any(name in request.params for name in MRTR_FIELDS)
    )
