"""A modern server with all that goes in front of it: catalog, then cache, then retry."""

from gateway.protocol.envelope import LIST_CHANGES, LISTEN, UPDATED
from gateway.protocol.jsonrpc import Notification
from gateway.settings.models import Limits
from gateway.upstream.cache import RESOURCE_LISTS, ResultCache
from gateway.upstream.catalog import ToolCatalog
from gateway.upstream.listens import SharedListens
from gateway.upstream.retry import Retry
from gateway.upstream.seam import Caller, Notify, Request, Sending, Upstream

_OUTDATES = {
    LIST_CHANGES["promptsListChanged"]: ("prompts/list",),
    LIST_CHANGES["resourcesListChanged"]: RESOURCE_LISTS,
    # An update may name a part of what was read, so it outdates every read.
    UPDATED: ("resources/read",),
}


class Stack:
    """A modern server behind its tool catalog, cache and retries, with its shared listen streams."""

    def __init__(self, server: Upstream, limits: Limits, verified: bool, mirrors_params: bool) -> None:
        self._retry = Retry(server, limits)
        self._cache = ResultCache(self._retry, limits, verified)
        self.proofs = self._cache.proofs
        self.catalog = ToolCatalog(self._cache, self._retry, limits.list_pages, mirrors_params)
        self.listens = SharedListens(self, self._invalidate, limits)

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.method == LISTEN:
            notify = self._invalidating(request.caller, notify)
        return self.catalog.send(request, notify)

    def stop_retrying(self) -> None:
        """Stop repeating failed requests, for a server that is not expected back once it is down."""
        self._retry.stop()

    async def close(self) -> None:
        """End the listens and the background work. The server is left to whoever opened it."""
        await self.listens.close()
        await self.catalog.close()
        await self.proofs.close()

    def _invalidating(self, caller: Caller, notify: Notify) -> Notify:
        async def invalidate_first(notification: Notification) -> None:
            self._invalidate(caller, notification.method)
            await notify(notification)

        return invalidate_first

    def _invalidate(self, caller: Caller, change: str) -> None:
        if change == LIST_CHANGES["toolsListChanged"]:
            self.catalog.invalidate(caller)
        self._cache.invalidate(caller, _OUTDATES.get(change, ()))
