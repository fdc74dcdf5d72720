"""The requests to an authorization server, made by the official SDK. Importing this takes a second."""

import asyncio
import json
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx2
from mcp.client import oauth as sdk
from yarl import URL

from gateway.login.record import Json, SignInFailed
from gateway.settings.models import CannotRun, OAuthSettings, read_secret
from gateway.upstream.proxies import proxy_for

_STEPS = sdk.OAuthSteps()

_SDK_ADVICE = re.compile(r"\. (?:(?!\. ).)*(ServerSettings|client_metadata_url).*")
"""The SDK's errors end in advice for programmers."""
_ADVICE = {
    "issuer_not_listed": "A client is used only at its own issuer. If the server has moved, log out first",
    "client_rejected": "Check the client's id and secret",
    "resource_mismatch": "Have the server publish its whole URL as its resource, or give a token instead",
    "insecure_server_url": "Signing in needs an https or loopback URL",
}


class OAuthClient:
    """Obtains, refreshes and revokes one server's tokens. Its methods block, and raise `SignInFailed`."""

    def __init__(self, url: str, oauth: OAuthSettings, ca_file: Path | None) -> None:
        self._url = url
        self._oauth = oauth
        self._ca_file = ca_file

    def begin(self, earlier: Json | None, challenge: str | None, port: int) -> Json:
        """An authorization request that asks for the `earlier` tokens' scopes and the challenge's."""
        oauth = self._oauth
        # A path for each issuer prevents mix-ups (RFC 9700, 4.4.2.2), but only a new client can have one.
        path = "/callback" if oauth.client_id or oauth.client_metadata_url else "/{issuer_hash}/callback"
        with _explained():
            context, discovery = self._discover(earlier, challenge)
            redirect_uri = oauth.redirect_url or f"http://127.0.0.1:{port}{path}"
            settings = replace(context.settings, redirect_uri=redirect_uri, allow_fixed_redirect_uri=True)
            context = replace(context, settings=settings)
            scopes = asyncio.run(_STEPS.select_scopes(context, discovery))
            client = asyncio.run(_STEPS.get_client(context, discovery, scopes))
            pending = asyncio.run(_STEPS.start_authorization(context, discovery, client, scopes))
        return pending.model_dump(mode="json")

    def finish(self, request: Json, callback_url: str) -> Json:
        with _explained():
            pending = sdk.PendingAuthorization.model_validate_json(json.dumps(request))
            context = self._context(pending.client.issuer)
            return _storable(asyncio.run(_STEPS.finish_authorization(context, pending, callback_url)))

    def refresh(self, kept: Json) -> Json | None:
        """New tokens for the `kept` ones. None if the issuer refuses, so that only a new sign-in helps."""
        with _explained():
            tokens = _tokens(kept)
            try:
                context = self._context(tokens.authorization_server.issuer)
                return _storable(asyncio.run(_STEPS.refresh(context, tokens)))
            except sdk.AuthorizationRequiredError:
                return None

    def machine_tokens(self, earlier: Json | None, challenge: str | None) -> Json:
        """The client credentials grant. No person approves it, so the server does not choose its scopes."""
        with _explained():
            context, discovery = self._discover(earlier, challenge)
            client, scopes = context.settings.client, self._oauth.scopes
            # Told of the grant, the SDK refuses a resource wider than the server (RFC 9728, 3.3).
            # It can be told only once the issuer is known.
            settings = replace(context.settings, grant=sdk.client_credentials, scopes=scopes)
            discovery = asyncio.run(_STEPS.discover(replace(context, settings=settings)))
            grant = _STEPS.request_tokens(context, discovery, client, scopes, grant_type="client_credentials")
            return _storable(asyncio.run(grant))

    def revoke(self, kept: Json) -> bool:
        """Revoke the tokens. False if the issuer offers no revocation."""
        with _explained():
            tokens = _tokens(kept)
            return asyncio.run(_STEPS.revoke(self._context(tokens.authorization_server.issuer), tokens))

    def _discover(self, earlier: Json | None, header: str | None) -> tuple[sdk.StepContext, sdk.Discovery]:
        tokens = _tokens(earlier) if earlier else None
        refusal = httpx2.Response(401, headers={b"WWW-Authenticate": (header or "").encode(errors="replace")})
        challenge = None if header is None else sdk.Challenge.from_response(refusal, self._url)
        # A pre-registered client belongs to the issuer at which it first worked.
        issuer = self._oauth.issuer or (tokens.authorization_server.issuer if tokens else None)
        context = replace(self._context(issuer), challenge=challenge, tokens=tokens)
        discovery = asyncio.run(_STEPS.discover(context))
        settings = self._context(discovery.authorization_server.issuer).settings
        return replace(context, settings=settings), discovery

    def _context(self, issuer: str | None) -> sdk.StepContext:
        oauth, client = self._oauth, None
        if oauth.client_id and issuer:
            secret = read_secret(oauth.client_secret_env)
            client = sdk.RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=secret)
        tls = ssl.create_default_context()
        if self._ca_file:
            tls.load_verify_locations(self._ca_file)
        return sdk.StepContext(
            server_url=self._url,
            settings=sdk.ServerSettings(client=client, scopes=oauth.scopes or None),
            client_name="eragate",
            client_metadata_url=oauth.client_metadata_url,
            http_client_factory=lambda: httpx2.AsyncClient(transport=_ProxiedTransport(tls)),
        )


class _ProxiedTransport(httpx2.AsyncBaseTransport):
    """Reads the proxy variables as the rest of the gateway does. The SDK uses each for one origin."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._inner: httpx2.AsyncHTTPTransport | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._inner is None:
            proxy = proxy_for(URL(str(request.url)))
            self._inner = httpx2.AsyncHTTPTransport(verify=self._tls, proxy=str(proxy) if proxy else None)
        return await self._inner.handle_async_request(request)

    async def aclose(self) -> None:
        if self._inner:
            await self._inner.aclose()


def _tokens(kept: Json) -> sdk.Tokens:
    return sdk.Tokens.model_validate_json(json.dumps(kept))


def _storable(tokens: sdk.Tokens) -> Json:
    """The tokens as JSON, without the parts that the gateway has no use for, such as an ID token."""
    return tokens.model_dump(mode="json", exclude={"extra"})


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sdk.PreRegistrationRequiredError as problem:
        raise SignInFailed(
            f"{problem.issuer} lets no client register. Give --client-id, or a token if it has no OAuth"
        ) from None
    except sdk.OAuthError as problem:
        cause = str(problem.__cause__ or problem.description or "")
        words = _SDK_ADVICE.sub("", str(problem)) + (f" ({cause!a:.200})" if cause else "")
        raise SignInFailed(". ".join(filter(None, (words, _ADVICE.get(problem.reason))))) from None
    except (CannotRun, ValueError, OSError) as problem:
        raise SignInFailed(str(problem)) from None
