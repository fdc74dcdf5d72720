"""What every store promises."""

import asyncio

import pytest

from gateway.store.base import SESSION, StoreError
from tests.support.waiting import eventually

every_store = pytest.mark.parametrize("location", ["memory", "sqlite", "redis"], indirect=True)
shared_stores = pytest.mark.parametrize("location", ["sqlite", "redis"], indirect=True)
LONG = 600
BINARY = bytes(range(256))


async def gone(store, session, name=SESSION):
    return await store.load(session, name) is None


async def fits(store, *arguments):
    try:
        return await store.save(*arguments)
    except StoreError:
        return False


async def increment(store):
    while True:
        record = await store.load("s", "call")
        count = int(record.value) + 1
        if await store.save("s", "call", record.revision, b"%d" % count, LONG, [(count, b"e")]):
            return


@every_store
async def test_a_record_moves_only_from_the_revision_that_the_writer_saw(start, location):
    store = await start(location)
    assert (store.problem(), store.shared) == (None, location is not None)
    assert not await store.save("s", "call", 1, b"early", LONG)
    assert await gone(store, "s", "call")
    assert await store.save("s", "call", 0, b"", LONG)
    assert (await store.load("s", "call")).value == b""
    assert await store.save("s", "call", 1, BINARY, LONG)
    for stale in (0, 1, 3):
        assert not await store.save("s", "call", stale, b"stale", 0.001, [(1, b"stale")], is_open=True)
    record = await store.load("s", "call", after=0)
    assert (record.revision, record.value, list(record.events)) == (2, BINARY, [])
    assert await store.open_calls("s") == []


@every_store
async def test_the_log_keeps_its_newest_events_and_gives_those_asked_for(start, location):
    store = await start(location, replay_events=3)
    events = [(n, b"%d" % n + BINARY) for n in range(1, 12)]
    await store.save("s", "call", 0, b"v", LONG, events[:9])
    await store.save("s", "call", 1, b"v", LONG)
    await store.save("s", "call", 2, b"v", LONG, events[9:])
    expected = {None: [], -5: events[8:], 0: events[8:], 9: events[9:], 11: [], 10**30: []}
    assert {after: list((await store.load("s", "call", after)).events) for after in expected} == expected


@every_store
async def test_any_text_is_an_id_of_its_own(start, location):
    store = await start(location)
    keys = [("a", "b:c"), ("a:b", "c"), ("a:b:c", ""), ("", "a"), ("A", "b:c"), ("é\udcff\0", "'*\r\n")]
    for n, key in enumerate(keys):
        assert await store.save(*key, 0, b"%d" % n, LONG)
    assert [(await store.load(*key)).value for key in keys] == [b"%d" % n for n in range(len(keys))]


@every_store
async def test_a_large_message_comes_back_whole(start, location):
    store, large = await start(location), BINARY * 40_000
    await store.save("s", "call", 0, large, LONG, [(1, large)])
    record = await store.load("s", "call", 0)
    assert (record.value == large, list(record.events) == [(1, large)]) == (True, True)


@every_store
async def test_an_expired_record_is_absent_with_its_events(start, location):
    store = await start(location)
    await store.save("s", "stays", 0, b"v", LONG, is_open=True)
    await store.save("s", "call", 0, b"v", LONG, [(1, b"old")], is_open=True)
    await store.save("s", "call", 1, b"v", 0.05, is_open=True)
    await eventually(lambda: gone(store, "s", "call"), "the record to expire")
    assert await store.open_calls("s") == ["stays"]
    assert not await store.save("s", "call", 2, b"v", LONG)
    assert await store.save("s", "call", 0, b"v", LONG, [(1, b"new")])
    assert list((await store.load("s", "call", 0)).events) == [(1, b"new")]


@every_store
async def test_a_touch_puts_off_expiry_and_keeps_the_revision(start, location):
    store = await start(location)
    saved = store.save("touched", SESSION, 0, b"v", 0.3, [(1, b"e")])
    assert await asyncio.gather(saved, store.touch("touched", LONG)) == [True, True]
    await store.save("idle", SESSION, 0, b"v", 0.3)
    await eventually(lambda: gone(store, "idle"), "the idle session to expire")
    record = await store.load("touched", SESSION, 0)
    assert (record.revision, list(record.events)) == (1, [(1, b"e")])
    assert not await store.touch("idle", LONG)


@every_store
async def test_dropping_a_session_takes_its_open_calls_and_nothing_of_another(start, location):
    store = await start(location)
    for session in ("s", "other"):
        await store.save(session, SESSION, 0, b"v", LONG)
        for name in ("a", "b", "done"):
            await store.save(session, name, 0, b"v", LONG, [(1, b"e")], is_open=True)
        await store.save(session, "done", 1, b"v", LONG)
    await store.drop("s")
    await store.drop("unknown")
    assert [await gone(store, "s", name) for name in (SESSION, "a", "b")] == [True] * 3
    assert (await store.open_calls("s"), await store.touch("s", LONG)) == ([], False)
    assert sorted(await store.open_calls("other")) == ["a", "b"]
    assert not await gone(store, "other")


@every_store
async def test_sessions_past_the_limit_are_refused_until_one_ends_or_expires(start, location):
    store = await start(location, sessions=2)
    for session in ("a", "b"):
        await store.save(session, SESSION, 0, b"v", LONG)
    with pytest.raises(StoreError, match=r"limits\.sessions = 2"):
        await store.save("c", SESSION, 0, b"v", LONG)
    assert await store.save("a", "call", 0, b"v", LONG)
    await store.drop("a")
    assert await store.save("c", SESSION, 0, b"v", LONG)
    assert await store.save("b", SESSION, 1, b"v", 0.01)
    await eventually(lambda: fits(store, "d", SESSION, 0, b"v", LONG), "room for a session")
    assert not await fits(store, "e", SESSION, 0, b"v", LONG)


@pytest.mark.parametrize("location", ["memory", "sqlite"], indirect=True)
async def test_a_full_store_refuses_growth_and_keeps_what_it_has(start, location):
    store, half = await start(location, store_bytes=1_000_000), b"x" * 500_000
    await store.save("s", "a", 0, b"v", LONG, [(1, half)])
    refused, beside = await asyncio.gather(
        store.save("s", "a", 1, half, LONG, [(2, b"e")]),
        store.save("s", "b", 0, b"v", LONG),
        return_exceptions=True,
    )
    assert ("limits.store_bytes" in str(refused), beside) == (True, True)
    assert (await store.load("s", "a")).value == b"v"
    assert await store.save("s", "a", 1, b"v", 0.01)
    await eventually(lambda: fits(store, "s", "c", 0, half, LONG), "room for a record")


@every_store
async def test_hundreds_of_operations_at_once_each_get_their_own_answer(start, location):
    store = await start(location)

    async def converse(n):
        await store.save(f"s{n}", SESSION, 0, b"%d" % n, LONG)
        return int((await store.load(f"s{n}", SESSION)).value)

    tasks = [asyncio.create_task(converse(n)) for n in range(900)]
    await asyncio.sleep(0)  # One turn, in which each task queues its save.
    for task in tasks[::3]:
        task.cancel()
    assert await asyncio.gather(*tasks[1::3], *tasks[2::3]) == [*range(1, 900, 3), *range(2, 900, 3)]


@shared_stores
async def test_racing_processes_lose_and_repeat_no_update(start, location):
    stores = await asyncio.gather(*(start(location) for _ in range(3)))
    await stores[0].save("s", "call", 0, b"0", LONG)
    await asyncio.gather(*(increment(store) for store in stores * 10))
    record = await stores[1].load("s", "call", 0)
    assert (record.revision, record.value, [n for n, _ in record.events]) == (31, b"30", [*range(1, 31)])


@shared_stores
async def test_a_watcher_hears_in_order_what_others_do_after_it_starts(start, location):
    writer = await start(location)
    await writer.signal("s", b"before")
    reader = await start(location)
    await reader.signal("s", b"own")
    await asyncio.gather(
        writer.save("s", SESSION, 0, b"v", LONG),
        writer.save("s", "call", 0, b"v", LONG),
        writer.touch("s", LONG),
        writer.save("s", "call", 5, b"lost the race", LONG),
        writer.save("s", "call", 1, b"v", LONG),
        writer.signal("s", b"raise"),
        *(writer.signal("s", b"%d" % n) for n in range(600)),
        writer.drop("s"),
    )
    assert [await reader.listener.next() for _ in range(602)] == [
        ("changed", "s", "call"),
        *(("signalled", "s", b"%d" % n) for n in range(600)),
        ("changed", "s", SESSION),
    ]
    await reader.signal("s", BINARY)
    assert [(await writer.listener.next())[2] for _ in range(2)] == [b"own", BINARY]


@shared_stores
async def test_closing_finishes_what_was_asked_and_refuses_the_rest(start, location):
    store = await start(location)
    saving = asyncio.create_task(store.save("s", SESSION, 0, b"v", LONG))
    await asyncio.sleep(0)  # One turn, in which the task queues its save.
    await store.close()
    assert await saving
    with pytest.raises(StoreError, match="closed"):
        await store.load("s", SESSION)
    assert (await (await start(location)).load("s", SESSION)).value == b"v"
