"""The clients of `compare`, which answer a server's questions themselves. The adapter has the older one."""

from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import Any, Protocol

from gateway.compare.diff import Level
from gateway.compare.wire import LIMITS, Wire, WireConnection
from gateway.protocol.envelope import MODERN_VERSION, TASKS_EXTENSION, envelope, split_meta, with_meta
from gateway.protocol.headers import Mirrors, mirror
from gateway.protocol.jsonrpc import Fields, Message, Notification, Response, fields, raw
from gateway.protocol.rounds import read_input_request, subject_of
from gateway.settings.models import CannotRun
from gateway.telemetry.caption import opened
from gateway.upstream.child import Command
from gateway.upstream.http import HttpUpstream
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.probe import Era, probe_era
from gateway.upstream.rounds import Paused, Place, advance
from gateway.upstream.seam import Caller, Request
from gateway.upstream.stdio import StdioUpstream

_INPUTS: dict[str, Any] = {"roots": {}, "sampling": {}, "elicitation": {"form": {}, "url": {}}}
_ENVELOPE = envelope(_INPUTS | {"extensions": {TASKS_EXTENSION: {}}}, GATEWAY_INFO)

Answer = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""Given the method and the params of a server's question, its result."""


class Client(Protocol):
    """A client of either era. It makes one call at a time."""

    version: str
    wire: Wire

    async def open(self) -> None: ...

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response: ...

    async def cut(self) -> None:
        """Drop every connection to the server, or end its process, and tell it nothing."""

    async def close(self) -> None: ...


class OlderVersions(Protocol):
    """All that a comparison needs of the versions before 2026-07-28."""

    level: Level

    def client(self, wire: Wire, version: str | None) -> Client:
        """A client that insists on `version`. With None it takes what the server answers."""

    async def probe_command(self, command: Command) -> Era:
        """An old command may ignore `server/discover`, or exit at it, so only a handshake tells."""


class ModernClient:
    """The gateway's own client of 2026-07-28, with no cache or retry, so that each run reaches the server."""

    version = MODERN_VERSION

    def __init__(self, wire: Wire, mirrors: Mapping[str | None, Mirrors]) -> None:
        """`mirrors` says, by tool, which arguments must also go in headers."""
        self.wire = wire
        self._server = self._reach()
        self._ids = count(1)
        self._mirrors = mirrors

    async def probe(self) -> Era:
        """The server's era. This closes the client."""
        try:
            return await probe_era(self._server, Caller())
        finally:
            await self.close()

    async def open(self) -> None:
        """2026-07-28 has no handshake."""

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response:
        place, answers = Place(), fields()
        for _ in range(LIMITS.input_rounds + 1):
            outcome = await advance(self._send, method, fields(**params), place, answers, LIMITS)
            if not isinstance(outcome, Paused):
                return outcome
            asked = {key: read_input_request(entry) for key, entry in outcome.requests.items()}
            answers = {key: raw(await answer(it.method, opened(it.params))) for key, it in asked.items()}
        raise CannotRun(f"It still asks for input after {LIMITS.input_rounds} rounds")

    async def cut(self) -> None:
        self.wire.drop_connections()
        if self.wire.target.command:
            await self._server.close()
            self._server = self._reach()

    async def close(self) -> None:
        await self._server.close()

    def _reach(self) -> HttpUpstream | StdioUpstream:
        if command := self.wire.target.command:
            return StdioUpstream(command, LIMITS, shared=False)
        return HttpUpstream(WireConnection(self.wire, self.wire.target.url), LIMITS)

    async def _send(self, method: str, params: Fields) -> Response:
        params, meta = split_meta(params)
        request = Request(method, params, meta | _ENVELOPE, Caller())
        mirrors = method == "tools/call" and self._mirrors.get(subject_of(method, params))
        if mirrors and "arguments" in params:
            request.param_headers = mirror(params["arguments"], mirrors)[1]
        id = next(self._ids)
        await self.wire.send(Message("2.0", id, method, with_meta(params, request.meta)))
        response = await self._server.send(request, self._notice)
        self.wire.cross(False, Message("2.0", id, result=response.result, error=response.error))
        return response

    async def _notice(self, notification: Notification) -> None:
        self.wire.cross(False, Message("2.0", method=notification.method, params=notification.params))
