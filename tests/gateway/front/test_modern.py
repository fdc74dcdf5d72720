import json

import mcp
import pytest
from aiohttp import web
from multidict import CIMultiDict

from gateway.front.entrance import Entrance, fixed_entrance
from gateway.front.modern import ModernEndpoint, is_modern
from gateway.front.server import Front
from gateway.protocol.envelope import (
    ACKNOWLEDGED,
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    LISTEN,
    PROTOCOL_VERSION,
    SUBSCRIPTION_ID,
)
from gateway.protocol.reading import decode
from gateway.protocol.sse import KEEP_ALIVE
from tests.gateway.front.harness import ENVELOPE, bearer, fetch, running, settings
from tests.support.scripted import form, text

VERSION = "MCP-Protocol-Version"
FILTER = {"notifications": {"toolsListChanged": True}}
USERS = {"mode": "tokens", "tokens_env": {"alice": "ALICE", "bob": "BOB"}}
TASK = {"resultType": "task", "taskId": "task.1", "status": "working"}


@pytest.fixture
def tokens(monkeypatch):
    monkeypatch.setenv("ALICE", "alice-secret")
    monkeypatch.setenv("BOB", "bob-secret")


def outcomes(it):
    return [report.outcome for report in it.reports]


@pytest.mark.parametrize(
    ("headers", "method", "meta", "modern"),
    [
        ({VERSION: "2026-07-28"}, "tools/list", ENVELOPE, True),
        ({VERSION: "2026-07-28"}, "tools/list", {}, True),
        ({VERSION: "2026-07-28", "Mcp-Session-Id": "s"}, "tools/list", ENVELOPE, True),
        ({}, "tools/list", ENVELOPE, True),
        ({VERSION: "2026-07-28"}, "initialize", {}, False),
        ({VERSION: "2025-11-25", "Mcp-Session-Id": "s"}, "tools/list", ENVELOPE, False),
        ({}, "tools/list", 7, False),
    ],
)
def test_the_envelope_and_the_version_header_decide_the_era(headers, method, meta, modern):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta}})
    assert is_modern(CIMultiDict(headers), decode(body.encode())) is modern


async def test_both_rounds_of_a_call_pass_untouched_and_are_reported():
    async with running() as it:
        params = {"name": "grüße", "arguments": {"n": 2**70}}
        reply = it.client.ask("tools/call", params, id="0", headers={"mcp-param-Region": "=?base64?w6k=?="})
        call = await it.server.next()
        assert call.params == {**params, "_meta": ENVELOPE}
        assert call.headers["Mcp-Param-Region"] == "=?base64?w6k=?="
        call.input_required({"who": form()}, state="opaque")
        assert await reply.next() == call.sent[0] | {"id": "0"}
        assert not reply.is_stream

        params |= {"requestState": "opaque", "inputResponses": {"who": {"action": "decline"}}}
        reply = it.client.ask("tools/call", params)
        call = await it.server.next()
        assert call.params == {**params, "_meta": ENVELOPE}
        call.result(text("no"), isError=True)
        await reply.result()
        it.server.validate()
        assert outcomes(it) == ["ok", "tool_error"]
        report = it.reports[0]
        assert (report.client.name, report.client.era) == ("modern-wire", "modern")
        assert (report.upstream, report.method, report.tool) == ("new", "tools/call", "grüße")


@pytest.mark.parametrize(
    ("meta", "headers", "code"),
    [
        (None, {}, -32602),
        ([], {}, -32602),
        ({PROTOCOL_VERSION: "2026-07-28"}, {}, -32602),
        ({CLIENT_CAPABILITIES: {}}, {}, -32602),
        (ENVELOPE | {CLIENT_CAPABILITIES: "all"}, {}, -32602),
        (ENVELOPE, {VERSION: None}, -32020),
        (ENVELOPE, {VERSION: "2025-11-25"}, -32020),
        (ENVELOPE, {"Mcp-Method": None}, -32020),
        (ENVELOPE, {"Mcp-Method": "Tools/Call"}, -32020),
        (ENVELOPE, {"Mcp-Name": None}, -32020),
        (ENVELOPE, {"Mcp-Name": "other"}, -32020),
        (ENVELOPE, {"Mcp-Name": "=?base64?!?="}, -32020),
        (ENVELOPE, {"Mcp-Param-City": "Zürich"}, -32020),
        (ENVELOPE | {PROTOCOL_VERSION: "1900-01-01"}, {VERSION: "1900-01-01"}, -32022),
    ],
)
async def test_a_faulty_request_gets_400_and_its_code_without_reaching_the_server(meta, headers, code):
    async with running() as it:
        reply = await it.client.use(meta=meta, headers=headers, id=0)
        message = await reply.next()
        assert (reply.status, message["id"], message["error"]["code"]) == (400, 0, code)
        assert it.server.exchanges == []


@pytest.mark.parametrize("info", [{}, {CLIENT_INFO: None}, {CLIENT_INFO: {"name": 7}}])
async def test_client_info_is_optional(info):
    async with running() as it:
        await it.client.ask(meta={PROTOCOL_VERSION: "2026-07-28", CLIENT_CAPABILITIES: {}, **info}).result()
        assert it.reports[0].client.name == ""


async def test_initialize_is_refused_naming_the_version_and_never_passed_on():
    async with running() as it:
        reply = await it.client.request("initialize", {"protocolVersion": "2025-11-25"})
        refusal = await reply.error()
        assert (reply.status, refusal["code"]) == (400, -32022)
        assert refusal["data"] == {"supported": ["2026-07-28"], "requested": "2025-11-25"}
        reply = await it.client.ask("initialize")
        assert (reply.status, (await reply.error())["code"]) == (404, -32601)
        assert it.server.exchanges == []


async def test_a_notification_is_accepted_and_a_response_is_not():
    async with running() as it:
        reply = await it.client.notify("notifications/cancelled", {"requestId": 1})
        assert (reply.status, reply.body) == (202, b"")
        assert (await it.client.answer({"id": 1}, {})).status == 400


async def test_without_a_modern_upstream_the_official_client_falls_back_to_initialize():
    front = Front(fixed_entrance(settings()))
    endpoint = ModernEndpoint(front, lambda *_: None, lambda _: None)
    statuses = []

    async def either_era(request, caller):
        message = decode(await request.read())
        if is_modern(request.headers, message):
            response = await endpoint.serve(request, caller, message)
            statuses.append((response.status, decode(response.body).error.code))
            return response
        if message.method != "initialize":
            return web.Response(status=202)
        result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": ENVELOPE[CLIENT_INFO]}
        return web.json_response({"jsonrpc": "2.0", "id": message.id, "result": result})

    front.route("POST", "/mcp", either_era)
    await front.start()
    async with mcp.Client(front.url + "/mcp") as client:
        assert client.protocol_version == "2025-11-25"
    await front.close()
    assert statuses == [(400, -32600)]


@pytest.mark.parametrize(
    ("code", "sent", "status"),
    [(-32601, 200, 404), (-32021, 400, 400), (-32602, 400, 400), (-32602, 200, 200)],
)
async def test_the_servers_error_keeps_its_body_and_gets_the_specified_status(code, sent, status):
    async with running() as it:
        reply = it.client.use()
        (await it.server.next()).error(code, "No", {"why": 1}, sent)
        assert await reply.error() == {"code": code, "message": "No", "data": {"why": 1}}
        assert (reply.status, outcomes(it)) == (status, ["refused"])


async def test_a_failing_server_gives_an_error_with_a_gateway_status():
    async with running() as it:
        reply = it.client.use()
        (await it.server.next()).http(429, "slow down", {"Retry-After": "7"}, "text/plain")
        assert (await reply.error())["code"] == -32603
        assert (reply.status, reply.headers["Retry-After"]) == (429, "7")
        reply = it.client.use()
        (await it.server.next()).drop()
        assert "the outcome is unknown" in (await reply.error())["message"]
        assert (reply.status, outcomes(it)) == (502, ["failed", "failed"])


@pytest.mark.parametrize(
    ("accept", "streamed"),
    [(None, True), ("*/*", True), ("text/event-stream", True), ("application/json", False)],
)
async def test_a_notification_starts_a_stream_if_the_client_takes_one(accept, streamed):
    async with running() as it:
        reply = it.client.use(meta=ENVELOPE | {"progressToken": 5}, headers={"Accept": accept})
        call = await it.server.next()
        await call.progress(1)
        call.result(text("done"))
        *notifications, answer = await reply.rest()
        assert [each["params"] for each in notifications] == [{"progressToken": 5, "progress": 1}] * streamed
        assert (reply.is_stream, answer["result"]["content"]) == (streamed, text("done")["content"])


async def test_the_answer_is_of_a_type_that_the_client_accepts():
    async with running() as it:
        reply = await it.client.ask(headers={"Accept": "text/event-stream"})
        assert reply.is_stream
        await reply.result()
        assert (await it.client.ask(headers={"Accept": "text/html"})).status == 406
        assert (await it.client.ask(LISTEN, FILTER, headers={"Accept": "application/json"})).status == 406


async def test_accept_may_come_as_two_header_lines():
    async with running() as it:
        headers = [(VERSION, "2026-07-28"), ("Mcp-Method", "tools/call"), ("Mcp-Name", "greet")]
        headers += [("Accept", "application/json"), ("Accept", "text/event-stream")]
        params = {"name": "greet", "_meta": ENVELOPE | {"progressToken": 5}}

        async def answer(call):
            await call.progress(1)
            call.result(text("done"))

        it.server.answers["tools/call"] = answer
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        response = await fetch(it.client.url, "POST", headers=headers, json=message)
        assert response.content_type == "text/event-stream"
        assert "notifications/progress" in await response.text()


async def test_a_silent_call_gets_keep_alives_and_then_its_answer():
    async with running(http={"keep_alive_seconds": 0.05}) as it:
        reply = it.client.use()
        call = await it.server.next()
        await reply.saw(KEEP_ALIVE * 2)
        call.http(401)
        assert (await reply.error())["data"] == {"status": 401}
        assert (reply.status, outcomes(it)) == (200, ["denied"])


async def test_hanging_up_cancels_the_call():
    async with running() as it:
        reply = it.client.use()
        call = await it.server.next()
        assert it.endpoint.in_flight == 1
        await reply.drop()
        await call.cancelled()
        assert (it.endpoint.in_flight, outcomes(it)) == (0, ["cancelled"])


async def test_past_the_limit_a_call_is_refused_naming_the_setting():
    async with running() as it:
        it.entrance = Entrance(settings(limits={"calls": 1}))
        first = it.client.use()
        call = await it.server.next()
        second = await it.client.use()
        assert second.status == 503
        assert "limits.calls" in (await second.error())["message"]
        call.result(text("done"))
        await first.result()
        await it.client.ask().result()


@pytest.mark.parametrize("ender", ["server", "gateway"])
async def test_a_listen_carries_the_clients_id_to_its_graceful_end(ender):
    async with running() as it:
        reply = it.client.ask(LISTEN, FILTER, id="mine")
        listen = await it.server.next(LISTEN)
        await listen.acknowledge()
        await listen.notify("notifications/tools/list_changed", _meta={"vendor": 1})
        assert (await reply.next(ACKNOWLEDGED))["params"] == FILTER | {"_meta": {SUBSCRIPTION_ID: "mine"}}
        assert (await reply.next())["params"] == {"_meta": {SUBSCRIPTION_ID: "mine", "vendor": 1}}
        assert it.endpoint.in_flight == 0
        if ender == "server":
            listen.result(_meta={SUBSCRIPTION_ID: listen.id})
        else:
            it.endpoint.end_listens()
            await listen.cancelled()
        result = {"resultType": "complete", "_meta": {SUBSCRIPTION_ID: "mine"}}
        assert await reply.rest() == [{"jsonrpc": "2.0", "id": "mine", "result": result}]


async def start_task(it, headers=None):
    reply = it.client.use(headers=headers)
    (await it.server.next()).result(TASK)
    return (await reply.result())["taskId"]


async def test_a_task_keeps_its_id_when_the_gateway_verifies_no_one():
    async with running() as it:
        assert await start_task(it, bearer("any")) == "task.1"


async def test_a_task_is_known_only_to_the_principal_who_started_it(tokens):
    async with running(auth=USERS) as it:
        alice, bob = bearer("alice-secret"), bearer("bob-secret")
        task_id = await start_task(it, alice)
        for guess in (task_id, "task.1"):
            for method in ("tasks/get", "tasks/update", "tasks/cancel"):
                assert (await it.client.ask(method, {"taskId": guess}, headers=bob).error())["code"] == -32602
            watch = {"notifications": {"taskIds": [guess]}}
            assert (await it.client.ask(LISTEN, watch, headers=bob).error())["code"] == -32602
        assert len(it.server.exchanges) == 1

        reply = it.client.ask("tasks/get", {"taskId": task_id}, headers=alice)
        poll = await it.server.next()
        assert poll.params["taskId"] == poll.headers["Mcp-Name"] == "task.1"
        poll.result(taskId="task.1", status="completed")
        assert (await reply.result())["taskId"] == task_id

        reply = it.client.ask(LISTEN, {"notifications": {"taskIds": [task_id]}}, headers=alice)
        listen = await it.server.next(LISTEN)
        assert listen.params["notifications"] == {"taskIds": ["task.1"]}
        await listen.acknowledge()
        await listen.notify("notifications/tasks", taskId="task.1")
        assert (await reply.next())["params"]["notifications"] == {"taskIds": [task_id]}
        assert (await reply.next())["params"]["taskId"] == task_id


async def test_a_task_is_bound_to_the_forwarded_headers_too(tokens):
    async with running() as it:
        upstream = {"url": it.server.url, "forward_headers": ["X-User"]}
        it.entrance = Entrance(settings(auth=USERS, upstreams={"new": upstream}))
        application = bearer("alice-secret")
        task = {"taskId": await start_task(it, application | {"X-User": "ann"})}
        for other in ({"X-User": "ben"}, {}):
            refusal = await it.client.ask("tasks/get", task, headers=application | other).error()
            assert refusal["message"] == "Unknown task"
        reply = it.client.ask("tasks/get", task, headers=application | {"X-User": "ann"})
        (await it.server.next()).result(taskId="task.1", status="completed")
        assert (await reply.result())["taskId"] == task["taskId"]


async def test_gateways_with_the_same_task_key_know_the_same_tasks(tokens, monkeypatch):
    ids = []
    for key in ("one", "one", "another"):
        monkeypatch.setenv("TASK_KEY", key)
        async with running(auth=USERS | {"task_key_env": "TASK_KEY"}) as it:
            ids.append(await start_task(it, bearer("alice-secret")))
    assert ids[0] == ids[1] != ids[2]
