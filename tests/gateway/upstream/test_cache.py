import time

import pytest

from gateway.protocol.envelope import CLIENT_CAPABILITIES, CLIENT_INFO, LISTEN
from tests.gateway.upstream.calls import ALICE, BOB, Heard, plain, start, until

READ = "resources/read", {"uri": "a:b"}
LONG = {"ttlMs": 600_000}


@pytest.fixture
def fetches(server):
    """Whether a request reached the server."""

    async def fetches(*args, **options):
        before = len(server.exchanges)
        await start(*args, **options)
        return len(server.exchanges) > before

    for method in ("resources/read", "resources/list", "prompts/list", "server/discover", "tools/call"):
        server.answers[method] = LONG
    server.answers["tools/list"] = {"tools": [], **LONG}
    return fetches


async def test_a_hit_has_its_lifetime_reduced(server, stacked, fetches):
    stack = stacked()
    first, hit = await start(stack, "tools/list"), await start(stack, "tools/list")
    assert 500_000 < plain(hit.result)["ttlMs"] < 600_000 == plain(first.result)["ttlMs"]
    assert len(server.exchanges) == 1


async def test_an_entry_expires(server, stacked, fetches):
    server.answers["resources/read"] = {"ttlMs": 20}
    stack = stacked()
    await start(stack, *READ)
    expires = time.monotonic() + 0.02
    await until(lambda: time.monotonic() > expires, "the lifetime to pass")
    assert await fetches(stack, *READ)


@pytest.mark.parametrize(
    ("params", "result"),
    [
        ({}, {"ttlMs": 0}),
        ({}, {"ttlMs": -1}),
        ({}, {"ttlMs": None}),
        ({}, {"ttlMs": "long"}),
        ({}, {"resultType": "input_required", **LONG}),
        ({"requestState": "s"}, LONG),
        ({"inputResponses": {}}, LONG),
    ],
)
async def test_stale_interim_and_answered_results_are_not_kept(server, stacked, fetches, params, result):
    server.answers["resources/read"] = result
    stack = stacked()
    await start(stack, "resources/read", {"uri": "a:b", **params})
    assert await fetches(stack, "resources/read", {"uri": "a:b", **params})


@pytest.mark.parametrize(
    ("verified", "scope", "shared"),
    [(True, "public", True), (True, "private", False), (True, None, False), (False, "public", False)],
)
async def test_only_verified_callers_share_and_only_the_public(
    server, stacked, fetches, verified, scope, shared
):
    server.answers["resources/read"] = {"cacheScope": scope, **LONG}
    stack = stacked(verified)
    await start(stack, *READ, ALICE)
    assert not await fetches(stack, *READ, ALICE)
    assert await fetches(stack, *READ, BOB) != shared


async def test_the_key_holds_what_can_change_a_result_and_nothing_else(stacked, fetches):
    stack = stacked()
    await start(stack, *READ)
    incidental = {"progressToken": 1, "traceparent": "t", CLIENT_INFO: {"name": "c", "version": "1"}}
    assert not await fetches(stack, *READ, meta=incidental)
    assert await fetches(stack, "resources/read", {"uri": "a:c"})
    assert await fetches(stack, *READ, meta={CLIENT_CAPABILITIES: {"roots": {}}})
    assert await fetches(stack, *READ, meta={"example.com/locale": "de"})


async def test_a_fresh_request_reaches_the_server_and_replaces_the_entry(server, stacked, fetches):
    stack = stacked()
    await start(stack, *READ)
    server.answers["resources/read"] = {"ttlMs": 0}
    assert await fetches(stack, *READ, fresh=True)
    assert await fetches(stack, *READ)


async def test_the_least_recently_used_entry_makes_room(server, stacked, fetches):
    server.answers["resources/read"] = {"text": "x" * 10_000, **LONG}
    stack = stacked(cache_bytes=25_000)
    fetched = [await fetches(stack, "resources/read", {"uri": uri}) for uri in "abacab"]
    assert fetched == [True, True, False, True, False, True]


@pytest.mark.parametrize("scope", ["private", "public"])
async def test_callers_read_what_their_tool_calls_wrote(server, stacked, fetches, scope):
    server.answers["resources/read"] = {"cacheScope": scope, **LONG}
    stack, reads = stacked(verified=True), [READ, ("resources/list", {}), ("prompts/list", {})]
    for read in reads:
        await start(stack, *read, ALICE)
    await start(stack, "resources/list", {}, BOB)
    await start(stack, "tools/call", {"name": "write"}, ALICE)
    assert [await fetches(stack, *read, ALICE) for read in reads] == [True, True, False]
    assert not await fetches(stack, "resources/list", {}, BOB)


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("tools/list_changed", ("tools/list",)),
        ("prompts/list_changed", ("prompts/list",)),
        ("resources/list_changed", ("resources/list",)),
        ("resources/updated", READ),
    ],
)
async def test_a_change_invalidates_before_it_is_relayed(server, stacked, fetches, change, read):
    stack, refetched = stacked(), []

    async def read_again(notification):
        refetched.append(await fetches(stack, *read))

    await start(stack, *read)
    listen = start(stack, LISTEN, {"notifications": {}}, notify=read_again, param_headers={})
    stream = await server.next(LISTEN)
    await stream.acknowledge()
    await stream.notify(f"notifications/{change}", uri="a:b/part")
    stream.result()
    await listen
    assert refetched == [False, True]


async def test_a_result_that_was_overtaken_by_a_change_is_not_kept(server, stacked):
    stack, heard = stacked(), Heard()
    listen = start(stack, LISTEN, {"notifications": {}}, notify=heard.notify)
    read = start(stack, *READ)
    overtaken, stream = await server.next(), await server.next(LISTEN)
    await stream.notify("notifications/resources/updated", uri="a:b")
    stream.result()
    await listen
    overtaken.result(text="old", **LONG)
    await read
    server.answers["resources/read"] = {"text": "new"}
    assert plain((await start(stack, *READ)).result)["text"] == "new"


@pytest.mark.parametrize(
    ("code", "method", "params", "outdated"),
    [
        (-32022, "tools/call", {"name": "t"}, "server/discover"),
        (-32020, "tools/call", {"name": "t"}, "tools/list"),
        (-32602, "prompts/list", {"cursor": "gone"}, "prompts/list"),
    ],
)
async def test_an_error_drops_what_it_shows_to_be_outdated(
    server, stacked, fetches, code, method, params, outdated
):
    stack = stacked()
    await start(stack, outdated)
    server.answers[method] = lambda exchange: exchange.error(code, status=400)
    await start(stack, method, params, param_headers={})
    assert await fetches(stack, outdated)
