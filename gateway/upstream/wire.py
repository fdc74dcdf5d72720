"""What HTTP and stdio have in common when a request goes onto a wire and its notifications come back."""

from collections.abc import Mapping

from gateway.protocol.envelope import LISTEN, PROGRESS_TOKEN, TRACE_KEYS
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import (
    Fields,
    Message,
    Notification,
    Response,
    encode_request,
    field,
    fields,
    raw,
)
from gateway.upstream.seam import OutcomeUnknown, Request

PROGRESS = "notifications/progress"
CANCELLED = "notifications/cancelled"
TRACE_BYTES = 8192
"""The most that W3C Baggage asks anyone to carry."""


class TooLarge(OutcomeUnknown):
    """A server's message is past the size limit, so sending the request again would not help."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The server's message is larger than limits.message_bytes ({limit})", remedy="limit"
        )


def encode_outgoing(request: Request, id: int) -> bytes:
    """The request as bytes. Its id is its progress token too: two clients may choose the same token."""
    request.sent_id, meta = id, request.meta
    if PROGRESS_TOKEN in meta:
        meta = {**meta, PROGRESS_TOKEN: raw(id)}
    sent = request.caller.headers
    if "traceparent" in sent or "baggage" in sent:
        offered = {key: sent[key] for key in TRACE_KEYS if _fits_header(sent.get(key))}
        meta = fields(**_fill(_trace_in(meta), offered)) | meta
    return encode_request(id, request.method, {**request.params, "_meta": raw(meta)})


def add_trace_headers(headers: dict[str, str], meta: Fields) -> None:
    if "traceparent" in meta or "baggage" in meta:
        headers |= _fill(headers, _trace_in(meta))


def is_response_to(message: Message, id: object) -> bool:
    """Whether a message in the reply to one POST is its response.

    Any error is, since a server that refuses a request unread cannot know its id.
    """
    return message.method is None and (message.id == id or message.error is not None)


def read_incoming(request: Request, message: Message) -> Notification | Response | None:
    """What a message from the server means to the request that it belongs to, if anything."""
    if message.method is None:
        return Response(message.result, message.error)
    if isinstance(message.id, int | float | str):
        return None  # A modern server must not send requests.
    params = message.params or {}
    if message.method == PROGRESS:
        token = request.meta.get(PROGRESS_TOKEN)
        return None if token is None else Notification(PROGRESS, {**params, PROGRESS_TOKEN: token})
    if message.method == CANCELLED:
        # basic/patterns/cancellation ends a listen this way; basic/patterns/subscriptions, with a result.
        return Response(fields(resultType="complete")) if request.method == LISTEN else None
    return Notification(message.method, params)


def _fill(present: Mapping[str, str], offered: dict[str, str]) -> dict[str, str]:
    """The trace values that one form lacks and the other has. A tracestate stays with its traceparent."""
    parent = offered.get("traceparent")
    if present.get("traceparent", parent) != parent:
        offered.pop("tracestate", None)
    return {key: value for key, value in offered.items() if key not in present}


def _trace_in(meta: Fields) -> dict[str, str]:
    try:
        values = {key: field(meta, key, str) for key in TRACE_KEYS}
    except RpcError:
        return {}
    return {key: value for key, value in values.items() if value and _fits_header(value)}


def _fits_header(value: str | None) -> bool:
    return value is not None and len(value) <= TRACE_BYTES and value.isascii() and value.isprintable()
