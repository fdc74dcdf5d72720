import asyncio
import ssl
import time
import tomllib

import jwt
import pytest
import trustme
from aiohttp import web

from gateway.front.auth import documents, issuer
from gateway.front.auth.gate import Gate
from gateway.front.http import Refusal
from gateway.settings.models import CannotRun
from tests.gateway.front.authority import AUDIENCE, Authority, authority, serving
from tests.gateway.front.harness import bearer, settings
from tests.support.peers import ROOT
from tests.support.waiting import expecting


def gate_for(server, **auth):
    return Gate(settings(auth={"mode": "jwt", "issuer": server.issuer, "audience": AUDIENCE, **auth}))


async def verdict(gate, token):
    """The principal, or the status of the refusal."""
    try:
        return (await gate.identify(bearer(token))).principal
    except Refusal as refusal:
        assert token not in str(refusal)
        return refusal.status


@pytest.mark.parametrize("algorithm", ["ES256", "RS256", "EdDSA"])
async def test_a_token_signed_by_the_issuer_names_its_subject(algorithm):
    async with authority() as server:
        server.rotate(algorithm)
        assert await verdict(gate_for(server), server.token(aud=["other", AUDIENCE])) == "alice"


@pytest.mark.parametrize(
    "place",
    [
        "/.well-known/oauth-authorization-server/tenant",
        "/.well-known/openid-configuration/tenant",
        "/tenant/.well-known/openid-configuration",
    ],
)
async def test_the_keys_are_found_from_each_form_of_metadata(place):
    async with authority("/tenant/", place) as server:
        assert await verdict(gate_for(server, issuer=server.issuer.rstrip("/")), server.token()) == "alice"


async def test_a_token_with_a_wrong_or_missing_claim_is_refused():
    async with authority() as server:
        gate, now = gate_for(server), time.time()
        faults = [{"iss": "https://example.com"}, {"aud": "other"}, {"exp": now - 100}, {"nbf": now + 100}]
        faults += [{name: None} for name in ("iss", "aud", "exp", "sub")]
        faults += [{"sub": ""}, {"sub": ["alice"]}, {"exp": "soon"}, {"exp": [1]}, {"aud": [1]}]
        for claims in faults:
            assert await verdict(gate, server.token(**claims)) == 401, claims


async def test_a_token_that_the_issuer_did_not_sign_is_refused():
    async with authority() as server:
        gate = gate_for(server)
        claims = {"iss": server.issuer, "aud": AUDIENCE, "exp": time.time() + 60, "sub": "alice"}
        tokens = [
            "not-a-jwt",
            "é.é.é",
            jwt.encode(claims, None, "none"),
            jwt.encode(claims, "s" * 32, "HS256"),
        ]
        for algorithm in ("ES256", "RS256", "EdDSA"):
            (stranger := Authority()).rotate(algorithm)
            tokens.append(jwt.encode(claims, stranger.key, algorithm, {"kid": server.key_id}))
            tokens.append(jwt.encode(claims, stranger.key, algorithm))
        assert [await verdict(gate, token) for token in tokens] == [401] * len(tokens)


async def test_a_remembered_token_still_expires(monkeypatch, steady_clock):
    monkeypatch.setattr(issuer, "CLOCK_SKEW_SECONDS", 0)
    async with authority() as server:
        gate = gate_for(server)
        token = server.token(exp=int(time.time()) + 30)
        assert await verdict(gate, token) == "alice"
        steady_clock.skip(31)
        monkeypatch.setattr(issuer, "CLOCK_SKEW_SECONDS", -31)  # PyJWT has a clock of its own.
        assert await verdict(gate, token) == 401


async def test_a_missing_scope_is_a_403_that_names_the_scopes():
    async with authority() as server:
        gate = gate_for(server, scopes=["read", "write"], principal_claim="email")
        assert (
            await verdict(gate, server.token(scope="write x read", email="a@example.com")) == "a@example.com"
        )
        assert await verdict(gate, server.token(scp=["read", "write"], email=7)) == "7"
        with pytest.raises(Refusal) as caught:
            await gate.identify(bearer(server.token(scope="read writer", email="a@example.com")))
        assert caught.value.status == 403
        assert 'error="insufficient_scope", scope="read write"' in caught.value.headers["WWW-Authenticate"]


async def test_a_new_key_is_fetched_and_the_old_one_is_dropped(monkeypatch):
    monkeypatch.setattr(documents, "REFETCH_SECONDS", 0)
    async with authority() as server:
        gate, old = gate_for(server), server.token("bob")
        assert await verdict(gate, server.token()) == "alice"
        server.rotate()
        assert await verdict(gate, server.token()) == "alice"
        assert await verdict(gate, old) == 401


async def test_many_unknown_keys_cause_one_fetch(monkeypatch):
    monkeypatch.setattr(documents, "REFETCH_SECONDS", 600)
    async with authority() as server:
        gate, tokens = gate_for(server), [Authority().token() for _ in range(40)]
        verdicts = await asyncio.gather(*(verdict(gate, token) for token in tokens[:20]))
        verdicts += [await verdict(gate, token) for token in tokens[20:]]
        assert (set(verdicts), server.key_fetches) == ({401}, 1)


async def test_without_keys_the_answer_is_503_and_known_keys_outlast_an_outage(monkeypatch, caplog):
    monkeypatch.setattr(documents, "REFETCH_SECONDS", 0)
    monkeypatch.setattr(issuer, "KEYS_FRESH_SECONDS", 0)
    async with authority() as server:
        gate = gate_for(server)
        server.down = True
        assert await verdict(gate, server.token()) == 503
        assert "/keys: HTTP 503" in caplog.text
        server.down = False
        assert await verdict(gate, server.token()) == "alice"
        server.down = True
        assert await verdict(gate, server.token("bob")) == "bob"


async def test_during_an_outage_known_keys_do_not_wait_and_an_unknown_one_is_not_called_invalid(monkeypatch):
    monkeypatch.setattr(documents, "REFETCH_SECONDS", 0)
    monkeypatch.setattr(documents, "FETCH_SECONDS", 600)
    monkeypatch.setattr(issuer, "KEYS_FRESH_SECONDS", 0)
    async with authority() as server:
        gate = gate_for(server)
        assert await verdict(gate, server.token()) == "alice"
        signed_before = server.token("bob")
        server.down = True
        server.rotate()
        assert await verdict(gate, server.token()) == 503
        server.answering.clear()
        async with expecting("a verdict while the issuer hangs"):
            assert await verdict(gate, signed_before) == "bob"
        server.down = False
        server.answering.set()
        assert await verdict(gate, server.token()) == "alice"


async def test_keys_are_read_through_the_proxy_without_the_machines_saved_passwords(tmp_path, monkeypatch):
    server, seen = Authority(), []
    server.issuer = "http://login.invalid"

    async def proxied(request):
        seen.append((request.host, request.headers.get("Authorization")))
        return await server.keys(request)

    (tmp_path / "netrc").write_text("default login operator password hidden")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with serving(web.get("/keys", proxied)) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert await verdict(gate_for(server, jwks_url=server.issuer + "/keys"), server.token()) == "alice"
    assert seen == [("login.invalid", None)]


async def test_metadata_about_another_issuer_is_not_trusted(caplog):
    async with authority() as server:
        gate, token = gate_for(server), server.token()
        server.issuer = "https://example.com"
        assert await verdict(gate, token) == 503
        assert "its metadata says 'https://example.com'" in caplog.text


async def test_an_issuer_that_is_no_url_works_with_jwks_url():
    async with authority() as server:
        keys, server.issuer = server.issuer + "/keys", "our-login"
        assert await verdict(gate_for(server, jwks_url=keys), server.token()) == "alice"
        with pytest.raises(CannotRun, match=r"auth\.jwks_url"):
            gate_for(server)


async def test_an_issuer_with_a_private_ca_needs_the_ca_file(tmp_path):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with authority(ssl=context) as server:
        assert await verdict(gate_for(server), server.token()) == 503
        assert await verdict(gate_for(server, ca_file=tmp_path / "ca.pem"), server.token()) == "alice"


async def test_the_example_settings_accept_a_token_for_each_resource_that_they_advertise():
    example = tomllib.loads((ROOT / "config/jwt.toml").read_text())
    async with authority() as server:
        gate = Gate(settings(http=example["http"], auth=example["auth"] | {"issuer": server.issuer}))
        for resource in (f"https://mcp.example.com{path}" for path in ("/mcp", "/sse", "")):
            assert await verdict(gate, server.token(aud=resource, scope="mcp")) == "alice"


async def test_the_audience_defaults_to_the_public_url_and_one_of_them_is_required():
    async with authority() as server:
        auth = {"mode": "jwt", "issuer": server.issuer}
        gate = Gate(settings(auth=auth, http={"public_url": "https://mcp.example.com"}))
        assert await verdict(gate, server.token()) == "alice"
        assert await verdict(gate, server.token(aud="https://mcp.example.com/other")) == 401
        with pytest.raises(CannotRun, match=r"auth\.audience or http\.public_url"):
            Gate(settings(auth=auth))
