"""A front with the modern endpoint, before a scripted server, all on real sockets."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import trustme

from gateway.front.entrance import Entrance
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front
from gateway.protocol.envelope import CLIENT_CAPABILITIES, CLIENT_INFO, MODERN_VERSION, PROTOCOL_VERSION
from gateway.protocol.headers import NAMED_BY, encode_value
from gateway.settings.models import Settings
from tests.support.scripted import ScriptedServer
from tests.support.upstreams import open_server
from tests.support.wire import Client

ENVELOPE = {
    PROTOCOL_VERSION: MODERN_VERSION,
    CLIENT_CAPABILITIES: {},
    CLIENT_INFO: {"name": "modern-wire", "version": "2"},
}


class ModernClient(Client):
    def ask(self, method="server/discover", params=None, *, meta=ENVELOPE, id=None, headers=None):
        params = params or {}
        mirrored = {"MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": method}
        if name := params.get(NAMED_BY.get(method)):
            mirrored["Mcp-Name"] = encode_value(name)
        params = params if meta is None else {**params, "_meta": meta}
        return self.request(method, params, id=id, headers=mirrored | (headers or {}))

    def use(self, tool="greet", **options):
        return self.ask("tools/call", {"name": tool}, **options)


def settings(**values):
    return Settings.model_validate({"listen": "127.0.0.1:0", **values})


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def certificate(folder):
    """A new authority, and the `[http]` keys for a certificate that it signed."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    files = {"tls_cert_file": folder / "cert.pem", "tls_key_file": folder / "key.pem"}
    issued.cert_chain_pems[0].write_to_path(files["tls_cert_file"])
    issued.private_key_pem.write_to_path(files["tls_key_file"])
    return authority, files


async def fetch(url, method="GET", **options):
    async with (
        aiohttp.ClientSession() as http,
        http.request(method, url, allow_redirects=False, **options) as response,
    ):
        await response.read()
        return response


@asynccontextmanager
async def running(upstream_url=None, pages=(), **values):
    async with ScriptedServer() as server:
        chosen = settings(upstreams={"new": {"url": upstream_url or server.url}}, **values)
        upstream = open_server(chosen.upstreams["new"], chosen.limits, chosen.auth.mode != "forward")
        it = SimpleNamespace(server=server, reports=[], entrance=Entrance(chosen))
        it.front = Front(lambda: it.entrance)
        it.endpoint = ModernEndpoint(it.front, lambda *_: Choice("new", upstream), it.reports.append)
        it.front.route("POST", "/mcp", it.endpoint.post)
        it.front.add_pages(list(pages))
        it.address = await it.front.start()
        it.root, it.url = it.front.url, it.front.url + "/mcp"
        try:
            async with ModernClient(it.url) as it.client:
                yield it
        finally:
            await it.front.close()
            await upstream.close()
