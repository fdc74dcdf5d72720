"""A stopping gateway must not close a connection on which a proxy may just have sent a POST.

A proxy cannot repeat that POST. It answers 502, which ends the session of an official 1.x client.
"""

import asyncio
import signal
import socket
from contextlib import ExitStack
from time import monotonic

import aiohttp
import pytest
from aiohttp import web

from gateway.front.connections import listen
from gateway.settings.models import Address
from tests.faults.deployment import Server, replicas, settings_file, until_readiness
from tests.support.scripted import text
from tests.support.waiting import eventually, expecting
from tests.support.wire import connect

KEEP_ALIVE_SECONDS = 0.25
LULL_SECONDS = 1
"""How long a draining replica leaves its idle connections open (docs/production.md)."""


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
async def gateway(server, tmp_path):
    config = settings_file(tmp_path, server, f"http.keep_alive_seconds = {KEEP_ALIVE_SECONDS}")
    async with replicas(1, "--config", config, "--store", tmp_path / "sessions.db") as [replica]:
        yield replica.process


async def test_a_stream_that_lasts_until_the_exit_leaves_no_connection_to_reuse(gateway):
    async with connect(gateway.url) as client:
        stream = await client.get()
        gateway.signal(signal.SIGTERM)
        assert await stream.rest() == []
        assert (stream.status, stream.headers.get("Connection")) == (200, "close")


async def test_the_connection_of_the_last_call_stays_open_for_a_lull_after_its_answer(server, gateway):
    async with connect(gateway.url) as client:
        client.call("manual")
        holding_the_port_open = await server.next()
        gateway.signal(signal.SIGTERM)
        await until_readiness(gateway.url, 503)
        last_call, running = client.call("manual", meta={"progressToken": "p"}), await server.next()
        await running.progress(1)
        await last_call.next("notifications/progress")
        assert "Connection" not in last_call.headers
        holding_the_port_open.result(text("done"))
        with pytest.raises(aiohttp.ClientError):
            await until_readiness(gateway.url, None)

        # The call outlasts a lull that is counted from the newest request.
        beats = last_call.body.count(b"keep-alive") + LULL_SECONDS / KEEP_ALIVE_SECONDS + 1
        await eventually(lambda: last_call.body.count(b"keep-alive") >= beats, "keep-alives")
        answered = monotonic()
        running.result(text("done"))
        assert await last_call.result() == text("done")
        assert await gateway.wait() == 0
        assert monotonic() - answered >= LULL_SECONDS


async def test_requests_that_wait_to_be_accepted_as_the_port_closes_are_served():
    async def accept(request):
        return web.Response(status=202)

    (app := web.Application()).router.add_post("/", accept)
    listener = await listen(app, Address("127.0.0.1", 0), "listen", None)
    try:
        with ExitStack() as stack:
            # Blocking calls give the loop no turn, so these stay in the kernel's queue.
            queued = [stack.enter_context(socket.create_connection(listener.address)) for _ in range(3)]
            for connection in queued:
                connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")
                connection.setblocking(False)
            await listener.stop_accepting()
            async with expecting("the responses"):
                for connection in queued:
                    assert b" 202 " in await asyncio.get_running_loop().sock_recv(connection, 1024)
    finally:
        await listener.close()
