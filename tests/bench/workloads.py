"""One call of each kind, with its answer checked."""

from functools import partial

from tests.bench.clients import check, ids
from tests.bench.tools import TOOLS, document

NAMES = [tool["name"] for tool in TOOLS]
SORTED_NAMES = sorted(NAMES)  # mcpg sorts the list


def tool_call(name):
    """Its text is unique, so no other call's answer passes for its own."""
    return {"name": name, "arguments": {"text": f"call {next(ids)}"}}


def check_text(result, expected):
    check([block.get("text") for block in result["content"]] == [expected], result)


def check_asked(result, call):
    check_text(result, "state:" + call["arguments"]["text"])


async def small(client):
    call = tool_call("echo")
    check_text(await client.request("tools/call", call), call["arguments"]["text"])


async def elicitation(client):
    call = tool_call("ask")
    check_asked(await client.request("tools/call", call), call)


async def tools_list(client):
    result = await client.request("tools/list", {})
    check([tool["name"] for tool in result["tools"]] in (NAMES, SORTED_NAMES), result)


async def initialize(client):
    """Returns the new session, for the caller to end once its clocks have stopped."""
    await (fresh := type(client)(client.http, client.url)).open()
    return fresh


async def read(mib, client):
    check_text(await client.request("tools/call", {"name": "read", "arguments": {"mib": mib}}), document(mib))


# The large results come last: the memory that they took would show in the other tables.
WORKLOADS = {
    "small": ("A small call", small),
    "elicitation": ("An elicitation (direct and relay: its two legs)", elicitation),
    "list": (f"A cacheable `tools/list` of {len(TOOLS)} tools", tools_list),
    "initialize": ("`initialize` and its notification (direct and relay: `server/discover`)", initialize),
    "1mib": ("A 1 MiB result", partial(read, 1)),
    "10mib": ("A 10 MiB result", partial(read, 10)),
}
