"""Section: what connections keep once each has read a large result, with config/small.toml."""

from contextlib import AsyncExitStack

import aiohttp

from tests.bench.arms import eragate, server
from tests.bench.clients import LegacyClient, check
from tests.bench.processes import ROOT
from tests.bench.report import MIB, Findings, Target, table
from tests.bench.tools import document

CONNECTIONS = 200
RESULT_MIB = 8


async def measure(options):
    async with (
        server() as upstream,
        eragate(upstream, "--config", ROOT / "config/small.toml") as arm,
        AsyncExitStack() as stack,
    ):
        before = arm.proxy.memory_bytes()
        for _ in range(CONNECTIONS):
            own_pool = aiohttp.TCPConnector(keepalive_timeout=3600)
            http = await stack.enter_async_context(aiohttp.ClientSession(connector=own_pool))
            await (client := LegacyClient(http, arm.url)).open()
            result = await client.request("tools/call", {"name": "read", "arguments": {"mib": RESULT_MIB}})
            check(result["content"][0]["text"] == document(RESULT_MIB), "a wrong document")
        check(len(arm.proxy.root.net_connections()) > CONNECTIONS, "connections were closed")
        after = arm.proxy.memory_bytes()
    measure = f"Memory with {CONNECTIONS} idle connections, each after a result of {RESULT_MIB} MiB"
    row = {
        "Idle connections": CONNECTIONS,
        "MiB each has read": RESULT_MIB,
        "MiB before": before // MIB,
        "MiB after": after // MIB,
    }
    return Findings(
        f"## Idle connections\n\n{table([row])}",
        {"bytes_before": before, "bytes_after": after},
        [Target(measure, "under 1 GiB", f"{after // MIB} MiB", after < 1024 * MIB)],
    )
