"""One real agent deletes a note through a real gateway. Arguments: AGENT, its program, a folder, and any
flags for `eragate serve` beside `--upstream`.

It runs in a network namespace of its own, so the model, the servers and Chromium are all started here.
"""

import asyncio
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from aiohttp.test_utils import TestServer

from tests.interop.ask_peers.model import MockModel
from tests.interop.ask_peers.person import Desktop, confirm_deletion
from tests.support.processes import eragate, run

PROMPT = "Delete my TPS report"
SECONDS = 100


def gemini(home, model_url, gateway_url):
    """Writes its settings. Gives its variables and arguments."""
    settings = {
        "mcpServers": {"mine": {"httpUrl": gateway_url, "trust": True}},
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    (home / ".gemini").mkdir()
    (home / ".gemini/settings.json").write_text(json.dumps(settings))
    variables = {"GEMINI_API_KEY": "made-up", "GOOGLE_GEMINI_BASE_URL": model_url}
    return variables, ["--model", "gemini-2.5-flash", "--prompt", PROMPT]


def opencode(home, model_url, gateway_url):
    options = {"baseURL": f"{model_url}/v1", "apiKey": "made-up"}
    settings = {
        "mcp": {"mine": {"type": "remote", "url": gateway_url}},
        "provider": {"mock": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"one": {}}}},
        "model": "mock/one",
        "autoupdate": False,
        "share": "disabled",
    }
    (home / "opencode.json").write_text(json.dumps(settings))
    downloads = ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return {f"OPENCODE_DISABLE_{each}": "true" for each in downloads}, ["run", PROMPT]


def claude(home, model_url, gateway_url):
    servers = json.dumps({"mcpServers": {"mine": {"type": "http", "url": gateway_url}}})
    variables = {"ANTHROPIC_API_KEY": "made-up", "ANTHROPIC_BASE_URL": model_url}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "ENABLE_TOOL_SEARCH": "false"}
    return variables, ["-p", PROMPT, "--mcp-config", servers, "--allowedTools", "mcp__mine"]


def codex(home, model_url, gateway_url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "one"
        model_provider = "mock"
        analytics.enabled = false
        model_providers.mock = {{ name = "mock", base_url = "{model_url}/v1", wire_api = "responses" }}
        [mcp_servers.mine]
        url = "{gateway_url}"
        required = true
        default_tools_approval_mode = "approve"
    """)
    return {}, ["exec", "--skip-git-repo-check", PROMPT]


async def delete_note(set_up, program, home, flags):
    desktop, model = Desktop(home), MockModel()

    async def person():
        await confirm_deletion(await desktop.tab(seconds=SECONDS))

    async with (
        TestServer(model.app) as api,
        eragate("notes") as notes,
        eragate("serve", "--upstream", notes.url, *flags, env={"BROWSER": desktop.browser}) as gateway,
    ):
        variables, arguments = set_up(home, f"http://127.0.0.1:{api.port}", gateway.url)
        variables |= {"HOME": home, "PATH": os.environ["PATH"]}
        cleared = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        answering = asyncio.create_task(person())
        status, output, errors = await run(*cleared, program, *arguments, cwd=home, seconds=SECONDS)
        print(output, errors)
        if desktop.opened:
            await answering
    return {"status": status, "output": output, "heard": model.heard, "tabs": len({*desktop.opened})}


if __name__ == "__main__":
    agent, program, folder, *flags = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        set_up = {"gemini": gemini, "opencode": opencode, "claude": claude, "codex": codex}[agent]
        seen = asyncio.run(delete_note(set_up, program, Path(folder), flags))
    json.dump(seen, sys.stdout)
