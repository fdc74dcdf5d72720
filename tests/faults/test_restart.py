"""One gateway on SQLite, stopped or killed, and started again."""

import signal
import stat
from types import SimpleNamespace

import pytest

from tests.adapters.legacy.relay_peer import LegacyServer
from tests.faults.deployment import UPDATED, Server, ask, crowd, replicas, settings_file
from tests.support.error_ids import without_id
from tests.support.processes import eragate
from tests.support.scripted import form, text
from tests.support.wire import connect

NOTE = "note://1"
TOKEN = "a-token-that-no-store-may-hold"
SETTINGS = "limits.lease_seconds = 2\nlegacy.reconnect_seconds = 0.1"

either_way = pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])


@pytest.fixture
async def it(tmp_path):
    async with Server() as server:
        config, store = settings_file(tmp_path, server, SETTINGS), tmp_path / "sessions.db"
        async with replicas(1, "--config", config, "--store", store) as [gateway]:
            yield SimpleNamespace(server=server, gateway=gateway, store=store)


@either_way
async def test_a_session_keeps_its_subscriptions_log_level_and_waiting_call(it, stop):
    async with connect(it.gateway.url) as client:
        await client.request("logging/setLevel", {"level": "error"}).result()
        await client.request("resources/subscribe", {"uri": NOTE}).result()
        call, prompt = await ask(client)
        await it.gateway.restart(stop)

        resumed = await client.resume(call)
        client.accept(prompt, name="Ada")
        assert [message["result"] for message in await resumed.rest()] == [text("once")]
        assert it.server.effects == {"once": 1}

        client.call("manual")
        assert (await it.server.next()).meta["io.modelcontextprotocol/logLevel"] == "error"
        stream = await client.get()
        await it.server.update(NOTE)
        assert (await stream.next(UPDATED))["params"] == {"uri": NOTE}
        client.validate()


async def test_a_session_keeps_its_route_but_a_relayed_call_ends_with_its_process(tmp_path):
    async with Server() as new, LegacyServer() as old:
        both = f'limits.lease_seconds = 2\nupstreams.old = {{ url = "{old.url}", era = "legacy" }}\n'
        config = settings_file(tmp_path, new, both + 'rules = [{ client = "*", upstream = "old" }]')
        async with (
            replicas(1, "--config", config, "--store", tmp_path / "sessions.db") as [gateway],
            connect(gateway.url) as client,
        ):
            call = client.call("ask")
            await (await old.next("tools/call")).event(id=0, method="roots/list")
            await call.next("roots/list")
            settings_file(tmp_path, new, both + 'rules = [{ client = "*", upstream = "main" }]')
            await gateway.restart()
            assert "the outcome is unknown" in (await client.resume(call).error())["message"]
            client.call("later")
            later = await old.next("tools/call")
            assert (later.message["params"]["name"], later.headers["Mcp-Session-Id"]) == ("later", "old-1")
            async with connect(gateway.url) as newcomer:
                assert newcomer.server["serverInfo"]["name"] == "scripted"


async def test_events_that_the_client_had_not_read_are_replayed_after_a_kill(it):
    async with connect(it.gateway.url) as client:
        call = client.call("manual", meta={"progressToken": 1})
        running = await it.server.next()
        for step in (1, 2):
            await running.progress(step)
        await call.next("notifications/progress")
        running.result(text("done"))
        await call.saw(b"done")
        await it.gateway.restart()
        assert await client.resume(call).rest() == without_id(call.messages[1:])
        assert len(call.messages) == 3


async def test_a_call_that_was_running_at_the_kill_ends_in_one_error_and_is_not_sent_again(it):
    async with connect(it.gateway.url) as client:
        call = client.call("manual")
        (await it.server.next()).input_required({"who": form()})
        client.accept(prompt := await call.next(), name="Ada")
        await it.server.next()
        await it.gateway.restart()
        assert (await client.accept(prompt, name="Ada")).status == 202
        [last] = await client.resume(call).rest()
        assert "the outcome is unknown" in last["error"]["message"]
        assert len(it.server.received("tools/call")) == 2


async def test_the_official_client_finishes_its_call_across_a_kill(it):
    async with crowd(it.gateway.url, "hold", 1) as person:
        await person.process.logged("holding a prompt")
        # The client tries to resume only twice, and a busy machine may take any time to start a gateway.
        person.process.signal(signal.SIGSTOP)
        await it.gateway.restart()
        person.process.signal(signal.SIGCONT)
        assert await person.finish() == {"0.0": "0.0"}
    assert it.server.effects == {"0.0": 1}


async def test_the_files_hold_no_token_and_only_their_owner_can_read_them(it):
    async with connect(it.gateway.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        await client.get()
        await ask(client, "a-waiting-call")
        await it.gateway.stop()
    files = list(it.store.parent.glob("sessions.db*"))
    held = b"".join(file.read_bytes() for file in files)
    assert b"a-waiting-call" in held
    assert TOKEN.encode() not in held
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in files}
    assert modes == {"sessions.db": 0o600, "sessions.db-wal": 0o600, "sessions.db-shm": 0o600}


async def test_without_a_store_nothing_is_written_to_disk(tmp_path):
    places = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    async with (
        Server() as server,
        eragate("serve", "--upstream", server.url, cwd=tmp_path, env=places) as gateway,
        connect(gateway.url) as client,
    ):
        call, prompt = await ask(client)
        assert not list(tmp_path.iterdir())
        client.accept(prompt, name="Ada")
        await call.result()
    assert not list(tmp_path.iterdir())
