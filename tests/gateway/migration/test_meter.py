"""What counts as evidence about a modern server on a real socket, behind the gateway's cache."""

from contextlib import suppress

import pytest

from gateway.migration.health import TOOL
from gateway.migration.meter import MeasuredUpstream, Meter
from gateway.protocol.envelope import envelope
from gateway.protocol.jsonrpc import fields
from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.seam import Caller, Request, UpstreamFault, ignore
from gateway.upstream.stack import Stack
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.upstreams import open_server


async def measured(answers, method="tools/call", times=1):
    meter = Meter()
    async with ScriptedServer(answers=answers) as server:
        bare = open_server(UpstreamSettings(url=server.url), Limits(), verified=False)
        stack = Stack(MeasuredUpstream(bare, meter), Limits(), verified=False, mirrors_params=False)
        for _ in range(times):
            with suppress(UpstreamFault):
                await stack.send(Request(method, fields(name="t"), envelope({}), Caller()), ignore)
        await stack.close()
        await bare.close()
    assert not meter.open
    return meter


@pytest.mark.parametrize(
    ("answer", "endings"),
    [
        (text("Done"), ["ok"]),
        ({**text("No such note"), "isError": True}, ["refused"]),
        (lambda call: call.error(-32602), ["refused"]),
        (lambda call: call.error(-32603), ["failed"]),
        (lambda call: call.error(-32021), ["refused"]),
        (lambda call: call.http(502), ["failed"]),
        (lambda call: call.drop(), ["failed"]),
        (lambda call: call.http(413), ["refused"]),
        (lambda call: call.http(401), ["denied"]),
        (lambda call: call.input_required({"who": form()}), []),
    ],
)
async def test_each_ending_is_told_apart(answer, endings):
    assert [sample.ending for sample in (await measured({"tools/call": answer})).samples] == endings


async def test_what_the_cache_answers_is_no_evidence():
    meter = await measured({"tools/list": {"tools": [tool("search")], "ttlMs": 60_000}}, "tools/list", 5)
    assert (len(meter.samples), set(meter.health.listed)) == (1, {TOOL + "search"})


async def test_an_error_is_kept_as_one_short_line_without_its_values():
    words = "Can't find 'the plan' for ada@example.com\x1b in row 48213\nTraceback"
    [sample] = (await measured({"tools/call": {**text(words), "isError": True}})).samples
    assert sample.error == "Can't find … for … in row …"


async def test_a_request_that_is_tried_again_fails_once_and_in_the_gateways_own_words():
    meter = await measured({"tools/list": lambda call: call.http(503)}, "tools/list")
    assert [(sample.ending, "503" in sample.error) for sample in meter.samples] == [("failed", True)]
