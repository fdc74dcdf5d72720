from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters.legacy.app.mandated import remove_mandated_differences
from gateway.compare import diff
from gateway.protocol.errors import error
from gateway.protocol.jsonrpc import Response
from tests.gateway.compare import test_diff
from tests.gateway.compare.test_diff import MODERN, RESULTS, result, text

MCP_2024_11_05, MCP_2025_03_26, MCP_2025_06_18, MCP_2025_11_25 = (
    "2024-11-05",
    "2025-03-26",
    "2025-06-18",
    "2025-11-25",
)
differences, real, only_expected = (
    partial(each, versions=(MCP_2025_11_25, MODERN), level=remove_mandated_differences)
    for each in (diff.differences, test_diff.real, test_diff.only_expected)
)


def test_the_modern_envelope_is_expected():
    meta = {"io.modelcontextprotocol/serverInfo": {"name": "new", "version": "2"}}
    modern = result(tools=[], resultType="complete", ttlMs=5, cacheScope="public", _meta=meta)
    found = only_expected(result(tools=[]), modern, "tools/list")
    assert found == {"$.resultType", "$.ttlMs", "$.cacheScope", "$._meta"}


def test_the_code_of_a_missing_resource_is_expected_for_reads_alone():
    a, b = Response(error=error(-32002, "No")), Response(error=error(-32602, "No"))
    assert only_expected(a, b, "resources/read") == {"$.error.code"}
    assert real(a, b) == [("$.error.code", "value", -32002, -32602)]


def test_wrapping_is_expected_but_hides_nothing_inside():
    wrapped = result(structuredContent={"result": [1, 2]}, content=text("[1,2]"))
    assert "$.structuredContent" in only_expected(wrapped, result(structuredContent=[1, 2], content=[]))
    changed = result(structuredContent=[1, 3], content=[])
    assert real(wrapped, changed) == [("$.structuredContent.result[1]", "value", 2, 3)]
    assert real(changed, wrapped, versions=(MODERN, MCP_2025_11_25)) == [
        ("$.structuredContent.result[1]", "value", 3, 2)
    ]


def test_a_wrapped_output_schema_and_boolean_properties_are_expected():
    def listing(reference, anything, wrap):
        output = {"type": "array", "items": {"$ref": reference}, "$defs": {"n": {"type": "integer"}}}
        if wrap:
            output = {"type": "object", "properties": {"result": output}, "required": ["result"]}
        return result(
            tools=[{"name": "t", "inputSchema": {"properties": {"x": anything}}, "outputSchema": output}]
        )

    old, new = listing("#/properties/result/$defs/n", {}, True), listing("#/$defs/n", True, False)
    assert "$.tools.t.inputSchema.properties.x" in only_expected(old, new, "tools/list")


@pytest.mark.parametrize(
    ("member", "last_without", "first_with"),
    [
        ({"annotations": {"readOnlyHint": True}}, MCP_2024_11_05, MCP_2025_03_26),
        ({"title": "T"}, MCP_2025_03_26, MCP_2025_06_18),
        ({"icons": []}, MCP_2025_06_18, MCP_2025_11_25),
    ],
)
def test_a_missing_field_is_expected_only_before_its_version(member, last_without, first_with):
    a, b = result(tools=[{"name": "t"}]), result(tools=[{"name": "t", **member}])
    assert only_expected(a, b, "tools/list", versions=(last_without, MODERN))
    assert real(a, b, "tools/list", versions=(first_with, MODERN))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(RESULTS, RESULTS, st.sampled_from([MCP_2024_11_05, MCP_2025_06_18, MCP_2025_11_25]))
def test_any_answer_equals_itself_across_versions_and_a_reported_path_can_be_ignored(a, b, version):
    assert differences("tools/call", a, a, versions=(version, MODERN)) == []
    found = differences("tools/call", a, b, versions=(version, MODERN))
    assert differences("tools/call", a, b, [it.path for it in found], versions=(version, MODERN)) == []
