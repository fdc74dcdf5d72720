import asyncio
import time

import pytest

from gateway.backoff import Backoff
from gateway.settings.models import Limits
from gateway.upstream import retry
from gateway.upstream.retry import Retry
from gateway.upstream.seam import Challenge, NotSent, OutcomeUnknown
from gateway.upstream.stack import Stack
from tests.gateway.upstream.calls import start

READ = "resources/read", {"uri": "a:b"}


async def test_a_tool_call_that_found_the_server_down_arrives_once_it_is_up(server, connect):
    upstream, refused = connect(), asyncio.Event()

    class Noticing:
        async def send(self, request, notify):
            try:
                return await upstream.send(request, notify)
            finally:
                refused.set()

    await server.stop()
    call = start(Retry(Noticing(), Limits(attempts=20, retry_seconds=60)), "tools/call", {"name": "pay"})
    await refused.wait()
    await server.start()
    (await server.next()).result()
    assert (await call).result
    assert len(server.exchanges) == 1


@pytest.mark.parametrize("failure", [lambda e: e.drop(), lambda e: e.http(503, headers={"Retry-After": "0"})])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", {"name": "pay"}),
        ("resources/read", {"uri": "a:b", "requestState": ""}),
        ("prompts/get", {"name": "p", "inputResponses": {}}),
        ("tasks/update", {"taskId": "t"}),
        ("vendor/anything", {}),
    ],
)
async def test_what_may_have_had_an_effect_is_never_sent_twice(server, stacked, failure, method, params):
    server.answers[method] = failure
    with pytest.raises(OutcomeUnknown):
        await start(stacked(), method, params)
    assert len(server.received(method)) == 1


async def test_a_read_is_sent_again_under_a_new_id_once_retry_after_has_passed(server, stacked):
    read = start(stacked(retry_seconds=60), *READ)
    (await server.next()).drop()
    (await server.next()).http(429, headers={"Retry-After": "1"})
    asked = time.monotonic()
    (await server.next()).result(contents=[])
    assert time.monotonic() - asked >= 1
    assert (await read).result
    assert len({exchange.id for exchange in server.exchanges}) == 3


@pytest.mark.parametrize(
    ("limits", "failure", "fault", "attempts"),
    [
        ({"attempts": 2}, lambda e: e.http(502), OutcomeUnknown, 2),
        ({"attempts": 1}, lambda e: e.http(502), OutcomeUnknown, 1),
        ({"retry_seconds": 0}, lambda e: e.http(502), OutcomeUnknown, 1),
        ({}, lambda e: e.http(503, headers={"Retry-After": "3600"}), OutcomeUnknown, 1),
        ({"message_bytes": 10}, lambda e: e.result(), OutcomeUnknown, 1),
        ({}, lambda e: e.http(404), NotSent, 1),
        ({}, lambda e: e.http(401), Challenge, 1),
    ],
)
async def test_retries_stop_at_the_limits_or_when_hopeless(server, stacked, limits, failure, fault, attempts):
    server.answers["resources/read"] = failure
    with pytest.raises(fault):
        await start(stacked(**limits), *READ)
    assert len(server.exchanges) == attempts


async def test_cancelling_a_repeat_ends_the_request(server, stacked):
    read = start(stacked(), *READ)
    (await server.next()).http(502)
    repeat = await server.next()
    read.cancel()
    await repeat.cancelled()
    assert read.cancelled()


async def test_an_answer_outlasts_the_attempts_while_the_server_is_too_far_down_to_list_its_tools(
    server, connect, closers
):
    upstream, refusals = connect(), asyncio.Queue()

    class Noticing:
        async def send(self, request, notify):
            try:
                return await upstream.send(request, notify)
            except NotSent:
                refusals.put_nowait(request.method)
                raise

    stack = Stack(Noticing(), Limits(attempts=1, retry_seconds=60), verified=False, mirrors_params=True)
    closers.push_async_callback(stack.close)
    server.answers.update({"tools/list": {"tools": []}, "tools/call": {"content": []}})
    await server.stop()
    answer = start(stack, "tools/call", {"name": "pay", "inputResponses": {}})
    assert await refusals.get() == "tools/list"
    with pytest.raises(NotSent):
        await start(stack, "tools/call", {"name": "pay"})
    await server.start()
    assert (await answer).result
    assert len(server.received("tools/call")) == 1


@pytest.mark.usefixtures("steady_clock")
async def test_the_last_try_is_made_when_retry_seconds_are_over(server, stacked, monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", Backoff(3600, 3600))
    server.answers["resources/read"] = lambda exchange: exchange.http(502)
    with pytest.raises(OutcomeUnknown):
        await start(stacked(retry_seconds=2, attempts=2), *READ)
    assert len(server.exchanges) == 2
