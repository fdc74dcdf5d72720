from contextlib import AsyncExitStack

import pytest

from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.stack import Stack
from tests.support.scripted import ScriptedServer
from tests.support.upstreams import open_server


@pytest.fixture
async def server():
    async with ScriptedServer() as server:
        yield server


@pytest.fixture
async def closers():
    async with AsyncExitStack() as closers:
        yield closers


@pytest.fixture
def connect(server, closers):
    """The bare HTTP upstream for `server`. Keywords are its settings."""

    def connect(limits=None, verified=False, **settings):
        settings = UpstreamSettings(**{"url": server.url, **settings})
        upstream = open_server(settings, Limits(**limits or {}), verified)
        closers.push_async_callback(upstream.close)
        return upstream

    return connect


@pytest.fixture
def stacked(connect, closers):
    """The whole stack in front of `server`. Keywords are limits."""

    def stacked(verified=False, mirrors_params=True, **limits):
        stack = Stack(connect(limits, verified), Limits(**limits), verified, mirrors_params)
        closers.push_async_callback(stack.close)
        return stack

    return stacked
