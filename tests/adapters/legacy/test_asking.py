"""`ask` together with the legacy adapter: tasks, lifted calls and masks."""

import re

import pytest

from gateway.protocol.envelope import CLIENT_CAPABILITIES
from tests.adapters.legacy.lift import rig as lift
from tests.adapters.legacy.rig import gateway_for
from tests.adapters.legacy.test_tasks import task, with_tasks
from tests.gateway.ask.rig import BOTH, submit
from tests.support.scripted import ROOTS, ScriptedServer, form, text

LINK = {"mode": "link", "hold_seconds": 0}
ADA = {"action": "accept", "content": {"name": "Ada"}}


def link_in(result):
    return re.search(r"http://\S+/ask/\w+", result["content"][0]["text"])[0]


async def asked_by_task(client, server):
    call = client.call("work")
    (await server.next("tools/call")).result(task("working"), resultType="task")
    (await server.next("tasks/get")).result(task("input_required", inputRequests={"who": form()}))
    return link_in(await call.result())


async def test_a_tasks_questions_reach_the_person_and_the_tool_runs_once():
    async with with_tasks(capabilities={"roots": {}}, ask=LINK) as (client, server):
        await submit(url := await asked_by_task(client, server), f0="Ada")
        call, update = client.call("work"), await server.next("tasks/update")
        assert update.params["inputResponses"] == {"who": ADA}
        update.result()
        (await server.next("tasks/get")).result(task("input_required", inputRequests={"who": form()}))
        further = {"again": form("Sure?"), "where": ROOTS}
        (await server.next("tasks/get")).result(task("input_required", inputRequests=further))
        await client.roots(await call.next("roots/list"))
        assert link_in(await call.result()) == url

        await submit(url, "decline", number=2)
        call, update = client.call("work"), await server.next("tasks/update")
        assert update.params["inputResponses"] == {"again": {"action": "decline"}, "where": {"roots": []}}
        update.result()
        (await server.next("tasks/get")).result(task("completed", result=text("done")))
        assert await call.result() == text("done")
        assert (len(server.received("tools/call")), server.received("tasks/cancel")) == (1, [])


@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_task_that_nobody_follows_any_more_is_cancelled(is_answered):
    async with with_tasks(capabilities={}, ask=LINK) as (client, server):
        url = await asked_by_task(client, server)
        if is_answered:
            await submit(url, f0="Ada")
            call = client.call("work")
            await server.next("tasks/update")
            await client.cancel(call)
        else:
            await client.delete()
        (await server.next("tasks/cancel")).result()
        assert [cancel.params["taskId"] for cancel in server.received("tasks/cancel")] == ["t1"]


@pytest.mark.parametrize("cause", ["a form that cannot be shown", "a cancel"])
async def test_a_lifted_server_hears_at_once_that_its_question_was_dropped(monkeypatch, cause):
    async def open_in_browser(url):
        await call.drop()
        return True

    monkeypatch.setattr("gateway.ask.open_questions.open_in_browser", open_in_browser)
    question = form() if cause == "a cancel" else form(address={"type": "object"})
    async with lift.rig(capabilities={}, ask={"mode": "browser"}) as (client, server):
        call, running = client.call("act"), await server.next("tools/call")
        await running.event(id=7, **question)
        answer = await server.next("response")
        assert (answer.message["id"], answer.message["result"]) == (7, {"action": "cancel"})
        await lift.finish(running)


@pytest.mark.parametrize(("mode", "told"), [("link", {"elicitation": BOTH}), ("off", {})])
async def test_a_modern_client_is_masked_too(mode, told):
    clients = [{"client": "claude*", "mask": ["elicitation", "roots"]}]
    can = {"elicitation": {"form": {}, "url": {"own": {}}}, "roots": {}}
    async with (
        ScriptedServer(answers={"tools/call": text("done")}) as server,
        gateway_for(server, clients=clients, ask={"mode": mode}) as gateway,
    ):
        for name in ("claude-code", "other"):
            async with lift.ModernClient(gateway.url, can, name=name) as client:
                await client.call("work").result()
        assert [call.meta[CLIENT_CAPABILITIES] for call in server.received("tools/call")] == [told, can]
