"""Parked calls in the store.

A call has two records: the call itself under `("ask", id)`, and a pointer to that id under
`(scope, digest of the call)`. Neither has the name of a session's own record, so neither counts as one.
"""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gateway.ask.record import Outcome, ParkedCall, Stage, end
from gateway.background import is_set_within
from gateway.store.base import CurrentLimits, Store, change, read_record

_CALLS = "ask"
_ID = re.compile("[0-9a-f]{32}")
_AT_ONCE = 0.001
"""The lifetime in seconds that deletes a record: the store removes single records only by expiry."""

Transition = Callable[[ParkedCall], ParkedCall | None]


class CannotPark(Exception):
    """The gateway will not put this question. The message is fit for a client."""


class Parking:
    """Finds and changes parked calls by compare-and-swap, and wakes this process's calls that wait."""

    def __init__(self, store: Store, limits: CurrentLimits) -> None:
        self._store = store
        self._limits = limits
        self._waiters: dict[str, set[asyncio.Event]] = {}

    async def get(self, id: str) -> ParkedCall | None:
        stored = await self._store.load(_CALLS, id) if _ID.fullmatch(id) else None
        return read_record(stored, ParkedCall) if stored else None

    async def has_any(self, scope: str) -> bool:
        return bool(await self._store.open_calls(scope))

    async def find(self, scope: str, call: str) -> ParkedCall | None:
        return (await self._follow_pointer(scope, call))[1]

    async def park(self, parked: ParkedCall) -> ParkedCall:
        """Store the call. If an identical call has parked meanwhile, return that one, to ask only once."""
        is_new = await self.get(parked.id) is None
        await self._change(parked.id, lambda _: parked)
        scope, call, limit = parked.scope, parked.call, self._limits().session_calls
        pointer = parked.id.encode()
        while True:
            revision, other = await self._follow_pointer(scope, call)
            if other and other.id != parked.id:
                await self._take_back(parked)
                return other
            if await self._store.save(
                scope, call, revision, pointer, _seconds_left(parked), is_open=True, caller=parked.account
            ):
                break
        # Counted after the write, so that calls which race cannot all slip under the limit.
        if is_new and len(await self._store.open_calls(scope)) > limit:
            await self._take_back(parked)
            raise CannotPark(f"Too many questions wait for an answer (limits.session_calls = {limit})")
        return parked

    async def change(self, id: str, transition: Transition) -> ParkedCall | None:
        """Apply and save a transition. None if the call is gone or the transition does not apply."""
        return await self._change(id, lambda parked: parked and transition(parked))

    async def end(
        self, parked: ParkedCall, stage: Stage, only_from: Stage | None = None, outcome: Outcome | None = None
    ) -> None:
        if await self.change(parked.id, partial(end, stage=stage, only_from=only_from, outcome=outcome)):
            await self._drop_pointer(parked)

    async def withdraw_all(self, scope: str) -> None:
        for call in await self._store.open_calls(scope):
            if parked := await self.find(scope, call):
                await self.end(parked, "withdrawn")

    async def wait(self, id: str, seconds: float) -> None:
        """Wait until this process changes the call, or after `seconds` it is time to see if another has."""
        changed = asyncio.Event()
        waiters = self._waiters.setdefault(id, set())
        waiters.add(changed)
        try:
            await is_set_within(changed, seconds)
        finally:
            waiters.remove(changed)
            if not waiters:
                del self._waiters[id]

    async def _change(
        self, id: str, edit: Callable[[ParkedCall | None], ParkedCall | None]
    ) -> ParkedCall | None:
        changed = await change(
            self._store, _CALLS, id, ParkedCall, edit, _seconds_left, lambda it: it.account
        )
        for waiter in self._waiters.get(id, ()):
            waiter.set()
        return changed

    async def _follow_pointer(self, scope: str, call: str) -> tuple[int, ParkedCall | None]:
        """A pointer's revision, and the call that it names if that is open."""
        if (pointer := await self._store.load(scope, call)) is None:
            return 0, None
        parked = await self.get(pointer.value.decode())
        return pointer.revision, parked if parked and parked.is_open else None

    async def _take_back(self, parked: ParkedCall) -> None:
        """Undo `park`. A call without any answer yet is deleted, since no page shows it."""
        expires = parked.expires if parked.number > 1 else 0
        await self.change(parked.id, lambda current: end(replace(current, expires=expires), "withdrawn"))
        await self._drop_pointer(parked)

    async def _drop_pointer(self, parked: ParkedCall) -> None:
        pointer = await self._store.load(parked.scope, parked.call)
        if pointer and pointer.value == parked.id.encode():
            await self._store.save(parked.scope, parked.call, pointer.revision, b"", _AT_ONCE)


def _seconds_left(parked: ParkedCall) -> float:
    return max(parked.expires - time.time(), _AT_ONCE)
