import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET

from gateway.protocol.envelope import split_meta, with_meta
from gateway.protocol.errors import RpcError, error
from gateway.protocol.jsonrpc import (
    Response,
    encode,
    encode_request,
    encode_response,
    field,
    fields,
    load,
    one_line,
    required,
)
from gateway.protocol.reading import Malformed, decode, is_batch, split

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a[]{}"\\\né😀', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('a["', max_size=2), inner, max_size=3)
    ),
    max_leaves=10,
)
SAMPLES = [
    b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","_meta":{"k":[1.5,"\\ud83d"]}}}',
    b'{"jsonrpc":"2.0","id":"x","error":{"code":-1,"message":"no","data":{}}}',
    b'[{"jsonrpc":"2.0","id":1,"result":[]},{"jsonrpc":"2.0","method":"notifications/x","params":[]}]',
]
SPLICES = [b"", b'"', b"\\", b"\\ud83d", b"[", b"]", b"{", b"}", b",", b"null", b"1e999", b"\xff", b"\0"]
SPLICES += [b"[" * 20_000, b"9" * 5000, b"\xef\xbb\xbf"]


def call(params):
    return b'{"jsonrpc":"2.0","id":1,"method":"m","params":%b}' % params


def depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, dict | list) else 0


@pytest.mark.parametrize("id", [0, "0", "", 1.5, 10**40])
def test_an_id_keeps_its_value_and_type(id):
    echoed = json.loads(encode_response(decode(encode_request(id, "ping")).id, Response({})))["id"]
    assert (echoed, type(echoed)) == (id, type(id))


def test_an_unknown_id_is_left_out():
    assert "id" not in json.loads(encode_response(None, Response(error=error(-32700, "no"))))


def test_payloads_keep_their_bytes():
    data = call(b'{"a":{"n": 9007199254740993, "x":1.10, "y":1e999, "n":"\\u00e9"}}')
    assert encode(decode(data)) == data


@seeded
@given(VALUES, st.booleans(), st.sampled_from([b"", b"\xef\xbb\xbf", b" \r\n"]))
def test_any_spelling_of_a_message_means_the_same(value, ascii, opening):
    params = json.dumps({"a": value}, indent=1, ensure_ascii=ascii).replace("\n", "\r\n").encode()
    line = one_line(encode(decode(opening + call(params))))
    assert (len(line.splitlines()), json.loads(line)["params"]) == (1, {"a": value})


def test_half_an_emoji_is_replaced_and_all_else_is_kept():
    message = decode(call(rb'{"a":"\ud83d \uD83D\uDE00 \\ud83d \ude00"}'))
    assert load(message.params["a"]) == "\ufffd 😀 \\ud83d \ufffd"


def test_an_empty_array_for_params_and_a_null_id_on_a_notification_are_understood():
    message = decode(b'{"jsonrpc":"2.0","id":null,"method":"notifications/initialized","params":[ ]}')
    assert (message.id, message.params) == (UNSET, {})


@pytest.mark.parametrize(
    ("data", "code", "id"),
    [
        (b"", -32700, None),
        (call(b"{"), -32700, None),
        (call(b'{"a":"\xff"}'), -32700, None),
        (call(b'{"a":%b}' % (b"[" * 100_000)), -32700, None),
        (b"7", -32600, None),
        (b'{"jsonrpc":"2.0","id":1}', -32600, None),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600, None),
        (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', -32600, None),
        (b'{"jsonrpc":"1.0","id":1,"method":"ping"}', -32600, 1),
        (call(b"[1]"), -32602, 1),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_is_no_message_gets_its_code_and_its_id_if_known(data, code, id):
    with pytest.raises(Malformed) as raised:
        decode(data)
    assert (raised.value.error.code, raised.value.id) == (code, id)


@settings(seeded, max_examples=500)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 4), st.sampled_from(SPLICES)), max_size=3),
)
def test_damaged_bytes_are_refused_or_yield_valid_json(data, damage):
    for at, length, splice in damage:
        data = data[:at] + splice + data[at + length :]
    try:
        items = split(data, 256) if is_batch(data) else []
        messages = [decode(item, 256) for item in items or [data]]
    except Malformed as refusal:
        assert json.loads(encode_response(refusal.id, Response(error=refusal.error)))["error"]["message"]
        return
    for message in messages:
        assert json.loads(encode(message), parse_int=str)["jsonrpc"] == "2.0"


@seeded
@given(VALUES, st.integers(1, 4))
def test_nesting_is_measured_without_counting_brackets_in_strings(value, limit):
    try:
        split(json.dumps([value]).encode(), limit + 1)
    except Malformed as refusal:
        assert depth(value) > limit and "limits.nesting" in str(refusal)
    else:
        assert depth(value) <= limit


def test_a_batch_is_split_and_a_single_message_is_not():
    assert is_batch(batch := b'\xef\xbb\xbf [1, {"a":[2]}]')
    assert split(batch) == [b"1", b'{"a":[2]}']
    assert not is_batch(call(b"{}"))


def test_a_field_of_the_wrong_type_is_named_and_null_is_absent():
    params = fields(name=7, cursor=None)
    assert field(params, "cursor", str) is None
    with pytest.raises(RpcError, match="Invalid name"):
        field(params, "name", str)
    with pytest.raises(RpcError, match="Missing cursor"):
        required(params, "cursor", str)


def test_meta_is_taken_off_and_put_back_without_changing_the_source():
    source = fields(a=1, _meta={"k": 2})
    rest, meta = split_meta(source)
    assert (rest, meta, with_meta(rest, meta)) == (fields(a=1), fields(k=2), source)
