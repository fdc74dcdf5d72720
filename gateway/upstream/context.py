"""Whose things are whose: questions, lifted sessions, cached results, tool indexes and listen streams."""

from gateway.protocol.envelope import LOG_LEVEL, PROGRESS_TOKEN, TRACE_KEYS
from gateway.protocol.jsonrpc import Fields
from gateway.upstream.seam import Caller

Owner = tuple[str, str, str]
"""A mount, and there a caller's name or else its legacy session. Stored questions are filed by it."""

Context = tuple[Owner | None, str]
"""An authorization context (2026-07-28, server/utilities/caching): two tokens of one owner are two."""

PER_REQUEST = frozenset({PROGRESS_TOKEN, LOG_LEVEL, *TRACE_KEYS})


def owner_of(caller: Caller) -> Owner | None:
    """Who owns what a request leaves behind. None for a stranger, whom nothing tells from the next."""
    if name := caller.owner:
        return caller.mount, name, ""
    return (caller.mount, "", caller.session) if caller.session or caller.is_private else None


def context_of(caller: Caller) -> Context:
    """A stateless server cannot tell anonymous callers apart, so to it they are all one context."""
    return owner_of(caller) if caller.credential or caller.principal else None, caller.credential


def lasting(meta: Fields) -> Fields:
    """`_meta` for a request that the gateway makes on behalf of several, and that may outlive them."""
    return {key: value.copy() for key, value in meta.items() if key not in PER_REQUEST}
