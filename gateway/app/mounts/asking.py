"""How a mount uses `ask`: whom it may serve, and the way of modern clients through it."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from gateway.ask.capabilities import advised
from gateway.background import Usage
from gateway.protocol.envelope import LISTEN
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import AskSettings, Settings
from gateway.upstream.seam import Notify, Request, Upstream

log = logging.getLogger("eragate")


def warn_of_unreachable_links(mounts: Iterable[Settings]) -> None:
    linking = next((settings for settings in mounts if settings.ask.mode == "link"), None)
    if linking and not linking.http.public_url and linking.listen.host in ("0.0.0.0", "::"):
        log.warning("The links to questions will name %s: set http.public_url", linking.listen.host)


class ModernWay(NamedTuple):
    """A server as 2026-07-28 clients reach it. `upstream` is its stack, inside `ask` if that is on."""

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
