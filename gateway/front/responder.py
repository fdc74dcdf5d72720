"""The response to one request on `/mcp`, in either era: JSON, until something has to go out early."""

from collections.abc import Mapping, Sequence

from aiohttp import web

from gateway.front.connections import connection_of
from gateway.front.failures import internal
from gateway.front.http import EventStream, whole_response
from gateway.protocol import sse
from gateway.protocol.headers import EVENT_STREAM, JSON
from gateway.protocol.jsonrpc import encode_response
from gateway.protocol.reading import Malformed, ends
from gateway.quota import SMALL_BYTES, Account

Outgoing = tuple[str | None, bytes]
"""An event id, if the message can be replayed, and the message. An empty message only marks a place."""


def within_budget(response: bytes, account: Account) -> bytes:
    """Count a large response in the budget until the running task ends. With no room, give an error."""
    if len(response) < SMALL_BYTES or account.hold().fits(len(response)):
        return response
    return error_in_place_of(response, account)


def error_in_place_of(response: bytes, account: Account) -> bytes:
    """What a client gets for a response that has no room in `limits.buffer_bytes`."""
    reason = f"{account.budget.refusal}; the call was run, but its result was dropped"
    return encode_response(Malformed(0, "").within(ends(response)).answers, internal(reason, remedy="limit"))


class Responder:
    """Writes messages to one HTTP client, which has `seconds` to take each. Writing never raises."""

    __slots__ = ("_request", "_seconds", "_stream", "_takes_json")

    def __init__(self, request: web.Request, takes_json: bool, seconds: float) -> None:
        self._request = request
        self._takes_json = takes_json
        self._seconds = seconds
        self._stream: EventStream | None = None

    @property
    def is_streaming(self) -> bool:
        """Whether the event stream has begun, so that the status and the headers have gone out."""
        return self._stream is not None

    async def write(self, frames: bytes, last: bool = False) -> web.StreamResponse:
        """Send on the event stream, which begins if it has not."""
        self._stream = self._stream or EventStream(self._request, self._seconds)
        await self._stream.write(frames, last)
        return self._stream.response

    async def end(
        self, response: Outgoing | None, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> web.StreamResponse:
        """Send the last message, if there is one, and give what the request's handler must return."""
        if response and len(response[1]) >= SMALL_BYTES:
            connection = connection_of(self._request)
            response = response[0], within_budget(response[1], connection.account)
            connection.keep_until_sent(connection.account.hold())
        if self._stream is None and response and (self._takes_json or status != 200):
            return whole_response(response[1], JSON, status, headers, self._seconds)
        frames = self.frames([response] if response else [])
        if self._stream is None:
            return whole_response(frames, EVENT_STREAM, status, headers, self._seconds)
        return await self.write(frames, last=True)

    def frames(self, messages: Sequence[Outgoing]) -> bytes:
        return b"".join(sse.frame(data, id) for id, data in messages)
