"""All of `ask` that outlives a reload."""

from collections.abc import Callable

from aiohttp import web

from gateway.ask.page import PATH, QuestionPage
from gateway.ask.parking import Parking
from gateway.ask.record import ParkedCall, Stage, scope_of
from gateway.ask.tabs import Tabs
from gateway.background import BackgroundTasks
from gateway.store.base import CurrentLimits, Store, StoreError
from gateway.upstream.seam import Caller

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


class QuestionDesk:
    """The parked calls, their page and their tabs: one for a process.

    `base_url` gives the root, as a person reaches it, of the app that serves `routes()`.
    """

    def __init__(self, store: Store, limits: CurrentLimits, base_url: Callable[[], str]) -> None:
        self.limits = limits
        self.parking = Parking(store, limits)
        self.tabs = Tabs(self.parking)
        self.askers = KnownAskers()
        self.is_holding = True
        self._base_url = base_url
        self._tasks = BackgroundTasks(expected=(StoreError,))

    def routes(self) -> list[web.RouteDef]:
        page = QuestionPage(self.parking, self.tabs, self.limits, self._base_url)
        return [web.get(PATH + "{id}", page.show), web.post(PATH + "{id}", page.answer)]

    def url_of(self, parked: ParkedCall) -> str:
        return self._base_url().rstrip("/") + PATH + parked.id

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
