"""Writing to a client that may stall, on both event loops, with and without TLS."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest
import trustme
import uvloop
from aiohttp import web

from gateway.aiohttp_internals import HeadFirstResponse, HeadWithBodyResponse
from gateway.front import http
from gateway.front.connections import listen
from gateway.settings.models import Address
from tests.gateway.upstream.calls import until
from tests.support.waiting import expecting

MORE_THAN_SOCKETS_HOLD = b"x" * (24 << 20)

on_both_loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
with_and_without_tls = pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])


@asynccontextmanager
async def unread(handler, secure=False):
    """The handler's response, of which only the headers have been taken."""
    app, serving, trusting = web.Application(), None, ssl.create_default_context()
    app.router.add_post("/", handler)
    if secure:
        authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(serving)
        authority.configure_trust(trusting)
    listener = await listen(app, Address("127.0.0.1", 0), "listen", serving)
    try:
        async with aiohttp.ClientSession() as client, client.post(listener.url, ssl=trusting) as response:
            yield response
    finally:
        await listener.close()


def answering(kind, body, seconds):
    async def handler(request):
        if kind == "json":
            return http.whole_response(body, "application/json", 200, None, seconds)
        stream = http.EventStream(request, seconds)
        await stream.write(body, last=True)
        return stream.response

    return handler


@on_both_loops
@with_and_without_tls
@pytest.mark.parametrize("kind", ["json", "stream"])
def test_a_large_message_is_not_held_for_a_client_that_never_takes_it(run, secure, kind, caplog):
    async def scene():
        async with unread(answering(kind, MORE_THAN_SOCKETS_HOLD, 0.1), secure) as response:
            await until(lambda: "limits.client_seconds" in caplog.text, "the client to be cut off")
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()

    run(scene())


@with_and_without_tls
@pytest.mark.parametrize("kind", ["json", "stream"])
@pytest.mark.parametrize("is_heeded", [True, False])
async def test_a_message_is_whole_whether_or_not_aiohttp_heeds_the_hint_on_headers(
    secure, kind, is_heeded, monkeypatch
):
    if not is_heeded:
        for response_type in (HeadFirstResponse, HeadWithBodyResponse):
            monkeypatch.delattr(response_type, "_send_headers_immediately")
    for body in (b"", b"small", bytes(range(251)) * 5000):
        async with unread(answering(kind, body, 30), secure) as response:
            assert await response.read() == body


@on_both_loops
@with_and_without_tls
def test_a_writer_that_is_cancelled_takes_no_other_with_it_and_the_order_holds(run, secure):
    async def scene():
        stalled, written = asyncio.Event(), asyncio.Event()

        async def handler(request):
            stream = http.EventStream(request, 30)
            first = asyncio.create_task(stream.write(MORE_THAN_SOCKETS_HOLD))
            second = asyncio.create_task(stream.write(b"2" * 100_000))
            await until(lambda: request.protocol.writing_paused, "the client to stall")
            first.cancel()
            stalled.set()
            await asyncio.gather(second, stream.write(b"3", last=True))
            written.set()
            return stream.response

        async with unread(handler, secure) as response, expecting("the whole stream"):
            await stalled.wait()
            assert await response.read() == MORE_THAN_SOCKETS_HOLD + b"2" * 100_000 + b"3"
            await written.wait()

    run(scene())
