import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from gateway.app.gateway import Gateway
from gateway.backoff import Backoff
from tests.adapters.legacy.lift.rig import (
    ABLE,
    YES,
    ModernClient,
    OldServer,
    ask,
    finish,
    lifting,
    rig,
    session_of,
)
from tests.adapters.legacy.relay_peer import settings
from tests.support.redis import redis_server
from tests.support.scripted import ROOTS, form, sampling, text
from tests.support.waiting import eventually

OLD_CHILD = Path(__file__).parents[1] / "servers/old_child.py"
SAMPLE = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hello"}}
LINK = {"mode": "url", "url": "https://pay.example/1", "message": "Pay"}


async def test_each_retry_answers_the_live_question_and_the_call_is_sent_once():
    async with rig(ABLE) as (client, server):
        call, running, asked = await ask(client, server, form())
        for id, (answer, question) in enumerate(
            [(YES, sampling()), (SAMPLE, ROOTS), ({"roots": []}, None)], 7
        ):
            retry = client.retry(call, asked, answer)
            assert (await server.next("response")).message == {"jsonrpc": "2.0", "id": id, "result": answer}
            await (running.event(id=id + 1, **question) if question else finish(running))
            asked = await retry.result()
        assert asked["resultType"] == "complete"
        assert server.count("tools/call") == 1
        assert session_of(await server.next("DELETE")) == session_of(running)  # It has been given roots.


async def test_a_handle_that_is_forged_spent_or_another_calls_runs_nothing():
    async with rig(token="ada") as (ada, server), ModernClient(ada.url, token="bob") as bob:
        call, running, asked = await ask(ada, server, form(), a=1, b=2)
        for wrong in (
            bob.retry(call, asked, YES),
            ada.retry(call, asked, YES, arguments={"a": 2, "b": 2}),
            ada.retry(call, asked, YES, name="other"),
            ada.retry(call, asked, YES, requestState=asked["requestState"] + "0"),
            ada.retry(call, asked, YES, requestState="eragate-lift.0123456789abcdef.0"),
            ada.retry(call, asked, YES, requestState="another server's"),
            ada.retry(call, asked, 5),
            ada.retry(call, asked, {"content": {}}),
        ):
            assert (await wrong.error())["code"] == -32602
        assert server.count("response") == 0
        retry = ada.retry(call, asked, YES, arguments={"b": 2, "a": 1})
        await server.next("response")
        assert (await ada.retry(call, asked, YES).error())["code"] == -32602
        await finish(running)
        await retry.result()
        assert (server.count("tools/call"), server.count("response")) == (1, 1)
        assert ada.gateway.core.snapshot()[""]["legacy"]["recent"]["errors"] == 0


async def test_a_question_that_the_retry_leaves_out_is_asked_again():
    async with rig() as (client, server):
        call, _, asked = await ask(client, server, form())
        again = await client.retry(call, asked).result()
        assert again["inputRequests"] == asked["inputRequests"]
        assert again["requestState"] != asked["requestState"]


@pytest.mark.usefixtures("steady_clock")
async def test_an_abandoned_question_is_answered_cancel_and_its_handle_expires():
    async with rig(limits={"input_seconds": 0.05}) as (client, server):
        call, _, asked = await ask(client, server, form())
        assert (await server.next("response")).message["result"] == {"action": "cancel"}
        await server.next("notifications/cancelled")
        assert (await client.retry(call, asked, YES).error())["code"] == -32602


async def test_a_question_on_a_sessions_own_stream_goes_to_its_one_call_or_is_refused():
    async with rig() as (client, server):
        calls, running, streams = [], [], []
        for _ in range(2):
            calls.append(client.call("act"))
            running.append(await server.next("tools/call"))
            streams.append(await server.next("GET"))
        await streams[0].event(id=0, **form("First"))
        assert (await calls[0].result())["inputRequests"]["0"]["params"]["message"] == "First"
        await finish(running[1])
        await calls[1].result()
        await streams[1].event(id=0, **form("Nobody's"))
        assert (await server.next("response")).message["error"]["code"] == -32601


async def test_a_call_that_fails_for_want_of_a_capability_says_which():
    async with rig() as (client, server):
        call = client.call("act")
        await (running := await server.next("tools/call")).event(id=1, **sampling())
        assert "error" in (await server.next("response")).message
        await finish(running, result=text("No sampling") | {"isError": True})
        failure = await call.error()
        assert (failure["code"], failure["data"]) == (-32021, {"requiredCapabilities": {"sampling": {}}})


async def require_link(server, url=LINK["url"], id="e"):
    data = {"elicitations": [LINK | {"url": url, "elicitationId": id}]}
    (await server.next("tools/call")).reply(error={"code": -32042, "message": "Pay first", "data": data})


async def test_a_required_link_becomes_a_question_that_may_be_declined():
    async with rig(ABLE) as (client, server):
        call = client.call("act")
        await require_link(server)
        asked = await call.result()
        assert [*asked["inputRequests"].values()] == [{"method": "elicitation/create", "params": LINK}]
        assert "did not open" in (await client.retry(call, asked, {"action": "decline"}).error())["message"]
        assert server.count("tools/call") == 1


@pytest.mark.parametrize("is_early", [False, True])
async def test_the_call_is_sent_again_once_the_server_says_that_its_page_is_complete(monkeypatch, is_early):
    monkeypatch.setattr("adapters.legacy.lift.call.PAGE_PAUSES", Backoff(600, 600))

    async def complete(id):
        await stream.event(method="notifications/elicitation/complete", params={"elicitationId": id})
        await stream.event(id=id, method="ping")
        await server.next("response")

    async with rig(ABLE) as (client, server):
        call = client.call("act")
        await require_link(server)
        asked, stream = await call.result(), await server.next("GET")
        await complete("e" if is_early else "another")
        retry = client.retry(call, asked, {"action": "accept"})
        if not is_early:
            await complete("yet another")
            assert server.count("tools/call") == 1
            await complete("e")
        (await server.next("tools/call")).reply(result=text("paid"))
        assert (await retry.result())["content"] == text("paid")["content"]


async def test_a_server_that_sends_no_notice_is_tried_again_and_only_another_page_is_asked(monkeypatch):
    monkeypatch.setattr("adapters.legacy.lift.call.PAGE_PAUSES", Backoff(0, 0))
    async with rig(ABLE) as (client, server):
        call = client.call("act")
        await require_link(server, "https://pay.example/?nonce=00000000")
        retry = client.retry(call, await call.result(), {"action": "accept"})
        for nonce in (0, 0, 1, 2, 3, 3):
            await require_link(server, f"https://pay.example/?nonce={nonce:08}", f"e{nonce}")
        [question] = (await retry.result())["inputRequests"].values()
        assert (question["params"]["url"][-1], server.count("tools/call")) == ("3", 7)


async def test_a_page_that_is_never_completed_fails_its_call(monkeypatch, steady_clock):
    monkeypatch.setattr("adapters.legacy.lift.call.PAGE_PAUSES", Backoff(0, 0))
    async with rig(ABLE, limits={"input_seconds": 5}) as (client, server):
        call = client.call("act")
        await require_link(server)
        retry = client.retry(call, await call.result(), {"action": "accept"})
        await eventually(lambda: server.count("tools/call") == 2, "the second try")
        steady_clock.skip(6)
        await require_link(server)
        assert "limits.input_seconds" in (await retry.error())["message"]


@pytest.mark.parametrize("allows", [True, False])
async def test_a_child_that_wants_roots_at_once_gets_the_allowed_ones_before_its_first_call(tmp_path, allows):
    child = {"command": [sys.executable, str(OLD_CHILD), str(tmp_path), "refuse"], "env": {"EAGER": "1"}}
    roots = {"allow": ["file:///work"]} if allows else {}
    async with (
        Gateway(settings({"old": child | {"era": "legacy", "lift": True}}, roots=roots)) as gateway,
        ModernClient(gateway.url, {"roots": {}}) as client,
    ):
        await client.request("tools/list").result()
        result = await (call := client.call("tell")).result()
        if allows:
            answer = {"roots": [{"uri": "file:///work/a"}, {"uri": "file:///etc"}]}
            result = await client.retry(call, result, answer).result()
            assert result["heard"][-2]["result"] == {"roots": [{"uri": "file:///work/a"}]}
        assert result["heard"][0]["params"]["capabilities"] == ({"roots": {}} if allows else {})


async def test_ask_takes_the_question_of_a_client_without_forms_and_the_call_is_sent_once():
    async with rig({}, ask={"mode": "chat"}) as (client, server):
        _, running, waiting = await ask(client, server, form())
        id = re.search('with the id "(.+?)"', waiting["content"][0]["text"])[1]
        answer = client.call("eragate_answer", {"id": id, **YES})
        assert (await server.next("response")).message["result"] == YES
        await finish(running, result=text("done"))
        assert (await answer.result())["content"] == text("done")["content"]
        assert server.count("tools/call") == 1


async def test_a_parked_call_outlasts_a_reload_that_changes_its_server():
    async with rig() as (client, server):
        call, running, asked = await ask(client, server, form())
        await client.gateway.reload(lifting(server, limits={"server_seconds": 99}))
        retry = client.retry(call, asked, YES)
        await server.next("response")
        await finish(running)
        assert (await retry.result())["resultType"] == "complete"
        await server.next("DELETE")


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "sessions.db")
    else:
        async with redis_server(persistent=False) as redis:
            yield redis.url


@asynccontextmanager
async def two_replicas(store, **limits):
    async with OldServer() as server:
        keys = lifting(server, store=store, limits=limits)
        async with (
            Gateway(keys) as first,
            Gateway(keys) as second,
            ModernClient(first.url, token="ada") as here,
            ModernClient(second.url, token="ada") as there,
        ):
            yield server, here, there


async def test_a_retry_at_another_replica_completes_with_its_progress(store):
    async with two_replicas(store) as (server, here, there), ModernClient(there.url, token="bob") as bob:
        call = here.call("act", meta={"progressToken": "first"})
        await (running := await server.next("tools/call")).event(id=1, **form())
        asked = await call.result()
        assert (await bob.retry(call, asked, YES).error())["code"] == -32602
        retry = there.retry(call, asked, YES, _meta={"progressToken": "second"})
        assert (await server.next("response")).message["result"] == YES
        progress = {"progressToken": running.message["params"]["_meta"]["progressToken"], "progress": 1}
        await running.event(method="notifications/progress", params=progress)
        assert (await retry.next())["params"]["progressToken"] == "second"
        await finish(running, result=text("done"))
        assert (await retry.result())["content"] == text("done")["content"]
        assert server.count("tools/call") == 1


@pytest.mark.usefixtures("steady_clock")
async def test_hanging_up_at_another_replica_cancels_and_a_silent_replica_leaves_the_outcome_unknown(store):
    async with two_replicas(store, store_seconds=1) as (server, here, there):
        call, _, asked = await ask(here, server, form())
        orphan = there.retry(call, asked, YES, requestState="eragate-lift.0123456789abcdef.0")
        retry = there.retry(call, asked, YES)
        await server.next("response")
        await retry.drop()
        await server.next("notifications/cancelled")
        assert "the outcome is unknown" in (await orphan.error())["message"]
