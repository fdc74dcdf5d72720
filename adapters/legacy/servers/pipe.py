"""LEGACY: a pipe carries the messages of one session both ways, and does not say which request caused each.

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
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from adapters.legacy.servers.link import is_question
from gateway.protocol.envelope import PROGRESS_TOKEN
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Id, Message, field, load
from gateway.settings.models import Limits
from gateway.upstream.seam import Caller, UpstreamFault
from gateway.upstream.silence import SilenceLimit
from gateway.upstream.wire import CANCELLED, PROGRESS

log = logging.getLogger("eragate")

_OF_REQUESTS = ("notifications/message", CANCELLED)
"""The notifications that go to an open request, even if the session has a listener."""


class Pipe(Protocol):
    """A child's standard streams, or the stream of an HTTP+SSE server with the URL for its messages."""

    async def send(self, caller: Caller, message: bytes) -> None: ...

    async def read(self) -> str:
        """Wait until the pipe ends by itself, and say why in words fit for a client."""


class Receiver(Protocol):
    """Gets what comes out of a pipe."""

    def take(self, message: Message, data: bytes) -> None:
        """A message, decoded and as the server wrote it."""

    def lose(self, id: Id, fault: UpstreamFault) -> None:
        """The response to this request came, but cannot be read."""


OpenPipe = Callable[[Caller, Receiver], AbstractAsyncContextManager[Pipe]]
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
    """Sorts the messages of one pipe into inboxes. It is the pipe's `Receiver`."""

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
