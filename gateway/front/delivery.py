"""Noticing that a client has stopped taking a large message, and cutting a client off."""

import asyncio
import logging

from gateway.shares.budget import Account, Hold
from gateway.shares.shortages import described

log = logging.getLogger("eragate")

LOOK_SECONDS = 0.25
STALLED_LOOKS = 4
"""Looks are counted instead of seconds, so that a busy event loop is not blamed on the client."""
_TOO_SLOW = "that did not take a message within limits.client_seconds"


def cut_off(transport: asyncio.Transport | None, account: Account, why: str = _TOO_SLOW) -> None:
    if transport and not transport.is_closing():
        peer = (transport.get_extra_info("peername") or ["an unknown address"])[0]
        log.warning("Cut off a client %s (%s, connected from %s)", why, described(account.name), peer)
        transport.abort()


class Delivery:
    """A large message on its way to a client. While the client takes nothing, others may claim its room."""

    __slots__ = ("_hold", "_idle_looks", "_pending", "_timer", "_transport")

    def __init__(self, hold: Hold, transport: asyncio.Transport | None) -> None:
        self._hold = hold
        self._transport = transport
        self._pending = self._idle_looks = 0
        self._timer = asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look)
        hold.keep()

    def note_progress(self) -> None:
        self._idle_looks = 0
        self._hold.account.budget.stalled.pop(self._give_way, None)

    def end(self, down_to: int | None = None) -> None:
        """`down_to` is what the hold's task still needs, if that is less than it has."""
        self._timer.cancel()
        self.note_progress()
        self._hold.release(self._hold.size if down_to is None else down_to)

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look)
        if self._transport is None or self._transport.is_closing():
            return
        before, self._pending = self._pending, self._transport.get_write_buffer_size()
        if self._pending < before:
            self.note_progress()
            return
        self._idle_looks += 1
        if self._idle_looks == STALLED_LOOKS:
            self._hold.account.budget.note_stall(self._give_way, self._hold)

    def _give_way(self) -> None:
        why = "that had stopped reading, since another caller needed its room in limits.buffer_bytes"
        cut_off(self._transport, self._hold.account, why)
