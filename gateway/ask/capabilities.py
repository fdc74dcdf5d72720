"""Which questions a client can show, and declaring the rest for it (2026-07-28, client/elicitation)."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.envelope import CLIENT_CAPABILITIES, QUESTION_EXTENSIONS
from gateway.protocol.errors import MISSING_CAPABILITY, Error
from gateway.protocol.jsonrpc import Fields, TooManyValues, field, open_as, raw
from gateway.settings.models import matches
from gateway.upstream.seam import Notify, Request, Sending, Upstream

Modes = frozenset[str]
BOTH_MODES: Modes = frozenset({"form", "url"})

_REMEMBERED_BYTES = 1024


class _Capabilities(Struct):
    elicitation: Fields | None = None


class _Refusal(Struct, rename="camel"):
    required_capabilities: _Capabilities


def modes_of(meta: Fields) -> Modes:
    """The client's elicitation modes. If unreadable they count as both, for the server to judge."""
    declared = bytes(meta.get(CLIENT_CAPABILITIES, b""))
    return _remembered_modes(declared) if len(declared) <= _REMEMBERED_BYTES else _read_modes(declared)


class DeclaringBoth(NamedTuple):
    """A server that is told that each client can show forms and links."""

    server: Upstream

    def send(self, request: Request, notify: Notify) -> Sending:
        capabilities = field(request.meta, CLIENT_CAPABILITIES, Fields) or {}
        own = field(capabilities, "elicitation", Fields) or {}
        if "form" not in modes_of(request.meta):
            for group in capabilities.keys() & {"extensions", "experimental"}:
                named = (field(capabilities, group, Fields) or {}).items()
                capabilities[group] = raw({k: v for k, v in named if not matches(k, QUESTION_EXTENSIONS)})
        modes = {"form": Raw(b"{}"), "url": Raw(b"{}"), **own}
        meta = {**request.meta, CLIENT_CAPABILITIES: raw({**capabilities, "elicitation": modes})}
        return self.server.send(msgspec.structs.replace(request, meta=meta), notify)


def wants_elicitation(failure: Error | None) -> bool:
    """Whether the error says that the client lacks the elicitation capability (-32021)."""
    if failure and failure.code == MISSING_CAPABILITY and isinstance(failure.data, Raw):
        with suppress(msgspec.DecodeError, TooManyValues):
            refusal = open_as(failure.data, _Refusal)
            return refusal.required_capabilities.elicitation is not None
    return False


def _read_modes(declared: bytes) -> Modes:
    try:
        modes = msgspec.json.decode(declared, type=_Capabilities).elicitation
    except msgspec.DecodeError:
        return BOTH_MODES
    # An empty object means forms alone.
    return frozenset() if modes is None else BOTH_MODES.intersection(modes or ["form"])


_remembered_modes = lru_cache(256)(_read_modes)
