"""A stream is admitted once, but must not outlast its token or the settings that let it in."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gateway.background import BackgroundTasks, is_set_within
from gateway.front.entrance import CurrentEntrance
from gateway.front.http import Refusal
from gateway.upstream.seam import Caller

EndStream = Callable[[], object]


class Admissions:
    """The open streams and their callers, checked every `http.keep_alive_seconds` and after a reload."""

    def __init__(self, entrance: CurrentEntrance) -> None:
        self._entrance = entrance
        self._streams: dict[EndStream, Callable[[], Caller]] = {}
        self._reloaded = asyncio.Event()
        self._checking = BackgroundTasks()

    @contextmanager
    def watching(self, caller: Callable[[], Caller], end: EndStream) -> Iterator[None]:
        """Within the block, `end` is called once if the gate stops admitting `caller()`."""
        if not self._checking:
            self._checking.spawn(self._keep_checking())
        self._streams[end] = caller
        try:
            yield
        finally:
            self._streams.pop(end, None)

    def check_now(self) -> None:
        self._reloaded.set()

    async def check(self, caller: Caller) -> None:
        """Raises `Refusal` unless the gate would admit the caller again, as the same principal."""
        resource = self._entrance().resources.get(caller.mount)
        if resource is None or (await resource.gate.identify(caller.headers)).principal != caller.principal:
            raise Refusal(401, "The settings that admitted this caller have changed", remedy="token")

    async def close(self) -> None:
        await self._checking.close()

    async def _keep_checking(self) -> None:
        while True:
            await is_set_within(self._reloaded, self._entrance().settings.http.keep_alive_seconds)
            self._reloaded.clear()
            for end, caller in list(self._streams.items()):
                try:
                    await self.check(caller())
                except Refusal as refusal:
                    # 503 means that the issuer is out of reach, which says nothing of the token.
                    if refusal.status != 503 and end in self._streams:
                        del self._streams[end]
                        end()
                await asyncio.sleep(0)  # Checking many signatures must not hold up calls.
