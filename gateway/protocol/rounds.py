"""Results that call for another request: a round, a task, or a page of a list.

See 2026-07-28, basic/patterns/mrtr and server/utilities/pagination; and SEP-2663.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.bounds import OPENED_VALUES, ROUND_QUESTIONS, has_more_values
from gateway.protocol.envelope import MRTR_FIELDS, MRTR_METHODS, result_type
from gateway.protocol.errors import INTERNAL_ERROR, Error, RpcError
from gateway.protocol.jsonrpc import (
    NULL,
    Fields,
    Response,
    TooManyValues,
    field,
    fields,
    load,
    open_as,
    raw,
    required,
)

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
ROOTS = "roots/list"
ABLE_CLIENT: dict[str, Any] = {"roots": {}, "sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}
"""The capabilities of a client that can be asked anything."""
CAPABILITY_OF = {ELICIT: "elicitation", SAMPLE: "sampling", ROOTS: "roots"}
"""For each kind of input request, what a client must declare. Reports name the feature by the same word."""

USUAL_POLL_SECONDS = 1
_SHORTEST_POLL_SECONDS = 0.01
_encode_sorted = msgspec.json.Encoder(decimal_format="number", order="sorted").encode

FetchPage = Callable[[Fields], Awaitable[Fields]]
"""Given `{}` or a `cursor` to add to the params, the result of one list request."""


class Round(Struct):
    """An `input_required` result. It has input requests by their keys, or a state, or both."""

    requests: Fields
    state: Raw | None


class Task(Struct):
    """A server's task, as its creation or its last poll showed it."""

    id: str
    status: str
    poll_seconds: float
    message: str | None
    requests: Fields
    result: Fields | None
    error: Error | None


class InputRequest(Struct):
    """One entry of `inputRequests`, without the params that are null."""

    method: str
    params: Fields

    @property
    def mode(self) -> str | None:
        """An elicitation's mode. None for other requests."""
        return (field(self.params, "mode", str) or "form") if self.method == ELICIT else None


class UnusableResult(RpcError):
    """A server's result that is no result, round or task of its request."""

    def __init__(self, message: str, quoted: str = "") -> None:
        super().__init__(INTERNAL_ERROR, message, quoted=quoted)


def read_result(method: str, response: Response) -> Round | Task | None:
    """What keeps a call going. None if the response ends it. Raises `UnusableResult`."""
    if (result := response.result) is None:
        return None
    try:
        if (kind := result_type(result)) == "complete":
            return None
        requests = (field(result, "inputRequests", Fields) or {}) if kind == "input_required" else {}
    except RpcError as problem:
        raise UnusableResult("The server's result is malformed", f": {problem}") from None
    if kind == "task" and method == "tools/call":
        return read_task(result)
    if kind != "input_required" or method not in MRTR_METHODS:
        raise UnusableResult(f"The server answered {method} with the result type", f" {kind[:64]!r}")
    state = state_in(result)
    if not requests and state is None:
        raise UnusableResult("The server requires input, but gave no inputRequests or requestState")
    return Round(requests, state)


def read_task(task: Fields) -> Task:
    try:
        interval_ms = field(task, "pollIntervalMs", float)
        return Task(
            required(task, "taskId", str),
            required(task, "status", str),
            USUAL_POLL_SECONDS if interval_ms is None else max(interval_ms / 1000, _SHORTEST_POLL_SECONDS),
            field(task, "statusMessage", str),
            field(task, "inputRequests", Fields) or {},
            field(task, "result", Fields),
            field(task, "error", Error),
        )
    except RpcError as problem:
        raise UnusableResult("The server sent a malformed task", f": {problem}") from None


def read_input_request(entry: Raw) -> InputRequest:
    """Raises `RpcError`. The request is copied, since it outlives the message that brought it."""
    try:
        members = open_as(entry.copy(), Fields)
    except msgspec.ValidationError as problem:
        raise UnusableResult(str(problem)) from None
    # PHP and Lua write an empty object as `[]`.
    params = None if members.get("params") == Raw(b"[]") else field(members, "params", Fields)
    return InputRequest(
        required(members, "method", str), {name: it for name, it in (params or {}).items() if it != NULL}
    )


def why_too_large(requests: Fields) -> str | None:
    """Why the gateway will not open these input requests, if it will not."""
    if len(requests) > ROUND_QUESTIONS:
        return f"The server asked more questions at once than the gateway's limit of {ROUND_QUESTIONS}"
    if sum(map(len, requests.values())) > OPENED_VALUES and has_more_values(raw(requests), OPENED_VALUES):
        return str(TooManyValues("The server's round of questions"))
    return None


def state_in(source: Fields) -> Raw | None:
    """The `requestState` of a result or a retry. An empty string is a state like any other."""
    state = source.get("requestState", NULL)
    return None if state == NULL else state


def is_retry(params: Fields) -> bool:
    return not params.keys().isdisjoint(MRTR_FIELDS)


def first_params(params: Fields) -> Fields:
    """A retry's params as its call's first round had them."""
    return {name: value for name, value in params.items() if name not in MRTR_FIELDS}


def with_answers(params: Fields, state: Raw | None, answers: Fields) -> Fields:
    """The params of a retry. `answers` are those to the last round alone."""
    if answers:
        params = {**params, "inputResponses": raw(answers)}
    return params if state is None else {**params, "requestState": state}


def subject_of(method: str, params: Fields) -> str | None:
    """The tool, prompt or resource that a call is about."""
    return field(params, "uri" if method == "resources/read" else "name", str)


def fingerprint(method: str, params: Fields, *scope: Any) -> str:
    """A digest by which a repeated call is known, however its arguments are ordered and spelt.

    Stored questions are found by it, so it must stay as it is.
    """
    arguments = load(params.get("arguments", NULL)) or {}
    return sha256(_encode_sorted([*scope, method, subject_of(method, params), arguments])).hexdigest()


def next_cursor(page: Fields) -> str | None:
    """The page's `nextCursor`, or None on the last page. An empty cursor is a cursor like any other."""
    return field(page, "nextCursor", str)


async def pages(fetch: FetchPage, limit: int, first: Fields | None = None) -> AsyncIterator[Fields]:
    """At most `limit` pages, beginning with `first` if that is at hand.

    If the last of them still has a `next_cursor`, the list is incomplete. Some servers write an empty
    cursor on their last page and serve the first again for it, which ends the list.
    """
    page = start = await fetch({}) if first is None else first
    for _ in range(limit - 1):
        if (cursor := next_cursor(page)) is None:
            break
        following = await fetch(fields(cursor=cursor))
        if not cursor and following in (start, page):
            page = {name: value for name, value in page.items() if name != "nextCursor"}
            break
        yield page
        page = following
    yield page
