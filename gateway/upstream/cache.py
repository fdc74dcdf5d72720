"""Results kept for as long, and shared as widely, as the server allows (2026-07-28, utilities/caching)."""

import math
import time
from collections import OrderedDict
from collections.abc import Collection

from msgspec import Struct

from gateway.protocol.envelope import CLIENT_INFO, LIST_KEYS, MRTR_FIELDS, result_type
from gateway.protocol.errors import HEADER_MISMATCH, UNSUPPORTED_VERSION, RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, raw
from gateway.settings.models import Limits
from gateway.upstream.proofs import FRESH_SECONDS, Proofs
from gateway.upstream.seam import (
    PER_REQUEST,
    Caller,
    Challenge,
    Context,
    Notify,
    Request,
    Upstream,
    context_of,
)
from gateway.upstream.tool_index import ToolIndex, ToolIndexes, ToolPage

MAX_TTL_SECONDS = 3600
AGE_STEP_SECONDS = 10
ENTRY_OVERHEAD_BYTES = 1024

RESOURCE_LISTS = ("resources/list", "resources/templates/list")
_CACHEABLE = frozenset({*LIST_KEYS, "server/discover", "resources/read"})
_WRITES = frozenset({"tools/call", "tasks/get"})
"""After these methods, callers expect to read what they wrote. A task does its work between polls."""
_WRITTEN = ("resources/read", *RESOURCE_LISTS)
_NOT_IN_KEY = PER_REQUEST | {CLIENT_INFO}

Shelf = tuple[Context | None, str]
"""What is invalidated together: one method's results in one context. None is the public context."""


class _CachedResult(Struct, gc=False):
    """One cached response, with the time at which it stops being fresh."""

    response: Response
    expires: float
    size: int
    vouched_until: float
    """Until then it is served without a fresh proof of its caller's credential."""
    aged_until: float = 0
    """Until then the response's `ttlMs` promises no more than remains, so hits can share one object."""


class ResultCache:
    """Keeps what a server has answered, and drops it when it is outdated.

    A result is served again only while it is fresh. Tool lists are also indexed, and an index lasts until
    it is invalidated, even with `limits.cache_bytes = 0`: every call needs its tool's definition.

    Where only the server checks credentials, a hit hides a revocation. So a result that is more than a
    minute old is served only to a credential with a fresh proof, and a 401 drops all of a caller's results.
    """

    def __init__(self, server: Upstream, limits: Limits, verified: bool, mirrors_params: bool) -> None:
        self._server = server
        self._limit = limits.cache_bytes
        self._tools = ToolIndexes(limits.list_pages, mirrors_params)
        # If the gateway verifies nobody, only the server can say who may see even a public result.
        self._is_verified = verified
        self.proofs = Proofs()
        self._entries: OrderedDict[tuple[Shelf, bytes], _CachedResult] = OrderedDict()
        self._shelves: dict[Shelf, set[bytes]] = {}
        self._awaited: dict[Shelf, set[object]] = {}
        """A ticket for each request in flight. Invalidation voids it: its result may predate the change."""
        self._size = 0
        self._has_seen_resources = False

    async def send(self, request: Request, notify: Notify, index: ToolIndex | None = None) -> Response:
        """Answer from the cache or the server. A tool list goes into `index`, by default the caller's."""
        method, serial = request.method, self._tools.last_serial
        if method == "tools/list" and index is None:
            index = self.tool_index(request.caller)
        try:
            if method in _CACHEABLE and self._limit and request.params.keys().isdisjoint(MRTR_FIELDS):
                response = await self._read_through(request, notify, index)
            else:
                response = await self._server.send(request, notify)
        except Challenge as challenge:
            if challenge.status == 401 and not self._is_verified:
                self.proofs.forget(request.caller)
                self._drop_results(request.caller, _CACHEABLE)
            raise
        finally:
            if self._has_seen_resources and method in _WRITES:
                self._drop_results(request.caller, _WRITTEN)
        if response.error is not None:
            self._learn_from_error(request, response.error.code, serial)
        elif index and response.result:
            page = self._tools.record(index, request.params, response.result)
            if page and page.without_invalid is not None and request.param_headers is None:
                return Response({**response.result, "tools": page.without_invalid}, None, response.status)
        return response

    def tool_index(self, caller: Caller) -> ToolIndex:
        return self._tools.of(context_of(caller))

    def invalidate(self, caller: Caller, methods: Collection[str]) -> None:
        self._drop_results(caller, methods)
        if "tools/list" in methods:
            self._tools.drop(context_of(caller))

    def _learn_from_error(self, request: Request, code: int, serial: int) -> None:
        if code == UNSUPPORTED_VERSION:
            self.invalidate(request.caller, ["server/discover"])
        elif code == HEADER_MISMATCH:
            # Calls that fail together share the new index that the first of them begins.
            if self._tools.is_newer(context_of(request.caller), serial):
                self._drop_results(request.caller, ["tools/list"])
            else:
                self.invalidate(request.caller, ["tools/list"])
        elif request.method in LIST_KEYS and "cursor" in request.params:
            # The earlier pages hold a dead cursor, but the tools on them are still good.
            self._drop_results(request.caller, [request.method])

    def _drop_results(self, caller: Caller, methods: Collection[str]) -> None:
        for context in self._contexts(caller):
            for method in methods:
                shelf = context, method
                self._awaited.pop(shelf, None)
                if shelf in self._shelves:
                    for key in list(self._shelves[shelf]):
                        self._drop(shelf, key)

    def _contexts(self, caller: Caller) -> tuple[Context | None, ...]:
        return (context_of(caller), None) if self._is_verified else (context_of(caller),)

    async def _read_through(self, request: Request, notify: Notify, index: ToolIndex | None) -> Response:
        shelves = [(context, request.method) for context in self._contexts(request.caller)]
        key = encode((request.params, [item for item in request.meta.items() if item[0] not in _NOT_IN_KEY]))
        if not request.fresh:
            for shelf in shelves:
                if hit := self._look_up(shelf, key, request.caller):
                    return hit
        ticket = object()
        may_be_revoked = request.caller.credential and not self._is_verified
        vouched_until = time.monotonic() + FRESH_SECONDS if may_be_revoked else math.inf
        self._has_seen_resources |= request.method in _WRITTEN
        for shelf in shelves:
            self._awaited.setdefault(shelf, set()).add(ticket)
        try:
            response = await self._server.send(request, notify)
        finally:
            valid = [shelf for shelf in shelves if self._redeem(shelf, ticket)]
        if response.result is not None:
            self.proofs.note_result(request)
            seconds, public = _hints(response.result)
            for shelf in shelves:
                self._drop(shelf, key)
            shelf = shelves[-1] if public else shelves[0]
            if seconds > 0 and shelf in valid:
                size = len(key) + sum(map(len, response.result.values())) + ENTRY_OVERHEAD_BYTES
                if index and (page := self._tools.record(index, request.params, response.result)):
                    response = Response(_sharing(response.result, page), None, response.status)
                self._store(
                    shelf, key, _CachedResult(response, time.monotonic() + seconds, size, vouched_until)
                )
        return response

    def _look_up(self, shelf: Shelf, key: bytes, caller: Caller) -> Response | None:
        if (entry := self._entries.get((shelf, key))) is None:
            return None
        now = time.monotonic()
        remaining = entry.expires - now
        if remaining <= 0:
            self._drop(shelf, key)
            return None
        if now >= entry.vouched_until and not self.proofs.is_fresh(caller):
            return None
        self._entries.move_to_end((shelf, key))
        if now >= entry.aged_until:
            step = min(remaining / 10, AGE_STEP_SECONDS)
            aged = {**(entry.response.result or {}), "ttlMs": raw(int((remaining - step) * 1000))}
            entry.response, entry.aged_until = Response(aged, None, entry.response.status), now + step
        return entry.response

    def _redeem(self, shelf: Shelf, ticket: object) -> bool:
        tickets = self._awaited.get(shelf)
        if tickets is None or ticket not in tickets:
            return False
        tickets.remove(ticket)
        if not tickets:
            del self._awaited[shelf]
        return True

    def _store(self, shelf: Shelf, key: bytes, entry: _CachedResult) -> None:
        if entry.size > self._limit:
            return
        self._entries[shelf, key] = entry
        self._shelves.setdefault(shelf, set()).add(key)
        self._size += entry.size
        while self._size > self._limit:
            self._drop(*next(iter(self._entries)))

    def _drop(self, shelf: Shelf, key: bytes) -> None:
        if entry := self._entries.pop((shelf, key), None):
            self._size -= entry.size
            self._shelves[shelf].remove(key)
            if not self._shelves[shelf]:
                del self._shelves[shelf]


def _sharing(result: Fields, page: ToolPage) -> Fields:
    """The result with the page's own bytes, so that it no longer pins the message that it came in."""
    return {name: page.listed if name == "tools" else value.copy() for name, value in result.items()}


def _hints(result: Fields) -> tuple[float, bool]:
    """How many seconds a result stays fresh, and whether it is public."""
    try:
        if result_type(result) != "complete":
            return 0, False
        seconds = (field(result, "ttlMs", float) or 0) / 1000
        return min(seconds, MAX_TTL_SECONDS), field(result, "cacheScope", str) == "public"
    except RpcError:
        return 0, False
