"""A retry that was passed to a stalled process or store may still run, so it is never called refused."""

import signal

import pytest

from tests.adapters.legacy.lift.rig import YES, ModernClient, OldServer, ask
from tests.faults.deployment import replicas, until_readiness
from tests.support.redis import redis_server
from tests.support.scripted import form


@pytest.fixture
async def parked():
    """The client retries at the second replica a call that is parked at the first."""
    env = {"ERAGATE_LIMITS__STORE_SECONDS": "2"}
    async with (
        OldServer() as server,
        redis_server() as redis,
        replicas(2, "--upstream", server.url, "--lift", "--store", redis.url, env=env) as (a, b),
        ModernClient(a.url, token="ada") as here,
        ModernClient(b.url, token="ada") as there,
    ):
        call, _, asked = await ask(here, server, form())
        yield a, b, redis, server, lambda: there.retry(call, asked, YES)


async def test_a_stalled_replica_leaves_the_outcome_unknown(parked):
    a, _, _, _, retry = parked
    a.process.signal(signal.SIGSTOP)
    assert "the outcome is unknown" in (await retry().error())["message"]


async def test_a_stalled_store_leaves_the_outcome_unknown(parked):
    _, _, redis, _, retry = parked
    await redis.command("CLIENT PAUSE", 60_000, "WRITE")
    assert "the outcome is unknown" in (await retry().error())["message"]


async def test_a_retry_that_meets_a_known_outage_is_not_sent_and_can_be_made_again(parked):
    a, b, redis, server, retry = parked
    await redis.kill()
    await until_readiness(b.url, 503)
    assert "session store failed" in (await retry().error())["message"]
    await redis.start()
    for replica in (a, b):
        await until_readiness(replica.url, 200)
    retry()
    assert (await server.next("response")).message["result"] == YES
