"""Routing by call, between a legacy and a modern server whose answers the test gives."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gateway.app.gateway import Gateway
from tests.adapters.legacy.lift.rig import ModernClient, OldServer, session_of
from tests.adapters.legacy.relay_peer import settings
from tests.support import wire
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually

TO_NEW = [{"tool": "ported", "upstream": "new"}]


def described(side, *names):
    return [tool(name) | {"description": side} for name in names]


class Migration:
    def __init__(self, old, new):
        self.old, self.new = old, new
        old.tools = described("old", "unported", "ported")
        new.tools = described("new", "ported", "added")
        new.answers["tools/call"] = lambda call: call.result(text("new"))

    def settings(self, percent, **rest):
        upstreams = {
            "old": {"url": self.old.url, "era": "legacy", "weight": 100 - percent},
            "new": {"url": self.new.url, "era": "modern", "weight": percent},
        }
        return settings(upstreams, **rest)

    async def on_old(self, call):
        """Answer a call that must reach the legacy server, and give its arrival there."""
        arrived = await self.old.next("tools/call")
        arrived.reply(result=text("old"))
        assert (await call.result())["content"] == text("old")["content"]
        return arrived


@asynccontextmanager
async def migration(percent, **rest):
    async with OldServer() as old, ScriptedServer() as new:
        it = Migration(old, new)
        async with Gateway(it.settings(percent, **rest)) as it.gateway:
            yield it


def connect(era, url):
    return wire.connect(url) if era == "legacy" else ModernClient(url)


async def listed(client):
    return {it["name"]: it["description"] for it in (await client.request("tools/list").result())["tools"]}


async def side_of(client, name):
    return (await client.call(name).result())["content"][0]["text"]


both_eras = pytest.mark.parametrize("era", ["legacy", "modern"])


@both_eras
async def test_each_tool_is_listed_by_and_runs_on_a_side_that_has_it(era):
    async with migration(100) as it, connect(era, it.gateway.url) as client:
        await it.on_old(client.call("unported"))
        assert [await side_of(client, name) for name in ("ported", "added")] == ["new", "new"]
        assert await listed(client) == {"unported": "old", "ported": "new", "added": "new"}
        assert (it.old.count("tools/call"), len(it.new.received("tools/call"))) == (1, 2)
        client.validate()
        it.new.validate()


@both_eras
async def test_at_weight_0_only_what_a_rule_names_reaches_the_modern_side(era):
    async with migration(0, rules=TO_NEW) as it, connect(era, it.gateway.url) as client:
        assert await listed(client) == {"unported": "old", "ported": "new"}
        assert await side_of(client, "ported") == "new"
        assert "weight 0" in (await client.call("added").error())["message"]
        await it.on_old(client.call("unported"))
        assert len(it.new.received("tools/call")) == 1


@both_eras
async def test_after_a_rollback_the_next_call_moves_and_an_open_question_does_not(era):
    async with migration(100) as it, connect(era, it.gateway.url) as client:
        del it.new.answers["tools/call"]
        call = client.call("added")
        (await it.new.next("tools/call")).input_required({"name": form()}, state="s")
        question = await (call.next() if era == "legacy" else call.result())
        await it.gateway.reload(it.settings(0))
        await it.on_old(client.call("ported"))
        if era == "legacy":
            client.accept(question, name="Ada")
        else:
            call = client.retry(call, question, {"action": "accept", "content": {"name": "Ada"}})
        (await it.new.next("tools/call")).result(text("done"))
        assert (await call.result())["content"] == text("done")["content"]
        assert await listed(client) == {"unported": "old", "ported": "old"}


async def test_a_question_that_waits_in_the_chat_is_still_answered_after_a_rollback():
    ask = {"mode": "chat"}
    async with migration(100, ask=ask) as it, wire.connect(it.gateway.url, capabilities={}) as client:
        del it.new.answers["tools/call"]
        call = client.call("ported")
        (await it.new.next("tools/call")).input_required({"name": form()}, state="s")
        waiting = await call.result()
        await it.gateway.reload(it.settings(0, ask=ask))
        assert await client.call("ported").result() == waiting
        assert it.old.count("tools/call") == 0


async def test_a_trip_moves_its_tool_alone_at_every_replica_and_tells_open_sessions(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.migration.history.SYNC_SECONDS", 0.05)
    shared = {"guard": {"calls": 5}, "store": str(tmp_path / "store.db")}
    async with (
        migration(100, **shared) as it,
        Gateway(it.settings(100, **shared)) as replica,
        wire.connect(replica.url) as client,
    ):
        stream = await client.get()
        await (await it.new.next("subscriptions/listen")).acknowledge()
        it.new.answers["tools/call"] = lambda call: (
            call.error(-32603) if call.params["name"] == "ported" else call.result(text("new"))
        )
        for number in range(30):
            async with ModernClient(it.gateway.url, token=f"user-{number}") as user:
                await user.call("ported").error()
            if it.gateway.core.snapshot()[""]["tripped"]:
                break
        await stream.next("notifications/tools/list_changed")
        await it.on_old(client.call("ported"))
        assert await side_of(client, "added") == "new"


async def test_a_sessions_calls_share_one_session_of_its_own_which_ends_with_it():
    async with (
        migration(100) as it,
        wire.connect(it.gateway.url, name="first") as client,
        wire.connect(it.gateway.url) as other,
    ):
        calls = [client.call("unported") for _ in range(3)]
        running = [await it.old.next("tools/call") for _ in calls]
        [own] = {session_of(each) for each in running}
        assert session_of(await it.on_old(other.call("unported"))) != own
        hellos = [each.message["params"] for each in it.old.received if each.kind == "initialize"]
        assert [each["capabilities"] for each in hellos if each["clientInfo"]["name"] == "first"][
            -1
        ] == wire.CAPABILITIES

        for each in running:
            await each.event(id=running.index(each), **form())
        for call in calls:
            await client.accept(await call.next("elicitation/create"), name="Ada")
        assert {session_of(await it.old.next("response")) for _ in calls} == {own}
        await client.notify("notifications/roots/list_changed")
        assert session_of(await it.old.next("notifications/roots/list_changed")) == own
        await client.cancel(calls[0])
        assert session_of(await it.old.next("notifications/cancelled")) == own
        assert session_of(await it.on_old(client.call("unported"))) == own
        await client.delete()
        await eventually(
            lambda: any(e.kind == "DELETE" and session_of(e) == own for e in it.old.received), "DELETE"
        )


async def test_that_session_is_stored_and_its_loss_is_a_404(tmp_path):
    store = str(tmp_path / "store.db")
    async with migration(100, store=store) as it, wire.connect(it.gateway.url) as client:
        own = session_of(await it.on_old(client.call("unported")))
        async with Gateway(it.settings(100, store=store)) as replica:
            client.url = replica.url
            assert session_of(await it.on_old(client.call("unported"))) == own
            call = client.call("unported")
            (await it.old.next("tools/call")).reply(404)
            assert (await call).status == 404


async def test_what_the_legacy_side_sends_unasked_reaches_the_sessions_own_stream():
    async with migration(100) as it, wire.connect(it.gateway.url) as client:
        stream = await client.get()
        await (await it.new.next("subscriptions/listen")).acknowledge()
        call = client.call("unported")
        running = await it.old.next("tools/call")
        [fed] = [
            each for each in it.old.received if each.kind == "GET" and session_of(each) == session_of(running)
        ]
        await it.gateway.reload(it.settings(50))
        await fed.event(id=1, method="roots/list")
        while (question := await stream.next())["method"] != "roots/list":
            pass
        await client.roots(question, "file:///work")
        assert (await it.old.next("response")).message["result"] == {"roots": [{"uri": "file:///work"}]}
        running.reply(result=text("old"))
        await call.result()


async def test_a_session_outlives_the_removal_of_the_legacy_side():
    async with migration(0, rules=TO_NEW) as it, wire.connect(it.gateway.url) as client:
        await client.get()
        await it.on_old(client.call("unported"))
        await it.gateway.reload(settings({"new": {"url": it.new.url, "era": "modern"}}))
        assert await side_of(client, "unported") == "new"
        assert await listed(client) == {"ported": "new", "added": "new"}


@both_eras
async def test_a_list_that_cannot_be_fetched_moves_no_call(era):
    async with migration(100) as it, connect(era, it.gateway.url) as client:
        it.new.answers["tools/list"] = lambda exchange: exchange.error(-32603)
        assert await side_of(client, "ported") == "new"
        assert await listed(client) == {"unported": "old", "ported": "old"}
        assert await side_of(client, "ported") == "new"


async def test_each_credential_is_routed_by_its_own_lists():
    async with migration(100) as it:
        it.new.answers["tools/list"] = lambda exchange: exchange.result(
            tools=it.new.tools if exchange.headers["Authorization"] == "Bearer beta" else []
        )
        async with (
            ModernClient(it.gateway.url, token="beta") as beta,
            ModernClient(it.gateway.url, token="plain") as plain,
        ):
            assert await side_of(beta, "ported") == "new"
            await it.on_old(plain.call("ported"))
            assert "added" not in await listed(plain)


@both_eras
async def test_a_prompt_or_resource_goes_to_the_side_that_lists_it(era):
    async with migration(100) as it, connect(era, it.gateway.url) as client:
        for method in "prompts/list", "resources/list", "resources/templates/list":
            it.new.answers[method] = lambda exchange: exchange.error(-32601)
        prompt, read = (
            client.request("prompts/get", {"name": "p"}),
            client.request("resources/read", {"uri": "a://b"}),
        )
        answers = {
            "prompts/list": {"prompts": [{"name": "p"}]},
            "resources/list": {"resources": []},
            "resources/templates/list": {"resourceTemplates": [{"name": "t", "uriTemplate": "a://{x}"}]},
            "prompts/get": {"messages": []},
            "resources/read": {"contents": []},
        }

        async def answer(method):
            (await it.old.next(method)).reply(result=answers[method])

        await asyncio.gather(*map(answer, answers))
        assert ((await prompt.result())["messages"], (await read.result())["contents"]) == ([], [])


async def test_a_tool_that_needed_a_session_is_remembered_until_it_is_ported(tmp_path):
    """One URL here is two servers, which a front tells apart by the version's header."""
    async with OldServer() as old, ScriptedServer([tool("act")]) as new:

        async def serve(request, modern=new._serve):
            is_modern = request.headers.get("MCP-Protocol-Version") == "2026-07-28"
            return await (modern(request) if is_modern else legacy(request))

        legacy, old._serve = old._serve, serve
        await old.__aexit__()
        await old.__aenter__()
        stored = settings({"both": {"url": old.url}}, store=str(tmp_path / "store.db"))
        async with Gateway(stored) as gateway, wire.connect(gateway.url) as client:
            call = client.call("act")
            (await new.next("tools/call")).error(
                -32600, "It has no back-channel for server-initiated requests"
            )
            assert (await call.result())["isError"]
        async with Gateway(stored) as gateway, wire.connect(gateway.url) as client:
            call = client.call("act")
            ported = {"code": -32602, "message": "Tool 'act' returned an InputRequiredResult"}
            (await old.next("tools/call")).reply(error=ported)
            await call.error()
            call = client.call("act")
            (await new.next("tools/call")).result(text("new"))
            assert await call.result() == text("new")
