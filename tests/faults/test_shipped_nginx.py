"""The nginx files in config/, as they are but for their addresses and paths."""

import asyncio
import re
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
import trustme

from tests.support.peers import ROOT, program
from tests.support.processes import eragate, server_process
from tests.support.scripted import ScriptedServer, text, tool

STREAMS = 400
SITES = ["nginx.conf", "balancer.conf"]
NAMES = {"tenant": "tenant_id", "region": "geo.region"}


@asynccontextmanager
async def nginx_before(gateway, site, folder):
    """Gives nginx's URL, and the TLS context that trusts it."""
    ca, trust = trustme.CA(), ssl.create_default_context()
    ca.configure_trust(trust)
    certificate = ca.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    with socket.create_server(("127.0.0.1", 0)) as probe:  # nginx takes no port 0.
        front = f"127.0.0.1:{probe.getsockname()[1]}"
    written = (ROOT / "config" / site).read_text().replace("/etc/eragate/tls", str(folder))
    written = re.sub(r"[\d.]+:808[02]", gateway.url.split("/")[2], written)
    (folder / "site.conf").write_text(re.sub(r"listen \d+", f"listen {front}", written))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "access_log off;" + "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    main = (ROOT / "config/nginx-main.conf").read_text()
    (folder / "main.conf").write_text(
        main.replace("/etc/nginx/conf.d/*.conf;", f"{folder}/site.conf; {paths}")
    )
    # One worker, as on a machine with one core.
    alone = f"daemon off; master_process off; error_log stderr notice; pid {folder}/pid;"
    command = program("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "main.conf", "-g", alone
    async with server_process(*command, ready=["nginx/"]):
        yield f"{'https' if ' ssl;' in written else 'http'}://{front}", trust


@pytest.mark.parametrize("site", SITES)
async def test_a_tools_headers_pass_whatever_their_names(site, tmp_path):
    arguments = {key: {"type": "string", "x-mcp-header": name} for key, name in NAMES.items()}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        server = await enter(ScriptedServer([tool("find", **arguments)]))
        gateway = await enter(eragate("serve", "--upstream", server.url))
        front, trust = await enter(nginx_before(gateway, site, tmp_path))
        http = await enter(aiohttp.ClientSession())
        meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
        params = {"name": "find", "arguments": dict.fromkeys(NAMES, "a")}
        params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
        headers = {"Mcp-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "find"}
        headers |= {f"Mcp-Param-{name}": "a" for name in NAMES.values()}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        reply = asyncio.ensure_future(http.post(f"{front}/mcp", json=body, headers=headers, ssl=trust))
        call = await server.next("tools/call")
        call.result(text("found"))
        assert "found" in await (await reply).text()
    assert [call.headers.get(f"Mcp-Param-{name}") for name in NAMES.values()] == ["a", "a"]


@pytest.mark.parametrize("site", SITES)
async def test_hundreds_of_streams_stay_open_at_once(site, tmp_path):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        front, trust = await enter(nginx_before(await enter(eragate("serve")), site, tmp_path))
        http = await enter(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=trust)))
        streams = [await enter(http.get(f"{front}/sse")) for _ in range(STREAMS)]
        assert {await stream.content.readline() for stream in streams} == {b"event: endpoint\n"}
