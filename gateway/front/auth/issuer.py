"""`auth.mode = "jwt"`: access tokens checked against an authorization server's published keys."""

import contextlib
import time
from functools import partial
from typing import Any

import jwt

from gateway.front.auth.documents import (
    REFETCH_SECONDS,
    CachedDocument,
    Document,
    Unavailable,
    first_document,
    server_metadata_urls,
    trusting,
)
from gateway.front.auth.sites import MCP_PATH, SSE_PATH, mount_path, public_base
from gateway.front.http import Refusal, bearer_refusal
from gateway.settings.models import CannotRun, Settings, check_url

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
"""Only public-key algorithms are accepted: with HS256, a published key would serve as the secret."""
CLOCK_SKEW_SECONDS = 30
KEYS_FRESH_SECONDS = 300
KEYS_USABLE_SECONDS = 6 * 3600
VERDICT_SECONDS = 60
REMEMBERED_TOKENS = 20_000


class Issuer:
    """The verifier of `jwt` mode, with the keys that it has fetched and its recent verdicts."""

    def __init__(self, settings: Settings, mount: str) -> None:
        self._auth = auth = settings.auth
        self._own_urls = _urls_of(settings, mount)
        self._audiences = [auth.audience] if auth.audience else self._own_urls
        if not self._audiences:
            key = "its own audience" if mount else "auth.audience"
            raise CannotRun(f'auth.mode = "jwt" needs {key} or http.public_url to check tokens against')
        self._name = name = (auth.issuer or "").strip()
        # Providers disagree about the final slash, and so do the people who copy their URLs.
        self._names = [name.rstrip("/"), name.rstrip("/") + "/"]
        try:
            self._metadata_urls = server_metadata_urls(check_url(name))
        except ValueError as problem:
            if auth.jwks_url is None:
                raise CannotRun(f"auth.issuer: {problem}; or else set auth.jwks_url") from None
            self._metadata_urls = []
        self._tls = trusting(auth.ca_file)
        self._metadata = CachedDocument(self._load_metadata)
        self._keys = CachedDocument(self._load_keys)
        self._verdicts: dict[str, tuple[str, float]] = {}

    async def principal(self, token: str, digest: str) -> str:
        verdict = self._verdicts.get(digest)
        if verdict is None or verdict[1] < time.time():
            verdict = await self._verify(token)
            if len(self._verdicts) >= REMEMBERED_TOKENS:
                self._verdicts.clear()
            self._verdicts[digest] = verdict
        return verdict[0]

    async def metadata(self) -> Document | None:
        return await self._metadata.get(KEYS_FRESH_SECONDS, KEYS_USABLE_SECONDS)

    async def _verify(self, token: str) -> tuple[str, float]:
        scopes, claim = self._auth.advertised_scopes, self._auth.principal_claim
        try:
            claims = await self._claims(token)
        except Unavailable:
            retry = {"Retry-After": str(REFETCH_SECONDS)}
            raise Refusal(503, "The keys of auth.issuer cannot be read now: see the log", retry) from None
        except (jwt.PyJWTError, RecursionError) as problem:
            raise bearer_refusal(
                "invalid_token", f"The token is not valid: {problem!s:.100}", scopes
            ) from None
        if not self._is_for_this_mount(claims):
            raise bearer_refusal("invalid_token", "The token is for another audience (auth.audience)", scopes)
        principal = claims.get(claim)
        if type(principal) not in (str, int) or principal == "":
            raise bearer_refusal("invalid_token", f"The token has no {claim} (auth.principal_claim)", scopes)
        granted = _granted_scopes(claims)
        if missing := [scope for scope in self._auth.scopes if scope not in granted]:
            raise bearer_refusal(
                "insufficient_scope", f"The token lacks the scope {' '.join(missing)}", scopes
            )
        return str(principal), min(int(claims["exp"]) + CLOCK_SKEW_SECONDS, time.time() + VERDICT_SECONDS)

    def _is_for_this_mount(self, claims: dict[str, Any]) -> bool:
        audience = claims.get("aud")
        named = audience if isinstance(audience, list) else [audience]
        if any(each in self._audiences for each in named):
            return True
        # Cognito names the app client instead, and adds `aud` only if the client asked for a `resource`.
        return (
            self._auth.audience is not None
            and (claims.get("token_use"), claims.get("client_id")) == ("access", self._auth.audience)
            and (audience is None or any(each in self._own_urls for each in named))
        )

    async def _claims(self, token: str) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        algorithm, key_id = header.get("alg"), header.get("kid")
        if algorithm not in ALGORITHMS:
            raise jwt.InvalidAlgorithmError("it is not signed with an RSA, ECDSA or EdDSA key")
        # The second look is for a key that was published a moment ago.
        for look in (partial(self._keys.get, KEYS_FRESH_SECONDS, KEYS_USABLE_SECONDS), self._keys.newest):
            for key in _fitting(await look(), algorithm, key_id):
                with contextlib.suppress(jwt.InvalidSignatureError):
                    return jwt.decode(
                        token,
                        key,
                        algorithms=[algorithm],
                        issuer=self._names,
                        leeway=CLOCK_SKEW_SECONDS,
                        options={
                            "require": ["exp"],
                            "verify_aud": False,  # Not every issuer uses it: see `_is_for_this_mount`.
                            "verify_sub": False,
                            "verify_jti": False,
                        },
                    )
        raise jwt.InvalidSignatureError("none of the issuer's keys signed it")

    async def _load_metadata(self) -> Document | None:
        document = await first_document(self._metadata_urls, "issuer", self._tls)
        if document and document["issuer"] not in self._names:
            raise Unavailable(f"auth.issuer is {self._name}, but its metadata says {document['issuer']!r}")
        return document

    async def _load_keys(self) -> list[Document]:
        url = self._auth.jwks_url or (await self.metadata() or {}).get("jwks_uri")
        if not isinstance(url, str):
            raise Unavailable(f"{self._name} publishes no jwks_uri: set auth.jwks_url")
        if self._auth.jwks_url is None and self._name.startswith("https:") and not url.startswith("https:"):
            raise Unavailable(f"{self._name} publishes its keys without TLS, at {url!r}")
        keys = (await first_document([url], "keys", self._tls) or {}).get("keys")
        if not isinstance(keys, list):
            raise Unavailable(f"There is no JSON Web Key Set at {url}")
        return [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]


def _urls_of(settings: Settings, mount: str) -> list[str]:
    """Each `resource` for which a client of this mount may have asked."""
    if (base := public_base(settings)) is None:
        return []
    root = base + mount_path(mount)
    return [root + path + slash for path in (MCP_PATH, SSE_PATH, "") for slash in ("", "/")]


def _granted_scopes(claims: dict[str, Any]) -> list[object]:
    """Entra ID gives a service `roles` and no scopes. A user's roles never widen what a client was given."""
    if "scope" in claims or "scp" in claims:
        granted = claims.get("scope") or claims.get("scp") or []
    else:
        granted = claims.get("roles") or []
    return granted if isinstance(granted, list) else [*str(granted).split()]


def _fitting(keys: list[Document], algorithm: str, key_id: str | None) -> list[jwt.PyJWK]:
    fitting = []
    for key in keys:
        if key_id in (None, key.get("kid", key_id)) and key.get("alg", algorithm) == algorithm:
            with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError):
                fitting.append(jwt.PyJWK(key, algorithm))
    return fitting
