"""What the SQLite and Redis stores have in common.

Operations run in the order of their calls, many to a round trip. A write whose reply was lost may have
happened, so it is never tried twice. One task follows the feed of changes.
"""

import asyncio
import logging
import secrets
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from gateway.background import BackgroundTasks
from gateway.settings.models import CannotRun
from gateway.store.base import CurrentLimits, Store, StoreError, StoreWatcher

BATCH = 256
FEED_SECONDS = 30
"""How long a change stays in the feed. A process that falls further behind is told `missed`."""
RECONNECT_SECONDS = 0.1
CHECK_SECONDS = 1

Operation = TypeVar("Operation")

log = logging.getLogger("eragate")


class StoreRefused(StoreError):
    """The database answered, but with a failure of its own: it is read-only, damaged or out of disk."""


class FeedEntry(NamedTuple):
    """One entry in the feed that tells processes of each other's saves and signals."""

    number: int
    """Entries are numbered in sequence, so that a gap shows a missed one."""
    origin: bytes
    """The process that wrote the entry."""
    session: bytes
    is_signal: bool
    detail: bytes
    """A signal's note, or the name of the record that changed."""


def encode(name: str) -> bytes:
    """A session id comes from a header, where bytes that are not UTF-8 have become surrogates."""
    return name.encode(errors="surrogatepass")


def decode(name: bytes) -> str:
    return name.decode(errors="surrogatepass")


def clamp(after: int) -> int:
    """A client's Last-Event-ID may hold any number; SQLite and Redis take 64 bits."""
    return max(0, min(after, 1 << 62))


class SharedStore(Store, Generic[Operation]):
    """The base of stores that several processes share: it batches operations and follows the feed."""

    shared = True

    def __init__(self, limits: CurrentLimits) -> None:
        super().__init__(limits)
        self._origin = b""
        self._last_entry = 0
        self._problem: str | None = "The store has not been started"
        self._refusal: str | None = None
        """The database's last failure, until it takes a write again. Meanwhile operations are still tried."""
        self._next_check = 0.0
        self._waiting: deque[tuple[Operation, asyncio.Future[Any]]] = deque()
        self._sender: asyncio.Task[None] | None = None
        """The one task that sends what is waiting. Closing lets it finish, since it may hold writes."""
        self._following = BackgroundTasks()

    @abstractmethod
    async def _connect(self) -> None:
        """Checks that the database takes writes and, the first time, finds the end of the feed."""

    @abstractmethod
    async def _disconnect(self) -> None: ...

    @abstractmethod
    async def _execute(self, operations: list[Operation]) -> Sequence[Any]:
        """The result of each operation, or its `StoreError`."""

    @abstractmethod
    async def _next_changes(self) -> list[FeedEntry]:
        """Waits briefly for changes after `_last_entry`."""

    async def start(self, watcher: StoreWatcher) -> None:
        self._watcher = watcher
        self._origin = secrets.token_hex(8).encode()
        try:
            await self._connect()
            self._problem = None
        except StoreError as problem:
            self._note_outage(problem)
        except CannotRun:
            await self._disconnect()
            raise
        self._following.spawn(self._follow(watcher))

    async def close(self) -> None:
        await self._following.close()
        self._problem = "The store is closed"
        if self._sender:
            await asyncio.wait([self._sender])
        await self._disconnect()

    def problem(self) -> str | None:
        return self._problem or self._refusal

    def _too_slow(self) -> StoreError:
        return StoreError(f"The store is too slow (limits.store_seconds = {self._limits().store_seconds:g})")

    async def _run(self, operation: Operation) -> Any:
        if self._problem:
            raise StoreError(self._problem)
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((operation, reply))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        try:
            async with asyncio.timeout(self._limits().store_seconds):
                return await reply
        except TimeoutError:
            raise self._too_slow() from None
        finally:
            # A refusal's traceback holds this frame. In a cycle, the write would wait for the collector.
            del reply

    async def _send(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(BATCH, len(self._waiting)))]
            batch = [(operation, reply) for operation, reply in taken if not reply.done()]
            try:
                results = await self._execute([operation for operation, _ in batch])
            except StoreError as problem:
                kind = StoreRefused if isinstance(problem, StoreRefused) else StoreError
                results = [kind(str(problem)) for _ in batch]
            for (_, reply), result in zip(batch, results, strict=True):
                if isinstance(result, StoreRefused):
                    self._note_refusal(result)
                if not reply.done():
                    (reply.set_exception if isinstance(result, StoreError) else reply.set_result)(result)

    async def _follow(self, watcher: StoreWatcher) -> None:
        while True:
            try:
                if self._problem:
                    await asyncio.sleep(RECONNECT_SECONDS)
                    await self._connect()
                    self._note_return()
                elif self._refusal and time.monotonic() >= self._next_check:
                    await self._check_again()
                for change in await self._next_changes():
                    self._announce(change, watcher)
            except (StoreError, CannotRun) as problem:
                self._note_outage(problem)
            except Exception:
                log.exception("Following the store's changes failed")
                self._problem = "The store's changes cannot be followed"

    async def _check_again(self) -> None:
        try:
            await self._connect()
        except StoreRefused as refusal:
            self._note_refusal(refusal)
            self._next_check = time.monotonic() + CHECK_SECONDS
        else:
            self._note_return()

    def _note_return(self) -> None:
        self._problem = self._refusal = None
        log.info("The store is back")
        self._watcher.missed()

    def _note_refusal(self, refusal: StoreRefused) -> None:
        if self._refusal is None:
            log.warning("%s", refusal)
            self._next_check = time.monotonic() + CHECK_SECONDS
        self._refusal = str(refusal)

    def _announce(self, change: FeedEntry, watcher: StoreWatcher) -> None:
        follows, self._last_entry = change.number == self._last_entry + 1, change.number
        try:
            if not follows:
                watcher.missed()
            if change.origin == self._origin:
                return
            if change.is_signal:
                watcher.signalled(decode(change.session), change.detail)
            else:
                watcher.changed(decode(change.session), decode(change.detail))
        except Exception:  # A failure for one session must not stop the feed for the others.
            log.exception("Acting on a change in the store failed")

    def _note_outage(self, problem: Exception) -> None:
        """Clients and /readyz see the problem. Its cause may hold an address, so only the log gets that."""
        text = str(problem) if isinstance(problem, StoreError) else "The store refuses this gateway"
        if text != self._problem:
            log.warning("%s%s", problem, f": {problem.__cause__}" if problem.__cause__ else "")
        self._problem = text
