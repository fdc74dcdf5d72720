"""Who gives way in a full store."""

import gc
import sqlite3
from collections import Counter
from contextlib import closing
from random import Random

import pytest

from gateway.store.base import SESSION, StoreFull
from tests.gateway.store.test_contract import LONG, every_store, gone
from tests.support.waiting import eventually

PIECE = b"x" * 400_000
LIMIT = 8_000_000


@pytest.fixture
def evicting(start, location, request):
    """Starts a store whose watcher evicts any session that is not in `store.busy`."""

    redis = request.getfixturevalue("redis") if "://" in (location or "") else None

    async def evicting(**limits):
        store = await start(location, store_bytes=LIMIT, **limits)
        store.busy = set()

        async def evict(session):
            await (store.touch(session, 2 * LONG) if session in store.busy else store.drop(session))
            return session not in store.busy

        store.listener.evict = evict
        if redis:
            await redis.command("CONFIG SET", "maxmemory", LIMIT, "appendonly", "no")
        return store

    return evicting


async def fill(save):
    for number in range(100):
        try:
            await save(number)
        except StoreFull:
            return number
    raise AssertionError("The store never filled")


@every_store
async def test_the_oldest_idle_sessions_of_the_largest_caller_make_room_even_after_a_restart(
    evicting, location
):
    store = await evicting(sessions=8)
    await store.save("carol", SESSION, 0, b"v", LONG, caller="carol")
    for number in range(7):
        await store.save(f"a{number}", SESSION, 0, b"v", LONG + number, caller="alice")
    if location:
        store = await evicting(sessions=8)
    store.busy.add("a0")
    for number in range(2):
        assert await store.save(f"b{number}", SESSION, 0, b"v", LONG, caller="bob")
    assert [name for name in ("carol", "a0", "a1", "a2", "a3") if await gone(store, name)] == ["a1", "a2"]


@every_store
async def test_the_largest_caller_also_gives_way_to_itself_and_the_log_names_it(evicting, caplog):
    store = await evicting(sessions=8)
    await store.save("bob", SESSION, 0, b"v", LONG, caller="bob")
    for number in range(9):
        assert await store.save(f"a{number}", SESSION, 0, b"v", LONG + number, caller="principal:alice")
    assert [name for name in ("bob", "a0", "a1", "a2") if await gone(store, name)] == ["a0", "a1"]
    assert "The store is full (limits.sessions = 8). Evicted idle sessions of user 'alice'" in caplog.text


@every_store
async def test_beside_a_caller_whose_sessions_are_all_busy_another_gets_a_fifth_and_reuses_it(evicting):
    store = await evicting(sessions=10)
    store.busy.update(f"a{number}" for number in range(10))
    assert await fill(lambda n: store.save(f"a{n}", SESSION, 0, b"v", LONG, caller="alice")) == 10
    for number in range(4):
        assert await store.save(f"b{number}", SESSION, 0, b"v", LONG + number, caller="bob")
    assert [await gone(store, f"b{number}") for number in range(4)] == [True, True, False, False]


@every_store
@pytest.mark.parametrize("owner", ["alice", "bob"])
@pytest.mark.parametrize("is_named", [True, False])
async def test_a_store_full_of_questions_still_takes_an_answer(evicting, owner, is_named):
    store = await evicting()
    await store.save("b", "asking", 0, b"question", LONG, is_open=True, caller=owner)
    await fill(lambda n: store.save("a", f"c{n}", 0, PIECE, LONG, is_open=True, caller="alice"))
    assert await store.save("b", "asking", 1, PIECE, LONG, is_open=True, caller=owner if is_named else "")


async def test_the_memory_store_evicts_from_the_largest_holder_after_any_history(start):
    random, store, owners = Random(1), await start(None, sessions=40), {}

    async def evict(session):
        held = Counter(owners.values())
        assert held[owners.pop(session)] == max(held.values())
        await store.drop(session)
        return True

    store.listener.evict = evict
    for number in range(2000):
        who = str(random.randrange(9))
        assert await store.save(str(number), SESSION, 0, b"v", LONG, caller=who)
        owners[str(number)] = who
        if random.random() < 0.3:
            del owners[ended := random.choice(list(owners))]
            await store.drop(ended)
    assert len(owners) <= 40


@every_store
async def test_a_save_that_had_to_evict_leaves_no_refusal_in_a_reference_cycle(evicting):
    """Its traceback would keep the data, and the collector counts objects, not bytes."""
    store = await evicting()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for number in range(30):
            assert await store.save("a", f"c{number}", 0, b"v", LONG + number, [(1, PIECE)], caller="alice")
        gc.collect()
        assert store.has_been_full
        assert not [each for each in gc.garbage if isinstance(each, Exception)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@every_store
async def test_finished_calls_give_way_oldest_first_and_a_waiting_one_never(evicting, location):
    store = await evicting()
    await store.save("a", "waiting", 0, PIECE, LONG, [(1, b"prompt")], is_open=True, caller="alice")
    await store.save("b", "done", 0, b"v", LONG, [(1, PIECE)], caller="bob")
    for number in range(40):
        assert await store.save("a", f"c{number}", 0, b"v", LONG + number, [(1, PIECE)], caller="alice")
    assert await store.save("b", "asking", 0, PIECE * 2, LONG, is_open=True, caller="bob")
    keys = ("a", "c0"), ("a", "c39"), ("a", "waiting"), ("b", "done")
    assert [await gone(store, *key) for key in keys] == [True, False, False, False]


@every_store
async def test_a_store_full_of_waiting_calls_still_takes_those_of_another_caller(evicting, location):
    store = await evicting()
    count = await fill(lambda n: store.save("a", f"c{n}", 0, PIECE, LONG, is_open=True, caller="alice"))
    assert await store.save("b", SESSION, 0, b"v", LONG, caller="bob")
    assert await store.save("b", "asking", 0, PIECE, LONG, is_open=True, caller="bob")
    with pytest.raises(StoreFull):
        await store.save("a", "more", 0, PIECE, LONG, is_open=True, caller="alice")
    assert len(await store.open_calls("a")) == count


async def churn(store):
    await store.save("s", SESSION, 0, b"v", LONG, caller="alice")
    await store.save("s", "open", 0, b"v", LONG, [(1, b"e")], is_open=True, caller="alice")
    await store.save("s", "open", 1, b"longer", LONG, [(2, b"e"), (3, b"e")], is_open=True)
    await store.save("s", "done", 0, b"v", 0.01, [(1, b"e")], caller="bob")
    await store.drop("s")
    await eventually(lambda: gone(store, "s", "done"), "the call to expire")


async def test_sqlites_hints_go_with_their_records(start, tmp_path):
    await churn(await start(str(tmp_path / "store.db"), replay_events=2))
    query = "SELECT (SELECT count(*) FROM holdings), (SELECT count(*) FROM callers), * FROM caller_count"
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        await eventually(lambda: db.execute(query).fetchone() == (0, 0, 0), "the hints to go")


async def test_rediss_hints_go_with_their_records(start, redis):
    store = await start(redis.url, replay_events=2)
    await churn(store)
    await store.save("next", "call", 0, b"v", LONG)
    assert sorted(await redis.command("KEYS", "*")) == [
        b"eragate:1:feed",
        b"eragate:1:feed:count",
        b"eragate:1:record:4:next:call",
    ]
