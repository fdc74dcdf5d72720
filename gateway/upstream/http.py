"""A modern server over Streamable HTTP: one POST a request (2026-07-28, basic/transports/streamable-http)."""

from itertools import count

from aiohttp import ClientResponse

from gateway.large_messages import read_message
from gateway.protocol.envelope import ACKNOWLEDGED, LISTEN, MODERN_VERSION, PROTOCOL_VERSION, RAW_VERSION
from gateway.protocol.errors import RpcError
from gateway.protocol.headers import (
    EVENT_STREAM,
    JSON,
    METHOD_HEADER,
    NAME_HEADER,
    NAMED_BY,
    VERSION_HEADER,
    encode_value,
)
from gateway.protocol.jsonrpc import Response, field
from gateway.protocol.reading import Malformed, decode
from gateway.settings.models import Limits
from gateway.upstream.connection import Connection, no_response_fault
from gateway.upstream.rejections import without_secrets
from gateway.upstream.replies import ReplyReader, arrived_body, is_event_stream
from gateway.upstream.seam import Notify, Request
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.wire import add_trace_headers, encode_outgoing, is_response_to, read_incoming

_USUAL_HEADERS = {"Content-Type": JSON, "Accept": f"{JSON}, {EVENT_STREAM}", VERSION_HEADER: MODERN_VERSION}


class HttpUpstream:
    """Sends each request to a modern server as one POST."""

    def __init__(self, connection: Connection, limits: Limits) -> None:
        self.connection = connection
        self._limit = limits.message_bytes
        self._server_seconds = limits.server_seconds
        self._ids = count(1)

    async def send(self, request: Request, notify: Notify) -> Response:
        try:
            headers = self._headers(request)
        except RpcError as problem:
            return Response(error=problem.error, status=400)
        id = next(self._ids)
        async with SilenceLimit(self._server_seconds) as silence:
            reply = await self.connection.send("POST", headers, encode_outgoing(request, id))
            if (body := arrived_body(reply, self._limit)) is not None:
                return await _response_in(reply, id, body)
            with self.connection.reading(reply):
                events = ReplyReader(reply, self._limit, silence, account=request.caller.account)
                if is_event_stream(reply):
                    return await _follow_stream(events, reply, id, request, notify, silence)
                return await _response_in(reply, id, (await anext(events)).data)

    async def close(self) -> None:
        await self.connection.close()

    def _headers(self, request: Request) -> dict[str, str]:
        headers = self.connection.headers_for(request.caller)
        headers |= _USUAL_HEADERS
        if request.meta.get(PROTOCOL_VERSION) != RAW_VERSION:
            version = field(request.meta, PROTOCOL_VERSION, str)
            headers[VERSION_HEADER] = encode_value(version or MODERN_VERSION)
        if key := NAMED_BY.get(request.method):
            headers[METHOD_HEADER] = request.method  # A known method needs no encoding.
            if (name := field(request.params, key, str)) is not None:
                headers[NAME_HEADER] = encode_value(name)
        else:
            headers[METHOD_HEADER] = encode_value(request.method)
        if request.param_headers:
            headers.update(request.param_headers)
        add_trace_headers(headers, request.meta)
        return headers


async def _response_in(reply: ClientResponse, id: int, body: bytes) -> Response:
    try:
        message = await read_message(decode, body)
    except Malformed as problem:
        raise no_response_fault(reply, _unreadable(problem, id) or "no JSON-RPC response") from None
    if not is_response_to(message, id):
        raise no_response_fault(reply)
    message = without_secrets(message)
    return Response(message.result, message.error, reply.status)


async def _follow_stream(
    events: ReplyReader,
    reply: ClientResponse,
    id: int,
    request: Request,
    notify: Notify,
    silence: SilenceLimit,
) -> Response:
    ending = "a stream that ended before its response"
    async for event in events:
        if event.name == "endpoint":  # The stream of an HTTP+SSE server, which never ends.
            raise no_response_fault(reply, "the endpoint event of HTTP+SSE")
        if event.name != "message" or not event.data:
            continue
        try:
            message = await read_message(decode, event.data)
        except Malformed as problem:
            ending = (
                _unreadable(problem, id)
                or "a stream that held something other than JSON-RPC, and no response"
            )
            continue
        if is_response_to(message, id):
            message = without_secrets(message)
            return Response(message.result, message.error, reply.status)
        item = read_incoming(request, message) if message.method is not None else None
        if isinstance(item, Response):
            return Response(item.result, item.error, reply.status)
        if item:
            if item.method == ACKNOWLEDGED and request.method == LISTEN:
                silence.lift()
            await notify(item)
    raise no_response_fault(reply, ending)


def _unreadable(problem: Malformed, id: int) -> str | None:
    """Why a message cannot be used, if it is recognisably the response."""
    return f"no JSON-RPC response that can be read ({problem})" if problem.answers == id else None
