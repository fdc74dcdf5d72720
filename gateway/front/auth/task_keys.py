"""The keys that sign task ids where the settings name none. A shared store makes them every process's."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import msgspec

from gateway.background import BackgroundTasks
from gateway.store.base import Store, StoreError
from gateway.store.change import change

OWNER, NAME = "eragate:keys", "tasks"
"""The record's place in the store. It is no session and has no caller, so it is never evicted."""
SYNC_SECONDS = 5
RENEW_SECONDS = 24 * 3600
KEPT_SECONDS = 30 * 24 * 3600


class _Record(msgspec.Struct):
    keys: list[bytes]
    saved_at: float
    format: Literal[1] = 1


class TaskKeys:
    """The first key signs, and any verifies.

    There is one, unless a process had to sign before it could read the store. Its own then joins the others.
    """

    def __init__(self, *keys: bytes) -> None:
        self.keys = list(keys)
        self._store: Store | None = None
        self._is_stored = False

    @asynccontextmanager
    async def kept_in(self, store: Store, are_needed: Callable[[], bool]) -> AsyncIterator[None]:
        """Renews the record, and writes it again if the store has lost it."""

        async def keep() -> None:
            while True:
                if are_needed():
                    with suppress(StoreError):
                        await self.sync()
                await asyncio.sleep(SYNC_SECONDS)

        self._store, keeping = store, BackgroundTasks()
        keeping.spawn(keep())
        try:
            yield
        finally:
            await keeping.close()

    async def prepare(self) -> None:
        """Have a key to sign with. The task exists by now, so a store that fails must not cost its id."""
        if not self._is_stored:
            with suppress(StoreError):
                await self.sync()
        self.keys = self.keys or [secrets.token_bytes(32)]

    async def sync(self) -> None:
        """Learn the store's keys, and add ours to them. Raises `StoreError`."""
        if self._store:
            if saved := await change(self._store, OWNER, NAME, _Record, self._joined, lambda _: KEPT_SECONDS):
                self._learn(saved)
            self._is_stored = True

    def _joined(self, stored: _Record | None) -> _Record | None:
        """A new key is not ours until it is saved, since another process may win the race."""
        record = stored or _Record([], 0)
        self._learn(record)
        wanted = self.keys or [secrets.token_bytes(32)]
        is_current = wanted == record.keys and time.time() < record.saved_at + RENEW_SECONDS
        return None if is_current else _Record(wanted, time.time())

    def _learn(self, record: _Record) -> None:
        self.keys = list(dict.fromkeys([*record.keys, *self.keys]))
