"""LEGACY: the HTTP that a link needs. The gateway has it from a pool; `compare`, from a wire that counts."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from aiohttp import ClientResponse

from gateway.protocol import sse
from gateway.quota import UNCOUNTED, Account
from gateway.settings.models import CannotRun, Limits, UpstreamSettings
from gateway.upstream.connection import Connection
from gateway.upstream.identity import RenewableToken
from gateway.upstream.replies import ReplyReader
from gateway.upstream.seam import Caller, NotSent
from gateway.upstream.silence import SilenceLimit

log = logging.getLogger("eragate")


class HttpAccess(Protocol):
    """Makes requests to one URL, and reads their replies."""

    def headers_for(self, caller: Caller) -> dict[str, str]: ...

    def request(
        self, method: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AbstractAsyncContextManager[ClientResponse]: ...

    def events(
        self, reply: ClientResponse, silence: SilenceLimit | None, account: Account = UNCOUNTED
    ) -> AsyncIterator[sse.Event]:
        """The events of a reply. A body that is no stream counts as one event."""

    def at(self, url: str) -> AbstractAsyncContextManager["HttpAccess"]:
        """The same access to another URL of the server, for the length of a block."""

    async def close(self) -> None: ...


class PooledAccess(Connection):
    """An upstream's pooled connections, as an `HttpAccess`."""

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
        return ReplyReader(reply, self._message_bytes, silence, account=account)

    @asynccontextmanager
    async def at(self, url: str) -> AsyncIterator["PooledAccess"]:
        settings, limits, verified = self._made_from
        try:
            access = PooledAccess(settings.model_copy(update={"url": url}), limits, verified, self.sign_in)
        except CannotRun as problem:
            log.warning("%s", problem)
            raise NotSent("The gateway cannot read its credentials for the server", remedy="token") from None
        try:
            yield access
        finally:
            await access.close()
