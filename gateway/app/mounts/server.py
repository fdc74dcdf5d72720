"""One server as its settings opened it: its connections or children, its cache and its catalog."""

import asyncio
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from adapters.legacy.servers.access import PooledAccess
from adapters.legacy.servers.child import Children
from adapters.legacy.servers.child_probe import probe_command
from adapters.legacy.servers.held import HeldLink
from adapters.legacy.servers.link import Link
from adapters.legacy.servers.tapped import TappedLink
from adapters.legacy.servers.url import UrlLink
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.settings import LegacySettings
from gateway.background import Usage
from gateway.front.open_listens import OpenListens
from gateway.front.tapped import TappedServer
from gateway.login.upstreams import sign_in_of
from gateway.migration.meter import MeasuredUpstream, Meter
from gateway.protocol.envelope import LISTEN
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import CannotRun, UpstreamSettings
from gateway.telemetry.taps import wants_taps
from gateway.upstream.child import Command
from gateway.upstream.connection import Connection
from gateway.upstream.http import HttpUpstream
from gateway.upstream.identity import AUTHORIZATION
from gateway.upstream.probe import Era, probe_era
from gateway.upstream.seam import Caller, Notify, NotSent, Request, Upstream, UpstreamFault
from gateway.upstream.stack import Stack
from gateway.upstream.stdio import StdioUpstream

if TYPE_CHECKING:
    from adapters.legacy.app.server import LiftedServer

_ROUTING_KEYS = {"weight", "era", "shared_state"}
"""Keys of an upstream that change nothing in how its server is reached."""
_SERVER_LIMITS = {
    *("message_bytes", "connect_seconds", "server_seconds", "attempts", "retry_seconds"),
    *("cache_bytes", "list_pages", "listen_streams", "child_idle_seconds"),
}


class Server:
    """All that the gateway holds of one server. Making one reads its secrets, and starts nothing.

    A reload carries it over if a new one would have the same `fingerprint`. As an `Upstream` it serves
    2026-07-28 clients.
    """

    def __init__(
        self,
        source: UpstreamSettings | Upstream,
        settings: LegacySettings,
        mount: str,
        is_shared: bool,
        lift: Sessions | None = None,
    ) -> None:
        """`source` may be a server in this process. `is_shared`: several users may call."""
        limits, verified = settings.limits, settings.auth.mode != "forward"
        self.id = secrets.token_hex(8)
        self.url = source.url if isinstance(source, UpstreamSettings) else None
        self.location: object = self.url
        """The URL or command. While it stays the same across a reload, the era that was found is kept."""
        self.found_era: Era | None = None if isinstance(source, UpstreamSettings) else "modern"
        self.legacy_link: Link | None = None
        self.children: Children | None = None
        """Starts a command's probes and legacy sessions."""
        self.identity = "shared; a child process gets no headers, so all users look alike"
        """What the server learns about a caller, in words."""
        self.sees_callers = not isinstance(source, UpstreamSettings)
        """Whether the server gets callers' own credentials, and so may be checking them."""
        self.sign_in = sign_in_of(source) if isinstance(source, UpstreamSettings) else None
        self.usage = Usage()
        """Counts the requests that are running."""
        self.is_closed = False
        self._limits = limits
        self._probe: asyncio.Task[Era] | None = None
        self._listens = OpenListens()
        self._opened: HttpUpstream | StdioUpstream | None = None
        self.bare: Upstream
        """The server as a modern one, with no cache, retry or meter in front of it."""
        reached_by: list[object]
        if not isinstance(source, UpstreamSettings):
            self.bare, reached_by = source, [source]
        elif source.command:
            self.location = command = Command.of(source, mount)
            self.bare = self._opened = StdioUpstream(command, limits, is_shared)
            self.children = Children(command, limits.message_bytes)
            self.legacy_link = HeldLink(self.children.open, limits, limits.children)
            reached_by = [source.model_dump(exclude=_ROUTING_KEYS), limits.children]
        else:
            connection = Connection(source, limits, verified, self.sign_in)
            self.bare = self._opened = HttpUpstream(connection, limits)
            self.legacy_link = UrlLink(PooledAccess(source, limits, verified, self.sign_in), limits)
            self.identity = _identity(source, connection)
            self.sees_callers = _sees_callers(source, connection)
            reached_by = [
                source.model_dump(exclude=_ROUTING_KEYS),
                connection.headers_for(Caller()),
                _trusted_certificates(source),
            ]
        self.meter = Meter()
        reached = self.bare
        if wants_taps(settings.log):
            reached = TappedServer(reached)
            self.legacy_link = self.legacy_link and cast(Link, TappedLink(self.legacy_link))
        self.lifted: LiftedServer | None = None
        """Serves 2026-07-28 clients, for as long as the server is a legacy one."""
        if lift is not None and self.legacy_link and isinstance(source, UpstreamSettings) and source.lift:
            from adapters.legacy.app import server as lifted_server

            self.lifted = lifted_server.LiftedServer(
                self.legacy_link, self.children is not None, settings, self.meter, self.usage, lift
            )
            reached_by.append(self.lifted.fingerprint)
        self.fingerprint = reached_by, verified, limits.model_dump(include=_SERVER_LIMITS)
        measured = MeasuredUpstream(reached, self.meter)
        self.stack = Stack(measured, limits, verified, mirrors_params=self.url is not None)

    async def send(self, request: Request, notify: Notify) -> Response:
        with self.usage:
            if request.method == LISTEN:
                return await self._listens.send(self.stack, request, notify)
            return await self.stack.send(request, notify)

    async def probe(self, caller: Caller, doubt: Callable[[UpstreamFault], object] = lambda _: None) -> Era:
        """Ask the server for its era. All who ask a command at one time share one probe."""
        if self.children is None:
            return await probe_era(self.bare, caller, doubt)
        if self.is_closed:
            raise NotSent("The gateway is shutting down")
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(probe_command(self.children.open, self._limits))
            # Retrieve the exception, or asyncio would log it if nobody still waits for the probe.
            self._probe.add_done_callback(lambda probe: probe.cancelled() or probe.exception())
        await asyncio.wait([probe := self._probe])
        if probe.cancelled():
            raise NotSent("The gateway is shutting down")
        return probe.result()

    def end_listens(self) -> None:
        """The settings no longer name this server, so its listeners must ask again, and be routed anew."""
        self._listens.end()
        if self.lifted:
            self.lifted.listens.end()

    async def close(self) -> None:
        self.is_closed = True
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        await self.stack.close()
        for each in filter(None, (self.lifted, self.legacy_link, self._opened)):
            await each.close()


def _trusted_certificates(upstream: UpstreamSettings) -> bytes | None:
    try:
        return upstream.ca_file.read_bytes() if upstream.ca_file else None
    except OSError as problem:
        raise CannotRun(f"ca_file: cannot read {upstream.ca_file}: {problem.strerror}") from None


def _sees_callers(upstream: UpstreamSettings, connection: Connection) -> bool:
    anyone = Caller("the caller's")
    return bool(upstream.forward_headers) or anyone.authorization in connection.headers_for(anyone).values()


def _identity(upstream: UpstreamSettings, connection: Connection) -> str:
    """What the server learns about a caller, in words, read from the headers that it would really get."""
    anyone = Caller("the caller's", "someone")
    headers = connection.headers_for(anyone)
    token = headers.get(AUTHORIZATION)
    if token == anyone.authorization:
        return "caller; the server gets each caller's own token, so it and the gateway must be one resource"
    credential = "the gateway's own credential" if token or upstream.headers_env else "no credential"
    if connection.sign_in:
        credential = "the sign-in of eragate login"
    if upstream.principal_header in headers:
        return f"header; the server gets {credential}, and the principal in {upstream.principal_header}"
    return f"shared; the server gets {credential}, so all users look alike"
