import asyncio
import json
import socket
import ssl
import time
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gateway.protocol.envelope import LISTEN, PROTOCOL_VERSION
from gateway.settings.models import CannotRun
from gateway.telemetry.causes import ADVICE
from gateway.upstream.seam import NotSent, OutcomeUnknown
from gateway.upstream.wire import SilenceLimit
from tests.gateway.upstream.calls import Heard, plain, sending, start, until

CALL = "tools/call", {"name": "echo"}
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
OTHER_PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def answer(exchange, **result):
    return json.dumps({"jsonrpc": "2.0", "id": exchange.id, "result": result}, ensure_ascii=False)


async def test_a_request_is_valid_and_mirrored_in_its_headers(server, connect):
    call = start(connect(), "tools/call", {"name": "größe"}, param_headers={"Mcp-Param-Region": "eu"})
    exchange = await server.next()
    exchange.result(content=[], structuredContent={"n": 2**53 + 1})
    response = await call
    assert (response.status, plain(response.result)["structuredContent"]) == (200, {"n": 2**53 + 1})
    assert exchange.headers["Mcp-Name"] == "=?base64?Z3LDtsOfZQ==?="
    assert exchange.headers["Mcp-Param-Region"] == "eu"
    assert exchange.headers["Accept"] == "application/json, text/event-stream"
    server.validate()


async def test_the_version_header_follows_the_envelope(server, connect):
    await start(connect(), "tools/list", meta={PROTOCOL_VERSION: "2027-01-01"})
    assert server.exchanges[0].headers["MCP-Protocol-Version"] == "2027-01-01"


async def test_a_method_cannot_add_a_header(server, connect):
    call = start(connect(), "a\r\nX-Added: 1")
    exchange = await server.next()
    exchange.error(-32601, status=404)
    assert (await call).error.code == -32601
    assert "X-Added" not in exchange.headers


async def test_a_name_that_is_no_string_is_refused_unsent(server, connect):
    response = await start(connect(), "tools/call", {"name": 7})
    assert (response.error.code, server.exchanges) == (-32602, [])


@pytest.mark.parametrize("status", [200, 400, 404, 500])
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_error_is_read_whatever_its_status_and_id(server, connect, status, streamed):
    call = start(connect(), *CALL)
    body = '{"jsonrpc":"2.0","id":null,"error":{"code":-32021,"message":"no","data":[1]}}'
    kind = "Text/Event-Stream; charset=utf-8" if streamed else "application/json; charset=utf-8"
    body = f"data: {body}\n\n" if streamed else body
    (await server.next()).http(status, "\ufeff" + body, content_type=kind)
    response = await call
    assert (response.status, response.error.code, plain(response.error.data)) == (status, -32021, [1])


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        (502, "<h1>secret</h1>", OutcomeUnknown),
        (404, "secret", NotSent),
        (202, "", OutcomeUnknown),
        (204, "", OutcomeUnknown),
        (200, '{"secret": true}', OutcomeUnknown),
        (200, '{"jsonrpc":"2.0","id":"secret","result":{}}', OutcomeUnknown),
    ],
)
async def test_a_body_that_is_no_answer_is_a_fault_that_does_not_quote_it(
    server, connect, status, body, fault
):
    call = start(connect(), *CALL)
    (await server.next()).http(status, body)
    with pytest.raises(fault, match=f"HTTP {status}") as raised:
        await call
    assert "secret" not in str(raised.value)


async def test_retry_after_is_read_as_seconds_or_a_date_up_to_an_hour(server, connect):
    delays = []
    for value in ("7", formatdate(time.time() + 1000, usegmt=True), "soon", "9" * 400):
        call = start(connect(), *CALL)
        (await server.next()).http(429, headers={"Retry-After": value})
        with pytest.raises(NotSent) as raised:
            await call
        delays.append(raised.value.retry_after)
    assert delays == [7, pytest.approx(1000, abs=60), None, 3600]


async def test_a_server_that_refuses_the_host_is_pointed_to_its_allowed_hosts(server, connect):
    server.answers["tools/call"] = lambda it: it.http(421, "Invalid Host header", content_type="text/plain")
    with pytest.raises(NotSent, match=r"HTTP 421 .*the server's own allowed hosts") as raised:
        await start(connect(), *CALL)
    assert ADVICE[raised.value.cause.remedy].section == "a-host-or-origin-is-refused"


async def test_a_wrong_path_says_what_the_usual_one_is(server, connect):
    with pytest.raises(NotSent, match=r"HTTP 404 .*check the path of its URL, which is usually /mcp"):
        await start(connect(url=server.url.removesuffix("mcp")), *CALL)


@pytest.mark.parametrize(
    ("status", "location"),
    [
        (301, "/mcp"),
        (302, "/mcp"),
        (307, "http://localhost:{port}/mcp"),
        (308, "https://127.0.0.1:{port}/mcp"),
        (307, "//user:word@127.0.0.1:{port}/mcp"),
        (307, "http://[broken"),
    ],
)
async def test_a_redirect_that_changes_the_method_or_origin_is_not_followed(
    server, connect, status, location
):
    call = start(connect(), *CALL)
    (await server.next()).http(status, headers={"Location": location.format(port=server.port)})
    with pytest.raises(NotSent, match="redirect"):
        await call
    assert len(server.exchanges) == 1


@pytest.fixture
async def moving(connect):
    """An upstream whose server treats each path as `routes` says: a status, and where it points."""
    routes, visits = {}, []

    async def serve(request):
        visits.append(request.path)
        status, location = routes.get(request.path, (404, ""))
        if status != 200:
            return web.Response(status=status, headers={"Location": location})
        assert request.headers["X-Key"] == "k"
        return web.json_response({"jsonrpc": "2.0", "id": (await request.json())["id"], "result": {}})

    async with RawTestServer(serve) as server:
        yield connect(url=str(server.make_url("/mcp")), headers={"X-Key": "k"}), routes, visits


@pytest.mark.parametrize(
    ("status", "target", "second_call"),
    [(307, "/mcp/", ["/mcp/"]), (308, "/v2", ["/v2"]), (307, "/alice", ["/mcp", "/alice"])],
)
async def test_a_redirect_within_the_origin_is_followed_and_a_lasting_one_remembered(
    moving, status, target, second_call
):
    upstream, routes, visits = moving
    routes |= {"/mcp": (status, target), target: (200, "")}
    for _ in range(2):
        assert (await start(upstream, *CALL)).result == {}
    assert visits == ["/mcp", target, *second_call]


async def test_a_remembered_redirect_is_forgotten_once_it_leads_nowhere(moving):
    upstream, routes, _ = moving
    routes |= {"/mcp": (308, "/v2"), "/v2": (200, "")}
    await start(upstream, *CALL)
    routes |= {"/mcp": (200, ""), "/v2": (404, "")}
    with pytest.raises(NotSent, match="404"):
        await start(upstream, *CALL)
    assert (await start(upstream, *CALL)).result == {}


async def test_a_circle_of_redirects_ends(moving):
    upstream, routes, visits = moving
    routes |= {"/mcp": (307, "/mcp/"), "/mcp/": (307, "/mcp")}
    with pytest.raises(NotSent, match="redirect"):
        await start(upstream, *CALL)
    assert len(visits) == 4


async def test_cookies_are_not_kept(server, connect):
    server.answers["tools/call"] = lambda e: e.http(200, answer(e), {"Set-Cookie": "user=alice"})
    upstream = connect(url=f"http://localhost:{server.port}/mcp")
    await start(upstream, *CALL)
    await start(upstream, *CALL)
    assert "Cookie" not in server.exchanges[1].headers


async def test_progress_has_a_unique_token_on_the_wire_and_its_own_on_return(server, connect):
    upstream, heard = connect(), Heard()
    calls = [start(upstream, *CALL, meta={"progressToken": "1"}, notify=heard.notify) for _ in range(2)]
    first, second = await server.next(), await server.next()
    assert first.meta["progressToken"] != second.meta["progressToken"]
    await first.progress(3)
    first.result()
    second.result()
    await asyncio.gather(*calls)
    assert heard == [("notifications/progress", {"progressToken": "1", "progress": 3})]


async def test_noise_in_a_stream_is_skipped(server, connect):
    heard = Heard()
    call = start(connect(), *CALL, notify=heard.notify)
    exchange = await server.next()
    await exchange.write(b": hi\r\n\r\nid: 1\ndata:\n\nevent: ping\ndata: 1\n\ndata: [DONE]\n\n")
    await exchange.write(b'data: {"jsonrpc":"2.0","id":1,"method":"ping"}\n\n')
    for byte in f"data: {answer(exchange, text='é')}\r\n\r\n".encode():
        await exchange.write(bytes([byte]))
    assert (plain((await call).result), heard) == ({"text": "é"}, [])


@pytest.mark.parametrize("ending", ["end", "drop"])
async def test_a_stream_that_ends_early_has_an_unknown_outcome(server, connect, ending):
    heard = Heard()
    call = start(connect(), *CALL, notify=heard.notify)
    exchange = await server.next()
    await exchange.log("working")
    await heard.reaches(1)
    getattr(exchange, ending)()
    with pytest.raises(OutcomeUnknown):
        await call


@pytest.mark.parametrize("streamed", [False, True])
async def test_large_answers_pass_up_to_the_limit(server, connect, streamed):
    async def reply(exchange):
        if streamed:
            await exchange.write()
        exchange.result(text="x" * 5_000_000)

    server.answers["tools/call"] = reply
    assert len((await start(connect(), *CALL)).result["text"]) == 5_000_002
    with pytest.raises(OutcomeUnknown, match=r"limits\.message_bytes \(1000000\)"):
        await start(connect({"message_bytes": 1_000_000}), *CALL)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_hangs_up(server, connect, streamed):
    heard = Heard()
    call = start(connect(), *CALL, notify=heard.notify)
    exchange = await server.next()
    if streamed:
        await exchange.log("working")
        await heard.reaches(1)
    call.cancel()
    await exchange.cancelled()
    assert call.cancelled()


async def test_the_answer_comes_before_the_stream_ends_and_its_connection_is_used_again(server, connect):
    upstream = connect()
    call = start(upstream, *CALL)
    first = await server.next()
    socket_used = first._request.transport
    await first.write(f"data: {answer(first)}\n\n".encode())
    await call
    first.end()
    await until(lambda: upstream.connection._session.connector._conns, "the connection to be pooled")
    call = start(upstream, *CALL)
    second = await server.next()
    assert second._request.transport is socket_used
    await second.write(f"data: {answer(second)}\n\n".encode())
    await call
    await second.cancelled()


@pytest.mark.usefixtures("steady_clock")
async def test_silence_ends_a_call_but_not_an_acknowledged_listen_or_a_slow_client(server, connect):
    upstream, heard, caught_up = connect({"server_seconds": 0.5}), Heard(), asyncio.Event()
    server.answers[LISTEN] = lambda exchange: exchange.acknowledge()
    server.answers["slow/client"] = lambda exchange: exchange.log("one")
    listen = start(upstream, LISTEN, {"notifications": {}}, notify=heard.notify)
    slow = start(upstream, "slow/client", notify=lambda notification: caught_up.wait())
    await heard.reaches(1)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match=r"limits\.server_seconds"):
            await start(upstream, *CALL)
    caught_up.set()
    server.received("slow/client")[0].result()
    await server.received(LISTEN)[0].notify("notifications/cancelled", requestId=1)
    assert [(await task).error for task in (listen, slow)] == [None, None]


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.usefixtures("steady_clock")
async def test_silence_hangs_up_and_neither_hides_a_cancellation_nor_leaves_one(
    server, connect, is_cancelled, monkeypatch
):
    limits = []

    def noted(seconds):
        limits.append(SilenceLimit(seconds))
        return limits[-1]

    monkeypatch.setattr("gateway.upstream.http.SilenceLimit", noted)
    upstream = connect({"server_seconds": 0.2})
    call = start(upstream, *CALL)
    exchange = await server.next()
    if is_cancelled:
        limits[0]._timeout.reschedule(0)
        asyncio.get_running_loop().call_soon(call.cancel)
    await asyncio.wait([call])
    await exchange.cancelled()
    assert call.cancelled() if is_cancelled else isinstance(call.exception(), OutcomeUnknown)
    assert call.cancelling() == is_cancelled


async def test_a_server_that_is_down_was_sent_nothing(server, connect):
    await server.stop()
    with pytest.raises(NotSent, match=f"{server.port}: Connection refused") as raised:
        await start(connect(url=server.url + "?key=secret"), *CALL)
    assert "secret" not in str(raised.value)


async def test_a_handshake_that_never_ends_is_cut_off(connect):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        upstream = connect({"connect_seconds": 0.1}, url=f"https://127.0.0.1:{deaf.getsockname()[1]}/")
        with pytest.raises(NotSent, match=r"limits\.connect_seconds"):
            await start(upstream, *CALL)


async def test_a_private_authority_is_trusted_only_when_named(server, connect, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    await web.TCPSite(server._runner, "127.0.0.1", 0, ssl_context=context).start()
    url = f"https://127.0.0.1:{server._runner.addresses[1][1]}/mcp"
    assert (await start(connect(url=url, ca_file=tmp_path / "ca.pem"), "tools/list")).result
    with pytest.raises(NotSent, match=r"certificate is not trusted.*ca_file"):
        await start(connect(url=url), "tools/list")
    with pytest.raises(CannotRun, match="ca_file"):
        connect(url=url, ca_file=tmp_path / "absent.pem")


async def test_the_environments_proxy_is_used(server, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", f"user:word@127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "")
    await start(connect(url="http://mcp.invalid/mcp"), "tools/list")
    await start(connect(), "tools/list")
    proxied, direct = (exchange.headers for exchange in server.exchanges)
    assert (proxied["Host"], proxied["Proxy-Authorization"]) == ("mcp.invalid", "Basic dXNlcjp3b3Jk")
    assert "Proxy-Authorization" not in direct


async def test_a_proxys_own_failure_is_not_blamed_on_the_server_alone(server, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "")
    call = start(connect(url="http://mcp.invalid/mcp"), *CALL)
    (await server.next()).http(503)
    with pytest.raises(OutcomeUnknown, match=r"HTTP 503 .*proxy"):
        await call


async def test_trace_context_arrives_in_both_forms_whichever_it_came_in(server, connect):
    trace = {"traceparent": PARENT, "tracestate": "a=1", "baggage": "b=2"}
    await start(connect(), "tools/list", meta=trace)
    await start(connect(), "tools/list", caller=sending(**trace))
    for exchange in server.exchanges:
        assert {key: exchange.headers[key] for key in trace} == trace
        assert {key: exchange.meta[key] for key in trace} == trace


async def test_two_traces_are_not_mixed_and_a_bad_one_stays_out_of_headers(server, connect):
    caller = sending(traceparent=PARENT, tracestate="a=1")
    await start(connect(), "tools/list", caller=caller, meta={"traceparent": OTHER_PARENT, "baggage": "a\nb"})
    headers, meta = server.exchanges[0].headers, server.exchanges[0].meta
    assert (headers["traceparent"], meta["traceparent"]) == (PARENT, OTHER_PARENT)
    assert "tracestate" not in meta
    assert "baggage" not in headers
