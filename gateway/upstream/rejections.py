"""A server's 401 or 403 and what it said with it, and the secrets that any of its failures may quote."""

import asyncio
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol.errors import Error
from gateway.protocol.jsonrpc import Message
from gateway.protocol.reading import Malformed, decode
from gateway.settings.secrets import SECRETS, SHORTEST_SECRET
from gateway.upstream.seam import Challenge

BODY_BYTES = 16384
BODY_SECONDS = 2
QUOTED_CHARACTERS = 300

_DESCRIPTION = re.compile(r'\berror_description\s*=\s*"([^"]*)"')
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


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
        return f'. The server said: "{self.words}"' if self.words else ""


class Denial(Challenge):
    """The server denied one request, and asked for no other credentials.

    A legacy client gets it as that request's error, since an HTTP 403 ends the Python SDK 1.x's session.
    """

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(403, None, "The request was denied (HTTP 403)", quoted=rejection.quoted)
        self._error = rejection.error

    def as_error(self) -> Error:
        return self._error or super().as_error()


async def read_rejection(
    reply: aiohttp.ClientResponse, challenge: str | None, sent: str | None, secrets: Iterable[str]
) -> Rejection:
    """Read a 401 or 403. Neither `secrets`, its request's headers, nor any known one comes back in it."""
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
    for secret in (*(value.rpartition(" ")[2] for value in secrets), *SECRETS.values):
        if len(secret) >= SHORTEST_SECRET and (secret in text or secret in words):
            words, error = words.replace(secret, "..."), None
    words = " ".join("".join(c if c.isprintable() else " " for c in words).split())
    return Rejection(
        reply.status, challenge and SECRETS.scrub(challenge), sent, words[:QUOTED_CHARACTERS], error
    )


def without_secrets(message: Message) -> Message:
    """A server's message. If it tells of a failure, the secrets that it quotes are taken out."""
    if not SECRETS.values:
        return message
    if error := message.error:
        data = _scrubbed(error.data) if isinstance(error.data, Raw) else error.data
        return replace(message, error=Error(error.code, SECRETS.scrub(error.message), data))
    if (result := message.result) and "isError" in result and bytes(result["isError"]) == b"true":
        return replace(message, result={name: _scrubbed(value) for name, value in result.items()})
    return message


def _scrubbed(value: Raw) -> Raw:
    if SECRETS.scrub(text := bytes(value).decode(errors="replace")) == text:
        return value
    return Raw(_JSON_STRING.sub(lambda it: json.dumps(SECRETS.scrub(json.loads(it[0]))), text).encode())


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
