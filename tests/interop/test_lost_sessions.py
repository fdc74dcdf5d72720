"""The official client goes on through `eragate stdio` when the official server loses its session."""

import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters
from yarl import URL

from adapters.legacy.transports.stdio import RESET
from tests.support.peers import sdk1_python
from tests.support.processes import ERAGATE, eragate, server_process

COUNTER = Path(__file__).with_name("reset_peers") / "counter.py"


def host(*args):
    return Client(StdioServerParameters(command=ERAGATE, args=["stdio", *map(str, args)]), mode="legacy")


async def count(client, name):
    return [block.text for block in (await client.call_tool("count", {"name": name})).content]


async def test_a_session_expires_and_then_its_server_is_replaced_by_its_port(tmp_path):
    async with (
        server_process(sdk1_python(), COUNTER, tmp_path, 0) as old,
        host("--upstream", old.url) as client,
    ):
        assert await count(client, "a") == ["old"]
        (tmp_path / "expire").touch()
        assert await count(client, "b") == ["old", RESET]
        assert await count(client, "c") == ["old"]
        await old.stop()
        async with server_process(sys.executable, COUNTER, tmp_path, URL(old.url).port):
            assert await count(client, "d") == ["new", RESET]
        async with eragate("notes", "--listen", URL(old.url).authority):  # It speaks only the modern era.
            assert "notes_delete" in [tool.name for tool in (await client.list_tools()).tools]
    assert (tmp_path / "runs").read_text().split() == ["a", "b", "c", "d"]


async def test_a_child_dies_in_a_call_which_is_not_repeated(tmp_path):
    async with host("--", sdk1_python(), COUNTER, tmp_path) as client:
        with pytest.raises(MCPError, match="outcome is unknown"):
            await count(client, "fatal")
        assert await count(client, "a") == ["old", RESET]
    assert (tmp_path / "runs").read_text().split() == ["fatal", "a"]
