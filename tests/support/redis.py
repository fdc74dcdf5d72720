"""A real Redis server that a test can kill, freeze and start again.

async with redis_server() as redis:
    ...redis.url...
    await redis.kill()
    await redis.start()  # the same port and, unless persistent=False, the same data
"""

import asyncio
import signal
import socket
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from redis.asyncio import Redis

from tests.support.peers import program


class RedisServer:
    """With the option `--sentinel` it is a Sentinel, which watches nothing."""

    def __init__(self, folder, options, password):
        with socket.create_server(("127.0.0.1", 0)) as probe:  # to Redis, port 0 means no TCP
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._password = password
        self._options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, "--save", ""]
        self._options += [*options, *(["--requirepass", password] if password else [])]
        self._ready = b"ready to accept connections"
        if "--sentinel" in options:
            (settings := Path(folder, "sentinel.conf")).touch()
            self._options.insert(0, settings)
            self._ready = b"sentinel id is"
        self._process = None

    async def start(self):
        self._process = await asyncio.create_subprocess_exec(
            program("redis-server"), *self._options, stdout=asyncio.subprocess.PIPE
        )
        log = b""
        async with asyncio.timeout(30):
            while self._ready not in log.lower():
                line = await self._process.stdout.readline()
                assert line, f"redis-server did not start:\n{log.decode()}"
                log += line

    async def kill(self):
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.communicate()

    def freeze(self):
        """Connections stay open, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    async def command(self, *words):
        async with Redis(host="127.0.0.1", port=self.port, password=self._password, protocol=2) as client:
            return await client.execute_command(*words)


@asynccontextmanager
async def redis_server(*options, persistent=True, password=None):
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, [*(["--appendonly", "yes"] if persistent else []), *options], password)
        try:
            await server.start()
            yield server
        finally:
            await server.kill()
