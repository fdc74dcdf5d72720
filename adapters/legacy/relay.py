"""LEGACY: a session passed to a legacy server as it is.

The session's record holds the server's session id, and the server's requests keep their own ids, so any
replica can pass on any message, unless the session is held. Only the ids of the client's requests are
replaced, by the calls' names.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from time import time
from typing import NamedTuple, Protocol

from msgspec import UNSET
from msgspec.structs import replace

from adapters.legacy.calls.call import Call
from adapters.legacy.reshape.handshake import client_capabilities, legacy_capabilities
from adapters.legacy.reshape.payloads import capabilities_in
from adapters.legacy.servers.link import (
    STREAM_SECONDS,
    Cursor,
    Link,
    ServerSession,
    SessionLost,
    discard,
    end_quietly,
    initialize,
    is_question,
    keep_listening,
    own_request,
)
from adapters.legacy.servers.roots import RootsFilter
from adapters.legacy.sessions.own_stream import Feed, OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Session, is_unreachable, lose
from gateway.background import Usage
from gateway.front.tool_filter import filtered
from gateway.protocol import jsonrpc
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import Fields, Message, Response, encode, fields, load, raw
from gateway.protocol.rounds import CAPABILITY_OF
from gateway.settings.models import ToolFilter
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller, Challenge, NotSent, OutcomeUnknown, UpstreamFault
from gateway.upstream.wire import CANCELLED, PROGRESS

log = logging.getLogger("eragate")


_FEATURES = CAPABILITY_OF | {"resources/subscribe": "subscriptions"}


class HeldSessions(NamedTuple):
    """What a relay does with a session that lives in this process alone."""

    name: str
    """The backend's name in such a session's record. It is unique to this link, so no reload moves it."""
    refusal: str | None
    """Why this gateway cannot have such sessions, if it cannot."""


class Measured(Protocol):
    response: Response | None

    def note_wait(self, seconds: float) -> None: ...


class Watcher(Protocol):
    """Whoever judges a migration by what is relayed."""

    def measure(self, call: Call) -> AbstractContextManager[Measured]: ...

    def lost(self) -> None: ...

    def used(self, client: Client, feature: str) -> None: ...

    def answered(
        self, session: Session, call: Call, response: Response, ask_again: Callable[[], Awaitable[Response]]
    ) -> None: ...


class Relay:
    """The backend of legacy sessions on a legacy server.

    `usage` counts its requests. `is_removed`: the settings no longer name the server, so once it is
    unreachable it is gone for good.
    """

    def __init__(
        self,
        name: str,
        link: Link,
        held: HeldSessions,
        roots: RootsFilter | None,
        usage: Usage,
        watcher: Watcher,
        is_removed: bool,
        tools: ToolFilter,
    ) -> None:
        self.name = name
        self._held = held
        self._link = link
        self._roots = roots
        self._usage = usage
        self._watcher = watcher
        self._is_removed = is_removed
        self._tools = tools

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        declared = capabilities_in(params)
        params = {**params, "protocolVersion": raw(draft.client.protocol)}
        if self._roots:
            params = self._roots.initialize_params(params)
        with self._usage:
            remote, result = await initialize(self._link, caller, params)
            if remote.is_held and self._held.refusal:
                await end_quietly(self._link, remote, caller)
                log.error("A session is refused: %s", self._held.refusal)
                raise NotSent(f"The gateway's settings do not fit its server: {self._held.refusal}")
        assert remote.protocol
        record = replace(
            draft,
            backend=self._held.name if remote.is_held else draft.backend,
            client=replace(draft.client, protocol=remote.protocol),
            capabilities=raw(client_capabilities(declared, (), ())),  # For mirrored reads.
            upstream_session=remote.id,
            cookies=tuple(remote.cookies.items()),
        )
        return record, result

    async def open_for(self, session: Session, caller: Caller) -> None:
        """Give a routed session a session of its own at this server, as if its client had connected there."""
        draft = replace(session.record, backend=self.name, upstream_version="")
        declared = legacy_capabilities(load(draft.capabilities), draft.announces_roots)
        params = fields(capabilities=declared, clientInfo=draft.client_info)
        try:
            opened, greeting = await self.initialize(draft, params, caller)
        except ServerRefusal as refusal:
            raise NotSent("The legacy server refused initialize", 502, quoted=f": {refusal}") from None

        def with_session(record: SessionRecord) -> SessionRecord:
            if record.upstream_side != draft.upstream_side:
                return record  # Another process was quicker.
            return replace(
                record,
                upstream_side=opened.backend,
                upstream_session=opened.upstream_session,
                upstream_version=opened.client.protocol,
                cookies=opened.cookies,
            )

        await session.change_even_if_unstored(with_session)
        if session.ended or session.record.upstream_session != opened.upstream_session:
            await end_quietly(self._link, _remote(opened), caller)
            return
        if session.stream:
            self.feed_beside(session, session.stream)
            await session.stream.until_fed()
        await self.receive(session, Message("2.0", method="notifications/initialized"), caller)
        if draft.log_level and "logging" in capabilities_in(greeting):
            await self._ask_unseen(session, own_request("logging/setLevel", fields(level=draft.log_level)))

    def feed_beside(self, session: Session, stream: OwnStream) -> None:
        """Feed a routed session's stream from this server too, unless that is so already."""
        source = self._link, session.record.upstream_session
        stream.relayed_feed = stream.renewed(stream.relayed_feed, source, False, partial(self.watch, session))

    async def verify(self, caller: Caller, session: Session | None) -> None:
        """Have the server check the caller. A 404 ends no session here: a stranger to it may get one."""
        with self._usage:
            if session is None or session.record.cookies or _remote(session.record).is_held:
                # Outside the session, since its cookies might vouch for a stranger.
                await self._link.try_credentials(caller)
            if session:
                remote, ping = _remote(session.record), own_request("ping")
                response = await self._link.request(remote, caller, ping, discard, can_ask=False)
                if response.error and response.error.code != METHOD_NOT_FOUND:
                    raise Challenge(403, None)

    async def serve(self, session: Session, call: Call) -> Response:
        self._note(session, call.method)
        if call.method == "tools/call":
            with suppress(RpcError):
                call.note_tool(jsonrpc.field(call.params or {}, "name", str))
        if self._tools.admits_all:
            return await self._pass_on(session, call)
        return await filtered(
            self._tools, call.method, call.params or {}, partial(self._pass_on, session, call)
        )

    async def _pass_on(self, session: Session, call: Call) -> Response:
        request = Message("2.0", call.name, call.method, call.params)
        try:
            with self._usage:
                if session.stream:
                    await session.stream.until_fed()
                with self._watcher.measure(call) as measured:
                    measured.response = response = await self._exchange(session, call, request, measured)
        except UpstreamFault as fault:
            if isinstance(fault, SessionLost) or (self._is_removed and is_unreachable(fault)):
                raise self._lose(session) from None
            if isinstance(fault, OutcomeUnknown):
                session.abandon(call)
            raise
        self._watcher.answered(session, call, response, partial(self._ask_unseen, session, request))
        return response

    async def abandon(self, session: Session, call: Call) -> None:
        """Tell the server to stop a call. In the old era a closed stream cancels nothing."""
        if not session.ended:
            cancelled = Message("2.0", method=CANCELLED, params=fields(requestId=call.name))
            with suppress(SessionLost):  # The call has stopped with it.
                await self.receive(session, cancelled, session.caller)

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        if message.method == "tools/call" and not self._tools.admits_all:
            return  # Some servers run a call that has no id.
        if (passed := self._roots.passed(message) if self._roots else message) is None:
            return
        for call in session.calls.values():
            if passed.method is None and call.open_question == passed.id:
                call.note_answer(passed.result or {})
        remote, before = _remote(session.record), session.record.cookies
        try:
            with self._usage:
                await self._link.tell(remote, caller, passed)
        except SessionLost:
            raise self._lose(session) from None
        await _store_cookies(session, before, remote)

    def feed_source(self, session: Session) -> object:
        """A new token needs no new feed: `watch` takes the newest each time that it reopens."""
        return self._link

    async def watch(self, session: Session, stream: OwnStream, feed: Feed) -> None:
        async def deliver(message: Message) -> None:
            cursor.failures = 0
            self._note(session, message.method)
            await stream.send(encode(message))

        def newest() -> tuple[ServerSession, Caller]:
            return _remote(session.record), session.caller

        # A server drops what it has no stream for, so calls give this one a moment to open.
        opening = session.loop.call_later(STREAM_SECONDS, feed.opened.set)
        cursor = Cursor(stream.server_event_id)
        try:
            await keep_listening(self._link, newest, cursor, deliver, feed.opened, session.note_refusal)
        except SessionLost:
            self._lose(session)
        finally:
            opening.cancel()
            stream.server_event_id = cursor.event_id

    async def end(self, record: SessionRecord, caller: Caller) -> None:
        with self._usage:
            await self._link.end(_remote(record), caller)

    def _lose(self, session: Session) -> SessionLost:
        """End a session that its server has lost. The server is told nothing, but a pipe to it is closed."""
        if not session.ended and _remote(session.record).is_held:
            session.spawn(self.end(session.record, session.caller))
        self._watcher.lost()
        return lose(session)

    async def _exchange(self, session: Session, call: Call, request: Message, measured: Measured) -> Response:
        asked_at: float | None = None

        def stop_waiting() -> None:
            """A wait ends with the server's next message, as the answer may pass another replica."""
            nonlocal asked_at
            if asked_at is not None:
                call.note_wait(time() - asked_at)
                measured.note_wait(time() - asked_at)
            asked_at = None

        async def deliver(message: Message) -> None:
            nonlocal asked_at
            stop_waiting()
            self._note(session, message.method)
            asked_at = time() if is_question(message) else None
            call.note_question(message.id if is_question(message) and message.id is not UNSET else None)
            if is_question(message) and not call.can_ask:
                await session.push(encode(message), call.caller)
            elif message.method == PROGRESS:
                await call.emit_progress(encode(message))
            else:
                await call.emit(encode(message))

        remote, before = _remote(session.record), session.record.cookies
        try:
            response = await self._link.request(remote, call.caller, request, deliver, call.can_ask)
        finally:
            stop_waiting()
        await _store_cookies(session, before, remote)
        return response

    async def _ask_unseen(self, session: Session, read: Message) -> Response:
        """Send a request for the gateway's own ends. Without `_meta`, the client gets no progress."""
        params = {key: value for key, value in (read.params or {}).items() if key != "_meta"}
        with self._usage:
            remote, again = _remote(session.record), own_request(read.method or "", params)
            return await self._link.request(remote, session.caller, again, discard, can_ask=False)

    def _note(self, session: Session, method: str | None) -> None:
        if feature := _FEATURES.get(method or ""):
            self._watcher.used(session.client, feature)


def _remote(record: SessionRecord) -> ServerSession:
    return ServerSession(
        record.upstream_version or record.client.protocol, record.upstream_session, dict(record.cookies)
    )


async def _store_cookies(
    session: Session, before: tuple[tuple[str, str], ...], remote: ServerSession
) -> None:
    """Store the cookies if an exchange has changed them, so that every replica sends the new ones."""
    if remote.cookies != dict(before):
        cookies = tuple(remote.cookies.items())
        # A call that is cancelled must not leave a write to the store half done.
        await asyncio.shield(
            session.spawn(session.change_even_if_unstored(lambda record: replace(record, cookies=cookies)))
        )
