"""Taps see each call's messages on both wires. The wire trace is one, and the spans are another.

With no tap, nothing here is in a call's way: servers and backends are wrapped only if there is one.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256
from typing import Literal, NamedTuple, Protocol

from gateway.protocol.jsonrpc import Fields, Message, Response
from gateway.settings.models import Log
from gateway.telemetry.report import Client

Wire = Literal["client", "server"]


class CallOrigin(NamedTuple):
    """Where a tapped call comes from."""

    client: Client
    name: str
    """A short id that tells the call from others."""
    session: str = ""
    """The `hashed` id of its legacy session."""
    carrier: dict[str, str] = {}  # noqa: RUF012
    """The trace context in the request's HTTP headers."""
    secrets: tuple[str, ...] = ()
    """What must not be shown, should a message quote it."""


class RequestTap(Protocol):
    """Sees the end of a request that the gateway sent for a call: a round, or a question."""

    context: Fields
    """What to add to the request's `_meta`."""

    def end(self, response: Response | None, cause: str) -> None:
        """The request has ended. Without a response, `cause` says why none came."""


class CallTap(Protocol):
    """Sees one call."""

    def request(self, wire: Wire, message: Message) -> RequestTap: ...

    def message(self, wire: Wire, is_sent: bool, message: Message) -> None:
        """See a message that is no request of the gateway's. `is_sent` is true if the gateway sent it."""

    def end(self, response: Response | None, cause: str) -> None:
        """The call has ended. With no response and no cause, it went on in another process."""


class Tap(Protocol):
    """Sees every call of one process."""

    def begin(self, origin: CallOrigin, request: Message | None) -> CallTap:
        """Begin to see a call. `request` is None for a message that belongs to no call in this process."""

    def close(self) -> None:
        """Write out what is waiting. This blocks for a few seconds at most."""


class TappedRequest:
    """Shows one round or question to all the taps. Only its first end counts."""

    def __init__(self, taps: list[RequestTap]) -> None:
        self._taps = taps
        self.context = {key: value for tap in taps for key, value in tap.context.items()}

    def end(self, response: Response | None, cause: str = "") -> None:
        taps, self._taps = self._taps, []
        for tap in taps:
            tap.end(response, cause)


class TappedCall:
    """Shows one call to all the taps. Only its first end counts."""

    def __init__(self, taps: Sequence[Tap], origin: CallOrigin, request: Message | None) -> None:
        self._taps = [tap.begin(origin, request) for tap in taps]
        self._unended = self._taps

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever reaches a server from this block, or from a task that it starts, is this call's."""
        token = running_call.set(self)
        try:
            yield
        finally:
            running_call.reset(token)

    def request(self, wire: Wire, message: Message) -> TappedRequest:
        return TappedRequest([tap.request(wire, message) for tap in self._taps])

    def message(self, wire: Wire, is_sent: bool, message: Message) -> None:
        for tap in self._taps:
            tap.message(wire, is_sent, message)

    def end(self, response: Response | None, cause: str = "") -> None:
        taps, self._unended = self._unended, []
        for tap in taps:
            tap.end(response, cause)


running_call: ContextVar[TappedCall | None] = ContextVar("running_call", default=None)


def hashed(session_id: str) -> str:
    """A digest of a session's id. Whoever has the id itself can use the session, so taps never get it."""
    return sha256(session_id.encode()).hexdigest()[:16]


def wants_spans() -> bool:
    """Whether the standard variables of OpenTelemetry name somewhere for spans to go."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporter:
        return "otlp" in map(str.strip, exporter.split(","))
    return any(map(os.environ.get, ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")))


def wants_taps(settings: Log) -> bool:
    return settings.trace is not None or wants_spans()
