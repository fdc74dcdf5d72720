"""The requests to an authorization server, made by the official SDK. Importing this takes a second."""

import asyncio
import json
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import httpx2
from mcp.client import oauth as sdk
from yarl import URL

from gateway.front.auth.documents import Unavailable, first_document, origin_headers, server_metadata_urls
from gateway.login import Json, RenewalRefused, SignInFailed
from gateway.settings.models import CannotRun, OAuthSettings, UpstreamSettings, read_secret
from gateway.settings.secrets import SECRETS
from gateway.upstream.proxies import proxy_for

_STEPS = sdk.OAuthSteps()

_SDK_ADVICE = re.compile(r"\. (?:(?!\. ).)*(ServerSettings|client_metadata_url).*")
"""The SDK's errors end in advice for programmers."""
_OTHER_PARAMS = "If the issuer wants other parameters, use --scope, --resource or --param (oauth.params)"
_ADVICE = {
    "pkce_not_advertised": "If it lists no methods but supports S256, give --assume-pkce (oauth.assume_pkce)",
    "issuer_mismatch": "If both are the same provider, give --any-issuer (oauth.any_issuer)",
    "issuer_not_listed": "A client is used only at its own issuer. If the server has moved, log out first. "
    "Otherwise name the issuer with --issuer (oauth.issuer)",
    "unsafe_url": "If that is the issuer and you trust it, name it with --issuer (oauth.issuer)",
    "metadata_not_found": "--issuer (oauth.issuer) names the issuer. With --assume-pkce it needs no metadata",
    "resource_mismatch": "Give --resource (oauth.resource) with the server's URL, or another that you trust",
    "insecure_server_url": "Use https, or on a network that you trust give --allow-http (oauth.allow_http)",
    "registration_refused": "Give another --redirect-url, or the --client-id of a client that you register",
    "client_rejected": "Check the client's id and secret",
    "authorization_refused": _OTHER_PARAMS,
    "token_request_refused": _OTHER_PARAMS,
}


class OAuthClient:
    """Obtains, refreshes and revokes one server's tokens. Its methods block, and raise `SignInFailed`."""

    def __init__(self, upstream: UpstreamSettings, oauth: OAuthSettings) -> None:
        assert upstream.url
        self._url = upstream.url
        self._upstream = upstream
        self._oauth = oauth
        self._params = {name: value or None for name, value in oauth.params.items()}
        """The SDK leaves out a parameter whose value is None."""
        self._is_forbidden = False
        """The server's origin has answered 403, which the SDK takes for a missing document."""

    def begin(self, earlier: Json | None, challenge: str | None, port: int) -> Json:
        """An authorization request that asks for the `earlier` tokens' scopes and the challenge's."""
        oauth = self._oauth
        # A path for each issuer prevents mix-ups (RFC 9700, 4.4.2.2), but only a new client can have one.
        path = "/callback" if oauth.client_id or oauth.client_metadata_url else "/{issuer_hash}/callback"
        with self._explained():
            context, discovery = self._discover(earlier, challenge)
            redirect_uri = oauth.redirect_url or f"http://127.0.0.1:{port}{path}"
            settings = replace(context.settings, redirect_uri=redirect_uri, allow_fixed_redirect_uri=True)
            context = replace(context, settings=settings)
            scopes = asyncio.run(_STEPS.select_scopes(context, discovery))
            client = asyncio.run(_STEPS.get_client(context, discovery, scopes))
            params = {name: value for name, value in self._params.items() if name != "scope"}
            pending = asyncio.run(_STEPS.start_authorization(context, discovery, client, scopes, **params))
        return pending.model_dump(mode="json")

    def finish(self, request: Json, callback_url: str) -> Json:
        with self._explained():
            pending = sdk.PendingAuthorization.model_validate_json(json.dumps(request))
            issuer, named = pending.client.issuer, URL(callback_url).query.get("iss")
            if self._oauth.any_issuer and named not in (None, issuer) and named == self._own_name(issuer):
                callback_url = str(URL(callback_url).update_query(iss=issuer))
            exchange = _STEPS.finish_authorization(
                self._context(issuer), pending, callback_url, **self._params
            )
            return _storable(asyncio.run(exchange))

    def refresh(self, kept: Json) -> Json | None:
        """New tokens for the `kept` ones. None if the issuer says that their grant has ended."""
        with self._explained():
            tokens = _tokens(kept)
            try:
                context = self._context(tokens.authorization_server.issuer)
                return _storable(asyncio.run(_STEPS.refresh(context, tokens, **self._params)))
            except sdk.AuthorizationRequiredError as refusal:
                if refusal.error_code == "invalid_grant":
                    return None
                # A bare status, as with a proxy's error page, is not the issuer's word.
                is_bare = refusal.response is not None and refusal.error_code is None
                raise (SignInFailed if is_bare else RenewalRefused)(str(refusal)) from None

    def machine_tokens(self, earlier: Json | None, challenge: str | None) -> Json:
        """The client credentials grant. No person approves it, so the server does not choose its scopes."""
        with self._explained():
            context, discovery = self._discover(earlier, challenge)
            client, scopes = context.settings.client, self._oauth.scopes
            # Told of the grant, the SDK refuses a resource wider than the server (RFC 9728, 3.3).
            # It can be told only once the issuer is known.
            settings = replace(context.settings, grant=sdk.client_credentials, scopes=scopes)
            discovery = self._discovery(replace(context, settings=settings))
            params = self._params | {"grant_type": "client_credentials"}
            return _storable(asyncio.run(_STEPS.request_tokens(context, discovery, client, scopes, **params)))

    def revoke(self, kept: Json) -> bool:
        """Revoke the tokens. False if the issuer offers no revocation."""
        with self._explained():
            tokens = _tokens(kept)
            return asyncio.run(_STEPS.revoke(self._context(tokens.authorization_server.issuer), tokens))

    def _discover(self, earlier: Json | None, header: str | None) -> tuple[sdk.StepContext, sdk.Discovery]:
        tokens = _tokens(earlier) if earlier else None
        refusal = httpx2.Response(401, headers={b"WWW-Authenticate": (header or "").encode(errors="replace")})
        challenge = None if header is None else sdk.Challenge.from_response(refusal, self._url)
        # A pre-registered client belongs to the issuer at which it first worked.
        issuer = tokens.authorization_server.issuer if tokens else None
        context = replace(self._context(issuer), challenge=challenge, tokens=tokens)
        discovery = self._discovery(context)
        settings = self._context(discovery.authorization_server.issuer).settings
        return replace(context, settings=settings), discovery

    def _discovery(self, context: sdk.StepContext) -> sdk.Discovery:
        """What the server and its issuer publish, or else the endpoints that the TypeScript SDK assumes."""
        try:
            return asyncio.run(_STEPS.discover(context))
        except sdk.OAuthError as problem:
            issuer = self._oauth.issuer
            if problem.reason != "metadata_not_found" or not (issuer and self._oauth.assume_pkce):
                raise
        origin = URL(issuer).origin()
        server = sdk.AuthorizationServerMetadata(
            issuer=issuer,
            authorization_endpoint=f"{origin}/authorize",
            token_endpoint=f"{origin}/token",
            registration_endpoint=f"{origin}/register",
        )
        return sdk.Discovery(authorization_server=server, resource=self._oauth.resource or self._url)

    def _own_name(self, issuer: str) -> object:
        """The `issuer` in an issuer's metadata. That is what it sends as `iss`, but the SDK drops it."""
        urls, headers = server_metadata_urls(issuer), self._headers_for(issuer)
        return (asyncio.run(first_document(urls, "issuer", self._tls(), headers)) or {}).get("issuer")

    def _context(self, issuer: str | None) -> sdk.StepContext:
        oauth, client = self._oauth, None
        if oauth.client_id and (issuer := oauth.issuer or issuer):
            secret = read_secret(oauth.client_secret_env)
            client = sdk.RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=secret)
        settings = sdk.ServerSettings(
            client=client,
            issuer=oauth.issuer,
            resource=oauth.resource,
            scopes=oauth.scopes or None,
            assume_pkce_support=oauth.assume_pkce,
            skip_issuer_metadata_validation=oauth.any_issuer,
            allow_insecure_http=oauth.allow_http,
        )
        tls = self._tls()
        return sdk.StepContext(
            server_url=self._url,
            settings=settings,
            client_name="eragate",
            client_metadata_url=oauth.client_metadata_url,
            http_client_factory=lambda: httpx2.AsyncClient(
                transport=_ProxiedTransport(tls),
                event_hooks={"request": [self._add_headers], "response": [self._note_status]},
            ),
        )

    def _tls(self) -> ssl.SSLContext:
        tls = ssl.create_default_context()
        if self._upstream.ca_file:
            tls.load_verify_locations(self._upstream.ca_file)
        return tls

    def _is_at_server(self, url: object) -> bool:
        there, here = URL(str(url)), URL(self._url)
        return (there.scheme, there.host, there.port) == (here.scheme, here.host, here.port)

    def _headers_for(self, url: object) -> dict[str, str]:
        return origin_headers(self._upstream) if self._is_at_server(url) else {}

    async def _add_headers(self, request: httpx2.Request) -> None:
        request.headers.update(self._headers_for(request.url))

    async def _note_status(self, response: httpx2.Response) -> None:
        self._is_forbidden |= response.status_code == 403 and self._is_at_server(response.url)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sdk.OAuthError as problem:
            words, advice = _SDK_ADVICE.sub("", str(problem)), _ADVICE.get(problem.reason)
            if isinstance(problem, sdk.PreRegistrationRequiredError):
                status = f" (HTTP {problem.response.status_code})" if problem.response else ""
                words = f"{problem.issuer} lets no client register{status}"
                advice = "Give --client-id, --issuer if that is not the issuer, or a token if it has no OAuth"
            elif problem.reason == "metadata_not_found" and self._is_forbidden:
                words = "The server answered HTTP 403 when asked how to sign in"
                advice = f"If a proxy there wants headers, give --header (headers). {advice}"
            if cause := SECRETS.scrub(str(problem.__cause__ or problem.description or "")):
                words += f" ({cause!a:.200})"
            raise SignInFailed(f"{words}. {advice}" if advice else words) from None
        except SignInFailed:
            raise
        except (CannotRun, Unavailable, ValueError, OSError) as problem:
            raise SignInFailed(str(problem)) from None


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
