"""A modern server as one child process, shared by all requests (2026-07-28, basic/transports/stdio)."""

import asyncio
import logging
import time
from contextlib import suppress
from itertools import count

from gateway.background import BackgroundTasks
from gateway.backoff import Backoff
from gateway.protocol.envelope import ACKNOWLEDGED, LISTEN, LOG_LEVEL, PROGRESS_TOKEN, SUBSCRIPTION_ID
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import (
    Fields,
    Message,
    Notification,
    Response,
    encode_notification,
    field,
    fields,
)
from gateway.settings.models import Limits
from gateway.upstream.child import ChildProcess, Command, start_child
from gateway.upstream.seam import Notify, NotSent, OutcomeUnknown, Request, UpstreamFault
from gateway.upstream.wire import CANCELLED, PROGRESS, SilenceLimit, encode_outgoing, read_incoming

log = logging.getLogger("eragate")

RESTART_BACKOFF = Backoff(first_seconds=0.05, longest_seconds=5)
CLOSE_SECONDS = 10
"""How long closing waits for the child: longer than all the steps of `ChildProcess.stop` together."""
PATIENCE_SECONDS = 1
"""A request waits this long for a restart; otherwise it is refused at once."""


class _PendingRequest:
    """A request that the child has yet to answer, and the messages that its client has yet to take."""

    __slots__ = ("backlog", "inbox", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.inbox: asyncio.Queue[tuple[Notification | Response | UpstreamFault, int]] = asyncio.Queue()
        self.backlog = 0


class StdioUpstream:
    """Sends requests to a modern server in a child process, which it starts and restarts on demand."""

    def __init__(self, command: Command, limits: Limits, shared: bool) -> None:
        self._command = command
        self._limit = limits.message_bytes
        self._shared = shared
        self._server_seconds = limits.server_seconds
        self._ids = count(1)
        self._calls: dict[object, _PendingRequest] = {}
        self._child: ChildProcess | None = None
        self._runs = BackgroundTasks()
        self._started = asyncio.Event()
        self._vacant = asyncio.Event()
        """Set while no child is running or starting."""
        self._vacant.set()
        self._failures = 0
        self._restart_at = 0.0
        self._last_end = ""
        self._closed = False

    async def send(self, request: Request, notify: Notify) -> Response:
        id = next(self._ids)
        child = self._child
        try:
            async with SilenceLimit(self._server_seconds) as silence:
                while child is None or not child.is_open() or not child.writable.is_set():
                    child = await self._running_child()
                    await child.writable.wait()
                call = self._calls[id] = _PendingRequest(request)
                child.write(encode_outgoing(request, id))
                return await self._follow(call, silence, notify)
        finally:
            self._cancel(id)

    async def close(self) -> None:
        self._closed = True
        if self._child:
            self._child.end()
        try:
            await self._runs.close(CLOSE_SECONDS)
        finally:
            self._runs.cancel()  # If closing is itself cancelled, the child's end is hurried.

    async def _follow(self, call: _PendingRequest, silence: SilenceLimit, notify: Notify) -> Response:
        while True:
            item, size = await call.inbox.get()
            if isinstance(item, Response):
                return item
            if isinstance(item, UpstreamFault):
                raise item
            call.backlog -= size
            if item.method == ACKNOWLEDGED and call.request.method == LISTEN:
                silence.lift()
            silence.pause()
            await notify(item)
            silence.restart()

    def _cancel(self, id: object) -> None:
        if self._calls.pop(id, None) and self._child:
            self._child.write(encode_notification(CANCELLED, fields(requestId=id)))

    async def _running_child(self) -> ChildProcess:
        if self._child and not self._child.is_open():
            await self._vacant.wait()
        if self._closed:
            raise NotSent("The gateway is shutting down")
        if self._vacant.is_set():
            delay = self._restart_at - time.monotonic()
            if delay > PATIENCE_SECONDS:
                raise NotSent(self._last_end, retry_after=round(delay, 1), remedy="command")
            self._vacant.clear()
            self._started.clear()
            # The child runs in a task of its own, so that a cancelled request cannot orphan it.
            self._runs.spawn(self._run(max(delay, 0)))
        await self._started.wait()
        if self._child is None:
            raise NotSent(self._last_end, remedy="command")
        return self._child

    async def _run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        try:
            child = await start_child(self._command, self._limit, self._take, self._finish)
        except NotSent as fault:
            self._ended(str(fault))
            return
        finally:
            self._started.set()
        self._child = child
        try:
            if self._closed:
                child.end()
            await child.ending.wait()
            how = "was stopped" if self._closed else await child.describe_end()
            self._ended(f"The server's process {how}", child.last_words)
        finally:
            await child.stop()

    def _ended(self, reason: str, last_words: str = "") -> None:
        """Fail the open requests with `reason`. `last_words` may hold secrets, so they are only logged."""
        if not self._closed:
            mount = self._command.mount and f"Mount {self._command.mount}: "
            log.warning("%s%s%s", mount, reason, last_words and f". Its last words:\n{last_words}")
        self._child, self._last_end = None, reason
        self._failures += 1
        self._restart_at = time.monotonic() + RESTART_BACKOFF.seconds(self._failures)
        for id in list(self._calls):
            self._finish(id, OutcomeUnknown(reason, remedy="command"))
        self._vacant.set()

    def _finish(self, id: object, outcome: Response | UpstreamFault) -> None:
        if call := self._calls.pop(id, None):
            call.inbox.put_nowait((outcome, 0))

    def _take(self, message: Message, line: bytes) -> None:
        id = self._owner(message)
        if (call := self._calls.get(id)) is None:
            return
        item = read_incoming(call.request, message)
        if isinstance(item, Response):
            self._failures = 0
            self._finish(id, item)
        elif item and call.backlog <= self._limit:
            call.backlog += len(line)
            call.inbox.put_nowait((item, len(line)))
        elif item and call.request.method == LISTEN:
            # Progress and logs can be spared, but a listener must learn that it missed something.
            self._cancel(id)
            reason = f"More notifications are waiting than limits.message_bytes ({self._limit}) allows"
            call.inbox.put_nowait((OutcomeUnknown(reason, remedy="limit"), 0))

    def _owner(self, message: Message) -> object:
        """The id of the request that a message belongs to."""
        if message.method is None:
            return message.id
        params = message.params or {}
        with suppress(RpcError):
            if message.method == PROGRESS:
                return field(params, PROGRESS_TOKEN, int)
            if message.method == CANCELLED:
                return field(params, "requestId", int)
            if subscription := field(field(params, "_meta", Fields) or {}, SUBSCRIPTION_ID, int):
                return subscription
        # A log names no request, so on a shared child it might reach the wrong person.
        if message.method == "notifications/message" and not self._shared:
            for id, call in reversed(self._calls.items()):
                if LOG_LEVEL in call.request.meta and call.request.method != LISTEN:
                    return id
        return None
