"""The browser tabs that show questions."""

import asyncio
import logging
from time import monotonic

from gateway.ask.browser import open_in_browser
from gateway.ask.parking import Parking
from gateway.ask.record import ParkedCall, give_tab
from gateway.background import BackgroundTasks

MOST_TABS = 3
WATCHED_SECONDS = 5
"""A page that waits for the next round reloads more often than this."""

log = logging.getLogger("eragate")


class Tabs:
    """Opens a tab for a question, and knows which pages are still open in one."""

    def __init__(self, parking: Parking) -> None:
        self._parking = parking
        self._opened: set[str] = set()
        self._opening = asyncio.Lock()
        self._seen: dict[str, float] = {}
        """When each page was last served, oldest first."""
        self._launches = BackgroundTasks()

    def note_view(self, id: str) -> None:
        now = monotonic()
        self._seen.pop(id, None)
        self._seen[id] = now
        while self._seen[oldest := next(iter(self._seen))] < now - WATCHED_SECONDS:
            del self._seen[oldest]

    def is_watched(self, id: str) -> bool:
        return id in self._seen and self._seen[id] >= monotonic() - WATCHED_SECONDS

    async def open(self, parked: ParkedCall, url: str) -> None:
        """Open a tab for the question, unless `MOST_TABS` other tabs still wait for an answer."""
        async with self._opening:
            for id in list(self._opened):
                other = await self._parking.get(id)
                if not (other and other.stage == "person" and other.has_tab):
                    self._opened.remove(id)
            if len(self._opened) < MOST_TABS and await self._parking.change(parked.id, give_tab):
                self._opened.add(parked.id)
                self._launches.spawn(self._launch(parked, url))

    async def close(self) -> None:
        await self._launches.close()

    async def _launch(self, parked: ParkedCall, url: str) -> None:
        if not await open_in_browser(url):
            log.warning("No browser could be opened for a question: set BROWSER, or use --ask link")
            await self._parking.end(parked, "no_browser", only_from="person")
