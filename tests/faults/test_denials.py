"""A server's 403, as a legacy client on HTTP gets it."""

import aiohttp

from tests.support.error_ids import without_id
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer, tool

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


async def test_a_403_without_a_challenge_is_that_requests_error():
    async with (
        ScriptedServer([tool("drop")]) as server,
        eragate("serve", "--upstream", server.url) as gateway,
        aiohttp.ClientSession(headers={"Accept": "application/json"}, raise_for_status=True) as http,
    ):

        async def post(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            async with http.post(gateway.url, json=message) as reply:
                if session := reply.headers.get("Mcp-Session-Id"):
                    http.headers["Mcp-Session-Id"] = session
                return without_id(await reply.json())

        await post("initialize", **HELLO)
        server.answers["tools/call"] = lambda exchange: exchange.error(4003, "Admins only", status=403)
        assert (await post("tools/call", name="drop"))["error"] == {"code": 4003, "message": "Admins only"}
        assert len(server.received("tools/call")) == 1

        del http.headers["Mcp-Session-Id"]
        http.headers["Authorization"] = "Bearer uncached"
        server.answers["server/discover"] = lambda e: e.http(
            403, b"Invalid Host: gateway", None, "text/plain"
        )
        assert "Invalid Host: gateway" in (await post("initialize", **HELLO))["error"]["message"]
