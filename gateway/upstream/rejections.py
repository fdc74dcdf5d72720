"""A server's 401 or 403, and what it said with it."""

import asyncio
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from gateway.protocol.errors import Error
from gateway.protocol.reading import Malformed, decode
from gateway.upstream.seam import Challenge

BODY_BYTES = 16384
BODY_SECONDS = 2
QUOTED_CHARACTERS = 300

_DESCRIPTION = re.compile(r'\berror_description\s*=\s*"([^"]*)"')
_SHORTEST_SECRET = 6
_QUOTE_MARK = ". The server said: "


class Rejection(NamedTuple):
    """A 401 or 403. The request did not run, so it may be sent again."""

    status: int
    challenge: str | None
    sent: str | None
    """The request's `Authorization` header."""
    words: str
    """The server's own reason, on one line and without any secret that it was sent."""
    error: Error | None
    """The JSON-RPC error in its body, if that repeats no secret."""

    @property
    def quoted(self) -> str:
        return f'{_QUOTE_MARK}"{self.words}"' if self.words else ""


class Denial(Challenge):
    """The server denied one request, and asked for no other credentials.

    A legacy client gets it as that request's error, since an HTTP 403 ends the Python SDK 1.x's session.
    """

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(403, None, f"The request was denied (HTTP 403){rejection.quoted}")
        self._error = rejection.error

    def as_error(self) -> Error:
        return self._error or super().as_error()


async def read_rejection(
    reply: aiohttp.ClientResponse, challenge: str | None, sent: str | None, secrets: Iterable[str]
) -> Rejection:
    """Read a 401 or 403. Neither `sent` nor `secrets`, the other secret headers, come back in its words."""
    body = b""
    try:
        with suppress(TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            async with asyncio.timeout(BODY_SECONDS):
                while len(body) < BODY_BYTES and (more := await reply.content.read(BODY_BYTES)):
                    body += more
    finally:
        reply.release()
    text = body.decode(errors="replace")
    described = _DESCRIPTION.search(challenge or "")
    words = _reason_in(text, reply.content_type) or (described[1] if described else "")
    error = None
    with suppress(Malformed):
        error = decode(body).error
    for value in (sent or "", *secrets):
        secret = value.rpartition(" ")[2]
        if len(secret) >= _SHORTEST_SECRET and (secret in text or secret in words):
            words, error = words.replace(secret, "..."), None
    words = " ".join("".join(c if c.isprintable() else " " for c in words).split())
    return Rejection(reply.status, challenge, sent, words[:QUOTED_CHARACTERS], error)


def _reason_in(body: str, content_type: str) -> str:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body if content_type == "text/plain" else ""
    if isinstance(found, dict) and isinstance(found.get("error"), dict):
        found = found["error"]
    if not isinstance(found, dict):
        return ""
    reasons = (found.get(key) for key in ("error_description", "message", "detail", "error"))
    return next((reason for reason in reasons if isinstance(reason, str)), "")


def without_quote(message: str) -> str:
    """A fault's message for the log, which holds none of a server's words."""
    return message.partition(_QUOTE_MARK)[0]
