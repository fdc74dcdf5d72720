from enum import StrEnum

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from adapters.legacy.reshape.forms import BadAnswer
from adapters.legacy.reshape.handshake import client_capabilities
from adapters.legacy.reshape.losses import usual_capabilities
from adapters.legacy.reshape.questions import CannotAsk, Question, read_answer, translate
from adapters.legacy.reshape.versions import (
    MCP_2024_11_05,
    MCP_2025_03_26,
    MCP_2025_06_18,
    MCP_2025_11_25,
    REVISIONS,
)
from gateway.protocol.jsonrpc import encode, raw
from tests.adapters.legacy import modern_data
from tests.adapters.legacy.modern_data import damaged, opened, plain, seeded
from tests.support.schemas import validate

ABLE = {"roots": {}, "sampling": {"tools": {}, "context": {}}, "elicitation": {"form": {}, "url": {}}}
TEXT = {"type": "text", "text": "hi"}
AUDIO = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
COLOURS = [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}, {"const": "b", "title": "Blue"}]
MULTI = {"type": "array", "title": "Colours", "items": {"anyOf": COLOURS}}
ROOTS = {"method": "roots/list"}
LINK = {"method": "elicitation/create", "params": {"mode": "url", "message": "m", "url": "https://a.test/"}}


def form(properties, **root):
    schema = {"type": "object", "properties": properties, **root}
    params = {"mode": "form", "message": "m", "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def sampling(content=TEXT, **params):
    messages = [{"role": "user", "content": content}]
    return {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 9, **params}}


def ask(entry, version=MCP_2025_11_25, declared=None, simple=False):
    """The question as another process would find it in the store."""
    if declared is None:
        declared = ABLE if version == MCP_2025_11_25 else usual_capabilities(version)
    question = translate(raw(entry), version, client_capabilities(declared, (), ()), simple)
    return msgspec.json.decode(encode(question), type=Question)


def shown(question):
    return plain(question.params["requestedSchema"])


def accept(question, content):
    return plain(read_answer(question, opened({"action": "accept", "content": content})))["content"]


def validate_request(version, question):
    request = {"jsonrpc": "2.0", "id": 1, "method": question.method, "params": plain(question.params)}
    validate(version, "ServerRequest", request)


def fill(field):
    by_type = {"string": "1", "boolean": True, "array": ["x"], "number": 1, "integer": 1}
    return "x" if "enum" in field or "oneOf" in field else by_type[field["type"]]


@seeded
@given(modern_data.elicitation)
def test_any_form_is_valid_for_its_version_and_its_answer_is_what_the_server_asked_for(entry):
    validate("2026-07-28", "ElicitRequest", entry)
    asked = entry["params"]["requestedSchema"]
    for version, simple in (
        (MCP_2025_06_18, False),
        (MCP_2025_06_18, True),
        (MCP_2025_11_25, False),
        (MCP_2025_11_25, True),
    ):
        question = ask(entry, version, simple=simple)
        validate_request(version, question)
        properties = shown(question)["properties"]
        assert set(shown(question).get("required", ())) <= properties.keys()
        assert not simple or {field["type"] for field in properties.values()} <= {"string", "boolean"}
        content = accept(question, {name: fill(field) for name, field in properties.items()})
        assert content.keys() == asked["properties"].keys()
        Draft202012Validator(asked).validate(content)


@seeded
@given(modern_data.sampling)
def test_any_sampling_request_is_valid_for_its_version_or_refused_naming_the_version(entry):
    validate("2026-07-28", "CreateMessageRequest", entry)
    for version in REVISIONS:
        try:
            validate_request(version, ask(entry, version))
        except CannotAsk as refusal:
            assert version != MCP_2025_11_25 and version in str(refusal)


@pytest.mark.parametrize("entries", [modern_data.elicitation, modern_data.sampling, st.just(LINK)])
@seeded
@given(data=st.data())
def test_a_malformed_entry_is_asked_or_refused_and_never_crashes(entries, data):
    entry = data.draw(damaged(entries))
    for version, simple in ((MCP_2024_11_05, False), (MCP_2025_06_18, False), (MCP_2025_11_25, True)):
        try:
            assert ask(entry, version, simple=simple).method == entry["method"]
        except CannotAsk as refusal:
            assert str(refusal).startswith("The server")


@pytest.mark.parametrize(
    ("entry", "version", "declared", "missing"),
    [
        (ROOTS, MCP_2025_11_25, {}, "through roots,"),
        (sampling(), MCP_2025_11_25, {}, "through sampling,"),
        (form({}), MCP_2025_11_25, {}, "through elicitation,"),
        (form({}), MCP_2025_03_26, {}, "elicitation.*2025-03-26"),
        (form({}), MCP_2025_11_25, {"elicitation": {"url": {}}}, "elicitation.form"),
        (LINK, MCP_2025_11_25, {"elicitation": {}}, "elicitation.url"),
        (LINK, MCP_2025_06_18, {"elicitation": {}}, "elicitation.url.*2025-06-18"),
        (sampling(toolChoice={"mode": "auto"}), MCP_2025_11_25, {"sampling": {}}, "sampling.tools"),
        (sampling(AUDIO), MCP_2024_11_05, ABLE, "audio.*2024-11-05"),
        ({"method": "tools/call"}, MCP_2025_11_25, ABLE, "not a kind of input request"),
        ([], MCP_2025_11_25, ABLE, "malformed input request"),
        (
            form({"a": {"type": "array", "items": {"type": "string"}}}),
            MCP_2025_06_18,
            ABLE,
            "'a' has no options",
        ),
    ],
)
def test_a_question_that_cannot_be_asked_names_what_is_missing(entry, version, declared, missing):
    with pytest.raises(CannotAsk, match=missing):
        ask(entry, version, declared)


@pytest.mark.parametrize("version", REVISIONS)
def test_a_client_is_asked_whatever_it_declares_beyond_its_version(version):
    assert ask(LINK, version, ABLE).url == LINK["params"]["url"]
    assert shown(ask(form({}), version, ABLE)) == {"type": "object", "properties": {}}
    use = {"type": "tool_use", "id": "1", "name": "t", "input": {}}
    entry = sampling([TEXT, use], tools=[{"name": "t", "inputSchema": {"type": "object"}}])
    assert plain(ask(entry, version, ABLE).params) == entry["params"]


def test_a_link_gets_an_id_of_its_own_and_its_answer_carries_no_content():
    question = ask(LINK)
    validate_request(MCP_2025_11_25, question)
    assert plain(question.params) == LINK["params"] | {"elicitationId": question.elicitation_id}
    assert question.url == "https://a.test/"
    assert question.elicitation_id != ask(LINK).elicitation_id
    assert plain(read_answer(question, opened({"action": "accept", "content": {}}))) == {"action": "accept"}


def test_the_newest_clients_see_a_form_as_it_is_but_for_extra_keys_at_its_root():
    properties = {"colours": MULTI, "n": {"type": "integer", "maximum": 2**70 + 1, "x-widget": "dial"}}
    entry = form(properties, required=["n"], **{"$schema": "https://json-schema.org/draft/2020-12/schema"})
    titled = form(**entry["params"]["requestedSchema"], title="Model", additionalProperties=False)
    assert plain(ask(titled).params) == entry["params"]


def test_a_form_as_pydantic_writes_it_stands_alone():
    properties = {"size": {"$ref": "#/$defs/Size", "title": "Cup", "default": None}}
    question = ask(form(properties, **{"$defs": {"Size": {"type": "string", "enum": ["s"], "title": "S"}}}))
    assert shown(question)["properties"] == {"size": {"type": "string", "enum": ["s"], "title": "Cup"}}


@pytest.mark.parametrize("version", [MCP_2025_06_18, MCP_2025_11_25])
def test_pydantics_optional_fields_and_lists_of_an_enum_are_shown_as_plain_ones(version):
    class Size(StrEnum):
        SMALL = "s"

    class Order(BaseModel):
        sizes: list[Size]
        spare: Size | None = None
        count: int | None = None

    question = ask(form(**Order.model_json_schema()), version)
    validate_request(version, question)
    assert b"$ref" not in bytes(question.params["requestedSchema"])
    properties = shown(question)["properties"]
    assert (properties["spare"]["enum"], properties["count"]["type"]) == (["s"], "integer")
    assert accept(question, {"sizes": ["s"]} if version == MCP_2025_11_25 else {"sizes_1": True}) == {
        "sizes": ["s"]
    }


def test_a_servers_empty_objects_may_be_written_as_php_does():
    assert ask(ROOTS | {"params": []}) == ask(ROOTS)
    assert ask(form([])) == ask(form({}))


@pytest.mark.parametrize("version", [MCP_2025_06_18, MCP_2025_11_25])
def test_a_form_without_fields_is_a_plain_confirmation(version):
    question = ask(form({}), version)
    assert shown(question) == {"type": "object", "properties": {}}
    assert accept(question, {}) == accept(question, []) == {}


def test_titled_enums_and_defaults_are_spelled_as_2025_06_18_knows_them():
    colour = {"type": "string", "oneOf": COLOURS, "default": "g", "description": "Paint"}
    sure = {"type": "boolean", "default": True}
    question = ask(
        form({"colour": colour, "n": {"type": "number", "default": 0.5}, "sure": sure}), MCP_2025_06_18
    )
    assert "mode" not in question.params
    assert shown(question)["properties"] == {
        "colour": {
            "type": "string",
            "enum": ["r", "g", "b"],
            "enumNames": ["Red", "Green", "Blue"],
            "description": "Paint (default: Green)",
        },
        "n": {"type": "number", "description": "Default: 0.5"},
        "sure": sure,
    }


def test_a_multi_select_becomes_boxes_whose_names_collide_with_nothing():
    question = ask(
        form({"c": MULTI | {"default": ["b"]}, "c_1": {"type": "string"}}, required=["c"]), MCP_2025_06_18
    )
    properties = shown(question)["properties"]
    assert [(name, field.get("title"), field.get("default")) for name, field in properties.items()] == [
        ("c_1_", "Colours: Red", False),
        ("c_2", "Colours: Green", False),
        ("c_3", "Colours: Blue", True),
        ("c_1", None, None),
    ]
    content = {"c_3": True, "c_2": False, "c_1_": True, "c_1": "text"}
    assert accept(question, content) == {"c": ["r", "b"], "c_1": "text"}
    assert accept(question, {}) == {"c": []}


@pytest.mark.parametrize("content", [{}, {"c_1": True, "c_2": True, "c_3": True}, {"c_1": "yes"}])
def test_a_wrong_number_of_boxes_is_a_bad_answer(content):
    question = ask(form({"c": MULTI | {"minItems": 1, "maxItems": 2}}, required=["c"]), MCP_2025_06_18)
    with pytest.raises(BadAnswer, match=r"at least 1 and at most 2|true or false"):
        accept(question, content)


def test_an_optional_multi_select_can_be_skipped_but_an_unticked_default_does_not_come_back():
    assert accept(ask(form({"c": MULTI | {"minItems": 1}}), MCP_2025_06_18), {"c_1": False}) == {}
    assert accept(ask(form({"c": MULTI | {"default": ["r"]}}), MCP_2025_06_18), {"c_1": False}) == {"c": []}


@pytest.mark.parametrize(
    ("kind", "typed", "sent"),
    [
        ("integer", " +42 ", b"42"),
        ("integer", "3.0", b"3"),
        ("integer", 7, b"7"),
        ("integer", "9" * 40, b"9" * 40),
        ("number", ".10000000000000000001", b"0.10000000000000000001"),
    ],
)
def test_simple_forms_ask_for_numbers_as_text(kind, typed, sent):
    question = ask(form({"n": {"type": kind, "minimum": 0.1, "default": 2}}), simple=True)
    field = shown(question)["properties"]["n"]
    assert (field["type"], field["default"]) == ("string", "2")
    assert field["description"].endswith("number, at least 0.1")
    answer = read_answer(question, opened({"action": "accept", "content": {"n": typed}}))
    assert bytes(answer["content"]) == b'{"n":%s}' % sent
    assert accept(question, {"n": ""}) == {}


@pytest.mark.parametrize("typed", ["1,500", "2.5", "77", "NaN", "secret", True])
def test_text_that_is_not_the_wanted_number_is_refused_without_being_quoted(typed):
    question = ask(form({"n": {"type": "integer", "maximum": 10}}), simple=True)
    with pytest.raises(BadAnswer, match="'n' must be a whole number, at most 10") as refusal:
        accept(question, {"n": typed})
    assert str(typed) not in str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ({"action": "decline", "content": {"c_1": True}}, {"action": "decline"}),
        ({"action": "cancel", "content": None, "_meta": None}, {"action": "cancel"}),
        ({"action": "accept", "vendor": 1},) * 2,
        ({"action": "accept", "content": {"a": None, "n": 0.5}}, {"action": "accept", "content": {"n": 0.5}}),
    ],
)
def test_no_content_is_invented_for_an_answer(answer, response):
    assert plain(read_answer(ask(form({"c": MULTI}), MCP_2025_06_18), opened(answer))) == response


@pytest.mark.parametrize(
    ("entry", "answer"),
    [
        (form({}), {}),
        (form({}), {"action": "yes"}),
        (form({}), {"action": "accept", "content": "text"}),
        (ROOTS, {}),
        (ROOTS, {"roots": [{"name": "no uri"}]}),
        (sampling(), {"role": "assistant", "model": "m"}),
        (sampling(), {"role": "assistant", "content": TEXT}),
    ],
)
def test_an_answer_of_the_wrong_shape_is_a_bad_answer(entry, answer):
    with pytest.raises(BadAnswer, match=entry["method"]):
        read_answer(ask(entry), opened(answer))


def test_roots_and_sampling_answers_cross_whole():
    roots = {"roots": [{"uri": "file:///a"}]}
    assert ask(ROOTS, MCP_2024_11_05).params is None
    assert plain(read_answer(ask(ROOTS, MCP_2024_11_05), opened(roots))) == roots
    use = {"type": "tool_use", "id": "1", "name": "t", "input": {"n": 2**70 + 1}}
    sampled = {"role": "assistant", "model": "m", "content": [TEXT, use], "stopReason": "toolUse"}
    assert plain(read_answer(ask(sampling()), opened(sampled))) == sampled


def test_older_clients_get_one_sampling_message_a_block():
    assert plain(ask(sampling([TEXT, AUDIO])).params) == sampling([TEXT, AUDIO])["params"]
    messages = plain(ask(sampling([TEXT, AUDIO]), MCP_2025_06_18).params)["messages"]
    assert messages == [{"role": "user", "content": TEXT}, {"role": "user", "content": AUDIO}]


def test_context_is_not_asked_of_a_client_that_could_have_declared_it_and_did_not():
    entry = sampling(includeContext="thisServer")
    assert "includeContext" in ask(entry, MCP_2025_06_18).params
    assert "includeContext" in ask(entry, MCP_2025_11_25).params
    assert "includeContext" not in ask(entry, MCP_2025_11_25, {"sampling": {}}).params
