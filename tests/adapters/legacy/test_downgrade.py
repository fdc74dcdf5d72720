import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from mcp import Client, MCPError
from mcp.server import MCPServer
from msgspec import Raw

from adapters.legacy.reshape import downgrade
from adapters.legacy.reshape.versions import (
    FEATURES,
    MCP_2024_11_05,
    MCP_2025_03_26,
    MCP_2025_06_18,
    MCP_2025_11_25,
    REVISIONS,
)
from gateway.protocol.envelope import SERVER_INFO
from gateway.protocol.errors import RpcError, error
from gateway.protocol.jsonrpc import encode
from gateway.protocol.reading import decode
from tests.adapters.legacy.modern_data import RESULTS, damaged, opened, plain, seeded
from tests.support.schemas import validate_message

TEXT = {"type": "text", "text": "hi"}
AUDIO = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "name": "Plan", "uri": "file:///plan.md", "description": "The plan"}
ANY_OBJECT = {"type": "object"}


def shaped(method, result, version, wrapped=False):
    return plain(downgrade.result(method, opened(result), FEATURES[version], wrapped))


def listed(version, **tool):
    tools = [{"name": "t", "inputSchema": ANY_OBJECT, **tool}]
    return shaped("tools/list", {"tools": tools}, version)["tools"][0]


def received(result):
    return decode(b'{"jsonrpc":"2.0","id":1,"result":%s}' % result).result


@pytest.mark.parametrize("method", RESULTS)
@seeded
@given(data=st.data())
def test_any_modern_result_becomes_valid_for_every_version_and_is_not_changed_in_place(method, data):
    result = data.draw(RESULTS[method])
    validate_message("2026-07-28", "Server", {"jsonrpc": "2.0", "id": 1, "result": result}, method)
    modern = opened(result)
    for version in REVISIONS:
        legacy = plain(downgrade.result(method, modern, FEATURES[version]))
        validate_message(version, "Server", {"jsonrpc": "2.0", "id": 1, "result": legacy}, method)
        assert not legacy.keys() & {"resultType", "ttlMs", "cacheScope", "_meta"}
    assert plain(modern) == result


@pytest.mark.parametrize("method", RESULTS)
@seeded
@given(data=st.data())
def test_a_malformed_result_passes_or_is_blamed_on_the_server(method, data):
    result = data.draw(damaged(RESULTS[method]))
    for version in REVISIONS:
        try:
            assert "resultType" not in shaped(method, result, version)
        except RpcError as problem:
            assert problem.error.code == -32603
            assert "The server sent a malformed" in problem.error.message


@pytest.mark.parametrize(
    "schema",
    [b'{"const":1e99999999999999999999}', b'{"not":' * 600 + b"{}" + b"}" * 600],
    ids=["huge", "deep"],
)
def test_a_schema_too_extreme_to_open_allows_any_object_and_costs_no_list(schema):
    tools = received(b'{"tools":[{"outputSchema":%s}]}' % schema)
    [tool] = plain(downgrade.result("tools/list", tools, FEATURES[MCP_2025_11_25]))["tools"]
    assert tool["outputSchema"] == ANY_OBJECT


def test_other_meta_unknown_fields_and_user_data_survive():
    data = {"resultType": "mine", "ttlMs": 1, "title": None}
    kept = {"content": [TEXT | {"x": None}], "structuredContent": data, "vendor": None}
    result = {**kept, "resultType": "complete", "_meta": {SERVER_INFO: {}, "ui": {"a": 1}}}
    assert shaped("tools/call", result, MCP_2025_06_18) == {**kept, "_meta": {"ui": {"a": 1}}}


@pytest.mark.parametrize("version", REVISIONS)
@pytest.mark.parametrize("number", [b"9007199254740993", b"1" * 40, b"0.10000000000000000001"])
def test_numbers_stay_exact(version, number):
    call = received(b'{"content":[],"structuredContent":[%s]}' % number)
    assert b"[%s]" % number in encode(downgrade.result("tools/call", call, FEATURES[version]))
    schema = b'{"const":%s,"properties":{"a":true}}' % number
    tools = received(b'{"tools":[{"inputSchema":%s,"outputSchema":%s}]}' % (schema, schema))
    assert encode(downgrade.result("tools/list", tools, FEATURES[version])).count(number) == 1 + (
        version >= MCP_2025_06_18
    )


def test_the_newest_clients_get_a_tool_result_without_it_being_opened():
    result = {"content": Raw(b"[ not even JSON"), "structuredContent": Raw(b"{ nor this")}
    legacy = downgrade.result("tools/call", result, FEATURES[MCP_2025_11_25])
    assert all(legacy[name] is result[name] for name in result)


@pytest.mark.parametrize("version", REVISIONS)
def test_what_needs_no_change_is_not_copied(version):
    result = opened({"content": [TEXT], "tools": [{"name": "t", "inputSchema": ANY_OBJECT}]})
    assert downgrade.result("tools/call", result, FEATURES[version])["content"] is result["content"]
    assert downgrade.result("tools/list", result, FEATURES[version])["tools"] is result["tools"]


def test_white_space_around_values_changes_nothing():
    result = received(b'{ "content" : [ ] ,\r\n"isError" : null , "structuredContent" :\n {"a": 1} }')
    assert plain(downgrade.result("tools/call", result, FEATURES[MCP_2025_06_18])) == {
        "content": [],
        "structuredContent": {"a": 1},
    }


def test_nulls_written_for_absent_fields_are_left_out():
    tool = {"name": "t", "inputSchema": ANY_OBJECT}
    result = {"tools": [tool | {"outputSchema": None, "title": None}], "nextCursor": None, "_meta": None}
    for version in REVISIONS:
        assert shaped("tools/list", result, version) == {"tools": [tool]}


def test_content_that_a_version_lacks_becomes_text():
    audio, link = shaped("tools/call", {"content": [AUDIO, LINK]}, MCP_2024_11_05)["content"]
    assert audio["type"] == "text" and "audio/wav" in audio["text"]
    assert link == {"type": "text", "text": "Resource Plan: file:///plan.md\nThe plan"}
    assert shaped("tools/call", {"content": [AUDIO, LINK]}, MCP_2025_03_26)["content"] == [AUDIO, link]
    assert shaped("tools/call", {"content": [AUDIO, LINK]}, MCP_2025_06_18)["content"] == [AUDIO, LINK]
    prompt = {"messages": [{"role": "user", "content": LINK}]}
    assert shaped("prompts/get", prompt, MCP_2025_03_26)["messages"][0]["content"] == link


def test_structured_content_becomes_text_only_if_the_server_gave_none():
    assert shaped("tools/call", {"content": [TEXT], "structuredContent": {"a": 1}}, MCP_2025_03_26) == {
        "content": [TEXT]
    }
    content = shaped("tools/call", {"content": [LINK], "structuredContent": {"a": 1}}, MCP_2025_03_26)[
        "content"
    ]
    assert content[1] == {"type": "text", "text": '{"a":1}'}


def test_each_label_is_dropped_before_the_version_that_added_it():
    labels = {"title": "T", "icons": [], "annotations": {"readOnlyHint": True}, "outputSchema": ANY_OBJECT}
    kept = {version: listed(version, **labels).keys() & labels.keys() for version in REVISIONS}
    assert kept == {
        MCP_2024_11_05: set(),
        MCP_2025_03_26: {"annotations"},
        MCP_2025_06_18: labels.keys() - {"icons"},
        MCP_2025_11_25: labels.keys(),
    }
    assert listed(MCP_2025_03_26, **labels)["annotations"] == {"readOnlyHint": True, "title": "T"}
    assert listed(MCP_2025_03_26, title="T", annotations={"title": "Own"})["annotations"] == {"title": "Own"}
    resources = {"resources": [{"title": "T", "annotations": {"priority": 1, "lastModified": "now"}}]}
    assert shaped("resources/list", resources, MCP_2025_03_26) == {
        "resources": [{"annotations": {"priority": 1}}]
    }
    prompts = {"prompts": [{"arguments": [{"name": "a", "title": "A"}]}]}
    assert shaped("prompts/list", prompts, MCP_2025_03_26) == {"prompts": [{"arguments": [{"name": "a"}]}]}


def test_boolean_property_schemas_become_objects():
    schema = {"type": "object", "properties": {"any": True, "none": False}, "additionalProperties": False}
    expected = schema | {"properties": {"any": {}, "none": {"not": {}}}}
    tool = listed(MCP_2025_11_25, inputSchema=schema, outputSchema=schema)
    assert tool["inputSchema"] == tool["outputSchema"] == expected


NUMBER = {"$defs": {"n": {"$anchor": "n", "type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": {"$ref": "#/$defs/n"}, **NUMBER}, [1], ["a"]),
        ({"type": "array", "items": {"$ref": "#n"}, **NUMBER}, [1], ["a"]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]]], [[1]]),
        ({"$id": "https://example.com/s", "items": {"$ref": "#/$defs/n"}, **NUMBER}, [1], ["a"]),
        ({"oneOf": [ANY_OBJECT, {"type": "null"}]}, {"a": 1}, 1),
        ({"type": "null"}, None, 0),
        ({"properties": {"default": {"$ref": "#/$defs/n"}}, **NUMBER}, {"default": 1}, {"default": "a"}),
        ({"const": {"$ref": "#/a"}}, {"$ref": "#/a"}, {"$ref": "#/properties/result/a"}),
    ],
)
def test_a_wrapped_schema_accepts_exactly_the_wrapped_values(schema, good, bad):
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    wrapper = listed(MCP_2025_11_25, outputSchema=dialect | schema)["outputSchema"]
    assert wrapper.items() >= (dialect | ANY_OBJECT).items()
    wrapped = downgrade.wraps_output(opened({"outputSchema": schema}))
    for value, valid in ((good, True), (bad, False)):
        result = shaped("tools/call", {"content": [], "structuredContent": value}, MCP_2025_11_25, wrapped)
        assert result["structuredContent"] == {"result": value}
        assert result["content"] == [{"type": "text", "text": encode(value).decode()}]
        assert Draft202012Validator(wrapper).is_valid(result["structuredContent"]) is valid


def test_an_object_schema_or_none_is_not_wrapped():
    for tool in ({}, {"outputSchema": None}, {"outputSchema": ANY_OBJECT}):
        assert not downgrade.wraps_output(opened(tool))


@pytest.mark.parametrize(
    ("method", "code", "data", "expected", "words"),
    [
        ("resources/read", -32602, {"uri": "a://b"}, -32002, "why"),
        ("resources/read", -32602, None, -32602, "why"),
        ("tools/call", -32602, {"uri": "a://b"}, -32602, "why"),
        ("tools/call", -32601, None, -32601, "why"),
        ("tools/call", 7, [1], 7, "why"),
        ("tools/call", -32020, None, -32603, "refused the gateway's request: why"),
        ("tools/call", -32600, None, -32603, "why"),
        ("tools/call", -32700, None, -32603, "why"),
        ("tools/call", -32021, {"requiredCapabilities": {"elicitation": {"url": {}}}}, -32021, "tion.url"),
        ("tools/call", -32021, {"requiredCapabilities": 1}, -32021, "why"),
        ("tools/list", -32022, {"supported": ["2027-01-01"]}, -32603, "offers 2027-01-01"),
        ("tools/list", -32022, "junk", -32603, "does not support MCP 2026-07-28"),
    ],
)
def test_errors_keep_their_data_and_get_the_code_a_legacy_client_expects(method, code, data, expected, words):
    modern = error(code, "why", data)
    legacy = downgrade.error(method, modern)
    assert (legacy.code, legacy.data) == (expected, modern.data)
    assert words in legacy.message


async def test_the_official_servers_refusal_of_a_forgotten_state_is_explained():
    server = MCPServer("restarted")
    server.tool(name="t")(lambda: "ran")
    async with Client(server) as client:
        with pytest.raises(MCPError) as refusal:
            await client.call_tool("t", request_state="sealed-with-a-lost-key")
    sent = refusal.value.error
    legacy = downgrade.error("tools/call", error(sent.code, sent.message, sent.data))
    assert legacy.code == -32603
    assert "restarted" in legacy.message and "make the call again" in legacy.message
