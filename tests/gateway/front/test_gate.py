import asyncio

import pytest

from gateway.front.auth.gate import Gate
from gateway.front.entrance import fixed_entrance
from gateway.front.http import Refusal
from gateway.front.server import serve_admin
from gateway.settings.models import Address, CannotRun
from tests.gateway.front.harness import bearer, settings

PEER = "10.0.0.5"


async def refusal(gate, headers, peer=PEER):
    with pytest.raises(Refusal) as caught:
        await gate.admit(headers, peer)
    return caught.value


@pytest.mark.parametrize("host", ["localhost:8080", "LOCALHOST.", "127.0.0.1:1", "[::1]:8080", "10.1.2.3"])
async def test_loopback_names_and_literal_addresses_are_allowed_hosts(host):
    assert (await Gate(settings()).admit({"host": host}, PEER)).credential == ""


@pytest.mark.parametrize(
    "host",
    ["example.com", "localhost.example.com", "127.0.0.1.example.com", "a@localhost", "*.localhost", '"'],
)
async def test_another_host_is_refused_naming_the_setting(host):
    refused = await refusal(Gate(settings()), {"Host": host})
    assert refused.status == 403
    assert "http.allowed_hosts" in str(refused)


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("mcp.example.com", "MCP.example.com:8443", "mcpxexample.com"),
        (" https://MCP.example.com/mcp ", "mcp.example.com", "example.com"),
        ("mcp.example.com:443", "mcp.example.com", "other.example.com"),
        ("mcp.example.com:8443", "mcp.example.com:8443", "mcp.example.com:9"),
        ("*.example.com", "a.b.example.com", "example.com.example.org"),
        ("*", "anything", "not a host"),
    ],
)
async def test_allowed_hosts_are_read_as_people_write_them(entry, allowed, refused):
    gate = Gate(settings(http={"allowed_hosts": [entry]}))
    await gate.admit({"Host": allowed}, PEER)
    assert (await refusal(gate, {"Host": refused})).status == 403


@pytest.mark.parametrize(
    ("entries", "allowed", "refused"),
    [
        ([], "http://localhost:6274", "http://localhost.example.com"),
        ([], "https://[::1]", "null"),
        ([], "http://127.0.0.1:3000", "http://10.0.0.1"),
        (["https://App.example.com:443/"], "https://app.example.com", "http://app.example.com"),
        (["https://app.example.com"], "https://app.example.com", "https://app.example.com:8443"),
        (["https://*.example.com"], "https://a.example.com", "https://a.example.com.example.org"),
        (["vscode-file://vscode-app"], "vscode-file://vscode-app", "vscode-file://other"),
        (["null"], "null", "https://null"),
    ],
)
async def test_only_loopback_and_listed_origins_are_allowed(entries, allowed, refused):
    gate = Gate(settings(http={"allowed_origins": entries}))
    await gate.admit({"Origin": allowed}, PEER)
    assert "http.allowed_origins" in str(await refusal(gate, {"Origin": refused}))


@pytest.mark.parametrize("url", ["https://mcp.example.com/x", "https://MCP.example.com:443/x/mcp/"])
async def test_the_public_url_is_an_allowed_host_and_origin_and_the_base_of_links(url):
    gate = Gate(settings(http={"public_url": url}))
    await gate.admit({"Host": "mcp.example.com", "Origin": "https://mcp.example.com"}, PEER)
    assert gate.sites.base_url({"Host": "localhost"}, PEER) == "https://mcp.example.com/x"


async def test_forwarded_headers_count_only_from_a_trusted_proxy():
    gate = Gate(settings(http={"allowed_hosts": ["mcp.example.com"], "trusted_proxies": ["10.0.0.0/24"]}))
    headers = {
        "Host": "gateway.internal",
        "X-Forwarded-Host": "mcp.example.com",
        "X-Forwarded-Proto": "https",
    }
    await gate.admit(headers, "::ffff:10.0.0.5")
    assert gate.sites.base_url(headers, PEER) == "https://mcp.example.com"
    assert "gateway.internal" in str(await refusal(gate, headers, "10.0.1.5"))
    assert gate.sites.base_url(headers | {"Host": "localhost"}, "10.0.1.5") == "http://localhost"


@pytest.mark.parametrize(
    "http", [{"allowed_hosts": ["a b"]}, {"allowed_origins": ["example.com"]}, {"trusted_proxies": ["nginx"]}]
)
def test_a_mistaken_entry_names_its_setting(http):
    with pytest.raises(CannotRun, match=f"http.{next(iter(http))}"):
        Gate(settings(http=http))


async def test_spellings_of_one_token_are_one_credential():
    gate = Gate(settings())
    clean = await gate.identify(bearer("abc"))
    for spelling in ("bearer abc", "BEARER   abc ", " Bearer\tabc"):
        caller = await gate.identify({"authorization": spelling})
        assert (caller.authorization, caller.credential) == ("Bearer abc", clean.credential)
    assert (await gate.identify(bearer("ABC"))).credential != clean.credential
    assert clean.principal is None


@pytest.mark.parametrize("empty", ["", "Bearer", "Bearer "])
async def test_an_empty_authorization_is_anonymous(empty):
    caller = await Gate(settings()).identify({"Authorization": empty})
    assert (caller.authorization, caller.credential) == (None, "")


async def test_an_authorization_that_is_not_text_is_a_bad_request():
    assert (await refusal(Gate(settings()), bearer("a\udcffb"))).status == 400


async def test_the_admin_listener_refuses_an_expect_header_that_is_not_text():
    admin = await serve_admin(Address("127.0.0.1", 0), [], fixed_entrance(settings()))
    reader, writer = await asyncio.open_connection(*admin.address)
    writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\nExpect: \xff\r\n\r\n")
    status = await reader.readline()
    writer.close()
    await admin.close()
    assert status.startswith(b"HTTP/1.1 417")


async def test_forwarded_headers_are_part_of_the_credential_but_trace_context_is_not():
    upstream = {"url": "http://127.0.0.1:9/mcp", "forward_headers": ["X-Api-Key", "traceparent"]}
    gate = Gate(settings(upstreams={"new": upstream}))
    one, same, other = [
        (await gate.identify(headers)).credential
        for headers in (
            {"X-Api-Key": "1"},
            {"x-api-key": "1 ", "traceparent": "t", "X": "y"},
            {"X-Api-Key": "2"},
        )
    ]
    assert "" != one == same != other


async def test_tokens_name_their_principals_however_they_were_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("ALICE", "Bearer alice-secret")
    (tmp_path / "bob").write_bytes(b"\xef\xbb\xbfbob-secret\r\n")
    auth = {"mode": "tokens", "tokens_env": {"alice": "ALICE"}, "tokens_file": {"bob": tmp_path / "bob"}}
    gate = Gate(settings(auth=auth))
    assert (await gate.admit(bearer("alice-secret"), PEER)).principal == "alice"
    assert (await gate.admit({"authorization": "bearer bob-secret"}, PEER)).principal == "bob"
    missing, wrong = await refusal(gate, {}), await refusal(gate, bearer("guess"))
    assert (missing.status, missing.headers["WWW-Authenticate"]) == (401, 'Bearer realm="eragate"')
    assert wrong.status == 401
    assert 'error="invalid_token"' in wrong.headers["WWW-Authenticate"]
    assert (await refusal(gate, {"Authorization": "alice-secret"})).status == 401


def test_two_principals_cannot_share_a_token(monkeypatch):
    monkeypatch.setenv("SHARED", "secret")
    with pytest.raises(CannotRun, match="alice and bob"):
        Gate(settings(auth={"mode": "tokens", "tokens_env": {"alice": "SHARED", "bob": "SHARED"}}))


async def test_a_token_file_is_read_when_its_gate_is_built(tmp_path):
    (file := tmp_path / "alice").write_text("old")
    chosen = settings(auth={"mode": "tokens", "tokens_file": {"alice": file}})
    gate = Gate(chosen)
    file.unlink()
    with pytest.raises(CannotRun):
        Gate(chosen)
    assert (await gate.identify(bearer("old"))).principal == "alice"
    file.write_text("new")
    gate = Gate(chosen)
    assert (await gate.identify(bearer("new"))).principal == "alice"
    assert (await refusal(gate, bearer("old"))).status == 401
