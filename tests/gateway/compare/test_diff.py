import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.compare import paths
from gateway.compare.diff import differences
from gateway.compare.noise import without_echoes
from gateway.protocol.errors import error
from gateway.protocol.jsonrpc import Response, fields

MODERN = "2026-07-28"


def result(**members):
    return Response(fields(**members))


def text(words):
    return [{"type": "text", "text": words}]


def real(a, b, method="tools/call", **options):
    return [(it.path, it.kind, it.a, it.b) for it in differences(method, a, b, **options) if not it.expected]


def only_expected(a, b, method="tools/call", **options):
    found = differences(method, a, b, **options)
    assert [it for it in found if not it.expected] == []
    return {it.path for it in found}


def form(**params):
    return {"method": "elicitation/create", "params": {"message": "Sure?", **params}}


def test_cache_hints_count_between_two_modern_servers():
    a, b = result(cacheScope="private"), result(cacheScope="public")
    assert real(a, b, versions=(MODERN, MODERN)) == [("$.cacheScope", "value", "private", "public")]


def test_a_cache_may_age_a_lifetime_but_not_take_it_away():
    aged, fresh, versions = result(ttlMs=289_959), result(ttlMs=300_000), (MODERN, MODERN)
    assert only_expected(aged, fresh, "tools/list", versions=versions) == {"$.ttlMs"}
    assert real(result(ttlMs=0), fresh, versions=versions) == [("$.ttlMs", "value", 0, 300_000)]


def test_large_integers_and_long_fractions_stay_exact():
    big = 2**80
    a, b = result(content=text(json.dumps({"n": big}))), result(content=text(json.dumps({"n": big + 1})))
    assert real(a, b) == [("$.content[0].text.n", "value", big, big + 1)]
    a, b = result(content=text("[0.10000000000000000001]")), result(content=text("[0.1]"))
    assert [path for path, *_ in real(a, b)] == ["$.content[0].text[0]"]


def test_spelling_and_order_are_not_meaning():
    a = result(
        tools=[{"name": "a", "inputSchema": {"required": ["x", "y"]}}, {"name": "b"}], n=1, isError=False
    )
    b = result(n=1.0, tools=[{"name": "b"}, {"name": "a", "inputSchema": {"required": ["y", "x"]}}])
    assert differences("tools/list", a, b) == []
    assert real(result(content=text('{"a": 1, "b": 2}')), result(content=text('{"b":2,"a":1}'))) == []


def test_a_generated_title_means_nothing_but_a_written_one_does():
    def listing(title=None):
        schema = {"properties": {"due_at": {"title": title} if title else {}}}
        return result(tools=[{"name": "t", "inputSchema": schema}])

    assert differences("tools/list", listing("Due At"), listing()) == []
    assert real(listing("Deadline"), listing(), "tools/list") == [
        ("$.tools.t.inputSchema.properties.due_at.title", "missing", "Deadline", None)
    ]


def test_a_form_is_compared_by_what_a_client_would_show():
    choice = {"type": "string", "enum": ["s", "m"]}
    shown = {"type": "object", "properties": {"size": choice}}
    written = {"type": "object", "title": "Order", "$defs": {"Size": choice}}
    written["properties"] = {"size": {"$ref": "#/$defs/Size", "default": None}}
    assert only_expected(
        result(), result(), questions=([form(requestedSchema=shown)], [form(requestedSchema=written)])
    )


def test_true_is_not_one_and_null_is_not_absent_in_data():
    a, b = result(structuredContent={"x": True, "y": None}), result(structuredContent={"x": 1})
    assert [found[:2] for found in real(a, b)] == [
        ("$.structuredContent.x", "type"),
        ("$.structuredContent.y", "missing"),
    ]


def test_questions_are_compared_without_their_handles():
    link = {"mode": "url", "url": "https://example.test/pay"}
    asked = [form(**link, elicitationId="e1"), form()], [form(**link), form(mode="form")]
    assert only_expected(result(), result(), questions=asked)
    path = '$.questions["elicitation/create"][0].message'
    assert real(result(), result(), questions=([form()], [form(message="Really?")])) == [
        (path, "value", "Sure?", "Really?")
    ]


@pytest.mark.parametrize(
    "pattern", ["$.structuredContent.rows[*].at", "$..at", "structuredContent.rows.*.at", "$..rows[0]['at']"]
)
def test_paths_can_be_ignored_by_hand(pattern):
    a, b = (result(structuredContent={"rows": [{"at": n, "n": n}]}) for n in (1, 2))
    assert real(a, b, ignore=[pattern]) == [("$.structuredContent.rows[0].n", "value", 1, 2)]


def test_a_broken_pattern_is_named():
    with pytest.raises(ValueError, match=r"'\$.rows\[' is not a JSON path"):
        paths.parse("$.rows[")


KEYS = st.sampled_from(
    [
        "tools",
        "name",
        "content",
        "text",
        "type",
        "_meta",
        "error",
        "isError",
        "structuredContent",
        "result",
        "required",
        "inputSchema",
        "outputSchema",
        "properties",
        "annotations",
        "messages",
        "arguments",
        "$ref",
        "nextCursor",
        "questions",
    ]
) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)
RESULTS = st.dictionaries(KEYS, VALUES, max_size=4).map(lambda members: Response(fields(**members)))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(RESULTS, RESULTS)
def test_any_answer_equals_itself_and_a_reported_path_can_be_ignored(a, b):
    assert differences("tools/call", a, a) == []
    assert differences("tools/call", a, b, [it.path for it in differences("tools/call", a, b)]) == []


@pytest.mark.parametrize(
    ("method", "nothing", "something"),
    [
        ("prompts/list", {"prompts": []}, {"prompts": [{"name": "p"}]}),
        ("resources/list", {"resources": []}, {"resources": [{"uri": "u"}]}),
        (
            "completion/complete",
            {"completion": {"values": [], "total": 0}},
            {"completion": {"values": ["v"]}},
        ),
    ],
)
def test_a_method_that_is_not_offered_is_a_spelling_of_an_empty_answer(method, nothing, something):
    unoffered, modern = Response(error=error(-32601, "Method not found")), {"versions": (MODERN, MODERN)}
    assert differences(method, unoffered, result(**nothing, ttlMs=0), **modern) == []
    assert differences(method, unoffered, Response(error=error(-32601, "No such method"))) == []
    assert [it[1] for it in real(result(**something), unoffered, method)] == ["missing"]
    broken = Response(error=error(-32603, "Broken"))
    assert [it[1] for it in real(result(**nothing), broken, method)] == ["outcome"]


def test_an_empty_table_in_a_definition_is_a_spelling_of_none():
    bare = {"name": "t", "inputSchema": {"type": "object"}}
    padded = {"name": "t", "inputSchema": {"type": "object", "properties": {}}, "annotations": {}}
    assert differences("tools/list", result(tools=[bare]), result(tools=[padded])) == []


@pytest.mark.parametrize(
    ("answer", "counted"),
    [
        (lambda n: result(content=text(str(n)), structuredContent={"result": n}), 1),
        (lambda n: result(content=text("x") * n, structuredContent={"result": ["x"] * n}), 1),
        (lambda n: result(content=text(json.dumps({"a": n, "b": n})), structuredContent={"a": n, "b": n}), 2),
        (lambda n: result(content=text(json.dumps({"a": n, "b": n})), structuredContent={"a": n}), 2),
        (lambda n: result(content=text(f"{n} left, {n * 7} sold"), structuredContent={"left": n}), 2),
    ],
)
def test_text_that_only_repeats_structured_content_is_not_counted_again(answer, counted):
    assert len(without_echoes(differences("tools/call", answer(1), answer(2)))) == counted
