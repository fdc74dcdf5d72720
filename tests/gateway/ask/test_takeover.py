"""Which calls `ask` takes over, and what the server and the client then see."""

import asyncio
import sys

import pytest
from msgspec import Raw

from gateway.protocol.envelope import CLIENT_CAPABILITIES, envelope
from gateway.protocol.jsonrpc import fields
from gateway.settings.models import Limits, UpstreamSettings
from gateway.telemetry.report import waits_for_answer
from gateway.upstream.seam import Caller, Challenge, NotSent, OutcomeUnknown, Request, ignore
from tests.gateway.ask.rig import (
    BOTH,
    FORMS,
    SESSION,
    TPS,
    answers_at,
    asks,
    declared,
    link_in,
    said,
    submit,
    until_shown,
    view,
)
from tests.gateway.upstream.calls import plain, until
from tests.support.peers import ROOT
from tests.support.scripted import ROOTS, form, link, text
from tests.support.upstreams import open_server

NAME = {"name": form()}
ADA = {"action": "accept", "content": {"name": "Ada"}}
NO_ROOTS = {"roots": []}


def refuse(exchange, needed=None):
    exchange.error(-32021, "Missing", {"requiredCapabilities": needed or {"elicitation": {"url": {}}}}, 400)


async def test_a_client_without_forms_deletes_a_note(replica, notes):
    gateway = await replica(notes)
    first = await gateway.call("notes_delete", TPS)
    assert waits_for_answer(first) and plain(first.result)["isError"]
    assert "call notes_delete again with the same arguments" in said(first)
    assert link_in(await gateway.call("notes_delete", TPS)) == link_in(first)
    assert await submit(link_in(first), f0="0", f1="on") == 303
    result = await gateway.call("notes_delete", TPS)
    assert said(result).startswith("Deleted note-") and not waits_for_answer(result)
    await until_shown(link_in(first), "You can close this tab")


async def test_the_official_sdks_server_takes_its_state_back(replica, closers):
    command = (sys.executable, str(ROOT / "tests/interop/peers/sdk2_server.py"), "stdio")
    child = open_server(UpstreamSettings(command=command), Limits(), False)
    closers.push_async_callback(child.close)
    gateway = await replica(child)
    await submit(link_in(await gateway.call("greet", {"greeting": "Hello"})), f0="Ada")
    assert said(await gateway.call("greet", {"greeting": "Hello"})) == "Hello, Ada, from 2026-07-28"


async def test_a_held_call_returns_the_result_once_the_person_answers(replica, server):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica(hold_seconds=60)
    url = link_in(await gateway.call())
    held = gateway.call()
    await until(lambda: url.rpartition("/")[2] in gateway.questions.held)
    await submit(url, f0="Ada")
    assert said(await held) == "done"
    first, retry = server.received("tools/call")
    assert (declared(first), declared(retry)) == (BOTH, BOTH)
    assert (retry.params["requestState"], retry.params["inputResponses"]) == ("state", {"name": ADA})


async def test_a_shutdown_ends_the_hold_and_keeps_the_question(replica, server):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica(hold_seconds=600)
    url = link_in(await gateway.call())
    held = gateway.call()
    await until(lambda: url.rpartition("/")[2] in gateway.questions.held)
    gateway.questions.stop_holding()
    assert link_in(await held) == url


async def test_the_retry_has_the_first_bytes_and_the_newest_token(replica, server):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica(name="crm")

    def call(arguments, token):
        params = fields(name="act") | {"arguments": Raw(arguments)}
        caller = Caller(f"Bearer {token}", "alice", token)
        return gateway.upstream.send(Request("tools/call", params, envelope({}), caller), ignore)

    callers, send = [], gateway.server.send
    gateway.server.send = lambda request, notify: callers.append(request.caller) or send(request, notify)
    url = link_in(await call(b'{"b": 1.10, "a":"\\u0041"}', "old-token"))
    assert b"old-token" not in (await gateway.store.load("ask", url.rpartition("/")[2])).value
    await submit(url, f0="Ada")
    assert said(await call(b'{"a":"A","b":1.10}', "new-token")) == "done"
    assert b'{"b": 1.10, "a":"\\u0041"}' in server.received("tools/call")[-1].body
    assert callers[-1].authorization == "Bearer new-token"


@pytest.mark.parametrize("can", [FORMS, {"elicitation": {}}, {"elicitation": BOTH}])
async def test_a_client_that_can_show_the_form_sees_the_servers_own_round(replica, server, can):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica(always=False)
    asked = plain((await gateway.call(can=can)).result)
    assert asked == {"resultType": "input_required", "inputRequests": NAME, "requestState": "state"}
    assert said(await gateway.call(can=can, requestState="state", inputResponses={"name": ADA})) == "done"
    assert [declared(call) for call in server.received("tools/call")] == [can["elicitation"]] * 2


async def test_a_call_that_asks_nothing_is_unchanged_and_needs_no_store(replica, server, tmp_path):
    server.answers["tools/call"] = text("my own fallback")
    gateway = await replica(location=str(tmp_path / "store.db"), always=False)
    await gateway.close()
    assert said(await gateway.call()) == "my own fallback"
    assert [declared(call) for call in server.received("tools/call")] == [None]


async def test_while_the_store_is_down_a_tool_that_has_asked_is_not_run_again(replica, server, tmp_path):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica(location=str(tmp_path / "store.db"))
    assert waits_for_answer(await gateway.call())
    await gateway.close()
    assert "cannot be kept" in said(await gateway.call())
    assert len(server.received("tools/call")) == 1


@pytest.mark.parametrize("always", [True, False])
async def test_a_replica_that_knows_nothing_repeats_no_first_round(replica, server, tmp_path, always):
    server.answers["tools/call"] = asks(NAME)
    one, two = [await replica(location=str(tmp_path / "store.db"), always=always) for _ in range(2)]
    url = link_in(await one.call())
    assert link_in(await two.call()).endswith(url.rpartition("/")[2])
    await submit(url, f0="Ada")
    assert said(await two.call()) == "done"
    assert [declared(call) for call in server.received("tools/call")] == [BOTH if always else None] * 2


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("needed", [{"sampling": {}}, {"elicitation": {}}])
async def test_a_refusal_is_passed_on_and_its_round_is_not_repeated(replica, server, needed, always):
    server.answers["tools/call"] = lambda call: refuse(call, needed)
    assert (await (await replica(always=always)).call()).error.code == -32021
    assert len(server.received("tools/call")) == 1


async def test_a_tool_that_confirms_acts_and_then_wants_a_link_acts_once_a_call(replica, server, tmp_path):
    acts = []

    def tool(call):
        state = call.params.get("requestState")
        if state is None:
            call.input_required(NAME, "confirming")
        elif state == "confirming":
            acts.append(call)
            if "url" in declared(call):
                call.input_required({"pay": link("https://pay.example/1")}, "paying")
            else:
                refuse(call)
        else:
            call.result(text(call.params["inputResponses"]["pay"]["action"]))

    async def confirm(first, second):
        state = plain((await first.call(can=FORMS)).result)["requestState"]
        return await second.call(can=FORMS, requestState=state, inputResponses={"name": ADA})

    server.answers["tools/call"] = tool
    one, two, three = [await replica(location=str(tmp_path / "store.db")) for _ in range(3)]
    url = link_in(await confirm(one, two))
    await submit(url)
    assert (said(await three.call(can=FORMS)), len(acts)) == ("accept", 1)


async def test_a_mixed_round_goes_to_the_client_and_then_to_the_person(replica, server):
    server.answers["tools/call"] = asks({"name": form(), "where": ROOTS})
    gateway, can = await replica(), {"roots": {}}
    asked = plain((await gateway.call(can=can)).result)
    assert asked["inputRequests"] == {"where": ROOTS}
    forged = {"where": NO_ROOTS, "name": {"action": "accept", "content": {"name": "Eve"}}}
    retry = {"can": can, "requestState": asked["requestState"], "inputResponses": forged}
    assert (await gateway.call(caller=Caller(session="other"), **retry)).error.code == -32602
    url = link_in(await gateway.call(**retry))
    assert url.rpartition("/")[2] not in asked["requestState"]
    assert (await gateway.call(**retry)).error.code == -32602
    await submit(url, f0="Ada")
    assert said(await gateway.call(can=can)) == "done"
    assert answers_at(server) == [{"where": NO_ROOTS, "name": ADA}]
    server.validate()


async def test_rounds_may_alternate_between_the_client_and_the_person(replica, server):
    rounds = {None: ({"where": ROOTS}, "1"), "1": (NAME, "2"), "2": ({"again": ROOTS}, "3"), "3": (None, "4")}

    def tool(call):
        state = call.params.get("requestState")
        call.input_required(*rounds[state]) if state in rounds else call.result(text("done"))

    server.answers["tools/call"] = tool
    gateway = await replica()
    assert plain((await gateway.call()).result)["requestState"] == "1"
    await submit(link_in(await gateway.call(requestState="1", inputResponses={"where": NO_ROOTS})), f0="Ada")
    state = plain((await gateway.call()).result)["requestState"]
    bare = plain((await gateway.call(requestState=state, inputResponses={"again": NO_ROOTS})).result)
    assert said(await gateway.call(requestState=bare["requestState"])) == "done"
    assert answers_at(server) == [{"where": NO_ROOTS}, {"name": ADA}, {"again": NO_ROOTS}]
    assert [declared(call) for call in server.received("tools/call")] == [BOTH] * 5


@pytest.mark.parametrize(
    ("method", "params", "result"),
    [
        ("prompts/get", {"name": "brief"}, {"messages": []}),
        ("resources/read", {"uri": "file:///a"}, {"contents": []}),
    ],
)
async def test_a_prompt_or_a_resource_gets_the_link_in_an_error(replica, server, method, params, result):
    server.answers[method] = lambda it: (
        it.result(result) if "inputResponses" in it.params else it.input_required(NAME)
    )
    gateway = await replica()
    first = await gateway.send(method, **params)
    assert first.error and waits_for_answer(first)
    await submit(link_in(first), "decline")
    assert result.items() <= plain((await gateway.send(method, **params)).result).items()
    assert server.received(method)[-1].params["inputResponses"] == {"name": {"action": "decline"}}


@pytest.mark.parametrize(
    ("settings", "caller", "is_served"),
    [
        ({}, Caller(), False),
        ({}, Caller(is_private=True), True),
        ({}, Caller(credential="digest"), True),
        ({"tools": ["other*"]}, SESSION, False),
        ({"tools": ["a?t"]}, SESSION, True),
        ({"mode": "off"}, SESSION, False),
        ({"mode": "auto"}, SESSION, False),
    ],
)
async def test_who_and_what_is_served(replica, server, settings, caller, is_served):
    server.answers["tools/call"] = asks(NAME)
    response = await (await replica(**settings)).call(caller=caller)
    assert (waits_for_answer(response), "inputRequests" in response.result) == (is_served, not is_served)


async def test_forms_and_links_are_declared_on_lists_too(replica, server):
    server.answers["tools/call"] = text("done")
    gateway = await replica()
    await gateway.send("tools/list", can={"roots": {}})
    await gateway.call()
    assert [declared(exchange) for exchange in server.exchanges] == [BOTH, BOTH]


async def test_an_answer_that_provably_did_not_run_can_be_collected_again(replica, server):
    server.answers["tools/call"] = asks(NAME)
    gateway = await replica()
    await submit(link_in(await gateway.call()), f0="Ada")
    server.answers["tools/call"] = lambda call: call.http(401, headers={"Connection": "close"})
    with pytest.raises(Challenge):
        await gateway.call()
    await server.stop()
    with pytest.raises(NotSent):
        await gateway.call()
    await server.start()
    server.answers["tools/call"] = asks(NAME)
    assert said(await gateway.call()) == "done"


async def test_an_answer_that_may_have_run_is_spent(replica, server):
    gateway = await replica()
    for mishap in ("drop", "cancel"):
        call = gateway.call(arguments={"mishap": mishap})
        (await server.next()).input_required(NAME)
        url = link_in(await call)
        await submit(url, f0="Ada")
        call, retry = gateway.call(arguments={"mishap": mishap}), await server.next()
        retry.drop() if mishap == "drop" else call.cancel()
        with pytest.raises((OutcomeUnknown, asyncio.CancelledError)):
            await call
        call, anew = gateway.call(arguments={"mishap": mishap}), await server.next()
        assert "inputResponses" not in anew.params
        anew.input_required(NAME)
        assert link_in(await call) != url


async def test_a_server_may_ask_only_so_often(replica, server):
    server.answers["tools/call"] = lambda call: call.input_required(NAME)
    gateway = await replica(limits={"input_rounds": 2})
    url = link_in(await gateway.call())
    await submit(url, f0="Ada")
    assert link_in(await gateway.call()) == url
    assert await submit(url, f0="late") == 409
    assert "Question 2 of 2" in await view(url)
    await submit(url, number=2, f0="Ada")
    last = await gateway.call()
    assert "limits.input_rounds (2)" in said(last) and not waits_for_answer(last)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (form(address={"type": "object"}), "'address' cannot be shown"),
        (form(age={"type": "number", "minimum": "NaN"}), "must be numbers"),
        (form(tags={"type": "array"}), "needs options"),
        ({"method": "elicitation/create"}, "malformed"),
        ({"method": "elicitation/create", "params": {"mode": "url", "message": "Go"}}, "needs a url"),
    ],
)
async def test_a_malformed_question_fails_the_call_and_says_why(replica, server, entry, cause):
    server.answers["tools/call"] = asks({"it": entry})
    assert cause in (await (await replica()).call()).error.message


@pytest.mark.parametrize(
    ("method", "params"), [("resources/read", {"uri": "a:b"}), ("prompts/get", {"name": "a"})]
)
async def test_a_collected_result_is_not_for_caching(replica, server, method, params):
    server.answers[method] = lambda it: (
        it.result(ttlMs=60_000, cacheScope="public")
        if "inputResponses" in it.params
        else it.input_required(NAME)
    )
    gateway = await replica()
    await submit(link_in(await gateway.send(method, **params)), f0="Ada")
    collected = plain((await gateway.send(method, **params)).result)
    assert (collected["ttlMs"], collected["cacheScope"]) == (0, "private")


async def test_every_page_of_a_list_with_the_answer_tool_is_private(replica, server):
    server.answers["tools/list"] = lambda it: it.result(
        {} if "cursor" in it.params else {"nextCursor": "2"}, tools=[], cacheScope="public"
    )
    gateway = await replica(mode="chat")
    pages = [await gateway.send("tools/list"), await gateway.send("tools/list", cursor="2")]
    assert [plain(page.result)["cacheScope"] for page in pages] == ["private"] * 2


async def test_a_server_hears_of_no_extension_of_forms_that_the_page_would_leave_out(replica, server):
    server.answers["tools/call"] = text("done")
    await (await replica()).call(can={"extensions": {"openai/elicitation": {"form": {}}, "a/b": {}}})
    assert server.received("tools/call")[0].meta[CLIENT_CAPABILITIES]["extensions"] == {"a/b": {}}
