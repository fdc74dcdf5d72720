"""LEGACY: an old server as an `Upstream`."""

import asyncio
from contextlib import ExitStack

from adapters.legacy.lift import shapes
from adapters.legacy.lift.call import LiftedCall
from adapters.legacy.lift.parked import (
    BadHandle,
    ClientRetry,
    ParkedCalls,
    RetryForwarder,
    SignalRouter,
    address_in,
    fingerprint_of,
)
from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.lift.session import LiftedSession
from adapters.legacy.servers.link import SessionLost, own_request
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.settings import LegacyLimits
from gateway.background import Usage
from gateway.protocol.envelope import ACKNOWLEDGED, LIST_CHANGES, LIST_KEYS, LISTEN, MRTR_METHODS, UPDATED
from gateway.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import (
    NULL,
    Fields,
    Message,
    Notification,
    Response,
    field,
    fields,
    load,
    required,
)
from gateway.upstream.listens import ListenFilter
from gateway.upstream.rounds import HELD_PREFIX
from gateway.upstream.seam import Notify, NotSent, Request

_METHODS = frozenset({*MRTR_METHODS, *LIST_KEYS, shapes.DISCOVER, "completion/complete"})
"""The methods that are lifted. Any other could change a session that later requests share."""


def has_handle(params: Fields) -> bool:
    """Whether this is the retry of a lifted call."""
    state = load(params.get("requestState", NULL))
    return isinstance(state, str) and state.startswith(HELD_PREFIX)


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
        answers = field(request.params, "inputResponses", dict[str, Fields]) or {}
        retry = ClientRetry(handle, fingerprint_of(request), answers, request.meta)
        if address_in(handle) == self._parked.address:
            return await self._parked.resume(retry, request.caller, notify)
        return await self._forwarder.forward(retry, notify)


class LiftedListen:
    """One listen. It ends with its session, so that the client listens again and catches up."""

    _session: LiftedSession

    def __init__(self, request: Request, pool: SessionPool, limits: LegacyLimits) -> None:
        self._request = request
        self._pool = pool
        self._limits = limits
        self._methods: set[str] = set()
        self._uris: list[str] = []
        self._waiting: dict[tuple[str, str], Notification] = {}
        """A notice that repeats one which the client has yet to read takes its place."""
        self._changed = asyncio.Event()
        self._is_over = False

    async def run(self, notify: Notify) -> Response:
        wanted = required(self._request.params, "notifications", ListenFilter)
        if len(wanted.resourceSubscriptions or ()) > (most := self._limits.session_subscriptions):
            raise RpcError(
                INVALID_PARAMS, f"More resources than limits.session_subscriptions ({most})", remedy="limit"
            )
        with self._pool.lend(self._request) as self._session, ExitStack() as held:
            await self._session.until_open()
            held.enter_context(self._pool.watching(self._session, self._take_notice))
            try:
                accepted = await self._subscribe(wanted, held)
            except SessionLost as loss:
                self._pool.lose(self._session)
                raise NotSent(loss.reason) from None
            await notify(Notification(ACKNOWLEDGED, fields(notifications=accepted)))
            while not self._is_over:
                await self._changed.wait()
                self._changed.clear()
                while self._waiting:
                    await notify(self._waiting.pop(next(iter(self._waiting))))
        return Response(fields(resultType="complete"))

    async def _subscribe(self, wanted: ListenFilter, held: ExitStack) -> ListenFilter:
        session, accepted = self._session, ListenFilter()
        for kind, method in LIST_CHANGES.items():
            offered = session.offered.get(kind.removesuffix("ListChanged"), {})
            if getattr(wanted, kind) and offered.get("listChanged"):
                setattr(accepted, kind, True)
                self._methods.add(method)
        if session.offered.get("resources", {}).get("subscribe"):
            for uri in dict.fromkeys(wanted.resourceSubscriptions or ()):
                session.subscriptions[uri] += 1
                held.callback(session.unsubscribe, uri)
                self._uris.append(uri)
                subscribe = own_request("resources/subscribe", fields(uri=uri))
                if (await session.request(self._request.caller, subscribe)).error:
                    self._uris.pop()
        accepted.resourceSubscriptions = self._uris or None
        return accepted

    def _take_notice(self, session: LiftedSession, message: Message | None) -> None:
        if message is None:
            self._is_over |= session is self._session
        elif (key := self._key_of(session, message)) is None:
            return
        elif len(self._waiting) < self._limits.replay_events:
            self._waiting[key] = Notification(key[0], message.params or {})
        else:
            self._is_over = True
        self._changed.set()

    def _key_of(self, session: LiftedSession, message: Message) -> tuple[str, str] | None:
        """None for a notice that this listen did not ask for."""
        if message.method in self._methods:
            return message.method, ""
        if message.method == UPDATED and session is self._session:
            uri = str(load((message.params or {}).get("uri", NULL)))
            # An update may name a part of the resource, but not a neighbour with a longer name.
            if any(
                uri == it or uri.startswith((it.rstrip("/") + "/", it + "#", it + "?")) for it in self._uris
            ):
                return UPDATED, uri
        return None
