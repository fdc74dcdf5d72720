"""A modern server as a bare `Upstream`, for tests that need no gateway around it."""

from gateway.upstream.child import Command
from gateway.upstream.connection import Connection
from gateway.upstream.http import HttpUpstream
from gateway.upstream.stdio import StdioUpstream


def open_server(settings, limits, verified, secrets=()):
    """Nothing connects or starts before the first request. `secrets` are variables kept from a child."""
    if settings.command:
        return StdioUpstream(Command.of(settings, secrets), limits, shared=True)
    return HttpUpstream(Connection(settings, limits, verified), limits)
