"""LEGACY: how a call's failure is told to its client, where that differs from the modern way."""

from gateway.front.failures import explain, internal, response_for
from gateway.protocol.jsonrpc import fields
from gateway.telemetry.causes import Failure, first_clause
from gateway.telemetry.report import Outcome


class Unanswered(Exception):
    """A call needs input that its client cannot or did not give."""


def unanswered(method: str, reason: str) -> Failure:
    """A failure as its client gets it. A tool's is a result, for the model (2025-11-25, server/tools)."""
    if method == "tools/call":
        failure = Failure(fields(content=[{"type": "text", "text": reason}], isError=True))
    else:
        failure = internal(reason)
    failure.cause = first_clause(reason)
    return failure


def response_for_call(method: str, problem: Exception) -> Failure:
    return unanswered(method, str(problem)) if isinstance(problem, Unanswered) else response_for(problem)


def explain_call(method: str, problem: Exception) -> tuple[Failure, Outcome]:
    if isinstance(problem, Unanswered):
        return unanswered(method, str(problem)), "unanswered"
    return explain(problem)
