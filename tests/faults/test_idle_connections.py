"""A connection that waits for its next request holds no message, whether a client's or one to a server."""

import gc
import tracemalloc
from types import SimpleNamespace

import pytest
import websockets.client

from tests.bench.arms import server as bench_server
from tests.bench.clients import ModernClient, connections
from tests.faults.transports import gateway_with, joined, on_sockets
from tests.support.peers import ROOT
from tests.support.waiting import eventually

MIB = 1 << 20
CLIENT = (str(ROOT / "tests"), websockets.client.__file__)
CALLS = {"result": ("read", {"mib": 1}), "request": ("echo", {"text": "a", "pad": "x" * 900_000})}


@pytest.fixture
async def server():
    """It runs in a process of its own, so that what it keeps is not traced."""
    async with bench_server() as url:
        yield SimpleNamespace(url=url)


@pytest.fixture
def tracing():
    """The collector is off: it counts no bytes, so a message in a cycle could stay for long."""
    gc.disable()
    yield lambda: tracemalloc.start(12)
    tracemalloc.stop()
    gc.enable()


def large_blocks():
    """Where the gateway made each large block that it still has. The test's own client keeps some too."""
    return [
        trace.traceback.format()
        for trace in tracemalloc.take_snapshot().traces
        if trace.size > MIB // 2 and not any(frame.filename.startswith(CLIENT) for frame in trace.traceback)
    ]


async def assert_freed():
    try:
        await eventually(lambda: not large_blocks(), "the message to be freed")
    finally:
        print(*large_blocks(), sep="\n")


@on_sockets
@pytest.mark.parametrize("large", CALLS)
async def test_an_idle_legacy_connection_holds_no_message(transport, large, server, tracing):
    name, arguments = CALLS[large]
    async with gateway_with(server) as gateway, joined(transport, gateway) as peer:
        await peer.result(await peer.call("echo", text="a"))
        tracing()
        assert (await peer.result(await peer.call(name, **arguments)))["content"]
        await assert_freed()


@pytest.mark.parametrize("large", CALLS)
async def test_an_idle_modern_connection_holds_no_message(large, server, tracing):
    async with gateway_with(server) as gateway, connections() as http:
        client = ModernClient(http, gateway.url)
        await client.request("tools/call", {"name": "echo", "arguments": {"text": "a"}})
        tracing()
        name, arguments = CALLS[large]
        assert (await client.request("tools/call", {"name": name, "arguments": arguments}))["content"]
        await assert_freed()
