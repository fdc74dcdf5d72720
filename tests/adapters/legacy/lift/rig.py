"""A 2026-07-28 client that does only what the test tells it to, and a gateway that lifts for it."""

from contextlib import asynccontextmanager

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    LISTEN,
    MODERN_VERSION,
    PROTOCOL_VERSION,
)
from tests.adapters.legacy.relay_peer import LegacyServer, Received, settings
from tests.support import wire
from tests.support.scripted import CAPABILITIES

ABLE = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}
FORMS = {"elicitation": {}}
YES = {"action": "accept", "content": {"name": "Ada"}}


class ModernClient(wire.Client):
    def __init__(self, url, capabilities=FORMS, token=None, name="modern"):
        super().__init__(url, MODERN_VERSION, {"Authorization": token and f"Bearer {token}"})
        self.envelope = {
            PROTOCOL_VERSION: MODERN_VERSION,
            CLIENT_CAPABILITIES: capabilities,
            CLIENT_INFO: {"name": name, "version": "1"},
        }

    def request(self, method, params=None, **options):
        params = {**(params or {}), "_meta": self.envelope | (params or {}).get("_meta", {})}
        name = params.get("name") or params.get("uri")
        headers = {"MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": method, "Mcp-Name": name}
        return super().request(method, params, headers=headers)

    def retry(self, call, asked, *answers, **changed):
        """Send `call` again with the state of the result `asked`, and answers to its questions in order."""
        responses = dict(zip(asked["inputRequests"], answers, strict=False))
        params = call.sent[0]["params"] | {"requestState": asked["requestState"], "inputResponses": responses}
        return self.request(call.sent[0]["method"], params | changed)

    def listen(self, **wanted):
        return self.request(LISTEN, {"notifications": wanted})


class OldServer(LegacyServer):
    """It offers everything, lists `tools`, and opens each session's own stream by itself."""

    tools = ()

    holds_handshakes = False
    """It leaves `initialize` to the test."""

    async def _serve(self, request):
        it = Received(request, await request.read())
        if it.kind == "initialize" and not self.refusal:
            info = {"serverInfo": {"name": "old", "version": "1"}, "instructions": "Be kind"}
            offered = {"capabilities": CAPABILITIES | {"tasks": {}}, "protocolVersion": "2025-11-25"}
            if not self.holds_handshakes:
                it.reply(
                    200, {"Mcp-Session-Id": f"old-{self.count('initialize') + 1}"}, result=info | offered
                )
        elif it.kind == "GET" and "Mcp-Session-Id" not in it.headers:
            it.reply(400)
        elif it.kind == "GET":
            await it.event()
        elif it.kind in ("tools/list", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"):
            it.reply(result={"tools": list(self.tools)} if it.kind == "tools/list" else {})
        else:
            return await super()._serve(request)
        self.received.append(it)
        self._waiting.append(it)
        self._arrived.set()
        return await it.ending


def lifting(server, **rest):
    return settings({"old": {"url": server.url, "era": "legacy", "lift": True}}, **rest)


@asynccontextmanager
async def rig(capabilities=FORMS, token=None, **rest):
    async with (
        OldServer() as server,
        Gateway(lifting(server, **rest)) as gateway,
        ModernClient(gateway.url, capabilities, token) as client,
    ):
        client.gateway = gateway
        yield client, server
        client.validate()


def session_of(received):
    return received.headers["Mcp-Session-Id"]


async def finish(received, **members):
    """End a request whose stream has begun."""
    await received.event(id=received.message["id"], **(members or {"result": {"content": []}}))
    received.end()


async def ask(client, server, question, id=7, **arguments):
    """A call, its arrival at the server, and the `input_required` that the server's question becomes."""
    call = client.call("act", arguments)
    running = await server.next("tools/call")
    await running.event(id=id, **question)
    return call, running, await call.result()
