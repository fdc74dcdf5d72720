"""An empty `nextCursor` is a cursor like any other, though some servers write it for none."""

import pytest

from tests.adapters.legacy.rig import rig
from tests.support.processes import ERAGATE, run
from tests.support.scripted import ScriptedServer, tool

FIRST = {"tools": [tool("a")], "nextCursor": ""}
LAST = {"tools": [tool("b")]}
START = FIRST | {"nextCursor": "2"}
CIRCLE = {None: START, "2": LAST | {"nextCursor": ""}, "": START}


def paging(pages):
    def answer(exchange):
        page = pages.get(exchange.params.get("cursor"))
        return exchange.result(page) if page else exchange.error(-32602, "Invalid cursor")

    return ScriptedServer(answers={"tools/list": answer})


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: FIRST, "": LAST}, ["a", "b"]),
        ({None: FIRST, "": FIRST}, ["a"]),
        ({None: FIRST}, ["a"]),
        (CIRCLE, ["a", "b"]),
    ],
    ids=["followed", "served again", "refused", "first served again"],
)
async def test_merged_pages_and_check_have_each_tool_once(pages, names):
    async with rig(server=paging(pages), clients=[{"merge_pages": True}]) as (client, server):
        assert await client.request("tools/list").result() == {"tools": [tool(name) for name in names]}
        status, output, _ = await run(ERAGATE, "check", "--verbose", "--upstream", server.url)
    assert status == 0 and f"tools: {len(names)}\n" in output


async def test_a_client_that_pages_by_itself_gets_the_empty_cursor_and_can_use_it():
    async with rig(server=paging({None: FIRST, "": LAST})) as (client, _):
        assert await client.request("tools/list").result() == FIRST
        assert await client.request("tools/list", {"cursor": ""}).result() == LAST
