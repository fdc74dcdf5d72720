"""LEGACY: `subscriptions/listen` from an old server's subscriptions and list changes."""

import asyncio
from contextlib import ExitStack

from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.lift.session import LiftedSession
from adapters.legacy.servers.link import SessionLost, own_request
from adapters.legacy.settings import LegacyLimits
from gateway.protocol.envelope import ACKNOWLEDGED
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import NULL, Message, Notification, Response, fields, load, required
from gateway.upstream.listen_stream import LIST_CHANGES, UPDATED, ListenFilter
from gateway.upstream.seam import Notify, NotSent, Request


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
