"""The scanners against the JSON library, on random values cut into chunks at every kind of place."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocol import bounds, sse
from gateway.protocol.bounds import OPENED_VALUES
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, TooManyValues, encode, field, load, one_line, raw
from gateway.protocol.reading import Malformed, decode, decode_all, split, too_large
from tests.support import floods

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

TEXT = st.text('[]{}",:\\u d8\n\u00e9\u2028\x85\U0001f600', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers(-9, 99) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=20,
)
STYLES = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])})
CHUNKS = st.sampled_from([1, 2, 3, 7, 64, 1000])


def written(value, style):
    return json.dumps(value, **style).encode()


def children(value):
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None


def depth(value):
    inner = children(value)
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


def count(value):
    inner = children(value)
    return 0 if inner is None else max(len(inner), 1) + sum(map(count, inner))


@seeded
@given(VALUES, st.integers(0, 40), STYLES, CHUNKS)
def test_depth_and_count_are_those_of_the_decoded_value(value, wrappers, style, chunk):
    for _ in range(wrappers):
        value = [value]
    data = written(value, style)
    with patch.object(bounds, "CHUNK_BYTES", chunk):
        assert not bounds.nests_deeper(data, depth(value))
        assert not depth(value) or bounds.nests_deeper(data, depth(value) - 1)
        assert bounds.has_more_values(data, count(value) - 1)
        assert not bounds.has_more_values(data, count(value))


@seeded
@given(st.lists(VALUES, max_size=6), st.integers(1, 5), STYLES, st.sampled_from([b"", b" \r\n"]))
def test_a_batch_is_refused_for_its_own_length_alone(items, limit, style, space):
    data = space + written(items, style) + space
    if len(items) > limit:
        with pytest.raises(Malformed, match=rf"from 1 to the.limit \({limit}\)"):
            split(data, None, limit, "the.limit")
    else:
        assert [json.loads(item) for item in split(data, None, limit)] == items


@seeded
@given(st.lists(VALUES, max_size=3), STYLES, st.binary(max_size=4), st.binary(max_size=4))
def test_a_value_ends_where_the_library_stops_reading(value, style, before, after):
    data = written(value, style)
    end, is_whole = bounds.value_end(before + data + after, len(before))
    assert is_whole and (before + data + after)[len(before) : end].rstrip(b" \t\r\n") == data
    assert not bounds.value_end(data[:-1], 0)[1]


@seeded
@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\uDBFF", r"\\", "ud83d", r"\u00e9", "a"])), CHUNKS)
def test_just_the_lone_surrogates_are_mended(pieces, chunk):
    data = f'"{"".join(pieces)}"'.encode()
    expected = json.loads(data).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    with patch.object(bounds, "CHUNK_BYTES", chunk):
        mended = bounds.mend_surrogates(data)
    assert (load(mended), len(mended)) == (expected, len(data))


@seeded
@given(TEXT, st.binary(max_size=2), TEXT, CHUNKS)
def test_utf8_is_judged_as_the_codec_judges_it(before, middle, after, chunk):
    data = before.encode() + middle + after.encode()
    with patch.object(bounds, "CHUNK_BYTES", chunk):
        if data.decode(errors="ignore").encode() == data:
            bounds.check_utf8(data)
        else:
            with pytest.raises(UnicodeDecodeError) as expected:
                data.decode()
            with pytest.raises(UnicodeDecodeError) as found:
                bounds.check_utf8(data)
            assert found.value.start == expected.value.start


@seeded
@given(st.integers(-9, 2**53) | TEXT, VALUES, st.booleans(), st.data(), STYLES)
def test_the_id_of_a_message_too_large_to_keep_is_its_own(id, value, is_request, draw, style):
    payload = {"id": "decoy", "a": value, "padding": "x" * 2000, "z": {"b": value, "id": 0}}
    rest = {"method": "m", "params": payload} if is_request else {"result": payload}
    message = dict(draw.draw(st.permutations([("jsonrpc", "2.0"), ("id", id), *rest.items()])))
    problem = too_large(written(message, style), 1000)
    assert (problem.id, problem.answers) == ((id, None) if is_request else (None, id))


@seeded
@given(VALUES, STYLES, st.sampled_from([b"data:", b"data: "]), st.data(), CHUNKS)
def test_a_value_survives_an_event_of_many_lines_among_comments(value, style, prefix, draw, chunk):
    data = written(value, style)
    comments = st.sampled_from([b"", b"", b":\n", b": data:\n:\n"])
    stream = b"".join(draw.draw(comments) + prefix + line + b"\n" for line in data.split(b"\n")) + b"\n"
    stream += sse.frame(data)
    parser = sse.Parser(1 << 20)
    events = [event for at in range(0, len(stream), chunk) for event in parser.feed(stream[at : at + chunk])]
    assert [json.loads(event.data) for event in events] == [value, value]
    assert len(one_line(data).decode().splitlines()) == 1


@pytest.mark.parametrize("shape", [name for name in floods.SHAPES if not name.startswith("broken")])
def test_a_large_message_of_any_shape_is_passed_on_unchanged(shape):
    data = floods.call_with(floods.SHAPES[shape](2 << 20))
    assert encode(decode(data)) == data.replace(rb"\ud83d", rb"\ufffd")


MENDED = floods.call_with(floods.SHAPES["irregular, then half an emoji"](1 << 20), id=7)


@pytest.mark.parametrize(
    "data", [MENDED, MENDED[:-1] + b',"result":[]}', b"[%b]" % MENDED], ids=["alone", "[] for {}", "batch"]
)
def test_a_large_message_with_half_an_emoji_is_read(data):
    assert [message.id for message, _ in decode_all(data)] == [7]


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (floods.with_wrong_version_last(MENDED), "Not a JSON-RPC message"),
        (MENDED.replace(b'"method"', b'"mistyped"'), "needs a method"),
    ],
    ids=["wrong version", "no method"],
)
def test_a_large_message_with_half_an_emoji_is_refused_with_its_id(data, refusal):
    with pytest.raises(Malformed, match=refusal) as refused:
        decode_all(data)
    assert 7 in (refused.value.id, refused.value.answers)


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        (Fields, lambda n: {str(k): [1, 2] for k in range(n)}),
        (list[str], lambda n: ["a,b"] * n),
        (list[Fields], lambda n: [{}] * n),
        (list[Fields], lambda n: [{str(k): [1, 2] for k in range(n)}]),
        (dict, lambda n: {"a": [11] * (n - 1)}),
    ],
)
def test_a_field_is_opened_up_to_the_limit_and_refused_by_name_past_it(kind, build):
    most = raw(build(OPENED_VALUES))
    assert raw(field({"it": most}, "it", kind)) == most
    with pytest.raises(RpcError, match="it holds more values than the gateway's limit of 100,000"):
        field({"it": raw(build(OPENED_VALUES + 1))}, "it", kind)


def test_too_many_values_are_not_loaded():
    assert load(raw(["a,b"] * OPENED_VALUES))[-1] == "a,b"
    with pytest.raises(TooManyValues):
        load(raw([[11]] * OPENED_VALUES))


def test_a_large_refused_message_has_its_id_wherever_that_stands():
    padding = floods.string(b"a", 1 << 20)
    with pytest.raises(Malformed, match="Not a JSON-RPC message") as refusal:
        decode(b'{"a":%b,"id":7,"method":"m","jsonrpc":"1.0","z":%b}' % (padding, padding))
    assert refusal.value.id == 7


def test_a_request_with_too_many_params_is_refused_with_its_id():
    with pytest.raises(Malformed, match="limit of 100,000") as refusal:
        decode(floods.request_with(floods.members(2 << 20), id=7))
    assert refusal.value.id == 7
