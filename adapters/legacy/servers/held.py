"""LEGACY: sessions that each live and end with a pipe of their own, in this process."""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from adapters.legacy.reshape.payloads import as_object
from adapters.legacy.servers.link import HELD, Cursor, Deliver, ServerSession, SessionLost, discard
from adapters.legacy.servers.pipe import Dispatcher, OpenPipe, Pipe
from adapters.legacy.settings import LegacyLimits
from gateway.background import BackgroundTasks, Usage
from gateway.protocol.jsonrpc import NULL, Message, Response, encode, load
from gateway.upstream.context import owner_of
from gateway.upstream.seam import Caller, NotSent, OutcomeUnknown, UpstreamFault
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.stdio import PATIENCE_SECONDS, RESTART_BACKOFF

log = logging.getLogger("eragate")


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
