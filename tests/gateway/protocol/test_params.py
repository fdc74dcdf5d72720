import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from gateway.protocol.errors import RpcError
from gateway.protocol.headers import InvalidAnnotation, decode_value, find_mirrors, mirror
from gateway.protocol.jsonrpc import load, raw

seeded = settings(derandomize=True, deadline=None, database=None)


def marked(name="A", type="string", **more):
    return {"type": type, "x-mcp-header": name, **more}


def having(**properties):
    return {"type": "object", "properties": properties}


def test_annotations_are_found_through_nested_properties():
    schema = having(a=marked(), b=having(c=marked("C", ["integer", "null"])), d={"type": "string"}, e=True)
    assert find_mirrors(raw(schema)) == {"a": "Mcp-Param-A", "b": {"c": "Mcp-Param-C"}}


def test_data_that_looks_like_an_annotation_is_none():
    schema = having(
        **{"x-mcp-header": {"default": marked(""), "examples": [marked("")], "const": marked("")}}
    )
    assert find_mirrors(raw(schema)) == {}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        *((having(a=marked(name)), "not a header name") for name in ("", "A B", "A:", "A\n", "Ä", 7, None)),
        *((having(a=marked(type=kind)), "not on a") for kind in ("number", "object", "array", "null", None)),
        (having(a=marked("Same"), b=having(c=marked("sAME"))), "used twice"),
        (having(a=marked(properties={"b": marked("B")})), "no object"),
        (marked(), "properties alone"),
        (having(a={"items": having(b=marked())}), "properties alone"),
        (having(a={"anyOf": [marked()]}), "properties alone"),
        ({"then": having(a=marked())}, "properties alone"),
        ({"$defs": {"a": marked()}}, "properties alone"),
    ],
)
def test_an_invalid_annotation_says_why(schema, reason):
    with pytest.raises(InvalidAnnotation, match=reason):
        find_mirrors(raw(schema))


@pytest.mark.parametrize(
    ("value", "header"),
    [
        ('"us-west1"', "us-west1"),
        ('""', ""),
        ('"Hello, 世界"', "=?base64?SGVsbG8sIOS4lueVjA==?="),
        ('" padded "', "=?base64?IHBhZGRlZCA=?="),
        (r'"line1\nline2"', "=?base64?bGluZTEKbGluZTI=?="),
        ('"=?base64?literal?="', "=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?="),
        ("true", "true"),
        ("false", "false"),
        ("-7", "-7"),
        ("42.0", "42"),
        ("1e2", "100"),
        ("9007199254740991", "9007199254740991"),
        ("null", None),
        ("[1]", None),
    ],
)
def test_a_value_becomes_its_header_and_stays_as_written(value, header):
    arguments = f'{{"a":{value}}}'.encode()
    rewritten, headers = mirror(Raw(arguments), {"a": "H", "absent": "Other"})
    assert (bytes(rewritten), headers) == (arguments, {} if header is None else {"H": header})


@pytest.mark.parametrize("number", ["9007199254740992", "-1e999999999", "1e" + "9" * 30, "9" * 5000], ids=len)
def test_an_unsafe_integer_is_refused(number):
    with pytest.raises(RpcError, match="argument a"):
        mirror(Raw(f'{{"a":{number}}}'), {"a": "H"})


def test_duplicate_keys_cannot_make_body_and_header_disagree():
    arguments = Raw(rb'{"n":{"a":"x"},"n":{"a":"y","\u0061":"z"},"big":1e999}')
    rewritten, headers = mirror(arguments, {"n": {"a": "H"}})
    assert (bytes(rewritten), headers) == (b'{"n":{"a":"z"},"big":1e999}', {"H": "z"})


KEYS = st.sampled_from(["properties", "type", "x-mcp-header", "items", "anyOf", "a", "b"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "string", "A", "é\r\n", marked(), having(a=marked("B"))]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(VALUES, VALUES)
def test_any_schema_is_refused_or_mirrors_any_arguments_safely(schema, arguments):
    try:
        mirrors = find_mirrors(raw(schema))
    except InvalidAnnotation:
        return
    rewritten, headers = mirror(raw(arguments), mirrors)
    assert load(rewritten) == arguments
    assert all(value.isascii() and value.isprintable() for value in headers.values())


@seeded
@given(st.text() | st.text().map("=?base64?{}?=".format))
def test_any_text_survives_a_header(text):
    header = mirror(raw({"a": text}), {"a": "H"})[1]["H"]
    assert header.isascii() and header.isprintable() and header == header.strip()
    assert decode_value(header) == text


@pytest.mark.parametrize("header", ["=?base64?!?=", "=?base64?YQ?=", "=?base64?/w==?=", "=?base64?é?="])
def test_broken_base64_is_a_header_mismatch(header):
    with pytest.raises(RpcError) as raised:
        decode_value(header)
    assert raised.value.error.code == -32020
