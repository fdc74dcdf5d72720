"""A legacy host that launches a command and talks to it in raw lines. It does not read the command's log."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, suppress
from itertools import count
from subprocess import PIPE

from tests.support.error_ids import without_id
from tests.support.peers import ROOT
from tests.support.waiting import PATIENCE, eventually, expecting

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


class StdioHost:
    """The host's end of one process."""

    def __init__(self, process, seconds=PATIENCE):
        self.process = process
        self._seconds = seconds
        self._ids = count(1)

    def send(self, method, **params):
        id = {} if method.startswith("notifications/") else {"id": next(self._ids)}
        message = {"jsonrpc": "2.0", **id, "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def hear(self):
        """The next response."""
        async with expecting("a response", self._seconds):
            while "id" not in (message := json.loads(await self.process.stdout.readline())):
                pass
        return without_id(message)

    async def ask(self, method, **params):
        self.send(method, **params)
        response = await self.hear()
        assert "result" in response, response
        return response["result"]

    def close_output(self):
        self.process._transport.get_pipe_transport(1).close()

    async def wait(self):
        """The exit status. `Process.wait` would also wait for the log to be read."""
        await eventually(lambda: self.process.returncode is not None, "the process to end")
        return self.process.returncode


@asynccontextmanager
async def hosted(*argv, env=None, seconds=PATIENCE):
    """A host whose handshake is done. `env` is added to ours, and each response gets `seconds`."""
    process = await asyncio.create_subprocess_exec(
        *map(str, argv), env={**os.environ, **(env or {})}, cwd=ROOT, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        host = StdioHost(process, seconds)
        await host.ask("initialize", **HELLO)
        host.send("notifications/initialized")
        yield host
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process._transport.close()
        await process.wait()
