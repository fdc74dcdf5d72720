"""LEGACY: one process's view of a call's record, changed by compare-and-swap in the store."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from time import time

from msgspec.structs import replace

from adapters.legacy.calls.call import CallHost
from adapters.legacy.calls.record import CallRecord, Step, cancel
from gateway.front.responder import Outgoing
from gateway.protocol.jsonrpc import encode
from gateway.store.base import BadRecord, StoreError, read_record

Transition = Callable[[CallRecord], Step]

_RETRY_SECONDS = 0.25

log = logging.getLogger("eragate")


def parse_event_id(event_id: str) -> tuple[str, int] | None:
    """The call and the number that an event id of ours names."""
    name, _, number = event_id.strip().partition(".")
    valid = is_call_name(name) and number.isascii() and number.isdecimal() and len(number) < 10
    return (name, int(number)) if valid else None


def is_call_name(name: str) -> bool:
    return len(name) == 24 and name.isascii() and name.isalnum()


class StoredCall:
    """A call's record and its events in the store, with those events that the client has yet to get."""

    __slots__ = (
        "_host",
        "_lock",
        "_lost",
        "_name",
        "_revision",
        "_store",
        "_unsent",
        "_unwithdrawn_until",
        "is_shared",
        "record",
    )

    def __init__(self, host: CallHost, name: str, record: CallRecord | None, stored: bool = True) -> None:
        self.record = record
        self._lost: StoreError | None = None
        """Why the call carries on without its store, in this process alone."""
        self._unwithdrawn_until = 0.0
        """Until then the store may hold a prompt that is no longer open here."""
        self._host = host
        self._store = host.store if stored else None
        self.is_shared = stored and host.is_shared
        self._name = name
        self._revision = 0
        self._unsent: list[Outgoing] = []
        self._lock = asyncio.Lock() if self.is_shared else None
        """A private store never waits, so nothing can come between the steps of a change."""

    @property
    def is_busy(self) -> bool:
        return self._lock is not None and self._lock.locked()

    @property
    def left_prompt_behind(self) -> bool:
        """Whether the call went on without its store while the store had it as waiting."""
        return self._unwithdrawn_until > 0

    def take_unsent(self) -> list[Outgoing]:
        unsent, self._unsent = self._unsent, []
        return unsent

    async def apply(
        self, transition: Transition, essential: bool, until: float, may_claim: bool = False
    ) -> CallRecord | None:
        """The record that the transition was applied to; None if it did not apply.

        A store that fails is tried again up to the time `until`. Then an essential transition, one
        that other processes must see, raises `StoreError`. Any other takes effect here alone.
        """
        while True:
            if may_claim and self.is_shared and (early := self._host.claims_allowed_at - time()) > 0:
                await asyncio.sleep(early)
            if self._lock:
                await self._lock.acquire()
            try:
                if self._lost and essential:
                    raise self._lost
                return await self._swap(transition)
            except StoreError as problem:
                if self._lost or time() >= until or isinstance(problem, BadRecord):
                    if essential:
                        raise
                    self._leave_store(problem)
                    return await self._swap(transition)
            finally:
                if self._lock:
                    self._lock.release()
            await asyncio.sleep(_RETRY_SECONDS)

    async def withdraw_prompt(self) -> None:
        """Cancel the call in the store once that is back, so that a late answer cannot run it."""
        with suppress(StoreError):
            in_store = StoredCall(self._host, self._name, None)
            await in_store.apply(
                lambda record: cancel(record, time()), essential=True, until=self._unwithdrawn_until
            )

    async def refresh(self) -> None:
        async with self._lock or nullcontext():
            await self._load()

    async def rewind(self, after: int) -> bool:
        """Make the events above `after` unsent again. False if the store has no such call."""
        async with self._lock or nullcontext():
            stored = self._store and await self._store.load(self._host.id, self._name, after)
            if not stored:
                return False
            self.record, self._revision = read_record(stored, CallRecord), stored.revision
            self._unsent = self._with_event_ids([(after, b""), *stored.events])
            return True

    def _leave_store(self, problem: StoreError) -> None:
        if self.record and self.record.phase == "waiting" and not isinstance(problem, BadRecord):
            self._unwithdrawn_until = self.record.deadline + self._seconds_past_deadline()
        self._store, self._lost, self.is_shared = None, problem, False
        if not self._host.ended:
            log.warning("A call goes on without the store, and cannot be resumed: %s", problem)

    async def _swap(self, transition: Transition) -> CallRecord | None:
        is_current = self.record is not None and not self.is_shared
        while True:
            if before := self.record:
                after, messages = transition(before)
                if after is not before and await self._save(after, messages):
                    return before
                if after is before and is_current:
                    return None
            await self._load()
            if self.record is None:
                return None
            is_current = True

    async def _save(self, record: CallRecord, messages: list[bytes]) -> bool:
        if self._store is None:
            self.record = record
            self._unsent += [(None, message) for message in messages or [b""]]
            return True
        events = list(enumerate(messages, record.events + 1))
        if events:
            record = replace(record, events=events[-1][0])
        is_open = record.phase != "done"
        seconds = self._seconds_past_deadline() if is_open else self._host.limits.replay_seconds
        if record.phase == "waiting":
            seconds += record.deadline - record.since
        if not await self._store.save(
            self._host.id,
            self._name,
            self._revision,
            encode(record),
            seconds,
            events,
            is_open,
            self._host.caller.account.name,
        ):
            return False
        if events or not self._revision:
            self._unsent += self._with_event_ids(events if self._revision else [(0, b""), *events])
        self.record = record
        self._revision += 1
        return True

    def _seconds_past_deadline(self) -> float:
        """An open record outlasts its deadline, so that a client that returns learns what happened."""
        limits = self._host.limits
        # Only other processes need a lease, so in a private store nobody renews it.
        return limits.replay_seconds + (limits.lease_seconds if self.is_shared else limits.call_seconds)

    async def _load(self) -> None:
        if self._store is None:
            return
        known = self.record
        stored = await self._store.load(self._host.id, self._name, known.events if known else None)
        if stored is None:
            if self._revision:
                raise BadRecord("The call's record is gone")
        elif stored.revision != self._revision:
            self.record, self._revision = read_record(stored, CallRecord), stored.revision
            self._unsent += self._with_event_ids(list(stored.events))

    def _with_event_ids(self, events: list[tuple[int, bytes]]) -> list[Outgoing]:
        return [(f"{self._name}.{number}", message) for number, message in events]
