from contextlib import AsyncExitStack

import pytest

from gateway.notes import NotesHandler
from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.stack import Stack
from tests.gateway.ask.rig import Replica
from tests.support.redis import redis_server
from tests.support.scripted import ScriptedServer, tool
from tests.support.upstreams import open_server


@pytest.fixture(autouse=True)
def _tokens(monkeypatch):
    monkeypatch.setenv("ALICES_TOKEN", "alices-own-token")
    monkeypatch.setenv("BOBS_TOKEN", "bobs-own-token")


@pytest.fixture
async def closers():
    async with AsyncExitStack() as closers:
        yield closers


@pytest.fixture
async def server(closers):
    return await closers.enter_async_context(ScriptedServer([tool("act")]))


@pytest.fixture
async def notes(closers, tmp_path):
    handler = NotesHandler(None, tmp_path / "exports")
    closers.push_async_callback(handler.close)
    return handler


@pytest.fixture
async def location(request, closers, tmp_path):
    """The `store` setting for the engine that the test is parametrized with."""
    if request.param == "redis":
        return (await closers.enter_async_context(redis_server())).url
    return str(tmp_path / "store.db") if request.param == "sqlite" else None


@pytest.fixture
def stack(server, closers):
    """A new stack in front of `handler`, or else of the scripted server."""

    def stack(handler=None):
        limits = Limits(retry_seconds=0)
        if is_http := handler is None:
            handler = open_server(UpstreamSettings(url=server.url), limits, False)
            closers.push_async_callback(handler.close)
        made = Stack(handler, limits, False, is_http)
        closers.push_async_callback(made.close)
        return made

    return stack


@pytest.fixture
def replica(stack, closers):
    """Starts a `Replica`. Other keywords go to its `serve`."""

    async def replica(handler=None, location=None, limits=None, **settings):
        made = Replica(location, limits or {})
        await made.start()
        closers.push_async_callback(made.close)
        made.serve(stack(handler), **settings)
        return made

    return replica
