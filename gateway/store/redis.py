"""A store in Redis 7+ or Valkey, which the replicas of a deployment share.

A record is a hash, and its events a stream. `open` and `sessions` are sets sorted by expiry.
Each step is a Lua script, and takes its time from the server's clock.
The `#!lua` line (Redis 7) makes a full or read-only server refuse a script whole.
"""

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
from gateway.store.base import (
    CANDIDATES,
    SESSION,
    CurrentLimits,
    Holdings,
    Scarce,
    Spare,
    Stored,
    StoreError,
    StoreFull,
    Write,
    full,
)
from gateway.store.shared import (
    BATCH,
    FEED_SECONDS,
    FeedEntry,
    SharedStore,
    StoreRefused,
    clamp,
    decode,
    encode,
)

PREFIX = "eragate:1:"
"""The start of every key. Its number is the version of the store's format."""
RECORD_BYTES = 400
"""Roughly what a record's keys take, so that small records count too."""

BLOCK_SECONDS = 1
INSPECT_SECONDS = 5
"""How often Redis's settings are read, since they can change while it runs."""
SHORT_NOTE_BYTES = 64
"""A full Redis still passes on a note this short, such as that of an eviction."""

_FEED = PREFIX.encode() + b"feed"
_IS_SENTINEL = "The store's address is a Sentinel's: give that of the Redis primary"

Command = tuple[bytes | str | int, ...]


def _script(flags: str, body: str) -> bytes:
    return f"""#!lua flags={flags}
local record, events, open, sessions, feed, count = unpack(KEYS)
local origin, session, name = unpack(ARGV, 1, 3)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
{body}""".encode()


# A feed entry has a single field, since every replica parses every entry and pays for each field.
_PUBLISH = f"""
local function publish(kind, detail)
  local heading = table.concat({{redis.call('INCR', count), origin, kind, session}}, ' ')
  redis.call('XADD', feed, 'MINID', now - {FEED_SECONDS * 1000}, '*', heading, detail)
  redis.call('EXPIRE', feed, {FEED_SECONDS})
end"""

_EXPIRE = """
local function outlast(key, expires)
  if redis.call('PEXPIRETIME', key) < expires then redis.call('PEXPIREAT', key, expires) end
end
local function enrol(set, member, expires)
  redis.call('ZADD', set, expires, member)
  outlast(set, expires)
end
local function expire(expires)
  redis.call('PEXPIREAT', record, expires)
  redis.call('PEXPIREAT', events, expires)
  if name == '' then enrol(sessions, session, expires) end
end"""

# Hints of who holds what, which release 8571593 neither reads nor keeps up. An id is a record's key.
#   holders               hash: id -> "BYTES CALLER"
#   holders:expiry        ids by expiry, so that a few stale hints can go with each save
#   callers:SCARCE        callers by their sessions, or their bytes
#   spare:KIND:CALLER     the ids of a caller's sessions or finished calls, by expiry
_HINTS = f"""{_EXPIRE}
local prefix = '{PREFIX}'
local holders, by_expiry = prefix .. 'holders', prefix .. 'holders:expiry'
local function holder(id)
  local size, caller = string.match(redis.call('HGET', holders, id) or '', '^(%d+) (.*)$')
  return caller, tonumber(size)
end
local function tally(scarce, caller, amount)
  local key = prefix .. 'callers:' .. scarce
  if tonumber(redis.call('ZINCRBY', key, amount, caller)) <= 0 then redis.call('ZREM', key, caller) end
end
local function spares(is_session, caller)
  return prefix .. (is_session and 'spare:sessions:' or 'spare:calls:') .. caller
end
local function forget(id)
  local caller, size = holder(id)
  redis.call('ZREM', by_expiry, id)
  if not caller then return end
  redis.call('HDEL', holders, id)
  tally('store_bytes', caller, -size)
  local length, rest = string.match(id, ':record:(%d+):(.*)$')
  local is_session = #rest == length + 1
  if is_session then tally('sessions', caller, -1) end
  redis.call('ZREM', spares(is_session, caller), id)
end
local function forget_expired(most)
  for _, id in ipairs(redis.call('ZRANGE', by_expiry, '-inf', now, 'BYSCORE', 'LIMIT', 0, most)) do
    forget(id)
  end
end
local function renew(caller, expires, is_spare)
  enrol(by_expiry, record, expires)
  if is_spare then enrol(spares(name == '', caller), record, expires) end
  outlast(holders, expires)
  outlast(prefix .. 'callers:store_bytes', expires)
  if name == '' then outlast(prefix .. 'callers:sessions', expires) end
end
local function hold(newcomer, growth, expires, is_spare)
  local caller, size = holder(record)
  if not caller then
    if newcomer == '' then return end
    caller, size, growth = newcomer, 0, growth + {RECORD_BYTES}
    if name == '' then tally('sessions', caller, 1) end
  end
  growth = math.max(growth, {RECORD_BYTES} - size)
  redis.call('HSET', holders, record, string.format('%d ', size + growth) .. caller)
  tally('store_bytes', caller, growth)
  renew(caller, expires, is_spare)
end"""

CONFLICT, SAVED, TOO_MANY_SESSIONS = range(3)

_SAVE = f"""{_PUBLISH}{_HINTS}
local revision, value, lifetime, is_open, max_sessions, max_events, caller, is_replay = unpack(ARGV, 4, 11)
if (redis.call('HGET', record, 'revision') or '0') ~= revision then return {CONFLICT} end
if revision == '0' then
  if name == '' then
    redis.call('ZREMRANGEBYSCORE', sessions, '-inf', now)
    if redis.call('ZCARD', sessions) >= tonumber(max_sessions) then return {TOO_MANY_SESSIONS} end
  end
  redis.call('DEL', events)
  forget(record)
  forget_expired(4)
end
local growth = #value - redis.call('HSTRLEN', record, 'value')
for i = 12, #ARGV, 2 do
  local trimmed = ARGV[i] - max_events
  local entry = trimmed > 0 and redis.call('XRANGE', events, trimmed, trimmed)[1]
  growth = growth + #ARGV[i + 1] - (entry and #entry[2][2] or 0)
  redis.call('XADD', events, 'MAXLEN', max_events, ARGV[i], '', ARGV[i + 1])
end
redis.call('HSET', record, 'revision', revision + 1, 'value', value)
expire(now + lifetime)
hold(caller, growth, now + lifetime, name == '' or is_replay == '1')
redis.call('ZREMRANGEBYSCORE', open, '-inf', now)
if is_open == '1' then enrol(open, name, now + lifetime) else redis.call('ZREM', open, name) end
if revision ~= '0' then publish('name', name) end
return {SAVED}"""

SAVE = _script("", _SAVE)
SAVE_IN_MARGIN = _script("allow-oom", _SAVE)

HOLDINGS = _script(
    "allow-oom",
    f"""{_HINTS}
forget_expired(256)
local scarce, caller = unpack(ARGV, 4, 5)
local callers = prefix .. 'callers:' .. scarce
local total, limit = redis.call('ZCARD', sessions), 0
if scarce == 'store_bytes' then
  local memory = redis.call('INFO', 'memory')
  total, limit = string.match(memory, 'used_memory:(%d+)'), string.match(memory, '%smaxmemory:(%d+)')
end
local largest = redis.call('ZRANGE', callers, -1, -1)
local held = redis.call('ZSCORE', callers, caller) or 0
return {{largest[1] or '', limit, total, held}}""",
)

OLDEST = _script(
    "no-writes",
    f"""{_HINTS}
local found = {{}}
for i, id in ipairs(redis.call('ZRANGE', spares(ARGV[5] == '1', ARGV[4]), 0, {CANDIDATES - 1})) do
  local length, rest = string.match(id, ':record:(%d+):(.*)$')
  found[i] = {{string.sub(rest, 1, length), string.sub(rest, length + 2), select(2, holder(id)) or 0}}
end
return found""",
)

DISCARD = _script("allow-oom", f"{_HINTS}\nredis.call('DEL', record, events)\nforget(record)")

LOAD = _script(
    "no-writes",
    """
local found = redis.call('HMGET', record, 'revision', 'value')
found[3] = found[1] and ARGV[4] and redis.call('XRANGE', events, ARGV[4], '+') or {}
return found""",
)

TOUCH = _script(
    "allow-oom",
    f"""{_HINTS}
if redis.call('EXISTS', record) == 0 then return 0 end
expire(now + ARGV[4])
local caller = holder(record)
if caller then renew(caller, now + ARGV[4], true) end
return 1""",
)

OPEN_CALLS = _script("no-writes", "return redis.call('ZRANGE', open, now, '+inf', 'BYSCORE')")

# The keys of a session's own record are prefixes of its calls' keys.
DROP = _script(
    "allow-oom",
    f"""{_PUBLISH}{_HINTS}
for _, call in ipairs(redis.call('ZRANGE', open, 0, -1)) do
  redis.call('DEL', record .. call, events .. call)
  forget(record .. call)
end
forget(record)
redis.call('DEL', record, events, open)
redis.call('ZREM', sessions, session)
publish('name', name)""",
)

_SIGNAL = f"{_PUBLISH}\npublish('note', ARGV[4])"
SIGNAL = _script("", _SIGNAL)
SHORT_SIGNAL = _script("allow-oom", _SIGNAL)

FEED_END = _script(
    "allow-oom",
    """
local last = redis.call('XREVRANGE', feed, '+', '-', 'COUNT', 1)[1]
return {redis.call('GET', count) or '0', last and last[1] or '0-0'}""",
)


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
        revision, value, entries = await self._run(self._command(LOAD, session, name, *first))
        if revision is None:
            return None
        return Stored(int(revision), value, [(_order(entry)[0], data) for entry, (_, data) in entries])

    async def _save(self, write: Write) -> bool:
        limits = self._limits()
        arguments = [write.revision, write.value, _milliseconds(write.seconds), int(write.is_open)]
        arguments += [write.most(limits.sessions), limits.replay_events, encode(write.caller)]
        arguments += [int(write.is_replay), *(part for event in write.events for part in event)]
        script = SAVE_IN_MARGIN if write.may_use_margin else SAVE
        outcome: int = await self._run(self._command(script, write.session, write.name, *arguments))
        if outcome == TOO_MANY_SESSIONS:
            raise full("sessions", limits)
        return outcome == SAVED

    async def _holdings(self, scarce: Scarce, caller: str) -> Holdings:
        largest, *numbers = await self._run(self._command(HOLDINGS, "", "", scarce, encode(caller)))
        maxmemory, total, held = map(int, numbers)
        limit = self._limits().sessions if scarce == "sessions" else maxmemory
        return Holdings(limit, total, held, decode(largest))

    async def _oldest(self, caller: str, sessions: bool) -> list[Spare]:
        found = await self._run(self._command(OLDEST, "", "", encode(caller), int(sessions)))
        return [Spare(decode(session), decode(name), size) for session, name, size in found]

    async def _discard(self, calls: list[Spare]) -> None:
        for call in calls:
            await self._run(self._command(DISCARD, call.session, call.name))

    async def touch(self, session: str, seconds: float) -> bool:
        return bool(await self._run(self._command(TOUCH, session, SESSION, _milliseconds(seconds))))

    async def open_calls(self, session: str) -> list[str]:
        return [decode(name) for name in await self._run(self._command(OPEN_CALLS, session))]

    async def drop(self, session: str) -> None:
        await self._run(self._command(DROP, session))

    async def signal(self, session: str, note: bytes) -> None:
        script = SHORT_SIGNAL if len(note) <= SHORT_NOTE_BYTES else SIGNAL
        await self._run(self._command(script, session, SESSION, note))

    def _command(self, script: bytes, session: str = "", name: str = SESSION, *arguments: Any) -> Command:
        """The command that runs a script: EVAL, since EVALSHA would need a retry after Redis restarts."""
        owner, record = encode(session), encode(name)
        # The length keeps one session's id from spelling the key of another session's call.
        scope = b"%d:%b:" % (len(owner), owner)
        keys = (b"record:" + scope + record, b"events:" + scope + record, b"open:" + scope, b"sessions")
        all_keys = (*(PREFIX.encode() + key for key in keys), _FEED, _FEED + b":count")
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
                count, end = await self._redis.execute_command(*self._command(FEED_END))  # type: ignore[no-untyped-call]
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
