"""LEGACY: a session whose calls are routed: translated for the modern side, and relayed to the legacy one.

At the legacy side it has a session of its own, which its first call there opens. Relaying, unlike lifting,
keeps that session's state, lets its calls run side by side, and works from any replica.
"""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from msgspec.structs import replace

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.record import NeedsAnswers
from adapters.legacy.calls.stored import is_call_name
from adapters.legacy.relay import Relay
from adapters.legacy.sessions.own_stream import Feed, OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Session, envelope_of
from adapters.legacy.settings import with_legacy_keys
from adapters.legacy.translate.backend import Translate
from adapters.legacy.translate.rounds import Exchange, ModernSide
from gateway.app.mounts.mount import Mount
from gateway.background import Usage
from gateway.migration.router import ForLegacySide, Route, current_route
from gateway.protocol.envelope import LIST_CHANGES
from gateway.protocol.jsonrpc import Fields, Message, Response, encode_notification
from gateway.upstream.seam import Caller, Request, UpstreamFault


class Relays(Protocol):
    """A mount's ways to its legacy side."""

    opening: dict[str, asyncio.Task[None]]
    """By session id, the opening of its session there."""

    def present_relay(self) -> Relay: ...

    def relay_of(self, record: SessionRecord) -> Relay | None:
        """The relay to the session that was opened for this one, if there is one and its server is left."""


class Routed(Translate):
    """The backend of sessions on a mount's present modern server."""

    def __init__(
        self, name: str, side: ModernSide, usage: Usage, mount: Mount, relays: Relays, starts_on_legacy: bool
    ) -> None:
        super().__init__(name, side, usage, with_legacy_keys(mount.settings), is_removed=False)
        self._mount = mount
        self._relays = relays
        self._starts_on_legacy = starts_on_legacy

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        draft = replace(draft, is_on_legacy_side=self._starts_on_legacy)
        with _routing(draft):
            return await super().initialize(draft, params, caller)

    async def verify(self, caller: Caller, session: Session | None) -> None:
        if session is None:
            return await super().verify(caller, None)
        with _routing(session.record):
            return await super().verify(caller, session)

    async def serve(self, session: Session, call: Call) -> Response | NeedsAnswers:
        router = self._mount.sides.router
        if router is None or not (router.is_choosing or session.record.upstream_side):
            return await super().serve(session, call)
        with _routing(session.record) as route, suppress(ForLegacySide):
            route.is_under_way = call.claimed is not None
            return await super().serve(session, call)
        relay = await self._opened_relay(session, call.caller)
        call.note_relayed(relay.name)
        response = await relay.serve(session, call)
        router.note_legacy_response(call.tool, response)
        return response

    async def abandon(self, session: Session, call: Call) -> None:
        if call.work is None and (relay := self._relays.relay_of(session.record)):
            await relay.abandon(session, call)
        else:
            await super().abandon(session, call)

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        await super().receive(session, message, caller)
        is_answer = message.method is None
        if message.method == "notifications/initialized" or (is_answer and _is_our_question(message)):
            return
        if is_answer and session.is_shared and not session.record.upstream_side:
            await session.refresh()  # The question may be quicker than the news of its session.
        if relay := self._relays.relay_of(session.record):
            with suppress(*() if is_answer else (UpstreamFault,)):
                await relay.receive(session, message, caller)

    def feed_source(self, session: Session) -> object:
        return super().feed_source(session), self._mount.reroutes

    async def watch(self, session: Session, stream: OwnStream, feed: Feed) -> None:
        is_told = self._listens and "toolsListChanged" in session.record.list_changes
        if feed.follows_gap and self._mount.reroutes and not is_told:
            stream.post(encode_notification(LIST_CHANGES["toolsListChanged"]))
        relaying = session.spawn(self._watch_legacy_side(session, stream))
        try:
            await super().watch(session, stream, feed)
            feed.opened.set()
            await relaying
        finally:
            relaying.cancel()

    async def end(self, record: SessionRecord, caller: Caller) -> None:
        if relay := self._relays.relay_of(record):
            await relay.end(record, caller)

    async def _watch_legacy_side(self, session: Session, stream: OwnStream) -> None:
        """Its session there may be opened later, and by another process."""
        while True:
            if relay := self._relays.relay_of(session.record):
                relay.feed_beside(session, stream)
            elif stream.relayed_feed:
                stream.relayed_feed.stop()
            await session.changed()

    async def _opened_relay(self, session: Session, caller: Caller) -> Relay:
        opening = self._relays.opening
        if session.id not in opening and self._relays.relay_of(session.record) is None:
            # In a task of its own, so that a cancelled call leaves no session half open.
            opening[session.id] = task = asyncio.create_task(
                self._relays.present_relay().open_for(session, caller)
            )
            task.add_done_callback(lambda _: opening.pop(session.id).cancelled() or task.exception())
        if session.id in opening:
            await asyncio.shield(opening[session.id])
        return self._relays.relay_of(session.record) or self._relays.present_relay()

    async def _goes_to_legacy_side(self, session: Session, call: Call, params: Fields) -> bool:
        if not ((router := self._mount.sides.router) and (route := current_route.get())):
            return False
        request = Request(call.method, params, envelope_of(session), call.caller)
        return (await router.decide(route, request)).side != "modern"

    async def _answer_here(self, session: Session, call: Call, params: Fields) -> Response:
        if call.method != "logging/setLevel" and await self._goes_to_legacy_side(session, call, params):
            raise ForLegacySide
        response = await super()._answer_here(session, call, params)
        if call.method == "logging/setLevel" and (relay := self._relays.relay_of(session.record)):
            with suppress(UpstreamFault):
                await relay.serve(session, call)
        return response

    async def _takes_roots(self, exchange: Exchange, tool: str) -> bool:
        """A legacy server asks for roots itself."""
        if await self._goes_to_legacy_side(exchange.session, exchange.call, exchange.work.params):
            return False
        return await super()._takes_roots(exchange, tool)

    def _tools_without_roots(self) -> Collection[str]:
        return route.legacy_tools if (route := current_route.get()) else ()


@contextmanager
def _routing(record: SessionRecord) -> Iterator[Route]:
    route = Route(record.client, "legacy" if record.is_on_legacy_side else "modern", is_relayable=True)
    token = current_route.set(route)
    try:
        yield route
    finally:
        current_route.reset(token)


def _is_our_question(answer: Message) -> bool:
    return is_call_name(str(answer.id).partition("-")[0])
