import pytest
from aiohttp import web

from gateway.front.auth.discovery import open_discovery
from gateway.front.auth.documents import RESOURCE_METADATA, SERVER_METADATA
from gateway.settings.models import Settings
from tests.gateway.front.authority import AUDIENCE, authority, serving
from tests.gateway.front.harness import fetch, running

LOGIN = "https://login.example.com/tenant"
METADATA = {
    "resource": "http://server.internal/mcp",
    "authorization_servers": [LOGIN],
    "scopes_supported": ["a"],
}


def document(path, content, seen=None):
    async def serve(request):
        if seen is not None:
            seen.append(request.headers)
        return web.json_response(content)

    return web.get(path, serve)


def challenging(header, status=401):
    async def serve(request):
        return web.Response(status=status, headers={"WWW-Authenticate": header} if header else None)

    return web.post("/api/mcp", serve)


async def read(url):
    response = await fetch(url)
    assert response.status == 200
    return await response.json()


@pytest.mark.parametrize(
    ("status", "sent", "relayed"),
    [
        (401, 'Bearer resource_metadata="http://server.internal/m"', 'Bearer resource_metadata="{}"'),
        (401, "Bearer Resource_Metadata=http://server.internal/m, a=b", 'Bearer resource_metadata="{}", a=b'),
        (
            403,
            'Bearer error_description="no resource_metadata=x", resource_metadata="/m", scope="a b"',
            'Bearer error_description="no resource_metadata=x", resource_metadata="{}", scope="a b"',
        ),
        (401, 'Basic realm="x"', 'Basic realm="x"'),
        (401, None, "Bearer"),
    ],
)
async def test_a_challenge_is_relayed_whole_with_metadata_on_the_gateway(status, sent, relayed):
    async with serving(challenging(sent, status)) as origin, running(origin + "/api/mcp") as it:
        reply = await it.client.ask()
        assert reply.status == status
        assert reply.headers["WWW-Authenticate"] == relayed.format(f"{it.root}{RESOURCE_METADATA}/mcp")
        assert [report.outcome for report in it.reports] == ["denied"]


@pytest.mark.parametrize("place", [RESOURCE_METADATA + "/api/mcp", RESOURCE_METADATA])
async def test_the_servers_metadata_is_served_in_both_forms_for_the_gateways_url(place, caplog):
    seen = []
    async with serving(document(place, METADATA, seen)) as origin, running(origin + "/api/mcp") as it:
        await fetch(it.root + RESOURCE_METADATA, headers={"Authorization": "Bearer secret"})
        assert await read(f"{it.root}{RESOURCE_METADATA}/mcp") == METADATA | {"resource": it.url}
        assert await read(it.root + RESOURCE_METADATA) == METADATA | {"resource": it.root}
        assert (await fetch(f"{it.root}{RESOURCE_METADATA}/other")).status == 404
    assert len(seen) == 1
    assert "Authorization" not in seen[0]
    assert caplog.text.count("it must accept those") == 1


async def test_metadata_that_names_the_public_url_is_served_as_it_is(caplog):
    metadata = METADATA | {"resource": "https://example.com/x/mcp", "signed_metadata": "s"}
    async with (
        serving(document(RESOURCE_METADATA, metadata)) as origin,
        running(origin + "/api/mcp", http={"public_url": "https://example.com/x"}) as it,
    ):
        assert await read(f"{it.root}{RESOURCE_METADATA}/mcp") == metadata
        assert await read(f"{it.root}{RESOURCE_METADATA}/x/mcp") == metadata
    assert "must accept" not in caplog.text


async def test_an_advertised_path_is_read_from_the_servers_own_origin_only():
    elsewhere = []
    async with (
        serving(document("/meta", METADATA | {"scopes_supported": ["wrong"]}, elsewhere)) as other,
        serving(
            challenging(f'Bearer resource_metadata="{other}/meta"'), document("/meta", METADATA)
        ) as origin,
        running(origin + "/api/mcp") as it,
    ):
        assert (await fetch(f"{it.root}{RESOURCE_METADATA}/mcp")).status == 404
        await it.client.ask()
        assert await read(f"{it.root}{RESOURCE_METADATA}/mcp") == METADATA | {"resource": it.url}
    assert elsewhere == []


async def test_a_redirect_from_the_server_is_not_followed():
    elsewhere = []
    async with serving(document("/meta", METADATA, elsewhere)) as other:

        async def redirect(request):
            raise web.HTTPFound(other + "/meta")

        async with serving(web.get(RESOURCE_METADATA, redirect)) as origin, running(origin + "/mcp") as it:
            assert (await fetch(it.root + RESOURCE_METADATA)).status == 404
    assert elsewhere == []


async def test_a_server_that_is_its_own_authorization_server_is_found_in_either_way():
    async with authority() as server, running(server.issuer + "/mcp") as it:
        assert await read(it.root + SERVER_METADATA) == await read(server.issuer + SERVER_METADATA)
        metadata = await read(f"{it.root}{RESOURCE_METADATA}/mcp")
        assert metadata == {"resource": it.url, "authorization_servers": [server.issuer]}


async def test_a_2025_03_26_client_is_sent_on_to_a_separate_authorization_server():
    async with serving(document(RESOURCE_METADATA, METADATA)) as origin, running(origin + "/mcp") as it:
        response = await fetch(it.root + SERVER_METADATA)
    assert response.status == 307
    assert response.headers["Location"] == f"https://login.example.com{SERVER_METADATA}/tenant"


async def test_a_server_that_is_down_does_not_look_like_one_without_oauth():
    async with running() as it:
        await it.server.stop()
        assert (await fetch(it.root + RESOURCE_METADATA)).status == 502


async def test_in_jwt_mode_the_challenge_leads_to_the_issuer():
    async with authority() as server:
        auth = {"mode": "jwt", "issuer": server.issuer + "/", "audience": AUDIENCE, "scopes": ["mcp"]}
        async with running(auth=auth) as it:
            reply, location = await it.client.ask(), f"{it.root}{RESOURCE_METADATA}/mcp"
            assert reply.status == 401
            assert reply.headers["WWW-Authenticate"].endswith(f'scope="mcp", resource_metadata="{location}"')
            assert await read(location) == {
                "resource": it.url,
                "authorization_servers": [server.issuer],
                "bearer_methods_supported": ["header"],
                "scopes_supported": ["mcp"],
            }
            assert (await read(it.root + SERVER_METADATA))["issuer"] == server.issuer
            from_a_page = await fetch(location, headers={"Origin": "https://example.com"})
            assert from_a_page.headers["Access-Control-Allow-Origin"] == "*"


async def test_in_tokens_mode_there_is_no_metadata(monkeypatch):
    monkeypatch.setenv("ALICE", "secret")
    async with running(auth={"mode": "tokens", "tokens_env": {"alice": "ALICE"}}) as it:
        assert (await it.client.ask()).headers["WWW-Authenticate"] == 'Bearer realm="eragate"'
        for path in (RESOURCE_METADATA, SERVER_METADATA):
            assert (await fetch(it.root + path)).status == 404


@pytest.mark.parametrize("place", [f"/api{RESOURCE_METADATA}", f"/api{RESOURCE_METADATA}/mcp"])
async def test_a_server_behind_aws_api_gateway_leads_clients_to_its_issuer(place):
    async def refuse(request):
        # The server does not know that its paths are under a stage.
        challenge = f'Bearer scope="a", resource_metadata="{origin}{RESOURCE_METADATA}"'
        return web.Response(status=401, headers={"x-amzn-Remapped-WWW-Authenticate": challenge})

    async def unknown_path(request):
        return web.json_response({"message": "Forbidden"}, status=403)

    routes = web.post("/api/mcp", refuse), document(place, METADATA), web.get("/{any:.*}", unknown_path)
    async with serving(*routes) as origin, running(origin + "/api/mcp") as it:
        reply, location = await it.client.ask(), f"{it.root}{RESOURCE_METADATA}/mcp"
        assert reply.headers["WWW-Authenticate"] == f'Bearer scope="a", resource_metadata="{location}"'
        assert await read(location) == METADATA | {"resource": it.url}


@pytest.mark.parametrize(("headers", "status"), [({"X-Access": "let-me-in"}, 200), ({}, 404)])
async def test_an_access_proxy_gets_the_upstreams_headers_or_its_403_is_logged(headers, status, caplog):
    async def guarded(request):
        assert "Authorization" not in request.headers
        return web.json_response(METADATA, status=200 if "X-Access" in request.headers else 403)

    async with serving(web.get(RESOURCE_METADATA, guarded)) as origin:
        upstream = {"url": f"{origin}/mcp", "headers": headers | {"Authorization": "Bearer own"}}
        discovery = open_discovery(Settings(upstreams={"new": upstream}), None)
        response = await discovery.resource_metadata("http://gateway.test/mcp")
    assert (response.status if response is not None else 404) == status
    assert ("HTTP 403" in caplog.text) == (status == 404)
