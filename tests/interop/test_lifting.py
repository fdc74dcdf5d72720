"""The official clients, pinned to 2026-07-28, use real legacy servers through `eragate serve --lift`."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from tests.support import real_servers
from tests.support.peers import node, sdk1_python, typescript_sdk2_modules
from tests.support.processes import ERAGATE, eragate, run, server_process

SCRIPTS = Path(__file__).with_name("lift_peers")
TOOLS = ("trigger-elicitation-request", "trigger-sampling-request", "get-roots-list")
USERS = [f"user-{number:02}" for number in range(20)]
ROOTS_ALLOWED = {"ERAGATE_ROOTS__ALLOW": '["file:///work"]'}

pytestmark = pytest.mark.timeout(300)


async def python_user(url, name):
    """Unlike the TypeScript users, each has a token."""

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": name})

    async def sample(context, params):
        content = types.TextContent(type="text", text=f"{name} read {params.messages[0].content.text}")
        return types.CreateMessageResult(role="assistant", model="test", content=content)

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=f"file:///work/{name}")])

    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": roots}
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {name}"}, timeout=120) as http,
        Client(streamable_http_client(url, http_client=http), mode="2026-07-28", **callbacks) as client,
    ):
        results = [await client.call_tool(tool, {"prompt": name}) for tool in TOOLS]
    return ["\n".join(each.text for each in result.content) for result in results]


async def typescript_users(url, names):
    modules = typescript_sdk2_modules()
    status, output, errors = await run(node(), SCRIPTS / "users.mjs", modules, url, *names, seconds=240)
    assert status == 0, errors
    return json.loads(output)


async def nobody_gets_anothers_answer(url, names):
    half = len(names) // 2
    *python, typescript = await asyncio.gather(
        *(python_user(url, name) for name in names[:half]), typescript_users(url, names[half:])
    )
    for name, (elicited, sampled, roots) in zip(names, python + typescript, strict=True):
        assert f"Name: {name}" in elicited
        assert f"{name} read" in sampled
        assert f"file:///work/{name}" in roots
        assert set(re.findall(r"user-\d+", elicited + sampled + roots)) == {name}


@asynccontextmanager
async def sdk1_lifted(*flags):
    async with (
        server_process(sdk1_python(), SCRIPTS / "sdk1_server.py", *flags) as server,
        eragate("serve", "--lift", "--upstream", server.url) as gateway,
    ):
        yield gateway.url


async def test_twenty_users_of_server_everything_on_stdio():
    async with eragate("serve", "--lift", "--", *real_servers.everything(), env=ROOTS_ALLOWED) as gateway:
        await nobody_gets_anothers_answer(gateway.url, USERS)


async def test_twenty_users_of_an_sdk_1_server_on_http():
    async with sdk1_lifted() as url:
        await nobody_gets_anothers_answer(url, USERS)


async def test_users_of_an_sdk_1_server_on_http_sse():
    async with sdk1_lifted("--sse") as url:
        await nobody_gets_anothers_answer(url, USERS[:4])


async def test_server_filesystem_has_the_callers_roots_for_its_first_call(tmp_path):
    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=(tmp_path / "mine").as_uri())])

    for name in "mine", "common":
        (tmp_path / name).mkdir()
    server = real_servers.filesystem(tmp_path / "common")
    allowed = {"ERAGATE_ROOTS__ALLOW": json.dumps([tmp_path.as_uri()])}
    async with (
        eragate("serve", "--lift", "--", *server, env=allowed) as gateway,
        Client(gateway.url, mode="2026-07-28", list_roots_callback=roots) as client,
    ):
        result = await client.call_tool("list_allowed_directories", {})
    assert result.content[0].text.splitlines()[1:] == [str(tmp_path / "mine")]


async def test_compare_shows_both_versions_of_a_legacy_server():
    async with server_process(sys.executable, "-m", "tests.interop.fixture.legacy_server") as server:
        status, output, errors = await run(
            ERAGATE, "compare", "--upstream", server.url, "--json", "-", "--repeats", "2"
        )
    assert status == 0, errors
    assert re.search(r"through eragate.*2025-11-25.*lifted by eragate.*2026-07-28", output, re.DOTALL), output


async def test_check_says_what_a_modern_client_loses():
    status, output, errors = await run(
        ERAGATE, "check", "--verbose", "--lift", "--", *real_servers.everything()
    )
    assert status == 0, output + errors
    assert "2026-07-28 clients are lifted" in output
    assert "simulate-research-query runs only as a task" in output
