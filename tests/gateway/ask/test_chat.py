import logging
import re

import pytest

from gateway.telemetry.report import waits_for_answer
from gateway.upstream.seam import Caller
from tests.gateway.ask.rig import BOTH, TPS, answers_at, asks, said, submit
from tests.gateway.upstream.calls import plain
from tests.support.schemas import validate
from tests.support.scripted import ROOTS, form, link, text, tool


def id_in(response):
    return re.search(r'with the id "(.+?)"', said(response))[1]


def answer(gateway, asked, action="accept", content=None, **options):
    return gateway.call(
        "eragate_answer", {"id": id_in(asked), "action": action, "content": content}, **options
    )


async def test_the_model_passes_on_an_answer_and_gets_the_tools_result(replica, notes, caplog):
    caplog.set_level(logging.INFO, "eragate")
    gateway = await replica(notes, mode="chat", hold_seconds=600)
    asked = await gateway.call("notes_delete", TPS)
    assert waits_for_answer(asked) and 'Which note titled "TPS report"' in said(asked)
    assert said(await gateway.call("notes_delete", TPS)) == said(asked)
    result = await answer(gateway, asked, content={"note_id": "note-14", "confirm": True})
    assert plain(result.result)["structuredContent"] == {"deleted": "note-14"}
    assert caplog.messages == ["The model answered accept to a question of 'notes_delete'"]
    assert "no longer open" in said(await answer(gateway, asked, "decline"))


async def test_the_tool_joins_the_last_page_for_clients_that_need_it(replica, server):
    def list_tools(it):
        page = {"tools": [tool("b")]} if "cursor" in it.params else {"tools": [tool("a")], "nextCursor": "2"}
        it.result(page, ttlMs=60_000, cacheScope="public")

    async def names(**options):
        return [each["name"] for each in plain((await gateway.send("tools/list", **options)).result)["tools"]]

    server.answers["tools/list"] = list_tools
    gateway = await replica(mode="chat")
    assert await names() == ["a"]
    assert await names(cursor="2") == await names(cursor="2") == ["b", "eragate_answer"]
    assert await names(cursor="2", can={"elicitation": BOTH}) == ["b"]
    last = plain((await gateway.send("tools/list", cursor="2")).result)
    assert last["cacheScope"] == "private"
    gateway.serve(gateway.server, "link")
    assert await names(cursor="2") == ["b"]
    validate("2026-07-28", "ListToolsResult", last)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"content": {"age": 200}}, "age: The number must be at most 130."),
        ({"content": {"age": True}}, "age: Enter a whole number."),
        ({"content": {"years": 3}}, "years: The question has no such field."),
        ({"content": "[1]"}, "content must be an object"),
        ({"content": "{"}, "cannot be read"),
        ({"action": "yes"}, "$.action"),
        ({"id": "0" * 32 + "-1"}, "No question has that id. It may have expired, or ended with the session"),
    ],
)
async def test_a_wrong_answer_is_explained_and_the_question_stays(replica, server, change, words):
    server.answers["tools/call"] = asks({"it": form(age={"type": "integer", "maximum": 130})})
    gateway = await replica(mode="chat")
    asked = await gateway.call()
    assert words in said(
        await gateway.call("eragate_answer", {"id": id_in(asked), "action": "accept"} | change)
    )
    assert said(await answer(gateway, asked, content='{"age": 36}')) == "done"
    assert answers_at(server) == [{"it": {"action": "accept", "content": {"age": 36}}}]


@pytest.mark.parametrize("ending", ["", "-", "-0", "-2"])
async def test_an_id_with_a_wrong_ending_is_called_wrong_and_the_question_stays(replica, server, ending):
    server.answers["tools/call"] = asks({"it": form()})
    gateway = await replica(mode="chat")
    asked = await gateway.call()
    wrong = {"id": id_in(asked).removesuffix("-1") + ending, "action": "decline"}
    assert "That id is wrong" in said(await gateway.call("eragate_answer", wrong))
    assert said(await answer(gateway, asked, "cancel")) == "done"


async def test_only_the_caller_can_answer_and_not_on_the_page(replica, server):
    server.answers["tools/call"] = asks({"it": form()})
    gateway = await replica(mode="chat")
    asked = await gateway.call()
    assert "No question has that id" in said(await answer(gateway, asked, caller=Caller(session="two")))
    assert await submit(f"{gateway.url}ask/{id_in(asked).partition('-')[0]}") == 404
    assert answers_at(server) == []


async def test_several_questions_and_rounds_each_have_their_own_id(replica, server):
    def act(call):
        state = call.params.get("requestState")
        if state is None:
            call.input_required({"who": form(), "pay": link("https://pay.example/1")}, "1")
        elif state == "1":
            call.input_required({"where": ROOTS}, "2")
        else:
            call.result(text(call.params["name"]))

    server.answers["tools/call"] = act
    gateway = await replica(mode="chat", tools=["act"])
    first = await gateway.call()
    second = await answer(gateway, first, "decline")
    assert "https://pay.example/1" in said(second)
    assert "no longer open" in said(await answer(gateway, first))
    state = plain((await answer(gateway, second)).result)["requestState"]
    result = await answer(gateway, second, requestState=state, inputResponses={"where": {"roots": []}})
    assert said(result) == "act"
    assert answers_at(server)[0] == {"who": {"action": "decline"}, "pay": {"action": "accept"}}
    server.validate()


async def test_a_prompt_is_collected_by_its_own_request(replica, server):
    server.answers["prompts/get"] = lambda it: (
        it.result(messages=[]) if "inputResponses" in it.params else it.input_required({"it": form()})
    )
    gateway = await replica(mode="chat")
    asked = await gateway.send("prompts/get", name="brief")
    assert "make the same request again" in said(await answer(gateway, asked, content={"name": "Ada"}))
    assert plain((await gateway.send("prompts/get", name="brief")).result)["messages"] == []
