"""The keys that sign task ids where the settings name none. A shared store makes them every process's."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import msgspec

from gateway.background import BackgroundTasks
from gateway.store.base import Store, StoreError, read_record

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
        while self._store:
            stored = await self._store.load(OWNER, NAME)
            record = read_record(stored, _Record) if stored else _Record([], 0)
            self.keys = list(dict.fromkeys([*record.keys, *self.keys]))
            wanted = self.keys or [secrets.token_bytes(32)]
            if wanted == record.keys and time.time() < record.saved_at + RENEW_SECONDS:
                self._is_stored = True
                return
            # Whoever wins a race, the next turn reads the winner's key.
            value = msgspec.json.encode(_Record(wanted, time.time()))
            await self._store.save(OWNER, NAME, stored.revision if stored else 0, value, KEPT_SECONDS)
