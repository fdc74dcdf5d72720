"""A store in Redis 7+ or Valkey, which the replicas of a deployment share."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.settings.models import CannotRun
from gateway.store import redis_scripts as scripts
from gateway.store.base import SESSION, CurrentLimits, Scarce, Stored, StoreError, StoreFull, full
from gateway.store.fair import Holdings, Spare, Write
from gateway.store.shared import BATCH, FeedEntry, SharedStore, StoreRefused, clamp, decode, encode

PREFIX = scripts.PREFIX.encode()
BLOCK_SECONDS = 1
INSPECT_SECONDS = 5
"""How often Redis's settings are read, since they can change while it runs."""
SHORT_NOTE_BYTES = 64
"""A full Redis still passes on a note this short, such as that of an eviction."""

_FEED = PREFIX + b"feed"
_IS_SENTINEL = "The store's address is a Sentinel's: give that of the Redis primary"

Command = tuple[bytes | str | int, ...]


class RedisStore(SharedStore[Command]):
    """The `Store` in Redis. Each operation is one Lua script, and the feed is a stream."""

    def __init__(self, url: str, password: str | None, limits: CurrentLimits) -> None:
        super().__init__(limits)
        self._pool = _pool(url, password)
        self._redis = Redis(connection_pool=self._pool)
        self._cursor: bytes | None = None
        self._next_inspection = 0.0

    async def check(self) -> None:
        """Connect as `start` does, and store nothing. Raises `CannotRun` or `StoreError`."""
        try:
            await self._connect()
        finally:
            await self._disconnect()

    async def load(self, session: str, name: str, after: int | None = None) -> Stored | None:
        first = () if after is None else (clamp(after) + 1,)
        revision, value, entries = await self._run(self._command(scripts.LOAD, session, name, *first))
        if revision is None:
            return None
        return Stored(int(revision), value, [(_order(entry)[0], data) for entry, (_, data) in entries])

    async def _save(self, write: Write) -> bool:
        limits = self._limits()
        arguments = [write.revision, write.value, _milliseconds(write.seconds), int(write.is_open)]
        arguments += [write.most(limits.sessions), limits.replay_events, encode(write.caller)]
        arguments += [int(write.is_replay), *(part for event in write.events for part in event)]
        script = scripts.SAVE_IN_MARGIN if write.may_use_margin else scripts.SAVE
        outcome: int = await self._run(self._command(script, write.session, write.name, *arguments))
        if outcome == scripts.TOO_MANY_SESSIONS:
            raise full("sessions", limits)
        return outcome == scripts.SAVED

    async def _holdings(self, scarce: Scarce, caller: str) -> Holdings:
        largest, *numbers = await self._run(self._command(scripts.HOLDINGS, "", "", scarce, encode(caller)))
        maxmemory, total, held = map(int, numbers)
        limit = self._limits().sessions if scarce == "sessions" else maxmemory
        return Holdings(limit, total, held, decode(largest))

    async def _oldest(self, caller: str, sessions: bool) -> list[Spare]:
        found = await self._run(self._command(scripts.OLDEST, "", "", encode(caller), int(sessions)))
        return [Spare(decode(session), decode(name), size) for session, name, size in found]

    async def _discard(self, calls: list[Spare]) -> None:
        for call in calls:
            await self._run(self._command(scripts.DISCARD, call.session, call.name))

    async def touch(self, session: str, seconds: float) -> bool:
        return bool(await self._run(self._command(scripts.TOUCH, session, SESSION, _milliseconds(seconds))))

    async def open_calls(self, session: str) -> list[str]:
        return [decode(name) for name in await self._run(self._command(scripts.OPEN_CALLS, session))]

    async def drop(self, session: str) -> None:
        await self._run(self._command(scripts.DROP, session))

    async def signal(self, session: str, note: bytes) -> None:
        script = scripts.SHORT_SIGNAL if len(note) <= SHORT_NOTE_BYTES else scripts.SIGNAL
        await self._run(self._command(script, session, SESSION, note))

    def _command(self, script: bytes, session: str = "", name: str = SESSION, *arguments: Any) -> Command:
        """The command that runs a script: EVAL, since EVALSHA would need a retry after Redis restarts."""
        owner, record = encode(session), encode(name)
        # The length keeps one session's id from spelling the key of another session's call.
        scope = b"%d:%b:" % (len(owner), owner)
        keys = (b"record:" + scope + record, b"events:" + scope + record, b"open:" + scope, b"sessions")
        all_keys = (*(PREFIX + key for key in keys), _FEED, _FEED + b":count")
        return ("EVAL", script, len(all_keys), *all_keys, self._origin, owner, record, *arguments)

    async def _execute(self, operations: list[Command]) -> list[Any]:
        async with self._round_trip(), self._redis.pipeline(transaction=False) as pipeline:
            for command in operations:
                pipeline.execute_command(*command)
            replies = await pipeline.execute(raise_on_error=False)
        return [_refusal(reply) if isinstance(reply, Exception) else reply for reply in replies]

    async def _next_changes(self) -> list[FeedEntry]:
        assert self._cursor
        async with self._round_trip(BLOCK_SECONDS):
            if time.monotonic() >= self._next_inspection:
                await self._inspect()
            reply: Any = await self._redis.xread({_FEED: self._cursor}, BATCH, BLOCK_SECONDS * 1000)
        changes = []
        for self._cursor, entry in reply[0][1] if reply else ():
            [(heading, detail)] = entry.items()
            number, origin, kind, session = heading.split(b" ", 3)
            changes.append(FeedEntry(int(number), origin, session, kind == b"note", detail))
        return changes

    async def _connect(self) -> None:
        async with self._round_trip():
            # After a failover, the host name may lead to another server.
            await self._pool.disconnect(inuse_connections=False)
            try:
                # PING reveals a missing password. A long command would get only a protocol error.
                await self._redis.ping()
                await self._inspect()
                count, end = await self._redis.execute_command(*self._command(scripts.FEED_END))  # type: ignore[no-untyped-call]
            except (exceptions.AuthenticationError, exceptions.NoPermissionError) as refusal:
                raise CannotRun(f"Redis refused access; check store_password_env: {refusal}") from None
            except exceptions.ResponseError as refusal:
                if "compiling script" in str(refusal):
                    raise CannotRun("The store needs Redis 7 or newer, or Valkey") from None
                if re.search("unknown command .SELECT", str(refusal)):
                    raise StoreRefused(_IS_SENTINEL) from None
                if re.search("DB index|cluster|same slot", str(refusal)):
                    raise CannotRun(f"The store needs a database of one Redis primary: {refusal}") from None
                raise
        # A feed that has grown past the cursor is read on from the cursor, so that no entry is missed.
        if self._cursor is None or _order(end) <= _order(self._cursor):
            self._cursor, self._last_entry = end, int(count)

    async def _inspect(self) -> None:
        """Refuse a Redis that would lose sessions. This reads INFO, as managed services hide CONFIG."""
        try:
            info = await self._redis.info()
        except exceptions.ResponseError:
            raise StoreRefused("Redis refuses INFO, which the store needs: give its user +info") from None
        if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
            raise StoreRefused(_IS_SENTINEL)
        if info.get("maxmemory") and (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            raise StoreRefused(f"Redis drops live sessions under maxmemory-policy {policy}: set noeviction")
        self._next_inspection = time.monotonic() + INSPECT_SECONDS

    async def _disconnect(self) -> None:
        await self._pool.disconnect()

    @asynccontextmanager
    async def _round_trip(self, extra_seconds: float = 0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._limits().store_seconds + extra_seconds):
                yield
        except TimeoutError:
            raise self._too_slow() from None
        except exceptions.ResponseError as problem:
            raise _refusal(problem) from None
        except (exceptions.RedisError, OSError) as problem:
            raise StoreError("The store cannot be reached") from problem


def _pool(url: str, password: str | None) -> ConnectionPool:
    """A pool that lends two connections at most: one for operations, one for the feed."""
    try:
        options: dict[str, Any] = dict(parse_url(url))
        if "password" in options:
            raise CannotRun("store: a URL must not hold a password; name it with store_password_env")
        if "path" not in options and not re.fullmatch(r"/?\d*/?", urlsplit(url).path):
            raise ValueError
        # A socket timeout swallows cancellations and cuts blocking reads; a retry could repeat a write.
        options.update(socket_timeout=None, socket_connect_timeout=None, retry=Retry(NoBackoff(), 0))
        pool = ConnectionPool(**{**options, "password": password, "protocol": 2})
        # Making a connection object checks the URL's options, and does no I/O.
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, exceptions.RedisError):
        raise CannotRun("store: expected a file, or a URL such as redis://127.0.0.1:6379/0") from None
    return pool


def _refusal(problem: Exception) -> StoreError:
    problem.__traceback__ = None  # It is in a cycle with the pipeline's frame, which holds all the commands.
    if isinstance(problem, exceptions.OutOfMemoryError):
        return StoreFull("store_bytes", "Redis's maxmemory")
    return StoreRefused(f"The store failed: {problem}")


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _order(entry_id: bytes) -> list[int]:
    return [int(part) for part in entry_id.split(b"-")]
