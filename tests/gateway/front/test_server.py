import asyncio
import gzip
import json
import random
import ssl

import aiohttp
import pytest
from aiohttp import web

from gateway.front.entrance import Entrance, fixed_entrance
from gateway.front.server import Front, serve_admin, warn_if_exposed
from gateway.settings.models import Address, CannotRun
from tests.gateway.front.authority import serving
from tests.gateway.front.harness import ENVELOPE, bearer, certificate, fetch, running, settings
from tests.support.browser import page
from tests.support.scripted import text

DISCOVER = {"jsonrpc": "2.0", "id": 1, "method": "server/discover", "params": {"_meta": ENVELOPE}}
BODY = json.dumps(DISCOVER).encode()
HEADERS = {
    "Content-Type": "application/json",
    "MCP-Protocol-Version": "2026-07-28",
    "Mcp-Method": "server/discover",
}
HEAD = "".join(
    f"{line}\r\n" for line in ["POST /mcp HTTP/1.1", "Host: localhost", *map(": ".join, HEADERS.items())]
)
ORIGIN = {"Origin": "http://localhost:6274"}


async def hello(request):
    return web.Response(text=f"hello {request.match_info.get('name')}", content_type="text/html")


async def converse(address, *requests):
    """The status line and body of the answer to each, all on one connection."""
    reader, writer = await asyncio.open_connection(*address)
    answers = []
    for request in requests:
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        length = int((head.lower().partition("content-length:")[2] or "0").split()[0])
        answers.append((int(head.split()[1]), await reader.readexactly(length)))
    writer.close()
    return answers


async def test_a_trailing_slash_is_served_and_other_verbs_and_paths_say_what_works():
    async with running() as it:
        assert (await fetch(it.url + "/", "POST", data=BODY, headers=HEADERS)).status == 200
        for verb in ("GET", "DELETE"):
            response = await fetch(it.url, verb)
            assert (response.status, response.headers["Allow"]) == (405, "POST, OPTIONS")
        response = await fetch(it.root, "POST")
        assert response.status == 404
        assert "/mcp" in await response.text()


@pytest.mark.parametrize("origin", ["", "Origin: http://localhost\r\n"], ids=["shortcut", "router"])
async def test_odd_paths_mean_the_same_with_and_without_the_router(origin):
    expected = {"/mcp?a=b": 200, "/%6dcp": 200, "http://localhost/mcp": 200, "/mcp%2F": 404, "/%2Fmcp": 404}
    expected |= {"/%256dcp": 404, "/MCP": 404, "/mcp;a": 404, "/mcp%ff": 404}
    rest = f"{origin}Content-Length: {len(BODY)}\r\n\r\n".encode() + BODY
    async with running() as it:
        answers = await converse(it.address, *(HEAD.replace("/mcp", p).encode() + rest for p in expected))
        assert (await fetch(it.url, "HEAD", headers=ORIGIN if origin else {})).status == 405
    assert [status for status, _ in answers] == list(expected.values())


async def test_probes_need_no_allowed_host_and_a_problem_fails_readiness_only():
    async with running() as it:
        probe = {"Host": "kubelet.internal"}
        assert (await fetch(it.root + "/readyz", headers=probe)).status == 200
        it.front.readiness_checks += [lambda: None, lambda: "draining"]
        response = await fetch(it.root + "/readyz", headers=probe)
        assert (response.status, await response.text()) == (503, "draining\n")
        assert (await fetch(it.root + "/healthz", headers=probe)).status == 200


async def test_a_foreign_host_or_origin_never_reaches_the_server():
    async with running() as it:
        for headers in ({"Host": "example.com"}, {"Origin": "https://example.com"}):
            reply = await it.client.ask(headers=headers)
            assert reply.status == 403
            assert "Access-Control-Allow-Origin" not in reply.headers
        assert it.server.exchanges == []


async def test_pages_and_the_admin_listener_check_the_host():
    routes = [web.get("/pages/{name}", hello)]
    admin = await serve_admin(Address("127.0.0.1", 0), routes, fixed_entrance(settings()))
    async with running(pages=routes) as it:
        for root in (it.root, admin.url):
            assert await (await fetch(root + "/pages/ada")).text() == "hello ada"
            assert (await fetch(root + "/pages/ada", headers={"Host": "example.com"})).status == 403
    await admin.close()


async def test_a_browser_on_another_origin_can_read_a_challenge_and_a_stream(monkeypatch):
    monkeypatch.setenv("ALICE", "secret")
    script = """async ([url, headers, body]) => {
        const response = await fetch(url, {method: "POST", headers, body});
        return [response.status, response.headers.get("WWW-Authenticate"), await response.text()];
    }"""

    async def discover(exchange):
        await exchange.log("working")
        exchange.result(text("done"))

    async with (
        running(auth={"mode": "tokens", "tokens_env": {"alice": "ALICE"}}) as it,
        serving(web.get("/", hello)) as site,
        page() as tab,
    ):
        it.server.answers["server/discover"] = discover
        await tab.goto(site)
        refused = await tab.evaluate(script, [it.url, HEADERS, BODY.decode()])
        headers = HEADERS | bearer("secret") | {"Mcp-Param-Region": "north"}
        status, _, stream = await tab.evaluate(script, [it.url, headers, BODY.decode()])
    assert refused[:2] == [401, 'Bearer realm="eragate"']
    assert (status, stream.count("event: message")) == (200, 2)


async def test_errors_carry_cors_headers_and_expose_the_session_id():
    async with running() as it:
        reply = await it.client.post(b"{", ORIGIN)
        assert (reply.status, (await reply.error())["code"]) == (400, -32700)
        assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN["Origin"]
        assert "Mcp-Session-Id" in reply.headers["Access-Control-Expose-Headers"]


async def test_an_h2c_offer_is_ignored_in_both_framings():
    offer = (
        f"{HEAD}Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n".encode()
    )
    chunked = offer + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    sized = offer + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
    async with running() as it:
        answers = await converse(it.address, chunked, sized, chunked)
    assert [(status, "result" in json.loads(body)) for status, body in answers] == [(200, True)] * 3


async def test_a_long_token_passes_and_an_overlong_one_stays_out_of_the_log(caplog, monkeypatch):
    monkeypatch.setenv("ALICE", token := "secret" * 4000)
    async with running(auth={"mode": "tokens", "tokens_env": {"alice": "ALICE"}}) as it:
        assert (await it.client.ask(headers=bearer(token))).status == 200
        [(status, _)] = await converse(
            it.address, f"{HEAD}Authorization: Bearer {token * 2}\r\n\r\n".encode()
        )
    assert status == 400
    assert "Refused a malformed HTTP request (LineTooLong)" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("body", "headers", "status", "named"),
    [
        (gzip.compress(BODY, mtime=0), {"Content-Encoding": "gzip"}, 200, "result"),
        (b"\xef\xbb\xbf" + BODY, {"Content-Type": "Application/JSON; charset=UTF-8"}, 200, "result"),
        (gzip.compress(b" " * 10**6, mtime=0), {"Content-Encoding": "gzip"}, 413, "limits.message_bytes"),
        (b" " * 10**6, {}, 413, "limits.message_bytes"),
        (BODY, {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (BODY, {"Content-Encoding": "br"}, 415, "Content-Encoding"),
        (BODY, {"Content-Type": "text/plain"}, 415, "Content-Type"),
        (b"[" * 300 + b"]" * 300, {}, 400, "limits.nesting"),
    ],
    ids=["gzip", "bom", "inflates", "large", "not gzip", "brotli", "text", "deep"],
)
async def test_a_body_is_read_or_refused_with_the_cause(body, headers, status, named):
    async with running(limits={"message_bytes": 4096}) as it:
        reply = await it.client.post(body, HEADERS | headers)
        assert reply.status == status
        assert named in reply.body.decode()


@pytest.mark.usefixtures("steady_clock")
async def test_a_body_that_stops_arriving_is_refused():
    async with running(limits={"client_seconds": 0.1}) as it:
        [(status, body)] = await converse(it.address, f"{HEAD}Content-Length: 9\r\n\r\n{{".encode())
    assert status == 408
    assert b"limits.client_seconds" in body


async def test_a_port_in_use_is_a_clear_error():
    async with running() as it:
        with pytest.raises(CannotRun, match=f"{it.address}: the port is already in use.*--listen"):
            await Front(fixed_entrance(settings(listen=it.address))).start()


async def test_workers_share_a_port():
    async with running(workers=2) as it:
        second = Front(fixed_entrance(settings(listen=it.address, workers=2)))
        assert await second.start() == it.address
        await second.close()


async def test_closing_cuts_open_streams_and_cancels_their_calls():
    async with running() as it:
        reply = it.client.use()
        call = await it.server.next()
        await call.log("working")
        await reply.next()
        await it.front.close()
        await call.cancelled()


async def test_a_front_that_stops_accepting_finishes_its_calls_and_ends_their_connections():
    async with running() as it:
        reply = it.client.use()
        call = await it.server.next()
        await it.front.stop_accepting()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(*it.address)
        call.result(text("done"))
        await reply.result()
        assert reply.headers["Connection"] == "close"


async def test_tls_is_served_and_a_reload_takes_a_new_certificate(tmp_path):
    async def ready(authority):
        authority.configure_trust(context := ssl.create_default_context())
        return (await fetch(it.root + "/readyz", ssl=context)).status

    first, files = certificate(tmp_path)
    async with running(http=files) as it:
        assert it.root.startswith("https://")
        assert await ready(first) == 200
        second, _ = certificate(tmp_path)
        it.entrance = Entrance(settings(http=files), it.entrance)
        assert await ready(second) == 200
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await ready(first)
        with pytest.raises(CannotRun, match="needs a restart"):
            Entrance(settings(), it.entrance)


def test_unusable_tls_files_name_their_settings(tmp_path):
    _, files = certificate(tmp_path)
    for http in ({"tls_cert_file": tmp_path / "absent"}, *({key: file} for key, file in files.items())):
        with pytest.raises(CannotRun, match=r"http\.tls_cert_file"):
            Front(fixed_entrance(settings(http=http)))


@pytest.mark.parametrize(
    ("auth", "said"),
    [
        ({}, "anyone who connects gets in"),
        ({"mode": "tokens", "tokens_env": {"alice": "A", "bob": "B"}}, "only the tokens of alice, bob"),
        ({"mode": "jwt", "issuer": "https://login.example.com"}, "from https://login.example.com"),
    ],
)
def test_an_address_beyond_loopback_says_who_gets_in(auth, said, caplog):
    warn_if_exposed(Address("127.0.0.1", 8080), settings(auth=auth))
    assert caplog.text == ""
    warn_if_exposed(Address("0.0.0.0", 8080), settings(auth=auth))
    assert said in caplog.text
    assert "not encrypted" in caplog.text


def test_the_warning_says_when_strangers_would_use_the_gateways_own_credential(caplog):
    upstream = {"url": "http://127.0.0.1:9/mcp", "token_env": "TOKEN"}
    warn_if_exposed(Address("::", 8080), settings(upstreams={"new": upstream}, auth={"allow_anyone": True}))
    assert "anyone who connects gets in (auth.allow_anyone)" in caplog.text


async def test_no_header_value_causes_a_server_error(caplog):
    pieces = [
        b"",
        b" ",
        b"\t",
        b",",
        b";",
        b":",
        b"/",
        b'"',
        b"\\",
        b"*",
        b"[",
        b"]",
        b"%",
        b"\xff",
        b"\xc3\xa9",
    ]
    pieces += [
        b"\x01",
        b"\x7f",
        b"Bearer ",
        b"http://",
        b"localhost",
        b"::1",
        b"99999",
        b"=?base64?",
        b"?=",
        b"q=0",
    ]
    names = [
        "Host",
        "Origin",
        "Authorization",
        "Accept",
        "Content-Encoding",
        "Mcp-Param-X",
        "X-Forwarded-Host",
    ]
    names += ["X-Forwarded-Proto", "Access-Control-Request-Headers", "traceparent", *HEADERS]
    lines = ["POST /mcp", "POST /mcp", "OPTIONS /mcp", "GET /.well-known/oauth-protected-resource/mcp"]
    http = {"allowed_hosts": ["*"], "allowed_origins": ["*"], "trusted_proxies": ["127.0.0.1"]}
    draw = random.Random(1)
    async with running(http=http) as it:
        for _ in range(600):
            headers = {name: value.encode() for name, value in {"Host": "localhost", **HEADERS}.items()}
            headers[draw.choice(names)] = b"".join(draw.choices(pieces, k=draw.randint(1, 4)))
            head = b"".join(b"%b: %b\r\n" % (name.encode(), value) for name, value in headers.items())
            start = f"{draw.choice(lines)} HTTP/1.1\r\nContent-Length: {len(BODY)}\r\n".encode()
            [(status, _)] = await converse(it.address, start + head + b"\r\n" + BODY)
            assert status < 500, headers
    assert "Traceback" not in caplog.text
