"""What HTTP and stdio have in common: a request going out, what comes back, and the limit on silence."""

import asyncio
import json
import re
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol.envelope import LISTEN, PROGRESS_TOKEN, TRACE_KEYS
from gateway.protocol.errors import Error, RpcError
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
from gateway.settings.secrets import SECRETS
from gateway.upstream.seam import OutcomeUnknown, Request

PROGRESS = "notifications/progress"
CANCELLED = "notifications/cancelled"
TRACE_BYTES = 8192
"""The most that W3C Baggage asks anyone to carry."""

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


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


def without_secrets(message: Message) -> Message:
    """A server's message. If it tells of a failure, the secrets that it quotes are taken out."""
    if not SECRETS.values:
        return message
    if error := message.error:
        data = _scrubbed(error.data) if isinstance(error.data, Raw) else error.data
        return replace(message, error=Error(error.code, SECRETS.scrub(error.message), data))
    if (result := message.result) and "isError" in result and bytes(result["isError"]) == b"true":
        return replace(message, result={name: _scrubbed(value) for name, value in result.items()})
    return message


def _scrubbed(value: Raw) -> Raw:
    if SECRETS.scrub(text := bytes(value).decode(errors="replace")) == text:
        return value
    return Raw(_JSON_STRING.sub(lambda it: json.dumps(SECRETS.scrub(json.loads(it[0]))), text).encode())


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


class SilenceLimit:
    """Ends its `async with` block with `OutcomeUnknown` once the server has been silent for too long."""

    __slots__ = ("_is_lifted", "_seconds", "_timeout")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(seconds)
        self._is_lifted = False

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, problem: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._timeout.__aexit__(kind, problem, traceback)
        except TimeoutError:
            reason = f"The server was silent for limits.server_seconds ({self._seconds:g})"
            raise OutcomeUnknown(reason, remedy="limit") from None

    def pause(self) -> None:
        """Stop counting until `restart`: time spent on a slow client is not the server's silence."""
        if not self._timeout.expired():
            self._timeout.reschedule(None)

    def restart(self) -> None:
        if not self._is_lifted and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds)

    def lift(self) -> None:
        """Stop counting for good, as for an acknowledged listen or a question to a person."""
        self._is_lifted = True
        self.pause()
