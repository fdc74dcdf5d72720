"""A store that answers, but takes no writes."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from tests.faults import store_faults
from tests.faults.deployment import Server, ask, replicas, settings_file, until_readiness
from tests.faults.store_faults import assert_unready_during, is_refused
from tests.support.redis import redis_server
from tests.support.scripted import text
from tests.support.waiting import eventually
from tests.support.wire import connect


async def assert_serves(url):
    async with connect(url) as client:
        call, prompt = await ask(client)
        await client.accept(prompt, name="Ada")
        assert await call.result() == text("once")


@asynccontextmanager
async def forwarder(port):
    """A Redis URL whose new connections go to `port()`, as with a host name that follows the primary."""

    async def copy(reader, writer):
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve(reader, writer):
        replies, commands = await asyncio.open_connection("127.0.0.1", port())
        await asyncio.gather(copy(reader, commands), copy(replies, writer))

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def serving(folder, server, store):
    return replicas(1, "--config", settings_file(folder, server), "--store", store)


async def test_a_full_disk_fails_readiness_until_there_is_room(tmp_path):
    async with Server() as server, serving(tmp_path, server, tmp_path / "store.db") as [gateway]:
        await assert_unready_during(store_faults.full_disk(gateway.process.pid), gateway.url)
        await assert_serves(gateway.url)


async def test_a_damaged_page_fails_readiness_until_it_is_mended(tmp_path):
    path = tmp_path / "store.db"
    async with Server() as server, serving(tmp_path, server, path) as [gateway]:
        await assert_unready_during(store_faults.damaged_page(path), gateway.url)
        await assert_serves(gateway.url)


@pytest.mark.parametrize("fault", [store_faults.too_few_replicas, store_faults.demotion])
async def test_a_redis_that_serves_only_reads_fails_readiness_until_it_takes_writes(fault, tmp_path):
    async with (
        redis_server(persistent=False) as redis,
        Server() as server,
        serving(tmp_path, server, redis.url) as [gateway],
    ):
        await assert_unready_during(fault(redis), gateway.url)
        await assert_serves(gateway.url)


async def test_after_a_failover_the_gateway_leaves_the_old_primary_and_a_prompt_is_answered(tmp_path):
    async with (
        redis_server("--repl-diskless-sync-delay", "0", persistent=False) as old,
        redis_server("--replicaof", "127.0.0.1", str(old.port), persistent=False) as new,
        forwarder(lambda: primary.port) as url,
        Server() as server,
    ):
        primary = old
        async with serving(tmp_path, server, url) as [gateway], connect(gateway.url) as client:
            call, prompt = await ask(client)

            async def is_copied():
                return await new.command("DBSIZE") == await old.command("DBSIZE")

            await eventually(is_copied, "the replica to catch up")
            await new.command("REPLICAOF", "NO", "ONE")
            async with store_faults.demotion(old):
                assert await is_refused(gateway.url)
                await until_readiness(gateway.url, 503)
                primary = new
                await until_readiness(gateway.url, 200)
                await client.accept(prompt, name="Ada")
                assert await call.result() == text("once")


async def test_an_answer_that_a_full_redis_cannot_take_leaves_its_call_not_run(tmp_path):
    async with (
        redis_server(persistent=False) as redis,
        Server() as server,
        replicas(
            1, "--config", settings_file(tmp_path, server, "limits.store_seconds = 1"), "--store", redis.url
        ) as [gateway],
        connect(gateway.url) as client,
    ):
        call, prompt = await ask(client)
        await redis.command("CONFIG SET", "maxmemory", 1)
        await client.accept(prompt, name="Ada")
        assert (await call.rest())[-1]["error"]["message"].endswith("the call was not run")
        assert not server.effects
