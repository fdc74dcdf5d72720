"""The gateway under the soak: its settings, its reloads, and what it holds."""

import asyncio
import json
import signal
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from string import Template

from tests.bench.arms import server
from tests.bench.processes import running

LIFETIME_SECONDS = 5
"""Of everything that the gateway keeps for a client that may return."""
TEMPLATE = Template(Path(__file__).with_name("gateway.toml").read_text())


class Settings:
    """The settings file. `guests` are further mounts: by name, the lasting mount that each is a copy of."""

    def __init__(self, file, modern, legacy):
        self.file, self.guests = file, {}
        self.values = {"modern": modern, "legacy": legacy, "python": sys.executable}
        self.values |= {"lifetime": LIFETIME_SECONDS, "input_rounds": 10, "connect_seconds": 10}

    def write(self):
        text = TEMPLATE.substitute(self.values)
        for name, original in self.guests.items():
            keys = text.partition(f"[servers.{original}]\n")[2].partition("\n\n")[0]
            text += f"\n[servers.{name}]\n{keys}\n"
        self.file.write_text(text)


class Gateway:
    def __init__(self, tree, root_url, settings, log):
        self.tree, self.root_url, self.settings = tree, root_url, settings
        self.errors = []
        """The lines of the log that report one."""
        self._log, self._unfinished_line = log, ""

    def url(self, mount):
        return f"{self.root_url}/{mount}/mcp"

    async def reload(self):
        self.settings.write()
        await self._signal(signal.SIGHUP, "Reloaded the settings")

    async def holdings(self):
        held = json.loads(await self._signal(signal.SIGUSR1, "Holding "))
        process = self.tree.root
        return held | {
            "memory_bytes": process.memory_info().rss,
            "descriptors": process.num_fds(),
            "children": len(process.children(recursive=True)),
        }

    async def _signal(self, number, reply):
        """Returns the rest of the line in which the log has `reply`."""
        self.tree.root.send_signal(number)
        while True:
            *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split("\n")
            self.errors += [line for line in lines if line.split()[1:2] == ["error"]]
            for line in lines:
                if reply in line:
                    return line.partition(reply)[2]
            await asyncio.sleep(0.02)


@asynccontextmanager
async def started():
    async with server() as modern, running(sys.executable, "-m", "tests.bench.legacy_server") as (_, legacy):
        with tempfile.NamedTemporaryFile(suffix=".toml") as file:
            settings = Settings(Path(file.name), modern, legacy)
            settings.write()
            argv = (sys.executable, "-m", "tests.bench.soak.counting", "serve", "--config", file.name)
            async with running(*argv, ready=r"listening on (http://[^/]+)/") as (tree, root_url):
                with tree.log.open() as log:
                    yield Gateway(tree, root_url, settings, log)
