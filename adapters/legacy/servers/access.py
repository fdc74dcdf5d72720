"""LEGACY: the HTTP that a link needs: an upstream's pooled connections, and the events of their replies."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import ClientResponse

from gateway.quota import UNCOUNTED, Account
from gateway.settings.models import CannotRun, Limits, UpstreamSettings
from gateway.upstream.connection import Connection
from gateway.upstream.http import ReplyReader
from gateway.upstream.identity import RenewableToken
from gateway.upstream.seam import NotSent
from gateway.upstream.wire import SilenceLimit

log = logging.getLogger("eragate")


class HttpAccess(Connection):
    """Makes requests to one URL, and reads their replies."""

    def __init__(
        self,
        settings: UpstreamSettings,
        limits: Limits,
        verified: bool,
        sign_in: RenewableToken | None = None,
    ) -> None:
        super().__init__(settings, limits, verified, sign_in)
        self._made_from = settings, limits, verified
        self._message_bytes = limits.message_bytes

    def events(
        self, reply: ClientResponse, silence: SilenceLimit | None, account: Account = UNCOUNTED
    ) -> ReplyReader:
        """The events of a reply. A body that is no stream counts as one event."""
        return ReplyReader(reply, self._message_bytes, silence, account=account)

    @asynccontextmanager
    async def at(self, url: str) -> AsyncIterator["HttpAccess"]:
        """The same access to another URL of the server, for the length of a block."""
        try:
            access = self._beside(url)
        except CannotRun as problem:
            log.warning("%s", problem)
            raise NotSent("The gateway cannot read its credentials for the server", remedy="token") from None
        try:
            yield access
        finally:
            await access.close()

    def _beside(self, url: str) -> "HttpAccess":
        settings, limits, verified = self._made_from
        return HttpAccess(settings.model_copy(update={"url": url}), limits, verified, self.sign_in)
