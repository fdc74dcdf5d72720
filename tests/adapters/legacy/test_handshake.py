import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.legacy.reshape.handshake import client_capabilities, initialize_result
from adapters.legacy.reshape.versions import (
    MCP_2024_11_05,
    MCP_2025_06_18,
    MCP_2025_11_25,
    REVISIONS,
)
from gateway.protocol.envelope import SERVER_INFO, TASKS_EXTENSION
from gateway.protocol.errors import RpcError
from tests.adapters.legacy.modern_data import anything, damaged, opened, plain, seeded
from tests.support.schemas import validate

UI = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
EVERYTHING = {
    "roots": {"listChanged": True},
    "sampling": {"tools": {}, "context": {}},
    "elicitation": {"form": {}, "url": {}},
    "tasks": {"list": {}},
    "extensions": {TASKS_EXTENSION: {}, **UI},
}
SERVER = {"name": "s", "version": "1", "title": "S", "description": "d", "icons": []}
DISCOVERY = {
    "resultType": "complete",
    "ttlMs": 0,
    "cacheScope": "public",
    "supportedVersions": ["2026-07-28"],
    "instructions": "Be kind",
    "capabilities": {
        "tools": {"listChanged": True},
        "completions": {},
        "extensions": {TASKS_EXTENSION: {}, "com.example/x": {}, **UI},
    },
    "_meta": {SERVER_INFO: SERVER},
}


def initialized(version, **changes):
    return plain(initialize_result(opened(DISCOVERY | changes), version, ["com.example/*"]))


def test_what_a_client_declares_is_passed_on():
    declared = plain(EVERYTHING)
    expected = {name: EVERYTHING[name] for name in ("sampling", "elicitation")}
    assert client_capabilities(declared, (), ()) == {"roots": {}, "extensions": UI, **expected}
    assert declared == EVERYTHING


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({}, {}),
        ({"elicitation": {}}, {"elicitation": {"form": {}}}),
        ({"elicitation": {"form": None, "url": {}}}, {"elicitation": {"url": {}}}),
        ({"elicitation": {"form": {"applyDefaults": True}}},) * 2,
        ({"roots": None, "sampling": False, "experimental": None}, {}),
        ({"roots": True, "sampling": []}, {"roots": {}, "sampling": {}}),
        ({"tools": {}, "logging": {}, "vendor": {"n": 2**70}}, {"vendor": {"n": 2**70}}),
        ({"experimental": {"a": True, "b": "yes"}}, {"experimental": {"a": {}}}),
    ],
)
def test_capabilities_as_real_clients_write_them_are_normalised(declared, expected):
    assert client_capabilities(declared, (), ()) == expected


def test_masked_capabilities_and_denied_extensions_are_not_declared():
    declared = EVERYTHING | {"experimental": {"risky": {}}}
    denied = ["io.modelcontextprotocol/ui", "risky"]
    assert client_capabilities(declared, ["sampling", "elicitation"], denied) == {"roots": {}}


@seeded
@given(st.dictionaries(st.sampled_from([*EVERYTHING, "tools"]), anything))
def test_whatever_a_client_declares_is_relayed_as_objects(declared):
    capabilities = client_capabilities(declared, (), ())
    assert all(isinstance(part, dict) for parts in capabilities.values() for part in parts.values())
    assert not capabilities.keys() & {"tasks", "tools"}


@pytest.mark.parametrize("version", REVISIONS)
def test_discovery_becomes_a_valid_initialize_result(version):
    result = initialized(version)
    validate(version, "InitializeResult", result)
    completions = {} if version == MCP_2024_11_05 else {"completions": {}}
    labels = {MCP_2025_11_25: SERVER, MCP_2025_06_18: ["name", "version", "title"]}.get(
        version, ["name", "version"]
    )
    assert result == {
        "protocolVersion": version,
        "instructions": "Be kind",
        "capabilities": {"tools": {"listChanged": True}, "extensions": UI, **completions},
        "serverInfo": {name: SERVER[name] for name in labels},
    }


@pytest.mark.parametrize("meta", [None, {}, {SERVER_INFO: None}, {SERVER_INFO: {"version": None}}])
def test_a_server_that_does_not_name_itself_still_initializes(meta):
    result = initialized(
        MCP_2025_11_25, _meta=meta, instructions=None, capabilities={"tools": {"listChanged": None}}
    )
    validate(MCP_2025_11_25, "InitializeResult", result)


def test_events_exist_only_in_the_modern_era_and_are_announced_to_neither_side():
    offered = {"events": {}, "extensions": {"io.modelcontextprotocol/events": {}, **UI}}
    assert initialized(MCP_2025_11_25, capabilities=offered)["capabilities"] == {"extensions": UI}
    assert client_capabilities(offered, (), ()) == {"extensions": UI}


def test_a_server_without_the_modern_version_fails_naming_its_versions():
    with pytest.raises(RpcError, match="offers 2027-01-01, 2025-11-25") as refusal:
        initialized(MCP_2025_11_25, supportedVersions=["2027-01-01", "2025-11-25"])
    assert refusal.value.error.code == -32603


@seeded
@given(damaged(st.just(DISCOVERY)), st.sampled_from(REVISIONS))
def test_malformed_discovery_passes_or_is_blamed_on_the_server(discovery, version):
    try:
        assert initialized(version, **discovery)["protocolVersion"] == version
    except RpcError as problem:
        assert problem.error.code == -32603
