import pytest
from msgspec.structs import replace

from gateway.protocol.headers import decode_value
from gateway.settings.models import CannotRun
from gateway.upstream.seam import Challenge, NotSent
from tests.gateway.upstream.calls import ALICE, ANYONE, sending, start

PRINCIPAL = "X-Eragate-Principal"
OWN = {"token_env": "OWN_TOKEN"}


@pytest.fixture(autouse=True)
def own_token(monkeypatch):
    monkeypatch.setenv("OWN_TOKEN", "own\n")


@pytest.mark.parametrize(
    ("verified", "settings", "authorization", "principal"),
    [
        (False, {}, "Bearer a", None),
        (False, OWN, "Bearer own", None),
        (False, {"headers": {"authorization": "Basic eA=="}}, "Basic eA==", None),
        (False, {"identity": "shared"}, None, None),
        (True, {}, None, "alice"),
        (True, OWN, "Bearer own", "alice"),
        (True, {"identity": "caller", **OWN}, "Bearer a", None),
        (True, {"identity": "shared", **OWN}, "Bearer own", None),
    ],
)
async def test_identity_says_what_a_server_learns(
    server, connect, verified, settings, authorization, principal
):
    caller = replace(ALICE, headers=sending(X_Eragate_Principal="root").headers)
    await start(connect(verified=verified, **settings), "tools/list", caller=caller)
    headers = server.exchanges[0].headers
    assert headers.getall("Authorization", [None]) == [authorization]
    assert headers.getall(PRINCIPAL, [None]) == [principal]


@pytest.mark.parametrize("name", ["zoë", " alice", "a\r\nX-Admin: 1", "=?base64?cm9vdA==?="])
async def test_any_principal_arrives_as_itself(server, connect, name):
    await start(connect(verified=True), "tools/list", caller=replace(ALICE, principal=name))
    assert decode_value(server.exchanges[0].headers[PRINCIPAL]) == name


async def test_only_listed_end_to_end_headers_are_forwarded(server, connect):
    caller = sending(x_tenant="t", X_Other="o", X_Hop="h", Connection="close, x-hop", Mcp_Session_Id="s")
    await start(connect(forward_headers=("X-Tenant", "X-Hop")), "tools/list", caller=caller)
    headers = server.exchanges[0].headers
    assert headers["X-Tenant"] == "t"
    assert [name for name in ("X-Other", "X-Hop", "Mcp-Session-Id") if name in headers] == []


@pytest.mark.parametrize(
    "name",
    ["x_eragate_principal", "Mcp-Session-Id", "Transfer-Encoding", "Host", "Authorization", "x-api-key"],
)
async def test_the_allow_list_cannot_name_what_the_gateway_answers_for(connect, name):
    with pytest.raises(CannotRun, match=f"forward_headers.*{name}"):
        connect(forward_headers=(name,), headers_env={"X-Api-Key": "OWN_TOKEN"})


@pytest.mark.parametrize("headers", [{"Content-Length": "1"}, {"X-Note": "a\nb"}])
async def test_an_unusable_header_in_the_settings_is_named(connect, headers):
    with pytest.raises(CannotRun, match=next(iter(headers))):
        connect(headers=headers)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(("verified", "settings"), [(False, {}), (True, {"identity": "caller"})])
async def test_a_refusal_of_the_callers_token_is_a_challenge(server, connect, status, verified, settings):
    header = 'Bearer error="insufficient_scope", scope="notes:write"'
    server.answers["tools/list"] = lambda e: e.http(status, headers={"WWW-Authenticate": header})
    with pytest.raises(Challenge) as raised:
        await start(connect(verified=verified, **settings), "tools/list", caller=ALICE)
    assert (raised.value.status, raised.value.header) == (status, header)


@pytest.mark.parametrize(
    ("verified", "caller", "fault", "words"),
    [
        (False, ALICE, Challenge, "refused the caller's credentials"),
        (False, ANYONE, Challenge, "the caller sent no token"),
        (True, ALICE, NotSent, "the gateway sent no token"),
    ],
)
async def test_a_missing_token_is_told_from_a_refused_one(server, connect, verified, caller, fault, words):
    server.answers["tools/list"] = lambda exchange: exchange.http(401)
    with pytest.raises(fault, match=words):
        await start(connect(verified=verified), "tools/list", caller=caller)


@pytest.mark.parametrize(
    ("verified", "settings", "caller"),
    [(True, OWN, ALICE), (False, OWN, ALICE), (False, {"headers_env": {"X-Api-Key": "OWN_TOKEN"}}, ANYONE)],
)
async def test_a_refusal_of_the_gateways_secret_is_no_challenge(server, connect, verified, settings, caller):
    server.answers["tools/list"] = lambda exchange: exchange.http(401)
    with pytest.raises(NotSent, match="gateway's own credentials"):
        await start(connect(verified=verified, **settings), "tools/list", caller=caller)
