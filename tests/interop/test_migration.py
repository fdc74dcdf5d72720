"""The story that docs/migration.md tells, with official clients and servers in processes of their own.

Nobody leaves before the end: every client keeps calling, and keeps a prompt open, through every step.
"""

import asyncio
import json
import re
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from tests.support import wire
from tests.support.peers import sdk1_python
from tests.support.processes import eragate, server_process
from tests.support.waiting import eventually, expecting

PEERS = Path(__file__).with_name("migration_peers")
PEOPLE = ("trent", "ivan", "alice")
"""They move at 3%, 41% and 79%. Were the hash ever to change, callers would change sides on an upgrade."""
TOKENS = {f"{name.upper()}_TOKEN": f"token-of-{name}" for name in PEOPLE}
ALL_OLD, ALL_NEW = ["old"] * 3, ["new"] * 3

SHADOW = '[shadow]\nupstream = "new"\ntools = ["search"]\n'
IGNORE = 'ignore = ["$..index"]\n'


@asynccontextmanager
async def crowd(python, url):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        python, PEERS / "crowd.py", url, stdin=pipe, stdout=pipe, limit=1 << 24
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def report_of(process):
    async with expecting("the clients to report", 60):
        line = await process.stdout.readline()
    assert line, "A client failed: see its traceback"
    return json.loads(line)


class Deployment:
    def __init__(self, file, old, new):
        self.file = file
        self.servers = {"old": old, "new": new}
        self.gateway = None
        self.crowds = []
        self._reloads = 0

    def write(self, extra="", **weights):
        people = ", ".join(f'{name} = "{name.upper()}_TOKEN"' for name in PEOPLE)
        text = f'[auth]\nmode = "tokens"\ntokens_env = {{ {people} }}\n[guard]\ncalls = 10\n'
        text += "slower_percent = 1e6\n"  # The machine's load must not decide.
        for name, weight in weights.items():
            text += f'[upstreams.{name}]\nurl = "{self.servers[name].url}"\nweight = {weight}\n'
        self.file.write_text(text + extra)

    async def reload(self, extra="", **weights):
        self.write(extra, **weights)
        self._reloads += 1
        self.gateway.signal(signal.SIGHUP)
        await self.gateway.logged("Reloaded", self._reloads)

    async def join(self, expected):
        """Each person connects anew with each SDK, and all who came earlier make more calls."""
        for each in self.crowds:
            each.stdin.write(json.dumps(list(TOKENS.values())[: len(expected)]).encode() + b"\n")
        assert [await report_of(each) for each in self.crowds] == [expected, expected]

    async def status(self, until=bool):
        async def wanted_status():
            async with http.get(self.gateway.admin_url.rstrip("/") + "/status") as reply:
                return status if until(status := await reply.json()) else None

        async with aiohttp.ClientSession() as http:
            return await eventually(wanted_status, "the status to change")

    async def may_raise_weight(self):
        status = await self.status(lambda status: status["raise_weight"]["answer"] != "wait")
        return status["raise_weight"]["answer"]


@pytest.fixture
async def deployment(tmp_path):
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(server_process(sdk1_python(), PEERS / "old_server.py"))
        new = await stack.enter_async_context(server_process(sys.executable, PEERS / "new_server.py"))
        it = Deployment(tmp_path / "eragate.toml", old, new)
        it.write(old=100)
        serving = eragate("serve", "--config", it.file, "--admin", "127.0.0.1:0", env=TOKENS)
        it.gateway = await stack.enter_async_context(serving)
        for python in (sdk1_python(), sys.executable):
            it.crowds.append(await stack.enter_async_context(crowd(python, it.gateway.url)))
        yield it


@pytest.mark.timeout(300)
async def test_a_live_deployment_moves_to_its_modern_server_and_no_call_fails_or_strays(deployment):
    it, gateway = deployment, deployment.gateway

    # 1. In front of today's server, nothing changes.
    await it.join(ALL_OLD)

    # 2. The new server gets mirrored reads, and no client. The differences turn out to be harmless.
    await it.reload(SHADOW, old=100, new=0)
    await it.join(ALL_OLD)
    assert await it.may_raise_weight() == "no"
    paths = {each["path"] for each in (await it.status())["shadow"]["mismatches"]}
    assert paths == {"$.structuredContent.index", "$.content[*].text.index"}
    await it.reload(SHADOW + IGNORE, old=100, new=0)
    assert await it.may_raise_weight() == "yes"
    assert not [row for row in (await it.status())["census"] if row["era"] == "modern" and row["calls"]]

    # 3. Callers move over, one way.
    await it.reload(SHADOW + IGNORE, old=95, new=5)
    await it.join(["new", "old", "old"])
    assert await it.may_raise_weight() == "yes"
    await it.reload(SHADOW + IGNORE, old=50, new=50)
    await it.join(["new", "new", "old"])

    # 4. Two people find the new server's bug. The guard moves that tool, and a typo changes nothing.
    async with (
        wire.connect(gateway.url, headers={"Authorization": "Bearer token-of-trent"}) as trent,
        wire.connect(gateway.url, headers={"Authorization": "Bearer token-of-ivan"}) as ivan,
        expecting("the guard to trip"),
    ):
        while "GUARD TRIPPED" not in gateway.log:
            await asyncio.gather(*(each.call("export").result() for each in [trent, ivan] * 5))
        assert not (await trent.call("export").result())["isError"]
    assert await it.may_raise_weight() == "no"
    it.write("wieght = 0\n", old=100, new=50)
    gateway.signal(signal.SIGHUP)
    await gateway.logged("wieght")
    await it.join(["new"])

    # 5. The rollback, and the second attempt.
    await it.reload(old=100, new=0)
    await it.join(["old"])
    await it.reload(old=0, new=100)
    await it.join(ALL_NEW)

    unmet = [line["text"] for line in (await it.status())["raise_weight"]["conditions"] if not line["met"]]
    assert unmet[0].startswith("export failed on the modern server")

    # 6. The old server leaves the settings, and still serves the sessions that it began.
    await it.reload(new=100)
    await it.join(["new"])

    # Only now are the prompts answered. Each write ran once, on the side that answered it.
    claimed = {"old": [], "new": []}
    for each in it.crowds:
        each.stdin.close()
        for person in await report_of(each):
            assert person["prompts"] == 1
            for note, side in person["writes"].items():
                claimed[side].append(note)
    for side, server in it.servers.items():
        await server.stop()
        assert sorted(re.findall(r"^(?:saved|deleted) (\S+)", server.log, re.M)) == sorted(claimed[side])

    # 7. The census says who is left.
    status = await it.status()
    census = {(row["name"], row["era"]): row for row in status["census"] if row["name"] != "wire"}
    needs_adapter = {key: not row["speaks_modern"] for key, row in census.items()}
    assert needs_adapter == {("sdk1", "legacy"): True, ("sdk2", "legacy"): False, ("sdk2", "modern"): False}
    assert [row["errors"] for row in census.values()] == [0, 0, 0]
    assert census["sdk1", "legacy"]["features"] == ["elicitation"]
    assert status["retire_adapter"]["answer"] == "no"
