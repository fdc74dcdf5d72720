import signal
from pathlib import Path

import pytest

from adapters.legacy.app.server import refuse_held_sessions
from gateway.app.gateway import Gateway
from gateway.settings.models import CannotRun
from tests.adapters.legacy.relay_peer import LegacyServer, Received, relaying, settings
from tests.support import wire
from tests.support.peers import sdk1_python
from tests.support.processes import ERAGATE, run, server_process


def sdk_server():
    return server_process(sdk1_python(), Path(__file__).with_name("sdk1_sse_server.py"))


async def test_the_official_server_is_found_and_asks_each_client_until_it_dies():
    async with (
        sdk_server() as server,
        Gateway(settings({"old": {"url": server.url}})) as gateway,
        wire.connect(gateway.url) as ada,
        wire.connect(gateway.url) as bob,
    ):
        calls = [(client, name, client.call("greet")) for client, name in ((ada, "ada"), (bob, "bob"))]
        for client, name, call in calls:
            await client.accept(await call.next("elicitation/create"), name=name)
        for client, name, call in calls:
            await client.roots(await call.next("roots/list"), f"file:///{name}")
            assert (await call.result())["content"][0]["text"] == f"{name} in file:///{name}"
        stream = await ada.get()
        server.signal(signal.SIGKILL)
        await stream.rest()
        assert (await ada.request("ping")).status == 404


async def test_check_accepts_it_for_one_process_and_several_are_refused():
    async with sdk_server() as server:
        status, output, _ = await run(ERAGATE, "check", "--verbose", "--upstream", server.url)
        assert (status, "It speaks HTTP+SSE" in output) == (0, True)
        several = settings({"old": {"url": server.url}}, workers=2, store="sessions.db")
        with pytest.raises(CannotRun, match="lives in one process"):
            await refuse_held_sessions(several)


class StreamServer(LegacyServer):
    """It refuses the POST of Streamable HTTP, and leaves the rest to the test."""

    async def _serve(self, request):
        self.refusal = 405 if request.method == "POST" and not request.query else None
        return await super()._serve(request)


async def named_endpoint(server, endpoint):
    stream = await server.next("GET")
    await stream.event(f"event: endpoint\r\ndata: {endpoint}\r\n")
    return stream


async def test_an_endpoint_on_another_origin_is_sent_nothing():
    async with (
        StreamServer() as server,
        LegacyServer() as other,
        relaying(server) as gateway,
        wire.Client(gateway.url) as client,
    ):
        opening = client.request("initialize", {"protocolVersion": "2025-11-25"})
        await named_endpoint(server, other.url)
        assert "not on the origin" in (await opening.error())["message"]
        assert not other.received


async def test_a_handshake_that_several_workers_could_not_keep_is_refused(tmp_path):
    sharing = {"workers": 2, "store": str(tmp_path / "sessions.db")}
    async with (
        StreamServer() as server,
        relaying(server, **sharing) as gateway,
        wire.Client(gateway.url) as client,
    ):
        opening = client.request("initialize", {"protocolVersion": "2025-11-25"})
        await server.next("initialize")
        stream = await named_endpoint(server, "/mcp?session=1")
        posted = await server.next("initialize")
        await stream.event(id=posted.message["id"], result={"protocolVersion": "2025-11-25"})
        assert "lives in one process" in (await opening.error())["message"]


class AnyMethodServer(LegacyServer):
    """It opens an HTTP+SSE stream for a POST to its URL, as it does for a GET."""

    async def _serve(self, request):
        if request.query or request.method == "GET":
            return await super()._serve(request)
        self.received.append(it := Received(request, await request.read()))
        await it.event("event: endpoint\r\ndata: /mcp?session=0\r\n")
        return await it.ending


@pytest.mark.parametrize(("keys", "posts"), [({"transport": "sse"}, 0), ({"era": "legacy"}, 1)])
async def test_a_server_that_opens_a_stream_for_a_post_is_served(keys, posts):
    async with (
        AnyMethodServer() as server,
        Gateway(settings({"old": {"url": server.url, **keys}})) as gateway,
        wire.Client(gateway.url) as client,
    ):
        opening = client.request("initialize", {"protocolVersion": "2025-11-25"})
        stream = await named_endpoint(server, "/mcp?session=1")
        assert len(server.received) == posts + 1
        posted = await server.next("initialize")
        await stream.event(id=posted.message["id"], result={"protocolVersion": "2025-11-25"})
        assert await opening.result() == {"protocolVersion": "2025-11-25"}


async def test_a_server_that_is_declared_as_http_is_not_asked_for_a_stream():
    async with (
        AnyMethodServer() as server,
        Gateway(settings({"old": {"url": server.url, "era": "legacy", "transport": "http"}})) as gateway,
        wire.Client(gateway.url) as client,
    ):
        refusal = await client.request("initialize", {"protocolVersion": "2025-11-25"}).error()
        assert "HTTP+SSE" in refusal["message"]
        assert server.count("GET") == 0


@pytest.mark.parametrize("keys", [{"command": ["old"]}, {"url": "http://127.0.0.1:1/sse", "era": "modern"}])
def test_a_transport_that_cannot_be_is_refused(keys):
    with pytest.raises(ValueError, match="transport"):
        settings({"old": {"transport": "sse", **keys}})
