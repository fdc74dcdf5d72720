"""LEGACY: the client of `compare` and `demo`: one session at a server, whose questions it answers itself."""

from itertools import count
from typing import Any, cast

from adapters.legacy.app.mandated import remove_mandated_differences
from adapters.legacy.reshape.versions import FEATURES, MCP_2025_11_25
from adapters.legacy.servers.access import HttpAccess
from adapters.legacy.servers.child import Children, probe_command
from adapters.legacy.servers.held import HeldLink
from adapters.legacy.servers.http import UrlLink
from adapters.legacy.servers.link import Deliver, Link, OwnSession, ServerSession, is_question
from adapters.legacy.settings import LegacyLimits
from gateway.compare.client import Answer
from gateway.compare.diff import Level
from gateway.compare.wire import DAY_SECONDS, Wire, WireConnection
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError, error
from gateway.protocol.jsonrpc import Message, Response, fields
from gateway.protocol.rounds import ELICIT, ROOTS, SAMPLE
from gateway.settings.models import CannotRun
from gateway.telemetry.caption import opened
from gateway.upstream.child import Command
from gateway.upstream.identity import GATEWAY_INFO
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller, UpstreamFault

_LIMITS = LegacyLimits(server_seconds=DAY_SECONDS, child_idle_seconds=DAY_SECONDS)


class LegacyClient:
    """A legacy client that holds one session, makes one call at a time, and answers its questions."""

    def __init__(self, wire: Wire, version: str | None = None, listens: bool = True) -> None:
        """`listens` opens the session's own stream, for what a server sends outside a call."""
        self.version = version or MCP_2025_11_25
        self.wire = wire
        self._pinned = version is not None
        self._listens = listens
        self._link = cast(Link, _LinkOnWire(wire))
        self._session: OwnSession | None = None
        self._ids = count(1)
        self._answer: Answer | None = None

    async def open(self) -> None:
        params = fields(
            protocolVersion=self.version, capabilities=_capabilities(self.version), clientInfo=GATEWAY_INFO
        )
        try:
            self._session = session = await OwnSession.open(self._link, Caller(), params)
        except RpcError as refusal:
            raise CannotRun(f"It refused initialize: {refusal} ({refusal.error.code})") from None
        if self._pinned and session.version != self.version:
            raise CannotRun(f"It was offered {self.version} and answered {session.version}")
        self.version = session.version
        await session.confirm()
        if self._listens:
            session.listen(self._take)

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response:
        if self._session is None:
            raise CannotRun("It has opened no session")
        self._answer = answer
        if self._listens and not method.endswith("/list"):
            await self._session.until_listening()
        request = Message("2.0", next(self._ids), method, fields(**params))
        return await self._session.request(request, self._take, can_ask=True)

    async def cut(self) -> None:
        self.wire.drop_connections()
        if self.wire.target.command and self._session:
            await self._link.end(self._session.remote, Caller())

    async def close(self) -> None:
        if self._session:
            await self._session.end()
        await self._link.close()

    async def _take(self, message: Message) -> None:
        self.wire.cross(False, message)
        if self._session and is_question(message):
            await self._session.reply(message, await self._reply_to(message))

    async def _reply_to(self, request: Message) -> Response:
        if request.method == "ping":
            return Response({})
        if request.method in (ROOTS, ELICIT, SAMPLE) and self._answer:
            return Response(fields(**await self._answer(request.method, opened(request.params))))
        return Response(error=error(METHOD_NOT_FOUND, "Method not found"))


class LegacyVersions:
    """The `OlderVersions` of a comparison."""

    level: Level = staticmethod(remove_mandated_differences)

    def client(self, wire: Wire, version: str | None) -> LegacyClient:
        return LegacyClient(wire, version)

    async def probe_command(self, command: Command) -> Era:
        children = Children(command, _LIMITS.message_bytes)
        try:
            return await probe_command(children.open, _LIMITS)
        except UpstreamFault as fault:
            raise CannotRun(" ".join([str(fault), *children.last_words.splitlines()])) from None


class _AccessOnWire(WireConnection, HttpAccess):
    """The HTTP of a legacy link, which a wire counts."""

    def _beside(self, url: str) -> HttpAccess:
        return _AccessOnWire(self.wire, url)


class _LinkOnWire:
    """The `Link` to a wire's server. It shows the wire each message of the client, and each response."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._link: Link
        if command := wire.target.command:
            self._link = HeldLink(Children(command, _LIMITS.message_bytes).open, _LIMITS)
        else:
            self._link = UrlLink(_AccessOnWire(wire, wire.target.url), _LIMITS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    async def open(self, caller: Caller, initialize: Message) -> tuple[Response, ServerSession]:
        await self._wire.send(initialize)
        response, remote = await self._link.open(caller, initialize)
        return self._answered(initialize, response), remote

    async def request(
        self, remote: ServerSession, caller: Caller, request: Message, deliver: Deliver, can_ask: bool
    ) -> Response:
        await self._wire.send(request)
        return self._answered(request, await self._link.request(remote, caller, request, deliver, can_ask))

    async def tell(self, remote: ServerSession, caller: Caller, message: Message) -> None:
        await self._wire.send(message)
        await self._link.tell(remote, caller, message)

    def _answered(self, request: Message, response: Response) -> Response:
        self._wire.cross(False, Message("2.0", request.id, result=response.result, error=response.error))
        return response


def _capabilities(version: str) -> dict[str, Any]:
    capabilities: dict[str, Any] = {"roots": {}, "sampling": {}}
    if "elicitation" in FEATURES[version]:
        capabilities["elicitation"] = {"form": {}, "url": {}} if version == MCP_2025_11_25 else {}
    return capabilities
