"""Finding each upstream's era, and changing upstreams under a running gateway."""

import asyncio
import signal

import pytest

from gateway.app.gateway import Gateway
from gateway.migration.status import merge
from gateway.protocol.envelope import CLIENT_CAPABILITIES, LISTEN, MODERN_VERSION, PROTOCOL_VERSION
from gateway.settings.models import CannotRun
from tests.adapters.legacy.relay_peer import LegacyServer, settings
from tests.support import wire
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually, expecting

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}


@pytest.fixture
async def old():
    async with LegacyServer() as server:
        yield server


@pytest.fixture
async def new():
    async with ScriptedServer() as server:
        yield server


def split(old, new, percent, **rest):
    sides = {"old": {"url": old.url, "weight": 100 - percent}, "new": {"url": new.url, "weight": percent}}
    return settings(sides, **rest)


def status_of(gateway):
    return merge([gateway.core.snapshot()[""]])


async def server_met(gateway, **options):
    async with wire.connect(gateway.url, **options) as client:
        return client.server["serverInfo"]["name"]


def modern_request(client, method):
    meta = {PROTOCOL_VERSION: MODERN_VERSION, CLIENT_CAPABILITIES: {}}
    headers = {"MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": method}
    return client.request(method, {"_meta": meta}, headers=headers)


@pytest.mark.parametrize("status", [401, 500, 503])
async def test_a_server_that_is_down_or_locked_is_not_called_legacy_and_keeps_its_callers(old, new, status):
    old.refusal = status
    async with Gateway(split(old, new, 0)) as gateway, wire.Client(gateway.url) as client:
        assert "error" in await client.request("initialize", HELLO).next()
        greeters = {
            it.message["params"]["clientInfo"]["name"] for it in old.received if it.kind == "initialize"
        }
        assert status_of(gateway)["undetected"] == ["old"] and greeters <= {"eragate"}
        old.refusal = None
        assert await server_met(gateway) == "old"


async def test_the_first_callers_token_finds_the_era_of_a_locked_server(old):
    old.tokens = {"Bearer good"}
    async with Gateway(settings({"only": {"url": old.url}})) as gateway:
        async with wire.Client(gateway.url, headers={"Authorization": "Bearer good"}) as client:
            assert (await modern_request(client, "server/discover")).status == 400
        assert await server_met(gateway, headers={"Authorization": "Bearer good"}) == "old"


async def test_a_modern_server_that_has_never_been_up_gets_nobody_until_it_is(old, new):
    await new.stop()
    async with Gateway(split(old, new, 100)) as gateway:
        assert await server_met(gateway) == "old"
        await new.start()
        assert await server_met(gateway) == "scripted"


async def test_a_new_server_that_answers_404_does_not_take_the_place_of_a_locked_old_one(old, new):
    old.tokens, good = {"Bearer good"}, {"Authorization": "Bearer good"}
    new.answers |= dict.fromkeys(("server/discover", "initialize"), lambda exchange: exchange.http(404))
    async with Gateway(split(old, new, 0)) as gateway:
        async with expecting("the 404 to be taken for a legacy server's"):
            while status_of(gateway)["undetected"] != ["old"]:
                await asyncio.sleep(0.01)
        assert await server_met(gateway, headers=good) == "old"
        assert status_of(gateway)["undetected"] == ["new"]


@pytest.mark.parametrize("verified", [True, False])
async def test_start_up_says_which_identity_holds_once_callers_are_verified(
    old, new, verified, caplog, monkeypatch
):
    monkeypatch.setenv("TOKEN", "secret")
    caplog.set_level("INFO")
    auth = {"mode": "tokens", "tokens_env": {"alice": "TOKEN"}} if verified else {}
    sides = {"old": {"url": old.url, "identity": "shared"}, "new": {"url": new.url}}
    async with Gateway(settings(sides, auth=auth)):
        for words in ("old has identity shared; the server gets no credential", "new has identity header"):
            assert (words in caplog.text) == verified


async def test_probes_that_are_turned_away_are_not_errors_of_a_server_of_unknown_era(old, new):
    await new.stop()
    async with Gateway(split(old, new, 50)) as gateway, wire.Client(gateway.url) as client:
        assert [(await modern_request(client, "server/discover")).status for _ in range(20)] == [400] * 20
        assert [side["errors"] for side in status_of(gateway)["upstreams"]] == [0, 0]


async def test_a_request_that_waits_for_a_probe_and_then_fails_is_counted_once(new):
    # The background probe is turned away for good, so the client's request has to make its own.
    discovery = new.answers["server/discover"]
    new.answers["server/discover"] = lambda exchange: exchange.http(401)
    new.answers["tools/list"] = lambda exchange: exchange.error(-32603)
    async with Gateway(settings({"new": {"url": new.url}})) as gateway, wire.Client(gateway.url) as client:
        reports = []
        gateway.core.observers.append(reports.append)
        await eventually(lambda: new.exchanges, "the background probe")
        new.answers["server/discover"] = discovery
        assert status_of(gateway)["undetected"] == ["new"]
        await modern_request(client, "tools/list").error()
        status = status_of(gateway)
        assert ([side["errors"] for side in status["upstreams"]], status["failed_connections"]) == ([1], 0)
        assert [report.upstream for report in reports] == ["new"]


async def test_a_server_that_is_upgraded_in_place_is_found_to_be_modern(old):
    async with Gateway(settings({"only": {"url": old.url}})) as gateway, wire.Client(gateway.url) as client:
        assert await server_met(gateway) == "old"
        await old.__aexit__()
        answers = {"initialize": lambda exchange: exchange.error(-32022, status=400)}
        async with ScriptedServer(answers=answers, port=old.port):
            for _ in range(200):
                if "result" in await client.request("initialize", HELLO).next():
                    break
            assert await server_met(gateway) == "scripted"


async def test_at_weight_0_a_probe_is_refused_and_other_modern_requests_are_lifted(old, new):
    async with Gateway(split(old, new, 0)) as gateway, wire.Client(gateway.url) as client:
        assert (await modern_request(client, "server/discover")).status == 400
        listing = modern_request(client, "tools/list")
        (await old.next("tools/list")).reply(result={"tools": []})
        assert ((await listing.result())["tools"], new.received("tools/list")) == ([], [])


async def test_a_mirrored_read_is_a_modern_request_that_does_not_hold_up_its_caller(old, new):
    shadow = {"upstream": "new", "tools": ["search"]}
    new.answers["tools/list"] = {"tools": [tool("search")]}
    async with Gateway(split(old, new, 0, shadow=shadow)) as gateway, wire.connect(gateway.url) as client:
        for name in ("erase", "search"):
            call = client.call(name, {"q": 1}, meta={"progressToken": 1, "vendor/key": 2})
            (await old.next("tools/call")).reply(result=text("found"))
            assert await call.result() == text("found")
        mirrored = await new.next("tools/call")
        assert (mirrored.params["name"], mirrored.params["arguments"]) == ("search", {"q": 1})
        assert (mirrored.meta["vendor/key"], "progressToken" in mirrored.meta) == (2, False)
        new.validate()


async def test_a_new_url_and_token_serve_the_next_round_while_running_calls_finish(new, tmp_path):
    def at(server, token):
        (tmp_path / "token").write_text(token)
        return settings({"new": {"url": server.url, "era": "modern", "token_file": tmp_path / "token"}})

    async with (
        ScriptedServer() as newer,
        Gateway(at(new, "one")) as gateway,
        wire.connect(gateway.url) as client,
    ):
        stream = client.get()
        await (await new.next(LISTEN)).acknowledge()
        call = client.call("ask")
        running = await new.next("tools/call")
        await gateway.reload(at(newer, "two"))
        running.input_required({"who": form()})
        await client.accept(await call.next("elicitation/create"), name="Ada")
        retry = await newer.next("tools/call")
        retry.result(text("done"))
        assert (await call.result(), retry.headers["Authorization"]) == (text("done"), "Bearer two")
        await (await newer.next(LISTEN)).acknowledge()
        assert (await stream.next())["method"].endswith("list_changed")


async def test_a_relayed_session_stays_at_its_url_until_that_server_has_gone(old, new):
    async with Gateway(settings({"main": {"url": old.url}})) as gateway, wire.connect(gateway.url) as client:
        await gateway.reload(settings({"main": {"url": new.url}}))
        assert await server_met(gateway) == "scripted"
        assert (await client.request("ping").result(), old.count("ping")) == ({}, 1)
        await old.__aexit__()
        assert (await client.request("ping")).status == 404
        assert (await client.initialize())["serverInfo"]["name"] == "scripted"


async def test_a_translated_session_outlives_the_removal_of_its_upstream_until_that_has_gone(old, new):
    async with Gateway(split(old, new, 100)) as gateway, wire.connect(gateway.url) as client:
        await gateway.reload(settings({"old": {"url": old.url}}))
        assert await client.request("tools/list").result() == {"tools": []}
        await new.stop()
        assert (await client.request("tools/list")).status == 404
        assert (await client.initialize())["serverInfo"]["name"] == "old"


async def test_after_a_restart_without_its_upstream_a_stored_session_is_told_to_start_again(
    old, new, tmp_path
):
    store = str(tmp_path / "sessions.db")
    async with wire.Client("") as client:
        async with Gateway(split(old, new, 0, store=store)) as gateway:
            client.url = gateway.url
            await client.initialize()
        async with Gateway(settings({"new": {"url": new.url}}, store=store)) as gateway:
            client.url = gateway.url
            assert (await client.request("ping")).status == 404
            assert (await client.initialize())["serverInfo"]["name"] == "scripted"


@pytest.mark.parametrize(
    ("sides", "rest", "complaint"),
    [
        ({"new": {"token_env": "NOT_SET_ANYWHERE"}}, {}, "NOT_SET_ANYWHERE"),
        ({"old": {"era": "modern"}}, {}, "both modern"),
        ({"old": {"era": "legacy"}}, {"shadow": {"upstream": "old"}}, "shadow.upstream"),
        ({}, {"shadow": {"upstream": "new", "ignore": ["$["]}}, "shadow.ignore"),
    ],
)
async def test_a_refused_reload_changes_nothing(old, new, sides, rest, complaint):
    async with Gateway(split(old, new, 100)) as gateway:
        assert await server_met(gateway) == "scripted"
        changed = {
            "old": {"url": old.url, **sides.get("old", {})},
            "new": {"url": new.url, "weight": 0, **sides.get("new", {})},
        }
        with pytest.raises(CannotRun, match=complaint):
            await gateway.reload(settings(changed, **rest))
        assert await server_met(gateway) == "scripted"


@pytest.mark.parametrize("fault", [{"ca_file": "missing.pem"}, {"token_env": "NOT_SET_ANYWHERE"}])
async def test_a_refused_reload_lets_nobody_new_in(new, tmp_path, fault):
    (token := tmp_path / "token").write_text("secret")
    auth = {"mode": "tokens", "tokens_file": {"alice": token}}
    async with Gateway(settings({"new": {"url": new.url}}, auth=auth)) as gateway:
        token.unlink()  # The running settings could not be read again.
        (other := tmp_path / "other").write_text("stranger's")
        wider = {"mode": "tokens", "tokens_file": {"stranger": other}}
        with pytest.raises(CannotRun, match=next(iter(fault.values()))):
            await gateway.reload(settings({"new": {"url": new.url, **fault}}, auth=wider))
        async with wire.Client(gateway.url, headers={"Authorization": "Bearer stranger's"}) as stranger:
            assert (await stranger.request("initialize", HELLO)).status == 401
        assert await server_met(gateway, headers={"Authorization": "Bearer secret"}) == "scripted"


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_reload_of_a_file_that_has_lost_its_auth_table_is_refused(tmp_path, new, workers):
    file = tmp_path / "eragate.toml"
    file.write_text("[log]\n[auth]\nmode = 'tokens'\ntokens_env = { alice = 'ALICE' }\n")
    flags = "--config", file, "--upstream", new.url, "--workers", workers, "--store", tmp_path / "store.db"
    async with (
        eragate("serve", *flags, env={"ALICE": "secret"}) as gateway,
        wire.Client(gateway.url) as stranger,
    ):
        file.write_text("[log]\n")
        gateway.signal(signal.SIGHUP)
        await gateway.matched("reload is refused.*restart the gateway")
        assert (await stranger.request("initialize", HELLO)).status == 401
        assert await server_met(gateway, headers={"Authorization": "Bearer secret"}) == "scripted"


async def test_sighup_changes_a_persons_token_and_their_session_stays(tmp_path):
    token, file = tmp_path / "token", tmp_path / "eragate.toml"
    token.write_text("first")
    file.write_text(f"[auth]\nmode = 'tokens'\ntokens_file = {{ alice = '{token}' }}\n")
    first = {"Authorization": "Bearer first"}
    async with (
        eragate("serve", "--config", file) as gateway,
        wire.connect(gateway.url, headers=first) as client,
    ):
        token.write_text("second")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded")
        assert (await client.request("ping")).status == 401
        assert await client.request("ping", headers={"Authorization": "Bearer second"}).result() == {}
