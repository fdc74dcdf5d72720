"""No guess about a server's era or transport is final, and no client pays for a wrong one."""

import asyncio
import json
import logging
import random
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from adapters.legacy.app import server as legacy_server
from gateway.app.gateway import Gateway
from gateway.upstream import probe
from gateway.upstream.seam import Caller
from tests.adapters.legacy.relay_peer import settings
from tests.gateway.front.harness import ModernClient
from tests.support.scripted import text, tool
from tests.support.waiting import eventually
from tests.support.wire import Client, connect

KINDS = ("modern", "both", "legacy", "stateless", "sse")
STATUSES = (200, 202, 204, 302, 400, 401, 403, 404, 405, 406, 410, 415, 422, 429, 500, 501, 502, 503, 504)
CODES = (-32700, -32600, -32601, -32602, -32603, -32000, -32020, -32021, -32022)
BODIES = (b"", b"<html>No route</html>", b"{}", b'{"error": "starting"}', "result", *CODES)
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}


class Address:
    """One URL, with a server of some `kind` behind it once the `mishaps` are used up."""

    def __init__(self, kind, mishaps=()):
        self.kind = kind
        self.mishaps = list(mishaps)
        self.unknown_method = 500, -32603
        """How the stateless server fails at a method that it does not know."""
        self.runs = []
        self.streams = []

    async def serve(self, request):
        message = json.loads(await request.read() or "{}")
        if self.mishaps:
            return await self._go_wrong(request, message, self.mishaps.pop(0))
        if self.kind == "sse":
            return await self._serve_sse(request, message)
        if request.method != "POST":
            return web.Response(status=405)
        session = request.headers.get("Mcp-Session-Id")
        is_modern = request.headers.get("MCP-Protocol-Version") == "2026-07-28"
        if self.kind == "modern" and not is_modern:
            return answer(message, 400, error={"code": -32022, "message": "Unsupported protocol version"})
        if self.kind == "stateless" and is_modern:
            status, code = self.unknown_method if message["method"] == "server/discover" else (400, -32000)
            return answer(message, status, error={"code": code, "message": "No"})
        if self.kind == "legacy" and is_modern:
            return answer(message, 400, error={"code": -32000, "message": "No valid session ID"})
        if session not in (None, self.kind):
            return web.Response(status=404)
        if "id" not in message:
            return web.Response(status=202)
        response = answer(message, result=self._result(message, is_modern))
        if message["method"] == "initialize" and self.kind != "stateless":
            response.headers["Mcp-Session-Id"] = self.kind
        return response

    def _result(self, message, is_modern):
        era = "modern" if is_modern else "legacy"
        if message["method"] == "tools/call":
            self.runs.append(era)
        offer = {"capabilities": {"tools": {}}}
        results = {
            "initialize": HELLO | offer | {"serverInfo": {"name": "it", "version": "1"}},
            "server/discover": offer | {"supportedVersions": ["2026-07-28"]},
            "tools/list": {"tools": [tool("greet")]},
            "tools/call": text(era),
        }
        return results.get(message["method"], {}) | ({"resultType": "complete"} if is_modern else {})

    async def _serve_sse(self, request, message):
        if request.method == "GET":
            self.streams.append(stream := web.StreamResponse(headers={"Content-Type": "text/event-stream"}))
            await stream.prepare(request)
            await stream.write(f"event: endpoint\ndata: /mcp?stream={len(self.streams) - 1}\n\n".encode())
            await asyncio.Future()
        if "stream" not in request.query:
            return web.Response(status=405)
        if "id" in message:
            body = answer(message, result=self._result(message, False)).body
            await self.streams[int(request.query["stream"])].write(b"data: " + body + b"\n\n")
        return web.Response(status=202)

    async def _go_wrong(self, request, message, mishap):
        if mishap in ("silence", "drop"):
            if mishap == "drop":
                request.transport.abort()
            await asyncio.Future()
        status, body = mishap
        if isinstance(body, bytes):
            return web.Response(status=status, body=body, content_type="text/html")
        if body == "result":
            return answer(message, status, result={})
        return answer(message, status, error={"code": body, "message": "Not yet"})


def answer(message, status=200, **outcome):
    return web.json_response({"jsonrpc": "2.0", "id": message.get("id"), **outcome}, status=status)


@asynccontextmanager
async def fronting(address, **keys):
    app = web.Application()
    app.router.add_route("*", "/mcp", address.serve)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
    try:
        async with Gateway(settings({"it": {"url": url, **keys}})) as gateway:
            gateway.member = gateway.core.generation.mounts[""].members["it"]
            yield gateway
    finally:
        await runner.cleanup()


async def served_by(reply):
    return (await reply.result())["content"][0]["text"]


async def until_era(gateway, era):
    await eventually(lambda: gateway.member.era == era, f"the server to be taken for {era}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
async def test_whatever_the_probes_met_the_next_client_is_served(seed, monkeypatch, steady_clock):
    for module in (probe, legacy_server):
        monkeypatch.setattr(module, "PROBE_SECONDS", 0.3)
    chance = random.Random(seed)
    mishaps = [
        chance.choice(["silence", "drop", *[(chance.choice(STATUSES), chance.choice(BODIES))] * 10])
        for _ in range(chance.randint(1, 5))
    ]
    address, lift = Address(KINDS[seed % len(KINDS)], mishaps), chance.random() < 0.4
    async with fronting(address, lift=lift) as gateway:
        mount = gateway.core.generation.mounts[""]
        while address.mishaps:  # As probes for early clients would, but without their pauses.
            await mount._prober.reconsider(gateway.member, Caller())
        await asyncio.sleep(0.3 if "silence" in mishaps else 0)
        if chance.random() < 0.5 and (lift or address.kind in ("modern", "both")):
            async with ModernClient(gateway.url) as client:
                await served_by(client.use())
        else:
            async with connect(gateway.url) as client:
                await served_by(client.call("greet"))
    assert len(address.runs) == 1


@pytest.mark.parametrize("failure", [(500, -32603), (501, -32000), (403, -32000), (200, -32603)])
async def test_a_probe_that_proves_nothing_is_settled_by_a_handshake(failure):
    address = Address("stateless")
    address.unknown_method = failure
    async with fronting(address) as gateway, connect(gateway.url) as client:
        assert await served_by(client.call("greet")) == "legacy"


@pytest.mark.parametrize("old", ["legacy", "stateless", "sse"])
@pytest.mark.parametrize("first", ["open session", "new session", "lifted"])
async def test_a_server_that_is_rolled_back_fails_no_call(old, first):
    async with fronting(address := Address("modern"), lift=first == "lifted") as gateway:
        async with connect(gateway.url) as earlier, ModernClient(gateway.url) as modern:
            assert await served_by(earlier.call("greet")) == "modern"
            address.kind = old
            if first != "new session":
                await served_by(modern.use() if first == "lifted" else earlier.call("greet"))
        async with connect(gateway.url) as later:
            await served_by(later.call("greet"))
    assert address.runs == ["modern", "legacy", "legacy"][: 2 if first == "new session" else 3]


@pytest.mark.parametrize("first", ["new session", "modern", "lifted"])
async def test_a_server_that_is_ported_in_place_fails_no_client(first):
    async with fronting(address := Address("legacy"), lift=first == "lifted") as gateway:
        await until_era(gateway, "legacy")
        address.kind = "modern"
        async with connect(gateway.url) if first == "new session" else ModernClient(gateway.url) as client:
            assert (
                await served_by(client.call("greet") if first == "new session" else client.use()) == "modern"
            )


@pytest.mark.parametrize("lift", [False, True])
async def test_a_lost_session_finds_a_port_that_speaks_both_eras(lift):
    async with fronting(address := Address("legacy"), lift=lift) as gateway:
        async with ModernClient(gateway.url) if lift else connect(gateway.url) as client:
            call = client.use if lift else lambda: client.call("greet")
            assert await served_by(call()) == "legacy"
            address.kind = "both"
            assert (await call()).status == (200 if lift else 404)
        await until_era(gateway, "modern")


async def test_a_proxys_error_page_does_not_make_a_modern_server_legacy():
    async with fronting(address := Address("modern")) as gateway, connect(gateway.url) as client:
        await served_by(client.call("greet"))
        address.mishaps = [(404, b"<html>No route</html>")] * 100
        assert "HTTP 404" in (await client.call("greet").error())["message"]
        assert gateway.member.era == "modern"
        address.mishaps = []
        assert await served_by(client.call("greet")) == "modern"


async def test_an_era_that_is_set_is_never_probed():
    async with fronting(address := Address("modern"), era="legacy") as gateway, Client(gateway.url) as client:
        assert (await client.request("initialize", HELLO).error())["code"] == -32022
        assert gateway.member.era == "legacy" and not address.runs


COMMAND = """
import json, pathlib, sys
era = pathlib.Path(sys.argv[1]).read_text()
for line in sys.stdin:
    request = json.loads(line)
    if era != pathlib.Path(sys.argv[1]).read_text():
        break
    answer = {"result": {"capabilities": {}, "serverInfo": {"name": era, "version": "1"}}}
    answer["result"] |= {"protocolVersion": "2025-11-25", "supportedVersions": ["2026-07-28"]}
    if request["method"] == ("initialize" if era == "modern" else "server/discover"):
        print("a long complaint", file=sys.stderr, flush=True)
        answer = {"error": {"code": -32602, "message": "No"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def command_of(tmp_path, era):
    (file := tmp_path / "era").write_text(era)
    return settings({"it": {"command": [sys.executable, "-c", COMMAND, str(file)]}})


@pytest.mark.slow
async def test_a_command_that_is_ported_and_rolled_back_serves_each_next_client(tmp_path):
    async with Gateway(command_of(tmp_path, "legacy")) as gateway:
        for era in ("legacy", "modern", "legacy"):
            (tmp_path / "era").write_text(era)
            async with connect(gateway.url):
                assert gateway.core.generation.mounts[""].members["it"].era == era


async def test_a_refusal_of_the_arguments_causes_no_probe():
    async with fronting(address := Address("modern")) as gateway, connect(gateway.url) as client:
        await served_by(client.call("greet"))
        address.mishaps = [(400, -32602), "drop"]
        assert (await client.call("greet").error())["code"] == -32602
        assert address.mishaps == ["drop"]


async def test_a_probe_that_succeeds_logs_none_of_its_childs_noise(caplog, tmp_path):
    caplog.set_level(logging.INFO, "eragate")
    async with Gateway(command_of(tmp_path, "legacy")):
        await eventually(lambda: "is a legacy server" in caplog.text, "the probe to end")
    assert "complaint" not in caplog.text
