"""Tools by name, in the pages of `tools/list` that each authorization context last saw."""

import asyncio
import logging
import math
import time
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.bounds import LIST_VALUES, has_more_values
from gateway.protocol.errors import RpcError
from gateway.protocol.headers import InvalidAnnotation, Mirrors, find_mirrors
from gateway.protocol.jsonrpc import Fields, TooManyValues, open_as, raw, required
from gateway.protocol.rounds import next_cursor
from gateway.settings.models import MIB
from gateway.upstream.seam import Context, NotSent

log = logging.getLogger("eragate")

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
        if mirrors_params and "inputSchema" in tool.definition:
            try:
                tool.mirrors = find_mirrors(tool.definition["inputSchema"])
            except InvalidAnnotation as problem:
                log.warning("The tool %r is left out of the list: %s", name, problem)
                return False
        self.tools.setdefault(name, tool)
        return True


class ToolIndex:
    """The pages that one context last saw, however old they are.

    Invalidation replaces an index, so a list that was already on its way fills only the old one.
    """

    __slots__ = ("fetch", "listed_at", "pages", "serial")

    def __init__(self, serial: int) -> None:
        self.serial = serial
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


class ToolIndexes:
    """The indexes of one server. Past the limits, those that were unused for longest are dropped."""

    def __init__(self, max_pages: int, mirrors_params: bool) -> None:
        self.last_serial = 0
        self._max_pages = max_pages
        self._mirrors_params = mirrors_params
        self._indexes: OrderedDict[Context, ToolIndex] = OrderedDict()
        self._pages: weakref.WeakValueDictionary[bytes, ToolPage] = weakref.WeakValueDictionary()

    def of(self, context: Context) -> ToolIndex:
        if index := self._indexes.get(context):
            self._indexes.move_to_end(context)
            return index
        if len(self._indexes) >= INDEX_CONTEXTS:
            self._indexes.popitem(last=False)
        self.last_serial += 1
        return self._indexes.setdefault(context, ToolIndex(self.last_serial))

    def drop(self, context: Context) -> None:
        self._indexes.pop(context, None)

    def is_newer(self, context: Context, serial: int) -> bool:
        """Whether the context's index was begun after `last_serial` had that value."""
        return context in self._indexes and self._indexes[context].serial > serial

    def record(self, index: ToolIndex, params: Fields, result: Fields) -> ToolPage | None:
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
