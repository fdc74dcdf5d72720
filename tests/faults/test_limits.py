"""Limits as a client meets them: what is ordinary passes, and past one the session lives on.

The limits on rounds, a person's time, tasks and subscriptions are tested with those, in tests/adapters.
"""

import json
import sys

import aiohttp
import pytest
import websockets

from tests.faults.transports import everywhere, gateway_with, joined, on_sockets, over, session
from tests.gateway.front.harness import ModernClient
from tests.support import floods
from tests.support.scripted import ScriptedServer, form, sampling, text
from tests.support.waiting import eventually
from tests.support.wire import connect

FIVE_MB = 'Zoë says "[{\\}]"\n' * 280_000
ECHO = """
import json, sys
for request in map(json.loads, sys.stdin):
    content = [{"type": "text", "text": request["params"].get("arguments", {}).get("words", "")}]
    result = {"supportedVersions": ["2026-07-28"], "capabilities": {}, "tools": []}
    result = {"content": content} if request["method"] == "tools/call" else result
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture
async def server():
    async with ScriptedServer(capabilities={"tools": {}}) as server:
        yield server


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@everywhere
async def test_five_megabytes_pass_as_arguments_question_answer_and_result(transport, server):
    async with session(transport, server) as peer:
        call = await peer.call(words=FIVE_MB)
        (await server.next("tools/call")).input_required({"sum": sampling(FIVE_MB)})
        prompt = await peer.prompt()
        [content] = text(FIVE_MB)["content"]
        await peer.answer(prompt, role="assistant", model="m", content=content)
        retry = await server.next("tools/call")
        retry.result(text(FIVE_MB))
        crossed = {
            retry.params["arguments"]["words"],
            prompt["params"]["messages"][0]["content"]["text"],
            retry.params["inputResponses"]["sum"]["content"]["text"],
            (await peer.result(call))["content"][0]["text"],
        }
        assert [each == FIVE_MB for each in crossed] == [True]


async def test_five_megabytes_pass_to_a_child_and_back_in_both_eras():
    async with (
        gateway_with([sys.executable, "-c", ECHO]) as gateway,
        connect(gateway.url) as legacy,
        ModernClient(gateway.url) as modern,
    ):
        params = {"name": "echo", "arguments": {"words": FIVE_MB}}
        calls = legacy.request("tools/call", params), modern.ask("tools/call", params)
        assert [(await call.result())["content"][0]["text"] == FIVE_MB for call in calls] == [True, True]


@everywhere
async def test_a_message_too_large_or_too_deep_fails_only_its_own_call(transport, server):
    async with session(transport, server, message_bytes=100_000, nesting=16) as peer:
        bystander, its_request = await peer.call(), await server.next("tools/call")
        for excess, setting in (
            ("x" * 300_000, "limits.message_bytes (100000)"),
            (nested(16), "limits.nesting (16)"),
        ):
            assert setting in await peer.refusal(await peer.call(value=excess))
            assert not server.waiting

            call = await peer.call()
            (await server.next("tools/call")).input_required({"who": form()})
            await peer.answer(await peer.prompt(), action="accept", content={"name": excess})
            assert setting in (await peer.result(call))["content"][0]["text"]

        for is_streamed in (False, True):
            call, request = await peer.call(), await server.next("tools/call")
            if is_streamed:
                await request.write()
            request.result(text("x" * 100_000))
            assert "server's message is larger than limits.message_bytes" in await peer.refusal(call)

        its_request.result(text("x" * 99_000))
        assert await peer.result(bystander) == text("x" * 99_000)
        assert await peer.is_alive()


async def test_a_modern_client_gets_real_statuses(server):
    async with (
        gateway_with(server, message_bytes=100_000, nesting=16) as gateway,
        ModernClient(gateway.url) as client,
    ):
        for excess, status, setting in ("x" * 300_000, 413, "message_bytes"), (nested(16), 400, "nesting"):
            reply = await client.ask("tools/call", {"name": "work", "arguments": {"value": excess}})
            assert (reply.status, f"limits.{setting}" in (await reply.error())["message"]) == (status, True)
            # Without an id, the official Python client shows only "Server returned an error response".
            assert json.loads(reply.body)["id"] == reply.sent[0]["id"]


async def test_a_websocket_frame_far_past_the_limit_is_not_read(server):
    async with (
        gateway_with(server, message_bytes=1000) as gateway,
        websockets.connect(gateway.ws_url, proxy=None) as socket,
    ):
        socket.transport.write(floods.frame_head(2 << 20))
        with pytest.raises(websockets.ConnectionClosedError, match="1009"):
            await socket.recv()


@pytest.mark.parametrize(
    "unfinished",
    [
        floods.frame_head(900_000) + b" " * 800_000,
        floods.frame_head(0, 0x01) + floods.frame_head(0, 0) * 4000,
    ],
    ids=["one frame", "empty fragments"],
)
async def test_unfinished_websocket_messages_count_in_the_budget_until_their_clients_leave(
    unfinished, server, caplog
):
    ping = floods.request_with(b"{}", "ping").ljust(250_000).decode()
    async with gateway_with(server, message_bytes=250_000, buffer_bytes=1_000_000) as gateway:
        sockets = [await websockets.connect(gateway.ws_url, proxy=None) for _ in range(2)]
        for socket in sockets:
            socket.transport.write(unfinished)
        refused, *_ = await eventually(lambda: [each for each in sockets if each.close_code], "a refusal")
        assert (refused.close_code, "limits.buffer_bytes" in refused.close_reason) == (1013, True)
        assert "Refused WebSocket" in caplog.text
        assert not [record for record in caplog.records if record.exc_info]
        for socket in sockets:
            socket.transport.abort()
        async with websockets.connect(gateway.ws_url, proxy=None) as socket:
            for _ in range(8):
                await socket.send(ping)
                assert '"result"' in await socket.recv()


async def test_websockets_and_http_share_the_limit_on_connections(server):
    async with (
        gateway_with(server, connections=1) as gateway,
        websockets.connect(gateway.ws_url, proxy=None),
    ):
        with pytest.raises(websockets.InvalidStatus, match="503") as refusal:
            await websockets.connect(gateway.ws_url, proxy=None)
        assert b"limits.connections (1)" in refusal.value.response.body
        async with aiohttp.ClientSession() as http, http.post(gateway.url, json={}) as refused:
            assert refused.status == 503 and "limits.connections (1)" in await refused.text()


async def test_a_websocket_client_that_pings_and_reads_nothing_is_cut_off(server, caplog):
    async with gateway_with(server) as gateway, websockets.connect(gateway.ws_url, proxy=None) as socket:
        socket.transport.pause_reading()

        def is_cut_off():
            socket.transport.write((floods.frame_head(125, 0x89) + b" " * 125) * 2000)
            return "sends pings and reads nothing" in caplog.text

        await eventually(is_cut_off, "the client to be cut off")
        socket.transport.abort()


@everywhere
async def test_a_session_with_too_many_calls_is_refused_until_one_ends(transport, server):
    async with session(transport, server, session_calls=2) as peer:
        await peer.call()
        (await server.next("tools/call")).input_required({"who": form()})
        await peer.prompt()
        running, request = await peer.call(), await server.next("tools/call")
        assert "limits.session_calls (2)" in await peer.refusal(await peer.call())
        assert await peer.is_alive()
        request.result(text("done"))
        assert await peer.result(running) == text("done")
        assert "result" in await peer.ask("tools/list")


@on_sockets
async def test_the_limit_on_calls_counts_every_transport(transport, server):
    async with (
        gateway_with(server, calls=1) as gateway,
        connect(gateway.url) as other,
        joined(transport, gateway) as peer,
    ):
        other.call("work")
        request = await server.next("tools/call")
        assert "limits.calls (1)" in await peer.refusal(await peer.call())

        assert (await other.delete()).status == 200
        await request.cancelled()
        assert "result" in await peer.ask("tools/list")
        assert await peer.is_alive()


@pytest.mark.parametrize("transport", ["http+sse", "websocket"])
async def test_the_limit_on_sessions_counts_those_that_last_as_long_as_a_connection(transport, server):
    async with (
        gateway_with(server, sessions=2) as gateway,
        joined("http+sse", gateway) as peer,
        over(transport, gateway) as late,
    ):
        async with joined("websocket", gateway):
            assert "limits.sessions (2)" in (await late.initialize())["error"]["message"]
        await eventually(lambda: gateway.core.adapter.count_sessions() == 1, "the session to end")
        assert "result" in await late.initialize()
        assert await peer.is_alive() and await late.is_alive()


async def test_a_silent_or_endless_call_is_ended_and_cancelled_at_the_server(server):
    for setting in ("server_seconds", "call_seconds"):
        async with session("websocket", server, **{setting: 0.7}) as peer:
            call, request = await peer.call(), await server.next("tools/call")
            refusal = await peer.refusal(call)
            assert f"limits.{setting}" in refusal and refusal.endswith("the outcome is unknown")
            await request.cancelled()
            assert await peer.is_alive()


async def test_too_many_streams_or_too_long_a_batch_is_refused(server):
    async with gateway_with(server, session_calls=2) as gateway, connect(gateway.url, "2025-03-26") as client:
        streams = [await client.get() for _ in range(3)]
        batch = await client.post([{"jsonrpc": "2.0", "id": id, "method": "ping"} for id in range(3)])
        assert [reply.status for reply in (*streams, batch)] == [200, 200, 429, 400]
        for refused in (streams[-1], batch):
            assert "limits.session_calls (2)" in (await refused.error())["message"]
        assert await client.request("ping").result() == {}


async def test_a_full_store_fails_the_call_that_would_wait_in_it_and_no_other(server):
    async with session("streamable-http", server, store_bytes=100_000) as peer:
        large = await peer.call(words="x" * 200_000)
        (await server.next("tools/call")).input_required({"who": form()})
        assert "limits.store_bytes" in await peer.refusal(large)

        small = await peer.call()
        (await server.next("tools/call")).input_required({"who": form()})
        await peer.answer(await peer.prompt(), action="decline")
        (await server.next("tools/call")).result(text("x" * 200_000))
        assert await peer.result(small) == text("x" * 200_000)
        assert await peer.is_alive()
