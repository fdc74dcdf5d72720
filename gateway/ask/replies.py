"""What a client is told in place of its call's result."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Raw

from gateway.ask.browser import has_browser, has_terminal
from gateway.ask.record import ParkedCall
from gateway.protocol.errors import Error, RpcError, error
from gateway.protocol.faults import Cause
from gateway.protocol.jsonrpc import Response, field, fields, raw
from gateway.protocol.rounds import next_cursor
from gateway.telemetry.causes import Failure
from gateway.telemetry.report import WAITING_MARK

NOT_FINISHED = -31000
"""The error code for a prompt or a resource. It is ours, so it lies outside JSON-RPC's reserved range."""
QUESTION_TOOL, ANSWER_TOOL = "eragate_question", "eragate_answer"
NO_BROWSER = "eragate could not open a browser"
TICKET_PREFIX = "eragate-ask-ticket:"
_UNCACHEABLE = fields(ttlMs=0, cacheScope="private")


def subject(parked: ParkedCall) -> str:
    kind = {"tools/call": "tool", "prompts/get": "prompt"}.get(parked.method, "resource")
    return f"{kind} {parked.name}"


def repeat(parked: ParkedCall) -> str:
    if parked.method == "tools/call":
        return f"call {parked.name} again with the same arguments"
    return "make the same request again"


def said(text: str, **more: object) -> Response:
    return Response(fields(resultType="complete", content=[{"type": "text", "text": text}], **more))


def stopped(method: str, text: str, cause: Cause | None = None) -> Response:
    """Say why a call stopped. The log gets `cause`, which a text that quotes the client must have.

    Without `isError`, a client may check a result against `outputSchema`.
    """
    cause = cause or Cause(text, "answer")
    if method != "tools/call":
        return Failure(error=error(NOT_FINISHED, text), cause=cause)
    return Failure(said(text, isError=True).result, cause=cause)


def not_taken(method: str, words: str, quoted: str) -> Response:
    return stopped(method, words + quoted, Cause(words, "answer", quoted))


def closed(parked: ParkedCall, has_expired: bool = False) -> Response:
    stage = "expired" if has_expired else parked.stage
    cause = Cause(f"The call's question is no longer open ({stage})", "answer")
    if stage == "no_browser":
        cause = Cause(NO_BROWSER, "browser")
    return stopped(parked.method, why_closed(parked, has_expired), cause)


def waiting(method: str, text: str) -> Response:
    if (result := stopped(method, text).result) is None:
        return Response(error=Error(NOT_FINISHED, text, WAITING_MARK))
    return Response({**result, "_meta": WAITING_MARK})


def with_link(parked: ParkedCall, url: str, is_tied_to_session: bool) -> Response:
    caveat = (
        " If that brings a different link, this client opens a new session for each call, "
        "and needs a token to be known again."
    )
    return _waiting_for(
        parked,
        f". Show the user this link, and do not open it yourself:\n\n{url}\n\n"
        f"When they have answered there, {repeat(parked)}.{caveat * is_tied_to_session}",
    )


def in_browser(parked: ParkedCall, has_tab: bool) -> Response:
    if not has_tab:
        where = "that will open in their browser once they have answered the earlier ones"
    elif has_terminal() and not has_browser():
        where = "whose link is in the terminal where eragate runs"
    else:
        where = "that was opened in their browser"
    return _waiting_for(parked, f" {where}. Tell the user so, and {repeat(parked)}.")


def in_app(parked: ParkedCall) -> Response:
    show = f'call {QUESTION_TOOL} with the id "{parked.id}"'
    if parked.is_handed_over:
        return _waiting_for(
            parked, f". If they cannot see it, {show}. When they have answered, {repeat(parked)}."
        )
    return _waiting_for(parked, f". To show it to them, {show}. Then {repeat(parked)}.")


def with_tools(response: Response, definitions: Sequence[Raw]) -> Response:
    """Add tools to the last page of `tools/list`. The list depends on the client, so is private."""
    if response.result is None:
        return response
    result = response.result | fields(cacheScope="private")
    with suppress(RpcError):
        # Some servers write an empty cursor on their only page.
        if not next_cursor(result) and (tools := field(result, "tools", list[Raw])) is not None:
            others = [tool for tool in tools if tool not in definitions]  # The server may be another eragate.
            result["tools"] = raw([*others, *definitions])
    return Response(result, None, response.status)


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
    if parked.stage == "no_browser":
        return (
            f"The {subject(parked)} has a question for the user, and {NO_BROWSER}. "
            "Set the variable BROWSER for eragate, or start it with --ask link."
        )
    if parked.stage in ("collected", "finished"):
        how = {"done": "has the result", "failed": "failed", "unknown": "its outcome is unknown"}
        return (
            f"An identical call to the {subject(parked)} took the user's answer, "
            f"and {how.get(parked.outcome or '', 'may still be running')}. "
            "This one did nothing. Do not repeat it unless the user wants it done twice."
        )
    ended = f"its question {'expired' if has_expired else 'was withdrawn'}"
    advice = f"To ask anew, {repeat(parked)}."
    if parked.sent:
        advice = "It may have acted on the earlier answers, so check with the user before you repeat it."
    return f"The {subject(parked)} has not finished: {ended}. {advice}"


def no_such_question() -> Response:
    return stopped(
        "tools/call",
        "No question has that id. It may have expired, or ended with the session of a client that sends no "
        "token. If it was answered, its tool may have run: check with the user before you repeat the call.",
    )


def _waiting_for(parked: ParkedCall, rest: str) -> Response:
    """Later questions are numbered, or they would read as if the earlier answer had been lost."""
    which = "a question" if parked.number == 1 else f"a further question (number {parked.number})"
    return waiting(
        parked.method,
        f"The {subject(parked)} has not finished: it waits for the user to answer {which}{rest}",
    )
