"""Clients that stop reading. What they cost is counted in the messages that the gateway goes on taking."""

import asyncio
from itertools import count

import aiohttp
import pytest

from tests.faults.transports import (
    TRANSPORTS,
    everywhere,
    gateway_with,
    http_client,
    joined,
    on_sockets,
    request,
    session,
)
from tests.gateway.front.harness import ENVELOPE
from tests.support.scripted import ScriptedServer, form, text
from tests.support.waiting import eventually, expecting
from tests.support.wire import Client, connect

BULK = "x" * (1 << 18)
MORE_THAN_SOCKETS_HOLD = 400
STILL_SECONDS = 0.3
UPDATED = "notifications/resources/updated"


@pytest.fixture
async def server():
    async with ScriptedServer(
        answers={"subscriptions/listen": lambda listen: listen.acknowledge()}
    ) as server:
        yield server


async def until_blocked(send):
    """Send until the other side takes no more. Gives the number of messages, and the sending of the last."""
    for number in range(1, MORE_THAN_SOCKETS_HOLD):
        sending = asyncio.create_task(send(number))
        if not (await asyncio.wait([sending], timeout=STILL_SECONDS))[0]:
            return number, sending
        sending.result()
    raise AssertionError("The gateway buffers whatever it is sent")


async def stalled_call(peer, server):
    call = await peer.start("tools/call", name="work", _meta={"progressToken": "p"})
    exchange = await server.next("tools/call")
    peer.reading.clear()
    return call, exchange


def progress_of(messages):
    return [m["params"]["progress"] for m in messages if m.get("method") == "notifications/progress"]


@everywhere
async def test_a_stalled_reader_holds_back_its_server_and_then_misses_nothing(transport, server):
    async with session(transport, server) as peer:
        call, exchange = await stalled_call(peer, server)
        sent, last = await until_blocked(lambda number: exchange.progress(number, message=BULK))
        peer.reading.set()
        await last
        exchange.result(text("done"))
        assert await peer.result(call) == text("done")
        assert progress_of(peer.messages) == list(range(1, sent + 1))


@on_sockets
async def test_a_stalled_reader_delays_no_one_else(transport, server):
    async with gateway_with(server) as gateway, joined(transport, gateway) as peer:
        _, exchange = await stalled_call(peer, server)
        _, last = await until_blocked(lambda number: exchange.progress(number, message=BULK))
        async with joined(transport, gateway) as other:
            call = await other.call()
            (await server.next("tools/call")).result(text(BULK))
            assert await other.result(call) == text(BULK)
        last.cancel()
        peer.reading.set()


@on_sockets
async def test_cancelling_a_stalled_call_costs_its_neighbour_nothing(transport, server):
    async with session(transport, server) as peer:
        other = await peer.start("tools/call", name="work", _meta={"progressToken": "n"})
        neighbour = await server.next("tools/call")
        call, exchange = await stalled_call(peer, server)
        _, last = await until_blocked(lambda number: exchange.progress(number, message=BULK))
        last.cancel()
        _, last = await until_blocked(lambda number: neighbour.progress(number, message=BULK))
        last.cancel()
        await peer.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": call}}
        )
        await exchange.cancelled()
        neighbour.result(text("done"))
        peer.reading.set()
        assert await peer.result(other) == text("done")
        assert await peer.is_alive()


@pytest.mark.parametrize("is_asking", [False, True])
async def test_a_stalled_stream_ends_even_if_its_cancellation_hung_up(is_asking, server):
    async with gateway_with(server) as gateway, joined("streamable-http", gateway) as peer:
        calls, front = gateway.core.adapter.runtime.calls, gateway.front
        id, exchange = await stalled_call(peer, server)
        await exchange.progress(1)
        if is_asking:
            exchange.input_required({"a": form(BULK * 100)})
        else:
            await exchange.progress(2, message=BULK * 100)
        await eventually(lambda: any(c._record and c._record.events == 2 for c in calls), "two events")
        async with Client(gateway.url, headers=peer.headers) as client:
            client.notify("notifications/cancelled", {"requestId": id})
            await eventually(lambda: not calls, "the call to end")
        await eventually(lambda: front.posts_begun - front.posts_ended <= 1, "the cancellation to be dropped")
        peer.reading.set()
        await eventually(lambda: front.posts_begun == front.posts_ended, "the stream to end")


@pytest.mark.parametrize("transport", TRANSPORTS[1:3])
async def test_a_connection_that_stays_stalled_is_cut_and_its_call_cancelled(transport, server, caplog):
    async with gateway_with(server, client_seconds=0.3) as gateway, joined(transport, gateway) as peer:
        _, exchange = await stalled_call(peer, server)
        async with expecting("the call to be cancelled"):
            for number in count(1):
                await exchange.progress(number, message=BULK)
                await asyncio.sleep(0)  # A write that finds room gives the gateway no turn.
                if exchange.closed.is_set():
                    break
        assert "limits.client_seconds" in caplog.text
        assert len(gateway.core.adapter.sessions) == 0
        peer.reading.set()


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_large_result_is_not_held_for_a_client_that_never_takes_it(era, server, caplog):
    server.answers["tools/call"] = text(BULK * 100)
    async with gateway_with(server, client_seconds=0.3) as gateway, connect(gateway.url) as client:
        params, headers = (
            {"name": "work"},
            {"Accept": "application/json", "Mcp-Session-Id": client.session_id},
        )
        if era == "modern":
            params["_meta"] = ENVELOPE
            headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "work"}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        async with http_client() as http, http.post(gateway.url, json=message, headers=headers) as response:
            await eventually(lambda: "limits.client_seconds" in caplog.text, "the client to be cut off")
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        assert await client.request("ping").result() == {}


async def test_only_the_newest_messages_are_kept_for_a_client_that_vanished(server):
    async with gateway_with(server, replay_events=5) as gateway, connect(gateway.url) as client:
        call, exchange = client.call("work", meta={"progressToken": "p"}), await server.next("tools/call")
        await exchange.progress(1)
        await call.next("notifications/progress")
        await call.drop()
        for number in range(2, 31):  # Fewer than would be thinned out.
            await exchange.progress(number)
        exchange.result(text("done"))
        await eventually(lambda: not gateway.core.adapter.runtime.calls, "the call to end")
        *replayed, response = await client.resume(call).rest()
        assert (progress_of(replayed), response["result"]) == ([27, 28, 29, 30], text("done"))


async def test_a_stalled_subscriber_loses_notifications_past_the_limit_and_its_neighbour_none(server, caplog):
    async with (
        gateway_with(server, replay_events=5) as gateway,
        joined("websocket", gateway) as stalled,
        joined("websocket", gateway) as neighbour,
    ):
        for peer in (stalled, neighbour):
            assert "result" in await peer.ask("resources/subscribe", uri="file:///a")
        [listen] = [each for each in server.received("subscriptions/listen") if b"file:///a" in each.body]
        stalled.reading.clear()
        for number in count():
            assert number < MORE_THAN_SOCKETS_HOLD
            await listen.notify(UPDATED, uri=f"file:///a/{number}", padding=BULK)
            assert (await neighbour.next())["params"]["uri"] == f"file:///a/{number}"
            if "limits.replay_events" in caplog.text:
                break
        stalled.reading.set()
        assert await stalled.is_alive()


@pytest.mark.parametrize("transport", TRANSPORTS[1:])
async def test_a_client_that_asks_and_does_not_read_is_no_longer_listened_to(transport, server):
    async with session(transport, server, session_calls=4) as peer:
        peer.reading.clear()
        sent, last = await until_blocked(lambda number: peer.send(request(f"{number}{BULK}", "ping")))
        peer.reading.set()
        await last
        for number in range(1, sent + 1):
            assert await peer.result(f"{number}{BULK}") == {}
