"""What one side lists, for each credential: the names of its tools, prompts and resources."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from msgspec import Raw
from msgspec.structs import replace

from gateway.background import BackgroundTasks
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import Fields, field, open_as, required
from gateway.protocol.rounds import pages
from gateway.upstream.catalog import RELIST_SECONDS
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Context, Request, Upstream, UpstreamFault, context_of, ignore, lasting

PATIENCE_SECONDS = 5
"""How long a request waits for a side that it can do without."""
FRESH_SECONDS = 60
REMEMBERED = 4096
RESOURCES, TEMPLATES = "resources/list", "resources/templates/list"

Entries = dict[str, Raw]
"""A whole list, by name. That of `server/discover` is the server's capabilities."""


@dataclass(slots=True)
class _Known:
    names: frozenset[str] | None = None
    asked_at: float = float("-inf")
    asking: asyncio.Task[None] | None = None


class Listings:
    """The lists of one side. A list that cannot be fetched keeps its last names, so it moves no call."""

    def __init__(self, server: Upstream, most_pages: int) -> None:
        self._server = server
        self._most_pages = most_pages
        self._known: OrderedDict[tuple[str, Context], _Known] = OrderedDict()
        self._doubted_at = float("-inf")
        self._asking = BackgroundTasks()

    async def fetch(self, method: str, request: Request) -> Entries:
        """Ask the server, as the request's caller. Raises `UpstreamFault` or `RpcError`."""
        known = self._known_for(method, request)
        # Without its session, a client's lists need no session of their own at an old server.
        caller, meta = replace(request.caller, session=""), lasting(request.meta)

        async def fetch_page(cursor: Fields) -> Fields:
            response = await self._server.send(Request(method, cursor, meta, caller, {}), ignore)
            if response.error and response.error.code != METHOD_NOT_FOUND and cursor.get("cursor") != _EMPTY:
                raise ServerRefusal(response.error)
            return response.result or {}

        entries: Entries = {}
        async for page in pages(fetch_page, self._most_pages):
            entries |= _entries_in(method, page)
        known.names, known.asked_at = frozenset(entries), monotonic()
        return entries

    async def names(self, method: str, request: Request, wanted: str = "") -> frozenset[str] | None:
        """The names in a list, or None. Only a first request waits, or one for a name that it lacks."""
        known = self._known_for(method, request)
        if known.asking is None:
            age = monotonic() - known.asked_at
            is_doubted = known.asked_at < self._doubted_at or wanted not in (known.names or (wanted,))
            if age < (RELIST_SECONDS if is_doubted else FRESH_SECONDS):
                return known.names
            known.asking = self._asking.spawn(self._refresh(known, method, request))
        if known.asked_at == float("-inf") or wanted not in (known.names or (wanted,)):
            await asyncio.wait([known.asking])
        return known.names

    def doubt(self) -> None:
        """A call has met an unknown tool, so the lists may be out of date."""
        self._doubted_at = monotonic()

    def stop(self) -> None:
        self._asking.cancel()

    async def _refresh(self, known: _Known, method: str, request: Request) -> None:
        try:
            with suppress(UpstreamFault, RpcError, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self.fetch(method, request)
        finally:
            known.asked_at, known.asking = monotonic(), None

    def _known_for(self, method: str, request: Request) -> _Known:
        key = method, context_of(request.caller)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = _Known()
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        return known


_EMPTY = Raw(b'""')
"""Some servers write an empty cursor for none, and then refuse it."""


def _entries_in(method: str, page: Fields) -> Entries:
    if method == DISCOVER:
        return field(page, "capabilities", Fields) or {}
    key = {RESOURCES: "uri", TEMPLATES: "uriTemplate"}.get(method, "name")
    listed = field(page, LIST_KEYS[method], list[Raw]) or []
    entries = {}
    for entry in listed:
        with suppress(RpcError, ValueError):  # No call could name such an entry.
            entries[required(open_as(entry, Fields), key, str)] = entry
    return entries
