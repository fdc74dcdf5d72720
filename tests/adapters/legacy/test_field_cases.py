"""What real clients and servers do to a proxy, seen from both ends of one."""

import asyncio
import json

import aiohttp
import pytest

from adapters.legacy.reshape.versions import REVISIONS
from gateway.protocol.envelope import CLIENT_CAPABILITIES
from tests.adapters.legacy.rig import ask, gateway_for, rig
from tests.support.scripted import ROOTS, ScriptedServer, form, sampling, text, tool
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

IO = "io.modelcontextprotocol/"
AUDIO = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "name": "a", "uri": "notes://a"}


@pytest.mark.parametrize("version", REVISIONS)
async def test_every_method_is_valid_on_both_wires_in_every_version(version):
    labels = {"name": "a", "title": "A", "icons": [{"src": "https://example.com/a.png"}]}
    completing = {"ref": {"type": "ref/prompt", "name": "a"}, "argument": {"name": "b", "value": ""}}
    conversation = [
        ("prompts/list", {}, {"prompts": [labels]}),
        ("prompts/get", {"name": "a"}, {"messages": [{"role": "user", "content": LINK}]}),
        ("resources/list", {}, {"resources": [labels | {"uri": "notes://a"}]}),
        ("resources/templates/list", {}, {"resourceTemplates": [labels | {"uriTemplate": "notes://{a}"}]}),
        ("resources/read", {"uri": "notes://a"}, {"contents": [{"uri": "notes://a", "text": "a"}]}),
        ("completion/complete", completing, {"completion": {"values": ["c"]}}),
    ]
    listed = tool("work", anything=True) | labels | {"outputSchema": {"type": "array"}}
    async with rig(version, server=ScriptedServer([listed])) as (client, server):
        for method, params, result in conversation:
            server.answers[method] = result
            assert (await client.request(method, params).result()).keys() == result.keys()
        await client.request("tools/list").result()
        call = await ask(client, server, {"a": ROOTS, "b": sampling()}, meta={"progressToken": 1})
        await client.roots(await call.next("roots/list"), "file:///work")
        sampled = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hello"}}
        await client.answer(await call.next("sampling/createMessage"), sampled)
        retry = await server.next()
        await retry.progress(1, message="Nearly")
        retry.result(content=[AUDIO, LINK], structuredContent=[1])
        progress, response = await call.rest()
        assert ("message" in progress["params"]) == (version != "2024-11-05")
        assert response["result"].keys() <= {"content", "structuredContent"}


async def test_a_client_may_probe_for_the_new_era_and_then_initialize():
    async with ScriptedServer() as server, gateway_for(server) as gateway, Client(gateway.url) as client:
        assert (await client.request("server/discover")).status == 400
        meta = {IO + "protocolVersion": "2026-07-28", IO + "clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "server/discover"}
        probe = await client.request("server/discover", {"_meta": meta}, headers=headers).result()
        assert "2026-07-28" in probe["supportedVersions"]
        await client.initialize()
        assert await client.request("tools/list").result() == {"tools": []}


async def test_only_what_the_server_offers_is_advertised():
    async with rig(server=ScriptedServer(capabilities={"tools": {}})) as (client, server):
        assert client.server["capabilities"] == {"tools": {}}
        await client.get()
        client.call("work")
        assert IO + "logLevel" not in (await server.next()).meta
        assert not server.received("subscriptions/listen")


async def test_sessions_that_pile_up_are_capped_and_the_open_ones_live_on():
    async with (
        rig(limits={"sessions": 2}) as (client, _),
        connect(client.url) as second,
        Client(client.url) as third,
    ):
        for each in (client, second):
            await each.get()
        refusal = await third.request("initialize", {"protocolVersion": third.version}).error()
        assert "limits.sessions = 2" in refusal["message"]
        assert await client.request("ping").result() == {}
        await second.delete()
        await third.initialize()


@pytest.mark.usefixtures("steady_clock")
async def test_a_session_expires_once_its_streams_peer_has_vanished():
    async with (
        ScriptedServer() as server,
        gateway_for(server, limits={"session_idle_seconds": 1}) as gateway,
        connect(gateway.url) as client,
    ):
        await (await client.get()).drop()
        await eventually(lambda: not len(gateway.core.adapter.sessions), "the session to expire")
        assert (await client.request("ping")).status == 404


async def test_streams_begin_at_once_and_ask_proxies_not_to_buffer():
    async with rig("2025-06-18") as (client, server):
        stream, call = client.get(), await ask(client, server, {"a": form()})
        await stream.saw(b"\n"), await call.next()
        for reply in (stream, call):
            assert reply.headers["X-Accel-Buffering"] == "no"
            assert "no-transform" in reply.headers["Cache-Control"]


async def test_a_servers_event_may_have_crlf_several_lines_and_come_a_byte_at_a_time():
    async with rig() as (client, server):
        call = client.call("work")
        running = await server.next()
        response = {"jsonrpc": "2.0", "id": running.id, "result": text("Zoë 🎉")}
        lines = json.dumps(response, indent=1, ensure_ascii=False).splitlines()
        for byte in ("".join(f"data: {line}\r\n" for line in lines) + "\r\n").encode():
            await running.write(bytes([byte]))
            await asyncio.sleep(0)  # Gives the gateway a turn to read this byte alone.
        assert await call.result() == text("Zoë 🎉")


async def test_five_megabytes_cross_each_way_around_a_prompt():
    large = "é" * 2_500_000
    async with rig(valid=False) as (client, server):
        call = await ask(client, server, {"a": form()}, arguments={"large": large})
        await client.accept(await call.next())
        retry = await server.next()
        assert retry.params["arguments"] == {"large": large}
        await retry.write()
        retry.result(text(large))
        assert await call.result() == text(large)


async def test_two_sessions_with_equal_ids_and_tokens_hear_only_their_own():
    async with rig() as (first, server), connect(first.url) as second:
        clients, calls, prompts, retries = {"x": first, "y": second}, {}, {}, {}
        for name, client in clients.items():
            calls[name] = await ask(client, server, {"a": form(name)}, name, id=7, meta={"progressToken": 7})
            prompts[name] = await calls[name].next()
        for name in ("y", "x"):
            await clients[name].accept(prompts[name], name=name)
            retries[name] = await server.next()
        assert retries["x"].id != retries["y"].id
        assert retries["x"].meta["progressToken"] != retries["y"].meta["progressToken"]
        for name, retry in retries.items():
            assert retry.params["requestState"] == name
            await retry.progress(1, message=name)
            retry.result(text(name))
            assert (await calls[name].next())["params"] == {
                "progressToken": 7,
                "progress": 1,
                "message": name,
            }
            assert await calls[name].result() == text(name)


@pytest.mark.usefixtures("steady_clock")
async def test_a_person_may_take_longer_than_the_server_may():
    async with rig(limits={"server_seconds": 1}) as (client, server):
        call = await ask(client, server, {"a": form()})
        prompt = await call.next()
        assert "limits.server_seconds" in (await client.call("silent").error())["message"]
        server.answers["tools/call"] = text("done")
        await client.accept(prompt)
        assert await call.result() == text("done")


@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_an_instant_refusal_is_relayed_and_shown_against_its_client(action, monkeypatch):
    # A busy machine must not make the decline look like a person's.
    monkeypatch.setattr("adapters.legacy.translate.rounds._INSTANT_SECONDS", 60)
    async with (
        ScriptedServer() as server,
        gateway_for(server, admin="127.0.0.1:0") as gateway,
        connect(gateway.url) as client,
        aiohttp.ClientSession(gateway.admin_url) as admin,
    ):
        call = await ask(client, server, {"a": form()})
        await client.answer(await call.next(), {"action": action})
        retry = await server.next()
        assert retry.params["inputResponses"] == {"a": {"action": action}}
        retry.result(text("declined"))
        await call.result()
        [seen] = (await (await admin.get("/status")).json())["census"]
        assert "instant_decline" in seen["features"]


async def test_headers_follow_a_schema_that_changes_and_was_never_listed():
    def located(header):
        return [tool("où", region={"type": "string", "x-mcp-header": header})]

    async with rig(server=ScriptedServer(located("Region"))) as (client, server):
        call = client.call("où", {"region": "é"})
        stale = await server.next()
        assert (stale.headers["Mcp-Name"], stale.headers["Mcp-Param-Region"]) == (
            "=?base64?b8O5?=",
            "=?base64?w6k=?=",
        )
        server.tools = located("Zone")
        stale.error(-32020, status=400)
        fresh = await server.next()
        assert "Mcp-Param-Zone" in fresh.headers and "Mcp-Param-Region" not in fresh.headers
        fresh.result(text("done"))
        assert await call.result() == text("done")


async def test_an_argument_filled_from_roots_gets_its_header():
    server = ScriptedServer([tool("find", folder={"type": "string", "x-mcp-header": "Folder"})])
    async with rig(server=server, roots={"arguments": [{"tools": ["*"], "argument": "folder"}]}) as (
        client,
        _,
    ):
        await client.roots(await client.call("find").next("roots/list"), "file:///work")
        assert (await server.next()).headers["Mcp-Param-Folder"] == "file:///work"


async def test_a_clients_own_meta_goes_with_every_round():
    own = {"vendor/key": [1], "traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "baggage": "a=b"}
    async with rig() as (client, server):
        call = await ask(client, server, {"a": form()}, meta=own)
        await client.accept(await call.next())
        await server.next()
        assert [{key: each.meta[key] for key in own} for each in server.received("tools/call")] == [own] * 2


async def test_a_vendors_method_is_forwarded_with_the_envelope():
    async with rig(valid=False) as (client, server):
        server.answers["vendor/do"] = {"done": True}
        assert await client.request("vendor/do", {"a": 1}).result() == {"done": True}
        [got] = server.received("vendor/do")
        assert (got.params["a"], got.meta[IO + "protocolVersion"]) == (1, "2026-07-28")


async def hang_up_mid_stream(exchange):
    await exchange.write(b": working\n\n")
    exchange.end()


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        (lambda exchange: exchange.error(-32601, "No such method", status=404), -32601, "No such method"),
        (lambda exchange: exchange.error(-32602, "Bad name", status=400), -32602, "Bad name"),
        (lambda exchange: exchange.http(502, "<h1>private</h1>", content_type="text/html"), -32603, "502"),
        (lambda exchange: exchange.drop(), -32603, "the outcome is unknown"),
        (hang_up_mid_stream, -32603, "the outcome is unknown"),
    ],
)
async def test_a_servers_failure_is_one_error_under_200_and_the_call_is_not_repeated(fault, code, cause):
    async with rig() as (client, server):
        server.answers["tools/call"] = fault
        call = client.call("work")
        [response] = await call.rest()
        assert (call.status, response["id"], response["error"]["code"]) == (200, call.id, code)
        assert cause in response["error"]["message"] and b"private" not in call.body
        assert len(server.received("tools/call")) == 1
        assert await client.request("tools/list").result() == {"tools": []}


async def test_a_server_that_is_down_does_not_look_like_one_without_tools():
    async with rig(server=ScriptedServer([tool("work")]), limits={"attempts": 1}) as (client, server):
        await server.stop()
        assert (await client.request("tools/list").error())["code"] == -32603
        await server.start()
        assert await client.request("tools/list").result() == {"tools": [tool("work")]}


async def test_neither_side_hears_of_an_extension_that_changes_how_questions_are_put():
    extensions = {"openai/elicitation": {"form": {}}, "openai/form": {}, "com.example/other": {}}
    declared = {
        "elicitation": {"form": {}, "openaiForm": {}},
        "extensions": extensions,
        "experimental": extensions,
    }
    server = ScriptedServer(capabilities={"tools": {}, "extensions": extensions})
    async with rig("2025-06-18", declared, server) as (client, server):
        kept = {"com.example/other": {}}
        assert client.server["capabilities"]["extensions"] == kept
        heard = server.received("server/discover")[-1].meta[CLIENT_CAPABILITIES]
        assert heard == {"elicitation": {"form": {}}, "extensions": kept, "experimental": kept}


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26"])
@pytest.mark.parametrize("has_apps", [True, False])
async def test_an_old_client_that_declares_apps_gets_what_its_view_is_drawn_from(version, has_apps):
    apps = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
    async with rig(version, apps if has_apps else {}) as (client, server):
        call = client.call("chart")
        (await server.next("tools/call")).result(text("A chart"), structuredContent={"points": [1]})
        assert (await call.result()).get("structuredContent") == ({"points": [1]} if has_apps else None)
