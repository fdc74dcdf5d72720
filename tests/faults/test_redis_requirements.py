"""A Redis that would lose sessions is named by `serve`, `/readyz` and `check`."""

import pytest

from tests.faults.deployment import fetch, until_readiness
from tests.support.processes import ERAGATE, eragate, run
from tests.support.redis import redis_server
from tests.support.scripted import ScriptedServer, tool
from tests.support.wire import connect

LIMITED = "--maxmemory", "100mb"
EVICTING = "--maxmemory-policy", "volatile-lru"
NO_INFO = "--user", "default", "on", "nopass", "~*", "+@all", "-info"


@pytest.fixture
async def server():
    async with ScriptedServer([tool("greet")]) as server:
        yield server


async def check(server, store):
    status, output, _ = await run(
        ERAGATE, "check", "--verbose", "--upstream", server.url, env={"ERAGATE_STORE": store}
    )
    return status, output


@pytest.mark.parametrize(
    ("options", "database", "words"),
    [
        ((*LIMITED, *EVICTING), "", "volatile-lru: set noeviction"),
        ((*LIMITED, "--maxmemory-policy", "allkeys-random"), "", "allkeys-random: set noeviction"),
        (NO_INFO, "", "give its user +info"),
        (("--sentinel",), "", "Sentinel"),
        (("--sentinel",), "/1", "Sentinel"),
    ],
)
async def test_an_unmet_requirement_is_named(server, options, database, words):
    async with redis_server(*options, persistent=False) as redis:
        async with eragate("serve", "--upstream", server.url, "--store", redis.url + database) as gateway:
            status, reason = await fetch(gateway.url, "/readyz")
        assert (status, words in reason, gateway.log.count(words)) == (503, True, 1)
        status, output = await check(server, redis.url + database)
        assert status == 1 and words in output


async def test_a_policy_counts_while_there_is_a_maxmemory_and_needs_no_config_command(server):
    hidden = "--rename-command", "CONFIG", "SETTINGS"
    async with (
        redis_server(*EVICTING, *hidden) as redis,
        eragate("serve", "--upstream", server.url, "--store", redis.url) as gateway,
    ):
        assert (await fetch(gateway.url, "/readyz"))[0] == 200
        await redis.command("SETTINGS", "SET", "maxmemory", "100mb")
        assert "volatile-lru" in await until_readiness(gateway.url, 503)
        await redis.command("SETTINGS", "SET", "maxmemory-policy", "noeviction")
        await until_readiness(gateway.url, 200)
        async with connect(gateway.url) as client:
            assert await client.request("ping").result() == {}


async def test_check_stores_nothing_and_tells_an_outage_from_a_refusal(server):
    async with redis_server() as redis:
        status, output = await check(server, redis.url)
        assert status == 0 and "Redis meets" in output
        assert await redis.command("DBSIZE") == 0
        await redis.command("CONFIG SET", "requirepass", "hunter2")
        status, output = await check(server, redis.url)
        assert status == 1 and "store_password_env" in output
        await redis.kill()
        status, output = await check(server, redis.url)
        assert status == 0 and "Warning: The store cannot be reached" in output
