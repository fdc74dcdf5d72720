"""The one way from an exception to what a client is told, and to the outcome and the cause in the log."""

import logging

from gateway.protocol.errors import INTERNAL_ERROR, RpcError, ServerRefusal, error
from gateway.protocol.jsonrpc import Response
from gateway.store.base import StoreError, StoreFull
from gateway.telemetry.causes import Failure, cause_of, first_clause
from gateway.telemetry.report import Outcome, outcome_of
from gateway.upstream.rejections import without_quote
from gateway.upstream.seam import Challenge, UpstreamFault

EXPECTED_FAILURES = (RpcError, UpstreamFault, StoreError)

DRAINED = "The gateway stopped at limits.drain_seconds"
SESSIONS_ADVICE = (
    "This caller has its share: end unused sessions, or they last for limits.session_idle_seconds"
)

log = logging.getLogger("eragate")


def explain(problem: Exception) -> tuple[Failure, Outcome]:
    """The client's response and the call's outcome. The caller must report them: see `is_reported`."""
    vars(problem)["is_reported"] = True
    if not isinstance(problem, EXPECTED_FAILURES):
        log.error("Unexpected failure in a call", exc_info=problem)
    response = response_for(problem)
    return response, "denied" if isinstance(problem, Challenge) else outcome_of(response)


def is_reported(problem: Exception) -> bool:
    """Whether `explain` has seen the failure. If so, a transport must not log it again as a refusal."""
    return "is_reported" in vars(problem)


def response_for(problem: Exception) -> Failure:
    """The error that a client gets. Its `status` is for modern clients: legacy ones always get HTTP 200."""
    match problem:
        case ServerRefusal():
            return Failure(error=problem.error, cause=cause_of(Response(error=problem.error)))
        case RpcError():
            return Failure(error=problem.error, cause=first_clause(str(problem)))
        case UpstreamFault():
            status, told = problem.status if problem.status in (429, 503) else 502, problem.as_error()
            # A denial's error may be the server's own.
            cause = without_quote(str(problem) if isinstance(problem, Challenge) else told.message)
            return Failure(error=told, status=status, cause=cause)
        case StoreFull(scarce="sessions"):
            return internal(f"{problem}. {SESSIONS_ADVICE}", 503)
        case StoreError():
            return internal(f"The gateway's session store failed: {problem}", 503)
    return internal("The gateway failed unexpectedly; its log has the cause", 500)


def cause_in(problem: Exception) -> str:
    return response_for(problem).cause


def internal(reason: str, status: int | None = None) -> Failure:
    """An internal error of the gateway's. `reason` is logged whole, so it must quote no peer's message."""
    return Failure(error=error(INTERNAL_ERROR, reason), status=status, cause=reason)
