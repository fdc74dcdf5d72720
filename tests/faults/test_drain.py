"""SIGTERM to a gateway that has calls open."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
from yarl import URL

from tests.faults.deployment import Server, ask, fetch, replicas, settings_file, until_readiness
from tests.faults.transports import joined, on_sockets
from tests.gateway.front.harness import ENVELOPE, ModernClient
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer, text
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

PATIENT = "limits.drain_seconds = 300"


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
def serving(server, tmp_path):
    @asynccontextmanager
    async def serve(settings=PATIENT, *arguments):
        config = settings_file(tmp_path, server, settings)
        async with replicas(1, "--config", config, *arguments) as [gateway], connect(gateway.url) as client:
            yield gateway.process, client

    return serve


async def test_readiness_fails_while_running_and_waiting_calls_finish(server, serving):
    async with serving() as (gateway, client):
        stream = await client.get()
        running, (waiting, prompt) = client.call("manual"), await ask(client)
        exchange = await server.next()
        gateway.signal(signal.SIGTERM)
        assert await until_readiness(gateway.url, 503) == "draining\n"
        assert (await fetch(gateway.url, "/healthz"))[0] == 200
        exchange.result(text("done"))
        assert await running.result() == text("done")
        assert (await client.accept(prompt, name="Ada")).status == 202
        assert await waiting.result() == text("once")
        assert await stream.rest() == []
        assert await gateway.wait() == 0


async def test_a_handshake_and_a_modern_call_under_way_are_finished(server, serving):
    async with serving() as (gateway, _), Client(gateway.url) as newcomer:
        discovery = server.answers.pop("server/discover")
        handshake = newcomer.request("initialize", {"protocolVersion": "2025-11-25"})
        meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
        meta["io.modelcontextprotocol/clientCapabilities"] = {}
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "manual"}
        modern = newcomer.call("manual", meta=meta, headers=headers)
        discover, call = await server.next("server/discover"), await server.next("tools/call")
        gateway.signal(signal.SIGTERM)
        with pytest.raises(aiohttp.ClientError):
            await until_readiness(gateway.url, None)
        call.result(text("done"))
        assert (await modern.result())["content"] == text("done")["content"]
        discover.result(discovery)
        assert (await handshake.result())["protocolVersion"] == "2025-11-25"
        assert handshake.headers["Connection"] == "close"
        assert await gateway.wait() == 0


@asynccontextmanager
async def behind_valve(url, is_open):
    """Another URL for the same listener. While `is_open` is clear, nothing is read from either end."""

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while await is_open.wait() and (data := await reader.read(1 << 16)):
                writer.write(data)

    async def join(from_client, to_client):
        from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", URL(url).port)
        await asyncio.gather(copy(from_client, to_gateway), copy(from_gateway, to_client))

    with closing(await asyncio.start_server(join, "127.0.0.1")) as valve:
        yield str(URL(url).with_port(valve.sockets[0].getsockname()[1]))


@on_sockets
async def test_an_answer_that_waits_for_a_slow_reader_is_sent_whole(transport):
    more_than_sockets_hold = text("x" * 20_000_000)
    (is_open := asyncio.Event()).set()

    def answer(exchange):
        is_open.clear()
        exchange.result(more_than_sockets_hold)

    async with (
        ScriptedServer(capabilities={"tools": {}}, answers={"tools/call": answer}) as server,
        eragate("serve", "--upstream", server.url, "--listen-ws", "127.0.0.1:0") as gateway,
        behind_valve(gateway.ws_url if transport == "websocket" else gateway.url, is_open) as url,
        joined(transport, SimpleNamespace(url=url, ws_url=url)) as peer,
    ):
        call = await peer.call()
        await gateway.logged("tools/call ok")
        gateway.signal(signal.SIGTERM)
        await asyncio.sleep(2)  # Time enough for a gateway that would give up.
        is_open.set()
        assert await peer.result(call) == more_than_sockets_hold
        assert await gateway.wait() == 0


async def test_calls_still_open_at_the_deadline_each_get_one_error(server, serving):
    async with serving("limits.drain_seconds = 0.5") as (gateway, client):
        running, (waiting, prompt) = client.call("manual"), await ask(client)
        exchange = await server.next()
        gateway.signal(signal.SIGTERM)
        [last] = await running.rest()
        assert "limits.drain_seconds; the outcome is unknown" in last["error"]["message"]
        withdrawal, last = await waiting.rest()
        assert withdrawal["params"]["requestId"] == prompt["id"]
        assert "before the client had answered" in last["error"]["message"]
        await exchange.cancelled()
        assert await gateway.wait() == 0


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_modern_call_still_open_at_the_deadline_gets_an_error_too(server, serving, is_streamed):
    async with serving("limits.drain_seconds = 0.1") as (gateway, _), ModernClient(gateway.url) as client:
        running = client.use("manual", meta=ENVELOPE | {"progressToken": 1})
        exchange = await server.next("tools/call")
        if is_streamed:
            await exchange.progress(1)
            await running.next()
        gateway.signal(signal.SIGTERM)
        [last] = await running.rest()
        assert "limits.drain_seconds; the outcome is unknown" in last["error"]["message"]
        await exchange.cancelled()
        await gateway.logged("tools/call failed")
        assert await gateway.wait() == 0


async def test_a_second_signal_ends_the_wait(server, serving):
    async with serving() as (gateway, client):
        running = client.call("manual")
        await server.next()
        gateway.signal(signal.SIGTERM)
        await gateway.logged("Draining")
        gateway.signal(signal.SIGINT)
        assert "the outcome is unknown" in (await running.error())["message"]
        assert await gateway.wait() == 0


async def test_a_call_that_waits_in_a_store_does_not_hold_up_the_stop(serving, tmp_path):
    async with serving(PATIENT, "--store", tmp_path / "sessions.db") as (gateway, client):
        waiting, _ = await ask(client)
        gateway.signal(signal.SIGTERM)
        assert await waiting.rest() == []
        assert await gateway.wait() == 0


async def test_a_child_process_server_is_stopped():
    command = sys.executable, "-c", "from gateway.cli.main import main; main()", "notes", "--stdio"
    async with eragate("serve", "--", *command) as gateway, connect(gateway.url):
        [child] = await eventually(psutil.Process(gateway.pid).children, "the child")
        gateway.signal(signal.SIGTERM)
        assert await gateway.wait() == 0
        assert not child.is_running()
