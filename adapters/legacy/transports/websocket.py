"""LEGACY WebSocket, as the official SDKs have it: subprotocol `mcp`, one message a frame, one session."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from multidict import CIMultiDict
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import Event
from websockets.typing import Subprotocol
from yarl import URL

from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.transports import dispatch
from adapters.legacy.transports.connection import ClientConnection
from gateway.front.auth.sites import MCP_PATH, mount_path, public_base
from gateway.front.connections import HEAD_BYTES, OpenConnections, cut_off
from gateway.front.entrance import renewing_tls
from gateway.front.http import Refusal, refusal_for, too_many_connections
from gateway.front.server import Front, warn_if_exposed
from gateway.protocol.faults import Cause
from gateway.protocol.reading import too_large
from gateway.quota import UNCOUNTED, Hold
from gateway.settings.models import Address, CannotRun
from gateway.telemetry.refusals import http_refusal
from gateway.upstream.seam import Caller, Challenge

CLOSE_SECONDS = 1
FRAME_BYTES = 200
"""Roughly what a frame takes beside its data, so that a flood of empty ones counts too."""
UNREAD_PONGS = 100
TRANSPORT = "websocket"

_NO_LONGER_VALID = "The credentials are no longer valid"
_SLACK_BYTES = 1 << 20
"""A frame of twice the limit and this much is still read, so that the refusal can name the setting."""

# The library's debug lines hold whole frames and headers.
_log = logging.getLogger("eragate.websockets")
_log.setLevel(logging.CRITICAL)


class LimitedConnection(ServerConnection):
    """Counts each message from its first byte until it is `taken`. With no room, it closes with 1013."""

    caller: Caller
    _note_refusal: Callable[[Cause], object]

    def __init__(self, all_open: OpenConnections, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.account = UNCOUNTED
        self.hold = Hold(UNCOUNTED)
        self._all_open = all_open
        self._head_bytes = 0
        self._messages = deque([0])
        """The size of each message that is not yet taken. The last is still arriving."""
        self._queued_bytes = 0
        self._unread_pongs = 0
        self._is_refused = False

    @property
    def is_sending(self) -> bool:
        return False  # Closing a WebSocket waits for its messages.

    def claim(self, caller: Caller, note_refusal: Callable[[Cause], object]) -> None:
        """Raises `Refusal` if that caller may have no more connections."""
        self.caller, self.hold, self._note_refusal = caller, Hold(caller.account), note_refusal
        if not (self.transport.is_closing() or self._all_open.claim(self, caller.account)):
            raise too_many_connections(self._all_open)

    def taken(self) -> None:
        """The oldest message has been dealt with."""
        self._queued_bytes -= self._messages.popleft()
        self.hold.shrink(self._counted_bytes())

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all_open.add(self, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all_open.remove(self)
        self.hold.release()

    def data_received(self, data: bytes) -> None:
        if self.account is UNCOUNTED:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self.abort()
                return
        super().data_received(data)
        self._find_room()

    def process_event(self, event: Event) -> None:
        if self._is_refused:
            return
        if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
            self._messages[-1] += (size := len(event.data) + FRAME_BYTES)
            self._queued_bytes += size
            if not self._find_room():
                return
            if event.fin:
                self._messages.append(0)
            # The library's parser keeps its last frame until the next one comes.
            parsed, event = event, copy(event)
            parsed.data = b""
        elif isinstance(event, Frame) and event.opcode is Opcode.PING:
            # The library writes a pong however full the buffer is.
            self._unread_pongs = self._unread_pongs + 1 if self.paused else 0
            if self._unread_pongs > UNREAD_PONGS:
                cut_off(self.transport, self.account, "that sends pings and reads nothing")
        super().process_event(event)

    def _counted_bytes(self) -> int:
        return self._queued_bytes + len(self.protocol.reader.buffer)

    def _find_room(self) -> bool:
        if not self._is_refused and not self.hold.cover(self._counted_bytes()):
            self._is_refused, reason = True, self.account.budget.refusal
            self.protocol.fail(CloseCode.TRY_AGAIN_LATER, reason)
            self.send_data()
            self.loop.call_later(CLOSE_SECONDS, self.abort)
            self._note_refusal(Cause(reason, "limit"))
        return not self._is_refused


class WebSockets:
    """The WebSocket listener. It shares the gate and the certificate of the HTTP listener."""

    def __init__(self, sessions: Sessions, front: Front) -> None:
        self._sessions = sessions
        self._front = front
        self._entrance = front.entrance
        self._server: Server | None = None

    async def start(self, address: Address) -> str:
        """Listen on `address`, and give the URL that clients connect to."""
        settings = self._sessions.runtime.settings()
        tls = renewing_tls(self._entrance)
        connect = partial(LimitedConnection, self._front.connections)
        try:
            self._server = await serve(
                self._serve,
                *address,
                select_subprotocol=_select_mcp,
                process_request=self._admit,
                max_queue=4,
                compression=None,  # The library inflates all that one read brings, before it can be counted.
                create_connection=cast(type[ServerConnection], connect),
                close_timeout=CLOSE_SECONDS,
                server_header=None,
                logger=_log,
                ssl=tls,
                reuse_port=settings.workers > 1,
            )
        except OSError as problem:
            raise CannotRun(f"Cannot listen on {address} (listen_ws): {problem.strerror}") from None
        bound = Address(address.host, next(iter(self._server.sockets)).getsockname()[1])
        warn_if_exposed(bound, settings)
        return f"{'wss' if tls else 'ws'}://{bound}"

    async def close(self) -> None:
        if self._server:
            self._server.close()
            await self._server.wait_closed()

    async def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        assert isinstance(connection, LimitedConnection)
        resources = self._entrance().resources
        headers, peer = CIMultiDict(request.headers.raw_items()), connection.remote_address[0]

        def note(status: int, cause: Cause | None) -> str:
            report = http_refusal(cause, status, "WebSocket", request.path, headers, peer)
            self._sessions.runtime.refused(report)
            return f" (error id {report.id})\n" if cause else "\n"

        if (mount := _mount_at(request.path, resources)) is None:
            cause = Cause("There is no such server: connect to /NAME/mcp", "client_url")
            return connection.respond(HTTPStatus.NOT_FOUND, f"{cause}{note(404, cause)}")
        resource = resources[mount]
        try:
            caller = await resource.gate.admit(headers, peer)
            await dispatch.challenge_early(self._sessions, caller, TRANSPORT)
            connection.claim(self._front.accounts.attach(caller, peer), partial(note, 503))
        except (Refusal, Challenge) as problem:
            refused = refusal_for(problem)
            ending = note(refused.status, refused.cause)
            if refused.needs_challenge:
                base_url = self._http_base_url(resource.gate.sites.base_url(headers, peer))
                resource.add_challenge(refused, base_url, mount_path(mount) + MCP_PATH)
            del refused.headers["Content-Type"]
            response = connection.respond(HTTPStatus(refused.status), f"{problem}{ending}")
            response.headers.update(refused.headers)
            return response
        # These are set for each connection, not for the listener, so that they follow a reload.
        settings = self._entrance().settings
        connection.protocol.max_message_size = 2 * settings.limits.message_bytes + _SLACK_BYTES
        connection.ping_interval = settings.http.keep_alive_seconds
        connection.ping_timeout = settings.limits.input_seconds
        return None

    def _http_base_url(self, own_base_url: str) -> str:
        """The root of the HTTP listener, which serves the OAuth metadata, by the name that a client used."""
        if public := public_base(self._entrance().settings):
            return public
        return str(URL(own_base_url).with_port(URL(self._front.url).port))

    async def _serve(self, connection: ServerConnection) -> None:
        assert isinstance(connection, LimitedConnection)
        runtime, caller = self._sessions.runtime, connection.caller

        async def write(message: bytes) -> None:
            try:
                async with asyncio.timeout(runtime.settings().limits.client_seconds):
                    await connection.send(message, text=True)
            except ConnectionClosed:
                return
            except TimeoutError:
                cut_off(connection.transport, caller.account)

        def end_with_token() -> None:
            runtime.spawn(connection.close(CloseCode.POLICY_VIOLATION, _NO_LONGER_VALID))

        def hang_up() -> None:
            if client.session and client.session.is_refused:
                end_with_token()
            else:
                runtime.spawn(connection.close())

        client: ClientConnection = ClientConnection(
            self._sessions, TRANSPORT, caller, write, hang_up, ends_if_refused=True
        )
        connection.hold.keep()  # Messages that have arrived are still served after a hang-up.
        try:
            with (
                suppress(ConnectionClosed),
                self._front.admissions.watching(lambda: caller, end_with_token),
            ):
                while True:
                    await client.until_read()
                    await self._take(client, await connection.recv(decode=False))
                    connection.taken()
        except Refusal as refusal:
            if refusal.status == 503:
                await connection.close(CloseCode.TRY_AGAIN_LATER, "The credentials cannot be verified now")
            else:
                await connection.close(CloseCode.POLICY_VIOLATION, _NO_LONGER_VALID)
        finally:
            client.close()
            connection.hold.release()

    async def _take(self, client: ClientConnection, frame: bytes) -> None:
        await self._front.admissions.check(client.caller)
        if len(frame) <= (limit := self._sessions.runtime.settings().limits.message_bytes):
            await client.receive(frame)
        else:
            await client.refuse(too_large(frame, limit))


def _mount_at(target: str, mounts: Collection[str]) -> str | None:
    """A path's first segment may name a mount. Beside mounts, only `/` and `/WORD` are for `/mcp`."""
    first, _, rest = target.partition("?")[0].strip("/").partition("/")
    if first in mounts:
        return first
    return "" if "" in mounts and not (rest and any(mounts)) else None


def _select_mcp(connection: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    """A client that offers none is served too."""
    return Subprotocol("mcp") if "mcp" in offered else None
