"""LEGACY: a WebSocket connection that stays within `limits.connections` and `limits.buffer_bytes`."""

import asyncio
from collections import deque
from collections.abc import Callable
from copy import copy
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.protocol import Event

from gateway.front.connections import HEAD_BYTES, OpenConnections, cut_off
from gateway.quota import UNCOUNTED, Account, Hold

CLOSE_SECONDS = 1
FRAME_BYTES = 200
"""Roughly what a frame takes beside its data, so that a flood of empty ones counts too."""
UNREAD_PONGS = 100


class LimitedConnection(ServerConnection):
    """Counts each message from its first byte until it is `taken`. With no room, it closes with 1013."""

    def __init__(self, all_open: OpenConnections, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.account = UNCOUNTED
        self.hold = Hold(UNCOUNTED)
        self._all_open = all_open
        self._head_bytes = 0
        self._messages = deque([0])
        """The size of each message that is not yet taken. The last is still arriving."""
        self._queued_bytes = 0
        self._unread_pongs = 0
        self._is_refused = False
        self._note_refusal: Callable[[str], None] | None = None

    @property
    def is_sending(self) -> bool:
        return False  # Closing a WebSocket waits for its messages.

    def claim(self, account: Account, note_refusal: Callable[[str], None]) -> bool:
        """False if that caller may have no more connections."""
        self.hold, self._note_refusal = Hold(account), note_refusal
        return self.transport.is_closing() or self._all_open.claim(self, account)

    def taken(self) -> None:
        """The oldest message has been dealt with."""
        self._queued_bytes -= self._messages.popleft()
        self.hold.shrink(self._counted_bytes())

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all_open.add(self, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all_open.remove(self)
        self.hold.release()

    def data_received(self, data: bytes) -> None:
        if self.account is UNCOUNTED:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self.abort()
                return
        super().data_received(data)
        self._find_room()

    def process_event(self, event: Event) -> None:
        if self._is_refused:
            return
        if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
            self._messages[-1] += (size := len(event.data) + FRAME_BYTES)
            self._queued_bytes += size
            if not self._find_room():
                return
            if event.fin:
                self._messages.append(0)
            # The library's parser keeps its last frame until the next one comes.
            parsed, event = event, copy(event)
            parsed.data = b""
        elif isinstance(event, Frame) and event.opcode is Opcode.PING:
            # The library writes a pong however full the buffer is.
            self._unread_pongs = self._unread_pongs + 1 if self.paused else 0
            if self._unread_pongs > UNREAD_PONGS:
                cut_off(self.transport, self.account, "that sends pings and reads nothing")
        super().process_event(event)

    def _counted_bytes(self) -> int:
        return self._queued_bytes + len(self.protocol.reader.buffer)

    def _find_room(self) -> bool:
        if not self._is_refused and not self.hold.cover(self._counted_bytes()):
            self._is_refused, reason = True, self.account.budget.refusal
            self.protocol.fail(CloseCode.TRY_AGAIN_LATER, reason)
            self.send_data()
            self.loop.call_later(CLOSE_SECONDS, self.abort)
            if self._note_refusal:
                self._note_refusal(reason)
        return not self._is_refused
