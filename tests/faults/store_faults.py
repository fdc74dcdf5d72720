"""Ways in which a real store answers but takes no writes. Each gives words of the reason in `/readyz`."""

import resource
import socket
import sqlite3
from contextlib import asynccontextmanager, closing

from tests.faults.deployment import fetch, until_readiness
from tests.support.waiting import eventually
from tests.support.wire import Client


async def is_refused(url, headers=None):
    async with Client(url, headers=headers) as client:
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "n"}}
        return "error" in await client.request("initialize", params).next()


async def assert_unready_during(fault, url, headers=None):
    async with fault as reason:
        assert await is_refused(url, headers)
        await until_readiness(url, 503)

        async def names_the_reason():
            return reason in (await fetch(url, "/readyz"))[1]

        await eventually(names_the_reason, f"/readyz to say {reason!r}")
    await until_readiness(url, 200)


@asynccontextmanager
async def full_disk(pid):
    """Python ignores SIGXFSZ, so a write past the limit on size fails as it would on a full disk."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, before[1]))
    yield "disk"
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


@asynccontextmanager
async def damaged_page(path):
    with closing(sqlite3.connect(path, timeout=30)) as db, path.open("r+b", buffering=0) as file:
        [page] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'holdings'").fetchone()
        await eventually(lambda: not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0], "a pause")
        file.seek(place := (page - 1) * 4096)
        sound = file.read(4096)
        file.seek(place)
        file.write(b"\xff" * 4096)
        yield "The store failed"
        file.seek(place)
        file.write(sound)


@asynccontextmanager
async def too_few_replicas(redis):
    """Unlike a demotion, this does not break a blocked read."""
    await redis.command("CONFIG SET", "min-replicas-to-write", 1)
    yield "replicas"
    await redis.command("CONFIG SET", "min-replicas-to-write", 0)


@asynccontextmanager
async def demotion(redis):
    with socket.socket() as absent_primary:
        absent_primary.bind(("127.0.0.1", 0))
        await redis.command("REPLICAOF", *absent_primary.getsockname())
        yield "replica"
        await redis.command("REPLICAOF", "NO", "ONE")
