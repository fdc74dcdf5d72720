"""Real clients that have no forms finish a tool that asks, through a real gateway process."""

import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager, nullcontext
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


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("gemini", ""),
        ("gemini", "ask.mode = 'chat'"),
        ("opencode", ""),
        ("claude", "[[clients]]\nclient = 'claude-code'\nmask = ['elicitation']"),
        ("codex", "[[clients]]\nclient = 'codex-mcp-client'\nmask = ['elicitation']"),
    ],
    ids=["gemini", "gemini in chat", "opencode", "claude -p", "codex exec"],
)
async def test_an_agent_deletes_a_note(agent, settings, tmp_path):
    program = peers.agent(agent)
    peers.program("chromium")
    (file := tmp_path / "eragate.toml").write_text(settings)
    scene = (sys.executable, "-m", "tests.interop.ask_peers.agent_run", agent, program, tmp_path)
    flags = ("--config", file) if settings else ()
    status, output, errors = await run(*peers.loopback_only(), *scene, *flags, env=with_node(), seconds=110)
    assert status == 0, errors

    seen, is_chat = json.loads(output), "chat" in settings
    assert seen["status"] == 0 and "note-14" in seen["output"], errors
    assert re.search(r"[Dd]eleted\W+note-14", seen["heard"][-1]) and "/ask/" not in str(seen["heard"])
    assert (seen["tabs"], "The model answered accept" in errors) == (0 if is_chat else 1, is_chat)


def with_node():
    return {"PATH": f"{peers.node().parent}{os.pathsep}{os.environ['PATH']}"}


@asynccontextmanager
async def with_no_option(desktop, **env):
    """The URL of a gateway in front of the notes server, on a machine that has a browser."""
    async with (
        eragate("notes") as notes,
        eragate("serve", "--upstream", notes.url, env={"BROWSER": desktop.browser, **env}) as gateway,
    ):
        assert "are asked in this machine's browser" in gateway.log
        yield gateway.url


@on_linux
@pytest.mark.parametrize("command", ["serve", "stdio"])
async def test_the_python_sdk_1_9_deletes_a_note_with_no_option(tmp_path, command):
    desktop = Desktop(tmp_path)
    client = (peers.formless_sdk_python(), PEERS / "formless_client.py")
    peers.program("chromium")
    async with with_no_option(desktop) if command == "serve" else nullcontext() as url:
        target = (url,) if url else (ERAGATE, "stdio")
        running = asyncio.create_task(run(*client, *target, env={"BROWSER": desktop.browser}, seconds=100))
        await confirm_deletion(await desktop.tab(), last_words="You can close this tab")
        status, output, errors = await running
    assert status == 0, errors
    version, deleted, left = json.loads(output)
    assert (version, deleted) == ("2025-03-26", "Deleted note-14.")
    assert "note-14" not in left and "note-7" in left


@on_linux
async def test_the_inspectors_cli_collects_the_answer_in_a_second_session(tmp_path):
    desktop, program = Desktop(tmp_path), peers.agent("mcp-inspector")
    arguments = [word for name, value in TPS.items() for word in ("--tool-arg", f"{name}={value}")]
    cleared = ("env", "-i", f"PATH={with_node()['PATH']}", f"HOME={tmp_path}")
    async with with_no_option(desktop, ERAGATE_ASK__HOLD_SECONDS="0") as url:
        call = ("--cli", url, "--transport", "http", "--method", "tools/call", "--tool-name", "notes_delete")
        assert "has not finished" in str(await run(*cleared, program, *call, *arguments))
        await confirm_deletion(await desktop.tab())
        assert "Deleted note-14." in str(await run(*cleared, program, *call, *arguments))


@on_linux
async def test_a_2026_07_28_client_with_no_elicitation_deletes_a_note_with_no_option(tmp_path):
    desktop = Desktop(tmp_path)
    async with with_no_option(desktop) as url, mcp.Client(url) as client:
        assert client.protocol_version == "2026-07-28"
        deleting = asyncio.create_task(client.call_tool("notes_delete", TPS))
        await confirm_deletion(await desktop.tab())
        if (deleted := await deleting).is_error:  # The person took longer than the call waits.
            deleted = await client.call_tool("notes_delete", TPS)
        left = await client.call_tool("notes_search", {"workspaceUri": TPS["workspaceUri"], "query": "TPS"})
    assert deleted.content[0].text == "Deleted note-14."
    assert "note-14" not in left.content[0].text and "note-7" in left.content[0].text


async def test_with_tokens_and_nothing_else_the_caller_signs_in_and_finishes_the_call():
    env = {"ERAGATE_AUTH__MODE": "tokens", "ADA": "adas-token", "BO": "bos-token"}
    env |= {"ERAGATE_AUTH__TOKENS_ENV__ADA": "ADA", "ERAGATE_AUTH__TOKENS_ENV__BO": "BO"}
    async with (
        eragate("notes") as notes,
        eragate("serve", "--upstream", notes.url, env=env) as gateway,
        connect(gateway.url, capabilities={}, headers={"Authorization": "Bearer adas-token"}) as client,
    ):
        url = link_in((await client.call("notes_delete", TPS).result())["content"][0]["text"])
        assert [await submit(url, token=it, f0="0", f1="on") for it in (None, "bos-token")] == [403, 403]
        await confirm_deletion(url, "adas-token")
        assert (await client.call("notes_delete", TPS).result())["content"][0]["text"] == "Deleted note-14."
    assert "'ada', by their token, answered accept" in gateway.log and "s-token" not in gateway.log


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
