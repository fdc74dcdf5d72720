"""The way of a 2026-07-28 client's request through a mount."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from gateway.app.mounts.sides import Sides
from gateway.ask.capabilities import advised
from gateway.background import Usage
from gateway.front.modern import Choice, not_served
from gateway.front.open_listens import Listen
from gateway.migration.router import Route, current_route
from gateway.protocol.envelope import ACKNOWLEDGED, LIST_CHANGES
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Notification, Response, field, fields, raw
from gateway.settings.models import AskSettings
from gateway.telemetry.causes import Failure
from gateway.telemetry.report import UNDETECTED, Client
from gateway.upstream.seam import Caller, Notify, Request, Upstream

_TOOL_CHANGES = "toolsListChanged"


class ModernCall(NamedTuple):
    """Any request but a listen. `usage` keeps a server open while `ask` holds the call."""

    usage: Usage
    upstream: Upstream
    ask: AskSettings

    async def send(self, request: Request, notify: Notify) -> Response:
        with self.usage:
            response = await self.upstream.send(request, notify)
        if response.error is None or isinstance(response, Failure):
            return response
        return Response(None, advised(self.ask, response.error), response.status)


class RoutedCall:
    """A request for which the router chooses a side. Then `choice` gets that side's name."""

    def __init__(self, name: str, call: ModernCall, route: Route, sides: Sides) -> None:
        self.choice = Choice(name, self)
        self._call = call
        self._route = route
        self._sides = sides

    async def send(self, request: Request, notify: Notify) -> Response:
        token = current_route.set(self._route)
        try:
            return await self._call.send(request, notify)
        finally:
            current_route.reset(token)
            if member := self._sides.on(self._route.side):
                self.choice.name = member.name


class AwaitingProbe:
    """Stands in for a server while finding its era takes a probe. Then `choice` gets its name."""

    def __init__(self, choose: Callable[[Request], Awaitable[Choice | None]]) -> None:
        self.choice = Choice(UNDETECTED, self)
        self._choose = choose

    async def send(self, request: Request, notify: Notify) -> Response:
        if (found := await self._choose(request)) is None:
            return not_served()
        try:
            return await found.upstream.send(request, notify)
        finally:
            self.choice.name = found.name


class RoutedListen(Struct, eq=False):
    """A listen at one side. It ends when the routes change, so that its client listens at the right one."""

    open_listens: set["RoutedListen"]
    client: Client
    caller: Caller
    server: Upstream
    has_two_sides: bool
    _listen: Listen | None = None
    _tells_of_tools: bool = False
    _lists_have_changed: bool = False

    async def send(self, request: Request, notify: Notify) -> Response:
        async def pass_on(notification: Notification) -> None:
            if notification.method == ACKNOWLEDGED:
                notification = self._acknowledged(request, notification)
            await notify(notification)

        self._listen = Listen()
        self.open_listens.add(self)
        try:
            response = await self._listen.send(self.server, request, pass_on)
        finally:
            self.open_listens.remove(self)
        if self._lists_have_changed and self._tells_of_tools:
            await notify(Notification(LIST_CHANGES[_TOOL_CHANGES], {}))
        return response

    def end(self, lists_have_changed: bool) -> None:
        assert self._listen
        self._lists_have_changed |= lists_have_changed
        self._listen.end()

    def _acknowledged(self, request: Request, notification: Notification) -> Notification:
        """With two sides the gateway itself changes the list of tools, whatever the server promises."""
        with suppress(RpcError):
            wanted = field(request.params, "notifications", Fields) or {}
            accepted = field(notification.params, "notifications", Fields) or {}
            if self.has_two_sides and field(wanted, _TOOL_CHANGES, bool):
                accepted |= fields(**{_TOOL_CHANGES: True})
                notification = Notification(
                    ACKNOWLEDGED, notification.params | {"notifications": raw(accepted)}
                )
            self._tells_of_tools = bool(field(accepted, _TOOL_CHANGES, bool))
        return notification
