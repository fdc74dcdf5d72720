"""Histories in real SQLite and Redis stores, on a clock that the test moves."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.migration.history import GAP_SECONDS, OWNER, HistoryKeeper
from gateway.settings.models import Limits, Settings
from gateway.store.base import SESSION
from gateway.store.opening import open_store
from tests.gateway.migration.fixtures import DAY, Worker
from tests.support.redis import redis_server
from tests.support.waiting import eventually


class Deaf:
    def changed(self, session, name): ...
    def missed(self): ...


class Deployment:
    """Starts replicas on one store."""

    def __init__(self, address, stack):
        self._address, self._stack = address, stack

    async def replica(self, percent=50, mount="", now=None):
        worker = Worker(percent)
        worker.now = now or worker.now
        worker.store = open_store(Settings(store=self._address), lambda: Limits(sessions=1))
        await worker.store.start(Deaf())
        self._stack.push_async_callback(worker.store.close)
        worker.sync = HistoryKeeper(worker.store, lambda: {mount: worker.history}).sync
        await worker.sync()
        return worker


@pytest.fixture(params=["sqlite", "redis"])
async def it(request, tmp_path):
    async with AsyncExitStack() as stack:
        redis = await stack.enter_async_context(redis_server()) if request.param == "redis" else None
        yield Deployment(redis.url if redis else str(tmp_path / "sessions.db"), stack)


def calls_in(status):
    return sum(row["calls"] for row in status["census"]), status["traffic"]["hours"][-1]["translated"]


async def test_each_call_counts_once_on_every_replica_and_on_no_other_mount(it):
    replicas = [await it.replica() for _ in range(3)]
    for _ in range(3):
        for replica in replicas:
            replica.calls(10)
        await asyncio.gather(*(replica.sync() for replica in replicas))
    one, *others = replicas
    one.calls(1)
    assert calls_in(one.status(*others)) == (91, 91)
    await one.sync()
    assert calls_in((await it.replica()).status()) == (91, 91)
    assert calls_in((await it.replica(mount="other")).status()) == (0, 0)
    assert await one.store.save("the only session", SESSION, 0, b"{}", 60)


async def test_a_trip_reaches_every_replica_that_routes_alike(it):
    one, other = await it.replica(), await it.replica()
    one.calls(50, ending="failed")
    assert one.tripped
    await one.sync()
    await other.sync()
    assert other.tripped
    assert not (await it.replica(percent=0)).tripped


async def test_time_in_which_nobody_kept_the_record_is_no_quiet_time(it):
    first = await it.replica()
    assert (await it.replica(now=first.now + GAP_SECONDS - 1)).status()["started"] == first.now
    assert (await it.replica(now=first.now + 8 * DAY)).status()["started"] == first.now + 8 * DAY


async def test_a_record_in_a_later_format_is_left_as_it_is(it):
    replica, later = await it.replica(), b'{"format": 2}'
    assert await replica.store.save(OWNER, "mount:", 1, later, 60)
    replica.calls(1)
    await replica.sync()
    assert (await replica.store.load(OWNER, "mount:")).value == later
    assert (calls_in(replica.status()), bool(replica.status()["store_problem"])) == ((1, 1), True)


async def test_what_is_seen_while_the_store_is_down_is_saved_when_it_is_back():
    async with redis_server() as redis, AsyncExitStack() as stack:
        it = Deployment(redis.url, stack)
        replica = await it.replica()
        await redis.kill()
        replica.calls(7)
        await replica.sync()
        assert replica.status()["store_problem"]
        await redis.start()

        async def is_saved():
            await replica.sync()
            return not replica.status()["store_problem"]

        await eventually(is_saved, "the store to be back")
        assert calls_in((await it.replica()).status()) == (7, 7)
