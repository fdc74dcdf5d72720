"""Real clients that have no forms finish a tool that asks, through a real gateway process."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import mcp
import pytest
from yarl import URL

from tests.gateway.ask.rig import submit
from tests.interop.ask_peers.model import TPS
from tests.interop.ask_peers.person import Desktop, confirm_deletion
from tests.support import peers
from tests.support.browser import page
from tests.support.processes import ERAGATE, eragate, run, server_process
from tests.support.stdio_host import hosted
from tests.support.wire import connect

PEERS = Path(__file__).with_name("ask_peers")
FORMS = {"elicitation": {"form": {}}}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="would open the desktop's own browser")


def link_in(text):
    return re.search(r"http://\S+/ask/\w+", text)[0]


@pytest.mark.parametrize(("agent", "mode"), [("gemini", "browser"), ("gemini", "chat"), ("opencode", "link")])
async def test_an_agent_deletes_a_note(agent, mode, tmp_path):
    program = peers.agent(agent)
    peers.program("chromium")
    scene = (sys.executable, "-m", "tests.interop.ask_peers.agent_run", agent, program, mode, tmp_path)
    path = f"{peers.node().parent}{os.pathsep}{os.environ['PATH']}"
    status, output, errors = await run(*peers.loopback_only(), *scene, env={"PATH": path}, seconds=110)
    assert status == 0, errors

    seen = json.loads(output)
    assert seen["status"] == 0 and "note-14" in seen["output"], errors
    *waits, outcome = seen["heard"]
    assert "Deleted note-14" in outcome
    assert seen["tabs"] == (mode == "browser")
    assert any("/ask/" in each for each in waits) == (mode == "link")
    assert ("The model answered accept" in errors) == (mode == "chat")


@on_linux
async def test_the_python_sdk_1_9_deletes_a_note_over_stdio_with_no_option(tmp_path):
    desktop = Desktop(tmp_path)
    client = (peers.formless_sdk_python(), PEERS / "formless_client.py")
    peers.program("chromium")

    async def use_client():
        status, output, errors = await run(*client, ERAGATE, "stdio", env={"BROWSER": desktop.browser})
        assert status == 0, errors
        return output

    async with asyncio.TaskGroup() as group:
        output = group.create_task(use_client())
        await confirm_deletion(await desktop.tab())

    version, deleted, left = json.loads(output.result())
    assert (version, deleted, len(desktop.opened)) == ("2025-03-26", "Deleted note-14.", 1)
    assert "note-14" not in left and "note-7" in left


async def test_a_2026_07_28_client_with_no_elicitation_deletes_a_note():
    async with eragate("serve", "--ask", "link") as gateway, mcp.Client(gateway.url) as client:
        assert client.protocol_version == "2026-07-28"
        waiting = await client.call_tool("notes_delete", TPS)
        await confirm_deletion(link_in(waiting.content[0].text))
        deleted = await client.call_tool("notes_delete", TPS)
        left = await client.call_tool("notes_search", {"workspaceUri": TPS["workspaceUri"], "query": "TPS"})
    assert (waiting.is_error, deleted.is_error, deleted.content[0].text) == (True, False, "Deleted note-14.")
    assert "note-14" not in left.content[0].text and "note-7" in left.content[0].text


def before_the_deployer(acts):
    server = (peers.node(), PEERS / "deploy_server.mjs", acts)
    env = {"NODE_PATH": str(peers.typescript_sdk2_modules())}
    return eragate("serve", "--ask", "link", "--", *server, env=env)


async def confirm_deploy(client):
    call = client.call("deploy")
    await client.accept(await call.next("elicitation/create"), sure=True)
    return call


async def finish_deploy(client):
    """The client shows the form, and the gateway's page shows the link."""
    waiting = await (await confirm_deploy(client)).result()
    async with page() as tab:
        await tab.goto(link_in(waiting["content"][0]["text"]))
        assert await tab.get_by_role("link").get_attribute("href") == "https://example.com/sign"
        await tab.get_by_role("button", name="Accept").click()
        await tab.get_by_role("heading", name="You accepted").wait_for()
    return (await client.call("deploy").result())["content"][0]["text"]


async def test_a_typescript_tool_that_confirms_acts_and_then_wants_a_link_acts_once(tmp_path):
    acts = tmp_path / "acts"
    async with before_the_deployer(acts) as gateway, connect(gateway.url, capabilities=FORMS) as client:
        assert await finish_deploy(client) == "Deployed. The link: accept"
    assert acts.read_text() == "deployed\n"


@pytest.fixture(params=["python", "typescript"])
async def box_office(request, tmp_path):
    """The flags and variables for a server whose tool reserves a seat and then asks, and its seats' file."""
    seats = tmp_path / "seats"
    if request.param == "python":
        async with server_process(sys.executable, PEERS / "seat_server.py", seats) as server:
            yield ("--upstream", server.url), {}, seats
    else:
        env = {"NODE_PATH": str(peers.typescript_sdk2_modules())}
        yield ("--", peers.node(), PEERS / "seat_server.mjs", seats), env, seats


@on_linux
async def test_over_stdio_with_no_option_a_tool_that_acts_and_then_asks_acts_once(box_office, tmp_path):
    flags, env, seats = box_office
    desktop = Desktop(tmp_path)
    for launch in (1, 2):
        async with hosted(ERAGATE, "stdio", *flags, env={"BROWSER": desktop.browser, **env}) as host:
            host.send("tools/call", name="book", arguments={})
            url = await desktop.tab(launch)
            assert seats.read_text() == "reserved\n" * launch
            assert await submit(url, f0="on") == 303
            while "Booked" not in str(await host.hear()):
                host.send("tools/call", name="book", arguments={})
        assert seats.read_text() == "reserved\n" * launch


async def test_across_a_restart_a_tool_that_acts_and_then_asks_acts_once(box_office, tmp_path):
    flags, env, seats = box_office
    flags = ("--ask", "link", "--store", tmp_path / "store.db", *flags)
    async with eragate("serve", *flags, env=env) as gateway, connect(gateway.url, capabilities={}) as client:
        waiting = await client.call("book").result()
        await gateway.stop()
        async with eragate("serve", *flags, env=env) as restarted:
            client.url = restarted.url
            page_path = URL(link_in(waiting["content"][0]["text"])).path
            assert await submit(str(URL(restarted.url).with_path(page_path)), f0="on") == 303
            assert (await client.call("book").result())["content"][0]["text"] == "Booked"
    assert seats.read_text() == "reserved\n"
