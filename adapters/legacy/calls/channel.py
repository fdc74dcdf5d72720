"""LEGACY: where the messages of one request go. Transports implement it."""

from collections.abc import Sequence
from typing import Protocol

from gateway.front.responder import Outgoing, error_in_place_of
from gateway.quota import SMALL_BYTES, Account, Hold
from gateway.upstream.seam import Challenge


class ReplyChannel(Protocol):
    """The way to a client for one request's messages.

    Writing never raises: a reader that is gone, or stalled for `limits.client_seconds`, is cut off.
    """

    resumable: bool
    """Whether the channel is an event stream that a client can resume with `Last-Event-ID`."""
    can_ask: bool
    """Whether a request that is sent on this channel reaches the client."""

    async def send(self, messages: Sequence[Outgoing]) -> None: ...

    async def finish(self, response: Outgoing | None) -> None:
        """Send the response and end the channel. None ends it without a response."""

    def challenge(self, challenge: Challenge) -> bool:
        """Finish with a real HTTP challenge, if that is still possible."""


class BatchChannel:
    """Gathers the responses to a batch into one array (2025-03-26, basic/index)."""

    resumable = False

    def __init__(self, channel: ReplyChannel, requests: int, account: Account) -> None:
        self.can_ask = channel.can_ask
        self._channel = channel
        self._open = requests
        self._responses: list[bytes] = []
        self._account = account
        self._hold = Hold(account)

    async def send(self, messages: Sequence[Outgoing]) -> None:
        await self._channel.send([(None, data) for _, data in messages])

    async def finish(self, response: Outgoing | None) -> None:
        if response:
            self._gather(response[1])
        self._open -= 1
        if not self._open:
            array = b"[%b]" % b",".join(self._responses)
            if self._hold.size:
                self._account.hold().take_over(self._hold)
            await self._channel.finish((None, array) if self._responses else None)

    def _gather(self, response: bytes) -> None:
        if len(response) >= SMALL_BYTES:
            self._account.hold().shrink(0)  # The response passes from its call's hold to the batch's.
            if not self._hold.cover(self._hold.size + len(response)):
                response = error_in_place_of(response, self._account)
        self._responses.append(response)

    def challenge(self, challenge: Challenge) -> bool:
        # A client repeats a challenged POST whole, and other items of this one may have run.
        return False
