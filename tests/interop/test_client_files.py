"""Each client's file is served, and `check --entries` points that client at the mounts."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.cli import check
from gateway.settings.client_files.writing import CLIENTS
from gateway.settings.servers_file import read_servers_file
from tests.support import peers
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import ScriptedServer, tool
from tests.support.stdio_host import hosted
from tests.support.wire import connect

SECRET = "hunter2-of-the-crm"
NOTES = {"command": ERAGATE, "args": ["notes", "--stdio"]}


def documented_file(client, url):
    """The name and content of a file with a command and a URL, in the form of that client's manual."""

    def crm(token, key="url", **more):
        return {**more, key: url, "headers": {"Authorization": f"Bearer {token}"}}

    if client == "codex":
        notes = f"[mcp_servers.notes]\ncommand = '{ERAGATE}'\nargs = ['notes', '--stdio']\n"
        return ".codex/config.toml", f"{notes}[mcp_servers.crm]\nurl = '{url}'\nbearer_token_env_var = 'KEY'"
    stdio, local = {"type": "stdio", **NOTES}, {"type": "local", "command": [ERAGATE, "notes", "--stdio"]}
    remote = {"command": "npx", "args": ["mcp-remote", url, "--header", "Authorization:Bearer ${KEY}"]}
    name, key, notes, entry = {
        "claude-code": (".mcp.json", "mcpServers", stdio, crm("${KEY}", type="http")),
        "claude-desktop": ("claude_desktop_config.json", "mcpServers", NOTES, remote),
        "cursor": (".cursor/mcp.json", "mcpServers", NOTES, crm("${env:KEY}")),
        "gemini": (".gemini/settings.json", "mcpServers", NOTES, crm("$KEY", "httpUrl")),
        "opencode": ("opencode.json", "mcp", local, crm("{env:KEY}", type="remote")),
        "vscode": (".vscode/mcp.json", "servers", stdio, crm("${env:KEY}", type="http")),
        "windsurf": ("mcp_config.json", "mcpServers", NOTES, crm("${env:KEY}", "serverUrl")),
        "zed": (".zed/settings.json", "context_servers", NOTES, crm(SECRET)),
    }[client]
    return name, json.dumps({key: {"notes": notes, "crm": entry}})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "CODEX_HOME", "GEMINI_CLI_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": tmp_path, "KEY": SECRET, "ALICE": "hers", "MCP_TOKEN": "hers"}.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "tokens.toml").write_text('auth = { mode = "tokens", tokens_env.alice = "ALICE" }')


def saved(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def entries(client, *flags):
    result = CliRunner().invoke(
        check.command, [*map(str, flags), "--entries", client], catch_exceptions=False
    )
    assert result.exit_code == 0 and SECRET not in result.output and "hers" not in result.output
    return result.stdout


def address_of(gateway):
    return gateway.url.split("/")[2]


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_clients_file_is_served_and_its_entries_read_back_to_the_mounts(client, tmp_path):
    async with ScriptedServer([tool("find")]) as server:
        name, text = documented_file(client, server.url)
        flags = "--servers", saved(tmp_path / "shop" / name, text), "--config", tmp_path / "tokens.toml"
        async with eragate("serve", *flags) as gateway:
            written = entries(client, *flags, "--listen", address_of(gateway))
            copy = saved(tmp_path / "desk" / name, written.replace("YOUR_TOKEN", "hers"))
            read = read_servers_file(copy)
            assert (list(read.servers), read.warnings) == (["notes", "crm"], [])
            for mount, known in (("notes", "notes_search"), ("crm", "find")):
                entry = read.servers[mount]
                assert entry["url"] == f"http://{address_of(gateway)}/{mount}/mcp"
                async with connect(entry["url"], headers=entry["headers"]) as session:
                    listed = await session.request("tools/list").result()
                    assert known in [each["name"] for each in listed["tools"]]
    assert server.exchanges[-1].headers["Authorization"] == f"Bearer {SECRET}"


async def test_entries_use_the_public_url_and_leave_problems_to_standard_error(tmp_path):
    servers = {"My notes": NOTES, "broken": {"url": "${UNSET}"}, "off": NOTES | {"disabled": True}}
    file = saved(tmp_path / "mcp.json", json.dumps({"mcpServers": servers}))
    flags = "--servers", file, "--upstream", "http://127.0.0.1:9/mcp", "--allow-anyone", "--entries", "cursor"
    public = {"ERAGATE_HTTP__PUBLIC_URL": "https://tools.example/gate/mcp"}
    status, output, errors = await run(ERAGATE, "check", *flags, env=public)
    assert json.loads(output)["mcpServers"] == {
        "eragate": {"url": "https://tools.example/gate/mcp"},
        "My-notes": {"url": "https://tools.example/gate/My-notes/mcp"},
    }
    assert status == 1 and "'broken' is not served" in errors


async def test_claude_desktops_entry_is_a_command_that_reaches_the_mount(tmp_path):
    file = saved(tmp_path / "mcp.json", json.dumps({"mcpServers": {"notes": NOTES}}))
    flags = "--servers", file, "--config", tmp_path / "tokens.toml"
    async with eragate("serve", *flags) as gateway:
        everywhere = address_of(gateway).replace("127.0.0.1", "0.0.0.0")
        entry = json.loads(entries("claude-desktop", *flags, "--listen", everywhere))["mcpServers"]["notes"]
        assert (entry["command"], entry["args"][2]) == (ERAGATE, gateway.url)
        async with hosted(entry["command"], *entry["args"]) as host:
            assert "notes_search" in str(await host.ask("tools/list"))


@pytest.mark.parametrize("agent", ["gemini", "opencode"])
async def test_a_real_agent_connects_with_its_entries(agent, tmp_path):
    scene = sys.executable, "-m", "tests.interop.test_client_files", agent, peers.agent(agent), tmp_path
    path = f"{peers.node().parent}{os.pathsep}{os.environ['PATH']}"
    status, output, errors = await run(*peers.loopback_only(), *scene, env={"PATH": path}, seconds=100)
    assert status == 0, errors
    assert set(re.findall(r"✓ (\w+)", output)) == {"notes", "crm"}, output


async def list_servers_in(agent, program, home):
    """Runs in a network namespace of its own, so the server and the gateway are started here."""
    async with ScriptedServer([tool("find")]) as server:
        name, text = documented_file(agent, server.url)
        flags = "--servers", saved(home / "shop" / name, text), "--config", home / "tokens.toml"
        async with eragate("serve", *flags, "--listen", "127.0.0.1:8080"):
            saved(home / "desk" / name, entries(agent, *flags))
            variables = {
                "HOME": home / "desk",
                "PATH": os.environ["PATH"],
                "MCP_TOKEN": "hers",
                "NO_COLOR": 1,
            }
            variables |= {"GEMINI_API_KEY": "made-up", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
            variables |= {f"OPENCODE_DISABLE_{each}": "true" for each in ("MODELS_FETCH", "DEFAULT_PLUGINS")}
            variables |= {"GEMINI_CLI_NO_RELAUNCH": "true"}
            cleared = "env", "-i", *(f"{name}={value}" for name, value in variables.items())
            print(*await run(*cleared, program, "mcp", "list", cwd=home / "desk", seconds=90))


if __name__ == "__main__":
    asyncio.run(list_servers_in(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
