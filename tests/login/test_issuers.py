"""Issuers and servers that stray from the specification: what is refused, and the way on that is named."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from gateway.login import SignInFailed
from gateway.login import sign_in as sign_in_module
from gateway.login.record import SignInKeeper
from gateway.login.sign_in import SignIn
from gateway.settings.models import UpstreamSettings
from gateway.upstream.identity import Rejection, Renewal
from gateway.upstream.seam import NotSent
from tests.gateway.front.authority import serving
from tests.support.processes import ERAGATE, run

MACHINE = {"client_id": "m", "client_secret_env": "SECRET", "client_credentials": True}
PASS = {"X-Access": "let-me-in"}


class Provider:
    """A server and its issuer, on two origins. A test changes what they publish and answer."""

    def __init__(self):
        self.documents = {}
        self.requests = []
        self.iss = self.token_failure = None
        self.is_guarded = self.refuses_resource = False

    def open_at(self, server, issuer):
        self.server, self.issuer, self.url = server, issuer, f"{server}/api/mcp"
        self.resource = {"resource": self.url, "authorization_servers": [issuer]}
        self.metadata = {
            "issuer": issuer,
            "authorization_endpoint": f"{issuer}/authorize",
            "token_endpoint": f"{issuer}/token",
            "registration_endpoint": f"{issuer}/register",
            "code_challenge_methods_supported": ["S256"],
        }
        self.documents = {
            f"{server}/.well-known/oauth-protected-resource": self.resource,
            f"{issuer}/.well-known/openid-configuration": self.metadata,
            f"{issuer}/register": {"client_id": "registered"},
        }

    def sent_to(self, path):
        return [request.params for request in self.requests if request.url.path == path]

    async def answer(self, request):
        params = {**request.query, **await request.post()}
        self.requests.append(SimpleNamespace(url=request.url, params=params, headers=request.headers))
        if self.is_guarded and str(request.url.origin()) == self.server and "X-Access" not in request.headers:
            return web.Response(status=403)
        refusal = {"error": "invalid_target"} if self.refuses_resource and "resource" in params else None
        if request.path == "/authorize":
            outcome = (refusal or {"code": "c"}) | ({"iss": self.iss} if self.iss else {})
            raise web.HTTPFound(URL(params["redirect_uri"]).with_query(outcome | {"state": params["state"]}))
        if request.path == "/token":
            tokens = {
                "access_token": f"t{len(self.sent_to('/token'))}",
                "refresh_token": "r",
                "expires_in": 600,
            }
            status, body = self.token_failure or ((400, refusal) if refusal else (200, tokens))
            return web.json_response(body, status=status)
        if document := self.documents.get(str(request.url)):
            return web.json_response(document)
        return web.Response(status=401 if request.path == "/api/mcp" else 404)


@pytest.fixture
async def provider(desktop, monkeypatch):
    monkeypatch.setenv("SECRET", "s")
    monkeypatch.setattr(sign_in_module, "OUTAGE_SECONDS", 0)
    it = Provider()
    route = web.route("*", "/{path:.*}", it.answer)
    async with serving(route) as server, serving(route) as issuer:
        it.open_at(server, issuer)
        yield it


async def sign_in(provider, headers=None, **oauth):
    """Sign in with a person who approves at once."""
    keeper = SignInKeeper(upstream := UpstreamSettings(url=provider.url, headers=headers or {}, oauth=oauth))
    if keeper.is_machine(keeper.read()):
        await asyncio.to_thread(keeper.refresh, None, None)
    else:
        (await asyncio.to_thread(keeper.begin, None, None, True)).close()
        link = URL(keeper.read().attempt.link)
        async with aiohttp.request("GET", provider.issuer + link.path_qs, allow_redirects=False) as page:
            await asyncio.to_thread(keeper.finish, page.headers["Location"], link.query["state"])
    signed_in = SignIn(upstream)
    assert signed_in.authorization == f"Bearer t{len(provider.sent_to('/token'))}"
    return signed_in


async def refused(provider, words, **oauth):
    with pytest.raises(SignInFailed, match=words) as refusal:
        await sign_in(provider, **oauth)
    assert "ServerSettings" not in str(refusal.value)


def renew(signed_in):
    return signed_in.renew(Rejection(401, None, signed_in.authorization, "", None), Renewal())


def age(provider, seconds, **changes):
    file = SignInKeeper(UpstreamSettings(url=provider.url)).file
    record = file.read()
    record.tokens |= {name: record.tokens[name] - seconds for name in ("issued_at", "expires_at")} | changes
    file.write(record)


async def test_pkce_is_assumed_only_when_told_and_never_against_the_issuers_word(provider):
    del provider.metadata["code_challenge_methods_supported"]
    await refused(provider, "--assume-pkce")
    await sign_in(provider, assume_pkce=True)
    assert provider.sent_to("/authorize")[0]["code_challenge_method"] == "S256"
    provider.metadata["code_challenge_methods_supported"] = ["plain"]
    await refused(provider, "does not advertise PKCE", assume_pkce=True)


@pytest.mark.parametrize("iss", [None, "{issuer}", "{issuer}/tenant"])
async def test_an_issuer_with_two_names_may_use_either_but_no_third(provider, iss):
    provider.metadata["issuer"] += "/tenant"
    provider.iss = iss and iss.format(issuer=provider.issuer)
    await refused(provider, "--any-issuer")
    assert await renew(await sign_in(provider, any_issuer=True)) == "Bearer t2"
    provider.iss = f"{provider.issuer}/third"
    await refused(provider, "iss is not", any_issuer=True)


@pytest.mark.parametrize("oauth", [{}, MACHINE])
@pytest.mark.parametrize("name", ["api://1234", "{server}/api"])
async def test_another_resource_is_asked_for_only_when_named(provider, name, oauth):
    name = provider.resource["resource"] = name.format(server=provider.server)
    await refused(provider, "--resource", **oauth)
    await renew(await sign_in(provider, resource=name, **oauth))
    assert [form["resource"] for form in provider.sent_to("/token")] == [name, name]


@pytest.mark.parametrize("oauth", [{"client_id": "ours"}, MACHINE])
async def test_params_add_and_leave_out_parameters(provider, oauth):
    provider.refuses_resource = True
    await refused(provider, "invalid_target.*--param", **oauth)
    provider.requests.clear()
    await renew(await sign_in(provider, params={"resource": "", "audience": "a&b", "scope": "s"}, **oauth))
    forms = provider.sent_to("/token")
    assert [(form["audience"], form["scope"]) for form in forms] == [("a&b", "s")] * 2
    assert all(page["audience"] == "a&b" for page in provider.sent_to("/authorize"))


async def test_a_refresh_repeats_the_params_of_its_sign_in(provider):
    provider.refuses_resource = True
    await sign_in(provider, client_id="ours", params={"resource": ""})
    assert await renew(SignIn(UpstreamSettings(url=provider.url, oauth={"client_id": "ours"}))) == "Bearer t2"


@pytest.mark.parametrize("oauth", [{}, MACHINE])
async def test_a_named_issuer_serves_a_server_that_lists_none(provider, oauth):
    provider.resource.clear()
    await refused(provider, "--issuer", **oauth)
    await sign_in(provider, issuer=provider.issuer, **oauth)


async def test_a_secret_goes_to_the_named_issuer_alone_whatever_the_server_lists(provider):
    provider.resource["authorization_servers"] = [provider.server]
    await sign_in(provider, issuer=provider.issuer, **MACHINE)
    assert [str(it.url) for it in provider.requests if "Authorization" in it.headers] == [
        f"{provider.issuer}/token"
    ]


async def test_an_issuer_without_metadata_is_used_at_the_usual_paths_when_told(provider):
    provider.metadata.clear()
    await refused(provider, "no authorization server metadata.*--issuer.*--assume-pkce")
    await sign_in(provider, issuer=provider.issuer, assume_pkce=True)


async def test_plain_http_is_used_only_when_allowed(provider, monkeypatch):
    monkeypatch.setenv("http_proxy", provider.server)  # So the name is never looked up.
    monkeypatch.setenv("no_proxy", "")
    provider.open_at("http://server.test", "http://issuer.test")
    await refused(provider, "--allow-http", **MACHINE)
    assert provider.requests == []
    await refused(provider, "not HTTPS.*--issuer", allow_http=True, **MACHINE)
    await sign_in(provider, allow_http=True, issuer=provider.issuer, **MACHINE)


async def test_an_access_proxy_gets_the_upstreams_headers_and_the_issuer_does_not(provider):
    provider.is_guarded = True
    await refused(provider, "HTTP 403.*--header")
    provider.requests.clear()
    await renew(await sign_in(provider, headers=PASS | {"Authorization": "Bearer fixed"}))
    seen = {(str(it.url.origin()), it.headers.get("X-Access")) for it in provider.requests}
    assert seen == {(provider.server, "let-me-in"), (provider.issuer, None)}
    assert not any("Authorization" in it.headers for it in provider.requests)


@pytest.mark.parametrize(
    "failure",
    [(400, "<html>"), (403, "<html>"), (200, "<html>"), (503, {}), (401, {"error": "invalid_client"})],
)
async def test_a_failed_refresh_names_the_way_on_and_ends_nothing(provider, failure):
    signed_in = await sign_in(provider)
    provider.token_failure = failure
    with pytest.raises(NotSent, match=r"Cannot renew.*If that lasts, sign in again. Run `eragate login"):
        await renew(signed_in)
    provider.token_failure = None
    assert await renew(signed_in) == "Bearer t3"


async def test_invalid_grant_ends_a_sign_in(provider, desktop):
    signed_in = await sign_in(provider)
    provider.token_failure = 400, {"error": "invalid_grant"}
    with pytest.raises(NotSent, match="expired or was revoked"):
        await renew(signed_in)
    assert desktop.record["has_ended"]


async def test_a_person_at_hand_is_asked_when_the_issuer_refuses_but_not_after_an_error_page(
    provider, desktop
):
    signed_in = await sign_in(provider)
    async with signed_in.attended(lambda: 60):
        provider.token_failure = 400, "<html>"
        with pytest.raises(NotSent, match="Cannot renew"):
            await renew(signed_in)
        provider.token_failure = 401, {"error": "invalid_client"}
        renewing = asyncio.create_task(renew(signed_in))
        link = await desktop.tab()
        provider.token_failure = None
        await desktop.visit(link)
        assert await renewing == "Bearer t4"


@pytest.mark.parametrize("oauth", [{}, MACHINE])
async def test_an_expired_token_is_renewed_once_for_all_who_wait(provider, oauth):
    signed_in = await sign_in(provider, **oauth)
    await signed_in.renew_if_expired()
    assert signed_in.authorization == "Bearer t1"
    age(provider, 600)
    signed_in.reread()
    await asyncio.gather(*(signed_in.renew_if_expired() for _ in range(5)))
    assert (signed_in.authorization, len(provider.sent_to("/token"))) == ("Bearer t2", 2)


async def test_an_expired_token_that_cannot_be_refreshed_asks_for_a_sign_in(provider):
    signed_in = await sign_in(provider)
    age(provider, 600, refresh_token=None)
    signed_in.reread()
    with pytest.raises(NotSent, match=r"has expired.*eragate login"):
        await signed_in.renew_if_expired()


async def test_the_flags_of_login_and_stdio_reach_the_sign_in(provider, desktop, launch):
    provider.is_guarded = provider.refuses_resource = True
    provider.resource["resource"] = "api://1234"
    provider.metadata |= {"issuer": f"{provider.issuer}/tenant", "code_challenge_methods_supported": None}
    header = "--header", "x-access: let-me-in"
    flags = "--assume-pkce", "--any-issuer", "--allow-http", "--resource=api://1234"
    params = "--param", "resource=", "--param", "audience=a=b"
    login = asyncio.create_task(run(ERAGATE, "login", provider.url, *header, *flags, *params))
    await desktop.visit(await desktop.tab())
    assert (await login)[0] == 0

    # This server refuses every token, so stdio signs in again, with the flags that were remembered.
    await launch(provider.url, *header)
    await desktop.tab(2)
    assert [URL(tab).query["audience"] for tab in desktop.tabs] == ["a=b", "a=b"]
