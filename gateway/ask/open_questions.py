"""All of `ask` that outlives a reload: the parked calls, and the tabs that show them."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from gateway.ask.browser import has_browser, has_terminal, open_in_browser
from gateway.ask.parking import Parking
from gateway.ask.record import Outcome, ParkedCall, Stage, scope_of
from gateway.background import BackgroundTasks, until
from gateway.front.entrance import CurrentEntrance
from gateway.front.http import Refusal
from gateway.settings.models import Limits
from gateway.store.base import Store, StoreError
from gateway.upstream.seam import Caller, owner_of

PATH = "/ask/"
POLL_SECONDS = 0.5
DROP_POLL_SECONDS = 5
MOST_TABS = 3
WATCHED_SECONDS = 5
"""An open page is heard from more often than this."""
LAUNCH_SECONDS = 10
"""How long a browser may take to load a new tab."""
LAST_PAGE_SECONDS = 2.5
MOST_REMEMBERED = 4096

log = logging.getLogger("eragate")


class Recent:
    """When each of the latest few thousand things was noted. A name may be long, so only its hash is kept."""

    def __init__(self, kept_seconds: float = 60) -> None:
        self._kept_seconds = kept_seconds
        self._times: dict[int, float] = {}

    def note(self, thing: object) -> None:
        self.forget(thing)
        self._times[hash(thing)] = now = monotonic()
        while (
            len(self._times) > MOST_REMEMBERED or now - next(iter(self._times.values())) > self._kept_seconds
        ):
            del self._times[next(iter(self._times))]

    def forget(self, thing: object) -> None:
        self._times.pop(hash(thing), None)

    def has(self, thing: object, within_seconds: float = float("inf")) -> bool:
        return (noted := self._times.get(hash(thing))) is not None and monotonic() - noted < within_seconds


class Tabs:
    """Opens a tab for a question, and knows which pages are still open in one."""

    def __init__(self, parking: Parking) -> None:
        self._parking = parking
        self._opened: set[str] = set()
        self._opening = asyncio.Lock()
        self._launched, self._viewed = Recent(), Recent()
        self._launches = BackgroundTasks()

    def note_view(self, parked: ParkedCall) -> None:
        """A page that says how its call ended is the tab's last."""
        self._launched.forget(parked.id)
        (self._viewed.forget if parked.has_ended else self._viewed.note)(parked.id)

    def is_watched(self, id: str) -> bool:
        return self._viewed.has(id, WATCHED_SECONDS) or self._launched.has(id, LAUNCH_SECONDS)

    async def open(self, parked: ParkedCall, url: str) -> bool:
        """Have a tab show the question. False while `MOST_TABS` other tabs still wait for an answer."""
        async with self._opening:
            if self.is_watched(parked.id):
                return True
            for id in list(self._opened):
                other = await self._parking.get(id)
                if not (other and other.stage == "person" and self.is_watched(id)):
                    self._opened.remove(id)
            if len(self._opened) >= MOST_TABS:
                return False
            self._opened.add(parked.id)
            self._launched.note(parked.id)
            self._launches.spawn(self._launch(parked, url))
            return True

    async def close(self) -> None:
        await self._launches.close()

    async def _launch(self, parked: ParkedCall, url: str) -> None:
        if has_terminal():  # Not through `logging`, since the link must reach no file.
            sys.stderr.write(f"{parked.name[:80]!r} has a question for you: {url}\n")
            if has_browser():
                await open_in_browser(url)
        elif not await open_in_browser(url):
            log.warning("No browser could be opened for a question: set BROWSER, or use --ask link")
            await self._parking.end(parked, "no_browser", only_from="person")


class OpenQuestions:
    """The parked calls and their tabs: one for a process.

    `base_url` gives the root, as a person reaches it, of the app that serves the page.
    `ends_with_client`: the process, and so the page, may end as soon as a client has its result.
    """

    def __init__(
        self,
        store: Store,
        entrance: CurrentEntrance,
        base_url: Callable[[], str],
        ends_with_client: bool = False,
    ) -> None:
        self.entrance = entrance
        self.base_url = base_url
        self.parking = Parking(store, self.limits)
        self.tabs = Tabs(self.parking)
        self.askers = Recent(float("inf"))
        """The tools, prompts and resources that have asked what some client could not show."""
        self.held: Counter[str] = Counter()
        """How many calls wait here for each parked call."""
        self.is_holding = True
        self._ends_with_client = ends_with_client
        self._writes = BackgroundTasks(expected=(StoreError,))
        self._watches = BackgroundTasks()

    def limits(self) -> Limits:
        return self.entrance().settings.limits

    def url_of(self, parked: ParkedCall, caller: Caller) -> str:
        """Without `http.public_url`, a link names the host at which its caller reached the gateway."""
        base, headers = self.base_url(), caller.headers
        if parked.mode == "link" and "Host" in headers and "Upgrade" not in headers:
            with suppress(Refusal):
                base = self.entrance().sites.base_url(headers, None)
                if headers.get("X-Forwarded-Proto") == "https":
                    base = base.replace("http://", "https://", 1)
        return base.rstrip("/") + PATH + parked.id

    async def hold(self, id: str, seconds: float) -> None:
        self.held[id] += 1
        try:
            await self.parking.wait(id, min(seconds, POLL_SECONDS))
        finally:
            self.held[id] -= 1
            if not self.held[id]:
                del self.held[id]

    def end_soon(
        self, parked: ParkedCall, stage: Stage, only_from: Stage, outcome: Outcome | None = None
    ) -> None:
        """End a parked call in the background, so that a slow store delays no result and no cancellation."""
        self._writes.spawn(self.parking.end(parked, stage, only_from, outcome))

    async def until_last_page(self, id: str) -> None:
        """Let an open tab load the page that says how its call ended, while a process still serves it."""
        if self._ends_with_client:
            deadline = asyncio.get_running_loop().time() + LAST_PAGE_SECONDS
            await until(lambda: not self.tabs.is_watched(id), deadline)

    def tell_soon(self, tell: Callable[[], Awaitable[None]], if_dropped: ParkedCall | None = None) -> None:
        """Call `tell` in the background: at once, or if that call's round ends without being collected."""

        async def watch() -> None:
            if if_dropped is None or await self._is_dropped(if_dropped):
                await tell()

        (self._watches if if_dropped else self._writes).spawn(watch())

    def withdraw(self, caller: Caller) -> None:
        """The caller's legacy session has ended. If it was anonymous, nobody can collect its answers now."""
        if caller.session and not caller.owner:
            self._writes.spawn(self.parking.withdraw_all(scope_of(owner_of(caller))))

    def stop_holding(self) -> None:
        """For a shutdown: calls that wait for a person return, and their questions stay open."""
        self.is_holding = False

    async def close(self) -> None:
        """Finish the background writes. The store must still be open."""
        self.stop_holding()
        await self.tabs.close()
        await self._writes.close(self.limits().store_seconds)
        await self._watches.close()

    async def _is_dropped(self, parked: ParkedCall) -> bool:
        while True:
            with suppress(StoreError):
                if (current := await self.parking.get(parked.id)) is None:
                    return parked.is_open
                if current.ticket != parked.ticket:
                    return False
                if (parked := current).has_ended:
                    return parked.stage != "finished"
            await self.parking.wait(parked.id, DROP_POLL_SECONDS)
