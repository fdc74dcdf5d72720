"""Who may come in, and who they are."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Protocol

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.front.auth.documents import Document
from gateway.front.auth.sites import Sites, is_private, is_proxied
from gateway.front.http import Refusal, bearer_refusal
from gateway.protocol.envelope import TRACE_KEYS
from gateway.settings.models import Auth, CannotRun, Settings, matches, read_secret
from gateway.upstream.seam import Caller

BEARER = "Bearer "
REMEMBERED_HEADERS = 512


class Verifier(Protocol):
    """Checks bearer tokens, in the modes `tokens` and `jwt`."""

    async def principal(self, token: str, digest: str) -> str:
        """Whose token it is. Raises `Refusal`."""

    async def metadata(self) -> Document | None:
        """The metadata of the authorization server that issues the tokens, if there is one."""


class Gate:
    """Turns the headers of a request to one mount into its `Caller`, or refuses them."""

    def __init__(self, settings: Settings, mount: str = "") -> None:
        self.sites = Sites(settings)
        self.verifier = _open_verifier(settings, mount)
        self._mount = mount
        self._is_private = is_private(settings)
        self._principals = settings.principals
        if self._principals is not None and not self.verifier:
            raise CannotRun('principals needs auth.mode = "tokens" or "jwt": "forward" verifies nobody')
        self._scopes = settings.auth.advertised_scopes
        forwarded = {name.lower() for each in settings.upstreams.values() for name in each.forward_headers}
        self._identifying = sorted(forwarded - {"authorization", *TRACE_KEYS})

    async def admit(self, headers: Mapping[str, str], peer: str | None) -> Caller:
        """Check `Origin` and `Host`, and then `identify` the caller."""
        headers = _without_case(headers)
        if origin := headers.get("Origin"):
            self.sites.check_origin(origin)
        self.sites.host(headers, peer)
        return await self.identify(headers)

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        headers = _without_case(headers)
        authorization, credential = _read_authorization(headers.get("Authorization", ""))
        principal = None
        if self.verifier:
            if authorization is None or not authorization.startswith(BEARER):
                raise bearer_refusal(None, "Send a token, as in Authorization: Bearer TOKEN", self._scopes)
            principal = await self.verifier.principal(authorization.removeprefix(BEARER), credential)
            if self._principals is not None and not matches(principal, self._principals):
                raise Refusal(
                    403,
                    f"This server is not for {principal!a}: see servers.{self._mount}.principals",
                    remedy="token",
                )
        forwarded = ""
        for name in self._identifying:
            if value := headers.get(name, "").strip():
                credential = _digest(f"{credential}\n{name}:{value}")
                forwarded = _digest(f"{forwarded}\n{name}:{value}")
        is_alone = self._is_private and not credential and not is_proxied(headers)
        return Caller(
            authorization,
            principal,
            credential,
            headers,
            self._mount,
            forwarded=forwarded,
            is_private=is_alone,
        )


class _FixedTokens:
    """The verifier of `tokens` mode. It looks tokens up by digest, so its timing says nothing of them."""

    def __init__(self, auth: Auth) -> None:
        secrets = [(name, read_secret(variable=variable)) for name, variable in auth.tokens_env.items()]
        secrets += [(name, read_secret(file=file)) for name, file in auth.tokens_file.items()]
        self._principals: dict[str, str] = {}
        for name, secret in secrets:
            token = (_read_authorization(secret)[0] or "").removeprefix(BEARER)
            if (other := self._principals.setdefault(_digest(BEARER + token), name)) != name:
                raise CannotRun(f"auth: {other} and {name} have the same token, so they cannot be told apart")

    async def principal(self, token: str, digest: str) -> str:
        if (name := self._principals.get(digest)) is None:
            raise bearer_refusal("invalid_token", "The token is not known")
        return name

    async def metadata(self) -> None:
        return None


def _open_verifier(settings: Settings, mount: str) -> Verifier | None:
    if settings.auth.mode == "jwt":
        from gateway.front.auth.issuer import Issuer

        return Issuer(settings, mount)
    return _FixedTokens(settings.auth) if settings.auth.mode == "tokens" else None


def _without_case(headers: Mapping[str, str]) -> CIMultiDictProxy[str]:
    return headers if isinstance(headers, CIMultiDictProxy) else CIMultiDictProxy(CIMultiDict(headers))


@lru_cache(REMEMBERED_HEADERS)
def _read_authorization(header: str) -> tuple[str | None, str]:
    """The header in its usual spelling, and a digest of that. A scheme has no case (RFC 9110, 11.1)."""
    words = header.split(None, 1)
    if words and words[0].lower() == "bearer":
        # A bare "Bearer" is what a client sends when its token variable is empty.
        header = BEARER + words[1] if words[1:] else ""
    header = header.strip()
    if not header.isprintable():
        raise Refusal(400, "The Authorization header holds characters that no credential has", remedy="token")
    return (header, _digest(header)) if header else (None, "")


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogateescape")).hexdigest()


def subject_of(caller: Caller) -> str:
    """A digest of what a refreshed token leaves the same: a JWT's issuer and subject, and `forward_headers`.

    It is the caller's own claim. So a difference proves a stranger, while agreement needs the server's proof.
    """
    return _jwt_subject(caller) + caller.forwarded


def is_same_user(one: Caller, other: Caller) -> bool:
    """Whether two callers of one session are known to be one user. Two tokens that are no JWTs are not."""
    if one.owner == other.owner:
        return True
    return bool(_jwt_subject(one)) and subject_of(one) == subject_of(other)


def names_a_user(caller: Caller) -> bool:
    return bool(_jwt_subject(caller))


def _jwt_subject(caller: Caller) -> str:
    token = (caller.authorization or "").removeprefix(BEARER)
    if caller.principal is not None or token.count(".") != 2:
        return ""
    import jwt

    with suppress(jwt.PyJWTError, RecursionError):
        claims = jwt.decode(token, options={"verify_signature": False})
        if claims.get("sub") is not None:
            return sha256(ascii([claims.get("iss"), claims["sub"]]).encode()).hexdigest()
    return ""
