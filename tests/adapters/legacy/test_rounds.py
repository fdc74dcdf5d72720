"""The MRTR loop, as conversations."""

import pytest

from tests.adapters.legacy.rig import ask, failure_text, rig, settled, wanting_a_token
from tests.support.scripted import ROOTS, form, link, sampling, text

IO = "io.modelcontextprotocol/"
SAMPLED = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hello"}}


async def test_several_inputs_go_out_at_once_and_return_in_one_retry():
    async with rig() as (client, server):
        call = await ask(client, server, {"who": form(), "say": sampling(), "where": ROOTS}, "é \\ state")
        roots, who, say = await call.next("roots/list"), await call.next(), await call.next()
        await client.answer(say, SAMPLED)
        await client.accept(who, name="Ada")
        await client.roots(roots, "file:///work")
        retry = await server.next()
        assert retry.params["requestState"] == "é \\ state"
        assert retry.params["inputResponses"] == {
            "who": {"action": "accept", "content": {"name": "Ada"}},
            "say": SAMPLED,
            "where": {"roots": [{"uri": "file:///work"}]},
        }
        assert retry.id != server.received("tools/call")[0].id
        retry.result(text("done"))
        assert await call.result() == text("done")
        assert await call.rest() == []


async def test_each_retry_carries_only_its_own_rounds_answers_and_state():
    async with rig() as (client, server):
        call = await ask(client, server, {"a": form()}, "first")
        await client.accept(await call.next(), name="one")
        (await server.next()).input_required({"b": form()})
        await client.answer(await call.next(), {"action": "decline"})
        second = await server.next()
        assert second.params["inputResponses"] == {"b": {"action": "decline"}}
        assert "requestState" not in second.params
        second.result(resultType="input_required", requestState="")
        third = await server.next()
        assert third.params["requestState"] == ""
        assert "inputResponses" not in third.params
        third.result(text("done"))
        assert await call.result() == text("done")


@pytest.mark.parametrize(
    ("method", "params", "result"),
    [
        ("prompts/get", {"name": "p"}, {"messages": []}),
        ("resources/read", {"uri": "notes://é"}, {"contents": []}),
    ],
)
async def test_prompts_and_reads_take_input_too_and_fail_with_an_error(method, params, result):
    async with rig() as (client, server):
        call = client.request(method, params)
        (await server.next()).input_required({"a": form()})
        await client.accept(await call.next(), name="Ada")
        (await server.next()).result(result)
        assert await call.result() == result

        call = client.request(method, params)
        (await server.next()).input_required({"a": form()})
        await client.refuse(await call.next())
        assert (await call.error())["code"] == -32603


async def test_state_only_rounds_need_no_capability_and_use_up_no_input_round():
    async with rig(capabilities={}, limits={"input_rounds": 1}) as (client, server):
        call = client.call("work")
        for step in range(4):
            (await server.next()).input_required(state=f"step {step}")
        last = await server.next()
        assert last.params["requestState"] == "step 3"
        last.result(text("done"))
        assert await call.result() == text("done")


@pytest.mark.usefixtures("steady_clock")
async def test_endless_state_only_rounds_end_at_the_servers_time_limit():
    async with rig(limits={"server_seconds": 1}) as (client, server):
        server.answers["tools/call"] = lambda exchange: exchange.input_required(state="again")
        assert "limits.server_seconds" in await failure_text(client.call("work"))


async def test_a_question_that_keeps_returning_ends_at_the_round_limit():
    async with rig(limits={"input_rounds": 2}) as (client, server):
        server.answers["tools/call"] = lambda exchange: exchange.input_required({"a": form()})
        call = client.call("work")
        for _ in range(2):
            await client.answer(await call.next("elicitation/create"), {"action": "accept", "content": {}})
        assert "limits.input_rounds (2)" in await failure_text(call)


async def test_a_url_is_shown_once_and_announced_when_the_server_moves_on():
    async with rig() as (client, server):
        entries = {"setup": link("https://example.com/setup")}
        call = await ask(client, server, entries)
        prompt = await call.next()
        await client.accept(prompt)
        (await server.next()).input_required(entries, "again")
        repeated = await server.next()
        assert repeated.params["inputResponses"] == {"setup": {"action": "accept"}}
        repeated.result(text("done"))
        complete = await call.next("notifications/elicitation/complete")
        assert complete["params"]["elicitationId"] == prompt["params"]["elicitationId"]
        assert await call.result() == text("done")


async def test_a_clients_error_withdraws_the_other_prompts_and_sends_no_retry():
    async with rig() as (client, server):
        call = await ask(client, server, {"who": form(), "say": sampling()})
        who, say = await call.next(), await call.next()
        await client.refuse(say, -1, "User rejected sampling")
        assert (await call.next("notifications/cancelled"))["params"]["requestId"] == who["id"]
        assert "User rejected sampling" in await failure_text(call)
        assert (await client.accept(who, name="late")).status == 202
        await settled(client, server)
        assert len(server.received("tools/call")) == 1


@pytest.mark.parametrize(("entry", "setting"), [(form(), "input_seconds"), (ROOTS, "roots_seconds")])
async def test_an_ignored_prompt_is_withdrawn_at_its_own_deadline(entry, setting):
    async with rig(limits={setting: 0.05}) as (client, server):
        call = await ask(client, server, {"a": entry})
        prompt = await call.next()
        assert (await call.next("notifications/cancelled"))["params"]["requestId"] == prompt["id"]
        assert f"limits.{setting}" in await failure_text(call)


async def test_nothing_is_asked_if_one_entry_needs_a_capability_that_the_client_lacks():
    async with rig(capabilities={"elicitation": {}}) as (client, server):
        call = await ask(client, server, {"who": form(), "page": link("https://example.com")})
        assert "elicitation.url" in await failure_text(call)
        declared = server.received("tools/call")[0].meta[IO + "clientCapabilities"]
        assert declared == {"elicitation": {"form": {}}}


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("tools/call", {"resultType": "input_required"}),
        ("tools/call", {"resultType": "input_required", "inputRequests": []}),
        ("tools/call", {"resultType": "surprise"}),
        ("tools/call", {"resultType": 7}),
        ("prompts/list", {"resultType": "input_required", "requestState": "s"}),
    ],
)
async def test_a_result_of_an_impossible_kind_is_an_error_and_never_leaks(method, result):
    async with rig(valid=False) as (client, server):
        call = client.request(method, {"name": "work"})
        (await server.next()).result(result)
        assert (await call.error())["code"] == -32603


async def test_progress_keeps_rising_across_rounds_under_the_clients_own_token():
    async with rig() as (client, server):
        call = client.call("work", meta={"progressToken": 0})
        first = await server.next()
        for value in (1, 5, 5, 3):
            await first.progress(value, total=10)
        await first.log("halfway")
        first.input_required(state="s")
        second = await server.next()
        await second.progress(2, total=10)
        second.result(text("done"))
        *notifications, _ = await call.rest()
        assert [message["params"] for message in notifications] == [
            {"progressToken": 0, "progress": 1, "total": 10},
            {"progressToken": 0, "progress": 5, "total": 10},
            {"level": "info", "data": "halfway"},
            {"progressToken": 0, "progress": 7, "total": 15},
        ]


async def test_progress_ticks_keep_a_waiting_clients_timer_alive():
    settings = {"clients": [{"progress_ticks": True}], "http": {"keep_alive_seconds": 0.02}}
    async with rig(**settings) as (client, server):
        call = await ask(client, server, {"a": form()}, meta={"progressToken": "t"})
        prompt = await call.next()
        await call.next("notifications/progress"), await call.next("notifications/progress")
        await client.accept(prompt)
        retry = await server.next()
        await retry.progress(0)
        retry.result(text("done"))
        await call.rest()
        values = [m["params"]["progress"] for m in call.messages if m.get("method", "").endswith("progress")]
        assert len(values) >= 3
        assert values == sorted(set(values))


async def test_the_log_level_is_kept_here_and_sent_with_each_request():
    async with rig() as (client, server):
        assert (await client.request("logging/setLevel", {"level": "loud"}).error())["code"] == -32602
        assert await client.request("logging/setLevel", {"level": "error"}).result() == {}
        assert await client.request("ping").result() == {}
        client.call("work")
        assert (await server.next()).meta[IO + "logLevel"] == "error"
        assert {exchange.method for exchange in server.exchanges} <= {
            "server/discover",
            "tools/list",
            "tools/call",
        }


@pytest.mark.parametrize("round_", [1, 2])
async def test_cancelling_while_the_server_works_closes_its_request(round_):
    async with rig() as (client, server):
        call = client.call("work", id=0)
        running = await server.next()
        if round_ == 2:
            running.input_required({"a": form()})
            await client.accept(await call.next())
            running = await server.next()
        await client.cancel(call)
        await running.cancelled()
        assert await call.rest() == []


async def test_cancelling_while_a_person_thinks_withdraws_the_prompt_and_ignores_its_answer():
    async with rig() as (client, server):
        call = await ask(client, server, {"a": form()})
        prompt = await call.next()
        await client.cancel(call)
        assert [message["method"] for message in await call.rest()] == ["notifications/cancelled"]
        assert (await client.accept(prompt)).status == 202
        assert (await client.resume(call)).status == 410
        await settled(client, server)
        assert len(server.received("tools/call")) == 1


async def test_cancelling_during_back_off_ends_the_retries():
    async with rig() as (client, server):
        call = client.call("work")
        for _ in range(4):
            (await server.next("tools/call")).input_required(state="s")
        await client.cancel(call)
        assert await call.rest() == []

        # This request backs off once more than the call did, so by its end the call's retry is overdue.
        witness = client.request("prompts/get", {"name": "p"})
        for _ in range(5):
            (await server.next("prompts/get")).input_required(state="s")
        (await server.next("prompts/get")).result(messages=[])
        await witness.result()
        # A retry that beat the cancellation has been hung up on.
        assert [retry.params for retry in server.waiting if not retry.closed.is_set()] == []


async def test_ending_the_session_cancels_all_its_calls():
    async with rig() as (client, server):
        waiting = await ask(client, server, {"a": form()})
        await waiting.next()
        client.call("slow")
        running = await server.next()
        assert (await client.delete()).status == 200
        await running.cancelled()
        assert [message["method"] for message in await waiting.rest()] == ["notifications/cancelled"]
        assert (await client.request("ping")).status == 404


async def test_a_repeated_answer_sends_one_retry():
    async with rig() as (client, server):
        call = await ask(client, server, {"a": form()})
        prompt = await call.next()
        answers = [client.accept(prompt) for _ in range(3)]
        assert [(await answer).status for answer in answers] == [202] * 3
        (await server.next()).result(text("done"))
        await call.result()
        assert len(server.received("tools/call")) == 2


async def test_a_client_cannot_forge_state_or_the_envelope_but_keeps_its_own_meta():
    async with rig(capabilities={}) as (client, server):
        forged = {
            IO + "protocolVersion": "2026-07-28",
            IO + "clientCapabilities": {"sampling": {}},
            IO + "subscriptionId": 1,
            "vendor/key": [1],
        }
        params = {"name": "work", "arguments": {"requestState": "data"}, "_meta": forged, "task": {}}
        params |= {"requestState": "forged", "inputResponses": {"a": {"action": "accept"}}}
        client.request("tools/call", params, headers={"Mcp-Param-Region": "forged", "Cookie": "a=b"})
        got = await server.next()
        assert got.params.keys() == {"name", "arguments", "_meta"}
        assert got.params["arguments"] == {"requestState": "data"}
        assert got.meta[IO + "clientCapabilities"] == {}
        assert got.meta["vendor/key"] == [1]
        assert IO + "subscriptionId" not in got.meta
        assert not {"mcp-param-region", "cookie", "mcp-session-id"} & {name.lower() for name in got.headers}
        assert client.session_id.encode() not in b"".join(exchange.body for exchange in server.exchanges)
        assert not server.received("initialize")


async def test_the_retry_uses_the_credentials_of_the_last_answer():
    async with rig() as (client, server):
        wanting_a_token(server)
        call = await ask(client, server, {"a": form()}, headers={"Authorization": "Bearer one"})
        await client.answer(await call.next(), {"action": "accept"}, headers={"Authorization": "Bearer two"})
        assert (await server.next()).headers["Authorization"] == "Bearer two"


async def test_large_integers_and_fractions_stay_exact_across_a_retry():
    async with rig() as (client, server):
        arguments = b'{"n":9007199254740993,"x":0.10000000000000000001}'
        call = client.post(
            b'{"jsonrpc":"2.0","id":9007199254740993,"method":"tools/call",'
            b'"params":{"name":"work","arguments":%b}}' % arguments
        )
        (await server.next()).input_required({"a": form()})
        await client.accept(await call.next())
        retry = await server.next()
        assert arguments in retry.body
        retry.result(content=[], structuredContent={"n": 9007199254740993})
        response = await call.next()
        assert response["id"] == response["result"]["structuredContent"]["n"] == 9007199254740993
