"""Several servers on one gateway, with nothing crossing from one to another."""

import json
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import websockets

from adapters.legacy.settings import LegacySettings
from gateway.app.gateway import Gateway
from gateway.settings.loading import read_served
from gateway.settings.models import CannotRun
from tests.adapters.legacy.relay_peer import LegacyServer
from tests.faults.transports import initialize, over_http_sse, over_websocket
from tests.gateway.front.authority import authority
from tests.gateway.front.harness import ModernClient, bearer, fetch
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import Client, connect

HELLO = initialize()["params"]
PUBLIC = "https://mcp.example.com"


def settings(servers, **rest):
    mounts = {name: {"url": server.url} for name, server in servers.items()}
    return LegacySettings.model_validate({"listen": "127.0.0.1:0", "servers": mounts, **rest})


@asynccontextmanager
async def two(**rest):
    async with (
        ScriptedServer([tool("of_a")]) as a,
        ScriptedServer([tool("of_b")]) as b,
        Gateway(settings({"a": a, "b": b}, **rest)) as gateway,
    ):
        yield SimpleNamespace(a=a, b=b, gateway=gateway, root=gateway.front.url)


def only_tool(result):
    (listed,) = result["tools"]
    return listed["name"]


@pytest.mark.parametrize("name", "ab")
async def test_each_mount_serves_its_own_server_on_every_transport(name):
    async with (
        two(listen_ws="127.0.0.1:0") as it,
        connect(f"{it.root}/{name}/mcp/") as legacy,
        ModernClient(f"{it.root}/{name}/mcp") as modern,
        over_http_sse(f"{it.root}/{name}/sse") as sse,
        over_websocket(f"{it.gateway.ws_url}/{name}/mcp") as socket,
    ):
        results = [await legacy.request("tools/list").result(), await modern.ask("tools/list").result()]
        for peer in (sse, socket):
            await peer.initialize()
            results.append(await peer.result(await peer.start("tools/list")))
        assert [only_tool(result) for result in results] == [f"of_{name}"] * 4


async def test_a_path_that_names_no_mount_is_not_found():
    async with two(listen_ws="127.0.0.1:0") as it:
        for path in ("/mcp", "/c/mcp", "/a/b/mcp", "/a"):
            response = await fetch(it.root + path, "POST")
            assert (response.status, "/NAME/mcp" in await response.text()) == (404, True)
        with pytest.raises(websockets.InvalidStatus, match="404"):
            await websockets.connect(f"{it.gateway.ws_url}/c/mcp")


@pytest.mark.parametrize("store", [None, "sessions.db"])
async def test_a_session_id_is_worthless_at_another_mount(store, tmp_path):
    async with ScriptedServer() as top:
        rest = {"store": store and str(tmp_path / store), "upstreams": {"top": {"url": top.url}}}
        async with two(**rest) as it, connect(f"{it.root}/a/mcp") as client:
            for path in ("/b/mcp", "/mcp"):
                for id in (client.session_id, f"a/{client.session_id}"):
                    async with Client(it.root + path, headers={"Mcp-Session-Id": id}) as other:
                        assert [(await other.request("ping")).status, (await other.delete()).status] == [
                            404
                        ] * 2
            assert await client.request("ping").result() == {}


async def test_an_audience_is_worthless_at_another_mount():
    async with authority() as issuer:
        auth = {"mode": "jwt", "issuer": issuer.issuer}
        async with two(auth=auth, http={"public_url": PUBLIC}) as it:
            for audience, statuses in ((f"{PUBLIC}/a/mcp", [200, 401]), (PUBLIC, [401, 401])):
                for name, status in zip("ab", statuses, strict=True):
                    async with Client(
                        f"{it.root}/{name}/mcp", headers=bearer(issuer.token(aud=audience))
                    ) as client:
                        reply = await client.request("initialize", HELLO)
                        assert reply.status == status
            path = "/.well-known/oauth-protected-resource/b/mcp"
            assert f'resource_metadata="{PUBLIC}{path}"' in reply.headers["WWW-Authenticate"]
            assert (await (await fetch(it.root + path)).json())["resource"] == f"{PUBLIC}/b/mcp"
            assert (await fetch(it.root + "/.well-known/oauth-protected-resource/c/mcp")).status == 404


async def test_the_top_levels_audience_is_not_lent_to_a_mount():
    auth = {"mode": "jwt", "issuer": "http://127.0.0.1:1", "audience": "api://one"}
    with pytest.raises(CannotRun, match=r"servers\.a: .*its own audience"):
        Gateway(settings({"a": SimpleNamespace(url="http://127.0.0.1:1/mcp")}, auth=auth))


async def test_a_server_that_hangs_or_is_down_harms_no_other():
    async with two() as it, connect(f"{it.root}/a/mcp") as at_a, connect(f"{it.root}/b/mcp") as at_b:
        at_a.call("of_a")
        await it.a.next("tools/call")
        assert only_tool(await at_b.request("tools/list").result()) == "of_b"
        await it.a.stop()
        assert only_tool(await at_b.request("tools/list").result()) == "of_b"
        assert (await fetch(it.root + "/readyz")).status == 200


async def test_a_reload_adds_and_removes_mounts_and_leaves_the_others_alone():
    async with (
        ScriptedServer() as kept,
        LegacyServer() as old,
        ScriptedServer([tool("new")]) as added,
        Gateway(settings({"kept": kept, "old": old})) as gateway,
    ):
        root = gateway.front.url
        async with connect(f"{root}/kept/mcp") as staying, connect(f"{root}/old/mcp") as leaving:
            waiting, running = staying.call("work"), leaving.call("work")
            (await kept.next("tools/call")).input_required({"who": form()})
            prompt, at_old = await waiting.next("elicitation/create"), await old.next("tools/call")
            await gateway.reload(settings({"kept": kept, "added": added}))
            assert ((await leaving.request("ping")).status, old.count("DELETE")) == (404, 0)
            at_old.reply(result=text("last"))
            assert await running.result() == text("last")
            await old.next("DELETE")
            await staying.accept(prompt, name="Ada")
            (await kept.next("tools/call")).result(text("done"))
            assert await waiting.result() == text("done")
        async with connect(f"{root}/added/mcp") as client:
            assert only_tool(await client.request("tools/list").result()) == "new"


@pytest.mark.parametrize("change", ["the mount is removed", "tokens are turned on"])
async def test_a_prompt_that_a_reload_puts_out_of_reach_ends_in_an_error(change, monkeypatch):
    monkeypatch.setenv("ALICE", "a")
    async with two() as it, connect(f"{it.root}/a/mcp") as client:
        call = client.call("of_a")
        (await it.a.next("tools/call")).input_required({"who": form()})
        await call.next("elicitation/create")
        if change == "the mount is removed":
            await it.gateway.reload(settings({"b": it.b}))
        else:
            await it.gateway.reload(
                settings({"a": it.a}, auth={"mode": "tokens", "tokens_env": {"alice": "ALICE"}})
            )
        await call.next("notifications/cancelled")
        assert "connect again" in (await call.error())["message"]


async def test_removing_a_mount_fails_an_unanswered_relayed_call_and_finishes_an_answered_one():
    async with (
        ScriptedServer() as kept,
        LegacyServer() as old,
        Gateway(settings({"kept": kept, "old": old})) as gateway,
    ):

        async def asked(client):
            call, at_old = client.call("work"), await old.next("tools/call")
            await at_old.event(id=0, **form())
            return call, at_old, await call.next("elicitation/create")

        url = f"{gateway.front.url}/old/mcp"
        async with connect(url) as prompt_client, connect(url) as slow_client:
            answered, at_old, prompt = await asked(prompt_client)
            unanswered, _, _ = await asked(slow_client)
            await prompt_client.accept(prompt, name="Ada")
            await gateway.reload(settings({"kept": kept}))
            assert "connect again" in (await unanswered.error())["message"]
            await at_old.event(id=at_old.message["id"], result=text("done"))
            assert await answered.result() == text("done")


def test_the_top_levels_roots_and_ask_are_each_mounts_defaults():
    table = {
        "roots": {"allow": ["/work"], "fallback": ["/work/a"]},
        "ask": {"mode": "link"},
        "upstreams": {"top": {"command": ["top"], "token_env": "TOP"}},
        "servers": {"a": {"command": ["a"], "roots": {"allow": ["/srv"]}, "ask": {"hold_seconds": 1}}},
    }
    mount = LegacySettings.model_validate(table).mounts()["a"]
    assert (mount.roots.allow, mount.roots.fallback) == (("/srv",), ("/work/a",))
    assert (mount.ask.mode, mount.ask.hold_seconds) == ("link", 1)


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ('[servers.ask]\nurl = "http://a/mcp"', "a name goes in a URL"),
        ('[servers."a b"]\nurl = "http://a/mcp"', "a name goes in a URL"),
        ("[servers.a]\nweight = 1", "servers.a: give url, command or upstreams"),
        ('[servers.a]\nurl = "http://a/mcp"\ncommand = ["a"]', "either url, or command"),
        (
            '[servers.a]\nweight = 1\n[servers.a.upstreams.b]\ncommand = ["b"]',
            "weight must be given for each",
        ),
        ('[servers.a]\ncomand = ["a"]', "did you mean command"),
        ('[servers]\nurl = "http://a/mcp"', r"as in \[servers.NAME\]"),
    ],
)
def test_a_mistake_in_a_mount_is_named(toml, complaint, tmp_path):
    (file := tmp_path / "eragate.toml").write_text(toml)
    with pytest.raises(CannotRun, match=complaint):
        read_served(LegacySettings, file, {})


def test_settings_add_to_an_entry_of_a_clients_file_or_replace_it(tmp_path):
    entries = {"a": {"command": "a", "args": ["1"]}, "b": {"command": "b"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    toml = 'servers_file = "mcp.json"\n[servers.a.roots]\nallow = ["/srv"]\n[servers.b]\nurl = "http://b/mcp"'
    (file := tmp_path / "eragate.toml").write_text(toml)
    mounts = read_served(LegacySettings, file, {}).settings.mounts()
    assert (mounts["a"].upstreams["a"].command, mounts["a"].roots.allow) == (("a", "1"), ("/srv",))
    assert (mounts["b"].upstreams["b"].url, mounts["b"].upstreams["b"].command) == ("http://b/mcp", ())
    assert list(mounts) == ["a", "b"]


async def test_serve_and_check_take_a_clients_file_and_name_each_mount(tmp_path):
    file, secret = tmp_path / "mcp.json", {"TEAM_KEY": "s3cret-value"}
    async with ScriptedServer() as new, LegacyServer() as old:
        entries = {
            "New One": {"url": new.url, "headers": {"Authorization": "Bearer ${TEAM_KEY}"}},
            "broken": {"command": "${NOT_SET_ANYWHERE}"},
        }
        file.write_text(json.dumps({"mcpServers": entries}))
        async with eragate("serve", "--servers", file, "--admin", "127.0.0.1:0", env=secret) as gateway:
            assert gateway.url.endswith("/New-One/mcp") and "NOT_SET_ANYWHERE" in gateway.log
            async with connect(gateway.url):
                await gateway.logged("mount=New-One upstream=New-One")
            assert new.exchanges[-1].headers["Authorization"] == "Bearer s3cret-value"
            file.write_text(json.dumps({"mcpServers": {**entries, "old": {"url": old.url}}}))
            gateway.signal(signal.SIGHUP)
            await gateway.matched("listening on .*/old/mcp")
            assert 'mount="New-One"' in await (await fetch(gateway.admin_url + "/metrics")).text()
            status = await (await fetch(gateway.admin_url + "/status")).json()
            assert (list(status["mounts"]), status["census"]) == (["New-One", "old"], [])
            assert "NOT_SET_ANYWHERE" in status["unserved"]["broken"]
            assert "entry is broken" in await (await fetch(gateway.url.replace("New-One", "broken"))).text()
            whole = file.read_text()
            file.write_text(whole.replace('"url"', '"ur"', 1))
            gateway.signal(signal.SIGHUP)
            await gateway.logged("the old settings stay: server 'New One'")
            async with connect(gateway.url) as client:
                assert await client.request("ping").result() == {}
            file.write_text(json.dumps({"mcpServers": entries}))
            gateway.signal(signal.SIGHUP)
            await gateway.logged("no longer serving /old/mcp")
            file.write_text(whole)
        code, output, _ = await run(ERAGATE, "check", "--servers", file, env=secret)
    rows = [line.split()[:3] for line in output.partition("\nServers\n")[2].splitlines()]
    assert rows[1:3] == [["New-One", "/New-One/mcp", "modern"], ["old", "/old/mcp", "legacy"]]
    assert (code, rows[3]) == (1, ["broken", "not", "served"])
    assert "s3cret-value" not in output + gateway.log
