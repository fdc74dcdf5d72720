"""One `subscriptions/listen` request, reopened whenever it ends (2026-07-28, patterns/subscriptions)."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from gateway.background import BackgroundTasks, is_set_within
from gateway.protocol.envelope import ACKNOWLEDGED, SUBSCRIPTION_ID, split_meta, with_meta
from gateway.protocol.errors import INVALID_PARAMS, RpcError, ServerRefusal
from gateway.protocol.jsonrpc import Fields, Notification, Response, field
from gateway.upstream.retry import BACKOFF, pause_after
from gateway.upstream.seam import Notify, NotSent, OutcomeUnknown, UpstreamFault

log = logging.getLogger("eragate")

UPDATED = "notifications/resources/updated"
LIST_CHANGES = {
    "toolsListChanged": "notifications/tools/list_changed",
    "promptsListChanged": "notifications/prompts/list_changed",
    "resourcesListChanged": "notifications/resources/list_changed",
}

ListenFailure = RpcError | UpstreamFault
Deliver = Callable[[Notification], None]


class ListenFilter(Struct, omit_defaults=True):
    """The notifications that a listen asks for, or that a server accepts."""

    toolsListChanged: bool | None = None
    promptsListChanged: bool | None = None
    resourcesListChanged: bool | None = None
    resourceSubscriptions: list[str] | None = None


class StreamOwner(Protocol):
    """What a stream needs of the group that opened it."""

    patience: float
    """Seconds to wait for an acknowledgment."""

    async def listen(self, wanted: ListenFilter, notify: Notify) -> Response: ...

    def settled(self, stream: "ListenStream") -> None:
        """The stream was acknowledged, or it failed."""

    def heard(self, stream: "ListenStream", notification: Notification) -> None: ...


class ListenStream:
    """Keeps one listen open, reopening it after a back-off, until its task is cancelled."""

    def __init__(self, owner: StreamOwner, wanted: ListenFilter, tasks: BackgroundTasks) -> None:
        self.wanted = wanted
        self.accepted = ListenFilter()
        self.live = False
        self.failure: ListenFailure | None = None
        self.tried = asyncio.Event()
        """Set once the current attempt has been acknowledged or has failed."""
        self._owner = owner
        self._hurry = asyncio.Event()
        self.task = tasks.spawn(self._run())

    def hurry(self) -> None:
        """Cut a back-off short, because a subscriber is waiting."""
        if self.failure:
            self._hurry.set()

    async def _run(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            self.failure = await self._attempt()
            # A server that acknowledges and then hangs up at once is backed off from too.
            lasted = self.live and time.monotonic() - began > BACKOFF.longest_seconds
            failures = 1 if lasted else failures + 1
            if self.live and isinstance(self.failure, OutcomeUnknown) and self.failure.status is None:
                log.info("A listen stream broke, and will be reopened: %s", self.failure)
            else:
                log.debug("A listen stream ended: %s", self.failure)
            self.live = False
            self._hurry.clear()
            self.tried.set()
            self._owner.settled(self)
            await is_set_within(self._hurry, pause_after(failures, self.failure))

    async def _attempt(self) -> ListenFailure:
        async def notify(notification: Notification) -> None:
            if notification.method == ACKNOWLEDGED and not self.live:
                self._accept(notification.params)
                unacknowledged.reschedule(None)
                self._owner.settled(self)
            elif self.live:
                with suppress(RpcError):
                    params, meta = split_meta(notification.params)
                    meta.pop(SUBSCRIPTION_ID, None)
                    self._owner.heard(self, Notification(notification.method, with_meta(params, meta)))

        try:
            async with asyncio.timeout(self._owner.patience) as unacknowledged:
                response = await self._owner.listen(self.wanted, notify)
        except TimeoutError:
            return NotSent(f"The server did not acknowledge a listen within {self._owner.patience:g} s")
        except (RpcError, UpstreamFault) as failure:
            return failure
        if response.error is None:
            return NotSent("The server ended the listen stream")
        return ServerRefusal(response.error)

    def _accept(self, params: Fields) -> None:
        self.accepted = field(params, "notifications", ListenFilter) or ListenFilter()
        uris = self.wanted.resourceSubscriptions or []
        # The URIs are counted, not compared: a server may spell one its own way. The newest is last.
        if len(self.accepted.resourceSubscriptions or ()) < len(uris):
            raise RpcError(INVALID_PARAMS, "The server did not accept the subscription", {"uri": uris[-1]})
        self.live, self.failure = True, None
        self.tried.set()
