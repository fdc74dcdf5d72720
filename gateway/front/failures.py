"""The one way from an exception to what a client is told, and to the outcome and the cause in the log."""

import logging

from msgspec.structs import replace

from gateway.protocol.errors import INTERNAL_ERROR, RpcError, ServerRefusal, error
from gateway.protocol.faults import Cause, Fault, Outcome, Remedy
from gateway.protocol.jsonrpc import Response, fields
from gateway.store.base import StoreError, StoreFull
from gateway.telemetry.causes import Failure, cause_of, identified
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import UNKNOWN_OUTCOME, OutcomeUnknown, UpstreamFault

EXPECTED_FAILURES = (RpcError, UpstreamFault, StoreError)
DRAINED = "The gateway stopped at limits.drain_seconds"
SESSIONS_ADVICE = "This caller has its share, and none of its sessions is idle: end some"

log = logging.getLogger("eragate")


def explain(problem: Exception, method: str = "") -> tuple[Failure, Outcome]:
    """The client's response and the call's outcome, which the caller must report."""
    response = response_for(problem, method)
    if not isinstance(problem, Fault):
        response.cause = identified(response.cause)
        log.error("Unexpected failure in a call (error id %s)", response.cause.id, exc_info=problem)
        return response, "failed"
    # The fault may be raised on, and become an answer elsewhere.
    problem.is_reported, problem.cause = True, identified(problem.cause)
    response.cause = replace(response.cause, id=problem.cause.id)
    return response, problem.outcome or outcome_of(response)


def response_for(problem: Exception, method: str = "") -> Failure:
    """The error that a client gets. Its `status` is for modern clients: legacy ones always get HTTP 200."""
    match problem:
        case ServerRefusal():
            return Failure(
                error=problem.error, cause=cause_of(Response(error=problem.error)) or problem.cause
            )
        case RpcError():
            return Failure(error=problem.error, cause=problem.cause)
        case UpstreamFault(cause=cause):
            if isinstance(problem, OutcomeUnknown):
                cause = replace(cause, words=cause.words + UNKNOWN_OUTCOME)
            status = problem.status if problem.status in (429, 503) else 502
            return Failure(error=problem.as_error(), status=status, cause=cause)
        case StoreFull(scarce="sessions"):
            return internal(f"{problem}. {SESSIONS_ADVICE}", 503, remedy="limit")
        case StoreError():
            return internal(
                f"The gateway's session store failed: {problem}", 503, remedy=problem.cause.remedy
            )
        case Fault():
            return for_model(method, problem.cause)
    return internal("The gateway failed unexpectedly; its log has the cause", 500)


def internal(reason: str, status: int | None = None, *, remedy: Remedy = "trace") -> Failure:
    """An internal error of the gateway's. `reason` is logged whole, so it must quote no peer's message."""
    return Failure(error=error(INTERNAL_ERROR, reason), status=status, cause=Cause(reason, remedy))


def for_model(method: str, cause: Cause) -> Failure:
    """A failure on which a model can act. A tool's is a result, which the model reads (server/tools)."""
    text = cause.words + cause.quoted
    if method != "tools/call":
        return Failure(error=error(INTERNAL_ERROR, text), cause=cause)
    return Failure(fields(content=[{"type": "text", "text": text}], isError=True), cause=cause)
