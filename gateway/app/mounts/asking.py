"""The way of modern clients through a mount."""

from typing import NamedTuple

from gateway.ask.capabilities import advised
from gateway.background import Usage
from gateway.protocol.envelope import LISTEN
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import AskSettings
from gateway.upstream.seam import Notify, Request, Upstream


class ModernWay(NamedTuple):
    """A server as 2026-07-28 clients reach it. `upstream` is its stack, inside `ask`."""

    usage: Usage
    listened_to: Upstream
    upstream: Upstream
    ask: AskSettings

    async def send(self, request: Request, notify: Notify) -> Response:
        if request.method == LISTEN:
            return await self.listened_to.send(request, notify)
        with self.usage:
            response = await self.upstream.send(request, notify)
        if response.error is None:
            return response
        return Response(None, advised(self.ask, response.error), response.status)
