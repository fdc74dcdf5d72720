"""How a mount uses `ask`: whom it may serve, and the way of modern clients through it."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from gateway.app.mounts.server import Server
from gateway.ask.advice import advised
from gateway.protocol.envelope import LISTEN
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import AskSettings, Settings
from gateway.upstream.seam import Notify, Request, Upstream

if TYPE_CHECKING:
    from adapters.legacy.app.server import LiftedServer

log = logging.getLogger("eragate")


def warn_of_unreachable_links(mounts: Iterable[Settings]) -> None:
    linking = next((settings for settings in mounts if settings.ask.mode == "link"), None)
    if linking and not linking.http.public_url and linking.listen.host in ("0.0.0.0", "::"):
        log.warning("The links to questions will name %s: set http.public_url", linking.listen.host)


class ModernWay(NamedTuple):
    """A server as 2026-07-28 clients reach it. `upstream` is its stack, inside `ask` if that is on."""

    server: "Server | LiftedServer"
    upstream: Upstream
    ask: AskSettings

    async def send(self, request: Request, notify: Notify) -> Response:
        if request.method == LISTEN:
            return await self.server.send(request, notify)
        with self.server.usage:
            response = await self.upstream.send(request, notify)
        if response.error is None:
            return response
        return Response(None, advised(self.ask, response.error), response.status)
