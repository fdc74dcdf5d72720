"""What a client is told in place of its call's result."""

from gateway.ask.record import ParkedCall
from gateway.protocol.errors import Error, error
from gateway.protocol.jsonrpc import Response, fields, raw
from gateway.telemetry.causes import NO_BROWSER
from gateway.telemetry.report import WAITING_MARK

NOT_FINISHED = -31000
"""The error code for a prompt or a resource. It is ours, so it lies outside JSON-RPC's reserved range."""
TICKET_PREFIX = "eragate-ask-ticket:"
_UNCACHEABLE = fields(ttlMs=0, cacheScope="private")


def subject(parked: ParkedCall) -> str:
    kind = {"tools/call": "tool", "prompts/get": "prompt"}.get(parked.method, "resource")
    return f"{kind} {parked.name}"


def repeat(parked: ParkedCall) -> str:
    if parked.method == "tools/call":
        return f"call {parked.name} again with the same arguments"
    return "make the same request again"


def stopped(method: str, text: str) -> Response:
    """Say why a call stopped. Without `isError`, a client may check a result against `outputSchema`."""
    if method != "tools/call":
        return Response(error=error(NOT_FINISHED, text))
    return Response(fields(resultType="complete", content=[{"type": "text", "text": text}], isError=True))


def waiting(method: str, text: str) -> Response:
    if (result := stopped(method, text).result) is None:
        return Response(error=Error(NOT_FINISHED, text, WAITING_MARK))
    return Response({**result, "_meta": WAITING_MARK})


def with_link(parked: ParkedCall, url: str) -> Response:
    return waiting(
        parked.method,
        f"The {subject(parked)} has not finished: it waits for the user to answer {_which(parked)}. "
        f"Show the user this link, and do not open it yourself:\n\n{url}\n\n"
        f"When they have answered there, {repeat(parked)}.",
    )


def in_browser(parked: ParkedCall) -> Response:
    where = "is open in their browser"
    if not parked.has_tab:
        where = "will open in their browser once they have answered the earlier ones"
    return waiting(
        parked.method,
        f"The {subject(parked)} has not finished: it waits for the user to answer {_which(parked)} "
        f"that {where}. "
        f"Tell the user so, and {repeat(parked)}.",
    )


def personal(method: str, response: Response) -> Response:
    """A collected result. Its client does not know that an answer went into it, and so might cache it."""
    result = response.result
    if result is None or not (method == "resources/read" or result.keys() & _UNCACHEABLE):
        return response
    return Response(result | _UNCACHEABLE, None, response.status)


def for_client(parked: ParkedCall) -> Response:
    result = fields(resultType="input_required", requestState=TICKET_PREFIX + parked.ticket)
    return Response(result | {"inputRequests": raw(parked.for_client)} if parked.for_client else result)


def why_closed(parked: ParkedCall, has_expired: bool = False) -> str:
    """Why a waiting call gets no answer: its question has ended, or an identical call collected it."""
    if has_expired or parked.stage == "withdrawn":
        how = "expired" if has_expired else "was withdrawn"
        return f"The {subject(parked)} has not finished: its question {how}. To ask anew, {repeat(parked)}."
    if parked.stage == "no_browser":
        return (
            f"The {subject(parked)} has a question for the user, and {NO_BROWSER}. "
            "Set the variable BROWSER for eragate, or start it with --ask link."
        )
    return (
        f"An identical call to the {subject(parked)} took the user's answer, and has the result. "
        "This one did nothing. Do not repeat it unless the user wants it done twice."
    )


def _which(parked: ParkedCall) -> str:
    """Later questions are numbered, or they would read as if the earlier answer had been lost."""
    return "a question" if parked.number == 1 else f"a further question (number {parked.number})"
