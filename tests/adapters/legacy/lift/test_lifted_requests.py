import pytest

from gateway.protocol.envelope import LOG_LEVEL, SERVER_INFO
from tests.adapters.legacy.lift.rig import ABLE, ModernClient, ask, finish, rig, session_of
from tests.support.scripted import CAPABILITIES, form, text
from tests.support.waiting import eventually

PUBLIC = {"http": {"public_url": "https://mcp.example"}}


async def served_on(client, server):
    call = client.call("act")
    (running := await server.next("tools/call")).reply(result=text("done"))
    assert (await call.result())["content"] == text("done")["content"]
    return session_of(running)


async def test_discovery_comes_from_the_handshake():
    async with rig() as (client, server):
        assert await client.request("server/discover").result() == {
            "resultType": "complete",
            "ttlMs": 0,
            "cacheScope": "private",
            "supportedVersions": ["2026-07-28"],
            "capabilities": CAPABILITIES,
            "instructions": "Be kind",
            "_meta": {SERVER_INFO: {"name": "old", "version": "1"}},
        }
        params = (await server.next("initialize")).message["params"]
        assert params["capabilities"] == {"elicitation": {}}
        assert params["clientInfo"]["name"] == "modern"


async def test_a_read_is_private_and_the_server_sees_no_envelope():
    async with rig() as (client, server):
        read = client.request("resources/read", {"uri": "a:b", "_meta": {"mine": 1}})
        (running := await server.next("resources/read")).reply(result={"contents": [], "_meta": {"its": 2}})
        assert running.message["params"] == {"uri": "a:b", "_meta": {"mine": 1}}
        result = await read.result()
        assert (result["ttlMs"], result["cacheScope"], result["_meta"]["its"]) == (0, "private", 2)


@pytest.mark.parametrize(("old", "new"), [(-32002, -32602), (-32022, -32603), (-32042, -32602), (7, 7)])
async def test_errors_get_their_modern_codes(old, new):
    async with rig() as (client, server):
        read = client.request("resources/read", {"uri": "a:b"})
        (await server.next("resources/read")).reply(error={"code": old, "message": "No"})
        assert (await read.error())["code"] == new


@pytest.mark.parametrize("method", ["ping", "logging/setLevel", "resources/subscribe", "tasks/list"])
async def test_a_method_of_the_old_era_does_not_reach_the_server(method):
    async with rig() as (client, server):
        assert (await client.request(method).error())["code"] == -32601
        assert server.received == []


async def test_calls_that_cannot_be_asked_share_a_session_and_keep_their_own_progress_and_logs():
    async with rig({}) as (client, server):
        loud = client.call("act", meta={"progressToken": 1, LOG_LEVEL: "warning"})
        first = await server.next("tools/call")
        quiet = client.call("act", meta={"progressToken": 1})
        second = await server.next("tools/call")
        assert session_of(first) == session_of(second)
        assert (await server.next("logging/setLevel")).message["params"] == {"level": "warning"}
        for progress, running in enumerate((first, second)):
            token = running.message["params"]["_meta"]["progressToken"]
            await running.event(
                method="notifications/progress", params={"progressToken": token, "progress": progress}
            )
            for level in ("info", "error"):
                await running.event(method="notifications/message", params={"level": level, "data": "x"})
            await finish(running)
        assert [each.get("params") for each in await loud.rest()] == [
            {"progressToken": 1, "progress": 0},
            {"level": "error", "data": "x"},
            None,
        ]
        assert [each.get("params") for each in await quiet.rest()] == [
            {"progressToken": 1, "progress": 1},
            None,
        ]


async def test_hanging_up_cancels_the_call_and_its_session_serves_no_other():
    async with rig() as (client, server):
        call = client.call("act")
        running = await server.next("tools/call")
        await call.drop()
        cancelled = await server.next("notifications/cancelled")
        assert cancelled.message["params"] == {"requestId": running.message["id"]}
        assert session_of(await server.next("DELETE")) == session_of(running)


async def test_each_credential_has_its_own_session():
    async with rig(token="ada") as (ada, server), ModernClient(ada.url, token="bob") as bob:
        assert [await served_on(each, server) for each in (ada, bob, ada, bob)] == ["old-1", "old-2"] * 2


@pytest.mark.parametrize(("keys", "sessions"), [({}, 1), (PUBLIC, 2)])
async def test_anonymous_callers_share_a_session_only_on_a_private_gateway(keys, sessions):
    async with rig(**keys) as (client, server):
        assert len({await served_on(client, server) for _ in range(2)}) == sessions


async def test_a_lost_session_is_opened_again():
    async with rig() as (client, server):
        call = client.call("act")
        (await server.next("tools/call")).reply(404)
        (again := await server.next("tools/call")).reply(result=text("done"))
        assert "content" in await call.result()
        assert session_of(again) == "old-2"


@pytest.mark.parametrize("waits", [True, False])
async def test_a_session_whose_handshake_hangs_is_not_lent_again(steady_clock, waits):
    async with rig() as (client, server):
        server.holds_handshakes = True
        first = client.call("act") if waits else client.request("tools/list")
        hung = await server.next("initialize")
        server.holds_handshakes = False
        if waits:
            steady_clock.skip(10)
            (await server.next("tools/call")).reply(result=text("done"))
            assert "content" in await first.result()
        else:
            await first.drop()
            await eventually(lambda: hung.ending.cancelled(), "the handshake to be given up")
            assert await served_on(client, server) == "old-2"


@pytest.mark.parametrize(
    "refusal", [{"error": {"code": -32603, "message": "No"}}, {"status": 400}, {"status": 500}]
)
async def test_a_server_that_refuses_members_in_capabilities_is_told_none(refusal):
    async with rig(ABLE | {"sampling": {"tools": {}}}) as (client, server):
        server.holds_handshakes = True
        discovery = client.request("server/discover")
        first = await server.next("initialize")
        assert first.message["params"]["capabilities"]["elicitation"] == ABLE["elicitation"]
        server.holds_handshakes = False
        first.reply(**refusal)
        declared = (await server.next("initialize")).message["params"]["capabilities"]
        assert declared == {"elicitation": {}, "sampling": {}, "roots": {}}
        assert "capabilities" in await discovery.result()


async def test_a_call_that_may_have_run_is_not_sent_again():
    async with rig() as (client, server):
        call = client.call("act")
        await (running := await server.next("tools/call")).event()
        running.end()
        assert "outcome is unknown" in (await call.error())["message"]
        assert server.count("tools/call") == 1


async def test_the_servers_challenge_reaches_the_client():
    async with rig(token="stale") as (client, server):
        server.refusal = 401
        assert (await client.request("server/discover")).status == 401
        client.replies.clear()


async def test_a_full_pool_refuses_at_once_and_an_idle_session_makes_room(monkeypatch):
    monkeypatch.setattr("adapters.legacy.app.server.URL_SESSIONS", 1)
    async with rig(token="ada") as (ada, server), ModernClient(ada.url, token="bob") as bob:
        await served_on(bob, server)
        await ask(ada, server, form())
        assert session_of(await server.next("DELETE")) == "old-1"
        refused = await ada.call("act")
        assert refused.status == 503
        assert "in use" in (await refused.error())["message"]


async def test_a_listen_hears_what_it_asked_for_and_nothing_of_another_user():
    async with rig(token="ada") as (ada, server), ModernClient(ada.url, token="bob") as bob:
        wanted = {"toolsListChanged": True, "resourceSubscriptions": ["a:/b"]}
        listens, streams = [], []
        for client in ada, bob:
            listens.append(client.listen(**wanted))
            assert (await listens[-1].next())["params"]["notifications"] == wanted
            streams.append(await server.next("GET"))
        await streams[0].event(method="notifications/prompts/list_changed")
        await streams[0].event(method="notifications/resources/updated", params={"uri": "a:/bc"})
        await streams[0].event(method="notifications/resources/updated", params={"uri": "a:/b/c"})
        assert (await listens[0].next())["params"]["uri"] == "a:/b/c"
        await streams[1].event(method="notifications/tools/list_changed")
        await listens[1].next("notifications/tools/list_changed")
        await listens[0].drop()
        assert session_of(await server.next("resources/unsubscribe")) == "old-1"


async def test_one_callers_parked_calls_leave_room_for_another(monkeypatch):
    monkeypatch.setattr("adapters.legacy.app.server.URL_SESSIONS", 10)
    monkeypatch.setenv("ADA", "ada")
    monkeypatch.setenv("BOB", "bob")
    auth = {"mode": "tokens", "tokens_env": {"ada": "ADA", "bob": "BOB"}}
    async with rig(token="ada", auth=auth) as (ada, server), ModernClient(ada.url, token="bob") as bob:
        for _ in range(8):
            await ask(ada, server, form())
        assert "share" in (await ada.call("act").error())["message"]
        await served_on(bob, server)


async def test_the_arguments_of_parked_calls_count_towards_the_budget():
    async with rig(limits={"message_bytes": 200_000, "buffer_bytes": 400_000}) as (client, server):
        for _ in range(3):
            await ask(client, server, form(), text="x" * 90_000)
        assert "limits.buffer_bytes" in (await client.call("act", {"text": "x" * 90_000}).error())["message"]
