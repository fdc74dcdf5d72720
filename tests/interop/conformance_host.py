"""The client under the conformance suite's test: a legacy host that does everything through `eragate stdio`.

Its arguments are a folder of its own and the scenario's URL. It also plays a person who approves at once.
"""

import fcntl
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

AT_ONCE = 3
"""The suite starts all its scenarios together."""
WAITING = "eragate_sign_in"
BROWSER = f"#!{sys.executable} -S\nimport sys, urllib.request\nurllib.request.urlopen(sys.argv[1])\n"
NOT_TRIED = ("client-credentials-jwt", "enterprise-managed", "dpop", "wif-jwt-bearer")
"""The suite runs these too, but does not score them."""

folder, url = Path(sys.argv[1]), sys.argv[2]
scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
ids = count(1)


def wait_for_turn():
    for number in cycle(range(AT_ONCE)):
        turn = os.open(folder / f"turn-{number}", os.O_CREAT | os.O_WRONLY)
        with suppress(BlockingIOError):
            return fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(turn)
        time.sleep(0.2)
    return None


def launch():
    home = folder / scenario.replace("/", "-")
    home.mkdir()
    (browser := home / "browser").write_text(BROWSER)
    browser.chmod(0o755)
    flags = ["--client-metadata-url", "https://conformance-test.local/client-metadata.json"]
    if "client_secret" in context:
        flags = ["--client-id", context["client_id"], "--client-secret-env", "SECRET"]
        flags += ["--client-credentials"] * ("client-credentials" in scenario)
    env = {"XDG_STATE_HOME": str(home), "BROWSER": str(browser), "SECRET": context.get("client_secret", "")}
    argv = [Path(sys.executable).with_name("eragate"), "stdio", "--upstream", url, *flags]
    return subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def send(**message):
    gateway.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    gateway.stdin.flush()


def ask(method, **params):
    """The result, or an empty one after an error. It asks again for as long as a sign-in is under way."""
    send(id=next(ids), method=method, params=params)
    while "method" in (message := json.loads(gateway.stdout.readline())):
        if message["method"] == "elicitation/create":
            fields = message["params"]["requestedSchema"]["properties"]
            content = {name: field.get("default", True) for name, field in fields.items()}
            send(id=message["id"], result={"action": "accept", "content": content})
    print(method, text := json.dumps(message))
    if "try again" in text.lower():
        time.sleep(0.2)
        return ask(method, **params)
    return message.get("result", {})


def use_everything():
    capabilities = {"elicitation": {}, "roots": {}, "sampling": {}}
    hello = {"protocolVersion": "2025-11-25", "clientInfo": {"name": "host", "version": "1"}}
    if not (offered := ask("initialize", capabilities=capabilities, **hello)):
        return
    send(method="notifications/initialized")
    if "no-prefetch" in scenario:
        ask("skills/list")
        return
    if [tool["name"] for tool in ask("tools/list").get("tools", [])] == [WAITING]:
        ask("tools/call", name=WAITING)
    tools = ask("tools/list").get("tools", [])
    calls = context.get("toolCalls") or map(usual_call, tools)
    if scenario.endswith("preservation"):
        calls = [{"name": tools[1]["name"], "arguments": {"schema": tools[0]["inputSchema"]}}]
    for call in calls:
        ask("tools/call", **call)
    if "resources" in offered["capabilities"]:
        for resource in ask("resources/list").get("resources", []):
            ask("resources/read", uri=resource["uri"])
    if "prompts" in offered["capabilities"]:
        for prompt in ask("prompts/list").get("prompts", []):
            ask("prompts/get", name=prompt["name"])


def usual_call(tool):
    properties = tool["inputSchema"].get("properties", {}).items()
    values = {"number": 2, "integer": 2, "string": "text", "boolean": True}
    arguments = {name: values[it["type"]] for name, it in properties if it.get("type") in values}
    return {"name": tool["name"], "arguments": arguments}


if not any(name in scenario for name in NOT_TRIED):
    wait_for_turn()
    with launch() as gateway:
        use_everything()
