"""`eragate compare` with servers on stdio."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.adapters.legacy.servers.runs import Runs
from tests.support.peers import junit_python, sdk1_python
from tests.support.processes import ERAGATE, run, server_process
from tests.support.real_servers import new_git, old_git

LIBRARY = Path(__file__).with_name("compare_peers") / "library.py"


def line(*words):
    return shlex.join(map(str, words))


async def compare(*arguments):
    status, output, errors = await run(
        ERAGATE, "compare", "--repeats", 2, "--json", "-", *arguments, seconds=110
    )
    assert status in (0, 1), errors
    return status, json.loads(output)


async def test_a_1x_server_on_stdio_is_the_same_as_its_2x_port():
    status, report = await compare(
        *("--a-command", line(sdk1_python(), LIBRARY, "stdio")),
        *("--b-command", line(sys.executable, LIBRARY, "stdio")),
        *("--scenario", LIBRARY.with_suffix(".toml")),
    )
    assert (status, report["a"]["version"], report["b"]["version"]) == (0, "2025-11-25", "2026-07-28")
    [borrow] = [step for step in report["steps"] if step["name"] == "borrow"]
    for arm, question in ("a", "elicitation/create"), ("b", "input_required"):
        captions = [arrow["caption"] for arrow in borrow[arm]["sequence"]]
        assert (captions[1]["title"], captions[-1]["details"]) == (question, ["Flatland, for 7 days"])


async def test_a_command_that_exits_on_the_probe_is_compared_with_a_url_and_leaves_no_child(tmp_path):
    (folder := tmp_path / "with space").mkdir()
    runs = Runs(folder)
    async with server_process(sys.executable, LIBRARY) as server:
        status, report = await compare(server.url, "--b-command", line(*runs.command("exit"), "secret"))
    assert (status, report["a"]["version"], report["b"]["version"]) == (1, "2026-07-28", "2025-11-25")
    assert runs.started() and not runs.alive()
    assert "secret" not in json.dumps(report)


READ_JUNIT = """
import json, sys, junitparser
[suite] = junitparser.JUnitXml.fromfile(sys.argv[1])
cases = {it.name: [[each.text for each in it.result], it.system_out] for it in suite}
print(json.dumps([suite.tests, suite.failures, cases]))
"""


async def test_a_real_port_is_gated_against_the_saved_file_of_a_server_that_is_gone(tmp_path):
    (gone := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.join(old_git())} "$@"\n')
    gone.chmod(0o700)
    saved, junit = tmp_path / "git.json", tmp_path / "junit.xml"
    assert (await run(ERAGATE, "compare", "--a-command", gone, "--save", saved))[0] == 0
    gone.unlink()

    gate = saved, "--b-command", shlex.join(new_git()), "--fail-on", "breaking"
    status, report = await compare(*gate, "--junit", junit)
    found = {it["path"]: it["breaking"] for step in report["steps"] for it in step["differences"]}
    narrower = "$.tools.git_add.inputSchema.properties.files.minItems"
    hints = {f"$.tools.{name}.annotations": False for name in report["tools_not_called"]}
    assert (status, len(hints)) == (1, 12)
    assert found == {narrower: True, "$.tools.git_show.description": False, **hints}

    tests, failures, cases = json.loads((await run(junit_python(), "-c", READ_JUNIT, junit))[1])
    assert (tests, failures, list(cases)) == (4, 1, [step["name"] for step in report["steps"]])
    [failure], allowed = cases["tools/list"]
    assert (failure.startswith(f"{narrower} is breaking"), len(allowed.splitlines())) == (True, 13)
    assert (await compare(*gate, "--ignore", narrower))[0] == 0


DYING = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    if request.get("params", {}).get("name") in sys.argv:
        sys.exit(3)
    greeting = {"protocolVersion": "2025-11-25", "capabilities": {}}
    if "id" in request:
        result = greeting if request["method"] == "initialize" else {"tools": [], "content": []}
        refusal = {"error": {"code": -32601, "message": "No"}} if request["method"][0] in "pr" else None
        answer = refusal or {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


async def test_a_step_that_kills_its_command_differs_and_the_next_gets_a_new_one(tmp_path):
    (file := tmp_path / "s.toml").write_text('[[steps]]\ntool = "fatal"\n[[steps]]\ntool = "fine"\n')
    server = line(sys.executable, "-c", DYING)
    _, report = await compare("--a-command", server, "--b-command", f"{server} fatal", "--scenario", file)
    assert [(it["name"], len(it["differences"])) for it in report["steps"]][1:] == [("fatal", 1), ("fine", 0)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--a-command", "x"], "each take the place of one URL"),
        (["--a-command", "x", "--b-command", "'x"], "--b-command: No closing quotation"),
        (["--a-command", "x", "--b-command", " "], "--b-command: It is empty"),
        (["--a-command", "x", "--b-command", "./absent"], "Cannot start the server ./absent"),
        (["--a-command", "x", "--b-command", line(sys.executable, "-c", "exit('No key')")], "No key"),
    ],
)
async def test_a_command_that_cannot_be_run_is_named_with_the_cause(arguments, words):
    status, _, errors = await run(ERAGATE, "compare", *arguments)
    assert (status, words in errors, "Traceback" in errors) == (2, True, False), errors
