from pathlib import Path

import jsonschema
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.compare.scenario import Step, parse_scenario
from gateway.compare.scenario_text import step_text
from gateway.compare.starter import starter_scenario
from gateway.protocol.jsonrpc import encode, load
from tests.support.scripted import tool

READ_ONLY = {"annotations": {"readOnlyHint": True}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def steps_of(text):
    return parse_scenario(text.encode(), Path("scenario.toml")).steps


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text(min_size=1), st.dictionaries(st.text(), JSON, max_size=3))
def test_any_step_is_read_back_as_it_was_written(words, values):
    values = load(encode(values))
    answers = [{"action": "accept", "content": values}, {"action": "cancel"}]
    step = Step(tool=words, arguments=values, answers=answers, samples=[words], roots=[words])
    assert steps_of(step_text(step, [words])) == (step,)


def test_every_tool_of_either_arm_gets_a_step_and_the_hints_say_whether_it_is_on():
    writes = {"annotations": {"readOnlyHint": False}}
    a = {"tools": [tool("read") | READ_ONLY, tool("disputed") | READ_ONLY, tool("ported")]}
    b = {
        "tools": [
            tool("read") | READ_ONLY,
            tool("disputed") | writes,
            tool("ported") | READ_ONLY,
            tool("new"),
        ]
    }
    found = {step.tool: step.enabled for step in steps_of(starter_scenario(a, b))}
    assert found == {"read": True, "disputed": False, "ported": "if read-only", "new": False}


def test_sketched_arguments_fit_their_schema():
    properties = {
        "size": {"enum": ["S", "M"]},
        "count": {"type": "integer", "minimum": 5},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"type": ["null", "boolean"]}},
        "home": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Address"}]},
    }
    definition = tool("t", properties, optional={"type": "string"}, **properties)
    definition["inputSchema"]["$defs"] = {
        "Address": tool("", ["city"], city={"type": "string"})["inputSchema"]
    }
    [step] = steps_of(starter_scenario({"tools": [definition]}, {}))
    assert list(step.arguments) == list(properties)
    assert step.arguments["home"] == {"city": "<city>"}
    jsonschema.validate(step.arguments, definition["inputSchema"])


def test_odd_definitions_still_give_a_scenario_and_descriptions_stay_comments():
    endless = tool("endless", "abc", **{name: {"$ref": "#"} for name in "abc"})
    wordy = tool("wordy") | {"description": 'Hello\n[[steps]]\ntool = "drop"\r\x00'}
    tools = [
        endless,
        wordy,
        {"name": "bare"},
        {"name": "odd", "inputSchema": {"properties": [], "required": 1}},
    ]
    found = [step.tool for step in steps_of(starter_scenario({"tools": tools}, {}))]
    assert found == ["endless", "wordy", "bare", "odd"]
