import sys
from pathlib import Path

import pytest

from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.probe import probe_era
from gateway.upstream.stack import Stack
from tests.gateway.upstream.calls import ANYONE, META, Heard, plain, start
from tests.support.processes import server_process
from tests.support.upstreams import open_server

SERVER = (sys.executable, str(Path(__file__).with_name("sdk_server.py")))


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_the_official_server_takes_calls_and_is_listened_to(closers, transport):
    location = {"command": (*SERVER, "stdio")}
    if transport == "http":
        location = {"url": (await closers.enter_async_context(server_process(*SERVER, "http"))).url}
    server = open_server(UpstreamSettings(**location), Limits(), verified=False)
    closers.push_async_callback(server.close)
    stack = Stack(server, Limits(), verified=False, mirrors_params=transport == "http")
    closers.push_async_callback(stack.close)
    await start(stack, "server/discover")
    assert await probe_era(server, ANYONE) == "modern"

    changes, progress = Heard(), Heard()
    watch = stack.listens.watch(ANYONE, META, ["toolsListChanged"], changes)
    await watch.ready()
    await watch.subscribe("notes://a")
    params = {"name": "touch", "arguments": {"region": " Zürich"}}
    response = await start(stack, "tools/call", params, meta={"progressToken": "p"}, notify=progress.notify)

    assert plain(response.result)["structuredContent"] == {"result": " Zürich"}
    assert progress == [("notifications/progress", {"progressToken": "p", "progress": 1})]
    assert sorted(await changes.reaches(2)) == [
        ("notifications/resources/updated", {"uri": "notes://a"}),
        ("notifications/tools/list_changed", {}),
    ]
