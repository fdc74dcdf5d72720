"""Reshaped output schemas are never stricter than the server's, and looser only where check says so."""

from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator

from adapters.legacy.reshape import losses, schemas
from adapters.legacy.reshape.schemas import is_portable
from gateway.protocol.jsonrpc import raw
from tests.adapters.legacy.modern_data import opened, plain
from tests.adapters.legacy.schema_cases import NUMBER, OUTPUTS, PAIR, STRING, holding

LEAVES = st.sampled_from(
    [True, False, STRING, NUMBER, PAIR, {"multipleOf": 0.5}, {"pattern": "(?i)a"}, {"$ref": "#/$defs/pair"}]
)
ONE = ["not", "if", "then", "else", "items", "contains", "additionalProperties", "unevaluatedItems"]
SCHEMAS = st.recursive(
    LEAVES,
    lambda parts: st.lists(
        st.tuples(st.sampled_from(ONE), parts)
        | st.tuples(
            st.sampled_from(["oneOf", "anyOf", "prefixItems"]), st.lists(parts, min_size=1, max_size=2)
        )
        | st.tuples(st.sampled_from(["minContains", "maxContains"]), st.integers(0, 2)),
        max_size=3,
    ).map(dict),
    max_leaves=6,
)
VALUES = [
    1,
    0.3,
    "A",
    "b",
    [],
    ["a"],
    [1],
    ["a", 1],
    ["a", 1, 2],
    [["a", 1]],
    [0.3, "A"],
    {"a": 1},
    {"a": ["b"]},
]


def reshaped(schema):
    shown, changes = schemas.for_output(raw(schema))
    return plain(shown), changes


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(SCHEMAS)
def test_both_dialects_allow_what_the_server_does_and_only_a_loosened_schema_allows_more(part):
    schema = holding(part) | {"$defs": {"pair": PAIR}}
    shown, changes = reshaped(deepcopy(schema))
    Draft202012Validator.check_schema(shown)
    for value in ({"value": value} for value in VALUES):
        if Draft202012Validator(schema).is_valid(value):
            assert Draft202012Validator(shown).is_valid(value) and Draft7Validator(shown).is_valid(value)
        elif "loosened" not in str(changes):
            assert not Draft202012Validator(shown).is_valid(value)


@pytest.mark.parametrize("name", OUTPUTS)
def test_check_says_whether_a_schema_is_rewritten_or_loosened(name):
    part, _, words = OUTPUTS[name]
    tool = opened({"inputSchema": {"type": "object"}, "outputSchema": holding(part)})
    assert losses.of_tool(tool, "2025-11-25") == [f"outputSchema is {words}"]


def test_check_says_that_an_input_schema_gets_its_type():
    tool = opened({"inputSchema": {"anyOf": [{}]}})
    assert losses.of_tool(tool, "2024-11-05") == ['inputSchema gets "type": "object"']


def test_an_ordinary_schema_keeps_its_bytes():
    named = {
        "id": {"format": "uuid", "pattern": r"^[\w\-]{1,8}(?:\.\d+)?$"},
        "nullable": {"const": {"id": 1}},
    }
    part = {"oneOf": [{"$ref": "#/$defs/a~1b"}, {"properties": named, "not": {"required": ["x"]}}]}
    schema = raw(holding(part) | {"$defs": {"a/b": {"default": {"$ref": "#/gone"}}}})
    assert schemas.for_output(schema) == (schema, [])


def test_references_by_identifier_become_pointers():
    inner = {"$id": "inner.json", "$defs": {"n": NUMBER}, "items": {"$ref": "#/$defs/n"}}
    schema = holding({"$ref": "inner.json"}) | {"$id": "https://a.test/outer.json", "$defs": {"a b": inner}}
    shown, changes = reshaped(schema)
    assert changes == ["outputSchema is rewritten ($id, $ref)"]
    assert [Draft7Validator(shown).is_valid({"value": [item]}) for item in (1, "a")] == [True, False]


@pytest.mark.parametrize("pattern", ["a{", "a]", "a*+", r"[\w-.]", "(?<n>a)", r"\_", "(a", "[]", "(?=a)*"])
def test_a_pattern_that_one_language_refuses_is_not_portable(pattern):
    assert not is_portable(pattern)
