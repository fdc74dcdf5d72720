"""The Redis store's atomic steps, in Lua. Times come from the server's clock.

A record is a hash, and its events a stream. `open` and `sessions` are sets sorted by expiry.
The `#!lua` line (Redis 7) makes a full or read-only server refuse a script whole.
"""

from gateway.store.fair import CANDIDATES
from gateway.store.shared import FEED_SECONDS

PREFIX = "eragate:1:"
"""The start of every key. Its number is the version of the store's format."""
RECORD_BYTES = 400
"""Roughly what a record's keys take, so that small records count too."""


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
