"""A server's tools by name, and the `Mcp-Param-*` headers that follow from their definitions."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.background import BackgroundTasks
from gateway.protocol.bounds import LIST_VALUES, has_more_values
from gateway.protocol.errors import HEADER_MISMATCH, RpcError
from gateway.protocol.headers import InvalidAnnotation, Mirrors, check_mirrored, find_mirrors, mirror
from gateway.protocol.jsonrpc import NULL, Fields, Response, TooManyValues, open_as, raw, required
from gateway.protocol.rounds import next_cursor, pages
from gateway.settings.models import MIB
from gateway.upstream.cache import ResultCache
from gateway.upstream.retry import Retry, carries_answers
from gateway.upstream.seam import (
    Caller,
    Context,
    Notify,
    NotSent,
    Request,
    Sending,
    UpstreamFault,
    context_of,
    ignore,
    lasting,
)

log = logging.getLogger("eragate")

RELIST_SECONDS = 2
"""For this long after a whole list, a name that was not in it is taken not to exist."""
INDEX_BYTES = 64 * MIB
INDEX_CONTEXTS = 20_000


class ListedTool(Struct):
    """A tool's definition as the server listed it, and the arguments that it wants in headers too."""

    definition: Fields
    mirrors: Mirrors = {}
    memo: dict[str, Any] = {}
    """Facts that other modules derive from the definition, kept for as long as it is."""


class ToolPage:
    """The only copy of one page of tools. Cached results and indexes point to it, whoever they are for."""

    def __init__(self, listed: bytes, mirrors_params: bool) -> None:
        if has_more_values(listed, LIST_VALUES):
            raise TooManyValues("The server's page of tools", LIST_VALUES)
        self.listed = Raw(listed)
        self.tools: dict[str, ListedTool] = {}
        entries = open_as(listed, list[Raw], "The server's page of tools")
        valid = [entry for entry in entries if self._admit(entry, mirrors_params)]
        self.without_invalid = raw(valid) if len(valid) < len(entries) else None

    def _admit(self, entry: Raw, mirrors_params: bool) -> bool:
        try:
            tool = ListedTool(open_as(entry, Fields))
            name = required(tool.definition, "name", str)
        except (msgspec.ValidationError, RpcError):
            return True  # Nobody can call a tool that has no name, so it needs no headers.
        try:
            tool.mirrors = find_mirrors(tool.definition.get("inputSchema", NULL))
        except InvalidAnnotation as problem:
            if mirrors_params:  # Otherwise clients drop the tool, and send no header for it.
                log.warning("The tool %r is left out of the list: %s", name, problem)
                return False
        self.tools.setdefault(name, tool)
        return True


class ToolIndex:
    """The pages that one context last saw, however old they are.

    Invalidation replaces an index, so a list that was already on its way fills only the old one.
    """

    __slots__ = ("fetch", "listed_at", "pages")

    def __init__(self) -> None:
        self.pages: dict[bytes | None, ToolPage] = {}
        """The pages by cursor, newest last: a server may issue new cursors each time."""
        self.listed_at = -math.inf
        """When the list was last seen whole."""
        self.fetch: asyncio.Task[NotSent | None] | None = None

    def get(self, name: str) -> ListedTool | None:
        for page in reversed(self.pages.values()):
            if tool := page.tools.get(name):
                return tool
        return None


class ToolCatalog:
    """Indexes the tool lists that pass, lists the tools itself if need be, and sees to the headers of calls.

    An index lasts until it is invalidated, even with `limits.cache_bytes = 0`: every call needs its tool's
    definition. Past the limits, the indexes that were unused for longest are dropped.
    """

    def __init__(self, cache: ResultCache, retry: Retry, max_pages: int, mirrors_params: bool) -> None:
        self._cache = cache
        self._retry = retry
        self._max_pages = max_pages
        self._mirrors_params = mirrors_params
        """Whether the server sees headers. If not, the gateway checks a client's in its place."""
        self._indexes: OrderedDict[Context, ToolIndex] = OrderedDict()
        self._pages: WeakValueDictionary[bytes, ToolPage] = WeakValueDictionary()
        self._fetches = BackgroundTasks()

    def send(self, request: Request, notify: Notify) -> Sending:
        if request.method == "tools/list":
            return self._list(self._index_of(request.caller), request, notify)
        if request.method == "tools/call":
            if self._mirrors_params and request.param_headers is None:
                return self._call_with_headers(request, notify)
            if not self._mirrors_params and request.param_headers is not None:
                return self._call_if_headers_agree(request, notify)
        return self._cache.send(request, notify)

    async def find(self, name: str, meta: Fields, caller: Caller) -> ListedTool | None:
        """The tool, or None if the server does not list it. Raises `NotSent` if the server is unreachable."""
        index = self._index_of(caller)
        return index.get(name) or await self._find_missing(index, name, meta, caller)

    def invalidate(self, caller: Caller) -> None:
        self._cache.invalidate(caller, ["tools/list"])
        self._indexes.pop(context_of(caller), None)

    async def close(self) -> None:
        await self._fetches.close()

    async def _call_with_headers(self, request: Request, notify: Notify, may_repeat: bool = True) -> Response:
        index, params, sent = self._index_of(request.caller), request.params, request
        try:
            name = required(params, "name", str)
            tool = index.get(name) or await self._find_for_call(index, name, request)
            if tool and tool.mirrors and "arguments" in params:
                arguments, headers = mirror(params["arguments"], tool.mirrors)
                sent = replace(request, params={**params, "arguments": arguments}, param_headers=headers)
        except RpcError as problem:
            return Response(error=problem.error)
        response = await self._cache.send(sent, notify)
        if response.error is None or response.error.code != HEADER_MISMATCH:
            return response
        # Calls that fail together share the new index that the first of them begins.
        if self._index_of(request.caller) is index:
            self.invalidate(request.caller)
        # A server checks headers first, so the tool has not run.
        return await self._call_with_headers(request, notify, may_repeat=False) if may_repeat else response

    async def _call_if_headers_agree(self, request: Request, notify: Notify) -> Response:
        try:
            try:
                request = await self._checked(request)
            except RpcError:
                self.invalidate(request.caller)  # The client may know a newer list than ours.
                request = await self._checked(request)
        except RpcError as problem:
            return Response(error=problem.error, status=400)
        return await self._cache.send(request, notify)

    async def _checked(self, request: Request) -> Request:
        params = request.params
        tool = await self.find(required(params, "name", str), request.meta, request.caller)
        if tool is None or not tool.mirrors:
            return request
        arguments = check_mirrored(params.get("arguments", NULL), tool.mirrors, request.param_headers or {})
        return (
            replace(request, params={**params, "arguments": arguments}) if "arguments" in params else request
        )

    async def _list(self, index: ToolIndex, request: Request, notify: Notify) -> Response:
        def compact(result: Fields) -> Fields:
            """The result with the page's own bytes, so that it no longer pins the message that it came in."""
            if (page := self._record(index, request.params, result)) is None:
                return result
            return {name: page.listed if name == "tools" else value.copy() for name, value in result.items()}

        response = await self._cache.send(request, notify, compact)
        page = self._record(index, request.params, result := response.result or {})
        if page and page.without_invalid is not None and request.param_headers is None:
            return Response({**result, "tools": page.without_invalid}, None, response.status)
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
            response = await self._list(index, Request("tools/list", params, meta, caller), ignore)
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

    def _index_of(self, caller: Caller) -> ToolIndex:
        if index := self._indexes.get(context := context_of(caller)):
            self._indexes.move_to_end(context)
            return index
        if len(self._indexes) >= INDEX_CONTEXTS:
            self._indexes.popitem(last=False)
        return self._indexes.setdefault(context, ToolIndex())

    def _record(self, index: ToolIndex, params: Fields, result: Fields) -> ToolPage | None:
        """Put the result of one `tools/list` in the index. None if it holds no list of tools."""
        if "tools" not in result:
            return None
        cursor = bytes(params.get("cursor", b"null"))
        place = None if cursor == b"null" else cursor
        page = index.pages.get(place)
        if page is None or (page.listed is not result["tools"] and page.listed != result["tools"]):
            try:
                page = self._page(bytes(result["tools"]))
            except msgspec.ValidationError:
                return None
            if place is None:
                index.pages, index.listed_at = {}, -math.inf
        index.pages.pop(place, None)
        index.pages[place] = page
        if len(index.pages) > self._max_pages:
            del index.pages[next(iter(index.pages))]
        if place is None and _is_last(result):
            index.pages, index.listed_at = {None: page}, time.monotonic()
        return page

    def _page(self, listed: bytes) -> ToolPage:
        if page := self._pages.get(listed):
            return page
        page = self._pages[listed] = ToolPage(listed, self._mirrors_params)
        # A page leaves `_pages` with the last index that holds it.
        while len(self._indexes) > 1 and sum(map(len, self._pages)) > INDEX_BYTES:
            for _ in range(len(self._indexes) // 8 or 1):
                self._indexes.popitem(last=False)
        return page


def _is_last(result: Fields) -> bool:
    with suppress(RpcError):
        return next_cursor(result) is None
    return True
