import re
from pathlib import Path
from typing import get_args

import pytest

from gateway.front.failures import explain
from gateway.protocol.errors import RpcError, ServerRefusal, error
from gateway.protocol.faults import Remedy
from gateway.protocol.jsonrpc import Response, fields, raw
from gateway.telemetry.causes import ADVICE, UNKNOWN_TOOL, cause_of
from gateway.telemetry.report import capability_names
from gateway.telemetry.taps import wants_spans
from gateway.upstream.seam import NotSent


@pytest.mark.parametrize(
    "words", ["Unknown tool: gret", 'unknown tool "gret"', "MCP error -32602: Tool gret not found"]
)
def test_an_unknown_tool_is_recognised_in_an_error_and_in_a_result(words):
    assert cause_of(Response(error=error(-32602, words))).words == f"{UNKNOWN_TOOL} (error -32602)"
    assert (
        cause_of(Response(fields(content=[{"type": "text", "text": words}], isError=True))).words
        == UNKNOWN_TOOL
    )


def test_what_the_gateway_quotes_to_a_client_is_no_part_of_the_cause():
    failure, _ = explain(RpcError(-32603, "The server refused a later page", quoted=": no notes of Ann's"))
    assert "Ann" in failure.error.message
    assert cause_of(failure).words == "The server refused a later page"
    failure, _ = explain(ServerRefusal(error(-32603, "No notes of Ann's")))
    assert cause_of(failure).words == "The server failed (error -32603)"


@pytest.mark.parametrize(
    ("declared", "names"),
    [
        (None, ()),
        ([], ()),
        ({"roots": {"listChanged": False}, "sampling": None}, ("roots",)),
        ({"elicitation": {"url": {}, "form": {}}}, ("elicitation.form", "elicitation.url")),
    ],
)
def test_capabilities_are_named_however_they_are_written(declared, names):
    assert capability_names(raw(declared)) == names


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "x", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"}, True),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, True),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}, False),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "True"}, False),
    ],
)
def test_the_standard_variables_switch_spans(monkeypatch, variables, wanted):
    monkeypatch.setattr("os.environ", variables)
    assert wants_spans() is wanted


def test_each_remedy_has_advice_and_a_section_in_the_manual():
    page = (Path(__file__).parents[3] / "docs/troubleshooting.md").read_text()
    sections = {re.sub(r"[^a-z ]", "", it.lower()).replace(" ", "-") for it in re.findall("## (.+)", page)}
    assert ADVICE.keys() == set(get_args(Remedy))
    assert {advice.section for advice in ADVICE.values()} == sections


def test_the_advice_follows_the_fault_and_not_its_words():
    failure, outcome = explain(NotSent("Host limits.token", remedy="unreachable"))
    assert (failure.cause.remedy, outcome) == ("unreachable", "failed")
