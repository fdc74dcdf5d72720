"""What the status says of servers on real sockets. A second gateway plays the legacy one."""

from contextlib import asynccontextmanager

import aiohttp

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import CLIENT_CAPABILITIES, CLIENT_INFO, MODERN_VERSION, PROTOCOL_VERSION
from tests.adapters.legacy.relay_peer import settings
from tests.support import wire
from tests.support.scripted import ScriptedServer, text, tool
from tests.support.waiting import eventually

ANY_PORT = "127.0.0.1:0"
FOUND = {"tools/call": text("Found")}
SCOPED = {"type": "object", "properties": {"folder": {"type": "string"}}, "required": ["folder"]}


@asynccontextmanager
async def migrating(ported, percent, **rest):
    async with (
        ScriptedServer([tool("search"), tool("export")], answers=FOUND) as source,
        Gateway(settings({"it": {"url": source.url}})) as old,
        ScriptedServer(ported, answers=FOUND) as new,
    ):
        sides = {
            "old": {"url": old.url, "era": "legacy", "weight": 100 - percent},
            "new": {"url": new.url, "era": "modern", "weight": percent},
        }
        async with Gateway(settings(sides, admin=ANY_PORT, **rest)) as gateway:
            yield gateway, new


async def get(gateway, path="/status"):
    async with aiohttp.request("GET", gateway.admin_url + path) as reply:
        return await reply.json() if reply.content_type == "application/json" else reply.status


async def mirrored(gateway, count):
    async def shadow():
        found = (await get(gateway))["shadow"]
        return found if found["matched"] + found["mismatched"] + found["skipped"] == count else None

    return await eventually(shadow, "the reads to be mirrored")


async def test_a_port_of_one_tool_earns_a_yes_by_mirroring_though_its_list_is_shorter():
    shadow = {"upstream": "new", "tools": ["search", "export"]}
    async with (
        migrating([tool("search")], 0, shadow=shadow, guard={"calls": 1}) as (gateway, _),
        wire.connect(gateway.url) as client,
    ):
        await client.request("tools/list").result()
        for name in ("search", "export"):
            await client.call(name).result()
        found = await mirrored(gateway, 3)
        assert (found["matched"], found["skipped_for"]) == (2, {"the modern server does not offer it": 1})
        assert (await get(gateway, "/verdict"))["answer"] == "yes"
        assert await get(gateway, "/verdict?mount=other") == 404


async def test_a_read_that_lacks_an_argument_from_roots_is_skipped_with_the_reason():
    shadow = {"upstream": "new", "tools": ["search"]}
    roots = {"arguments": [{"tools": ["search"], "argument": "folder"}]}
    async with (
        migrating([tool("search") | {"inputSchema": SCOPED}], 0, shadow=shadow, roots=roots) as (gateway, _),
        wire.connect(gateway.url, capabilities={"roots": {}}) as client,
    ):
        for arguments in ({}, {"folder": "file:///work"}):
            await client.call("search", arguments).result()
        found = await mirrored(gateway, 2)
        assert (found["matched"], [it.split()[0] for it in found["skipped_for"]]) == (1, ["roots.arguments"])


async def test_a_server_that_is_down_fails_calls_and_not_attempts_under_its_name(monkeypatch):
    monkeypatch.setattr("gateway.upstream.retry.pause_after", lambda failures, fault: 0)
    async with migrating([tool("search")], 100) as (gateway, new), wire.connect(gateway.url) as client:
        await client.call("search").result()
        await new.stop()
        for _ in range(5):
            await client.call("search").rest()
        status = await get(gateway)
    assert [status["tools"][0]["modern"][key] for key in ("calls", "errors")] == [6, 5]
    assert [(it["upstream"], it["count"]) for it in status["failures"]] == [("new", 5)]
    assert status["problem"].startswith("new: Cannot") and status["raise_weight"]["answer"] != "done"


async def test_a_probe_that_is_turned_away_is_a_failure_only_until_its_client_falls_back():
    async with migrating([], 0) as (gateway, _), wire.Client(gateway.url) as client:
        meta = {CLIENT_INFO: {"name": "wire", "version": "1"}}
        meta |= {PROTOCOL_VERSION: MODERN_VERSION, CLIENT_CAPABILITIES: {}}
        headers = {"MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": "server/discover"}
        assert (await client.request("server/discover", {"_meta": meta}, headers=headers)).status == 400
        assert len((await get(gateway))["failures"]) == 1
        async with wire.connect(gateway.url):
            assert (await get(gateway))["failures"] == []


async def test_only_a_look_probes_a_lone_server_which_is_alive_even_if_it_wants_a_token():
    async with ScriptedServer([tool("search")]) as server:
        server.answers["initialize"] = lambda exchange: exchange.error(-32022, status=400)
        upstreams = {"it": {"url": server.url, "era": "modern"}}
        async with Gateway(settings(upstreams, admin=ANY_PORT)) as gateway:
            assert server.exchanges == []
            assert [it["name"] for it in (await get(gateway))["tools"]] == ["search"]
            answers = []
            for status in (401, 404, 503):
                server.answers["server/discover"] = lambda exchange, status=status: exchange.http(status)
                answers.append((await get(gateway, "/verdict"))["answer"])
    assert answers == ["done", "wait", "wait"]


async def test_a_server_is_asked_whether_it_takes_legacy_clients_by_itself():
    async with (
        ScriptedServer() as source,
        Gateway(settings({"it": {"url": source.url}})) as both_eras,
        Gateway(settings({"it": {"url": both_eras.url}}, admin=ANY_PORT)) as gateway,
        wire.connect(gateway.url),
    ):
        assert (await get(gateway))["retire_adapter"]["reason"].startswith("No client has needed it")
