"""What a server learns about who is calling, and what follows when it answers 401 or 403."""

import asyncio
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple, Protocol

import aiohttp
from msgspec.structs import replace

from gateway.protocol.envelope import TRACE_KEYS
from gateway.protocol.errors import Error
from gateway.protocol.faults import Remedy
from gateway.protocol.headers import encode_value
from gateway.protocol.reading import Malformed, decode
from gateway.settings.models import CannotRun, UpstreamSettings, read_secret
from gateway.settings.secrets import SECRETS, SHORTEST_SECRET
from gateway.upstream.seam import Caller, Challenge, NotSent, UpstreamFault

BODY_BYTES = 16384
BODY_SECONDS = 2
QUOTED_CHARACTERS = 300

_DESCRIPTION = re.compile(r'\berror_description\s*=\s*"([^"]*)"')

GATEWAY_INFO = {"name": "eragate", "version": version("eragate")}
"""The `clientInfo` of the requests that the gateway makes in its own name."""
AUTHORIZATION = "Authorization"
RENEWALS = 5
"""How often one request may be sent again with another token."""

_SET_BY_GATEWAY = {
    *("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
    *("content-length", "content-type", "content-encoding", "accept", "accept-encoding", "expect"),
    *("http2-settings", "last-event-id"),
}
_NEVER_FORWARDED = {"authorization", "proxy-authorization", "host", "origin"}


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
        self.cause = replace(self.cause, is_servers=rejection.error is not None)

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


@dataclass
class Renewal:
    """What has been tried to get one request past its rejections."""

    count: int = 0
    has_refreshed: bool = False
    sign_ins: int = 0


class RenewableToken(Protocol):
    """A token of the gateway's own that changes while it runs: a sign-in."""

    authorization: str | None

    async def renew_if_expired(self) -> None:
        """Replace an authorization whose time is up. It may raise `NotSent`."""

    async def renew(self, rejection: Rejection, renewal: Renewal) -> str | None:
        """The authorization to send the request again with, or None. It may raise `NotSent`."""


class Identity:
    """Chooses the headers that tell one server who is calling."""

    def __init__(self, settings: UpstreamSettings, verified: bool, sign_in: RenewableToken | None) -> None:
        self._sign_in = sign_in
        self._token_file = settings.token_file if settings.token_env is None else None
        self._own = _own_headers(settings)
        self._has_secret_header = bool(settings.headers_env) or any(
            SECRETS.scrub(value) != value for name, value in self._own.items() if name != AUTHORIZATION
        )
        self._passes_token = settings.identity == "caller" or (
            settings.identity == "header" and not (verified or sign_in or AUTHORIZATION in self._own)
        )
        if self._passes_token:
            self._own.pop(AUTHORIZATION, None)
        names_principal = verified and settings.identity == "header"
        self._principal_header = settings.principal_header if names_principal else None
        taken = {_spelling(name) for name in (*self._own, settings.principal_header)}
        for name in settings.forward_headers:
            if _is_reserved(name) or _spelling(name) in taken | _NEVER_FORWARDED:
                raise CannotRun(f"forward_headers: a client must not set {name}; remove it from the list")
        wanted = {name.lower(): name for name in (*settings.forward_headers, *TRACE_KEYS)}
        self._forwarded = [name for lower, name in wanted.items() if lower not in taken]

    def headers_for(self, caller: Caller) -> dict[str, str]:
        headers = self._own.copy()
        for name in self._forwarded:
            if (value := caller.headers.get(name)) and not _is_hop_by_hop(name, caller):
                headers[name] = value
        if self._passes_token and caller.authorization:
            headers[AUTHORIZATION] = caller.authorization
        if self._principal_header and caller.principal is not None:
            headers[self._principal_header] = encode_value(caller.principal)
        return headers

    def secrets_in(self, headers: Mapping[str, str]) -> list[str]:
        """The values in a request's headers that may be credentials: the gateway's own, or the caller's."""
        return [headers[name] for name in (AUTHORIZATION, *self._own, *self._forwarded) if name in headers]

    async def renewed(self, rejection: Rejection, renewal: Renewal) -> str | None:
        """Another authorization of the gateway's own, with which to send the request again."""
        renewal.count += 1
        if renewal.count > RENEWALS:
            return None
        renewed = None
        if self._sign_in:
            renewed = await self._sign_in.renew(rejection, renewal)
        elif self._token_file and rejection.status == 401 and not self._passes_token:
            with suppress(CannotRun):  # The file may be in the middle of its rotation.
                renewed = self._own[AUTHORIZATION] = _bearer(read_secret(file=self._token_file) or "")
        return None if renewed == rejection.sent else renewed

    def fault_for(self, rejection: Rejection) -> UpstreamFault:
        """What to raise for a rejection. Only a caller whose own token was judged can act on a challenge."""
        status, challenge = rejection.status, rejection.challenge
        if status == 403 and challenge is None:
            return Denial(rejection)
        remedy: Remedy = "token" if rejection.sent or self._has_secret_header else "no_token"
        if self._passes_token and (rejection.sent or challenge or not self._has_secret_header):
            reason = "refused the caller's credentials"
            if not rejection.sent:
                reason, remedy = "wants credentials, and the caller sent no token", "no_token"
            return Challenge(
                status,
                challenge,
                f"The server {reason} (HTTP {status})",
                remedy=remedy,
                quoted=rejection.quoted,
            )
        reason = "refused the gateway's own credentials"
        if not (rejection.sent or self._has_secret_header):
            reason = "wants credentials, and the gateway sent no token"
        return NotSent(f"The server {reason} (HTTP {status})", status, remedy=remedy, quoted=rejection.quoted)


def _bearer(token: str) -> str:
    return token if token.lower().startswith("bearer ") else f"Bearer {token}"


def _own_headers(settings: UpstreamSettings) -> dict[str, str]:
    given = {name: value.strip() for name, value in settings.headers.items()}
    given |= {name: read_secret(variable) or "" for name, variable in settings.headers_env.items()}
    if token := read_secret(settings.token_env, settings.token_file):
        given[AUTHORIZATION] = _bearer(token)
    for name, value in given.items():
        if _is_reserved(name):
            raise CannotRun(f"headers: the gateway sets {name} itself; remove it")
        if not value.isprintable():
            raise CannotRun(f"headers: the value of {name} must be one line of text")
    return {name.title(): value for name, value in given.items()}


def _spelling(name: str) -> str:
    """A header's name for comparing. CGI-style servers read an underscore as a hyphen."""
    return name.lower().replace("_", "-")


def _is_reserved(name: str) -> bool:
    return _spelling(name) in _SET_BY_GATEWAY or _spelling(name).startswith("mcp-")


def _is_hop_by_hop(name: str, caller: Caller) -> bool:
    """RFC 9110, 7.6.1: `Connection` lists further headers that must go no further."""
    return name.lower() in caller.headers.get("Connection", "").lower().replace(",", " ").split()
