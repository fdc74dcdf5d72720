"""LEGACY protocol revisions, and the one table of what each can carry."""

from functools import cache
from typing import Any

from gateway.protocol.envelope import APPS_EXTENSION

REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MCP_2024_11_05, MCP_2025_03_26, MCP_2025_06_18, MCP_2025_11_25 = REVISIONS

_SINCE = {
    MCP_2025_03_26: ("audio", "tool_annotations", "progress_message", "completions"),
    MCP_2025_06_18: ("elicitation", "resource_link", "structured_content", "title", "last_modified"),
    MCP_2025_11_25: (
        *("icons", "server_details", "tool_execution", "priming", "rich_forms", "url_elicitation"),
        *("sampling_tools", "sampling_arrays", "sampling_context"),
    ),
}

FEATURES: dict[str, frozenset[str]] = {
    revision: frozenset(
        [feature for since, features in _SINCE.items() if since <= revision for feature in features]
        + (["batches"] if revision == MCP_2025_03_26 else [])
    )
    for revision in REVISIONS
}


def features_of(version: str, capabilities: dict[str, Any]) -> frozenset[str]:
    """What a client can take. It may declare more than its version has, as Codex does with links."""
    declared = []
    if "elicitation" in capabilities:
        declared.append("elicitation")
    if "url" in capabilities.get("elicitation", ()):
        declared.append("url_elicitation")
    if "tools" in capabilities.get("sampling", ()):
        declared += ["sampling_tools", "sampling_arrays"]
    if APPS_EXTENSION in capabilities.get("extensions", ()):
        declared.append("structured_content")  # It is what a view is drawn from.
    return _with(version, *declared)


@cache
def _with(version: str, *declared: str) -> frozenset[str]:
    """Sessions share these sets."""
    return FEATURES[version].union(declared)


def negotiate(requested: str) -> str:
    """2025-11-25, basic/lifecycle: echo a supported revision, else offer the latest."""
    return requested if requested in FEATURES else MCP_2025_11_25
