"""Which era a server belongs to (2026-07-28, basic/versioning, Backward Compatibility)."""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw

from gateway.protocol.envelope import MODERN_VERSION, envelope
from gateway.protocol.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    UNSUPPORTED_VERSION,
)
from gateway.protocol.jsonrpc import Response, TooManyValues, open_as
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.seam import Caller, NotSent, OutcomeUnknown, Request, Upstream, UpstreamFault, ignore

Era = Literal["modern", "legacy"]

PROBE_SECONDS = 20
GLANCE_SECONDS = 2
"""How long a client waits for a probe of a server that has already answered as a legacy one."""

_OPENINGS = ("server/discover", "tools/list")
_UNREAD_STATUSES = frozenset({400, 404, 405, 406, 415, 422})
_VERDICT_STATUSES = _UNREAD_STATUSES | {200, 202, 204, None}
"""The statuses that tell the era. Any other speaks of credentials, load or health."""


class _VersionRefusal(msgspec.Struct):
    """The data of an error that refuses a protocol version."""

    supported: list[str]


async def probe_era(
    server: Upstream, caller: Caller, doubt: Callable[[UpstreamFault], object] = lambda _: None
) -> Era:
    """Ask a server for its era. `doubt` gets an answer that counts as legacy, but fits a wrong URL too."""
    meta = envelope({}, GATEWAY_INFO)
    request = Request("server/discover", {}, meta, caller, fresh=True)
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            response = await server.send(request, ignore)
    except TimeoutError:
        reason = f"The server did not answer server/discover within {PROBE_SECONDS} s (set era to skip it)"
        raise OutcomeUnknown(reason) from None
    except UpstreamFault as fault:
        if fault.status is not None and fault.status in _VERDICT_STATUSES:
            if fault.status in (200, 404, 405):
                doubt(fault)
            return "legacy"
        raise
    return era_of(response)


def era_of(response: Response) -> Era:
    """The era that an answer to `server/discover` shows. Raises `OutcomeUnknown` if the server is failing.

    On stdio an answer has no status, so any error that is not of 2026-07-28 means legacy.
    """
    if (refusal := response.error) is None:
        return "modern" if "supportedVersions" in (response.result or {}) else "legacy"
    if refusal.code == UNSUPPORTED_VERSION:
        return "legacy" if isinstance(refusal.data, Raw) and _only_older(refusal.data) else "modern"
    if refusal.code in (HEADER_MISMATCH, MISSING_CAPABILITY):
        return "modern"
    if response.status not in _VERDICT_STATUSES or (
        refusal.code == INTERNAL_ERROR and response.status not in (400, None)
    ):
        raise OutcomeUnknown(f"The server failed server/discover with error {refusal.code}", response.status)
    return "legacy"


def fits_other_era(method: str, failure: Response | UpstreamFault) -> bool:
    """Whether a server of the other era might fail a request so. Such a one has then not acted on it."""
    if isinstance(failure, UpstreamFault):
        is_harmless = isinstance(failure, NotSent) or method in _OPENINGS
        return is_harmless and failure.status not in (401, 429) and failure.cause.remedy != "unreachable"
    if failure.error is None or failure.error.code in (HEADER_MISMATCH, MISSING_CAPABILITY):
        return False
    if failure.error.code == METHOD_NOT_FOUND:
        return method == "server/discover"
    return method in _OPENINGS or (
        failure.status in _UNREAD_STATUSES and failure.error.code != INVALID_PARAMS
    )


def _only_older(data: Raw) -> bool:
    """Whether a refusal offers only legacy versions, as that of a dual-era SDK that is set to them does."""
    try:
        supported = open_as(data, _VersionRefusal).supported
    except (msgspec.ValidationError, TooManyValues):
        return False
    return max(supported, default=MODERN_VERSION) < MODERN_VERSION
