"""With a store and no `task_key_env`, every process knows the task ids that any of them gave out."""

import signal

import pytest

from tests.faults.deployment import replicas, until_readiness
from tests.gateway.front.harness import ModernClient, bearer
from tests.support.redis import redis_server
from tests.support.scripted import ScriptedServer, tool
from tests.support.waiting import eventually

TOKENS = {"ERAGATE_AUTH__MODE": "tokens", "ERAGATE_AUTH__TOKENS_ENV__ADA": "ADA", "ADA": "ada-secret"}
TASK = {"taskId": "task.1", "status": "working"}


@pytest.fixture
async def server():
    answers = {"tools/call": {"resultType": "task", **TASK}, "tasks/get": TASK}
    async with ScriptedServer([tool("greet")], answers=answers) as server:
        yield server


async def start_task(replica):
    async with ModernClient(replica.url, headers=bearer("ada-secret")) as client:
        return (await client.use().result())["taskId"]


async def poll(replica, task_id):
    """The id in the result, or the error's message."""
    async with ModernClient(replica.url, headers=bearer("ada-secret")) as client:
        answer = await client.ask("tasks/get", {"taskId": task_id}).next()
    return answer["result"]["taskId"] if "result" in answer else answer["error"]["message"]


async def test_a_task_is_known_at_another_replica_and_after_a_reload_and_a_restart(server, tmp_path):
    async with replicas(2, "--upstream", server.url, "--store", tmp_path / "store.db", env=TOKENS) as (a, b):
        task_id = await start_task(a)
        assert await poll(b, task_id) == task_id == await start_task(b)
        assert await poll(b, "task.1") == "Unknown task"
        b.process.signal(signal.SIGHUP)
        await b.process.logged("Reloaded")
        await a.restart()
        assert [await poll(a, task_id), await poll(b, task_id)] == [task_id, task_id]


async def test_ids_from_before_the_store_was_up_are_known_everywhere_once_it_is(server):
    async with redis_server() as redis:
        await redis.kill()
        async with replicas(2, "--upstream", server.url, "--store", redis.url, env=TOKENS) as (a, b):
            first, second = await start_task(a), await start_task(b)
            assert await poll(a, first) == first
            assert "session store failed" in await poll(b, first)
            await redis.start()
            await until_readiness(b.url, 200)

            async def are_known():
                return [await poll(b, first), await poll(a, second)] == [first, second]

            await eventually(are_known, "each replica to know the other's task")
