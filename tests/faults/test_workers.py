"""`--workers`: several processes on one port, under a supervisor."""

import asyncio
import json
import re
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager

import psutil
import pytest
from websockets.asyncio.client import connect as connect_socket
from yarl import URL

from adapters.legacy.settings import LegacySettings
from gateway.app.several_processes import check_sharing
from gateway.settings.models import CannotRun
from tests.faults.deployment import Server, ask, fetch, settings_file, until_readiness
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import text
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux")

ANY_PORT = "127.0.0.1:0"
NEW_CONNECTIONS = {"Connection": "close"}
TRIES = 30
"""The kernel picks a worker for each connection; so many all go to one of two once in 500 million runs."""


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
def serving(server, tmp_path):
    @asynccontextmanager
    async def serve(settings="", *arguments, env=None):
        arguments += (
            "--config",
            settings_file(tmp_path, server, settings),
            "--store",
            tmp_path / "sessions.db",
        )
        async with eragate("serve", "--workers", "2", "--admin", ANY_PORT, *arguments, env=env) as gateway:
            yield gateway
        assert "Traceback" not in gateway.log

    return serve


def workers_of(gateway):
    workers = psutil.Process(gateway.pid).children()
    assert workers, "The gateway has no workers"
    return workers


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def counted_calls(gateway):
    _, metrics = await fetch(gateway.admin_url, "/metrics")
    return sum(
        map(float, re.findall(r'^eragate_calls_total\{.*"tools/call".*\} (\S+)', metrics, re.MULTILINE))
    )


async def test_workers_share_a_port_and_sessions_and_are_reported_as_one(server, serving):
    async with (
        serving("", "--listen-ws", ANY_PORT) as gateway,
        connect(gateway.url, headers=NEW_CONNECTIONS) as client,
    ):
        assert gateway.log.count("listening on http") == 1
        assert gateway.log.partition("listening on")[0].count("is up") == 2
        for worker in workers_of(gateway):
            ports = {
                each.laddr.port for each in worker.net_connections() if each.status == psutil.CONN_LISTEN
            }
            assert ports == {URL(gateway.url).port, URL(gateway.ws_url).port}
        keys = [str(number) for number in range(TRIES)]
        for key, level in zip(keys, ["error", "debug"] * TRIES, strict=False):
            await client.request("logging/setLevel", {"level": level}).result()
            call, prompt = await ask(client, key)
            assert server.received("tools/call")[-1].meta["io.modelcontextprotocol/logLevel"] == level
            client.accept(prompt, name="Ada")
            assert await call.result() == text(key)
        assert server.effects == Counter(keys)

        assert await counted_calls(gateway) == TRIES
        assert "\neragate_sessions 2.0" in (await fetch(gateway.admin_url, "/metrics"))[1]
        status = json.loads((await fetch(gateway.admin_url, "/status"))[1])
        assert (status["workers"], sum(row["calls"] for row in status["census"])) == (2, 1 + 2 * TRIES)
        assert (await fetch(gateway.admin_url, "/"))[0] == 200
        async with connect_socket(gateway.ws_url) as websocket:
            await websocket.send('{"jsonrpc":"2.0","id":1,"method":"ping"}')
            assert json.loads(await websocket.recv())["result"] == {}


async def test_crashed_workers_are_replaced_and_their_prompts_and_counters_stay(server, serving, tmp_path):
    async with serving() as gateway, connect(gateway.url, headers=NEW_CONNECTIONS) as client:
        await client.call("plain", {"key": "k"}).result()
        call, prompt = await ask(client)
        assert await counted_calls(gateway) == 1
        (tmp_path / "gateway.toml").write_text("half edited")
        for worker in workers_of(gateway):
            worker.kill()
        await gateway.logged("ended with status -9; replacing it", 2)
        await gateway.logged("is up", 4)
        client.accept(prompt, name="Ada")
        assert await client.resume(call).result() == text("once")
        assert await counted_calls(gateway) == 2
        assert len(workers_of(gateway)) == 2


async def test_sighup_reloads_every_worker_or_none(server, serving, tmp_path):
    async with serving() as gateway, connect(gateway.url, headers=NEW_CONNECTIONS) as client:

        async def refusals():
            replies = [client.request("ping", {"padding": "x" * 2000}) for _ in range(TRIES)]
            return {"error" in await reply.next() for reply in replies}

        settings_file(tmp_path, server, 'limits.message_bytes = 1000\nauth.task_key_env = "UNSET_KEY"')
        gateway.signal(signal.SIGHUP)
        await gateway.matched("The reload is refused.*UNSET_KEY")
        assert await refusals() == {False}
        settings_file(tmp_path, server, "limits.message_bytes = 1000")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded")
        assert await refusals() == {True}
        assert "only with a restart" not in gateway.log


@pytest.mark.parametrize("to_all", [False, True], ids=["to the supervisor", "to all, as systemd sends it"])
async def test_sigterm_drains_every_worker(server, serving, to_all):
    async with serving() as gateway, connect(gateway.url, headers=NEW_CONNECTIONS) as client:
        workers, calls = workers_of(gateway), [client.call("manual") for _ in range(TRIES)]
        running = [await server.next() for _ in calls]
        gateway.signal(signal.SIGTERM)
        for worker in workers if to_all else ():
            worker.terminate()
        await until_readiness(gateway.url, 503)
        for exchange in running:
            exchange.result(text("done"))
        assert await asyncio.gather(*(call.result() for call in calls)) == [text("done")] * TRIES
        assert await gateway.wait() == 0
        assert all(map(is_gone, workers))


async def test_no_worker_outlives_a_killed_supervisor(serving):
    async with serving() as gateway:
        workers = workers_of(gateway)
        gateway.signal(signal.SIGKILL)
        await eventually(lambda: all(map(is_gone, workers)), "the workers to end")


async def test_a_modern_task_id_is_valid_at_every_worker(server, serving):
    server.answers["tasks/get"] = lambda exchange: exchange.result(seen=exchange.params["taskId"])
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    meta["io.modelcontextprotocol/clientCapabilities"] = {}
    headers = {"Authorization": "Bearer secret", "MCP-Protocol-Version": "2026-07-28", **NEW_CONNECTIONS}
    async with (
        serving('auth = { mode = "tokens", tokens_env.ada = "TOKEN" }', env={"TOKEN": "secret"}) as gateway,
        Client(gateway.url, headers=headers) as client,
    ):
        call = client.call("manual", meta=meta, headers={"Mcp-Method": "tools/call", "Mcp-Name": "manual"})
        (await server.next()).result(resultType="task", taskId="t")
        task = (await call.result())["taskId"]
        assert task != "t"
        named = {"Mcp-Method": "tasks/get", "Mcp-Name": task}
        for _ in range(TRIES):
            reply = client.request("tasks/get", {"taskId": task, "_meta": meta}, headers=named)
            assert (await reply.result())["seen"] == "t"


async def test_workers_on_a_notes_file_accept_each_others_state(tmp_path):
    (config := tmp_path / "gateway.toml").write_text(
        'store = "sessions.db"\nworkers = 2\nnotes.db = "notes.db"'
    )
    note = {"workspaceUri": "file:///work/notes", "title": "Plan"}
    async with (
        eragate("serve", "--config", config) as gateway,
        connect(gateway.url, headers=NEW_CONNECTIONS) as client,
    ):
        for _ in range(TRIES):
            created = await client.call("notes_create", note | {"body": "x"}).result()
            id = created["structuredContent"]["id"]
            deletion = client.call("notes_delete", note)
            client.accept(await deletion.next("elicitation/create"), note_id=id, confirm=True)
            assert (await deletion.result())["structuredContent"] == {"deleted": id}


async def test_what_stops_a_worker_from_starting_is_said_once_with_status_two(server, serving, tmp_path):
    start = ERAGATE, "serve", "--workers", "2", "--upstream", server.url
    status, _, errors = await run(*start, "--listen", ANY_PORT, "--store", tmp_path / "absent/sessions.db")
    assert (status, errors.count("Cannot use"), "Traceback" in errors) == (2, 1, False)
    async with serving() as gateway:
        taken = f"127.0.0.1:{URL(gateway.url).port}"
        status, _, errors = await run(*start, "--listen", taken, "--store", tmp_path / "other.db")
    assert status == 2 and "the port is already in use" in errors


@pytest.mark.parametrize(
    ("more", "advice"), [((), "add --store"), (("--store", "sessions.db", "--", "server"), "shared_state")]
)
async def test_workers_that_could_not_share_are_refused(more, advice, tmp_path):
    status, _, errors = await run(ERAGATE, "serve", "--listen", ANY_PORT, "--workers", 2, *more, cwd=tmp_path)
    assert status == 2 and advice in errors


CHILD = {"command": ["server"]}


@pytest.mark.parametrize("several", [{"workers": 2, "store": "sessions.db"}, {"store": "redis://127.0.0.1"}])
@pytest.mark.parametrize(
    ("private", "shared", "advice"),
    [
        ({}, {"notes": {"db": "notes.db"}}, "notes.db"),
        ({"upstreams": {"x": CHILD}}, {"upstreams": {"x": CHILD | {"shared_state": True}}}, "x.shared_state"),
    ],
)
def test_state_that_differs_by_process_must_be_declared_shared(several, private, shared, advice):
    with pytest.raises(CannotRun, match=advice):
        check_sharing(LegacySettings(**several, **private))
    check_sharing(LegacySettings(**several, **shared))
    check_sharing(LegacySettings(store="sessions.db", **private))
