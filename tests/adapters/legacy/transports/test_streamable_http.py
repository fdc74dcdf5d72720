"""Streamable HTTP as real clients use it."""

import asyncio
import gzip
import json

import pytest
from yarl import URL

from adapters.legacy.reshape.versions import REVISIONS
from tests.adapters.legacy.rig import ask, failure_text, gateway_for, rig, settled
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
JSON_ONLY = {"Accept": "application/json"}


@pytest.mark.parametrize(
    ("asked", "agreed"), [*zip(REVISIONS, REVISIONS, strict=True), ("1.0", REVISIONS[-1])]
)
async def test_a_known_version_is_echoed_and_then_governs_whatever_the_header_says(asked, agreed):
    async with rig(asked) as (client, _):
        assert client.version == agreed
        for header in (None, *REVISIONS, f"{agreed}, {agreed}"):
            assert await client.request("ping", headers={"MCP-Protocol-Version": header}).result() == {}
        assert (await client.request("ping", headers={"MCP-Protocol-Version": "1999-01-01"})).status == 400


@pytest.mark.parametrize(
    "accept", [None, "*/*", "application/json", "text/event-stream", "Application/JSON;q=0.9"]
)
async def test_a_client_is_served_in_a_type_that_it_accepts(accept):
    async with rig() as (first, server), connect(first.url, headers={"Accept": accept}) as client:
        call = client.call("work")
        exchange = await server.next()
        assert exchange.headers["Accept"] == "application/json, text/event-stream"
        exchange.result(text("done"))
        assert await call.result() == text("done")
        assert client.replies[0].is_stream == (accept == "text/event-stream")


async def test_a_json_only_call_is_prompted_on_the_get_stream_or_else_fails_at_once():
    async with rig(server=ScriptedServer(capabilities={"tools": {}})) as (client, server):
        call = await ask(client, server, {"a": form()}, headers=JSON_ONLY)
        assert "no GET stream" in await failure_text(call)
        assert server.received("tools/call")[0].meta["io.modelcontextprotocol/clientCapabilities"] == {}
        stream = await client.get()
        call = await ask(client, server, {"a": form()}, headers=JSON_ONLY)
        await client.accept(await stream.next("elicitation/create"))
        (await server.next()).result(text("done"))
        assert await call.result() == text("done")
        assert not call.is_stream


async def test_an_untidy_initialize_gives_a_tidy_envelope():
    async with ScriptedServer() as server, gateway_for(server) as gateway, Client(gateway.url) as client:
        params = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}, "elicitation": {"form": {}}, "roots": None, "sampling": []},
            "clientInfo": {"name": "odd", "title": None, "vendor": 1},
            "vendor": True,
        }
        reply = client.request("initialize", params, headers={"Mcp-Session-Id": "from-an-earlier-life"})
        await reply.result()
        client.session_id = reply.headers["Mcp-Session-Id"]
        client.request("tools/call", {"name": "work", "arguments": None, "_meta": None})
        assert (await server.next()).params.keys() == {"name", "_meta"}
        assert await client.request("notifications/initialized").result() == {}
        assert (await client.request("initialize", params).error())["code"] == -32600
        server.validate()


async def test_notifications_and_stray_answers_get_an_empty_202():
    async with rig() as (client, _):
        for reply in (
            client.notify("notifications/unknown"),
            client.accept({"id": 5}),
            client.accept({"id": "x"}),
        ):
            await reply
            assert (reply.status, reply.body) == (202, b"")
            assert "json" not in reply.headers.get("Content-Type", "")


async def test_overlapping_calls_with_one_id_keep_their_own_prompts_and_results():
    async with rig() as (client, server), connect(client.url) as stranger:
        calls = {name: await ask(client, server, {"a": form(name)}, name, id=1) for name in ("x", "y")}
        prompts = {name: await call.next() for name, call in calls.items()}
        await client.cancel(calls["x"])
        await stranger.accept(prompts["x"], name="intruder")
        for name in ("y", "x"):
            assert prompts[name]["params"]["message"] == name
            await client.accept(prompts[name], name=name)
            retry = await server.next()
            assert (
                retry.params["requestState"] == retry.params["inputResponses"]["a"]["content"]["name"] == name
            )
            retry.result(text(name))
            assert await calls[name].result() == text(name)


async def test_ids_keep_their_value_and_type():
    async with rig() as (client, server):
        for id in (0, "0", 1, "1", "6f1c1c1e-0000-4000-8000-000000000000", ""):
            assert repr((await client.request("ping", id=id).next())["id"]) == repr(id)
        number, digits = client.call("number", id=1), client.call("digits", id="1")
        running = {each.params["name"]: each for each in (await server.next(), await server.next())}
        await client.cancel(digits)
        await running["digits"].cancelled()
        running["number"].result(text("done"))
        assert await number.result() == text("done")


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (b"{", {}, 400, -32700),
        (b"", {}, 400, -32700),
        (b'{"a":"\xff"}', {}, 400, -32700),
        (b"7", {}, 400, -32600),
        ({"jsonrpc": "2.0"}, {}, 400, -32600),
        ([PING], {}, 400, -32600),
        ({**PING, "params": 7}, {}, 200, -32602),
        ({**PING, "method": "tools/call", "params": {"name": 7}}, {}, 200, -32602),
        ({**PING, "method": "tools/call", "params": {"name": "a", "_meta": 7}}, {}, 200, -32602),
        (PING, {"Mcp-Session-Id": None}, 200, None),
        ({**PING, "method": "tools/list"}, {"Mcp-Session-Id": None}, 400, -32600),
        (PING, {"Mcp-Session-Id": "unknown"}, 404, -32600),
        (PING, {"Accept": "text/html"}, 406, -32600),
        (PING, {"Content-Type": "text/plain"}, 415, -32600),
        (PING, {"Origin": "https://elsewhere.example"}, 403, -32600),
        (PING, {"Host": "elsewhere.example"}, 403, -32600),
        (b"\xef\xbb\xbf" + json.dumps(PING, indent=1).encode(), {}, 200, None),
        (gzip.compress(json.dumps(PING).encode(), mtime=0), {"Content-Encoding": "gzip"}, 200, None),
        (PING, {"Content-Type": "Application/JSON; charset=UTF-8"}, 200, None),
        (
            PING,
            {"Upgrade": "h2c", "Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AA"},
            200,
            None,
        ),
    ],
)
async def test_odd_and_bad_posts_get_their_status_and_the_session_lives_on(body, headers, status, code):
    async with rig(valid=False) as (client, _):
        reply = client.post(body, headers)
        answer = await reply.next()
        assert (reply.status, answer.get("error", {}).get("code")) == (status, code)
        assert answer.get("id", 1) == 1
        assert await client.request("ping").result() == {}


async def test_get_is_a_lasting_stream_or_405():
    async with rig() as (client, _):
        assert (await client.get({"Mcp-Session-Id": None})).status == 405
        assert (await client.get({"Mcp-Session-Id": "unknown"})).status == 404
        stream = await client.get({"Last-Event-ID": "of another server"})
        assert stream.is_stream
        await client.delete()
        assert await stream.rest() == []
        client.url = str(URL(client.url).with_path("/sse"))
        assert (await client.post(PING)).status == 405


async def test_a_session_that_ends_while_a_refreshed_token_is_checked_is_gone():
    async with rig() as (first, server), connect(first.url, headers={"Authorization": "Bearer a"}) as client:
        discovery = server.answers.pop("server/discover")
        ping = client.request("ping", headers={"Authorization": "Bearer b"})
        (await server.next("server/discover")).result(discovery)
        (await server.next("server/discover")).http(401)  # The same request with no token.
        check = await server.next("server/discover")
        await client.delete()
        check.result(discovery)
        assert (await ping).status == 404


async def test_sessionless_calls_are_served_only_by_choice_and_with_no_capabilities():
    async with rig(legacy={"sessionless": True}) as (client, server):
        await client.delete()
        for session_id in (None, client.session_id):
            call = client.call("work", headers={"Mcp-Session-Id": session_id})
            exchange = await server.next()
            assert exchange.meta["io.modelcontextprotocol/clientCapabilities"] == {}
            exchange.result(text("done"))
            assert await call.result() == text("done")


async def test_a_dropped_stream_loses_neither_prompt_nor_result_and_cancels_nothing():
    async with rig() as (client, server):
        call = client.call("work")
        running = await server.next()
        priming = await call.event()
        assert (priming.data, priming.retry_ms) == (b"", 5000)
        await call.drop()
        await settled(client, server)
        running.input_required({"a": form()})
        resumed = client.resume(call)
        prompt = await resumed.next("elicitation/create")
        await resumed.drop()
        await client.accept(prompt)
        (await server.next()).result(text("done"))
        last = client.resume(resumed)
        assert await last.result() == text("done")
        assert await client.resume(call).rest() == [prompt, *last.messages]
        assert (await client.resume(last)).status == 410


@pytest.mark.usefixtures("steady_clock")
async def test_a_call_that_outlasts_its_lease_in_the_memory_store_can_be_resumed():
    async with rig(limits={"lease_seconds": 0.05, "replay_seconds": 0.5}) as (client, server):
        call, running = client.call("work", meta={"progressToken": "p"}), await server.next()
        await running.progress(1)
        await call.next("notifications/progress")
        await call.drop()
        await asyncio.sleep(0.6)  # The server is slower than the lease and the replay time together.
        resumed = await client.resume(call)
        running.result(text("done"))
        assert await resumed.result() == text("done")


@pytest.mark.usefixtures("steady_clock")
async def test_a_call_whose_result_found_no_room_in_the_store_is_not_resumed_to_wait_for_ever():
    async with (
        ScriptedServer() as server,
        gateway_for(server, limits={"store_bytes": 10_000, "lease_seconds": 0.2}) as gateway,
        connect(gateway.url) as client,
    ):
        call, running = client.call("work", meta={"progressToken": "p"}), await server.next()
        await running.progress(1)
        await call.next("notifications/progress")
        await call.drop()
        running.result(text("x" * 20_000))
        await eventually(lambda: not gateway.core.adapter.runtime.calls, "the call to end")
        assert "the outcome is unknown" in (await client.resume(call).error())["message"]


async def test_resuming_takes_over_from_a_stream_that_still_looks_open():
    async with rig() as (client, server), connect(client.url) as stranger:
        call = await ask(client, server, {"a": form()})
        prompt = await call.next()
        assert (await stranger.resume(call)).status == 410
        resumed = await client.resume(call)
        assert await call.rest() == []
        await client.accept(prompt)
        (await server.next()).result(text("done"))
        assert await resumed.result() == text("done")


@pytest.mark.parametrize(("style", "beat"), [("comment", b": keep-alive"), ("ping", b'"method":"ping"')])
async def test_an_old_clients_streams_have_keep_alives_but_no_empty_event(style, beat):
    settings = {"clients": [{"client": "WI*", "keep_alive": style}], "http": {"keep_alive_seconds": 0.02}}
    async with rig("2025-03-26", **settings) as (client, server):
        stream, call = client.get(), client.call("work")
        running = await server.next()
        await stream.saw(beat), await call.saw(beat)
        running.result(text("done"))
        assert (await call.rest())[-1]["result"] == text("done")
        assert {bool(event.data) for event in call.events} == {True}
        assert call.body.count(b"event: message\n") == call.body.count(b"data: ")


async def test_a_batch_is_split_and_answered_as_one():
    async with rig("2025-03-26", valid=False) as (client, server):
        work = {**PING, "id": 2, "method": "tools/call", "params": {"name": "work"}}
        notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        reply = client.post([PING, work, notice, {**PING, "id": 3, "method": "initialize"}, 7])
        (await server.next()).input_required({"where": {"method": "roots/list"}})
        prompt = await reply.next("roots/list")
        assert (
            await client.post([{"jsonrpc": "2.0", "id": prompt["id"], "result": {"roots": []}}])
        ).status == 202
        (await server.next()).result(text("done"))
        [answers] = await reply.rest()
        outcomes = {
            each.get("id"): each["result"] if "result" in each else each["error"]["code"] for each in answers
        }
        assert outcomes == {1: {}, 2: text("done"), 3: -32600, None: -32600}
        assert (await client.post([])).status == 400


async def test_a_wrapped_output_schema_and_its_values_agree_without_a_prior_list():
    either = {**tool("either"), "outputSchema": {"oneOf": [{"type": "object"}, {"type": "array"}]}}
    async with rig(server=ScriptedServer([either])) as (client, server):
        call = client.call("either")
        (await server.next()).result(content=[], structuredContent={"a": 1})
        assert (await call.result())["structuredContent"] == {"result": {"a": 1}}
        [listed] = (await client.request("tools/list").result())["tools"]
        assert listed["outputSchema"]["required"] == ["result"]


@pytest.mark.parametrize("merges", [False, True])
async def test_cursors_cross_and_pages_are_merged_only_by_choice(merges):
    def pages(exchange):
        is_second = exchange.params.get("cursor") == "next"
        exchange.result({"tools": [tool("b")]} if is_second else {"tools": [tool("a")], "nextCursor": "next"})

    async with rig(clients=[{"merge_pages": merges}]) as (client, server):
        server.answers["tools/list"] = pages
        first = {"tools": [tool("a"), tool("b")]} if merges else {"tools": [tool("a")], "nextCursor": "next"}
        assert await client.request("tools/list").result() == first
        assert await client.request("tools/list", {"cursor": "next"}).result() == {"tools": [tool("b")]}


async def test_a_masked_capability_is_hidden_from_the_server():
    async with rig(clients=[{"mask": ["elicitation", "sampling"]}]) as (client, server):
        client.call("work")
        assert (await server.next()).meta["io.modelcontextprotocol/clientCapabilities"] == {"roots": {}}


@pytest.mark.usefixtures("steady_clock")
async def test_an_idle_session_expires_but_not_one_with_a_call_in_flight():
    async with (
        ScriptedServer() as server,
        gateway_for(server, limits={"session_idle_seconds": 2}) as gateway,
        connect(gateway.url) as busy,
    ):
        call = await ask(busy, server, {"a": form()})
        prompt = await call.next()
        async with connect(gateway.url) as idle:
            await eventually(lambda: len(gateway.core.adapter.sessions) < 2, "the idle session to expire")
            assert (await idle.request("ping")).status == 404
        await busy.accept(prompt)
        (await server.next()).result(text("done"))
        assert await call.result() == text("done")
