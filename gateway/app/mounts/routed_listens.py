"""Ending the listens of clients whose calls have moved to the other side, so that they listen there."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.front.open_listens import Listen
from gateway.protocol.jsonrpc import Response
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller, Notify, Request, Upstream


class RoutedListens:
    """The open listens of a mount that lifts, each with the upstream that it was routed to."""

    def __init__(self) -> None:
        self.open: dict[Listen, tuple[Client, Caller, str]] = {}

    def review(self, route: Callable[[Client, Caller], str | None]) -> None:
        for listen, (client, caller, name) in self.open.items():
            if route(client, caller) != name:
                listen.end()


class RoutedListen(NamedTuple):
    """An `Upstream` for one listen, which `listens` knows of while it lasts."""

    listens: RoutedListens
    client: Client
    name: str
    upstream: Upstream

    async def send(self, request: Request, notify: Notify) -> Response:
        self.listens.open[listen := Listen()] = self.client, request.caller, self.name
        try:
            return await listen.send(self.upstream, request, notify)
        finally:
            del self.listens.open[listen]
