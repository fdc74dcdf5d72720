import asyncio
import json
import os
from contextlib import AsyncExitStack, suppress
from itertools import count
from subprocess import PIPE

import aiohttp
import pytest

from tests.login.issuer import protected_server
from tests.support.error_ids import without_id
from tests.support.processes import ERAGATE
from tests.support.waiting import eventually, expecting

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


class Desktop:
    """One person's machine: a folder of sign-ins, and a browser that only notes what it is given."""

    def __init__(self, folder):
        self.sign_ins = folder / "eragate/sign-ins"
        self._tabs = folder / "tabs"
        self._tabs.touch()
        self.browser = folder / "browser"
        self.browser.write_text(f"#!/bin/sh\necho \"$1\" >> '{self._tabs}'\n")
        self.browser.chmod(0o755)

    @property
    def tabs(self):
        return self._tabs.read_text().split()

    @property
    def record(self):
        (file,) = self.sign_ins.glob("*.json")
        return json.loads(file.read_text())

    async def tab(self, number=1):
        await eventually(lambda: len(self.tabs) >= number, f"tab {number}")
        return self.tabs[number - 1]

    async def visit(self, link):
        """The text of the page that the link ends at."""
        async with aiohttp.ClientSession() as http, http.get(link) as page:
            return await page.text()


class Copy:
    """One `eragate stdio`, as its host sees it."""

    def __init__(self, process):
        self.process = process
        self.notices = []
        self._ids = count(1)

    async def ask(self, method, **params):
        self._write({"id": (id := next(self._ids)), "method": method, "params": params})
        while "id" not in (message := await self._hear()):
            pass
        assert message["id"] == id
        return message

    async def greet(self):
        if "result" in (response := await self.ask("initialize", **HELLO)):
            self._write({"method": "notifications/initialized"})
        return response

    async def tools(self):
        return [tool["name"] for tool in (await self.ask("tools/list"))["result"]["tools"]]

    async def call(self, tool="count"):
        """The text of the result or the error."""
        response = await self.ask("tools/call", name=tool, arguments={})
        return (
            response["error"]["message"] if "error" in response else response["result"]["content"][0]["text"]
        )

    async def until_admitted(self):
        """Like a host, it lists the tools again only when it is told to."""
        if await self.tools() == ["eragate_sign_in"]:
            while "notifications/tools/list_changed" not in self.notices:
                await self._hear()
        assert await self.tools() == ["count"]

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def _write(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def _hear(self):
        async with expecting("a message"):
            message = without_id(json.loads(await self.process.stdout.readline()))
        self.notices.append(message.get("method"))
        return message


@pytest.fixture
def desktop(tmp_path, monkeypatch):
    desktop = Desktop(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("BROWSER", str(desktop.browser))
    return desktop


@pytest.fixture
async def issuer():
    async with protected_server() as issuer:
        yield issuer


@pytest.fixture
async def launch(desktop):
    async with AsyncExitStack() as running:

        async def launch(url, *flags, **env):
            argv = (ERAGATE, "stdio", "--upstream", url, *flags)
            copy = Copy(
                await asyncio.create_subprocess_exec(*argv, env=os.environ | env, stdin=PIPE, stdout=PIPE)
            )
            running.push_async_callback(copy.kill)
            return copy

        yield launch


@pytest.fixture
async def signed_in(desktop, issuer):
    """A sign-in that is made in this process, which has imported the SDK already."""
    from gateway.login.record import SignInKeeper
    from gateway.login.visit import BrowserVisit
    from gateway.settings.models import UpstreamSettings

    links = asyncio.Queue()
    visit = BrowserVisit(
        SignInKeeper(UpstreamSettings(url=issuer.url)), links.put_nowait, opens_browser=False
    )
    running = asyncio.create_task(visit.run(None, None))
    async with expecting("a sign-in"):
        await desktop.visit(await links.get())
        await running
