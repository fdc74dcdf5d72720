"""A modern client's Mcp-Param-* headers, where the server is a child process."""

import json
import sys
from contextlib import asynccontextmanager

from gateway.front.entrance import fixed_entrance
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front
from gateway.settings.models import UpstreamSettings
from gateway.upstream.stack import Stack
from tests.gateway.front.harness import ENVELOPE, ModernClient, settings
from tests.support.scripted import tool
from tests.support.upstreams import open_server

CHILD = """
import json, sys
for line in sys.stdin:
    result = {"tools": json.load(open(sys.argv[1])), "line": line}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": result}), flush=True)
"""
REGION = {"type": "string", "x-mcp-header": "Region"}
PAGING = {"properties": {"size": {"type": "integer", "x-mcp-header": "Size"}}}
TOOLS = [tool("query", region=REGION, paging=PAGING), tool("broken", region={**REGION, "type": "array"})]

AGREEING = [
    ({}, {}),
    ({"region": None, "paging": None}, {"Mcp-Param-Unknown": "x"}),
    ({"region": "eu", "paging": {"size": 42}}, {"mcp-param-REGION": "eu", "Mcp-Param-Size": "42"}),
    ({"region": "Zoë"}, {"Mcp-Param-Region": "=?base64?Wm/Dqw==?="}),
    ({"paging": {"size": -4.0}}, {"Mcp-Param-Size": "-4"}),
    ({"paging": {"size": 42}}, {"Mcp-Param-Size": "42.0"}),
]
DISAGREEING = [
    ({"region": "eu"}, {}, "Region header is missing"),
    ({"region": "eu"}, {"Mcp-Param-Region": "EU"}, "Region header does not match"),
    ({"region": "42"}, {"Mcp-Param-Region": "42.0"}, "Region header does not match"),
    ({"region": ["eu"]}, {"Mcp-Param-Region": "eu"}, "Region header does not match"),
    ({"region": "eu"}, {"Mcp-Param-Region": "=?base64?!?="}, "invalid Base64"),
    ({}, {"Mcp-Param-Size": "1"}, "Size header does not match"),
    ({"paging": {"size": 42}}, {"Mcp-Param-Size": "4_2"}, "Size header does not match"),
]


@asynccontextmanager
async def client_of_a_child(tools):
    chosen = settings()
    tools.write_text(json.dumps(TOOLS))
    command = UpstreamSettings(command=[sys.executable, "-c", CHILD, str(tools)])
    child = open_server(command, chosen.limits, verified=False)
    stack, front = (
        Stack(child, chosen.limits, verified=False, mirrors_params=False),
        Front(fixed_entrance(chosen)),
    )
    front.route("POST", "/mcp", ModernEndpoint(front, lambda *_: Choice("new", stack), lambda _: None).post)
    await front.start()
    try:
        async with ModernClient(front.url + "/mcp") as client:
            yield client
    finally:
        for each in (front, stack, child):
            await each.close()


def query(client, arguments, headers, name="query"):
    return client.ask("tools/call", {"name": name, "arguments": arguments}, headers=headers)


async def test_a_call_passes_only_if_its_headers_say_what_its_arguments_do(tmp_path):
    async with client_of_a_child(tmp_path / "tools") as client:
        for arguments, headers in AGREEING:
            line = (await query(client, arguments, headers).result())["line"]
            assert json.loads(line)["params"]["arguments"] == arguments
        for arguments, headers, cause in DISAGREEING:
            error = await (reply := query(client, arguments, headers)).error()
            assert (reply.status, error["code"], cause in error["message"]) == (400, -32020, True)
        for name in ("broken", "unlisted"):
            await query(client, {"region": "eu"}, {}, name).result()


async def test_a_duplicate_key_cannot_tell_the_child_something_else(tmp_path):
    params = {"name": "query", "arguments": {"other": "us", "region": "eu"}, "_meta": ENVELOPE}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "query"}
    async with client_of_a_child(tmp_path / "tools") as client:
        reply = client.post(body.replace("other", "region").encode(), {**headers, "Mcp-Param-Region": "eu"})
        assert '"arguments":{"region":"eu"}' in (await reply.result())["line"]


async def test_a_client_that_knows_a_newer_list_is_not_refused(tmp_path):
    async with client_of_a_child(tools := tmp_path / "tools") as client:
        await query(client, {"region": "eu"}, {"Mcp-Param-Region": "eu"}).result()
        tools.write_text(json.dumps([tool("query", region={"type": "string"})]))
        await query(client, {"region": "eu"}, {}).result()
