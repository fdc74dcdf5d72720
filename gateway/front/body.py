"""Reading a request's body, within the limits on its size and time, and within the budget for bytes."""

import asyncio
import re
import zlib

from aiohttp import web

from gateway.front.connections import connection_of
from gateway.front.http import RETRY_SOON, Refusal, too_many_connections
from gateway.protocol.errors import INTERNAL_ERROR
from gateway.protocol.headers import JSON
from gateway.protocol.reading import Malformed, ends, too_large
from gateway.quota import SMALL_BYTES
from gateway.settings.models import Limits

_ANSWER_START = re.compile(rb'\s*\{(\s*"(jsonrpc|id)"\s*:[^,]*,){0,2}\s*"(result|error)"')
_CANCELLATION = re.compile(rb'"notifications\\?/cancelled"')


async def read_body(request: web.Request, limits: Limits, skim: bool = False) -> bytes:
    """The body, inflated. One that is past a limit raises `Refusal`.

    With `skim`, such a body is still read to its end, to find its id. If that is found, this raises
    `Malformed` instead, so that the client gets a JSON-RPC error and keeps its session. Without `skim`, the
    id is looked for in the body's first piece.
    """
    content_type = request.headers.get("Content-Type", "")
    if content_type != JSON and re.split("[;,]", content_type)[0].strip().lower() != JSON:
        raise Refusal(415, f"Content-Type must be {JSON}", remedy="client_url")
    limit = limits.message_bytes
    if request.content.is_eof():
        body = request.content.read_nowait()
    else:
        body = await _read_rest(request, limits, skim)
    if coding := request.headers.get("Content-Encoding"):
        body = _inflate(body, coding.strip().lower(), limit)
    if len(body) > limit:
        raise _too_large(body, limit, skim)
    connection = connection_of(request)
    if connection.is_past_limit and not (_is_answer(body) or _CANCELLATION.search(body)):
        raise too_many_connections(connection.all_open)
    if len(body) >= SMALL_BYTES:
        hold = connection.account.hold()
        # An inflated body must not wait uncounted: it can be a thousand times what its connection buffers.
        has_room = (
            hold.cover(len(body), may_pass=True) if coding else await _finds_room(request, len(body), [body])
        )
        # A call could keep the turn to pass for hours.
        if not has_room or (hold is hold.account.budget.passing and not _is_answer(body)):
            raise _no_room(request, ends(body), skim)
    return body


async def _read_rest(request: web.Request, limits: Limits, skim: bool) -> bytes:
    chunks: list[bytes] = []
    size, limit, announced = 0, limits.message_bytes, request.content_length or 0
    try:
        async with asyncio.timeout(limits.client_seconds):
            while (fits := (needed := max(size, announced)) <= limit) and (
                size < SMALL_BYTES or await _finds_room(request, needed, chunks)
            ):
                if not (chunk := await request.content.readany()):
                    return b"".join(chunks)
                chunks.append(chunk)
                size += len(chunk)
            kept, chunks = ends(b"".join(map(ends, chunks))), []
            connection_of(request).account.hold().shrink(0)
            while (skim or not kept) and (chunk := await request.content.readany()):
                kept = ends(kept + chunk)
            raise _no_room(request, kept, skim) if fits else _too_large(kept, limit, skim)
    except TimeoutError:
        raise Refusal(
            408, "The body took longer than limits.client_seconds to arrive", remedy="limit"
        ) from None
    except (web.RequestPayloadError, ConnectionError):
        raise Refusal(400, "The body is cut short or wrongly framed") from None


async def _finds_room(request: web.Request, size: int, chunks: list[bytes]) -> bool:
    """New work needs room at once. An answer waits for it, as a server's result does."""
    hold = connection_of(request).account.hold()
    if not hold.cover(size):
        if not _ANSWER_START.match(b"".join(chunks)):
            return False
        await hold.wait_to_cover(size)
    return True


def _is_answer(body: bytes) -> bool:
    return Malformed(0, "").within(body).answers is not None


def _no_room(request: web.Request, kept: bytes, skim: bool) -> Malformed | Refusal:
    reason = f"{connection_of(request).account.budget.refusal}; this message was not taken"
    problem = Malformed(INTERNAL_ERROR, reason, remedy="limit").within(kept)
    if skim and problem.is_addressed:
        return problem
    return Refusal(503, reason, RETRY_SOON, problem.id, remedy="limit")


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
    if skim and problem.is_addressed:
        return problem
    return Refusal(413, str(problem), id=problem.id, remedy="limit")
