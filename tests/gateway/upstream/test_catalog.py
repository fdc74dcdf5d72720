import asyncio

import pytest

from gateway.protocol.envelope import LISTEN
from gateway.upstream import catalog
from gateway.upstream.seam import Caller, NotSent
from tests.gateway.upstream.calls import ALICE, ANYONE, BOB, META, plain, start
from tests.support.scripted import tool

CALL = "tools/call", {"name": "sql", "arguments": {"region": "eu"}}
INVALID = tool("bad", size={"type": "number", "x-mcp-header": "Size"})


def sql(header="Region"):
    return tool("sql", region={"type": "string", "x-mcp-header": header})


@pytest.fixture(autouse=True)
def serving(server, monkeypatch):
    monkeypatch.setattr(catalog, "RELIST_SECONDS", 600)
    server.tools = [sql()]
    server.answers["tools/call"] = {"content": []}
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=server.tools)


def mirrored(server):
    return [
        {name: value for name, value in exchange.headers.items() if name.startswith("Mcp-Param-")}
        for exchange in server.received("tools/call")
    ]


@pytest.mark.parametrize("cursor", ["2", ""])
async def test_calls_without_a_list_share_one_fetch_of_every_page(server, stacked, cursor):
    pages = {None: {"tools": [tool("first")], "nextCursor": cursor}, cursor: {"tools": [sql()]}}
    server.answers["tools/list"] = lambda exchange: exchange.result(pages[exchange.params.get("cursor")])
    stack = stacked()
    await asyncio.gather(*(start(stack, *CALL, meta={"progressToken": 1}) for _ in range(20)))
    assert mirrored(server) == [{"Mcp-Param-Region": "eu"}] * 20
    assert ["progressToken" in exchange.meta for exchange in server.received("tools/list")] == [False, False]
    server.validate()


async def test_a_first_page_with_an_empty_cursor_is_not_taken_for_the_whole_list(server, stacked):
    pages = {None: {"tools": [tool("first")], "nextCursor": ""}, "": {"tools": [sql()]}}
    server.answers["tools/list"] = lambda exchange: exchange.result(pages[exchange.params.get("cursor")])
    stack = stacked()
    await start(stack, "tools/list")
    await start(stack, *CALL)
    assert mirrored(server) == [{"Mcp-Param-Region": "eu"}]


@pytest.mark.parametrize("refuses", [False, True])
async def test_an_empty_cursor_on_the_only_page_costs_one_more_request(server, stacked, refuses):
    server.answers["tools/list"] = lambda e: (
        e.error(-32602) if refuses and "cursor" in e.params else e.result(tools=[sql()], nextCursor="")
    )
    stack = stacked()
    for _ in range(3):
        await start(stack, *CALL)
    assert (mirrored(server), len(server.received("tools/list"))) == ([{"Mcp-Param-Region": "eu"}] * 3, 2)


async def test_with_the_cache_off_lists_reach_the_server_and_calls_need_none(server, stacked):
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=server.tools, ttlMs=600_000)
    stack = stacked(cache_bytes=0)
    for _ in range(2):
        await start(stack, "tools/list")
        await start(stack, *CALL)
    assert (mirrored(server), len(server.received("tools/list"))) == ([{"Mcp-Param-Region": "eu"}] * 2, 2)


async def test_equal_lists_are_held_once_for_all_callers(server, stacked):
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=server.tools, ttlMs=600_000)
    stack = stacked()
    hers, his, cached = [await start(stack, "tools/list", {}, caller) for caller in (ALICE, BOB, ALICE)]
    assert hers.result["tools"] is his.result["tools"] is cached.result["tools"]
    assert len(server.exchanges) == 2


async def test_invalidating_the_catalog_reaches_past_a_cached_list(server, stacked):
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=server.tools, ttlMs=600_000)
    stack = stacked()
    await start(stack, "tools/list")
    server.tools = [sql("Zone")]
    stack.catalog.invalidate(ANYONE)
    assert plain((await stack.catalog.find("sql", META, ANYONE)).definition) == sql("Zone")


async def test_calls_that_mismatch_together_share_one_new_list(server, stacked):
    stack, answer = stacked(), server.answers.pop("tools/call")
    calls = [start(stack, *CALL) for _ in range(5)]
    refused = [await server.next("tools/call") for _ in calls]
    server.tools, server.answers["tools/call"] = [sql("Zone")], answer
    for exchange in refused:
        exchange.error(-32020, status=400)
    await asyncio.gather(*calls)
    assert (mirrored(server)[5:], len(server.received("tools/list"))) == ([{"Mcp-Param-Zone": "eu"}] * 5, 2)


async def test_a_cancelled_call_leaves_the_fetch_to_the_others(server, stacked):
    del server.answers["tools/list"]
    stack = stacked()
    first, second = start(stack, *CALL), start(stack, *CALL)
    listing = await server.next()
    first.cancel()
    listing.result(tools=[sql()])
    await second
    assert mirrored(server) == [{"Mcp-Param-Region": "eu"}]


async def test_a_list_that_passes_through_feeds_only_that_callers_index(server, stacked):
    stack = stacked()
    await start(stack, "tools/list", {}, ALICE)
    server.tools = []
    assert plain((await stack.catalog.find("sql", META, ALICE)).definition) == sql()
    assert await stack.catalog.find("sql", META, BOB) is None


async def test_a_memo_lasts_as_long_as_its_definition(server, stacked):
    stack = stacked()
    (await stack.catalog.find("sql", META, ANYONE)).memo["seen"] = True
    await start(stack, "tools/list")
    assert (await stack.catalog.find("sql", META, ANYONE)).memo == {"seen": True}
    server.tools = [sql("Zone")]
    await start(stack, "tools/list")
    assert (await stack.catalog.find("sql", META, ANYONE)).memo == {}


async def test_unknown_names_do_not_each_cause_a_list_but_a_new_tool_is_found(server, stacked, monkeypatch):
    stack = stacked()
    for number in range(10):
        await start(stack, "tools/call", {"name": f"unknown{number}"})
    assert (len(server.received("tools/list")), len(server.received("tools/call"))) == (1, 10)
    server.tools.append(tool("new"))
    monkeypatch.setattr(catalog, "RELIST_SECONDS", 0)
    assert await stack.catalog.find("new", META, ANYONE)


@pytest.mark.parametrize(
    "refusal",
    [
        lambda e: e.error(-32601, status=404),
        lambda e: e.http(403),
        lambda e: e.http(500),
        lambda e: e.result(tools={}),
        lambda e: e.result(tools=[7, {"name": 7}], nextCursor=7),
    ],
)
async def test_a_server_that_will_not_list_is_still_called(server, stacked, refusal):
    server.answers["tools/list"] = refusal
    assert (await start(stacked(attempts=1), *CALL)).result


async def test_a_server_that_is_down_does_not_look_like_one_without_the_tool(server, stacked):
    stack = stacked(attempts=1)
    await server.stop()
    with pytest.raises(NotSent):
        await stack.catalog.find("sql", META, ANYONE)
    await server.start()
    assert await stack.catalog.find("sql", META, ANYONE)


async def test_endless_pages_stop_at_the_limit(server, stacked, caplog):
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=[], nextCursor=str(exchange.id))
    assert await stacked(list_pages=3).catalog.find("sql", META, ANYONE) is None
    assert len(server.exchanges) == 3
    assert "limits.list_pages" in caplog.text


async def test_a_mismatch_refreshes_past_the_cache_and_retries_once(server, stacked):
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=server.tools, ttlMs=600_000)
    server.answers["tools/call"] = lambda exchange: exchange.error(-32020, status=400)
    stack = stacked()
    await start(stack, "tools/list")
    server.tools = [sql("Zone")]
    assert (await start(stack, *CALL)).error.code == -32020
    assert mirrored(server) == [{"Mcp-Param-Region": "eu"}, {"Mcp-Param-Zone": "eu"}]


async def test_a_list_change_empties_the_index_even_of_a_list_on_its_way(server, stacked):
    stack, answer = stacked(), server.answers.pop("tools/list")
    listing, listen = start(stack, "tools/list"), start(stack, LISTEN, {"notifications": {}})
    overtaken, stream = await server.next(), await server.next(LISTEN)
    await stream.notify("notifications/tools/list_changed")
    stream.result()
    await listen
    overtaken.result(tools=[sql("Old")])
    await listing
    server.answers["tools/list"] = answer
    await start(stack, *CALL)
    assert mirrored(server) == [{"Mcp-Param-Region": "eu"}]


async def test_an_invalid_tool_is_removed_only_where_the_gateway_mirrors(server, stacked, caplog):
    server.tools = [INVALID, sql()]
    lists = [
        await start(stacked(), "tools/list"),
        await start(stacked(), "tools/list", param_headers={}),
        await start(stacked(mirrors_params=False), "tools/list"),
    ]
    assert [plain(response.result)["tools"] for response in lists] == [[sql()], server.tools, server.tools]
    assert "'bad' is left out" in caplog.text


async def test_a_modern_clients_call_passes_untouched(server, stacked):
    server.answers["tools/call"] = lambda exchange: exchange.error(-32020, status=400)
    await start(stacked(), *CALL, param_headers={"Mcp-Param-Other": "x"})
    assert (mirrored(server), len(server.exchanges)) == ([{"Mcp-Param-Other": "x"}], 1)


async def test_an_integer_that_no_header_may_hold_is_refused_unsent(server, stacked):
    response = await start(stacked(), "tools/call", {"name": "sql", "arguments": {"region": 2**53}})
    assert (response.error.code, mirrored(server)) == (-32602, [])


@pytest.mark.parametrize(("limit", "value"), [("INDEX_CONTEXTS", 3), ("INDEX_BYTES", 400)])
async def test_the_index_forgets_the_longest_unused(server, stacked, monkeypatch, limit, value):
    monkeypatch.setattr(catalog, limit, value)
    server.answers["tools/list"] = lambda exchange: exchange.result(tools=[sql(f"H{exchange.id}")])
    stack = stacked()
    for credential in "abcdefghha":
        assert await stack.catalog.find("sql", META, Caller(credential=credential))
    assert len(server.exchanges) == 9
