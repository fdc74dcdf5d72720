"""LEGACY `initialize`, read from and answered in modern terms (2025-11-25, basic/lifecycle)."""

from collections.abc import Collection
from typing import Any

from adapters.legacy.reshape import downgrade
from adapters.legacy.reshape.payloads import UNREADABLE, as_object, capabilities_in, malformed
from adapters.legacy.reshape.versions import FEATURES
from gateway.protocol.envelope import (
    MODERN_VERSION,
    QUESTION_EXTENSIONS,
    RESERVED_PREFIX,
    SERVER_INFO,
    TASKS_EXTENSION,
    split_meta,
)
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, field, fields, raw
from gateway.settings.models import matches

# Server capabilities that real clients wrongly declare. They are dropped, since a server may refuse them.
_SERVER_SIDE = ("tools", "prompts", "resources", "logging", "completions")
# Tasks differ between the eras. Events (SEP-3415) exist only in 2026-07-28; early servers declare them
# outside `extensions`.
_ONE_ERA_CAPABILITIES = ("tasks", "events")
_ONE_ERA_EXTENSIONS = (TASKS_EXTENSION, RESERVED_PREFIX + "events")
# `serverInfo` is optional in discovery and required in `initialize`.
_ANONYMOUS_SERVER = fields(name="eragate", version="unknown")


def client_capabilities(
    declared: dict[str, Any], mask: Collection[str], deny_extensions: Collection[str]
) -> dict[str, Any]:
    """What each of a session's requests declares to the server, whatever the session's version."""
    capabilities = common_capabilities(declared, deny_extensions)
    for name in (*_SERVER_SIDE, *mask):
        capabilities.pop(name, None)
    if "roots" in capabilities:
        capabilities["roots"] = {}
    if "sampling" in capabilities:
        capabilities["sampling"] = _objects(capabilities["sampling"])
    if "elicitation" in capabilities:
        modes = {
            mode: it for mode, it in _objects(capabilities["elicitation"]).items() if mode in ("form", "url")
        }
        capabilities["elicitation"] = modes if "url" in modes else {"form": {}, **modes}
    return capabilities


def legacy_capabilities(declared: dict[str, Any], announces_roots: bool = False) -> dict[str, Any]:
    """What `client_capabilities` gave, as its client would say it to a legacy server."""
    capabilities = common_capabilities(declared, ())
    if "roots" in capabilities and announces_roots:
        capabilities["roots"] = {"listChanged": True}
    if capabilities.get("elicitation") == {"form": {}}:
        capabilities["elicitation"] = {}  # It says the same, and some servers refuse any member.
    return capabilities


def initialize_result(
    discovery: Fields, version: str, deny_extensions: Collection[str], listens: bool = True
) -> Fields:
    """A discovery as an `initialize` result. Unless the gateway `listens`, it promises no change notices."""
    features = FEATURES[version]
    try:
        supported = field(discovery, "supportedVersions", list[str]) or []
        offered = capabilities_in(discovery)
        identity = field(split_meta(discovery)[1], SERVER_INFO, Fields) or {}
        server = downgrade.described(identity, features)
        for name, fallback in _ANONYMOUS_SERVER.items():
            if field(server, name, str) is None:
                server[name] = fallback
        result = downgrade.without_modern_fields(discovery)
    except UNREADABLE as problem:
        raise malformed("server/discover result", problem) from None
    if MODERN_VERSION not in supported:
        raise RpcError(INTERNAL_ERROR, downgrade.unsupported_version(supported), {"supported": supported})
    del result["supportedVersions"]
    capabilities = common_capabilities(offered, deny_extensions)
    if not listens:
        for kind in capabilities.keys() & {"tools", "prompts", "resources"}:
            capabilities[kind].pop("listChanged", None)
            capabilities[kind].pop("subscribe", None)
    if "completions" not in features:
        capabilities.pop("completions", None)
    if "server_details" not in features:
        server.pop("description", None)
        server.pop("websiteUrl", None)
    return result | {
        "protocolVersion": raw(version),
        "capabilities": raw(capabilities),
        "serverInfo": raw(server),
    }


def common_capabilities(declared: dict[str, Any], deny_extensions: Collection[str]) -> dict[str, Any]:
    """Either side's capabilities without what the other era cannot use, and without what is denied."""
    capabilities = {
        name: {key: value for key, value in parts.items() if value is not None}
        for name, parts in _objects(declared).items()
        if name not in _ONE_ERA_CAPABILITIES and not matches(name, QUESTION_EXTENSIONS)
    }
    denied = (*_ONE_ERA_EXTENSIONS, *QUESTION_EXTENSIONS, *deny_extensions)
    for group in ("extensions", "experimental"):
        entries = _objects(capabilities.pop(group, {})).items()
        if kept := {name: value for name, value in entries if not matches(name, denied)}:
            capabilities[group] = kept
    return capabilities


def _objects(declared: dict[str, Any]) -> dict[str, Any]:
    return {name: parts for name, value in declared.items() if (parts := as_object(value)) is not None}
