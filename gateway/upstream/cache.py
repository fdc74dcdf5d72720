"""Results kept for as long, and shared as widely, as the server allows (2026-07-28, utilities/caching)."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import product
from typing import NamedTuple
from weakref import WeakValueDictionary

from gateway.protocol.envelope import CLIENT_INFO, LIST_KEYS, result_type
from gateway.protocol.errors import HEADER_MISMATCH, UNSUPPORTED_VERSION, RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, raw
from gateway.protocol.rounds import is_retry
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

MAX_TTL_SECONDS = 3600
ENTRY_OVERHEAD_BYTES = 1024

RESOURCE_LISTS = ("resources/list", "resources/templates/list")
_CACHEABLE = frozenset({*LIST_KEYS, "server/discover", "resources/read"})
_WRITES = frozenset({"tools/call", "tasks/get"})
"""After these methods, callers expect to read what they wrote. A task does its work between polls."""
_WRITTEN = ("resources/read", *RESOURCE_LISTS)
_NOT_IN_KEY = PER_REQUEST | {CLIENT_INFO}


class _Shelf:
    """What is invalidated together: one method's results in one context.

    Invalidation replaces a shelf. A result that was on its way may predate the change, and is not kept.
    """

    def __init__(self) -> None:
        self.keys: set[bytes] = set()


class _CachedResult(NamedTuple):
    """One cached response, with the time at which it stops being fresh."""

    response: Response
    expires: float
    size: int
    vouched_until: float
    """Until then it is served without a fresh proof of its caller's credential."""


class ResultCache:
    """Keeps what a server has answered while it is fresh, and drops it when it is outdated.

    Where only the server checks credentials, a hit hides a revocation. So a result that is more than a
    minute old is served only to a credential with a fresh proof, and a 401 drops all of a caller's results.
    """

    def __init__(self, server: Upstream, limits: Limits, verified: bool) -> None:
        self._server = server
        self._limit = limits.cache_bytes
        # If the gateway verifies nobody, only the server can say who may see even a public result.
        self._is_verified = verified
        self.proofs = Proofs()
        self._entries: OrderedDict[tuple[_Shelf, bytes], _CachedResult] = OrderedDict()
        self._shelves: WeakValueDictionary[tuple[Context | None, str], _Shelf] = WeakValueDictionary()
        """By context and method. A shelf lasts while an entry or a request in flight holds it."""
        self._size = 0
        self._has_seen_resources = False

    async def send(
        self, request: Request, notify: Notify, compact: Callable[[Fields], Fields] = lambda result: result
    ) -> Response:
        """Answer from the cache or the server. `compact` gives the form in which a result is kept."""
        method, caller = request.method, request.caller
        try:
            if method in _CACHEABLE and self._limit and not is_retry(request.params):
                response = await self._read_through(request, notify, compact)
            else:
                response = await self._server.send(request, notify)
        except Challenge as challenge:
            if challenge.status == 401 and not self._is_verified:
                self.proofs.forget(caller)
                self.invalidate(caller, _CACHEABLE)
            raise
        finally:
            if self._has_seen_resources and method in _WRITES:
                self.invalidate(caller, _WRITTEN)
        if response.error is None:
            return response
        if response.error.code == UNSUPPORTED_VERSION:
            self.invalidate(caller, ["server/discover"])
        elif response.error.code == HEADER_MISMATCH:
            self.invalidate(caller, ["tools/list"])
        elif method in LIST_KEYS and "cursor" in request.params:
            self.invalidate(caller, [method])  # The earlier pages hold a dead cursor.
        return response

    def invalidate(self, caller: Caller, methods: Collection[str]) -> None:
        for name in product(self._contexts(caller), methods):
            if shelf := self._shelves.pop(name, None):
                for key in list(shelf.keys):
                    self._drop(shelf, key)

    def _contexts(self, caller: Caller) -> tuple[Context | None, ...]:
        """The caller's own, and then None for the public context if it may use that."""
        return (context_of(caller), None) if self._is_verified else (context_of(caller),)

    async def _read_through(
        self, request: Request, notify: Notify, compact: Callable[[Fields], Fields]
    ) -> Response:
        names = [(context, request.method) for context in self._contexts(request.caller)]
        shelves = [self._shelves.setdefault(name, _Shelf()) for name in names]
        key = encode((request.params, [item for item in request.meta.items() if item[0] not in _NOT_IN_KEY]))
        if not request.fresh:
            for shelf in shelves:
                if hit := self._look_up(shelf, key, request.caller):
                    return hit
        may_be_revoked = request.caller.credential and not self._is_verified
        vouched_until = time.monotonic() + FRESH_SECONDS if may_be_revoked else math.inf
        self._has_seen_resources |= request.method in _WRITTEN
        response = await self._server.send(request, notify)
        if response.result is None:
            return response
        self.proofs.note_result(request)
        # An invalidation may have replaced the shelves meanwhile, and this result outdates theirs too.
        for shelf in filter(None, map(self._shelves.get, names)):
            self._drop(shelf, key)
        seconds, public = _hints(response.result)
        place = -1 if public else 0
        size = len(key) + sum(map(len, response.result.values())) + ENTRY_OVERHEAD_BYTES
        if seconds > 0 and size <= self._limit and self._shelves.get(names[place]) is shelves[place]:
            response = Response(compact(response.result), None, response.status)
            entry = _CachedResult(response, time.monotonic() + seconds, size, vouched_until)
            self._store(shelves[place], key, entry)
        return response

    def _look_up(self, shelf: _Shelf, key: bytes, caller: Caller) -> Response | None:
        if (entry := self._entries.get((shelf, key))) is None:
            return None
        now = time.monotonic()
        if now >= entry.expires:
            self._drop(shelf, key)
            return None
        if now >= entry.vouched_until and not self.proofs.is_fresh(caller):
            return None
        self._entries.move_to_end((shelf, key))
        aged = {**(entry.response.result or {}), "ttlMs": raw(int((entry.expires - now) * 1000))}
        return Response(aged, None, entry.response.status)

    def _store(self, shelf: _Shelf, key: bytes, entry: _CachedResult) -> None:
        self._entries[shelf, key] = entry
        shelf.keys.add(key)
        self._size += entry.size
        while self._size > self._limit:
            self._drop(*next(iter(self._entries)))

    def _drop(self, shelf: _Shelf, key: bytes) -> None:
        if entry := self._entries.pop((shelf, key), None):
            self._size -= entry.size
            shelf.keys.remove(key)


def _hints(result: Fields) -> tuple[float, bool]:
    """How many seconds a result stays fresh, and whether it is public."""
    try:
        if result_type(result) != "complete":
            return 0, False
        seconds = (field(result, "ttlMs", float) or 0) / 1000
        return min(seconds, MAX_TTL_SECONDS), field(result, "cacheScope", str) == "public"
    except RpcError:
        return 0, False
