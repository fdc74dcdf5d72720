"""Finding a tool's definition, and the `Mcp-Param-*` headers that follow from it."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

import msgspec

from gateway.background import BackgroundTasks
from gateway.protocol.errors import HEADER_MISMATCH, RpcError
from gateway.protocol.headers import mirror
from gateway.protocol.jsonrpc import Fields, Response, required
from gateway.protocol.rounds import next_cursor, pages
from gateway.upstream.cache import ResultCache
from gateway.upstream.retry import Retry, carries_answers
from gateway.upstream.seam import Caller, Notify, NotSent, Request, Sending, UpstreamFault, ignore, lasting
from gateway.upstream.tool_index import ListedTool, ToolIndex

log = logging.getLogger("eragate")

RELIST_SECONDS = 2
"""For this long after a whole list, a name that was not in it is taken not to exist."""


class ToolCatalog:
    """Finds tools in the cache, listing them if need be, and gives the gateway's calls their headers."""

    def __init__(self, cache: ResultCache, retry: Retry, max_pages: int, mirrors_params: bool) -> None:
        self._cache = cache
        self._retry = retry
        self._max_pages = max_pages
        self._mirrors_params = mirrors_params
        self._fetches = BackgroundTasks()

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.method == "tools/call" and request.param_headers is None and self._mirrors_params:
            return self._call(request, notify)
        return self._cache.send(request, notify)

    async def find(self, name: str, meta: Fields, caller: Caller) -> ListedTool | None:
        """The tool, or None if the server does not list it. Raises `NotSent` if the server is unreachable."""
        index = self._cache.tool_index(caller)
        return index.get(name) or await self._find_missing(index, name, meta, caller)

    def invalidate(self, caller: Caller) -> None:
        self._cache.invalidate(caller, ["tools/list"])

    async def close(self) -> None:
        await self._fetches.close()

    async def _call(self, request: Request, notify: Notify, may_repeat: bool = True) -> Response:
        index, params, sent = self._cache.tool_index(request.caller), request.params, request
        try:
            name = required(params, "name", str)
            tool = index.get(name) or await self._find_for_call(index, name, request)
            if tool and tool.mirrors and "arguments" in params:
                arguments, headers = mirror(params["arguments"], tool.mirrors)
                params = {**params, "arguments": arguments}
                sent = msgspec.structs.replace(request, params=params, param_headers=headers)
        except RpcError as problem:
            return Response(error=problem.error)
        response = await self._cache.send(sent, notify)
        if response.error is not None and response.error.code == HEADER_MISMATCH and may_repeat:
            # The cache has dropped the list. A server checks headers first, so the tool has not run.
            return await self._call(request, notify, may_repeat=False)
        return response

    async def _find_for_call(self, index: ToolIndex, name: str, request: Request) -> ListedTool | None:
        """A process that has restarted under a prompt has no list yet, and its server may be down too."""
        find = partial(self._find_missing, index, name, request.meta, request.caller)
        return await (self._retry.persist(request, find) if carries_answers(request) else find())

    async def _find_missing(
        self, index: ToolIndex, name: str, meta: Fields, caller: Caller
    ) -> ListedTool | None:
        if index.fetch is None:
            if time.monotonic() - index.listed_at < RELIST_SECONDS:
                return None
            index.fetch = self._fetches.spawn(self._fetch(index, lasting(meta), caller))
        fetch = index.fetch
        await asyncio.wait([fetch])  # `await fetch` would cancel it for all waiters when one is cancelled.
        if fault := NotSent("The gateway is shutting down") if fetch.cancelled() else fetch.result():
            raise NotSent.because_of(fault)
        return index.get(name)

    async def _fetch(self, index: ToolIndex, meta: Fields, caller: Caller) -> NotSent | None:
        """Fill the index with every page. Returns the fault if the server cannot be reached."""

        async def fetch_page(params: Fields) -> Fields:
            response = await self._cache.send(Request("tools/list", params, meta, caller), ignore, index)
            return response.result or {}

        try:
            with suppress(RpcError):  # A cursor that is no string ends the list.
                async for page in pages(fetch_page, self._max_pages):
                    is_whole = next_cursor(page) is None
                if not is_whole:
                    log.warning("The tool list has more pages than limits.list_pages (%d)", self._max_pages)
        except UpstreamFault as fault:
            # A server that will not list may still take the call, or refuse it in its own words.
            if isinstance(fault, NotSent) and fault.status is None:
                return fault
        finally:
            index.fetch = None
        index.listed_at = time.monotonic()
        return None
