"""The commands on a Windows Python, under Wine. `.ci/wine` sets it up."""

import json
import os
import signal
import socket
from subprocess import DEVNULL, PIPE, Popen

import psutil
import pytest

from tests.support.peers import PEERS, ROOT, _existing, program
from tests.support.processes import run, server_process
from tests.support.scripted import ScriptedServer, tool
from tests.support.stdio_host import hosted
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import connect

WINE = PEERS.resolve() / "wine"
MAIN = "from gateway.cli.main import main; main()"
NPX = '@echo off\r\npython "%~dp0launcher.py" %*\r\n'
"""As npm installs it: a batch file that hands its arguments to a program."""
LAUNCHER = """
import json, pathlib, subprocess, sys
from gateway.cli.main import main
pathlib.Path(__file__).with_name("arguments.json").write_text(json.dumps(sys.argv[1:]))
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", sys.argv[1]], stdin=subprocess.DEVNULL)
sys.argv[1:] = ["notes", "--stdio"]
main()
"""


def windows(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture
def env():
    return {
        "WINEPREFIX": str(WINE / "prefix"),
        "WINEDEBUG": "-all",
        "WINEPATH": ";".join(windows(WINE / folder) for folder in ("python", "python/Library/bin")),
        "PYTHONPATH": windows(ROOT),
    }


@pytest.fixture(scope="module")
def eragate():
    """The command. An idle shell starts Wine's services, which would hold a test's pipes open for seconds."""
    _existing(WINE / "installed", "needs a Windows Python, which .ci/wine installs")
    env = {**os.environ, "WINEPREFIX": str(WINE / "prefix")}
    with Popen([program("wine"), "cmd"], env=env, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as shell:
        shell.stdout.read(1)
        yield program("wine"), WINE / "python/python.exe", "-c", MAIN
        shell.stdin.write(b"exit\r\n")


def running_with(argument):
    return [each for each in psutil.process_iter(["cmdline"]) if argument in (each.info["cmdline"] or ())]


@pytest.mark.parametrize("ending", ["closed", "killed"])
async def test_stdio_starts_a_batch_file_whose_process_tree_ends_with_it(eragate, env, tmp_path, ending):
    (folder := tmp_path / "Program Files").mkdir()
    (folder / "npx.cmd").write_text(NPX)
    (folder / "launcher.py").write_text(LAUNCHER)
    env["WINEPATH"] += ";" + windows(folder)
    mark = f"grandchild-{os.getpid()}-{ending}"
    arguments = [mark, "*.md", "http://127.0.0.1/?a=1&b=2", "C:\\My Notes\\", '{"a": "b c"}', ""]
    # The handshake waits for three Pythons to start in turn, which under Wine takes 8 s on an idle machine.
    async with hosted(*eragate, "stdio", "--", "npx", *arguments, env=env, seconds=3 * PATIENCE) as host:
        assert "notes_search" in str(await host.ask("tools/list"))
        assert json.loads((folder / "arguments.json").read_text()) == arguments
        assert len(running_with(mark)) >= 3
        if ending == "closed":
            host.process.stdin.close()
            assert await host.wait() == 0
        else:
            host.process.kill()
        await eventually(lambda: not running_with(mark), "the process tree to end")


async def test_serve_answers_and_drains_at_ctrl_c(eragate, env):
    async with server_process(*eragate, "serve", "--listen", "127.0.0.1:0", env=env) as gateway:
        async with connect(gateway.url) as client:
            assert (await client.request("tools/list").result())["tools"]
        gateway.signal(signal.SIGINT)
        await gateway.logged("Draining")
        assert await gateway.wait() == 0


async def test_check_prints_any_name_to_a_pipe(eragate, env):
    async with ScriptedServer([tool("検索") | {"title": "検索"}]) as server:
        _, output, errors = await run(*eragate, "check", "--verbose", "--upstream", server.url, env=env)
    assert "検索" in output and "found." in output, errors


async def test_check_says_that_a_server_which_is_down_refuses(eragate, env):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"
        status, output, errors = await run(*eragate, "check", "--upstream", url, env=env)
    assert (status, "Connection refused" in output) == (1, True), output + errors


async def test_the_demo_plays_to_its_end(eragate, env):
    status, output, errors = await run(*eragate, "demo", env=env)
    assert (status, "Refused. A root is only a hint" in output) == (0, True), output + errors
