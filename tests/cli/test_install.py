"""What a user installs works without the checkout: from a wheel or a git URL, with uv or pipx."""

import json
import re
import sys
import zipfile
from pathlib import Path

import aiohttp
import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.peers import ROOT, installer, newest_python, program, sdk1_python
from tests.support.processes import eragate, run
from tests.support.redis import redis_server

INSTALL_SECONDS = 300
pytestmark = pytest.mark.timeout(2 * INSTALL_SECONDS)


@pytest.fixture
def wheel(tmp_path):
    [built] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    return f"./{Path(built).name}"


@pytest.fixture
def git_url():
    program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def elsewhere(tmp_path):
    """Where a command runs: outside the clone, with no tool installed yet."""
    env = {
        "PYTHONPATH": "",
        "UV_CACHE_DIR": str(tmp_path / "uv-cache"),
        "UV_TOOL_DIR": str(tmp_path / "uv"),
        "UV_TOOL_BIN_DIR": str(tmp_path / "bin"),
        "UV_PYTHON": sys.executable,
        "PIPX_HOME": str(tmp_path / "pipx"),
        "PIPX_BIN_DIR": str(tmp_path / "bin"),
        "PIPX_MAN_DIR": str(tmp_path / "man"),
        # pipx would use the uv beside it, which its users need not have.
        "PIPX_DEFAULT_BACKEND": "pip",
    }
    return {"cwd": tmp_path, "env": env}


async def succeed(*command, **where):
    status, output, errors = await run(*command, **where, seconds=INSTALL_SECONDS)
    assert status == 0, errors
    return output, errors


async def delete_a_note(url):
    """The official 1.x client answers a form."""
    plan = {
        "transport": "streamable-http",
        "target": url,
        "calls": [("notes_delete", {"title": "TPS report", "workspaceUri": "file:///work/notes"})],
        "answer": {"note_id": "note-14", "confirm": True},
        "roots": [],
    }
    client = sdk1_python(), ROOT / "tests/interop/peers/sdk1_client.py"
    output, _ = await succeed(*client, input=json.dumps(plan).encode())
    seen = json.loads(output)
    assert [question["method"] for question in seen["asked"]] == ["elicitation/create"]
    assert "Deleted note-14" in seen["results"][0]["content"][0]["text"]


async def test_the_wheel_has_every_file_of_the_source_and_runs_the_demo(wheel, elsewhere, tmp_path):
    unpacked = tmp_path / "unpacked"
    with zipfile.ZipFile(tmp_path / wheel) as archive:
        archive.extractall(unpacked)

    def files(root):
        found = (path for package in ("gateway", "adapters") for path in (root / package).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix != ".pyc" and path.name[0] != "."}

    assert files(unpacked) == files(ROOT)
    start = "import gateway.cli.main as cli; print(cli.__file__); cli.main()"
    output, _ = await succeed(sys.executable, "-c", start, "demo", cwd=unpacked)
    assert output.startswith(str(unpacked)) and "Deleted note-14." in output


@pytest.mark.parametrize("source", ["wheel", "git_url"])
@pytest.mark.parametrize("runner", ["uvx --from", "pipx run --spec"])
async def test_one_command_runs_the_demo_with_no_clone_and_no_extra(runner, source, elsewhere, request):
    tool, *flags = runner.split()
    command = installer(tool), *flags, request.getfixturevalue(source), "eragate", "demo"
    output, _ = await succeed(*command, **elsewhere)
    assert "Deleted note-14." in output


@pytest.mark.parametrize(
    ("install", "source", "spelling"),
    [("uv tool install", "git_url", "eragate[redis] @ {}"), ("pipx install", "wheel", "{}[redis]")],
)
async def test_the_command_is_installed_with_an_extra(install, source, spelling, elsewhere, request):
    tool, *words = install.split()
    await succeed(installer(tool), *words, spelling.format(request.getfixturevalue(source)), **elsewhere)
    installed = elsewhere["cwd"] / "bin/eragate"
    async with redis_server() as redis, eragate("notes", executable=installed, **elsewhere) as server:
        flags = "--upstream", server.url, "--store", redis.url, "--admin", "127.0.0.1:0"
        async with eragate("serve", *flags, executable=installed, **elsewhere) as gateway:
            await delete_a_note(gateway.url)
            async with aiohttp.request("GET", gateway.admin_url) as page:
                assert (page.status, page.content_type) == (200, "text/html")


async def test_the_newest_python_runs_the_demo_and_an_elicitation_with_no_warning(wheel, elsewhere):
    await succeed(installer("uv"), "tool", "install", "--python", newest_python(), wheel, **elsewhere)
    installed = elsewhere["cwd"] / "bin/eragate"
    assert installed.resolve().with_name("python").resolve() == newest_python().resolve()
    elsewhere["env"]["PYTHONWARNINGS"] = "default"

    output, errors = await succeed(installed, "demo", **elsewhere)
    assert "Deleted note-14." in output and not errors, errors
    async with (
        eragate("notes", executable=installed, **elsewhere) as server,
        eragate("serve", "--upstream", server.url, executable=installed, **elsewhere) as gateway,
    ):
        await delete_a_note(gateway.url)
    assert not re.search("Warning|Traceback", server.log + gateway.log)
