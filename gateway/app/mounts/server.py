"""One server as its settings opened it: its connections or children, its cache and its catalog."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Protocol

from gateway.ask.open_questions import OpenQuestions
from gateway.background import Usage
from gateway.compare.diff import Level
from gateway.front.open_listens import OpenListens
from gateway.front.tapped import TappedServer
from gateway.login.sign_in import sign_in_of
from gateway.migration.meter import MeasuredUpstream, Meter
from gateway.protocol.envelope import LISTEN, MODERN_VERSION
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response
from gateway.settings.models import CannotRun, Settings, UpstreamSettings, needs_adapter
from gateway.telemetry.taps import Tap
from gateway.upstream.child import Command
from gateway.upstream.connection import Connection
from gateway.upstream.http import HttpUpstream
from gateway.upstream.identity import AUTHORIZATION
from gateway.upstream.probe import GLANCE_SECONDS, Era, probe_era
from gateway.upstream.seam import Caller, Challenge, Notify, NotSent, Request, Upstream, UpstreamFault
from gateway.upstream.stack import Stack
from gateway.upstream.stdio import StdioUpstream

_ROUTING_KEYS = {"weight", "era", "shared_state", "lift"}
"""Keys of an upstream that change nothing in how its server is reached."""
_SERVER_LIMITS = {
    *("message_bytes", "connect_seconds", "server_seconds", "attempts", "retry_seconds"),
    *("cache_bytes", "list_pages", "listen_streams", "child_idle_seconds"),
}


class OldServer(Protocol):
    """A server as the adapter reaches it, should it be a legacy one."""

    fingerprint: object

    def lifted(self, settings: Settings, idle_seconds: float | None = None) -> Upstream:
        """The server as 2026-07-28 clients reach it. It is the same for as long as its settings are."""

    def issued(self, params: Fields) -> bool:
        """Whether these are the params of a retry of a lifted call."""

    level: Level
    """For comparing its answers with a modern server's."""

    @property
    def last_words(self) -> str:
        """The end of the standard error of the child that stopped last."""

    async def probe_command(self) -> Era:
        """An old command may ignore `server/discover`, or exit at it, so only a handshake tells."""

    async def try_session(self, caller: Caller) -> object:
        """Open and end a session. Raises `UpstreamFault` or `RpcError`."""

    async def send_trial(self, method: str, params: Fields, caller: Caller) -> Response: ...

    async def close(self) -> None: ...


class Process(NamedTuple):
    """What mounts and servers are given by their process, which outlasts every reload."""

    notes: Upstream | None
    """The server to front when the settings name none."""
    is_shared: bool
    """Several users may call."""
    questions: OpenQuestions
    taps: Sequence[Tap]
    open_old: Callable[["Server", UpstreamSettings, Settings], OldServer | None]


class Server:
    """All that the gateway holds of one server. Making one reads its secrets, and starts nothing.

    A reload carries it over if a new one would have the same `fingerprint`. As an `Upstream` it serves
    2026-07-28 clients.
    """

    def __init__(
        self, source: UpstreamSettings | Upstream, settings: Settings, mount: str, process: Process
    ) -> None:
        """`source` may be a server in this process."""
        limits, verified = settings.limits, settings.auth.mode != "forward"
        self.url = source.url if isinstance(source, UpstreamSettings) else None
        self.location: object = self.url
        """The URL or command. While it stays the same across a reload, the era that was found is kept."""
        self.found_era: Era | None = None if isinstance(source, UpstreamSettings) else "modern"
        self.probed_at = 0.0
        self.session_lost: Callable[[], None] = lambda: None
        """For the adapter to call. A server that has lost a session may have been ported."""
        self.command: Command | None = None
        self.identity = "shared; a child process gets no headers, so all users look alike"
        """What the server learns about a caller, in words."""
        self.sees_callers = not isinstance(source, UpstreamSettings)
        """Whether the server gets callers' own credentials, and so may be checking them."""
        self.sign_in = sign_in_of(source) if isinstance(source, UpstreamSettings) else None
        self.usage = Usage()
        """Counts the requests that are running."""
        self.is_closed = False
        self._probe: asyncio.Task[Era] | None = None
        self._listens = OpenListens()
        self._opened: HttpUpstream | StdioUpstream | None = None
        self.bare: Upstream
        """The server as a modern one, with no cache, retry or meter in front of it."""
        reached_by: list[object]
        if not isinstance(source, UpstreamSettings):
            self.bare, reached_by = source, [source]
        elif source.command:
            self.location = self.command = Command.of(source, mount)
            self.bare = self._opened = StdioUpstream(self.command, limits, process.is_shared)
            reached_by = [source.model_dump(exclude=_ROUTING_KEYS)]
        else:
            connection = Connection(source, limits, verified, self.sign_in)
            self.bare = self._opened = HttpUpstream(connection, limits)
            self.identity = _identity(source, connection)
            self.sees_callers = _sees_callers(source, connection)
            reached_by = [
                source.model_dump(exclude=_ROUTING_KEYS),
                connection.headers_for(Caller()),
                _trusted_certificates(source),
            ]
        self.meter = Meter()
        self.old = process.open_old(self, source, settings) if isinstance(source, UpstreamSettings) else None
        reached_by.append(self.old and self.old.fingerprint)
        self.fingerprint = reached_by, verified, limits.model_dump(include=_SERVER_LIMITS)
        measured = MeasuredUpstream(TappedServer(self.bare, self.url), self.meter)
        self.stack = Stack(measured, limits, verified, mirrors_params=self.url is not None)

    async def send(self, request: Request, notify: Notify) -> Response:
        with self.usage:
            if request.method == LISTEN:
                return await self._listens.send(self.stack, request, notify)
            return await self.stack.send(request, notify)

    async def probe(self, caller: Caller, doubt: Callable[[UpstreamFault], object] = lambda _: None) -> Era:
        """Ask the server for its era. All who ask a command at one time share one probe."""
        self.probed_at = monotonic()
        if not (self.command and self.old):
            era = await self._probe_directly(caller, doubt)
            if era == "legacy" and self.old is None:
                raise NotSent(needs_adapter(f"The server does not speak {MODERN_VERSION}. Reaching it"))
            return era
        if self.found_era == "modern" and await self._is_modern(caller):
            return "modern"
        if self.is_closed:
            raise NotSent("The gateway is shutting down")
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self.old.probe_command())
            # Retrieve the exception, or asyncio would log it if nobody still waits for the probe.
            self._probe.add_done_callback(lambda probe: probe.cancelled() or probe.exception())
        await asyncio.wait([probe := self._probe])
        if probe.cancelled():
            raise NotSent("The gateway is shutting down")
        return probe.result()

    async def takes_sessions(self, caller: Caller) -> bool:
        """Raises `Challenge` if the server does not let the caller find out."""
        try:
            return self.old is not None and bool(await self.old.try_session(caller))
        except Challenge:
            raise
        except (UpstreamFault, RpcError):
            return False

    async def _probe_directly(self, caller: Caller, doubt: Callable[[UpstreamFault], object]) -> Era:
        """Some legacy servers fail at any unknown method, so a failure is settled by a session."""
        try:
            return await probe_era(self.bare, caller, doubt)
        except UpstreamFault as fault:
            is_moot = fault.status == 401 or (isinstance(fault, NotSent) and fault.status in (None, 429))
            if is_moot or self.found_era == "legacy" or not await self.takes_sessions(caller):
                raise
        # A server of both eras may have come up between the two requests.
        return "modern" if await self._is_modern(caller) else "legacy"

    async def _is_modern(self, caller: Caller) -> bool:
        with suppress(UpstreamFault, TimeoutError):
            async with asyncio.timeout(GLANCE_SECONDS):
                return await probe_era(self.bare, caller) == "modern"
        return False

    def end_listens(self) -> None:
        """The settings no longer name this server, so its listeners must ask again, and be routed anew."""
        self._listens.end()

    async def close(self) -> None:
        self.is_closed = True
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        await self.stack.close()
        for each in filter(None, (self.old, self._opened)):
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
