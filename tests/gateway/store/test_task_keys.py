import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from gateway.front.auth import task_ids
from gateway.front.auth.task_ids import NAME, OWNER, TaskKeys

pytestmark = pytest.mark.parametrize("location", ["sqlite", "redis"], indirect=True)


@pytest.fixture
async def keys_in():
    async with AsyncExitStack() as stack:

        async def keys_in(store, *known):
            keys = TaskKeys(*known)
            await stack.enter_async_context(keys.kept_in(store, lambda: False))
            return keys

        yield keys_in


async def test_processes_that_race_agree_on_one_key(location, start, keys_in):
    racers = [await keys_in(await start(location)) for _ in range(4)]
    await asyncio.gather(*(each.prepare() for each in racers))
    assert len({key for each in racers for key in each.keys}) == 1


async def test_a_key_that_the_store_has_lost_is_added_to_its_successor(location, start, keys_in):
    store = await start(location)
    newcomer, veteran = await keys_in(store), await keys_in(store, b"lost")
    for each in (newcomer, veteran, newcomer):
        await each.sync()
    assert newcomer.keys == veteran.keys and newcomer.keys[1:] == [b"lost"]


async def test_the_record_is_renewed_daily(location, start, keys_in, monkeypatch):
    keys = await keys_in(store := await start(location))
    await keys.sync()
    await keys.sync()
    assert (await store.load(OWNER, NAME)).revision == 1
    made, tomorrow = keys.keys, time.time() + task_ids.RENEW_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    await keys.sync()
    assert ((await store.load(OWNER, NAME)).revision, keys.keys) == (2, made)


async def test_a_full_store_does_not_evict_the_key(location, start, keys_in, redis):
    await redis.command("CONFIG SET", "maxmemory", "4mb")
    keys = await keys_in(store := await start(location, store_bytes=1 << 20))
    await keys.sync()
    for number in range(60):
        await store.save("s", f"call{number}", 0, b"v", 600, [(1, bytes(100_000))], caller="ada")
    assert store.has_been_full and await store.load("s", "call0") is None
    await (other := await keys_in(store)).sync()
    assert other.keys == keys.keys
