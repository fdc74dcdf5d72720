"""All of `ask` that outlives a reload: the parked calls, and the tabs that show them."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from gateway.ask.browser import open_in_browser
from gateway.ask.parking import Parking
from gateway.ask.record import ParkedCall, Stage, give_tab, scope_of
from gateway.background import BackgroundTasks
from gateway.store.base import CurrentLimits, Store, StoreError
from gateway.upstream.seam import Caller

PATH = "/ask/"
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


MOST_ASKERS = 4096


class KnownAskers:
    """The tools, prompts and resources that this process has seen ask what some client could not show."""

    def __init__(self) -> None:
        self._hashes: dict[int, None] = {}
        """The askers' hashes, oldest first. A name may be long, so it is not kept."""

    def __contains__(self, asker: object) -> bool:
        return hash(asker) in self._hashes

    def add(self, asker: object) -> None:
        self._hashes[hash(asker)] = None
        if len(self._hashes) > MOST_ASKERS:
            del self._hashes[next(iter(self._hashes))]


class OpenQuestions:
    """The parked calls, their page and their tabs: one for a process.

    `base_url` gives the root, as a person reaches it, of the app that serves the page.
    """

    def __init__(self, store: Store, limits: CurrentLimits, base_url: Callable[[], str]) -> None:
        self.limits = limits
        self.parking = Parking(store, limits)
        self.tabs = Tabs(self.parking)
        self.askers = KnownAskers()
        self.is_holding = True
        self.base_url = base_url
        self._tasks = BackgroundTasks(expected=(StoreError,))

    def url_of(self, parked: ParkedCall) -> str:
        return self.base_url().rstrip("/") + PATH + parked.id

    def end_soon(self, parked: ParkedCall, stage: Stage, only_from: Stage) -> None:
        """End a parked call in the background, so that a slow store delays no result and no cancellation."""
        self._tasks.spawn(self.parking.end(parked, stage, only_from))

    def withdraw(self, caller: Caller) -> None:
        """The caller's legacy session has ended. If it was anonymous, nobody can collect its answers now."""
        if caller.session and not caller.owner:
            self._tasks.spawn(self.parking.withdraw_all(scope_of(caller)))

    def stop_holding(self) -> None:
        """For a shutdown: calls that wait for a person return, and their questions stay open."""
        self.is_holding = False

    async def close(self) -> None:
        """Finish the background writes. The store must still be open."""
        self.stop_holding()
        await self.tabs.close()
        await self._tasks.close(self.limits().store_seconds)
