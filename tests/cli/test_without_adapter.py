"""A copy of `gateway/` alone, in processes that cannot import `adapters`."""

import asyncio
import json
import re
import shutil
import signal
import sysconfig
import venv
from pathlib import Path

import pytest
from mcp import Client

from tests.adapters.legacy.relay_peer import LegacyServer
from tests.gateway.ask.rig import answers_at, asks, submit
from tests.gateway.front.harness import ModernClient, fetch
from tests.login.conftest import desktop, issuer  # noqa: F401 (fixtures)
from tests.support.peers import ROOT
from tests.support.processes import eragate, run
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import Client as LegacyClient

NEEDS_IT = "needs the legacy adapter, and this copy of eragate has none"


class Copy:
    """An environment with the copy and our libraries. It does not read the `.pth` of an editable install."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        shutil.copytree(ROOT / "gateway", own / "gateway")
        (own / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        self.folder, self.python, self.program = folder, folder / "bin/python", folder / "bin/eragate"
        self.program.write_text(f"#!{self.python}\nfrom gateway.cli.main import main\nmain()\n")
        self.program.chmod(0o755)

    def run(self, *args):
        return run(self.program, *args, cwd=self.folder)

    def start(self, *args):
        return eragate(*args, cwd=self.folder, executable=self.program)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return Copy(tmp_path_factory.mktemp("alone"))


async def tools_at(url):
    async with Client(url) as client:
        assert client.protocol_version == "2026-07-28"
        return [it.name for it in (await client.list_tools()).tools]


async def test_the_copy_has_no_adapter_to_find(copy):
    look = "import gateway, importlib.util as it; print(it.find_spec('adapters'), gateway.__file__)"
    _, output, errors = await run(copy.python, "-c", look, cwd=copy.folder)
    assert output.startswith(f"None {copy.folder}"), errors


async def test_serve_fronts_the_notes_and_turns_an_old_client_away(copy):
    async with copy.start("serve") as gateway, LegacyClient(gateway.url) as old:
        assert "notes_delete" in await tools_at(gateway.url)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "old"}}
        assert (await old.request("initialize", hello).error())["data"]["supported"] == ["2026-07-28"]
    assert gateway.log.count(NEEDS_IT) == 1


async def test_serve_fronts_a_command(copy):
    async with copy.start("serve", "--", copy.program, "notes", "--stdio") as gateway:
        assert "notes_delete" in await tools_at(gateway.url)


@pytest.mark.parametrize("workers", [1, 2])
async def test_serve_has_mounts_a_store_a_status_and_a_reload(copy, tmp_path, workers):
    config, files = tmp_path / "gateway.toml", f'log.trace = "{tmp_path}/trace"\n'
    flags = "--store", tmp_path / "store.db", "--workers", workers, "--admin", "127.0.0.1:0"
    async with ScriptedServer([tool("first")]) as first, ScriptedServer([tool("second")]) as second:
        config.write_text(f'servers.one.url = "{first.url}"\n')
        async with copy.start("serve", "--config", config, *flags) as gateway:
            assert await tools_at(gateway.url) == ["first"]
            config.write_text(f'{files}servers.one.url = "{first.url}"\nservers.two.url = "{second.url}"\n')
            gateway.signal(signal.SIGHUP)
            await gateway.logged("Reloaded")
            assert await tools_at(gateway.url.replace("/one/", "/two/")) == ["second"]
            for page in ("", "status", "metrics"):
                assert (await fetch(f"{gateway.admin_url.rstrip('/')}/{page}")).status == 200
    assert "tools/list" in (tmp_path / "trace").read_text() and "Traceback" not in gateway.log


async def test_a_question_is_answered_on_its_page_even_after_a_restart(copy, tmp_path):
    async with ScriptedServer(answers={"tools/call": asks({"who": form()})}) as server:
        flags = "--upstream", server.url, "--ask", "link", "--store", tmp_path / "store.db"
        async with copy.start("serve", *flags) as gateway, ModernClient(gateway.url) as client:
            [page] = set(re.findall(r"/ask/\w+", str(await client.use().result())))
        async with copy.start("serve", *flags) as gateway, ModernClient(gateway.url) as client:
            assert await submit(gateway.url.replace("/mcp", page), f0="Ada") == 303
            assert (await client.use().result())["content"] == text("done")["content"]
    assert answers_at(server) == [{"who": {"action": "accept", "content": {"name": "Ada"}}}]


async def test_notes_check_and_compare_work_on_modern_servers(copy):
    async with copy.start("notes") as a, copy.start("notes") as b:
        assert "notes_delete" in await tools_at(a.url)
        for server in ((), ("--upstream", a.url), ("--", copy.program, "notes", "--stdio")):
            status, report, errors = await copy.run("check", "--verbose", *server)
            assert (status, "era: modern" in report) == (0, True), report + errors
        status, output, errors = await copy.run("compare", a.url, b.url, "--repeats", 2, "--json", "-")
    assert status == 0 and json.loads(output)["steps"], errors


async def test_login_signs_in_for_serve(copy, desktop, issuer, tmp_path):  # noqa: F811
    login = asyncio.create_task(copy.run("login", issuer.url))
    await desktop.visit(await desktop.tab())
    assert (await login)[0] == 0
    (config := tmp_path / "gateway.toml").write_text(
        f'upstreams.ours = {{ url = "{issuer.url}", login = true }}'
    )
    async with copy.start("serve", "--config", config) as gateway:
        assert await tools_at(gateway.url) == ["count"]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("stdio", ""),
        ("demo", ""),
        ("serve --upstream {url} --lift", ""),
        ("serve --listen-ws 127.0.0.1:0", ""),
        ("serve --config {config}", 'upstreams.old = {{ url = "{url}", era = "legacy" }}'),
        ("serve --config {config}", '[roots]\nallow = ["file:///work"]'),
        ("serve --config {config}", '[servers.one]\nurl = "{url}"\nroots.allow = ["file:///work"]'),
        ("check --config {config}", '[roots]\nallow = ["file:///work"]'),
        ("compare {url} {url}", ""),
    ],
)
async def test_what_needs_the_adapter_says_so_in_one_sentence(copy, tmp_path, command, settings):
    async with LegacyServer() as old:
        places = {"url": old.url, "config": tmp_path / "gateway.toml"}
        places["config"].write_text(settings.format(**places))
        status, _, errors = await copy.run(*(word.format(**places) for word in command.split()))
    assert (status, errors.count("\n")) == (2, 1) and errors.endswith(f"{NEEDS_IT}\n"), errors


async def test_a_server_that_turns_out_to_be_old_is_named_as_needing_the_adapter(copy):
    async with LegacyServer() as old:
        async with copy.start("serve", "--upstream", old.url) as gateway, ModernClient(gateway.url) as client:
            assert NEEDS_IT in (await client.use().error())["message"]
        status, report, errors = await copy.run("check", "--upstream", old.url)
    assert status == 1 and NEEDS_IT in " ".join((report + errors).split())
