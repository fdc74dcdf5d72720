"""LEGACY: sessions that each live and end with a pipe of their own, in this process.

A pipe carries the messages of one session both ways, and does not say which request caused each.
So a `Dispatcher` chooses who gets them:

    a response                   its request
    progress                     the request that gave its token
    a question, a log            the newest open request, so that it arrives before the result
    any other notification       the session's listener, or else the newest open request

What nobody can hear yet, such as a `roots/list` right after the handshake, waits for the next listener or
request.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from adapters.legacy.reshape.payloads import as_object
from adapters.legacy.servers.link import (
    HELD,
    Cursor,
    Deliver,
    ServerSession,
    SessionLost,
    discard,
    is_question,
)
from adapters.legacy.settings import LegacyLimits
from gateway.background import BackgroundTasks, Usage
from gateway.protocol.envelope import PROGRESS_TOKEN
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Id, Message, Response, encode, field, load
from gateway.settings.models import Limits
from gateway.upstream.seam import Caller, NotSent, OutcomeUnknown, UpstreamFault, owner_of
from gateway.upstream.stdio import PATIENCE_SECONDS, RESTART_BACKOFF
from gateway.upstream.wire import CANCELLED, PROGRESS, SilenceLimit

log = logging.getLogger("eragate")


_OF_REQUESTS = ("notifications/message", CANCELLED)
"""The notifications that go to an open request, even if the session has a listener."""


class Pipe(Protocol):
    """A child's standard streams, or the stream of an HTTP+SSE server with the URL for its messages."""

    async def send(self, caller: Caller, message: bytes) -> None: ...

    async def read(self) -> str:
        """Wait until the pipe ends by itself, and say why in words fit for a client."""


OpenPipe = Callable[[Caller, "Dispatcher"], AbstractAsyncContextManager[Pipe]]
"""A new pipe for the length of a block, or else `UpstreamFault`."""


class Inbox:
    """The messages that one reader has yet to take, and then how it ends."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Message, int]] = deque()
        self.size = 0
        self._ending: Message | UpstreamFault | None = None
        self._changed = asyncio.Event()

    def put(self, message: Message, size: int) -> None:
        self.waiting.append((message, size))
        self.size += size
        self._changed.set()

    def finish(self, ending: Message | UpstreamFault) -> None:
        self._ending = self._ending or ending
        self._changed.set()

    @property
    def is_finished(self) -> bool:
        return self._ending is not None

    def empty(self) -> deque[tuple[Message, int]]:
        taken, self.waiting, self.size = self.waiting, deque(), 0
        return taken

    async def next(self) -> Message:
        while not self.waiting:
            if isinstance(self._ending, UpstreamFault):
                raise self._ending
            if self._ending:
                return self._ending
            self._changed.clear()
            await self._changed.wait()
        message, size = self.waiting.popleft()
        self.size -= size
        return message


@dataclass(slots=True)
class _OpenRequest:
    """A request that its reader still follows."""

    inbox: Inbox
    progress_token: object
    can_ask: bool
    silence: SilenceLimit


class Dispatcher:
    """Sorts what comes out of one pipe into inboxes."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._requests: dict[object, _OpenRequest] = {}
        self._unsolicited = Inbox()
        self._listeners = 0
        self._has_dropped = False

    @contextmanager
    def following(self, request: Message, can_ask: bool, silence: SilenceLimit) -> Iterator[Inbox]:
        inbox = Inbox()
        self._requests[request.id] = _OpenRequest(inbox, _token_of(request), can_ask, silence)
        if not self._listeners:
            self._sort_again(self._unsolicited)
        try:
            yield inbox
        finally:
            del self._requests[request.id]
            self._sort_again(inbox)

    @contextmanager
    def listening(self) -> Iterator[Inbox]:
        self._listeners += 1
        try:
            yield self._unsolicited
        finally:
            self._listeners -= 1

    def take(self, message: Message, data: bytes) -> None:
        if message.method is not None:
            self._sort(message, len(data))
        elif request := self._requests.get(message.id):
            request.inbox.finish(message)

    def lose(self, id: Id, fault: UpstreamFault) -> None:
        """The response to this request came, but cannot be read."""
        if request := self._requests.get(id):
            request.inbox.finish(fault)

    def end(self, for_requests: UpstreamFault, for_listeners: UpstreamFault) -> None:
        for request in self._requests.values():
            request.inbox.finish(for_requests)
        self._unsolicited.finish(for_listeners)

    def _sort_again(self, inbox: Inbox) -> None:
        for message, size in inbox.empty():
            self._sort(message, size)

    def _sort(self, message: Message, size: int) -> None:
        inbox, limits = self._inbox_for(message), self._limits
        if is_question(message) and message.method != "ping":
            for request in self._requests.values():
                request.silence.lift()  # Any of them may now be waiting for a person.
        # Twice the room for questions, which a flood of logs must not crowd out.
        room = 2 if is_question(message) else 1
        is_unheard = inbox is self._unsolicited and not self._listeners
        if inbox.size < room * limits.message_bytes and not (
            is_unheard and len(inbox.waiting) >= room * limits.replay_events
        ):
            inbox.put(message, size)
        elif not self._has_dropped:
            self._has_dropped = True
            log.warning(
                "Dropping messages of a legacy server: its client is behind by limits.replay_events "
                "or limits.message_bytes"
            )

    def _inbox_for(self, message: Message) -> Inbox:
        newest_first = [each for each in reversed(self._requests.values()) if not each.inbox.is_finished]
        if message.method == PROGRESS:
            token = _token_in(message.params)
            recipients = [each for each in newest_first if token is not None and each.progress_token == token]
        elif is_question(message) or message.method in _OF_REQUESTS or not self._listeners:
            recipients = [each for each in newest_first if each.can_ask]
        else:
            recipients = []
        return recipients[0].inbox if recipients else self._unsolicited


def _token_of(request: Message) -> object:
    with suppress(RpcError):
        return _token_in(field(request.params or {}, "_meta", Fields))
    return None


def _token_in(source: Fields | None) -> object:
    with suppress(RpcError):
        return load(source[PROGRESS_TOKEN]) if source and PROGRESS_TOKEN in source else None
    return None


class _Held:
    """One session's pipe, from before it opens until it has closed."""

    task: asyncio.Task[None]
    """The pipe lives in a task of its own, so that no cancelled request can orphan it."""

    def __init__(self, limits: LegacyLimits) -> None:
        self.dispatcher = Dispatcher(limits)
        self.usage = Usage()
        self.pipe: Pipe | None = None
        self.idle_timer: asyncio.TimerHandle | None = None
        self.is_session = False
        """The server has answered `initialize`. Until then it may be of either era, or broken."""
        self.has_served = False
        """The server has answered a request after `initialize`."""
        self.client: object = None
        """Its owner and client name. None for a stranger's."""
        self.fault: UpstreamFault | None = None
        """Why the pipe ended, or never opened."""
        self.settled = asyncio.Event()
        """Set once there is a pipe or a fault."""


class HeldLink:
    """The `Link` to a server that needs a pipe for each session.

    With `most`, the pipes are children, and it holds that many at a time. A session with no open request and
    no listener ends after `limits.child_idle_seconds`.
    """

    def __init__(self, open_pipe: OpenPipe, limits: LegacyLimits, most: int | None = None) -> None:
        self._open_pipe = open_pipe
        self._limits = limits
        self._most = most
        self._places = asyncio.Semaphore(most) if most else nullcontext()
        """A pipe that is closing keeps its place, and a new one waits for that."""
        self._sessions: dict[str, _Held] = {}
        self._runs = BackgroundTasks()
        self._closing: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self.has_children = most is not None
        self._failures = 0
        """How many children in a row have ended before they served anything."""
        self._restart_at = 0.0
        self._last_end = ""

    @property
    def is_full(self) -> bool:
        return self._most is not None and len(self._sessions) >= self._most

    async def start(self, caller: Caller) -> ServerSession:
        """Open a pipe, and send nothing on it."""
        if (delay := self._restart_at - monotonic()) > PATIENCE_SECONDS:
            raise NotSent(self._last_end, retry_after=round(delay, 1))
        if delay > 0:
            await asyncio.sleep(delay)
        if self._is_closed:
            raise NotSent("The gateway is shutting down")
        if self.is_full:
            raise NotSent(
                "Each session needs a child process, "
                f"and there are as many as limits.children ({self._most})",
                remedy="limit",
            )
        id, held = HELD + secrets.token_hex(16), _Held(self._limits)
        self._sessions[id] = held
        held.task = self._runs.spawn(self._run(id, held, caller))
        try:
            await held.settled.wait()
        except BaseException:
            self._stop(id)
            raise
        if held.fault:
            raise held.fault
        return ServerSession(id=id)

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        """A client that restarts may leave a child behind, with a lock or a place that it now needs."""
        client = _client_of(caller, initialize) if self.has_children else None
        if self.is_full:
            await self._stop_idle(client)
        closing = list(self._closing)
        try:
            return await self._open(caller, initialize, client)
        except (NotSent, OutcomeUnknown) as fault:
            is_untried = self.is_full or fault.retry_after
            if is_untried or not self.has_children or not (closing or await self._stop_idle(client)):
                raise
        if closing:
            await asyncio.wait(closing)
        self._restart_at = 0
        return await self._open(caller, initialize, client)

    async def _open(
        self, caller: Caller, initialize: Message, client: object
    ) -> tuple[Response, ServerSession]:
        remote = await self.start(caller)
        try:
            response = await self.request(remote, caller, initialize, discard, can_ask=False)
        except BaseException as problem:
            self._stop(remote.id or "")
            if isinstance(problem, SessionLost):  # A 404 would tell the client that the gateway is not here.
                raise NotSent(problem.reason, remedy=problem.cause.remedy) from None
            raise
        if held := self._sessions.get(remote.id or ""):
            held.is_session, held.client = True, client
        return response, remote

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool = True
    ) -> Response:
        async with SilenceLimit(self._limits.server_seconds) as silence:
            with (
                self._using(remote) as (pipe, dispatcher),
                dispatcher.following(request, can_ask, silence) as inbox,
            ):
                await pipe.send(caller, encode(request))
                while (message := await inbox.next()).method is not None:
                    silence.pause()
                    await deliver(message)
                    silence.restart()
                if (held := self._sessions.get(remote.id or "")) and held.is_session:
                    held.has_served, self._failures, self._restart_at = True, 0, 0
                return Response(message.result, message.error)

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        with self._using(remote) as (pipe, _):
            async with SilenceLimit(self._limits.server_seconds):
                await pipe.send(caller, encode(message))

    async def listen(
        self, remote: ServerSession, caller: Caller, cursor: Cursor, deliver: Deliver, opened: asyncio.Event
    ) -> None:
        with self._using(remote) as (_, dispatcher), dispatcher.listening() as inbox:
            opened.set()
            while True:
                await deliver(await inbox.next())

    async def try_credentials(self, caller: Caller) -> None:
        """Does nothing, since there is no way to the server outside a session."""

    async def end(self, remote: ServerSession, caller: Caller) -> None:
        if task := self._stop(remote.id or ""):
            await asyncio.wait([task])

    async def close(self) -> None:
        self._is_closed = True
        for id in list(self._sessions):
            self._stop(id)
        try:
            await self._runs.wait()
        finally:
            self._runs.cancel()  # If closing is itself cancelled, the children are hurried.

    @contextmanager
    def _using(self, remote: ServerSession) -> Iterator[tuple[Pipe, Dispatcher]]:
        id = remote.id or ""
        if (held := self._sessions.get(id)) is None or held.pipe is None:
            raise SessionLost
        if held.idle_timer:
            held.idle_timer.cancel()
        try:
            with held.usage:
                yield held.pipe, held.dispatcher
        finally:
            if not held.usage.count and id in self._sessions:
                loop = asyncio.get_running_loop()
                held.idle_timer = loop.call_later(self._limits.child_idle_seconds, self._expire, id)

    async def _run(self, id: str, held: _Held, caller: Caller) -> None:
        try:
            async with self._places, self._open_pipe(caller, held.dispatcher) as held.pipe:
                held.settled.set()
                reason = await held.pipe.read()
                if held.is_session:
                    log.info("A legacy session has ended: %s", reason)
                self._fail(id, OutcomeUnknown(reason))
        except UpstreamFault as fault:
            self._fail(id, fault)
        finally:
            self._forget(id, OutcomeUnknown("The connection to the server failed"))

    def _fail(self, id: str, fault: UpstreamFault) -> None:
        """The pipe has ended by itself, or never opened."""
        if (held := self._forget(id, fault)) and self.has_children and not held.has_served:
            self._failures += 1
            self._restart_at = monotonic() + RESTART_BACKOFF.seconds(self._failures)
            self._last_end = str(fault)

    async def _stop_idle(self, client: object) -> bool:
        """End the client's session that has been unused for longest. False if it has none."""
        expiries = {
            id: held.idle_timer.when()
            for id, held in self._sessions.items()
            if client and held.client == client and held.idle_timer and not held.usage.count
        }
        if expiries and (task := self._stop(min(expiries, key=expiries.__getitem__))):
            log.info("A legacy session has ended: it was unused, and its client needs a new child")
            await asyncio.wait([task])
        return bool(expiries)

    def _expire(self, id: str) -> None:
        log.info("A legacy session has ended: it was unused for limits.child_idle_seconds")
        self._stop(id)

    def _stop(self, id: str) -> asyncio.Task[None] | None:
        """End a session. Gives the task that is closing its pipe, unless the session had ended before."""
        if held := self._forget(id, OutcomeUnknown("The session has ended")):
            held.task.cancel()
            self._closing.add(held.task)
            held.task.add_done_callback(self._closing.discard)
            return held.task
        return None

    def _forget(self, id: str, fault: UpstreamFault) -> _Held | None:
        if held := self._sessions.pop(id, None):
            if held.idle_timer:
                held.idle_timer.cancel()
            held.fault = fault
            held.settled.set()
            held.dispatcher.end(fault, SessionLost())
        return held


def _client_of(caller: Caller, initialize: Message) -> object:
    info = as_object(load((initialize.params or {}).get("clientInfo", NULL))) or {}
    return (owner := owner_of(caller)) and (owner, info.get("name"))
