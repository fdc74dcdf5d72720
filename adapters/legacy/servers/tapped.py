"""LEGACY: what the taps see of the wire to an old server."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from adapters.legacy.servers.link import Deliver, Link, ServerSession
from gateway.front.tapped import awaiting
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Message, Response, field, raw
from gateway.telemetry.taps import Crossing, ServerEnd, running_call
from gateway.upstream.seam import Caller


class TappedLink:
    """A `Link` that shows the running call's taps what passes."""

    def __init__(self, link: Link, url: str | None) -> None:
        self._link = link
        self._url = url

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        if (call := running_call.get()) is None:
            return await self._link.open(caller, initialize)
        sent = Crossing(call, True, initialize, ServerEnd(self._url, None), is_request=True).show()
        with awaiting(sent):
            response, remote = await self._link.open(caller, _with_context(initialize, sent.context))
        sent.server = self._end_of(remote)
        sent.end(response)
        return response, remote

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        if (call := running_call.get()) is None:
            return await self._link.request(remote, caller, request, deliver, can_ask)

        async def show(message: Message) -> None:
            Crossing(call, False, message, sent.server, during=sent).show()
            await deliver(message)

        sent = Crossing(call, True, request, self._end_of(remote), is_request=True).show()
        with awaiting(sent):
            request = _with_context(request, sent.context)
            response = await self._link.request(remote, caller, request, show, can_ask)
        sent.end(response)
        return response

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        if call := running_call.get():
            Crossing(call, True, message, self._end_of(remote)).show()
        await self._link.tell(remote, caller, message)

    def _end_of(self, remote: ServerSession) -> ServerEnd:
        return ServerEnd(self._url, remote.protocol, remote.id)


def _with_context(request: Message, context: Fields) -> Message:
    params = request.params or {}
    with suppress(RpcError):  # A `_meta` that is no object is for the server to refuse.
        if context:
            meta = (field(params, "_meta", Fields) or {}) | context
            return replace(request, params={**params, "_meta": raw(meta)})
    return request
