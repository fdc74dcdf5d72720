"""LEGACY: the sessions that this process knows, kept in step with the store, from creation to end."""

import asyncio
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import takewhile
from time import time

from msgspec.structs import replace

from adapters.legacy.sessions.across_processes import cancel_here
from adapters.legacy.sessions.record import SessionRecord, is_id, new_id, scoped_id
from adapters.legacy.sessions.runtime import TOUCH_SHARE, Runtime
from adapters.legacy.sessions.session import Backend, Backends, Ending, Session
from gateway.background import BackgroundTasks, Usage, is_set_within, until
from gateway.front.auth.gate import subject_of
from gateway.front.failures import EXPECTED_FAILURES, internal
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import encode
from gateway.quota import Hold, Quota
from gateway.store.base import SESSION, BadRecord, Store, Stored, StoreError, read_record
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

FAREWELL_SECONDS = 10
"""How long a legacy server gets to take the end of a session."""
FAREWELLS = 64
"""When many sessions end together, their servers are told of this many at a time."""
CATCH_UP_SECONDS = 1
"""After a store's return, the time that processes get to write the cancellations that they took meanwhile."""

_FAILURES: dict[Ending, str] = {
    "gone": "The session has ended, or is gone from the store; the outcome is unknown",
    "lost": "The server has lost this session; the outcome is unknown",
    "shut out": "New settings have ended this session before an answer came; connect again",
}
"""What open calls are told if their client may still be waiting. After other endings they are cancelled."""
_SWEEP_SECONDS = 30
_RECENT_SECONDS = 60
_EVICTED = b"evicted"


class Sessions:
    """The registry of sessions. A known one is served from memory, until the store says that it is stale."""

    def __init__(self, runtime: Runtime, store: Store, backends: Callable[[str], Backends]) -> None:
        self.runtime = runtime
        self.store = store
        self.backends = backends
        self.mailboxes: dict[str, Callable[[bytes], object]] = {}
        """By id, the receivers of messages that other processes forward to a connection or call here."""
        self._known: OrderedDict[str, Session] = OrderedDict()
        self._unstored = Quota()
        """The sessions that last as long as a connection. The store limits the others."""
        self._loading: dict[str, asyncio.Task[Session | None]] = {}
        self._heard_while_loading: set[str] = set()
        self._stale: set[str] = set()
        """Known sessions whose record in the store may be newer than the copy here."""
        self._evicted: set[str] = set()
        """Known sessions that another process has evicted. Each ends here once its calls have."""
        self._usages: defaultdict[tuple[str, str], Usage] = defaultdict(Usage)
        self._sweepers = BackgroundTasks()
        self._farewells = BackgroundTasks(EXPECTED_FAILURES)
        self._reloaded = asyncio.Event()

    def __len__(self) -> int:
        return len(self._known)

    async def start(self) -> None:
        await self.store.start(self)
        self._sweepers.spawn(self._keep_sweeping(self._sweep_calls))
        self._sweepers.spawn(self._keep_sweeping(self._expire_idle))

    async def stop(self, seconds: float) -> None:
        """End the sessions that only this process knows, with `seconds` to tell their servers."""
        await self._sweepers.close()
        to_tell = []
        for session in list(self._known.values()):
            if session.is_shared:
                self._let_go(session)
            elif session.record.upstream_session:
                to_tell.append(session)
            else:
                self.end(session, "closed")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while to_tell:
                    self.end(to_tell.pop(), "closed")
                    await self._pace_farewells()
                await self._farewells.wait()
        for session in to_tell:
            self._let_go(session)
        await self._farewells.close()

    def follow_reload(self) -> None:
        """Move the open streams to the servers of the new settings, and sweep by the new limits."""
        for id in self.runtime.streaming:
            if session := self._known.get(id):
                session.feed_stream()
        for key in [key for key, usage in self._usages.items() if not usage.count]:
            del self._usages[key]  # Each server that a reload opens has backends under new names.
        self._reloaded.set()
        self._reloaded = asyncio.Event()

    def end_all_of(self, mounts: Collection[str]) -> None:
        """Clients can no longer reach their sessions on these mounts. Each ends after its running calls."""
        self._sweepers.spawn(
            self._end_when_quiet([it for it in self._known.values() if it.record.mount in mounts])
        )

    async def _end_when_quiet(self, sessions: list[Session], ending: Ending = "shut out") -> None:
        def is_quiet(session: Session) -> bool:
            # In a shared session, a relayed question's answer may have passed through another process.
            return all(
                call.is_waiting or (call.open_question is not None and not session.is_shared)
                for call in session.calls.values()
            )

        for session in sorted(sessions, key=is_quiet, reverse=True):
            await until(partial(is_quiet, session), session.loop.time() + session.limits.call_seconds)
            self.end(session, ending)
            await self._pace_farewells()

    def usage(self, mount: str, backend: str) -> Usage:
        """Counts a backend's sessions in this process, from their handshake until their server is told."""
        return self._usages[mount, backend]

    def check_room(self, caller: Caller, stored: bool) -> None:
        """Raise `RpcError` past `limits.sessions`. For a stored session, the store makes room or refuses."""
        limit = self.runtime.settings().limits.sessions
        if not (stored or self._unstored.admits(caller.account.name, 1, limit)):
            raise RpcError(
                INTERNAL_ERROR, f"There are as many sessions as limits.sessions ({limit})", remedy="limit"
            )

    async def create(self, record: SessionRecord, caller: Caller, stored: bool) -> Session:
        """Register a session after its handshake. If it cannot be kept, it ends, and its server is told."""
        session = self._adopt(scoped_id(record.mount, new_id()), record, stored=stored)
        session.accept(caller)
        try:
            self.check_room(caller, stored)
            if stored:
                await self.store.save(
                    session.id, SESSION, 0, encode(record), self.runtime.lifetime, caller=caller.account.name
                )
                session.revision = 1
            else:
                session.hold = Hold(caller.account)
                self._unstored.add(caller.account.name, 1)
                session.count_in_budget(record)
        except BaseException:
            self.end(session, "closed")
            raise
        self._keep(session)
        return session

    def known(self, public: str, caller: Caller) -> Session | None:
        """The caller's session if memory has it and it is current. Otherwise None: then await `find`."""
        session = self._known.get(id := scoped_id(caller.mount, public))
        if session is None or session.record.owner != caller.owner:
            return None
        if session.store is None or id in self._stale:
            return None
        self._use(session)
        return session

    async def find(self, public: str, caller: Caller) -> Session | None:
        """The caller's session, from memory or the store. None if it is unknown, or another caller's."""
        session = self._known.get(id := scoped_id(caller.mount, public))
        if id in self._evicted:
            return None
        if session is None and self.store.shared and is_id(public):
            if id not in self._loading:
                self._loading[id] = self.runtime.spawn(self._load(id))
            session = await asyncio.shield(self._loading[id])
        elif session and (id in self._stale or session.record.owner != caller.owner):
            await self._refresh(session)
        if session is None or session.ended or session.store is None:
            return None
        if session.record.owner != caller.owner:
            owner, subject = session.record.owner, session.record.subject
            if caller.principal is None:
                await session.backend.verify(caller, session)
            if not await may_take_over(owner, subject, caller, self.backends(caller.mount), session.backend):
                return None
            await session.pass_to(caller)
        if id in self._known:  # It may have ended, or made room for another, during those waits.
            self._use(session)
        return None if session.ended else session

    async def delete(self, session: Session) -> None:
        """End a session for its client's DELETE. If this raises `StoreError`, the session lives on."""
        if session.store:
            await session.store.drop(session.id)
        self.end(session, "closed", is_dropped=True)

    def end(self, session: Session, ending: Ending, is_dropped: bool = False) -> None:
        """The one end of every session: its calls, its streams, its record and its server's session."""
        if session.ended:
            return
        if ending == "lost":
            log.info(
                "Upstream %s has lost a session; its client must initialize again", session.record.backend
            )
        failure = _FAILURES.get(ending)
        for call in session.calls.values():
            session.spawn(call.fail(internal(failure)) if failure else call.cancel())
        # Another process has told the server, if the store announced that it dropped the session.
        is_told = ending == "lost" or (ending == "gone" and session.id in self._stale)
        if session.record.upstream_session and not is_told:
            self.usage(session.record.mount, session.record.backend).enter()
            self._farewells.spawn(self._tell_server(session))
        if session.store and ending != "gone" and not is_dropped:
            self._farewells.spawn(session.store.drop(session.id))
        self.backends(session.record.mount).session_ended(session.caller)
        self._let_go(session)

    def _keep(self, session: Session) -> None:
        if len(self._known) >= session.limits.sessions:
            oldest = next(iter(self._known.values()))
            if oldest.is_shared and not (oldest.calls or oldest.streams):
                self._let_go(oldest)
        self._known[session.id] = session

    def _let_go(self, session: Session) -> None:
        """Forget this process's copy of a session. In a shared store, the session itself may live on."""
        session.ended = True
        session.wake()
        if session.hold:
            self._unstored.add(session.hold.account.name, -1)
            session.hold.release()
            session.hold = None
        self._known.pop(session.id, None)
        self._stale.discard(session.id)
        self._evicted.discard(session.id)
        self.usage(session.record.mount, session.record.backend).leave()

    async def _tell_server(self, session: Session) -> None:
        try:
            async with asyncio.timeout(FAREWELL_SECONDS):
                await session.backend.end(session.record, session.caller)
        except TimeoutError:
            log.warning("Upstream %s did not take the end of a session in time", session.record.backend)
        finally:
            self.usage(session.record.mount, session.record.backend).leave()

    async def _pace_farewells(self) -> None:
        if len(self._farewells) >= FAREWELLS:
            await self._farewells.wait()

    # What the store and other processes do: `StoreWatcher`.

    async def evict(self, session: str) -> bool:
        stored = None if session in self._known else await self.store.load(session, SESSION)
        has_open_calls = bool(await self.store.open_calls(session))
        known = self._known.get(session)
        record = known.record if known else self._readable(stored)
        if has_open_calls or (record and record.stream) or (known and _is_in_use(known)):
            if known:
                known.touched = self.runtime.loop.time()
            if await self.store.touch(session, self.runtime.lifetime):
                return False
        if record:
            self.end(known or self._adopt(session, record), "evicted", is_dropped=True)
        await self.store.signal(session, _EVICTED)
        await self.store.drop(session)
        # A request may have loaded the session again meanwhile, and no store tells a process of its own work.
        self.signalled(session, _EVICTED)
        self.changed(session, SESSION)
        return True

    def _readable(self, stored: Stored | None) -> SessionRecord | None:
        """The stored record. None if it is absent, of a newer format, or of a mount that is unknown here."""
        with suppress(BadRecord, KeyError):
            if stored and self.backends((record := read_record(stored, SessionRecord)).mount):
                return record
        return None

    def changed(self, session: str, name: str) -> None:
        if known := self._known.get(session):
            if name == SESSION and session in self._evicted:
                # The process that evicted it could not see the plain calls that run here.
                self._stale.add(session)
                self._sweepers.spawn(self._end_when_quiet([known], "gone"))
            elif name == SESSION:
                self._stale.add(session)
                self.runtime.spawn(self._refresh(known))
            elif call := known.calls.get(name):
                self.runtime.spawn(call.refresh())
        elif session in self._loading and name == SESSION:
            self._heard_while_loading.add(session)

    def signalled(self, session: str, note: bytes) -> None:
        kind, _, payload = note.partition(b" ")
        if kind == b"post" and (deliver := self.mailboxes.get(session)):
            deliver(payload)
        elif known := self._known.get(session):
            if kind == b"cancel":
                self.runtime.spawn(cancel_here(known, payload))
            elif kind == b"push" and known.stream:
                known.stream.post(payload)
            elif kind == _EVICTED:
                self._evicted.add(session)
            elif kind == b"listening":
                known.wake()

    def missed(self) -> None:
        self.runtime.claims_allowed_at = time() + CATCH_UP_SECONDS
        for session in self._known.values():
            if session.store:
                self._stale.add(session.id)
                for name in [SESSION, *session.calls] if session.calls or session.streams else ():
                    self.changed(session.id, name)

    async def _load(self, id: str) -> Session | None:
        try:
            while True:
                self._heard_while_loading.discard(id)
                stored = await self.store.load(id, SESSION)
                if id not in self._heard_while_loading:
                    break
        finally:
            del self._loading[id]
        if stored is None:
            return None
        session = self._adopt(id, read_record(stored, SessionRecord), stored.revision)
        session.touched = float("-inf")
        self._keep(session)
        return session

    def _adopt(self, id: str, record: SessionRecord, revision: int = 0, stored: bool = True) -> Session:
        self.usage(record.mount, record.backend).enter()
        return Session(self, self.store if stored else None, id, record, revision)

    async def _refresh(self, session: Session) -> None:
        """Reread the record. While the store is down this copy will do: `missed` follows its return."""
        with suppress(StoreError):
            await session.refresh()
        self._stale.discard(session.id)

    # Expiry.

    def _use(self, session: Session) -> None:
        session.used = now = self.runtime.loop.time()
        self._known.move_to_end(session.id)
        if now - session.touched > self.runtime.settings().limits.session_idle_seconds * TOUCH_SHARE:
            session.touched = now
            self.runtime.spawn(self._touch(session))

    async def _touch(self, session: Session) -> None:
        if session.store and not await session.store.touch(session.id, self.runtime.lifetime):
            await self._refresh(session)

    async def _keep_sweeping(self, sweep: Callable[[], Awaitable[None]]) -> None:
        while True:
            limits = self.runtime.settings().limits
            stride = min(_SWEEP_SECONDS, limits.session_idle_seconds * TOUCH_SHARE, limits.call_seconds / 10)
            await is_set_within(self._reloaded, stride)
            await sweep()

    async def _sweep_calls(self) -> None:
        """Count sessions with open calls or streams as used, and fail the calls that have run too long."""
        runtime = self.runtime
        for id in {call.caller.session for call in runtime.calls} | runtime.streaming:
            if session := self._known.get(id):
                self._use(session)
        for call in runtime.calls:
            if call.running_seconds > runtime.settings().limits.call_seconds:
                reason = "The call took longer than limits.call_seconds; the outcome is unknown"
                runtime.spawn(call.fail(internal(reason, remedy="limit")))

    async def _expire_idle(self) -> None:
        for session in list(takewhile(self._is_idle, self._known.values())):
            if session.ended or not self._is_idle(session):  # Time has passed for the sessions before it.
                continue
            if session.calls or session.streams:
                self._use(session)
            elif not session.is_shared:
                self.end(session, "expired")
            elif not session.record.upstream_session:
                self._let_go(session)
            else:
                # Its server is told once the store has let it expire. Until then each sweep looks again,
                # since another process may be using it, or its last write may have been late.
                try:
                    if await self.store.load(session.id, SESSION) is None:
                        self._stale.discard(session.id)  # No other process has announced this end.
                        self.end(session, "gone")
                except StoreError:
                    return
            await self._pace_farewells()

    def _is_idle(self, session: Session) -> bool:
        seconds = self.runtime.lifetime if session.is_shared else session.limits.session_idle_seconds
        return self.runtime.loop.time() - session.used > seconds


def _is_in_use(session: Session) -> bool:
    """Whether to spare a session eviction. The store knows only its last touch, which may be hours old."""
    return bool(session.calls or session.streams) or session.used - session.touched > _RECENT_SECONDS


async def may_take_over(
    owner: str, subject: str, caller: Caller, mount: Backends, backend: Backend | None
) -> bool:
    """Whether a caller may go on with a session that `owner` began.

    In forward mode a refreshed token looks like another caller's. It passes if it has the same subject and
    the server proves it. What the owner never stated needs no proof, as the session's id opens it already.
    """
    if subject not in ("", subject_of(caller)):
        return False
    if caller.principal is not None:
        return owner == replace(caller, forwarded="").owner
    if not caller.credential or owner.startswith("principal:"):
        return False
    return not owner or await mount.vouches_for(caller, backend)
