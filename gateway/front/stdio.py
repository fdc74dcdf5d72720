"""Any `Upstream` on standard input and output (2026-07-28, basic/transports/stdio)."""

import asyncio
from contextlib import suppress

from msgspec import UNSET

from gateway.background import BackgroundTasks
from gateway.front.failures import explain
from gateway.front.lines import StandardStreams
from gateway.front.open_listens import OpenListens
from gateway.large_messages import read_message
from gateway.protocol.envelope import LISTEN, of_subscription, split_meta
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from gateway.protocol.jsonrpc import (
    Fields,
    Id,
    Message,
    Notification,
    Response,
    encode_notification,
    encode_response,
    required,
)
from gateway.protocol.reading import Malformed, decode
from gateway.settings.models import Limits
from gateway.upstream.seam import Caller, Request, Upstream


class StdioServer:
    """Serves one 2026-07-28 client on standard input and output."""

    def __init__(self, upstream: Upstream, caller: Caller, limits: Limits) -> None:
        self._upstream = upstream
        self._caller = caller
        self._limits = limits
        self._lines = StandardStreams(limits.message_bytes)
        self._tasks = BackgroundTasks()
        self._unanswered: dict[Id, asyncio.Task[None]] = {}
        self._listens = OpenListens()

    async def serve(self) -> None:
        """Serve until the input ends. Call `close` afterwards."""
        while True:
            try:
                if not (line := await self._lines.read()):
                    return
                if not line.isspace():
                    self._receive(await read_message(decode, line, self._limits.nesting))
            except Malformed as problem:
                await self._lines.write(encode_response(problem.id, Response(error=problem.error)))

    async def close(self) -> None:
        """End each listen with its final result, and let running calls finish."""
        self._listens.end()
        await self._tasks.close(self._limits.drain_seconds)

    def _receive(self, message: Message) -> None:
        id = message.id
        if message.method is None:
            return
        if id is UNSET or id is None:
            if message.method == "notifications/cancelled":
                self._cancel(message.params or {})
        elif id in self._unanswered:
            raise Malformed(INVALID_REQUEST, "That id belongs to a request that is still running", id)
        elif len(self._tasks) >= self._limits.calls:
            raise Malformed(
                INTERNAL_ERROR,
                f"Already running limits.calls ({self._limits.calls}) calls",
                id,
                remedy="limit",
            )
        else:
            self._unanswered[id] = self._tasks.spawn(self._answer(id, message.method, message.params))

    def _cancel(self, params: Fields) -> None:
        with suppress(RpcError, KeyError):  # An invalid or late cancellation is ignored.
            self._unanswered.pop(required(params, "requestId", Id)).cancel()  # type: ignore[arg-type]

    async def _answer(self, id: Id, method: str, params: Fields | None) -> None:
        try:
            request = Request(method, *split_meta(params), self._caller)
            if method == LISTEN:
                response = await self._listen(id, request)
            else:
                response = await self._upstream.send(request, self._notify)
        except Exception as problem:
            response, _ = explain(problem)
        if self._unanswered.pop(id, None):
            await self._lines.write(encode_response(id, response))

    async def _notify(self, notification: Notification) -> None:
        await self._lines.write(encode_notification(notification.method, notification.params))

    async def _listen(self, id: Id, request: Request) -> Response:
        async def notify(notification: Notification) -> None:
            await self._notify(Notification(notification.method, of_subscription(notification.params, id)))

        response = await self._listens.send(self._upstream, request, notify)
        return response if response.result is None else Response(of_subscription(response.result, id))
