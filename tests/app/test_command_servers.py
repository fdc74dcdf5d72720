"""What an operator can tell of servers on stdio, and what those inherit."""

import logging
import sys

import aiohttp
import pytest

from adapters.legacy.settings import LegacySettings
from gateway.app.gateway import Gateway
from tests.support.waiting import eventually
from tests.support.wire import Client

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def python(script, **keys):
    return {"command": [sys.executable, "-c", script], **keys}


def gateway_with(**keys):
    return Gateway(LegacySettings.model_validate({"listen": "127.0.0.1:0", **keys}))


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_each_line_that_a_child_writes_is_logged_with_its_mount(caplog, era):
    caplog.set_level(logging.INFO, "eragate")
    servers = {name: python(f"print('{name} starts'); exit('{name} fails')", era=era) for name in "ab"}
    async with gateway_with(servers=servers) as gateway:
        for name in servers:
            async with Client(f"{gateway.front.url}/{name}/mcp") as client:
                await client.request("initialize", HELLO).error()
            assert {f"server {name}: {name} starts", f"server {name}: {name} fails"} <= set(caplog.messages)


async def test_the_status_page_says_why_a_command_has_no_era_before_any_client_has_come():
    crashing = python("import sys; print('my ' + 'secret', file=sys.stderr); sys.exit(7)")
    async with gateway_with(servers={"git": crashing}, admin="127.0.0.1:0") as gateway:
        await eventually(lambda: gateway.core.snapshot()["git"]["failures"], "the probe to fail")
        async with aiohttp.ClientSession() as http:
            for path in ("/", "/?mount=git"):
                page = await (await http.get(gateway.admin_url + path)).text()
                assert "era unknown" in page and "era probe of git" in page
                assert "process exited with status 7" in page and "my secret" not in page


async def test_a_child_does_not_inherit_the_tokens_of_the_notes_handler_beside_it(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "eragate")
    monkeypatch.setenv("ALICE_TOKEN", "alice's token for her notes")
    nosy = python("import os; exit(f'it is {os.getenv(\"ALICE_TOKEN\")}')", era="legacy")
    async with (
        gateway_with(servers={"nosy": nosy}, notes={"tokens_env": {"alice": "ALICE_TOKEN"}}) as gateway,
        Client(f"{gateway.front.url}/nosy/mcp") as client,
    ):
        await client.request("initialize", HELLO).error()
    assert "server nosy: it is None" in caplog.messages
