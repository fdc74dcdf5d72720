"""A modern server as a bare `Upstream`, for tests that need no gateway around it."""

from gateway.upstream.child import Command
from gateway.upstream.connection import Connection
from gateway.upstream.http import HttpUpstream
from gateway.upstream.stdio import StdioUpstream


def open_server(settings, limits, verified):
    """Nothing connects or starts before the first request."""
    if settings.command:
        return StdioUpstream(Command.of(settings), limits, shared=True)
    return HttpUpstream(Connection(settings, limits, verified), limits)
