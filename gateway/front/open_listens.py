"""Ending `subscriptions/listen` requests in good order (2026-07-28, basic/patterns/subscriptions)."""

import asyncio

from gateway.protocol.envelope import ACKNOWLEDGED
from gateway.protocol.jsonrpc import Notification, Response, fields
from gateway.upstream.seam import Notify, Request, Upstream

ACKNOWLEDGE_SECONDS = 1
"""How long ending a listen waits for the server's acknowledgment, which must precede the result."""


class Listen:
    """One listen request that the gateway can end, with the result that tells its client to listen again."""

    def __init__(self) -> None:
        self._deadline: asyncio.Timeout | None = None
        self._is_acknowledged = False
        self._is_ending = False

    async def send(self, upstream: Upstream, request: Request, notify: Notify) -> Response:
        async def pass_on(notification: Notification) -> None:
            await notify(notification)
            if notification.method == ACKNOWLEDGED:
                self._is_acknowledged = True
                if self._is_ending:
                    self.end()

        try:
            async with asyncio.timeout(ACKNOWLEDGE_SECONDS if self._is_ending else None) as self._deadline:
                return await upstream.send(request, pass_on)
        except TimeoutError:
            return Response(fields(resultType="complete"))
        finally:
            self._deadline = None

    def end(self) -> None:
        self._is_ending = True
        if self._deadline and not self._deadline.expired():
            grace = 0 if self._is_acknowledged else ACKNOWLEDGE_SECONDS
            self._deadline.reschedule(asyncio.get_running_loop().time() + grace)


class OpenListens:
    """The listens that pass through one endpoint or server, to be ended when that closes."""

    def __init__(self) -> None:
        self._listens: set[Listen] = set()
        self._is_ending = False

    def __len__(self) -> int:
        return len(self._listens)

    async def send(
        self, upstream: Upstream, request: Request, notify: Notify, listen: Listen | None = None
    ) -> Response:
        """Serve one listen request. Pass a `listen` of your own to be able to end this one alone."""
        self._listens.add(listen := listen or Listen())
        if self._is_ending:
            listen.end()
        try:
            return await listen.send(upstream, request, notify)
        finally:
            self._listens.remove(listen)

    def end(self) -> None:
        """End the listens that are open, and any that come later."""
        if not self._is_ending:
            self._is_ending = True
            for listen in self._listens:
                listen.end()
