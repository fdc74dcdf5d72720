"""Porting a server one tool at a time, with the official SDKs' clients and servers."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult, ListRootsResult, Root

from tests.support.peers import fastmcp_python, sdk1_python
from tests.support.processes import eragate, server_process
from tests.support.waiting import eventually

PEERS = Path(__file__).with_name("porting_peers")
TOOLS = ("search", "order", "price", "export", "stock", "cart")


@asynccontextmanager
async def connect(url, name, mode):
    async def elicit(context, params):
        return ElicitResult(action="accept", content={"name": name})

    async def roots(context):
        return ListRootsResult(roots=[Root(uri=f"file:///{name}", name=name)])

    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {name}"}, timeout=120) as http,
        Client(
            streamable_http_client(url, http_client=http),
            mode=mode,
            elicitation_callback=elicit,
            list_roots_callback=roots,
        ) as client,
    ):
        yield client


class Shopper:
    """Calls all six tools again and again. Whatever a tool tells of a user must be of this one."""

    def __init__(self, name, mode):
        self.name, self.mode = name, mode
        self.rounds = []
        self.is_leaving = False

    async def shop(self, url):
        async with connect(url, self.name, self.mode) as client:
            while not self.is_leaving:
                self.rounds.append({tool: await self._side_of(client, tool) for tool in TOOLS})

    async def _side_of(self, client, tool):
        item = f"{self.name}{len(self.rounds)}"
        result = await client.call_tool(tool, {"item": item} if tool == "cart" else {})
        assert not result.is_error, result
        side, _, told = result.content[0].text.partition(" ")
        if tool == "cart" and side == "old":
            assert all(each.startswith(self.name) for each in told.split(","))
            if self.mode == "legacy":
                assert len(told.split(",")) == len(self.rounds) + 1
        elif tool in ("order", "export"):
            assert told == self.name
        return side


@pytest.mark.timeout(180)
async def test_six_tools_move_one_at_a_time_while_clients_of_both_eras_call_them_all(tmp_path):
    file = tmp_path / "eragate.toml"
    shoppers = [Shopper("ada", "legacy"), Shopper("bob", "legacy"), Shopper("cy", "2026-07-28")]

    def write(moved, has_old=True):
        text = f'[upstreams.new]\nurl = "{new.url}"\nweight = {0 if has_old else 100}\n'
        if has_old:
            text += f'[upstreams.old]\nurl = "{old.url}"\n'
            text += "".join(f'[[rules]]\ntool = "{tool}"\nupstream = "new"\n' for tool in moved)
        file.write_text(text)

    async def whole_round_has(moved):
        begun = [len(it.rounds) + 2 for it in shoppers]
        await eventually(
            lambda: all(len(it.rounds) >= n for it, n in zip(shoppers, begun, strict=True)), "calls"
        )
        expected = {tool: "new" if tool in moved else "old" for tool in TOOLS}
        assert [it.rounds[-1] for it in shoppers] == [expected] * len(shoppers)

    async def port(number):
        new.signal(signal.SIGUSR1)
        await new.logged(f"ported {TOOLS[number - 1]}")
        write(TOOLS[:number])

    async with (
        server_process(sdk1_python(), PEERS / "old_server.py") as old,
        server_process(sys.executable, PEERS / "new_server.py") as new,
    ):
        await port(1)
        async with eragate("serve", "--config", file) as gateway, asyncio.TaskGroup() as group:
            for shopper in shoppers:
                group.create_task(shopper.shop(gateway.url))
            await whole_round_has(TOOLS[:1])
            for number in range(2, len(TOOLS) + 2):
                await port(number) if number <= len(TOOLS) else write(TOOLS, has_old=False)
                gateway.signal(signal.SIGHUP)
                await gateway.logged("Reloaded the settings", number - 1)
                await whole_round_has(TOOLS[:number])
            await old.stop()
            await whole_round_has(TOOLS)
            for shopper in shoppers:
                shopper.is_leaving = True


@pytest.mark.parametrize("framework", ["sdk", "fastmcp"])
async def test_a_server_of_both_eras_serves_both_kinds_of_tool_with_no_options(framework):
    async def text_of(client, tool):
        return (await client.call_tool(tool, {})).content[0].text

    python = fastmcp_python() if framework == "fastmcp" else sys.executable
    async with (
        server_process(python, PEERS / "half_ported.py", framework) as server,
        eragate("serve", "--upstream", server.url) as gateway,
        connect(gateway.url, "ada", "legacy") as client,
        connect(gateway.url, "cy", "2026-07-28") as modern,
    ):
        assert await text_of(client, "ported") == "ada"
        assert "check with the user before calling it again" in await text_of(client, "unported")
        assert [await text_of(client, tool) for tool in ("unported", "ported")] == ["ada", "ada"]
        assert [await text_of(modern, tool) for tool in ("unported", "ported")] == ["cy", "cy"]
        await gateway.logged('era = "legacy"')
        await server.stop()
        assert server.log.count("unported began") == 3
