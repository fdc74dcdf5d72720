"""What each of two callers sees when a limit runs short."""

import asyncio
import re
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
from yarl import URL

from tests.faults.deployment import Server, ask, replicas, settings_file
from tests.faults.transports import initialize, joined
from tests.gateway.front.harness import ModernClient, bearer
from tests.support.peers import program
from tests.support.processes import ERAGATE, server_process
from tests.support.redis import redis_server
from tests.support.scripted import text
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

TOKENS = 'auth = { mode = "tokens", tokens_env = { alice = "ALICE", bob = "BOB" } }\n'
ALICE, BOB = bearer("alice"), bearer("bob")


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
def serving(tmp_path, server):
    @asynccontextmanager
    async def serving(limits, kind="memory", count=1, more=TOKENS):
        async with AsyncExitStack() as stack:
            arguments = ["--config", settings_file(tmp_path, server, f"{more}limits = {{ {limits} }}")]
            if kind == "sqlite":
                arguments += ["--store", tmp_path / "store.db"]
            elif kind == "redis":
                arguments += [
                    "--store",
                    (await stack.enter_async_context(redis_server(persistent=False))).url,
                ]
            secrets = {"ALICE": "alice", "BOB": "bob"}
            yield await stack.enter_async_context(replicas(count, *arguments, env=secrets))

    return serving


async def status_of(client):
    return (await client.request("ping")).status


async def has_ended(client):
    return await status_of(client) == 404


@pytest.mark.parametrize("kind", ["memory", "sqlite", "redis"])
async def test_the_oldest_idle_session_gives_way_and_a_busy_one_does_not(serving, server, kind):
    async with serving("sessions = 4", kind) as [gateway], AsyncExitStack() as stack:
        asked, running, idle, newest = [
            await stack.enter_async_context(connect(gateway.url, headers=ALICE)) for _ in range(4)
        ]
        waiting, prompt = await ask(asked)
        call, request = running.call("manual"), await server.next("tools/call")
        async with connect(gateway.url, headers=BOB):
            assert [await status_of(each) for each in (idle, newest)] == [404, 200]
        await asked.accept(prompt, name="Ada")
        request.result(text("done"))
        assert [await waiting.result(), await call.result()] == [text("once"), text("done")]


@pytest.mark.parametrize("kind", ["memory", "sqlite", "redis"])
async def test_a_client_that_reconnects_without_delete_locks_out_neither_itself_nor_another(serving, kind):
    async with serving("sessions = 4", kind) as [gateway], connect(gateway.url, headers=BOB) as earlier:
        for _ in range(20):
            async with Client(gateway.url, headers=ALICE) as looping:
                assert await looping.post(initialize()).result()
        async with connect(gateway.url, headers=ALICE) as alice, connect(gateway.url, headers=BOB) as later:
            for client in (earlier, alice, later):
                assert await client.call("plain", {"key": "k"}).result() == text("k")
        await gateway.process.logged("Evicted idle sessions of user 'alice'")


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_a_call_that_only_its_own_replica_knows_of_outlasts_the_eviction_of_its_session(
    serving, server, kind
):
    async with (
        serving("sessions = 2", kind, count=2) as [first, second],
        connect(first.url, headers=ALICE) as alice,
        connect(first.url, headers=ALICE),
    ):
        call = alice.call("manual", headers={"Accept": "application/json"})
        request = await server.next("tools/call")
        async with connect(second.url, headers=BOB):
            await eventually(lambda: has_ended(alice), "the first replica to hear of the eviction")
        request.result(text("done"))
        assert await call.result() == text("done")


async def test_a_caller_who_has_all_the_calls_is_refused_and_another_is_not(serving, server):
    async with serving("calls = 8") as [gateway], AsyncExitStack() as stack:
        legacy = [await stack.enter_async_context(connect(gateway.url, headers=who)) for who in (ALICE, BOB)]
        modern = [
            await stack.enter_async_context(ModernClient(gateway.url, headers=who)) for who in (ALICE, BOB)
        ]
        for alice, bob in (each.call for each in legacy), (each.use for each in modern):
            for _ in range(8):
                alice("manual")
                await server.next("tools/call")
            assert "limits.calls (8)" in (await alice("manual").error())["message"]
            call = bob("manual")
            (await server.next("tools/call")).result(text("done"))
            assert (await call.result())["content"] == text("done")["content"]


async def test_a_caller_who_has_all_the_connections_is_refused_and_another_is_not(serving):
    async with serving("connections = 16") as [gateway], connect(gateway.url, headers=ALICE) as alice:
        streams = [await alice.get() for _ in range(17)]
        assert streams[-1].status == 503
        assert "limits.connections (16)" in (await streams[-1].error())["message"]
        async with connect(gateway.url, headers=BOB) as bob:
            assert await bob.call("plain", {"key": "k"}).result() == text("k")


async def test_a_caller_who_has_all_the_connections_can_still_answer_cancel_and_delete(serving, server):
    async with serving("connections = 8") as [gateway], connect(gateway.url, headers=ALICE) as alice:
        waiting, prompt = await ask(alice)
        running, exchange = alice.call("manual"), await server.next("tools/call")

        async def take_the_rest():
            while (await alice.get()).status == 200:
                pass
            assert "limits.connections (8)" in (await alice.call("plain").error())["message"]

        await take_the_rest()
        assert (await alice.accept(prompt, name="Ada")).status == 202
        assert await waiting.result() == text("once")
        await take_the_rest()
        assert (await alice.notify("notifications/cancelled", {"requestId": running.id})).status == 202
        await exchange.cancelled()
        await take_the_rest()
        assert (await alice.delete()).status == 200


async def test_a_callers_idle_connections_do_not_lock_it_out(serving):
    async with serving("connections = 4") as [gateway], AsyncExitStack() as stack:
        for _ in range(12):
            alice = await stack.enter_async_context(connect(gateway.url, headers=ALICE))
            assert await status_of(alice) == 200


async def test_a_caller_who_has_all_the_bytes_can_still_give_a_large_answer(serving, server):
    pad = "x" * 95_000
    async with (
        serving("message_bytes = 200_000, buffer_bytes = 400_000") as [gateway],
        connect(gateway.url, headers=ALICE) as alice,
    ):
        waiting, prompt = await ask(alice)
        for _ in range(2):
            alice.call("manual", {"pad": pad})
            await server.next("tools/call")
        assert "limits.buffer_bytes" in (await alice.call("plain", {"pad": pad}).error())["message"]
        assert (await alice.accept(prompt, name=pad)).status == 202
        assert await waiting.result() == text("once")


async def test_over_the_rate_a_model_reads_how_long_to_wait_in_both_eras(serving, server):
    async with (
        serving("calls_per_minute = 1") as [gateway],
        connect(gateway.url, headers=ALICE) as alice,
        ModernClient(gateway.url, headers=ALICE) as modern,
        connect(gateway.url, headers=BOB) as bob,
    ):
        assert await alice.call("plain", {"key": "a"}).result() == text("a")
        for refused in alice.call("plain", {"key": "a"}), modern.use("plain"):
            result = await refused.result()
            assert result["isError"] and " s and try again" in result["content"][0]["text"]
        listing = await modern.ask("tools/list")
        assert listing.status == 429 and 0 < int(listing.headers["Retry-After"]) <= 60
        assert await status_of(alice) == 200
        assert await bob.call("plain", {"key": "b"}).result() == text("b")
        assert server.effects == {"a": 1, "b": 1}


async def test_invented_tokens_earn_no_share_and_another_address_does(serving):
    def visitor(token, address):
        return bearer(token) | {"X-Forwarded-For": address}

    proxied = 'http.trusted_proxies = ["127.0.0.1"]\n'
    async with serving("sessions = 4", more=proxied) as [gateway], AsyncExitStack() as stack:
        other, *invented = [
            await stack.enter_async_context(connect(gateway.url, headers=visitor(number, address)))
            for number, address in enumerate(["192.0.2.2", *["192.0.2.1"] * 5])
        ]
        assert [await status_of(each) for each in invented] == [404, 404, 200, 200, 200]
        assert await status_of(other) == 200


async def test_results_past_the_budget_wait_their_turn_and_all_arrive(serving, server):
    large = text("x" * 900_000)
    async with (
        serving("message_bytes = 1_000_000, buffer_bytes = 1") as [gateway],
        connect(gateway.url, headers=ALICE) as alice,
    ):
        calls = [alice.call("manual") for _ in range(20)]
        for number, request in enumerate([await server.next("tools/call") for _ in calls]):
            if number % 2:
                await request.write()
            request.result(large)
        assert [await call.result() == large for call in calls] == [True] * 20
        # Nothing is left in the budget, so the largest message still fits.
        assert await alice.call("plain", {"key": "k", **large}).result() == text("k")


async def test_the_log_names_the_limit_when_descriptors_run_out():
    command = program("prlimit"), "--nofile=64", ERAGATE, "serve", "--listen", "127.0.0.1:0"
    async with server_process(*command) as gateway, AsyncExitStack() as stack:
        for _ in range(70):
            _, writer = await asyncio.open_connection("127.0.0.1", URL(gateway.url).port)
            stack.callback(writer.close)
        await gateway.logged("raise `ulimit -n` or LimitNOFILE (64)")


async def test_in_forward_mode_a_token_that_the_server_proves_earns_a_share(serving, server):
    discovery = server.answers["server/discover"]

    def guarded(exchange):
        is_known = exchange.headers.get("Authorization") in ("Bearer alice", "Bearer bob")
        exchange.result(discovery) if is_known else exchange.http(401, headers={"WWW-Authenticate": "Bearer"})

    async def is_served(client):
        return "result" in await client.call("plain", {"key": "k"}).next()

    server.answers["server/discover"] = guarded
    async with (
        serving("calls = 8", more="") as [gateway],
        connect(gateway.url, headers=ALICE) as alice,
        connect(gateway.url, headers=BOB) as bob,
    ):
        while await is_served(alice):
            alice.call("manual")
            await server.next("tools/call")
        await eventually(lambda: is_served(bob), "Bob to get a share of his own")


LARGE = text("x" * 8_000_000)
"""More than a connection's buffers take from a client that does not read."""
TIGHT = "message_bytes = 9_000_000, buffer_bytes = 45_000_000, client_seconds = 600"


def with_small_buffer(address):
    """The system may otherwise grow a socket's buffer until it takes a whole result."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    return made


@asynccontextmanager
async def leaving_results_unread(gateway, server, kind):
    """Bob asks for eight large results, which is more than the budget, and reads none."""
    posts = []
    async with AsyncExitStack() as stack:
        if kind in ("http+sse", "websocket"):
            gateway.ws_url = re.search(r"ws://\S+", gateway.process.log)[0]
            for _ in range(8):
                bob = await stack.enter_async_context(joined(kind, gateway, BOB))
                bob.transport.pause_reading()
                await bob.call("manual")
        else:
            bob = await stack.enter_async_context(connect(gateway.url, headers=BOB))
            connector = aiohttp.TCPConnector(socket_factory=with_small_buffer)
            http = aiohttp.ClientSession(
                connector=connector, headers=BOB | {"Mcp-Session-Id": bob.session_id}
            )
            await stack.enter_async_context(http)
            for id in range(8):
                params = {"name": "manual", "_meta": {"progressToken": id}}
                message = {"jsonrpc": "2.0", "id": f"unread {id}", "method": "tools/call", "params": params}
                posting = http.post(gateway.url, json=message, headers={"Accept": kind})
                posts.append(asyncio.ensure_future(posting))
                stack.callback(posts[-1].cancel)
        exchanges = [await server.next("tools/call") for _ in range(8)]
        if kind == "text/event-stream":
            for exchange in exchanges:
                await exchange.progress(1)
            await asyncio.gather(*posts)
        for exchange in exchanges:
            exchange.result(LARGE)
        await gateway.process.logged("most of them for user 'bob'. Paused reading replies from a server")
        yield


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream", "http+sse", "websocket"])
async def test_a_caller_who_leaves_results_unread_does_not_keep_out_another(serving, server, kind):
    async with (
        serving(TIGHT, more=f'listen_ws = "127.0.0.1:0"\n{TOKENS}') as [gateway],
        connect(gateway.url, headers=ALICE) as alice,
    ):
        await gateway.process.logged("listening on ws")
        async with leaving_results_unread(gateway, server, kind):
            assert await alice.call("plain", {"key": "k", "pad": "x" * 500_000}).result() == text("k")
            for _ in range(2):
                call = alice.call("manual")
                (await server.next("tools/call")).result(LARGE)
                assert await call.result() == LARGE
            assert "Cut off" not in gateway.process.log
