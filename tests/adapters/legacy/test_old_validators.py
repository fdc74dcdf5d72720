"""The official 1.x clients, against schemas and characters that they cannot take as a server writes them."""

import json

import pytest

from tests.adapters.legacy.schema_cases import INPUTS, NUMBER, OUTPUTS, STRING, holding
from tests.interop.test_official_sdks import use_gateway
from tests.support.scripted import ScriptedServer, text, tool

LINE_ENDS = "a\u2028b\u2029c\x85d"
SHARED_ID = {"$id": "https://a.test/result"}
TOOLS = [
    *(tool(name) | {"outputSchema": holding(schema)} for name, (schema, _, _) in OUTPUTS.items()),
    *({"name": name, "inputSchema": schema} for name, schema in INPUTS.items()),
    tool("first_of_an_id") | {"outputSchema": holding(NUMBER) | SHARED_ID},
    tool("second_of_an_id") | {"outputSchema": holding(STRING) | SHARED_ID},
    tool("null_hints") | {"annotations": {"readOnlyHint": None}, "outputSchema": True},
]
VALUES = {name: value for name, (_, value, _) in OUTPUTS.items()} | {"second_of_an_id": LINE_ENDS}


def answer(exchange):
    result = text("done") | {"structuredContent": {"value": VALUES[exchange.params["name"]]}}
    exchange.http(
        body=json.dumps({"jsonrpc": "2.0", "id": exchange.id, "result": result}, ensure_ascii=False)
    )


@pytest.mark.parametrize(
    ("language", "transport"),
    [pytest.param("typescript", "streamable-http", marks=pytest.mark.slow), ("python", "sse")],
)
async def test_no_schema_costs_a_client_the_list_or_a_result(language, transport):
    async with ScriptedServer(TOOLS, answers={"tools/call": answer}) as server:
        calls = [(name, {}) for name in VALUES]
        seen = await use_gateway(language, transport, ("--upstream", server.url), calls, {})
    assert [each["name"] for each in seen["tools"]] == [each["name"] for each in TOOLS]
    assert [result["structuredContent"]["value"] for result in seen["results"]] == list(VALUES.values())
