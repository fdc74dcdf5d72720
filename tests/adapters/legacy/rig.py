"""A scripted server, a gateway in this process in front of it, and a client: all on real sockets."""

from contextlib import asynccontextmanager

from adapters.legacy.settings import LegacySettings
from gateway.app.gateway import Gateway
from tests.support.scripted import ScriptedServer
from tests.support.wire import CAPABILITIES, connect


@asynccontextmanager
async def gateway_for(server, **settings):
    upstreams = {"new": {"url": server.url, "era": "modern"}}
    table = {"listen": "127.0.0.1:0", "upstreams": upstreams, **settings}
    async with Gateway(LegacySettings.model_validate(table)) as gateway:
        yield gateway


@asynccontextmanager
async def rig(version="2025-11-25", capabilities=CAPABILITIES, server=None, valid=True, **settings):
    """Afterwards both wires are checked against the official schemas, unless the test breaks them itself."""
    async with (
        server or ScriptedServer() as server,
        gateway_for(server, **settings) as gateway,
        connect(gateway.url, version, capabilities) as client,
    ):
        yield client, server
        if valid:
            client.validate()
            server.validate()


def wanting_a_token(server):
    """The server, now refusing discovery to callers with no token, so that it can prove a refreshed one."""
    discovery = server.answers["server/discover"]
    server.answers["server/discover"] = lambda exchange: (
        exchange.result(discovery) if "Authorization" in exchange.headers else exchange.http(401)
    )
    return server


async def ask(client, server, entries, state="state", **options):
    """Start a call to which the server answers with these input requests."""
    call = client.call("work", **options)
    (await server.next("tools/call")).input_required(entries, state)
    return call


async def failure_text(call):
    result = await call.result()
    assert result["isError"] is True
    return result["content"][0]["text"]


async def settled(client, server):
    """A whole call, so that whatever was set going before it has reached the server."""
    marker = client.request("prompts/list")
    (await server.next("prompts/list")).result(prompts=[])
    await marker.result()
