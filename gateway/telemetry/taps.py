"""Taps see each call's messages on both wires: the wire trace, the spans, the recorder and the demo.

A call keeps the taps that there were when it began. With none, it has no `TappedCall`.
"""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time_ns
from typing import Any, NamedTuple, Protocol

from gateway.protocol.jsonrpc import Fields, Message, Response
from gateway.telemetry.report import Client


class Tap(Protocol):
    """Sees every call of one process. It never raises into a call, and no call waits for it."""

    def see(self, crossing: "Crossing") -> None:
        """See a message. The response to one that `is_request` comes to `end` instead."""

    def end(self, request: "Crossing", response: Response | None, cause: str) -> None:
        """Without a response, `cause` says why none came. With neither, another process went on."""

    async def close(self) -> None:
        """Write out what is waiting, for a few seconds at most."""


class ServerEnd(NamedTuple):
    """The far end of a server's wire."""

    url: str | None
    """None for a command, and for a server in this process."""
    protocol: str | None
    session: str | None = None
    """A legacy server's id for its session, which must not be shown."""


@dataclass(slots=True, eq=False)
class TappedCall:
    """A client's request, or a message of its that belongs to no call here, with all that it causes."""

    taps: Sequence[Tap]
    client: Client
    name: str
    """A short id that tells the call from others."""
    mount: str = ""
    owner: str = ""
    session: str = ""
    """A digest of its legacy session's id, since whoever has the id itself can use the session."""
    carrier: dict[str, str] = field(default_factory=dict)
    """The trace context in the request's HTTP headers."""
    secrets: tuple[str, ...] = ()
    """What must not be shown, should a message quote it."""
    notes: dict[Tap, Any] = field(default_factory=dict)
    """What each tap keeps for as long as the call lasts."""


@dataclass(slots=True, eq=False)
class Crossing:
    """One message on one wire."""

    call: TappedCall
    is_sent: bool
    """The gateway sent it."""
    message: Message
    server: ServerEnd | None = None
    """None on the client's wire."""
    is_request: bool = False
    """It is the call's own request, a round, or a question to the client, and has yet to `end`."""
    during: "Crossing | None" = None
    """The request that a legacy server was serving when it sent this."""
    at_ns: int = field(default_factory=time_ns)
    context: Fields = field(default_factory=dict)
    """What taps want added to the `_meta` of a request to a server."""
    notes: dict[Tap, Any] = field(default_factory=dict)

    def show(self) -> "Crossing":
        for tap in self.call.taps:
            tap.see(self)
        return self

    def end(self, response: Response | None, cause: str = "") -> None:
        """Only a request's first end counts."""
        if self.is_request:
            self.is_request = False
            for tap in self.call.taps:
                tap.end(self, response, cause)


running_call: ContextVar[TappedCall | None] = ContextVar("running_call", default=None)
"""The call to which all belongs that this task, or one that it starts, sends to a server."""


def wants_spans() -> bool:
    """Whether the standard variables of OpenTelemetry name somewhere for spans to go."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporter := os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower():
        return "otlp" in map(str.strip, exporter.split(","))
    return any(map(os.environ.get, ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")))
