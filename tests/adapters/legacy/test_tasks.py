"""A server's task, seen by the client as a plain call."""

from types import SimpleNamespace

import pytest

from gateway.upstream import rounds
from tests.adapters.legacy.rig import failure_text, rig
from tests.support.scripted import CAPABILITIES, ScriptedServer, form, text

TASKS = "io.modelcontextprotocol/tasks"


def with_tasks(**options):
    # The core schema does not describe the extension's messages.
    server = ScriptedServer(capabilities={**CAPABILITIES, "extensions": {TASKS: {}}})
    return rig(server=server, valid=False, **options)


def task(status, **fields):
    return {"taskId": "t1", "status": status, "pollIntervalMs": 1, "ttlMs": None, **fields}


async def begin(client, server):
    call = client.call("work")
    (await server.next("tools/call")).result(task("working"), resultType="task")
    return call, await server.next("tasks/get")


@pytest.mark.parametrize("version", ["2024-11-05", "2025-11-25"])
async def test_a_task_is_polled_through_an_outage_until_it_has_a_result(version):
    async with with_tasks(version=version, limits={"attempts": 1}) as (client, server):
        assert "tasks" not in client.server["capabilities"]
        call, poll = await begin(client, server)
        assert poll.headers["Mcp-Name"] == "t1"
        assert TASKS in poll.meta["io.modelcontextprotocol/clientCapabilities"]["extensions"]
        poll.result(task("working"))
        (await server.next("tasks/get")).drop()
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert await call.result() == text("done")
        client.validate()


async def test_a_tasks_question_is_asked_once_and_answered_by_update():
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        asking = task("input_required", inputRequests={"who": form()})
        poll.result(asking)
        await client.accept(await call.next("elicitation/create"), name="Ada")
        update = await server.next("tasks/update")
        assert update.params["inputResponses"] == {"who": {"action": "accept", "content": {"name": "Ada"}}}
        update.result()
        (await server.next("tasks/get")).result(asking)
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert await call.result() == text("done")


async def answered(client, server):
    call, poll = await begin(client, server)
    poll.result(task("input_required", inputRequests={"who": form()}))
    await client.accept(await call.next("elicitation/create"), name="Ada")
    return call, await server.next("tasks/update")


async def test_a_persons_answer_outlasts_an_outage():
    async with with_tasks() as (client, server):
        call, lost = await answered(client, server)
        lost.drop()
        again = await server.next("tasks/update")
        assert again.params == lost.params
        again.result()
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert await call.result() == text("done")
        assert not server.received("tasks/cancel")


async def test_a_task_that_refuses_an_answer_is_cancelled():
    async with with_tasks() as (client, server):
        call, update = await answered(client, server)
        update.error(-32602, "Not a name")
        assert (await call.error())["message"] == "Not a name"
        (await server.next("tasks/cancel")).result()


async def test_a_task_is_cancelled_rather_than_polled_sooner_than_the_server_allows():
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        poll.http(429, headers={"Retry-After": "86400"})
        assert "limits.server_seconds" in (await call.error())["message"]
        (await server.next("tasks/cancel")).result()
        assert len(server.received("tasks/get")) == 1


@pytest.mark.parametrize(
    ("ending", "code"),
    [(task("failed", error={"code": 7, "message": "No"}), 7), (task("cancelled"), -32603), ({}, -32603)],
)
async def test_a_task_that_ends_badly_is_an_error(ending, code):
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        poll.result(ending)
        assert (await call.error())["code"] == code


@pytest.mark.parametrize("is_asking", [False, True])
async def test_cancelling_the_call_cancels_the_task(is_asking):
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        if is_asking:
            poll.result(task("input_required", inputRequests={"who": form()}))
            await call.next()
        await client.cancel(call)
        cancel = await server.next("tasks/cancel")
        cancel.result()
        assert cancel.params["taskId"] == "t1"


async def test_a_task_whose_question_cannot_be_asked_is_cancelled():
    async with with_tasks(capabilities={}) as (client, server):
        call, poll = await begin(client, server)
        poll.result(task("input_required", inputRequests={"who": form()}))
        assert "elicitation" in await failure_text(call)
        (await server.next("tasks/cancel")).result()


@pytest.mark.usefixtures("steady_clock")
async def test_a_task_that_never_ends_is_cancelled_at_the_calls_time_limit():
    async with with_tasks(limits={"call_seconds": 2}) as (client, server):
        call, _ = await begin(client, server)
        assert "limits.call_seconds" in (await call.error())["message"]
        (await server.next("tasks/cancel")).result()


@pytest.mark.parametrize("method", ["tasks/get", "tasks/update", "server/discover", "subscriptions/listen"])
async def test_modern_methods_are_unknown_in_a_session(method):
    async with with_tasks() as (client, _):
        assert (await client.request(method, {"taskId": "t1"}).error())["code"] == -32601


@pytest.mark.parametrize("status", [429, 500])
async def test_an_error_about_the_servers_health_does_not_end_its_task(status):
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        poll.error(-32603, "Busy", status=status)
        (await server.next()).result(task("completed", result=text("done")))
        assert await call.result() == text("done")
        assert server.received("tasks/cancel") == []


async def test_a_task_is_polled_no_faster_than_asked_even_after_a_failure(monkeypatch):
    pauses = []

    async def no_sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(rounds, "asyncio", SimpleNamespace(sleep=no_sleep))
    async with with_tasks() as (client, server):
        call, poll = await begin(client, server)
        poll.result(task("working", pollIntervalMs=120_000))
        (await server.next("tasks/get")).error(-32603, status=429)
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert (await call.result(), pauses[1:]) == (text("done"), [120, 120])


async def test_each_poll_is_progress_with_the_tasks_message():
    async with with_tasks() as (client, server):
        call = client.call("work", meta={"progressToken": "p"})
        (await server.next("tools/call")).result(task("working"), resultType="task")
        heard = [(await call.next("notifications/progress"))["params"]]
        for _ in range(2):
            (await server.next("tasks/get")).result(task("working", statusMessage="Indexing"))
            heard.append((await call.next("notifications/progress"))["params"])
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert await call.result() == text("done")
        assert [each.get("message") for each in heard] == [None, "Indexing", "Indexing"]
        assert heard[0]["progress"] < heard[1]["progress"] < heard[2]["progress"]
