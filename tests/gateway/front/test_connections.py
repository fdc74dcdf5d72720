"""Connections that say nothing or too much, and whose a request is."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
from multidict import CIMultiDict

from gateway.front.auth.sites import Sites
from gateway.front.entrance import fixed_entrance
from gateway.front.server import Front
from tests.gateway.front.harness import settings
from tests.support.waiting import expecting

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@asynccontextmanager
async def listening(**limits):
    """Gives a way to connect."""
    front = Front(fixed_entrance(settings(limits=limits)))
    address = await front.start()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(front.close)

        async def connect():
            reader, writer = await asyncio.open_connection(*address)
            stack.callback(writer.close)
            return reader, writer

        yield connect


async def is_served(reader, writer):
    writer.write(HEALTH + b"\r\n")
    return b" 200 " in await reader.readuntil(b"ok\n")


async def closed(reader):
    async with expecting("the connection to close"):
        with suppress(ConnectionError):
            await reader.read()


@pytest.mark.usefixtures("steady_clock")
async def test_silence_or_half_a_header_is_closed_and_an_idle_connection_is_kept():
    async with listening(client_seconds=0.5) as connect:
        idle, again = await connect(), await connect()
        assert await is_served(*idle) and await is_served(*again)
        silent, half = await connect(), await connect()
        for _, writer in (half, again):
            writer.write(HEALTH)
        for reader, _ in (silent, half, again):
            await closed(reader)
        assert await is_served(*idle)


async def test_headers_without_end_are_not_held():
    async with listening() as connect:
        reader, writer = await connect()
        writer.write(HEALTH + b"".join(b"X-%d: %b\r\n" % (n, b"x" * 30_000) for n in range(100)))
        await closed(reader)


async def test_the_oldest_connection_that_is_nobodys_gives_way(caplog):
    async with listening(connections=4) as connect:
        oldest, *_, newest = [await connect() for _ in range(7)]
        await closed(oldest[0])
        assert await is_served(*newest)
    assert "limits.connections (4)" in caplog.text


@pytest.mark.parametrize(
    ("peer", "forwarded", "address"),
    [
        ("203.0.113.9", ["198.51.100.1"], "203.0.113.9"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["192.0.2.66, 198.51.100.1 , 10.0.0.2"], "198.51.100.1"),
        ("::ffff:10.0.0.1", ["192.0.2.66", "198.51.100.1:50123"], "198.51.100.1"),
        ("10.0.0.1", ["192.0.2.66, unknown"], "10.0.0.1"),
        ("10.0.0.1", ["[2001:db8:0:1::7]:443"], "2001:db8:0:1::/64"),
        ("2001:db8:0:1::8", [], "2001:db8:0:1::/64"),
    ],
)
def test_a_clients_address_is_the_nearest_hop_that_is_no_trusted_proxy(peer, forwarded, address):
    sites = Sites(settings(http={"trusted_proxies": ["10.0.0.0/8"]}))
    assert sites.client_address(CIMultiDict(("X-Forwarded-For", each) for each in forwarded), peer) == address
