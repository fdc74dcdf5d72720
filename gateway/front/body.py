"""Reading a request's body, within the limits on its size and time, and within the budget for bytes."""

import asyncio
import re
import zlib

from aiohttp import web

from gateway.front.connections import account_of
from gateway.front.http import Refusal
from gateway.protocol.errors import INTERNAL_ERROR
from gateway.protocol.headers import JSON
from gateway.protocol.reading import Malformed, ends, too_large
from gateway.settings.models import Limits
from gateway.shares.budget import SMALL_BYTES


async def read_body(request: web.Request, limits: Limits, skim: bool = False, reserve: bool = False) -> bytes:
    """The body, inflated. One that is past a limit raises `Refusal`.

    With `skim`, such a body is still read to its end, to find its id. If that is found, this raises
    `Malformed` instead, so that the client gets a JSON-RPC error and keeps its session. Without `skim`, the
    id is looked for in the body's first piece. `reserve` is for a task that goes on to start the call
    itself: see `Account.hold_for_call`.
    """
    content_type = request.headers.get("Content-Type", "")
    if content_type != JSON and re.split("[;,]", content_type)[0].strip().lower() != JSON:
        raise Refusal(415, f"Content-Type must be {JSON}")
    limit = limits.message_bytes
    if request.content.is_eof():
        body = request.content.read_nowait()
    else:
        body = await _read_rest(request, limits, skim)
    if coding := request.headers.get("Content-Encoding"):
        body = _inflate(body, coding.strip().lower(), limit)
    if len(body) > limit:
        raise _too_large(body, limit, skim)
    if len(body) >= SMALL_BYTES:
        hold = account_of(request).hold()
        # An inflated body must not wait uncounted: it can be a thousand times what its connection buffers.
        if not (hold.cover(len(body)) if coding else await hold.claim(len(body))):
            raise _no_room(request, ends(body), skim)
        # A call's arguments are counted once more, at a point where it cannot wait for others to give way.
        if await hold.claim(2 * len(body)) and reserve:
            hold.reserved = len(body)
        else:
            hold.shrink(len(body))
    return body


async def _read_rest(request: web.Request, limits: Limits, skim: bool) -> bytes:
    chunks: list[bytes] = []
    size, limit, announced = 0, limits.message_bytes, request.content_length or 0
    try:
        async with asyncio.timeout(limits.client_seconds):
            while (fits := max(size, announced) <= limit) and await _finds_room(
                request, max(size, announced)
            ):
                if not (chunk := await request.content.readany()):
                    return b"".join(chunks)
                chunks.append(chunk)
                size += len(chunk)
            kept, chunks = ends(b"".join(map(ends, chunks))), []
            account_of(request).hold().shrink(0)
            while (skim or not kept) and (chunk := await request.content.readany()):
                kept = ends(kept + chunk)
            raise _no_room(request, kept, skim) if fits else _too_large(kept, limit, skim)
    except TimeoutError:
        raise Refusal(408, "The body took longer than limits.client_seconds to arrive") from None
    except (web.RequestPayloadError, ConnectionError):
        raise Refusal(400, "The body is cut short or wrongly framed") from None


async def _finds_room(request: web.Request, size: int) -> bool:
    return size < SMALL_BYTES or await account_of(request).hold().claim(size)


def _no_room(request: web.Request, kept: bytes, skim: bool) -> Malformed | Refusal:
    reason = f"{account_of(request).budget.refusal}; this message was not taken"
    problem = Malformed.of(kept, INTERNAL_ERROR, reason)
    return (
        problem if skim and problem.is_addressed else Refusal(503, reason, {"Retry-After": "1"}, problem.id)
    )


def _inflate(body: bytes, coding: str, limit: int) -> bytes:
    """Inflate at most one byte past `limit`. aiohttp's own inflation has no cap, so it is turned off."""
    if coding == "identity":
        return body
    if coding not in ("gzip", "x-gzip", "deflate"):
        raise Refusal(415, "Content-Encoding must be gzip, deflate or absent")
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
    except zlib.error as problem:
        raise Refusal(400, f"The body is not valid {coding}: {problem}") from None


def _too_large(body: bytes, limit: int, skim: bool) -> Malformed | Refusal:
    problem = too_large(body, limit)
    return problem if skim and problem.is_addressed else Refusal(413, str(problem), id=problem.id)
