"""The ways to reach the server. Each starts its processes and yields an `Arm`."""

import asyncio
import shlex
import shutil
import socket
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template

from tests.bench.clients import FAILURES, LegacyClient, ModernClient, connections
from tests.bench.processes import ENVIRONMENT, ROOT, START_SECONDS, Tree, running
from tests.bench.workloads import tools_list

ERAGATE = Path(sys.executable).with_name("eragate")
FASTMCP = ROOT / ".peers/fastmcp"
MCPG = ROOT / ".peers/mcpg"
BRIDGES = ROOT / ".peers/bridges"
NODE = shutil.which("node", path=ROOT / ".peers/node/bin") or shutil.which("node")
REDIS = shutil.which("redis-server")


@dataclass
class Arm:
    url: str
    client: type = LegacyClient
    proxy: Tree | None = None
    store: Tree | None = None
    store_url: str | None = None


def free_port():
    """For programs that cannot bind port 0 and say what they got."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def server():
    async with running(sys.executable, "-m", "tests.bench.server") as (_, url):
        yield url


@asynccontextmanager
async def direct(upstream):
    yield Arm(upstream, ModernClient)


@asynccontextmanager
async def relay(upstream):
    async with running(sys.executable, "-m", "tests.bench.relay", upstream) as (tree, url):
        yield Arm(url, ModernClient, tree)


@asynccontextmanager
async def eragate(upstream, *flags, command=(ERAGATE,)):
    """`--admin` turns the metrics on."""
    listeners = ("--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0")
    async with running(*command, "serve", "--upstream", upstream, *listeners, *flags) as (tree, url):
        yield Arm(url, proxy=tree)


@asynccontextmanager
async def eragate_redis(upstream):
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    argv = (REDIS, "--bind", "127.0.0.1", "--port", port, "--save", "")
    async with (
        running(*argv, ready="([Rr]eady to accept)") as (store, _),
        eragate(upstream, "--store", url) as arm,
    ):
        yield replace(arm, store=store, store_url=url)


@asynccontextmanager
async def fastmcp(upstream, mode="2026-07-28"):
    argv = (FASTMCP / "bin/python", "-m", "tests.bench.fastmcp_proxy", upstream, free_port(), mode)
    async with running(*argv, ready=r"running on (http://\S+)") as (tree, url):
        yield Arm(url + "/mcp", proxy=tree)


@asynccontextmanager
async def supergateway(upstream):
    port, programs = free_port(), BRIDGES / "node_modules/.bin"
    remote = shlex.join([NODE, str(programs / "mcp-remote"), upstream, "--protocol", "auto"])
    argv = (NODE, programs / "supergateway", "--stdio", remote, "--outputTransport", "streamableHttp")
    with tempfile.TemporaryDirectory() as folder:
        env, ready = ENVIRONMENT | {"MCP_REMOTE_CONFIG_DIR": folder}, "(Listening on port)"
        async with running(*argv, "--stateful", "--port", port, ready=ready, env=env) as (tree, _):
            yield Arm(f"http://127.0.0.1:{port}/mcp", proxy=tree)


@asynccontextmanager
async def mcpg(upstream):
    port, template = free_port(), Template(Path(__file__).with_name("mcpg.yaml").read_text())
    with tempfile.TemporaryDirectory() as home:
        settings = Path(home, "mcpg.yaml")
        settings.write_text(template.substitute(port=port, upstream=upstream))
        env = {"HOME": home, "DO_NOT_TRACK": "1"}
        async with running(MCPG / "bin/mcpg", "--config", settings, ready="()", env=env) as (tree, _):
            await until_it_lists_tools(url := f"http://127.0.0.1:{port}/mcp")
            yield Arm(url, proxy=tree)


async def until_it_lists_tools(url):
    """For a proxy whose log does not say when it is ready."""
    async with asyncio.timeout(START_SECONDS), connections() as http:
        while True:
            with suppress(*FAILURES):
                await (client := LegacyClient(http, url)).open()
                return await tools_list(client)
            await asyncio.sleep(0.1)


ARMS = {
    "direct": direct,
    "relay": relay,
    "eragate": eragate,
    "eragate-redis": eragate_redis,
    "mcpg": mcpg,
    "fastmcp": fastmcp,
    "supergateway": supergateway,
}
PEERS = ("mcpg", "fastmcp", "supergateway")
CANNOT_ASK = ("mcpg",)
"""These give a legacy client the server's question as the text of a result."""


def is_installed(name):
    needs = {
        "eragate-redis": REDIS,
        "mcpg": (MCPG / "installed").exists(),
        "fastmcp": (FASTMCP / "installed").exists(),
        "supergateway": NODE and (BRIDGES / "installed").exists(),
    }
    return bool(needs.get(name, True))
