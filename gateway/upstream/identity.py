"""What a server learns about who is calling: a token, a principal, and the headers on its allow list."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Protocol

from gateway.protocol.envelope import TRACE_KEYS
from gateway.protocol.faults import Remedy
from gateway.protocol.headers import encode_value
from gateway.settings.models import CannotRun, UpstreamSettings, read_secret
from gateway.settings.secrets import SECRETS
from gateway.upstream.rejections import Denial, Rejection
from gateway.upstream.seam import Caller, Challenge, NotSent, UpstreamFault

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
