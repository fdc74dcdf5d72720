"""Keeps each mount's history in a shared store, off the path of every call."""

import asyncio
from collections.abc import Callable, Mapping

import msgspec

from gateway.background import BackgroundTasks, is_set_within
from gateway.migration.history import History, HistoryRecord, HistoryTally
from gateway.store.base import Store, StoreError, read_record

OWNER = "eragate:status"
"""The histories' key in the store, in place of a session's id. It is not counted as a session."""
SYNC_SECONDS = 5
HEARTBEAT_SECONDS = 600
GAP_SECONDS = 3600
"""A record that nobody kept for this long may have missed clients: an earlier release keeps none."""
KEPT_SECONDS = 30 * 24 * 3600
ATTEMPTS = 8
"""Workers that stop together all save at once, and each round has one winner."""


class HistoryKeeper:
    """Adds what this process has seen to each mount's record, and reads what the others have added."""

    def __init__(self, store: Store, histories: Callable[[], Mapping[str, History]]) -> None:
        self._store = store
        self._histories = histories
        self._turn = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._running = BackgroundTasks()

    async def __aenter__(self) -> None:
        """Read the store before serving, so that a trip from before a restart applies to the first client."""
        await self.sync()
        self._running.spawn(self._run())

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        await self._running.wait()

    async def _run(self) -> None:
        """The loop is never cancelled: a save cut short may have happened, and would count twice."""
        while not await is_set_within(self._stopping, SYNC_SECONDS):
            await self.sync()
        await self.sync()

    async def sync(self) -> None:
        """Save and reload every mount's history. If the store is down, the counts wait for the next sync."""
        async with self._turn:
            await asyncio.gather(*(self._sync(*each) for each in self._histories().items()))

    async def _sync(self, mount: str, history: History) -> None:
        try:
            for _ in range(ATTEMPTS):
                if await self._try_sync(f"mount:{mount}", history):
                    break
            history.store_problem = None
        except StoreError as problem:
            history.store_problem = str(problem)

    async def _try_sync(self, name: str, history: History) -> bool:
        """Load one history and save what is new in it. False if another process saved first."""
        stored, now = await self._store.load(OWNER, name), history.clock()
        record = read_record(stored, HistoryRecord) if stored else HistoryRecord(now, 0)
        if now - record.until > GAP_SECONDS:
            record.since = now
        if stored:
            history.note_loaded(record)
        if not history.has_news and now - record.until < HEARTBEAT_SECONDS:
            return True
        # `until` must grow with every save: by it, the status picks the newest of its workers' copies.
        until = max(now, record.until + 0.001)
        record = HistoryTally([record, history.begin_saving()]).as_record(record.since, until)
        revision, value = stored.revision if stored else 0, msgspec.json.encode(record)
        if is_saved := await self._store.save(OWNER, name, revision, value, KEPT_SECONDS):
            history.note_saved(record)
        return is_saved
