import logging

import pytest

from tests.adapters.legacy.relay_peer import LegacyServer, relaying
from tests.support import wire
from tests.support.waiting import eventually

LOG = {"method": "notifications/message", "params": {"level": "info", "data": "hello"}}


@pytest.fixture
async def server():
    async with LegacyServer() as server:
        yield server


@pytest.fixture
async def client(server):
    async with relaying(server) as gateway, wire.connect(gateway.url) as client:
        yield client


async def test_the_handshake_and_calls_pass_untranslated_under_the_servers_session(server, client):
    assert client.server["capabilities"] == {"tasks": {}}
    assert (await server.next("initialize")).message["params"]["capabilities"] == wire.CAPABILITIES
    assert client.session_id != "old-1"
    params = {"name": "t", "task": {}, "arguments": {"n": 2**53 + 1}, "_meta": {"progressToken": "mine"}}
    call = client.request("tools/call", params)
    got = await server.next("tools/call")
    assert got.message["params"] == params
    assert (got.headers["Mcp-Session-Id"], got.headers["MCP-Protocol-Version"]) == ("old-1", "2025-11-25")
    got.reply(result={"ttlMs": 5, "task": {}})
    assert await call.next() == {"jsonrpc": "2.0", "id": call.id, "result": {"ttlMs": 5, "task": {}}}


async def test_the_servers_choice_of_version_governs_the_session(server):
    server.version = "2025-03-26"
    async with relaying(server) as gateway, wire.connect(gateway.url) as client:
        assert client.version == "2025-03-26"
        batch = client.post([{"jsonrpc": "2.0", "id": id, "method": "ping"} for id in "ab"])
        assert sorted(each["id"] for each in (await batch.rest())[0]) == ["a", "b"]


async def test_overlapping_calls_with_one_id_each_get_their_own_answer(server, client):
    calls = [client.call(name, id=7) for name in "ab"]
    got = [await server.next("tools/call") for _ in calls]
    assert got[0].message["id"] != got[1].message["id"]
    for each in got:
        each.reply(result=each.message["params"])
    assert [(await call.result())["name"] for call in calls] == ["a", "b"]


async def test_a_prompt_can_be_resumed_and_answered_at_another_replica(server, tmp_path):
    store = str(tmp_path / "sessions.db")
    async with (
        relaying(server, store=store) as one,
        relaying(server, store=store) as other,
        wire.connect(one.url) as client,
    ):
        call = client.call("ask")
        got = await server.next("tools/call")
        await got.event(**LOG)
        await got.event(id=0, method="elicitation/create", params={"message": "Sure?"})
        await call.next("notifications/message")
        await call.drop()
        client.url = other.url
        resumed = client.resume(call)
        assert (await client.accept(await resumed.next("elicitation/create"))).status == 202
        answer = await server.next("response")
        assert (answer.message["id"], answer.headers["Mcp-Session-Id"]) == (0, "old-1")
        await got.event(id=got.message["id"], result={"done": True})
        assert await resumed.result() == {"done": True}


@pytest.mark.usefixtures("steady_clock")
async def test_a_persons_time_is_neither_the_servers_silence_nor_its_latency(server):
    async with relaying(server, limits={"server_seconds": 1}) as gateway, wire.connect(gateway.url) as client:
        reports = []
        gateway.core.observers.append(reports.append)
        asking = client.call("ask")
        got = await server.next("tools/call")
        await got.event(id=0, method="elicitation/create", params={})
        await asking.next()
        silent = client.call("silent")
        assert "limits.server_seconds" in (await silent.error())["message"]
        cancelled = (await server.next("notifications/cancelled")).message["params"]["requestId"]
        assert cancelled == (await server.next("tools/call")).message["id"]
        await got.event(id=got.message["id"], result={})
        assert await asking.result() == {}
        gateway.core.reports.flush()
        assert (reports[-1].tool, reports[-1].person_seconds >= 1) == ("ask", True)


async def test_cancelling_and_ending_reach_the_server(server, client):
    call = client.call("slow")
    got = await server.next("tools/call")
    await client.cancel(call)
    assert (await server.next("notifications/cancelled")).message["params"] == {
        "requestId": got.message["id"]
    }
    assert await call.rest() == []
    await client.delete()
    assert (await server.next("DELETE")).headers["Mcp-Session-Id"] == "old-1"


async def test_cancelling_in_a_session_that_the_server_has_lost_is_no_failure(server, caplog):
    caplog.set_level(logging.INFO, "eragate")
    async with relaying(server) as gateway, wire.connect(gateway.url) as client:
        call = client.call("slow")
        await server.next("tools/call")
        server.refusal = 404
        await client.cancel(call)
        await eventually(lambda: "has lost a session" in caplog.text, "the loss")
        assert (await client.request("ping")).status == 404
    assert "Background work failed" not in caplog.text


async def test_the_servers_own_stream_is_followed_across_a_conflict_and_a_break(server, client):
    stream = client.get()
    (await server.next("GET")).reply(409)
    first = await server.next("GET")
    await first.event("id: e1\r\n", **LOG)
    first.end()
    second = await server.next("GET")
    assert second.headers["Last-Event-ID"] == "e1"
    await second.event(id="r", method="roots/list")
    assert [(await stream.next())["method"] for _ in range(2)] == ["notifications/message", "roots/list"]


@pytest.mark.parametrize("status", [404, 405])
async def test_a_server_without_a_stream_of_its_own_keeps_the_session(server, client, status):
    client.get()
    (await server.next("GET")).reply(status)
    assert await client.request("ping").result() == {}
    assert server.count("GET") == 1


async def test_a_server_that_wants_to_be_polled_is_polled_and_the_call_is_sent_once(server, client):
    call = client.call("slow")
    got = polled = await server.next("tools/call")
    for event_id in ("p1", "p2"):
        await polled.event(f"id: {event_id}\r\nretry: 10\r\n")
        polled.end()
        polled = await server.next("GET")
        assert polled.headers["Last-Event-ID"] == event_id
    await polled.event(id=got.message["id"], result={})
    assert (await call.result(), server.count("tools/call")) == ({}, 1)


@pytest.mark.parametrize("fields", ["", "id: 1\r\n"])
async def test_a_stream_that_breaks_for_good_is_one_error_of_unknown_outcome(server, client, fields):
    call = client.call("write")
    got = await server.next("tools/call")
    await got.event(fields)
    server.refusal = 404
    got.end()
    assert "outcome is unknown" in (await call.error())["message"]
    assert (call.status, server.count("tools/call")) == (200, 1)


async def test_a_failing_server_does_not_cost_the_client_its_session(server, client):
    server.refusal = 503
    assert (await client.notify("notifications/roots/list_changed")).status == 202
    call = client.call("t")
    assert ((await call.error())["data"], call.status) == ({"status": 503}, 200)
    server.refusal = None
    assert await client.request("ping").result() == {}


async def test_a_session_lost_upstream_is_lost_here_and_its_open_calls_are_answered(server, client):
    running = client.call("slow")
    await server.next("tools/call")
    server.refusal = 404
    assert (await client.request("ping")).status == 404
    assert "lost this session" in (await running.error())["message"]
    server.refusal = None
    assert (await client.request("ping")).status == 404
    await client.initialize()
    assert await client.request("ping").result() == {}


@pytest.mark.parametrize("words", ["Bad Request: No valid session ID provided", "Server not initialized"])
async def test_a_server_that_says_400_for_a_lost_session_has_lost_it_too(server, client, words):
    server.refusal, server.refusal_text = 400, words
    assert (await client.call("t")).status == 404
    server.refusal = None
    await client.initialize()
    server.refusal = 400
    assert await client.get().rest() == []


async def test_a_400_for_one_request_costs_no_session_whatever_it_says(server, client):
    call = client.call("t")
    (await server.next("tools/call")).reply(400, error={"code": -32602, "message": "Invalid session name"})
    assert (await call.error())["code"] == -32602
    assert await client.request("ping").result() == {}


async def test_challenges_pass_and_only_a_token_that_the_server_accepts_takes_a_session_over(server):
    server.tokens = {"Bearer first", "Bearer second"}
    async with relaying(server) as gateway, wire.Client(gateway.url) as client:
        refused = await client.request("initialize", {"protocolVersion": "2025-11-25"})
        assert (refused.status, refused.headers["WWW-Authenticate"]) == (401, 'Bearer realm="old"')
        client.headers["Authorization"] = "Bearer first"
        await client.initialize()
        assert (await client.request("ping", headers={"Authorization": "Bearer forged"})).status == 401
        server.refusal = 404
        assert (await client.request("ping", headers={"Authorization": "Bearer second"})).status == 404
        server.refusal = None
        assert await client.request("ping", headers={"Authorization": "Bearer second"}).result() == {}


async def test_a_client_that_takes_only_json_is_asked_on_its_own_stream(server, client):
    stream = client.get()
    await (await server.next("GET")).event()
    call = client.call("ask", headers={"Accept": "application/json"})
    got = await server.next("tools/call")
    await got.event(id=1, method="roots/list")
    await stream.next("roots/list")
    await got.event(id=got.message["id"], result={})
    assert await call.result() == {}
