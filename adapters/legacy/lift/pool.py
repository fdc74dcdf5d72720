"""LEGACY: the sessions at one old server, lent to modern requests."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from adapters.legacy.lift import shapes
from adapters.legacy.lift.session import LiftedSession
from adapters.legacy.servers.child import HUNG_SECONDS
from adapters.legacy.servers.link import Link, SessionLost
from adapters.legacy.servers.roots import RootsFilter
from gateway.background import BackgroundTasks
from gateway.protocol.envelope import CLIENT_CAPABILITIES, LIST_KEYS, MRTR_METHODS
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Message, load
from gateway.quota import Quota
from gateway.upstream.seam import NotSent, Request, owner_of

Watcher = Callable[[LiftedSession, Message | None], None]
"""Hears a session's notices of change. None says that the session is lost."""

_LISTS = frozenset({*LIST_KEYS, shapes.DISCOVER})
_STRANGERS = (None, "")
"""The audience of the sessions in which strangers list."""


class NoRoom(RpcError):
    """The gateway's own refusal. It is no `UpstreamFault`, since it says nothing of the server's health."""

    remedy = "limit"


@dataclass(slots=True)
class _Entry:
    """What the pool knows of one session."""

    key: Hashable
    """Requests with this key may use the session."""
    audience: Hashable
    """The listens of this audience may hear of its changes."""
    users: int = 0
    account: str = ""
    """Whose quota the session counts towards while it has users: that of the first."""
    is_taken: bool = False
    """A call that can be asked is running. A question may name no call, so there is one at a time."""


class SessionPool:
    """Lends sessions by credential and client capabilities, which the old era fixes at `initialize`.

    It holds up to `most` sessions, of which half may idle, each for `idle_seconds`. A stranger's
    session serves one request. Only for lists, which leave nothing behind, do strangers share one.
    """

    def __init__(self, link: Link, roots: RootsFilter | None, most: int, idle_seconds: float) -> None:
        self.on_loss: Callable[[], None] = lambda: None
        self._link = link
        self._roots = roots
        self._most = most
        self._entries: dict[LiftedSession, _Entry] = {}
        self._by_key: dict[Hashable, list[LiftedSession]] = {}
        self._idle: dict[LiftedSession, asyncio.TimerHandle] = {}
        """The sessions without users, the longest idle first, and the timer that ends each."""
        self._quota = Quota()
        self._watchers: dict[Hashable, list[Watcher]] = {}
        self._idle_seconds = idle_seconds
        self._handshake_seconds: float = HUNG_SECONDS
        """A handshake that takes longer seems to hang. It grows for a server that is always slow."""
        self._endings = BackgroundTasks()
        self._is_closed = False

    @contextmanager
    def lend(self, request: Request, must_be_new: bool = False) -> Iterator[LiftedSession]:
        """Lend the oldest free session, so that its state is kept, or a new one. It may still be opening."""
        is_call, caller = request.method in MRTR_METHODS, request.caller
        owner = owner_of(caller)
        is_shared = owner is not None or request.method in _LISTS
        audience = (owner, caller.credential) if is_shared else object()
        key = audience, bytes(request.meta.get(CLIENT_CAPABILITIES, b""))
        session = None if must_be_new else self._issuer(key, request) or self._free(key, is_call)
        if session is None or session in self._idle:
            self._check_quota(caller.account.name)
        session = session or self._open(request, _Entry(key, audience))
        entry, takes = self._entries[session], is_call and session.can_ask
        if not entry.users:
            entry.account = caller.account.name
            self._quota.add(entry.account, 1)
        entry.users += 1
        entry.is_taken |= takes
        if timer := self._idle.pop(session, None):
            timer.cancel()
        try:
            yield session
        finally:
            entry.users -= 1
            entry.is_taken &= not takes
            session.is_spent |= not is_shared or session.is_opening  # Its handshake may be hanging.
            if not entry.users:
                self._quota.add(entry.account, -1)
                self._rest(session)

    async def until_open(self, session: LiftedSession, may_replace: bool) -> None:
        """With `may_replace`, this raises `SessionLost` where a new session is the better hope."""
        began = monotonic()
        try:
            async with asyncio.timeout(self._handshake_seconds if may_replace else None):
                await session.until_open()
        except TimeoutError:
            raise SessionLost from None
        except NotSent:
            # A child may have exited for a lock that an idle one holds.
            entry = self._entries.get(session)
            audiences = (
                (entry.audience, _STRANGERS) if entry and may_replace and self._link.has_children else ()
            )
            if not (rivals := [it for it in self._idle if self._entries[it].audience in audiences]):
                raise
            self._end(rivals[0])
            await self._endings.wait()
            raise SessionLost from None
        self._handshake_seconds = max(self._handshake_seconds, 2 * (monotonic() - began))

    @contextmanager
    def watching(self, session: LiftedSession, watcher: Watcher) -> Iterator[None]:
        """Have `watcher` hear every session of the same credential as this one, which is lent."""
        if (entry := self._entries.get(session)) is None:
            raise NotSent("The gateway is shutting down")
        watchers = self._watchers.setdefault(entry.audience, [])
        watchers.append(watcher)
        try:
            yield
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[entry.audience]

    def lose(self, session: LiftedSession) -> None:
        session.retire()
        self.on_loss()
        self._tell_watchers(session, None)
        if session in self._idle:
            self._end(session)

    async def close(self) -> None:
        self._is_closed = True
        for session in list(self._entries):
            self._tell_watchers(session, None)
            self._end(session)
        await self._endings.wait()

    def _issuer(self, key: Hashable, request: Request) -> LiftedSession | None:
        """The session that gave the request's cursor, which may mean nothing in another."""
        if "cursor" in request.params:
            cursor = request.method, load(request.params["cursor"])
            for session in self._by_key.get(key, ()):
                if cursor in session.cursors:
                    session.cursors.remove(cursor)
                    return session
        return None

    def _free(self, key: Hashable, is_call: bool) -> LiftedSession | None:
        for session in self._by_key.get(key, ()):
            if not session.is_spent and not (is_call and self._entries[session].is_taken):
                return session
        return None

    def _check_quota(self, account: str) -> None:
        """Callers together may pass a limit by a quarter, so the limit is four fifths of the pool."""
        if not self._quota.admits(account, 1, self._most - self._most // 5):
            raise NoRoom(
                INTERNAL_ERROR,
                f"The caller's share of the {self._most} sessions at the legacy server is in use",
            )

    def _open(self, request: Request, entry: _Entry) -> LiftedSession:
        if self._is_closed:
            raise NotSent("The gateway is shutting down")
        params = shapes.initialize_params(request.meta)
        if self._roots:
            params = self._roots.initialize_params(params)
        self._make_room()
        session = LiftedSession(self._link, request.caller, params, self._tell_watchers, self.lose)
        self._entries[session] = entry
        self._by_key.setdefault(entry.key, []).append(session)
        return session

    def _make_room(self) -> None:
        """End an idle session if the pool is full, or if relayed sessions have the remaining children."""
        is_full = len(self._entries) >= self._most or self._link.is_full
        if is_full and self._idle:
            self._end(next(iter(self._idle)))
        elif (is_full and not self._endings) or len(self._entries) >= self._most:
            raise NoRoom(INTERNAL_ERROR, f"All {self._most} sessions at the legacy server are in use")

    def _rest(self, session: LiftedSession) -> None:
        if (session.is_spent and not session.cursors) or session not in self._entries:
            self._end(session)
            return
        self._idle[session] = asyncio.get_running_loop().call_later(self._idle_seconds, self._end, session)
        if len(self._idle) > max(self._most // 2, 1):  # Relayed sessions need children too.
            self._end(next(iter(self._idle)))

    def _end(self, session: LiftedSession) -> None:
        entry = self._entries.get(session)
        if entry is None or (entry.users and not self._is_closed):
            return
        del self._entries[session]
        if timer := self._idle.pop(session, None):
            timer.cancel()
        self._by_key[entry.key].remove(session)
        if not self._by_key[entry.key]:
            del self._by_key[entry.key]
        self._endings.spawn(session.end())

    def _tell_watchers(self, session: LiftedSession, message: Message | None) -> None:
        if entry := self._entries.get(session):
            for watcher in self._watchers.get(entry.audience, ()):
                watcher(session, message)
