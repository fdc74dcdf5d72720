"""Whatever Alice does, Bob connects, is asked and finishes, at a gateway with config/small.toml in 1 GiB."""

import asyncio
import json
import os
import re
import socket
import sys
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
import websockets
from aiohttp import web
from yarl import URL

from tests.faults import store_faults
from tests.faults.transports import POST_HEADERS, initialize
from tests.gateway.front.harness import bearer
from tests.support import floods
from tests.support.peers import ROOT, program
from tests.support.processes import ERAGATE, server_process
from tests.support.redis import redis_server
from tests.support.scripted import CAPABILITIES, form, text, tool
from tests.support.waiting import eventually
from tests.support.wire import connect

MIB = 1 << 20
LARGEST = 9 * MIB
"""Near the `message_bytes` of small.toml. A larger message is only skimmed."""
IS_FULL_SIZE = bool(os.environ.get("CI"))
"""Otherwise the floods that take longest are cut down, and only the memory store is tried."""
STORES = ("memory", "sqlite", "redis") if IS_FULL_SIZE else ("memory",)
CHILD = [sys.executable, "-m", "tests.bench.flood_server", "--stdio"]


class FloodingServer:
    """A modern server whose tools are named for what they send. It keeps nothing of a request."""

    def __init__(self, logs):
        self.logs = logs
        self.calls = 0
        self.bodies = {
            size: json.dumps({"resultType": "complete", **text("x" * size * MIB)}).encode() for size in (2, 8)
        }

    async def serve(self, request):
        body, method = await request.read(), request.headers["Mcp-Method"]
        id = int(re.search(rb'"id":(\d+)', body)[1])
        name, early = request.headers.get("Mcp-Name"), b""
        result = {"resultType": "complete", **text("done")}
        self.calls += method == "tools/call"
        if method == "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
        elif method == "tools/list":
            result = {"tools": [tool("ask")], "ttlMs": 600_000, "cacheScope": "public"}
        elif method == "subscriptions/listen":
            accepted = json.loads(body)["params"]["notifications"]
            tag = {"io.modelcontextprotocol/subscriptionId": id}
            early = floods.event(
                "notifications/subscriptions/acknowledged", notifications=accepted, _meta=tag
            )
            early += floods.event("notifications/resources/updated", uri=floods.long_uri(), _meta=tag)
        elif name == "ask" and b'"inputResponses"' not in body:
            result = {"resultType": "input_required", "inputRequests": {"who": form()}}
        elif name == "questions":
            result = floods.round_of_questions()
        elif name == "large":
            result = self.bodies[2]
        elif name == "streamed":
            early, result = floods.log_events(1), self.bodies[8]
        elif name == "logs":
            early = floods.log_events(self.logs)
        elif name == "progress":
            token = json.loads(body)["params"]["_meta"]["progressToken"]
            early = floods.progress_events(token, 30_000 if IS_FULL_SIZE else 3000)
        elif name == "comments":
            early = floods.comments((30 if IS_FULL_SIZE else 2) * MIB)
        result = result if isinstance(result, bytes) else json.dumps(result).encode()
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if early else "application/json"
        head = b'{"jsonrpc":"2.0","id":%d,"result":' % id
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(early + b"data: " + head if early else head)
            for start in range(0, len(result), MIB // 4):
                await response.write(memoryview(result)[start : start + MIB // 4])
            await response.write(b"}\n\n")
        return response


class Alice:
    """A caller that keeps nothing of what it reads, and whose raw connections last until `leave`."""

    def __init__(self, gateway, http, path="/mcp"):
        self.gateway, self.http = gateway, http
        self.url = URL(gateway.url).with_path(path)
        self.headers = POST_HEADERS | bearer("alice")
        self._sockets = ExitStack()

    async def join(self):
        self.headers.pop("Mcp-Session-Id", None)
        async with self.http.post(self.url, json=initialize(), headers=self.headers) as response:
            self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]

    async def post(self, body, in_session=True):
        """The end of the response."""
        headers, end = self.headers if in_session else POST_HEADERS | bearer("alice"), b""
        async with self.http.post(self.url, data=chunks(body), headers=headers) as response:
            async for chunk in response.content.iter_any():
                end = (end + chunk)[-1000:]
        return end.decode(errors="replace")

    def head(self, length):
        headers = {"Host": "localhost", "Content-Length": length, **self.headers}
        return "\r\n".join(
            ["POST /mcp HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "\r\n"]
        ).encode()

    async def send_and_stall(self, *parts):
        """Send these bytes on a new connection, and read nothing."""
        loop, connection = asyncio.get_running_loop(), self._sockets.enter_context(socket.socket())
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # A small segment keeps the gateway's kernel from taking megabytes off its hands.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1200)
        await loop.sock_connect(connection, (self.url.host, self.url.port))
        with suppress(ConnectionError):
            for part in parts:
                await loop.sock_sendall(connection, part)

    async def send_on_websocket_and_stall(self, *parts):
        url, headers = self.gateway.ws_url, bearer("alice")
        connection = await websockets.connect(url, additional_headers=headers, proxy=None)
        transport = connection.transport
        self._sockets.callback(lambda: transport.is_closing() or transport.abort())
        transport.writelines(parts)
        await eventually(lambda: not transport.get_write_buffer_size(), "the gateway to read")

    def leave(self):
        self._sockets.close()


async def chunks(body):
    for start in range(0, len(body), MIB):
        yield body[start : start + MIB]


def call(name, id=1):
    return floods.request_with(b'{"name":"%b","_meta":{"progressToken":1}}' % name.encode(), id=id)


async def awkward_shapes(alice, server):
    rows = floods.call_with(floods.SHAPES["rows"](LARGEST))
    assert "done" in await alice.post(rows)
    for size in (LARGEST, 30 * MIB):
        assert "error" in await alice.post(floods.batch_of_numbers(size), in_session=False)
    assert "limits.message_bytes" in await alice.post(floods.call_with(floods.SHAPES["rows"](30 * MIB)))


async def unread_results(alice, server):
    before = server.calls
    for id in range(600):
        await alice.send_and_stall(alice.head(len(body := call("large", id))), body)
    await eventually(lambda: server.calls >= before + 200, "as many calls as limits.calls")


async def unfinished_uploads(alice, server):
    for size in (20 * MIB, LARGEST) if IS_FULL_SIZE else (LARGEST,):
        padding = b" " * size
        await asyncio.gather(*(alice.send_and_stall(alice.head(size + 1), padding) for _ in range(30)))
    assert "limits.buffer_bytes" in await alice.post(floods.call_with(floods.string(b"a", LARGEST)))


async def unfinished_websocket_messages(alice, server):
    padding = b" " * LARGEST
    for _ in range(130 if IS_FULL_SIZE else 10):
        await alice.send_on_websocket_and_stall(floods.frame_head(LARGEST + 1), padding)
    await alice.gateway.matched("Refused WebSocket.*limits.buffer_bytes")


async def results_kept_for_replay(alice, server):
    await alice.post(floods.request_with(b'{"level":"debug"}', "logging/setLevel"))
    for _ in range(130 if IS_FULL_SIZE else 24):  # The store holds 16.
        assert 'xxx"' in await alice.post(call("streamed"))
    await alice.gateway.logged("Evicted finished calls")


async def prompts_with_large_arguments(alice, server):
    body = floods.call_with(floods.string(b"a", 6 * MIB), "ask")
    for _ in range(30):  # Each prompt stays in the store after its stream is dropped.
        async with alice.http.post(alice.url, data=chunks(body), headers=alice.headers) as response:
            while b'"jsonrpc"' not in (line := await response.content.readline()):
                assert line
        if b'"error"' in line:
            assert b"limits." in line or b"maxmemory" in line
            return
    raise AssertionError("No prompt was refused")


async def sessions_without_end(alice, server):
    for icon in (4 * MIB, 200_000):
        hello = initialize()
        hello["params"]["clientInfo"]["icons"] = [{"src": "data:," + "a" * icon}]
        for _ in range(10):
            await alice.post(json.dumps(hello).encode(), in_session=False)

    async def loop():
        for _ in range(110):  # Together, past the 2,000 of small.toml.
            end = await alice.post(json.dumps(initialize()).encode(), False)
            assert '"error"' not in end or "store_bytes" in end or "maxmemory" in end

    await asyncio.gather(*(loop() for _ in range(20)))


async def floods_of_events(alice, server):
    for name in ("logs", "comments", "progress"):
        assert "done" in await alice.post(call(name))


async def broken_json_from_a_child(alice, server):
    caller, logged = Alice(alice.gateway, alice.http, "/child/mcp"), len(alice.gateway.log)
    await caller.join()
    assert "done" in await caller.post(call("broken"))
    assert sum("principal=bob" not in line for line in alice.gateway.log[logged:].splitlines()) < 100


async def long_uris_and_rounds(alice, server):
    await alice.post(floods.request_with(b'{"uri":"file:///a"}', "resources/subscribe"))
    await alice.send_and_stall(alice.head(0).replace(b"POST", b"GET"))
    await alice.send_and_stall(alice.head(len(body := call("questions"))), body)


async def silent_connections(alice, server):
    for number in range(800):
        await alice.send_and_stall(alice.head(0)[: number % 2 * 40])


async def invented_notifications(alice, server):
    for number in range(200):
        assert "-32601" in await alice.post(floods.request_with(b"{}", f"notifications/x{number}"))


INPUTS = (
    awkward_shapes,
    unfinished_uploads,
    unfinished_websocket_messages,
    results_kept_for_replay,
    floods_of_events,
    broken_json_from_a_child,
    long_uris_and_rounds,
    silent_connections,
    invented_notifications,
    unread_results,
    prompts_with_large_arguments,
    sessions_without_end,
)


@asynccontextmanager
async def bob_thinks(url):
    """Bob is asked before the block, and answers after it."""
    async with connect(url, headers=bearer("bob")) as bob:
        asking = bob.call("ask", {"words": "b" * 100_000})
        prompt = await asking.next("elicitation/create")
        yield
        assert (await bob.accept(prompt, name="Bob")).status == 202
        assert await asking.result() == text("done")
        assert len((await bob.call("large").result())["content"][0]["text"]) == 2 * MIB
        assert (await bob.delete()).status == 200


async def bob_visits(url):
    async with bob_thinks(url):
        pass


async def answer_to_a_full_redis(url, redis):
    async with connect(url, headers=bearer("alice")) as alice:
        asking = alice.call("ask")
        prompt = await asking.next("elicitation/create")
        await redis.command("CONFIG SET", "maxmemory", 1)
        await alice.accept(prompt, name="Alice")
        assert (await asking.rest())[-1]["error"]["message"].endswith("the call was not run")
        await redis.command("CONFIG SET", "maxmemory", "128mb")


async def bob_outlasts_faults_of_the_store(gateway, store, redis):
    """These hit everybody, so Bob finishes once each has lifted."""
    if redis:
        faults = store_faults.too_few_replicas(redis), store_faults.demotion(redis)
        async with bob_thinks(gateway.url):
            await answer_to_a_full_redis(gateway.url, redis)
    else:
        faults = store_faults.full_disk(gateway.pid), store_faults.damaged_page(store)
    for fault in faults:
        async with bob_thinks(gateway.url):
            await store_faults.assert_unready_during(fault, gateway.url, bearer("alice"))


async def bob_outlasts_a_lack_of_descriptors(alice):
    async with bob_thinks(alice.gateway.url):
        for _ in range(200):
            await alice.send_and_stall()
        await alice.gateway.logged("raise `ulimit -n` or LimitNOFILE (128)")
        alice.leave()
        descriptors = Path(f"/proc/{alice.gateway.pid}/fd")
        await eventually(lambda: len(os.listdir(descriptors)) < 64, "Alice's connections to be closed")


@asynccontextmanager
async def small_gateway(folder, server_url, store, descriptors=4096):
    settings = (ROOT / "config/small.toml").read_text().replace("http://127.0.0.1:9000/mcp", server_url)
    settings += '[auth]\nmode = "tokens"\ntokens_env = { alice = "ALICE", bob = "BOB" }\n'
    settings += f"[servers.child.upstreams.main]\nshared_state = true\ncommand = {json.dumps(CHILD)}\n"
    (folder / "small.toml").write_text(settings + '[log]\nlevel = "info"\n')
    limited = program("prlimit"), f"--data={1024 * MIB}", "--cpu=120", f"--nofile={descriptors}"
    command = ERAGATE, "serve", "--config", folder / "small.toml", "--listen", "127.0.0.1:0"
    command += "--listen-ws", "127.0.0.1:0", *(("--store", store) if store else ())
    tokens = {"ALICE": "alice", "BOB": "bob"}
    async with server_process(*limited, *command, env=tokens) as process:
        await process.logged("listening on ws")
        try:
            yield process
            assert "Traceback" not in process.log and "MemoryError" not in process.log
        finally:
            process.log = "\n".join(re.findall(r".* (?:warning|error) .*", process.log)[-20:])
            with suppress(FileNotFoundError, ProcessLookupError):  # It may have run out of memory.
                print(*re.findall(r"VmHWM.*", Path(f"/proc/{process.pid}/status").read_text()))
                process.signal(9)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", STORES)
async def test_bob_is_served_beside_each_flood_of_alices(kind, tmp_path):
    logs = 30_000 if kind == "memory" else 3000  # A shared store takes a round trip for each.
    server, app = FloodingServer(logs), web.Application(client_max_size=1 << 28)
    app.router.add_post("/mcp", server.serve)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    async with AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        server_url, store, redis = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp", None, None
        if kind == "sqlite":
            store = tmp_path / "store.db"
        elif kind == "redis":
            redis = await stack.enter_async_context(redis_server("--maxmemory", "128mb", persistent=False))
            store = redis.url
        http = await stack.enter_async_context(aiohttp.ClientSession())

        async with small_gateway(tmp_path, server_url, store) as gateway:
            if store:
                await bob_outlasts_faults_of_the_store(gateway, store, redis)
            alice = Alice(gateway, http)
            stack.callback(alice.leave)
            for flood in INPUTS:
                await alice.join()
                print(flood.__name__)
                flooding = asyncio.create_task(flood(alice, server))
                stack.callback(flooding.cancel)
                while not flooding.done():
                    await bob_visits(gateway.url)
                    await asyncio.wait([flooding], timeout=0.2)
                await flooding
                await bob_visits(gateway.url)
                alice.leave()
        async with small_gateway(tmp_path, server_url, store, descriptors=128) as restarted:
            alice = Alice(restarted, http)
            stack.callback(alice.leave)
            await bob_outlasts_a_lack_of_descriptors(alice)
            await bob_visits(restarted.url)
