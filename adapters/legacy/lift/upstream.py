"""LEGACY: an old server as an `Upstream`."""

from adapters.legacy.lift import shapes
from adapters.legacy.lift.call import LiftedCall
from adapters.legacy.lift.forwarding import RetryForwarder, SignalRouter
from adapters.legacy.lift.listen import LiftedListen
from adapters.legacy.lift.parked import (
    HANDLE_PREFIX,
    BadHandle,
    ClientRetry,
    ParkedCalls,
    address_in,
    fingerprint_of,
)
from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.settings import LegacyLimits
from gateway.background import Usage
from gateway.protocol.envelope import LIST_KEYS, LISTEN, MRTR_METHODS
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Response, load, required
from gateway.upstream.seam import Notify, Request

_METHODS = frozenset({*MRTR_METHODS, *LIST_KEYS, shapes.DISCOVER, "completion/complete"})
"""The methods that are lifted. Any other could change a session that later requests share."""


def has_handle(params: Fields) -> bool:
    """Whether this is the retry of a lifted call."""
    state = load(params.get("requestState", NULL))
    return isinstance(state, str) and state.startswith(HANDLE_PREFIX)


class LiftedUpstream:
    """Answers modern requests from the sessions of a pool, which it owns.

    Unlike other upstreams it raises `RpcError` for what it refuses by itself, so that a meter around it
    holds none of that against the server.
    """

    def __init__(
        self,
        pool: SessionPool,
        roots: RootsFilter | None,
        limits: LegacyLimits,
        usage: Usage,
        router: SignalRouter,
    ) -> None:
        self._pool = pool
        self._roots = roots
        self._limits = limits
        self._parked = ParkedCalls(limits.input_seconds, usage)
        self._forwarder = RetryForwarder(self._parked, router, limits.store_seconds)

    async def send(self, request: Request, notify: Notify) -> Response:
        if request.method == LISTEN:
            return await LiftedListen(request, self._pool, self._limits).run(notify)
        if request.method not in _METHODS:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")
        is_call = request.method in MRTR_METHODS
        if is_call and request.params.get("requestState", NULL) != NULL:
            return await self._retry(request, notify)
        call = LiftedCall(request, notify, self._pool, self._roots, self._limits)
        if is_call and shapes.can_be_asked(shapes.declared(request.meta)):
            self._forwarder.accept_signals()
            return await self._parked.begin(call)
        return await call.run()

    async def close(self) -> None:
        await self._parked.close()
        await self._forwarder.close()
        await self._pool.close()

    async def _retry(self, request: Request, notify: Notify) -> Response:
        if not has_handle(request.params):
            raise BadHandle
        handle = required(request.params, "requestState", str)
        retry = ClientRetry(
            handle, fingerprint_of(request), shapes.read_answers(request.params), request.meta
        )
        if address_in(handle) == self._parked.address:
            return await self._parked.resume(retry, request.caller, notify)
        return await self._forwarder.forward(retry, notify)
