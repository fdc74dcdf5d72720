"""The two places at which taps see modern requests: as a client's arrives, and as one leaves for a server."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from gateway.front.failures import cause_in, response_for
from gateway.protocol.envelope import TRACE_KEYS
from gateway.protocol.jsonrpc import Message, Notification, Response, raw
from gateway.telemetry.report import Client
from gateway.telemetry.taps import CallOrigin, Tap, TappedCall, TappedRequest, hashed, running_call
from gateway.upstream.seam import Caller, Notify, Request, Upstream

CANCELLED = "Cancelled"


def origin_of(client: Client, caller: Caller, name: str = "") -> CallOrigin:
    token = (caller.authorization or "").rpartition(" ")[2]
    return CallOrigin(
        client,
        name or secrets.token_hex(4),
        caller.session and hashed(caller.session),
        {key: caller.headers[key] for key in TRACE_KEYS if key in caller.headers},
        tuple(filter(None, (token, caller.session))),
    )


@contextmanager
def tapping_call(call: TappedCall, answer: Callable[[Exception], Response] = response_for) -> Iterator[None]:
    """The block serves `call`. If it raises, the taps see the `answer` that the client will get."""
    try:
        with call.running():
            yield
    except asyncio.CancelledError:
        call.end(None, CANCELLED)
        raise
    except Exception as problem:
        call.end(answer(problem))
        raise


@contextmanager
def tapping_request(call: TappedCall, message: Message) -> Iterator[TappedRequest]:
    """Show the taps a request to a server, and its end if the block raises. The caller shows a response."""
    sent = call.request("server", message)
    try:
        yield sent
    except BaseException as problem:
        sent.end(None, cause_in(problem) if isinstance(problem, Exception) else CANCELLED)
        raise


class TappedClient(NamedTuple):
    """An `Upstream` for one modern client, which shows the taps its request and all that it gets back."""

    upstream: Upstream
    taps: Sequence[Tap]
    client: Client

    async def send(self, request: Request, notify: Notify) -> Response:
        message = Message("2.0", method=request.method, params={**request.params, "_meta": raw(request.meta)})
        call = TappedCall(self.taps, origin_of(self.client, request.caller), message)

        async def show(notification: Notification) -> None:
            call.message("client", True, _as_message(notification))
            await notify(notification)

        with tapping_call(call):
            response = await self.upstream.send(request, show)
        call.end(response)
        return response


class TappedServer(NamedTuple):
    """A modern server, beneath its cache and retries, so that the taps see just what reaches it."""

    server: Upstream

    async def send(self, request: Request, notify: Notify) -> Response:
        if (call := running_call.get()) is None:
            return await self.server.send(request, notify)

        async def show(notification: Notification) -> None:
            call.message("server", False, _as_message(notification))
            await notify(notification)

        with tapping_request(call, Message("2.0", method=request.method, params=request.params)) as sent:
            response = await self.server.send(replace(request, meta=request.meta | sent.context), show)
        sent.end(response)
        return response


def _as_message(notification: Notification) -> Message:
    return Message("2.0", method=notification.method, params=notification.params)
