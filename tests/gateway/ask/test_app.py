"""The way `app`, at the seam. tests/interop/test_ask_app.py runs its view under a real host."""

import json
import re

import pytest

from gateway.upstream.seam import Caller
from tests.gateway.ask.rig import APPS, answers_at, asks, declared, said, submit, view
from tests.gateway.upstream.calls import plain
from tests.support.schemas import validate
from tests.support.scripted import form, text, tool

ANSWER = "action=accept&number=1&f0=Ada"


@pytest.fixture
async def gateway(replica, server):
    server.answers["tools/call"] = asks({"name": form()})
    return await replica(mode="app")


def id_in(response):
    return re.search(r'eragate_question with the id "(\w+)"', said(response))[1]


def for_view(response):
    return plain(response.result)["_meta"]["eragate/question"]


async def listed(gateway, can=APPS, **params):
    result = plain((await gateway.send("tools/list", can=can, **params)).result)
    validate("2026-07-28", "ListToolsResult", result)
    return {each["name"]: each.get("_meta") for each in result["tools"]}


async def test_only_a_client_with_apps_gets_the_tools_and_the_servers_own_view_is_untouched(gateway, server):
    own = {"ui": {"resourceUri": "ui://own"}}
    server.tools[0]["_meta"] = own
    assert await listed(gateway, {}) == {"act": own}
    assert await listed(gateway) == {
        "act": own,
        "eragate_question": {"ui": {"resourceUri": "ui://eragate/question"}},
        "eragate_answer": {"ui": {"visibility": ["app"]}},
    }
    read = plain((await gateway.send("resources/read", can=APPS, uri="ui://eragate/question")).result)
    validate("2026-07-28", "ReadResourceResult", read)
    assert not re.search(r"https?://|\bsrc=", read["contents"][0]["text"])


async def test_a_server_without_resources_seems_to_have_an_empty_list(gateway, server):
    server.answers["server/discover"] = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    server.answers["resources/list"] = lambda it: it.error(-32601)
    for can, offered in ((APPS, {"tools": {}, "resources": {}}), ({}, {"tools": {}})):
        assert plain((await gateway.send("server/discover", can=can)).result)["capabilities"] == offered
    assert plain((await gateway.send("resources/list", can=APPS)).result)["resources"] == []


async def test_the_model_sees_neither_the_secret_nor_the_values(gateway, server):
    waiting = await gateway.call(can=APPS)
    shown = await gateway.call("eragate_question", {"id": (id := id_in(waiting))}, can=APPS)
    secret = for_view(shown)["secret"]
    answered = await gateway.call("eragate_answer", {"id": id, "secret": secret, "form": ANSWER}, can=APPS)
    assert "tell it to go on" in for_view(answered)["html"] and answers_at(server) == []
    for response in (waiting, shown, answered):
        visible = json.dumps({**plain(response.result), "_meta": None})
        assert secret not in visible and "Ada" not in visible
    assert said(await gateway.call(can=APPS)) == "done"
    assert answers_at(server) == [{"name": {"action": "accept", "content": {"name": "Ada"}}}]


async def test_nothing_but_the_callers_view_can_answer(gateway, server):
    id = id_in(await gateway.call(can=APPS))
    secret = for_view(await gateway.call("eragate_question", {"id": id}, can=APPS))["secret"]
    for arguments in ({}, {"secret": ""}, {"secret": id}, {"secret": "é"}, {"secret": None}):
        refusal = await gateway.call("eragate_answer", {"id": id, "form": ANSWER, **arguments}, can=APPS)
        assert plain(refusal.result)["isError"] and secret not in str(plain(refusal.result))
    for name in ("eragate_question", "eragate_answer"):
        arguments = {"id": id, "secret": secret, "form": ANSWER}
        refusal = await gateway.call(name, arguments, can=APPS, caller=Caller(session="two"))
        assert "No question has that id" in said(refusal) and "secret" not in for_view(refusal)
    assert "Who are you?" not in await view(url := f"{gateway.url}ask/{id}")
    assert await submit(url, f0="Eve") == 404
    assert id_in(await gateway.call(can=APPS)) == id
    gateway.serve(gateway.server, "chat")
    assert "No question" in said(await gateway.call("eragate_answer", {"id": f"{id}-1", "action": "accept"}))
    assert answers_at(server) == []


@pytest.mark.parametrize("lists_first", [True, False])
async def test_a_server_keeps_a_tool_of_one_of_our_names(gateway, server, caplog, lists_first):
    server.answers["tools/list"] = lambda it: it.result(
        {"tools": [tool("act")]}
        if "cursor" in it.params
        else {"tools": [tool("eragate_answer")], "nextCursor": "2"}
    )
    server.answers["tools/call"] = text("the server's own")
    if lists_first:
        assert [*await listed(gateway, cursor="2")] == ["act"]
    assert said(await gateway.call("eragate_answer", can=APPS)) == "the server's own"
    await gateway.call(can=APPS)
    assert [declared(call) for call in server.received("tools/call")] == [None, None]
    assert caplog.text.count("has a tool named eragate_answer") == 1
