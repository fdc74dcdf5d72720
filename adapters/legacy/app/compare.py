"""LEGACY: how `compare` and `demo` reach a server: a wire to a child, and the legacy client on any wire."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from adapters.legacy.servers.child import Children, probe_command
from adapters.legacy.servers.client import LegacyClient
from adapters.legacy.servers.held import HeldLink
from adapters.legacy.servers.link import ServerSession, discard
from adapters.legacy.servers.pipe import Pipe, Receiver
from adapters.legacy.servers.url import UrlLink
from adapters.legacy.settings import LegacyLimits
from gateway.compare.wire import MESSAGE_BYTES, HttpWire, Wire, WireFault
from gateway.protocol.jsonrpc import Id, Message, Response
from gateway.protocol.reading import decode
from gateway.settings.models import CannotRun
from gateway.telemetry.caption import printable
from gateway.upstream.child import Command
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller, UpstreamFault

_DAY_SECONDS = 86_400
_LIMITS = LegacyLimits(server_seconds=_DAY_SECONDS, child_idle_seconds=_DAY_SECONDS)
"""The command's own `--seconds` is the limit that counts."""


def legacy_client(wire: Wire, version: str | None = None, listens: bool = True) -> LegacyClient:
    assert isinstance(wire, ChildWire | HttpWire)
    return LegacyClient(
        wire.link if isinstance(wire, ChildWire) else UrlLink(wire, _LIMITS), version, listens
    )


async def probe_child(command: Command, seconds: float) -> Era:
    children = Children(command, MESSAGE_BYTES)
    try:
        async with asyncio.timeout(seconds):
            return await probe_command(children.open, _LIMITS)
    except (UpstreamFault, TimeoutError) as problem:
        cause = str(problem) or f"no answer within --seconds ({seconds:g})"
        last_words = [f"  {printable(line, 400)}" for line in children.last_words.splitlines()]
        raise CannotRun("\n".join([cause, *last_words])) from None


class ChildWire(Wire):
    """A wire to a child process of its own, which starts with the first message."""

    def __init__(self, command: Command) -> None:
        super().__init__()
        self._children = Children(command, MESSAGE_BYTES)
        self._child: ServerSession | None = None
        self.link = HeldLink(self._open_pipe, _LIMITS)

    async def post(self, headers: Mapping[str, str], body: bytes) -> Response:
        self._child = self._child or await self.link.start(Caller())
        return await self.link.request(self._child, Caller(), decode(body), discard)

    async def close(self) -> None:
        await self.link.close()

    @asynccontextmanager
    async def _open_pipe(self, caller: Caller, receiver: Receiver) -> AsyncIterator[Pipe]:
        async with self._children.open(caller, _RecordedReceiver(self, receiver)) as pipe:
            yield _RecordedPipe(self, pipe)


class _RecordedPipe(NamedTuple):
    """Notes each line that goes to a child."""

    wire: Wire
    pipe: Pipe

    async def send(self, caller: Caller, message: bytes) -> None:
        self.wire.count(len(message) + 1)
        self.wire.cross(True, message)
        await self.pipe.send(caller, message)

    async def read(self) -> str:
        return await self.pipe.read()


class _RecordedReceiver(NamedTuple):
    """Notes each line that comes from a child."""

    wire: Wire
    receiver: Receiver

    def take(self, message: Message, data: bytes) -> None:
        self.wire.count(len(data) + 1)
        try:
            self.wire.cross(False, data)
        except WireFault as fault:
            if message.method is None and isinstance(message.id, Id):
                self.lose(message.id, fault)
        else:
            self.receiver.take(message, data)

    def lose(self, id: Id, fault: UpstreamFault) -> None:
        self.receiver.lose(id, fault)
