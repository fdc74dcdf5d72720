"""The two places at which taps see modern requests: as a client's arrives, and as one leaves for a server."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from secrets import token_hex
from typing import NamedTuple

from msgspec.structs import replace

from gateway.front.failures import response_for
from gateway.protocol.envelope import MODERN_VERSION, TRACE_KEYS
from gateway.protocol.jsonrpc import Message, Notification, Response, raw
from gateway.telemetry.report import Client
from gateway.telemetry.taps import Crossing, ServerEnd, Tap, TappedCall, running_call
from gateway.upstream.seam import Caller, Notify, Request, Sending, Upstream

CANCELLED = "Cancelled"


def tap_call(taps: Sequence[Tap], client: Client, caller: Caller, name: str = "") -> TappedCall:
    token = (caller.authorization or "").rpartition(" ")[2]
    return TappedCall(
        taps,
        client,
        name or token_hex(4),
        caller.mount,
        caller.owner,
        caller.session and sha256(caller.session.encode()).hexdigest()[:16],
        {key: caller.headers[key] for key in TRACE_KEYS if key in caller.headers},
        tuple(filter(None, (token, caller.session))),
    )


@contextmanager
def awaiting(crossing: Crossing, answer: Callable[[Exception], Response] = response_for) -> Iterator[None]:
    """Run the block in the crossing's call. If it raises, a request ends: a client's with its `answer`."""
    token = running_call.set(crossing.call)
    try:
        yield
    except asyncio.CancelledError:
        crossing.end(None, CANCELLED)
        raise
    except Exception as problem:
        if crossing.is_sent:
            crossing.end(None, str(response_for(problem).cause))
        else:
            crossing.end(answer(problem))
        raise
    finally:
        running_call.reset(token)


class TappedClient(NamedTuple):
    """An `Upstream` for one modern client, which shows the taps its request and all that it gets back."""

    upstream: Upstream
    taps: Sequence[Tap]
    client: Client

    def send(self, request: Request, notify: Notify) -> Sending:
        return _send(self.upstream, request, notify, tap_call(self.taps, self.client, request.caller), None)


class TappedServer(NamedTuple):
    """A modern server, beneath its cache and retries, so that the taps see just what reaches it."""

    upstream: Upstream
    url: str | None

    def send(self, request: Request, notify: Notify) -> Sending:
        if (call := running_call.get()) is None:
            return self.upstream.send(request, notify)
        return _send(self.upstream, request, notify, call, ServerEnd(self.url, MODERN_VERSION))


async def _send(
    upstream: Upstream, request: Request, notify: Notify, call: TappedCall, server: ServerEnd | None
) -> Response:
    async def show(notification: Notification) -> None:
        passing = Message("2.0", method=notification.method, params=notification.params)
        Crossing(call, server is None, passing, server).show()
        await notify(notification)

    message = Message("2.0", method=request.method, params={**request.params, "_meta": raw(request.meta)})
    crossing = Crossing(call, server is not None, message, server, is_request=True).show()
    sent = replace(request, meta=request.meta | crossing.context)
    with awaiting(crossing):
        try:
            response = await upstream.send(sent, show)
        finally:
            message.id = sent.sent_id if server else None
    crossing.end(response)
    return response
