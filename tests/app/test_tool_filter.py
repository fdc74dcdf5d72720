"""A tool that the filter leaves out is in no list and reaches no server, whichever way a client comes."""

import pytest

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import LISTEN
from gateway.settings.models import CannotRun
from tests.adapters.legacy.lift.rig import ModernClient, OldServer, lifting
from tests.adapters.legacy.relay_peer import LegacyServer, relaying, settings
from tests.adapters.legacy.rig import gateway_for
from tests.gateway.ask.rig import asks
from tests.gateway.front.harness import bearer
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.stdio_host import hosted
from tests.support.wire import Client, connect

FILTER = {"allow": ["file_*"], "deny": ["*_delete"]}
TOOLS = [tool(name) for name in ("file_read", "file_delete", "shell")]
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}


@pytest.fixture
async def new():
    async with ScriptedServer(TOOLS, answers={"tools/call": text("ran")}) as server:
        yield server


def names(result):
    return [each["name"] for each in result["tools"]]


async def refuses(client, **params):
    failure = await client.request("tools/call", params).error()
    return failure["code"] == -32602 and "tool filter" in failure["message"]


@pytest.mark.parametrize("opening", [connect, ModernClient])
async def test_a_modern_server_is_filtered_on_every_page(new, opening):
    new.answers["tools/list"] = lambda it: (
        it.result(tools=[*TOOLS[1:], tool("file_write")])
        if "cursor" in it.params
        else it.result(tools=TOOLS, nextCursor="2")
    )
    async with gateway_for(new, tools=FILTER) as gateway, opening(gateway.url) as client:
        assert names(await client.request("tools/list").result()) == ["file_read"]
        assert names(await client.request("tools/list", {"cursor": "2"}).result()) == ["file_write"]
        assert await refuses(client, name="file_delete") and await refuses(client, name="shell")
        assert await refuses(client, name="file_read", Name="shell")
        assert "isError" not in await client.call("file_read").result()
    assert [call.params["name"] for call in new.received("tools/call")] == ["file_read"]


async def test_a_batch_and_a_repeated_key_are_judged_by_the_name_that_the_server_would_see(new):
    async with gateway_for(new, tools=FILTER) as gateway, connect(gateway.url, "2025-03-26") as client:
        call = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"%b","na\\u006de":"%b"}}'
        batch = b"[%b,%b]" % (call % (1, b"file_read", b"shell"), call % (2, b"shell", b"file_read"))
        answers = {each["id"]: "result" in each for each in await client.post(batch).next()}
    assert answers == {1: False, 2: True}
    assert [b"shell" in each.body for each in new.received("tools/call")] == [False]


async def test_a_relayed_session_is_filtered():
    async with LegacyServer() as old, relaying(old, tools=FILTER) as gateway, connect(gateway.url) as client:
        listing = client.request("tools/list")
        (await old.next("tools/list")).reply(result={"tools": TOOLS})
        assert names(await listing.result()) == ["file_read"]
        assert await refuses(client, name="shell")
        assert (await client.notify("tools/call", {"name": "shell"})).status == 202
        assert old.count("tools/call") == 0


async def test_a_lifted_server_is_filtered():
    async with (
        OldServer() as old,
        Gateway(lifting(old, tools=FILTER)) as gateway,
        ModernClient(gateway.url) as client,
    ):
        assert await refuses(client, name="shell")
        assert old.count("tools/call") == 0


async def test_a_call_that_is_left_out_is_not_mirrored(new):
    async with LegacyServer() as old:
        sides = {
            "old": {"url": old.url, "era": "legacy"},
            "new": {"url": new.url, "era": "modern", "weight": 0},
        }
        table = settings(sides, tools=FILTER, shadow={"upstream": "new", "tools": ["shell", "file_read"]})
        del new.answers["tools/call"]
        async with Gateway(table) as gateway, connect(gateway.url) as client:
            assert await refuses(client, name="shell")
            call = client.call("file_read")
            (await old.next("tools/call")).reply(result=text("ran"))
            await call.result()
            assert (await new.next("tools/call")).params["name"] == "file_read"


async def test_a_reload_filters_an_open_session_its_cached_list_and_its_open_question(new):
    new.answers["tools/list"] = lambda it: it.result(tools=TOOLS, ttlMs=3_600_000)
    new.answers["tools/call"] = asks({"who": form()})
    async with gateway_for(new) as gateway, connect(gateway.url) as client:
        stream = client.get()
        await (await new.next(LISTEN)).acknowledge()
        assert len(names(await client.request("tools/list").result())) == 3
        prompt = await (call := client.call("shell")).next("elicitation/create")
        new.answers[LISTEN] = lambda it: it.acknowledge()
        await gateway.reload(settings({"new": {"url": new.url, "era": "modern"}}, tools=FILTER))
        await stream.saw(b"notifications/tools/list_changed")
        assert names(await client.request("tools/list").result()) == ["file_read"]
        await client.accept(prompt, name="Ada")
        assert "tool filter" in (await call.error())["message"]
    assert len(new.received("tools/call")) == 1


async def test_a_mounts_filter_narrows_the_top_levels(new):
    servers = {"crm": {"url": new.url, "tools": {"allow": ["shell", "file_*"], "deny": ["shell"]}}}
    async with (
        Gateway(settings({}, servers=servers, tools={"deny": ["*_delete"]})) as gateway,
        connect(gateway.url.replace("/mcp", "/crm/mcp")) as client,
    ):
        assert names(await client.request("tools/list").result()) == ["file_read"]


@pytest.mark.slow
async def test_the_flags_narrow_the_files_filter_in_every_command(new, tmp_path):
    (file := tmp_path / "eragate.toml").write_text("[tools]\ndeny = ['shell']\n")
    flags = "--config", file, "--upstream", new.url, "--deny-tool", "*_delete", "--allow-tool", "*"
    async with eragate("serve", *flags) as gateway, connect(gateway.url) as client:
        assert names(await client.request("tools/list").result()) == ["file_read"]
    async with hosted(ERAGATE, "stdio", *flags) as host:
        assert names(await host.ask("tools/list")) == ["file_read"]
    _, output, _ = await run(ERAGATE, "check", "--verbose", *flags)
    assert "left out by the tool filter: file_delete, shell" in output


async def test_a_mount_is_only_for_its_principals_and_a_reload_ends_the_streams_of_others(new, monkeypatch):
    def table(*principals):
        auth = {"mode": "tokens", "tokens_env": {"ops-1": "OPS", "guest": "GUEST"}}
        servers = {"all": {"url": new.url}, "ops": {"url": new.url, "principals": principals}}
        return settings({}, servers=servers, auth=auth)

    async def status(mount, token):
        async with Client(gateway.url.replace("/mcp", f"/{mount}/mcp"), headers=bearer(token)) as client:
            return (await client.request("initialize", HELLO)).status

    monkeypatch.setenv("OPS", "ops-token")
    monkeypatch.setenv("GUEST", "guest-token")
    async with Gateway(table("ops-*")) as gateway:
        assert [await status(mount, "guest-token") for mount in ("all", "ops")] == [200, 403]
        async with connect(gateway.url.replace("/mcp", "/ops/mcp"), headers=bearer("ops-token")) as client:
            stream = await client.get()
            await gateway.reload(table())
            await stream.rest()
            assert (await client.request("ping")).status == 403


async def test_principals_are_refused_where_nobody_is_verified(new):
    with pytest.raises(CannotRun, match=r"servers\.ops: principals needs auth\.mode"):
        Gateway(settings({}, servers={"ops": {"url": new.url, "principals": ["*"]}}))
