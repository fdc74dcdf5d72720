"""LEGACY: a session in this process, with the backend that stands behind it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from msgspec.structs import replace
from multidict import CIMultiDict

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.calls.driver import CallDriver
from adapters.legacy.calls.record import NeedsAnswers
from adapters.legacy.reshape.versions import features_of
from adapters.legacy.servers.link import SessionLost
from adapters.legacy.sessions.own_stream import Feed, OwnStream
from adapters.legacy.sessions.record import SessionRecord, read_side
from adapters.legacy.sessions.runtime import Runtime
from adapters.legacy.settings import LegacyLimits, LegacySettings, Workarounds
from gateway.front.auth.gate import is_same_user, names_a_user, subject_of
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    LOG_LEVEL,
    RESERVED_PREFIX,
    TASKS_EXTENSION,
    TRACE_KEYS,
    envelope,
)
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.faults import Outcome
from gateway.protocol.jsonrpc import Fields, Id, Message, Response, encode, load, raw
from gateway.protocol.rounds import CAPABILITY_OF
from gateway.quota import Hold
from gateway.store.base import SESSION, Store, StoreError, read_record
from gateway.telemetry.report import CallReport, Client
from gateway.upstream.seam import Caller, NotSent, UpstreamFault

T = TypeVar("T")

Signal = Literal["cancel", "push", "listening", "post"]
"""What one process may tell the others about a session."""

Ending = Literal["closed", "evicted", "expired", "gone", "lost", "shut out"]
"""Why a session ended.

- `closed`: DELETE, a hang-up, a handshake that failed, or the stop of the only process that knows it
- `evicted`: it was idle, and the store needed its room
- `expired`: it was idle for `limits.session_idle_seconds`
- `gone`: the store no longer has it
- `lost`: its server no longer has it, or has itself gone
- `shut out`: after a reload its client cannot reach it, as its mount is gone or callers are named otherwise
"""

ASKED = "ask"
"""The feature of a call that ended with a question open in `gateway.ask`."""


class Backend(Protocol):
    """What serves a session: `Translate` or `Relay`. Any method may raise `RpcError` or `UpstreamFault`."""

    name: str

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        """The new session's record, and the result for the client."""

    async def verify(self, caller: Caller, session: "Session | None") -> None:
        """Raise `Challenge` unless the server itself, not a cache, accepts these credentials."""

    async def serve(self, session: "Session", call: Call) -> Response | NeedsAnswers:
        """Run a request, in a task of its own.

        After a `NeedsAnswers` it is called again, in whichever process receives the last answer.
        """

    async def abandon(self, session: "Session", call: Call) -> None:
        """The call was cancelled or timed out: stop whatever the server still does for it."""

    async def receive(self, session: "Session", message: Message, caller: Caller) -> None:
        """Take a notification, or the client's response to a request."""

    def feed_source(self, session: "Session") -> object:
        """What `watch` would listen to now, and as whom."""

    async def watch(self, session: "Session", stream: OwnStream, feed: Feed) -> None:
        """Feed the client's own stream with unsolicited messages, until cancelled."""

    async def end(self, record: SessionRecord, caller: Caller) -> None:
        """Tell the server that the session with `record.upstream_session` has ended."""


class Backends(Protocol):
    """A mount as its sessions see it."""

    settings: LegacySettings

    async def choose(self, client: Client, caller: Caller) -> Backend:
        """The backend for a new session."""

    async def was_misjudged(self, backend: Backend, caller: Caller, failure: Exception) -> bool:
        """Whether a handshake failed because that backend's server is of the other era."""

    def named(self, name: str) -> Backend: ...

    async def vouches_for(self, caller: Caller, backend: Backend | None) -> bool:
        """Whether that backend's server, or with None any, proves the credentials or has no use for them."""

    def session_ended(self, caller: Caller) -> None: ...


class SessionOwner(Protocol):
    """The registry of sessions as each of them sees it."""

    runtime: Runtime
    backends: Callable[[str], Backends]
    """Gives the mount of that name, as it is at present."""

    def end(self, session: "Session", ending: Ending) -> None: ...


class Session:
    """One legacy session: its record, its newest credentials, its calls and its own stream.

    Without a store, it lives and ends with its connection.
    """

    __slots__ = (
        *("runtime", "loop", "store", "id", "record", "revision", "client", "features", "envelope", "caller"),
        *("is_refused", "is_shared", "calls", "stream", "streams", "used", "touched", "ended"),
        *("held_answers", "hold", "_owner", "_changed"),
    )  # fmt: skip

    def __init__(
        self, owner: SessionOwner, store: Store | None, id: str, record: SessionRecord, revision: int = 0
    ) -> None:
        self.runtime = owner.runtime
        self.loop = owner.runtime.loop
        self.store = store
        self.is_shared = store is not None and store.shared
        self.id = id
        self.record = record
        self.revision = revision
        self.client = record.client
        self.features = features_of(record.client.protocol, load(record.capabilities))
        self.envelope: Fields | None = None
        """A memo for `envelope_of`, dropped whenever the record changes."""
        self.caller = Caller(mount=record.mount, session=id)
        """The newest credentials that were accepted. All work for the session uses them."""
        self.is_refused = False
        """The server has answered those credentials with 401."""
        self.hold: Hold | None = None
        """If the session has no store: whose quota it counts towards, and the room that its record takes."""
        self.calls: dict[str, CallDriver] = {}
        self.held_answers = 0
        """Answers that wait here for the store to come back."""
        self.stream: OwnStream | None = None
        """The client's own stream, if the one that gets unsolicited messages is in this process."""
        self.streams = 0
        """How many own streams the client has open here, with those that stand by."""
        self.used = self.touched = self.loop.time()
        """When a request last used the session here, and when its lifetime in the store was last extended."""
        self.ended = False
        self._owner = owner
        self._changed: asyncio.Event | None = None

    @property
    def backend(self) -> Backend:
        return self._owner.backends(self.record.mount).named(self.record.backend)

    @property
    def limits(self) -> LegacyLimits:
        return self.runtime.settings().limits

    @property
    def workarounds(self) -> Workarounds:
        return self.runtime.settings().workarounds_for(self.client.name)

    def end(self, ending: Ending) -> None:
        self._owner.end(self, ending)

    # Credentials.

    def accept(self, caller: Caller) -> Caller:
        """Take the credentials of a request that may use this session, and give its caller a session."""
        caller = replace(caller, session=self.id)
        if caller.credential != self.caller.credential:
            self.caller, self.is_refused = self._without_request(caller), False
            if self.stream:
                self.feed_stream()
        elif caller.account is not self.caller.account:
            self.caller = replace(self.caller, account=caller.account)
        return caller

    async def pass_to(self, caller: Caller) -> None:
        """Give the session to a new token. Unless that is surely the same user's, the roots are forgotten."""
        subject = subject_of(caller)

        def passed(record: SessionRecord) -> SessionRecord:
            if not (record.subject == subject and names_a_user(caller)):
                record = record.without_roots()
            return replace(record, owner=caller.owner, subject=subject)

        await self.change_even_if_unstored(passed)

    def note_refusal(self, caller: Caller) -> None:
        """The server has answered 401 to work that no request of the client's waits for."""
        if caller.authorization and caller.credential == self.caller.credential:
            self.is_refused = True
            self.wake()

    def _without_request(self, caller: Caller) -> Caller:
        """The caller with only the headers that a server gets. The rest would double a session's memory."""
        upstreams = self._owner.backends(self.record.mount).settings.upstreams.values()
        names = {name.lower() for each in upstreams for name in each.forward_headers}.difference(TRACE_KEYS)
        if not names:
            return replace(caller, headers=Caller().headers)
        kept = [item for item in caller.headers.items() if item[0].lower() in (*names, "connection")]
        return replace(caller, headers=CIMultiDict(kept))

    # The record.

    async def change(self, edit: Callable[[SessionRecord], SessionRecord]) -> None:
        while not self.ended:
            record, revision = edit(self.record), self.revision
            self.count_in_budget(record)
            if self.store is None or await self.store.save(
                self.id,
                SESSION,
                revision,
                encode(record),
                self.runtime.lifetime,
                caller=self.caller.account.name,
            ):
                self._adopt(record, revision + 1)
                return
            await self.refresh()

    def count_in_budget(self, record: SessionRecord) -> None:
        """Count a large record in the budget. Without a store, `limits.store_bytes` does not bound it."""
        if self.hold:
            if not self.hold.cover(size := len(encode(record))):
                raise RpcError(INTERNAL_ERROR, self.caller.account.budget.refusal, remedy="limit")
            self.hold.shrink(size)

    async def change_even_if_unstored(self, edit: Callable[[SessionRecord], SessionRecord]) -> bool:
        """Like `change`. If the store refuses, only this process knows of the change, and this is False."""
        try:
            await self.change(edit)
        except (StoreError, RpcError):
            self.record = edit(self.record)
            self.wake()
            return False
        return True

    async def refresh(self) -> None:
        if self.store is None:
            return
        if stored := await self.store.load(self.id, SESSION):
            self._adopt(read_record(stored, SessionRecord), stored.revision)
        else:
            self.end("gone")

    async def changed(self) -> None:
        """Wait for the next `wake`: the record has changed, the token was refused, or the session ended."""
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    async def signal(self, kind: Signal, payload: bytes = b"") -> None:
        if self.store and self.store.shared:
            await self.store.signal(self.id, b"%b %b" % (kind.encode(), payload))

    def _adopt(self, record: SessionRecord, revision: int) -> None:
        if revision >= self.revision:
            self.record, self.revision, self.envelope = record, revision, None
            self.wake()

    # The client's own stream.

    def feed_stream(self, follows_gap: bool = True) -> None:
        """Have the backend feed the stream, unless it does so already from that server as this caller."""
        if stream := self.stream:
            source = self.backend.feed_source(self)
            stream.feed = stream.renewed(stream.feed, source, follows_gap, partial(self.backend.watch, self))

    async def push(self, message: bytes, caller: Caller) -> None:
        """Send a message of that caller's call on the client's own stream, in whichever process holds it."""
        if not is_same_user(caller, self.caller):
            return
        if self.stream:
            await self.stream.send(message)
        else:
            await self.signal("push", message)

    # Calls.

    def start_call(
        self, id: Id, method: str, params: Fields | None, caller: Caller, channel: ReplyChannel
    ) -> CallDriver:
        return self._register(CallDriver.start(self, id, method, params, caller, channel))

    def call_named(self, name: str) -> CallDriver:
        """The driver of that call, made if need be. Use it in a `with` block.

        A process must have only one driver for a call, since no store tells it of its own writes.
        """
        return self.calls.get(name) or self._register(CallDriver.watch(self, name))

    def _register(self, call: CallDriver) -> CallDriver:
        self.calls[call.name] = call
        self.runtime.calls[call] = hold = Hold(self.caller.account)
        self.runtime.call_quota.add(hold.account.name, 1)
        return call

    # What the drivers of those calls need: `CallHost`.

    @property
    def tick_seconds(self) -> float | None:
        return self.runtime.settings().http.keep_alive_seconds if self.workarounds.progress_ticks else None

    @property
    def is_draining(self) -> bool:
        return self.runtime.is_draining

    @property
    def claims_allowed_at(self) -> float:
        return self.runtime.claims_allowed_at

    def serve(self, call: Call) -> Awaitable[Response | NeedsAnswers]:
        return self.backend.serve(self, call)

    def abandon(self, call: Call) -> None:
        self.spawn(self.backend.abandon(self, call))

    def report(
        self,
        call: Call,
        outcome: Outcome,
        server_seconds: float,
        person_seconds: float,
        features: tuple[str, ...],
    ) -> None:
        record = self.record
        side = read_side(call.relayed_to or record.backend)
        self.runtime.observe(
            CallReport(
                self.client,
                self.caller.principal,
                side.upstream,
                call.method,
                call.tool,
                outcome,
                server_seconds,
                person_seconds,
                features,
                record.mount,
                ASKED in features,
                side.is_relayed,
                call.cause,
            )
        )

    def release(self, call: Call) -> None:
        if self.calls.get(call.name) is call:
            hold = self.runtime.calls.pop(self.calls.pop(call.name))
            self.runtime.call_quota.add(hold.account.name, -1)
            hold.release()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.runtime.spawn(work)


def envelope_of(session: Session, can_ask: bool = True) -> Fields:
    """The envelope for the session's requests. All its calls share the result, so never change it."""
    if session.envelope is None:
        record = session.record
        session.envelope = envelope(record.capabilities, record.client_info)
        if record.log_level:
            session.envelope[LOG_LEVEL] = raw(record.log_level)
    if can_ask:
        return session.envelope
    declared = load(session.record.capabilities)
    masked = {name: value for name, value in declared.items() if name not in CAPABILITY_OF.values()}
    return {**session.envelope, CLIENT_CAPABILITIES: raw(masked)}


def own_meta(session: Session, meta: Fields) -> Fields:
    """A client's `_meta` without the reserved keys, but for those of an extension that is relayed."""
    if not any(key.startswith(RESERVED_PREFIX) for key in meta):
        return meta
    extensions = load(session.record.capabilities).get("extensions", {}).keys() - {TASKS_EXTENSION}
    prefixes = tuple(f"{name}/" for name in extensions)
    return {
        key: value
        for key, value in meta.items()
        if not key.startswith(RESERVED_PREFIX) or f"{key}/".startswith(prefixes)
    }


def lose(session: Session) -> SessionLost:
    """End the session. Raise what this returns, and the current request is answered with 404."""
    session.end("lost")
    return SessionLost()


def is_unreachable(fault: UpstreamFault) -> bool:
    return isinstance(fault, NotSent) and not fault.status


class NoServer:
    """The backend of a stored session for which the settings have no upstream left."""

    name = ""

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        raise SessionLost

    async def verify(self, caller: Caller, session: Session | None) -> None:
        raise SessionLost

    async def serve(self, session: Session, call: Call) -> Response:
        raise lose(session)

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        raise lose(session)

    def feed_source(self, session: Session) -> None:
        """There is no server to listen to."""

    async def watch(self, session: Session, stream: OwnStream, feed: Feed) -> None:
        lose(session)

    async def abandon(self, session: Session, call: Call) -> None:
        """There is no server to tell."""

    async def end(self, record: SessionRecord, caller: Caller) -> None:
        """There is no server to tell."""
