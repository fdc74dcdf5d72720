"""Counting a server's message in its caller's share of the budget, while it arrives."""

import asyncio

from gateway.shares.budget import SMALL_BYTES, Account
from gateway.upstream.seam import OutcomeUnknown
from gateway.upstream.silence import SilenceLimit

WAIT_SECONDS = 600


class Intake:
    """The bytes of the message that one reply is bringing. With no room for them, reading pauses."""

    __slots__ = ("_account", "_before", "_has_paused", "_is_whole", "_silence", "_size")

    def __init__(self, account: Account, silence: SilenceLimit | None) -> None:
        self._account = account
        self._silence = silence
        self._size = 0
        self._is_whole = self._has_paused = False
        self._before: int | None = None
        """What the task held before this message, once the message is large enough to count."""

    def note(self, chunk: bytes, ends_message: bool) -> bool:
        """Count a chunk. True if `make_room` must follow."""
        self._size += len(chunk)
        # Keep-alive comments end in a blank line too, and must not add up.
        self._is_whole = ends_message or (self._before is None and chunk.endswith((b"\n\n", b"\n\r\n")))
        return self._size >= SMALL_BYTES

    def pass_on(self) -> None:
        """Give back a whole message's room: its reader has come for more, and so has dealt with it."""
        if self._is_whole:
            if self._before is not None:
                self._account.hold().shrink(self._before)
            self._size, self._before, self._is_whole = 0, None, False

    async def make_room(self) -> None:
        hold = self._account.hold()
        if self._before is None:
            self._before = hold.size
        if hold.cover(self._size, may_overdraw=True):
            return
        if not self._has_paused:
            self._has_paused = True
            self._account.budget.note_pause()
        if self._silence:
            self._silence.pause()
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await hold.wait_to_cover(self._size)
        except TimeoutError:
            raise OutcomeUnknown(self._account.budget.refusal) from None
        if self._silence:
            self._silence.restart()
