"""Each real difference is compatible or breaking, for a client that was written for A."""

import copy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gateway.compare.diff import differences
from gateway.protocol.errors import error
from gateway.protocol.jsonrpc import Response
from tests.gateway.compare.test_diff import form, result, text

TEXT, COUNT, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def classed(method, a, b, **options):
    found = [it for it in differences(method, a, b, **options) if not it.expected]
    assert all(it.reason for it in found)
    return {it.path: it.breaking for it in found}


def of_tool(old, new, **options):
    return classed("tools/list", *(result(tools=[{"name": "t", **it}]) for it in (old, new)), **options)


@pytest.mark.parametrize(
    ("old", "new", "is_breaking"),
    [
        (TEXT, TEXT | {"description": "A name."}, False),
        (COUNT, {"type": "number"}, False),
        (TEXT, {"anyOf": [TEXT, NULL], "default": None}, False),
        ({"anyOf": [TEXT, NULL]}, {"type": ["null", "string"]}, False),
        ({"type": ["string", "null"], "maxLength": 3}, {"anyOf": [TEXT, NULL]}, False),
        ({"enum": ["a", "b"]}, {"enum": ["c", "b", "a"]}, False),
        (COUNT | {"maximum": 5}, COUNT | {"maximum": 50}, False),
        (TEXT | {"pattern": "^a"}, TEXT, False),
        (fields(n=COUNT), fields(n=COUNT, description=TEXT), False),
        ({"anyOf": [fields(n=COUNT), NULL]}, {"anyOf": [fields(n=COUNT, m=TEXT), NULL]}, False),
        (TEXT, COUNT, True),
        ({"type": "number"}, COUNT, True),
        ({"enum": ["a", "b"]}, {"enum": ["a"]}, True),
        (TEXT, TEXT | {"format": "uri"}, True),
        (COUNT | {"default": 10}, COUNT | {"default": 20}, True),
        ({"type": "array", "items": TEXT}, {"type": "array", "items": TEXT, "minItems": 1}, True),
        (fields(description=TEXT), fields(), True),
        ({"type": "object"}, fields(n=COUNT), True),
        ({"oneOf": [COUNT, TEXT]}, {"oneOf": [COUNT, {}]}, True),
        ({"not": COUNT}, {"not": {"type": "number"}}, True),
        (TEXT, TEXT | {"x-unheard-of": 1}, True),
        (TEXT, {"$ref": "https://example.test/text"}, True),
        (TEXT, {"type": 7}, True),
    ],
)
def test_a_change_to_an_argument(old, new, is_breaking):
    found = of_tool({"inputSchema": fields(x=old)}, {"inputSchema": fields(x=new)})
    assert set(found.values()) == {is_breaking}


def test_a_breaking_change_takes_none_of_its_neighbours_with_it_even_if_it_is_ignored():
    old = {"description": "Finds", "inputSchema": fields(["a"], a=TEXT, b=TEXT, c=TEXT)}
    new = {"description": "Finds.", "inputSchema": fields(["e"], a=TEXT, b=COUNT, d=TEXT, e=TEXT)}
    found = {path.removeprefix("$.tools.t."): it for path, it in of_tool(old, new).items()}
    assert found == {
        "description": False,
        "inputSchema.properties.b.type": True,
        "inputSchema.properties.c": True,
        "inputSchema.properties.d": False,
        "inputSchema.properties.e": True,
        "inputSchema.required.a": False,
        "inputSchema.required.e": True,
    }
    assert not any(of_tool(old, new, ignore=["$..b", "$..c", "$..e"]).values())


@pytest.mark.parametrize(("leaf", "is_breaking"), [({"type": "number"}, False), (TEXT, True)])
def test_references_are_followed_even_in_a_circle(leaf, is_breaking):
    def tree(value):
        node = fields(value=value, next={"$ref": "#/$defs/Node"})
        return {"inputSchema": fields(root={"$ref": "#/$defs/Node"}) | {"$defs": {"Node": node}}}

    assert list(of_tool(tree(COUNT), tree(leaf)).values()) == [is_breaking]


@pytest.mark.parametrize(
    ("old", "new", "is_breaking"),
    [
        ({}, {"outputSchema": fields(n=COUNT)}, False),
        ({"outputSchema": fields(n=COUNT)}, {"outputSchema": fields(["m"], n=COUNT, m=TEXT)}, False),
        ({"outputSchema": fields(n=COUNT)}, {}, True),
        ({"outputSchema": fields(n=COUNT, m=TEXT)}, {"outputSchema": fields(n=COUNT)}, True),
        ({"outputSchema": fields(["n"], n=COUNT)}, {"outputSchema": fields(n=COUNT)}, True),
        ({"outputSchema": fields(n=COUNT)}, {"outputSchema": fields(n={"type": "number"})}, True),
        ({}, {"annotations": {"readOnlyHint": True, "title": "T"}}, False),
        ({}, {"annotations": {"readOnlyHint": False, "destructiveHint": True}}, False),
        ({"annotations": {"readOnlyHint": True}}, {}, True),
        ({"annotations": {"readOnlyHint": True}}, {"annotations": {"readOnlyHint": False}}, True),
        ({"annotations": {"destructiveHint": False}}, {"annotations": {"destructiveHint": True}}, True),
        ({"title": "T"}, {}, False),
        ({}, {"execution": {"taskSupport": "required"}}, True),
    ],
)
def test_a_change_to_a_tool(old, new, is_breaking):
    assert set(of_tool(old, new).values()) == {is_breaking}


def test_a_new_tool_is_compatible_and_a_lost_one_is_breaking():
    found = classed("tools/list", result(tools=[{"name": "old"}]), result(tools=[{"name": "new"}]))
    assert found == {"$.tools.old": True, "$.tools.new": False}


@pytest.mark.parametrize(
    ("arguments", "is_breaking"),
    [
        ([{"name": "a"}, {"name": "b", "required": False}], False),
        ([{"name": "a", "description": "A."}], False),
        ([{"name": "a"}, {"name": "b", "required": True}], True),
        ([{"name": "a", "required": True}], True),
        ([], True),
    ],
)
def test_a_change_to_a_prompt(arguments, is_breaking):
    a, b = (result(prompts=[{"name": "p", "arguments": it}]) for it in ([{"name": "a"}], arguments))
    assert set(classed("prompts/list", a, b).values()) == {is_breaking}


@pytest.mark.parametrize(
    ("a", "b", "is_breaking"),
    [
        (result(structuredContent={"n": 1}), result(structuredContent={"n": 1, "m": 2}), False),
        (result(content=text('{"n": 1}')), result(content=text('{"n": 1, "m": 2}')), False),
        (Response(error=error(-1, "No")), Response(error=error(-1, "No.")), False),
        (Response(error=error(-1, "No")), Response(error=error(-2, "No")), True),
        (
            result(structuredContent={"description": "a"}),
            result(structuredContent={"description": "b"}),
            True,
        ),
        (result(structuredContent={"n": [1]}), result(structuredContent={"n": [1, 2]}), True),
        (result(structuredContent={"n": 1}), result(structuredContent={"n": "1"}), True),
        (result(structuredContent={"n": 1}), result(structuredContent={}), True),
        (result(content=text("5 left")), result(content=text("4 left")), True),
        (result(content=[]), result(content=[], isError=True), True),
    ],
)
def test_a_change_to_an_answer(a, b, is_breaking):
    assert set(classed("tools/call", a, b).values()) == {is_breaking}


@pytest.mark.parametrize(
    ("asked", "is_breaking"),
    [
        ([form(message="Really?", requestedSchema=fields(n=COUNT | {"title": "How many"}))], False),
        ([form(requestedSchema=fields(n=COUNT, title=TEXT))], True),
        ([form(requestedSchema=fields(n=COUNT))] * 2, True),
        ([], True),
    ],
)
def test_a_change_to_the_questions(asked, is_breaking):
    questions = [form(requestedSchema=fields(n=COUNT))], asked
    assert set(classed("tools/call", result(), result(), questions=questions).values()) == {is_breaking}


NAMES = st.sampled_from(["a", "b", "title"])
SMALL = st.integers(0, 2)
SCALARS = [None, True, 0, 1, 2, 3, 1.5, "", "a", "ab", "bbb"]
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
BOUNDS = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "maxProperties",
]


def rules(inner, *more):
    """One keyword with its value."""
    return st.one_of(
        st.tuples(st.just("type"), TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True)),
        st.tuples(st.sampled_from(BOUNDS), SMALL),
        st.tuples(st.just("enum"), st.lists(st.sampled_from(SCALARS), min_size=1, max_size=4)),
        st.tuples(st.just("pattern"), st.sampled_from(["^a", "b"])),
        st.tuples(st.just("required"), st.lists(NAMES, max_size=2, unique=True)),
        st.tuples(st.sampled_from(["items", "additionalProperties", "not"]), inner),
        st.tuples(st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=2)),
        st.tuples(st.just("properties"), st.dictionaries(NAMES, inner, max_size=2)),
        *more,
    )


LEAVES = st.booleans() | st.sampled_from([{}, TEXT, COUNT, NULL, COUNT | {"minimum": 1}, {"type": "number"}])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.lists(rules(inner, st.just(("$ref", "#/$defs/D"))), max_size=2).map(dict),
    max_leaves=4,
)
VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


def parts_of(schema):
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get(key) for key in ("items", "additionalProperties", "not")]
        inner += [it for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key, ())]
        for each in (*inner, *schema.get("properties", {}).values(), *schema.get("$defs", {}).values()):
            yield from parts_of(each)


def as_clients_use_it(schema):
    """A client sends no argument that an object's schema does not name."""
    schema = copy.deepcopy(schema)
    for part in list(parts_of(schema)):
        if "properties" in part:
            named = [*part["properties"], *part.get("required", ())]
            part["propertyNames"] = {"enum": named} if "additionalProperties" not in part else True
    return schema


def test_whatever_was_valid_stays_valid_through_a_compatible_change():
    checked = []

    @settings(
        derandomize=True,
        max_examples=500,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(SCHEMAS, LEAVES, st.lists(VALUES, max_size=8), st.data())
    def check(argument, definition, values, data):
        old = copy.deepcopy(fields(a=argument) | {"$defs": {"D": definition}})
        new = copy.deepcopy(old)
        part = data.draw(st.sampled_from(list(parts_of(new))))
        if part.keys() - {"$defs"} and data.draw(st.booleans()):
            del part[data.draw(st.sampled_from(sorted(part.keys() - {"$defs"})))]
        else:
            part.update([copy.deepcopy(data.draw(rules(LEAVES)))])
        found = of_tool({"inputSchema": old}, {"inputSchema": new})
        if found and not any(found.values()):
            before = [Draft202012Validator(it) for it in (old, as_clients_use_it(old))]
            for arguments in ({}, *({"a": it} for it in (*SCALARS, [], {}, *values))):
                if all(it.is_valid(arguments) for it in before):
                    checked.append(arguments)
                    assert Draft202012Validator(new).is_valid(arguments), found

    check()
    assert len(checked) > 500
