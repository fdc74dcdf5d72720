"""Nothing outlives what it was made from: servers over reloads, and sessions at their ends."""

import asyncio
import os
import sys

import psutil
import pytest

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import LISTEN
from gateway.store.base import StoreError
from tests.adapters.legacy.relay_peer import LegacyServer, relaying, settings
from tests.faults.deployment import eventually
from tests.faults.transports import initialize, joined, over
from tests.gateway.front.harness import ModernClient, bearer
from tests.support import wire
from tests.support.scripted import ScriptedServer, text, tool
from tests.support.waiting import expecting

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}
NOTES = [sys.executable, "-c", "from gateway.cli.main import main; main()", "notes", "--stdio"]


def lasting_list(name):
    return ScriptedServer(answers={"tools/list": {"tools": [tool(name)], "ttlMs": 3_600_000}})


def at(server, **rest):
    return settings({"main": {"url": server.url, "era": "modern"}}, **rest)


async def tool_names(client):
    return [each["name"] for each in (await client.request("tools/list").result())["tools"]]


def children():
    """The ids of the notes handlers that this process has started and that still run."""
    processes = psutil.process_iter(["ppid", "cmdline"])
    return {
        it.pid
        for it in processes
        if it.info["ppid"] == os.getpid() and "--stdio" in (it.info["cmdline"] or ())
    }


async def test_a_cache_goes_with_its_server_and_stays_with_an_unchanged_one():
    async with (
        lasting_list("first") as first,
        lasting_list("second") as second,
        Gateway(at(first)) as gateway,
        wire.connect(gateway.url) as client,
    ):
        assert await tool_names(client) == ["first"]
        await gateway.reload(at(first, limits={"input_seconds": 5}))
        assert (await tool_names(client), len(first.received("tools/list"))) == (["first"], 1)
        await gateway.reload(at(second))
        async with wire.connect(gateway.url) as newcomer:
            assert (await tool_names(client), await tool_names(newcomer)) == (["second"], ["second"])


async def test_a_renamed_command_keeps_its_one_child():
    async with Gateway(settings({"a": {"command": NOTES}})) as gateway:
        seen = set()
        for name in "bcd":
            async with wire.connect(gateway.url) as client:
                seen |= children()
                await client.delete()
            await gateway.reload(settings({name: {"command": NOTES}}))
        assert len(seen) == 1
    assert not children()


async def test_a_removed_command_stops_when_its_last_session_ends():
    async with ScriptedServer() as server, Gateway(settings({"child": {"command": NOTES}})) as gateway:
        async with wire.connect(gateway.url) as client:
            await gateway.reload(at(server))
            assert "notes_delete" in await tool_names(client)
            assert len(children()) == 1
            await client.delete()
        await eventually(lambda: not children(), "the child to stop")


async def test_a_modern_clients_listen_ends_when_its_server_is_replaced():
    async with (
        ScriptedServer() as first,
        ScriptedServer() as second,
        Gateway(at(first)) as gateway,
        ModernClient(gateway.url) as client,
    ):
        listen = client.ask(LISTEN, {"notifications": {"toolsListChanged": True}})
        await (upstream := await first.next(LISTEN)).acknowledge()
        await listen.next()
        await gateway.reload(at(second))
        assert (await listen.result())["resultType"] == "complete"
        await upstream.cancelled()


async def test_a_reload_changes_the_limits_of_the_store_and_of_websockets():
    async with ScriptedServer(answers={"tools/call": text("done")}) as server:

        def limited(**limits):
            return at(server, listen_ws="127.0.0.1:0", limits=limits)

        async with Gateway(limited(sessions=1, message_bytes=1000)) as gateway, wire.connect(gateway.url):
            await gateway.reload(limited(sessions=3, message_bytes=4 << 20))
            async with wire.connect(gateway.url), joined("websocket", gateway) as peer:
                assert await peer.result(await peer.call(words="x" * (2 << 20))) == text("done")


@pytest.mark.parametrize("transport", ["http+sse", "websocket"])
async def test_turning_authentication_on_ends_anonymous_streams(transport, monkeypatch):
    monkeypatch.setenv("ALICE", "a")
    sockets = {"listen_ws": "127.0.0.1:0", "http": {"keep_alive_seconds": 600}}
    async with (
        ScriptedServer() as server,
        Gateway(at(server, **sockets)) as gateway,
        joined(transport, gateway) as peer,
        wire.connect(gateway.url) as client,
    ):
        stream = await client.get()
        await gateway.reload(at(server, **sockets, auth={"mode": "tokens", "tokens_env": {"alice": "ALICE"}}))
        await stream.rest()
        async with expecting("the connection to end"):
            await peer.hung_up.wait()
        assert (await client.get()).status == 401


async def test_a_client_that_hangs_up_during_initialize_leaves_no_session():
    async with ScriptedServer() as server, Gateway(at(server)) as gateway:
        discovery = server.answers["server/discover"]
        async with over("http+sse", gateway) as peer:
            del server.answers["server/discover"]
            posting = asyncio.create_task(peer.send(initialize()))
            slow = await server.next("server/discover")
            posting.cancel()
        await eventually(lambda: not gateway.core.adapter.sessions.mailboxes, "the hang-up to be noticed")
        slow.result(discovery)
        usage = gateway.core.adapter.sessions.usage("", "main")
        async with expecting("the handshake to be undone"):
            await usage.until_idle()
        assert (len(gateway.core.adapter.sessions), server.received(LISTEN)) == (0, [])


@pytest.mark.parametrize("store", [None, "sessions.db"])
async def test_an_old_server_is_told_of_sessions_that_expire(store, tmp_path, steady_clock):
    idle = {"limits": {"session_idle_seconds": 600}, "store": store and str(tmp_path / store)}
    async with LegacyServer() as old, relaying(old, **idle) as gateway:
        async with wire.Client(gateway.url, headers=bearer("hers")) as client:
            await client.request("initialize", HELLO).result()
        steady_clock.skip(900)
        ended = await old.next("DELETE")
        assert (ended.headers["Mcp-Session-Id"], ended.headers["Authorization"]) == ("old-1", "Bearer hers")


@pytest.mark.parametrize("mishap", ["a late write", "an outage at expiry", "an earlier outage"])
async def test_an_old_server_is_told_of_an_expiry_whatever_befell_the_store(mishap, tmp_path, steady_clock):
    async def fail(*_):
        raise StoreError("The store is down")

    idle = {"limits": {"session_idle_seconds": 600}, "store": str(tmp_path / "sessions.db")}
    async with LegacyServer() as old, relaying(old, **idle) as gateway:
        async with wire.Client(gateway.url) as client:
            await client.request("initialize", HELLO).result()
        sessions = gateway.core.adapter.sessions
        with pytest.MonkeyPatch.context() as patch:
            if mishap == "a late write":
                [session] = sessions._known.values()
                await sessions.store.touch(session.id, sessions.runtime.lifetime + 300)
            elif mishap == "an outage at expiry":
                patch.setattr(sessions.store, "load", fail)
            else:
                sessions.missed()
            steady_clock.skip(900)
            await sessions._expire_idle()
        if mishap != "an earlier outage":
            assert old.count("DELETE") == 0
            steady_clock.skip(300)
            await sessions._expire_idle()
        assert (await old.next("DELETE")).headers["Mcp-Session-Id"] == "old-1"


async def test_an_old_server_is_told_of_a_session_that_cannot_be_stored():
    async with LegacyServer() as old, relaying(old, limits={"store_bytes": 1}) as gateway:
        async with wire.Client(gateway.url) as client:
            assert "store_bytes" in (await client.request("initialize", HELLO).error())["message"]
        assert (await old.next("DELETE")).headers["Mcp-Session-Id"] == "old-1"


async def test_an_old_server_is_told_of_a_session_whose_version_cannot_be_relayed():
    async with (
        LegacyServer("1999-01-01") as old,
        relaying(old) as gateway,
        wire.Client(gateway.url) as client,
    ):
        assert "protocol version" in (await client.request("initialize", HELLO).error())["message"]
        assert old.count("DELETE") == 1


@pytest.mark.parametrize(("store", "deletes"), [(None, 1), ("sessions.db", 0)])
async def test_a_stop_ends_only_the_sessions_that_no_store_keeps(store, deletes, tmp_path):
    async with LegacyServer() as old:
        async with relaying(old, store=store and str(tmp_path / store)) as gateway, wire.connect(gateway.url):
            pass
        assert old.count("DELETE") == deletes
