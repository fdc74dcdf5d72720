"""Keeps each mount's history in a shared store, off the path of every call."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from gateway.background import BackgroundTasks, is_set_within
from gateway.migration.history import History, HistoryRecord, HistoryTally
from gateway.store.base import Store, StoreError, change

OWNER = "eragate:status"
"""The histories' key in the store, in place of a session's id. It is not counted as a session."""
SYNC_SECONDS = 5
HEARTBEAT_SECONDS = 600
GAP_SECONDS = 3600
"""A record that nobody kept for this long may have missed clients: an earlier release keeps none."""
KEPT_SECONDS = 30 * 24 * 3600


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
        edit = partial(_with_news, history)
        try:
            if saved := await change(
                self._store, OWNER, f"mount:{mount}", HistoryRecord, edit, lambda _: KEPT_SECONDS
            ):
                history.note_saved(saved)
            history.store_problem = None
        except StoreError as problem:
            history.store_problem = str(problem)


def _with_news(history: History, stored: HistoryRecord | None) -> HistoryRecord | None:
    """Read a stored history, and add what is new in this process. None if there is nothing to save."""
    now = history.clock()
    record = stored or HistoryRecord(now, 0)
    if now - record.until > GAP_SECONDS:
        record.since = now
    if stored:
        history.note_loaded(record)
    if not history.has_news and now - record.until < HEARTBEAT_SECONDS:
        return None
    # `until` must grow with every save: by it, the status picks the newest of its workers' copies.
    until = max(now, record.until + 0.001)
    return HistoryTally([record, history.begin_saving()]).as_record(record.since, until)
