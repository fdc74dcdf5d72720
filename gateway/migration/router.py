"""The `Upstream` that sends each call to the modern or the legacy side, and lists what both offer."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from gateway.front.validation import client_of
from gateway.migration.listings import PATIENCE_SECONDS, RESOURCES, TEMPLATES, Entries, Listings
from gateway.migration.monitor import Monitor
from gateway.migration.routing import Decision, Facts, decide
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import INVALID_PARAMS, RpcError, error
from gateway.protocol.faults import Cause
from gateway.protocol.jsonrpc import Fields, Response, field, fields, raw
from gateway.protocol.rounds import is_retry
from gateway.telemetry.causes import Failure
from gateway.telemetry.report import Client, outcome_of
from gateway.upstream.probe import Era
from gateway.upstream.proofs import DISCOVER
from gateway.upstream.seam import Caller, Challenge, Notify, Request, Sending, Upstream, UpstreamFault

log = logging.getLogger("eragate")

_OTHER: dict[Era, Era] = {"legacy": "modern", "modern": "legacy"}
_LISTED_KINDS = frozenset({"tools", "prompts", "resources", "completions"})
_FOR_THIS_CALLER_NOW = fields(resultType="complete", ttlMs=0, cacheScope="private")
_READ_BYTES = 2000
_WANTS_SESSION = re.compile(
    rb"no back-channel for server-initiated|server-initiated requests is unavailable on"
)
"""How the Python SDK and FastMCP fail a live request in 2026-07-28. Neither has a code for it."""
_IS_PORTED = re.compile(rb"returned an InputRequiredResult")
"""How FastMCP fails a ported tool in a session."""


class Route(Struct):
    """Whose call the router is serving, and what it made of it."""

    client: Client
    home: Era
    is_relayable: bool = False
    """The caller has a legacy session, which reaches the legacy side by itself: see `ForLegacySide`."""
    is_under_way: bool = False
    """The call has begun on the modern side, and ends there."""
    side: Era | None = None
    legacy_tools: frozenset[str] = frozenset()
    """In a list of tools, those that the legacy side will run."""


current_route: ContextVar[Route | None] = ContextVar("current_route", default=None)
"""It is no part of a request, since `ask` lies between whoever knows the route and the router."""


class ForLegacySide(Exception):
    """Raised in place of lifting a legacy session's call. Nothing has been sent."""


class LegacySide(NamedTuple):
    lifted: Callable[[], Upstream]
    for_lists: Callable[[], Upstream]
    """The same, but with sessions that end soon: each credential would keep one, and with it a child."""
    issued: Callable[[Fields], bool]
    """Whether these are the params of a retry of a lifted call."""
    takes_sessions: Callable[[Caller], Awaitable[bool]]


class Router:
    """Routes a mount's calls. With one upstream, that is its own legacy side, for tools that need it."""

    def __init__(
        self,
        modern: Upstream,
        legacy: LegacySide,
        monitor: Monitor,
        is_found: Callable[[], bool],
        most_pages: int,
    ) -> None:
        """`is_found`: the modern side has shown that it is one."""
        self._modern = modern
        self._legacy = legacy
        self._monitor = monitor
        self._split = monitor.split
        self._is_found = is_found
        self._most_pages = most_pages

    @property
    def is_choosing(self) -> bool:
        return self._split is not None or bool(self._monitor.detours.needing_session)

    def route_of(self, client: Client, caller: Caller) -> Route:
        """The route of a 2026-07-28 client."""
        return Route(client, self._split.by_weight_each_time(caller) if self._split else "modern")

    def send(self, request: Request, notify: Notify) -> Sending:
        if "requestState" in request.params and self._legacy.issued(request.params):
            return self._send_lifted(request, notify)
        return self._route(request, notify) if self.is_choosing else self._send_modern(request, notify)

    def usual_side(self, route: Route, caller: Caller) -> Era:
        """The side for a request that names nothing."""
        return decide(self._facts(route, caller, None)).side or "legacy"

    async def decide(self, route: Route, request: Request) -> Decision:
        method, name = _named_in(request)
        facts = self._facts(route, request.caller, name if method == "tools/list" else None)
        usual = decide(facts)
        if self._split is None or usual.side is None or not method:
            return usual
        # If the usual side has it, the other's list could change nothing, and need not be fetched.
        has_it = await self._has(usual.side, method, name, request)
        if has_it is None and usual.side == "modern" and not self._is_found():
            return Decision("legacy", "the modern server has not answered yet")
        if has_it is False and await self._has(other := _OTHER[usual.side], method, name, request):
            return decide(facts._replace(only_on=other))
        return usual

    async def modern_side_lacks(self, request: Request) -> bool:
        """Whether the modern side's list is known, and does not have what the request names."""
        method, name = _named_in(request)
        return bool(method) and await self._has("modern", method, name, request) is False

    def note_legacy_response(self, tool: str | None, response: Response) -> None:
        if tool in self._monitor.detours.needing_session and _fails_with(_IS_PORTED, response):
            self._monitor.note_needs_session(tool, False)

    def doubt_lists(self) -> None:
        for listings in self._listings.values() if self._split else ():
            listings.doubt()

    def stop(self) -> None:
        for listings in vars(self).get("_listings", {}).values():
            listings.stop()

    @cached_property
    def _listings(self) -> dict[Era, Listings]:
        sides: dict[Era, Upstream] = {"modern": self._modern, "legacy": self._legacy.for_lists()}
        return {era: Listings(server, self._most_pages) for era, server in sides.items()}

    def _facts(self, route: Route, caller: Caller, tool: str | None) -> Facts:
        detours, split = self._monitor.detours, self._split
        return Facts(
            route.home,
            self._monitor.share,
            split.by_rule(route.client, caller, tool) if split else None,
            detours.is_all_tripped or tool in detours.tripped,
            tool in detours.needing_session,
        )

    async def _has(self, side: Era, method: str, name: str, request: Request) -> bool | None:
        listings = self._listings[side]
        if method != RESOURCES:
            names = await listings.names(method, request, name)
            return None if names is None else name in names
        uris, templates = await listings.names(RESOURCES, request), await listings.names(TEMPLATES, request)
        if uris is None or templates is None:
            return None
        return name in uris or any(name.startswith(it.partition("{")[0]) for it in templates)

    async def _route(self, request: Request, notify: Notify) -> Response:
        route = current_route.get() or self.route_of(client_of(request.meta), request.caller)
        method = request.method
        if route.is_under_way or is_retry(request.params) or method.startswith("tasks/"):
            route.side = "modern"
        elif self._split and method == DISCOVER:
            return await self._discover(route, request, notify)
        elif self._split and method in LIST_KEYS and "cursor" not in request.params:
            return await self._list(route, request)
        else:
            route.side, why = await self.decide(route, request)
            if route.side is None:
                cause = Cause(f"The gateway does not offer this now: {why}", "tool_list")
                return Failure(error=error(INVALID_PARAMS, cause.words), cause=cause)
        if route.side == "modern":
            return await self._send_modern(request, notify)
        if route.is_relayable:
            raise ForLegacySide
        return await self._send_lifted(request, notify)

    async def _send_lifted(self, request: Request, notify: Notify) -> Response:
        if route := current_route.get():
            route.side = "legacy"
        response = await self._legacy.lifted().send(request, notify)
        self.note_legacy_response(_tool_in(request), response)
        return response

    async def _send_modern(self, request: Request, notify: Notify) -> Response:
        response = await self._modern.send(request, notify)
        if self._split or not _fails_with(_WANTS_SESSION, response):
            return response
        if (tool := _tool_in(request)) is None or not await self._legacy.takes_sessions(request.caller):
            return response
        if tool not in self._monitor.detours.needing_session:
            log.warning(
                "Tool %r needs a session, and gets one from now on. To spare it that one failure, name the "
                'URL in two upstreams, one with era = "legacy", and send the tool there with [[rules]]',
                tool,
            )
        self._monitor.note_needs_session(tool, True)
        cause = Cause(
            "The tool stopped at a request that needs a session, and will get one from now on",
            quoted=". It may have acted before that, so check with the user before calling it again.",
        )
        text = [{"type": "text", "text": cause.words + cause.quoted}]
        return Failure(fields(resultType="complete", content=text, isError=True), cause=cause)

    def _may_use_modern(self, route: Route, caller: Caller) -> bool:
        assert self._split
        is_wanted = bool(self._split.share) or self._split.may_rule_modern(route.client, caller)
        return is_wanted and not self._monitor.detours.is_all_tripped

    async def _discover(self, route: Route, request: Request, notify: Notify) -> Response:
        """The usual side's discovery, with the kinds of list that only the other offers."""
        route.side = side = self.usual_side(route, request.caller)
        response = await (self._modern if side == "modern" else self._legacy.for_lists()).send(
            request, notify
        )
        if (result := response.result) is None:
            return response
        others = None
        if side == "modern" or self._may_use_modern(route, request.caller):
            others = await self._listings[_OTHER[side]].names(DISCOVER, request)
        with suppress(RpcError):
            offered = {kind: raw({}) for kind in sorted(_LISTED_KINDS & (others or set()))}
            offered |= field(result, "capabilities", Fields) or {}
            if "tools" in offered:  # A reload or a trip may change the list.
                offered["tools"] = raw((field(offered, "tools", Fields) or {}) | fields(listChanged=True))
            return Response(result | _FOR_THIS_CALLER_NOW | {"capabilities": raw(offered)})
        return response

    async def _list(self, route: Route, request: Request) -> Response:
        """Both sides' entries on one page, each as the side that will serve it describes it."""
        method, caller = request.method, request.caller
        route.side = usual = self.usual_side(route, caller)
        sides: list[Era] = ["legacy", "modern"] if self._may_use_modern(route, caller) else ["legacy"]
        fetches = [self._fetch(side, request, None if side == usual else PATIENCE_SECONDS) for side in sides]
        fetched = dict(zip(sides, await asyncio.gather(*fetches), strict=True))
        lists = {side: it for side, it in fetched.items() if isinstance(it, dict)}
        if isinstance(fault := fetched[usual], Exception) and (isinstance(fault, Challenge) or not lists):
            if isinstance(fault, RpcError):
                return Response(error=fault.error)
            raise fault
        shown, on_legacy = [], set()
        for name in dict.fromkeys(name for entries in lists.values() for name in entries):
            having = [side for side, entries in lists.items() if name in entries]
            facts = self._facts(route, caller, name if method == "tools/list" else None)
            if side := decide(facts._replace(only_on=having[0] if len(having) == 1 else None)).side:
                shown.append(lists[side][name])
                on_legacy |= {name} if side == "legacy" else set()
        route.legacy_tools = frozenset(on_legacy)
        return Response(_FOR_THIS_CALLER_NOW | {LIST_KEYS[method]: raw(shown)})

    async def _fetch(self, side: Era, request: Request, seconds: float | None) -> Entries | Exception:
        try:
            async with asyncio.timeout(seconds):
                return await self._listings[side].fetch(request.method, request)
        except (UpstreamFault, RpcError, TimeoutError) as problem:
            return problem


def _named_in(request: Request) -> tuple[str, str]:
    """The list that has what the request names, and that name. Both are empty if it names nothing."""
    params, kind = request.params, request.method.partition("/")[0]
    with suppress(RpcError):
        if request.method == "completion/complete":
            params = field(params, "ref", Fields) or {}
            kind = "resources" if "uri" in params else "prompts"
        name = field(params, "uri" if kind == "resources" else "name", str)
        if name and kind in ("tools", "prompts", "resources"):
            return f"{kind}/list", name
    return "", ""


def _tool_in(request: Request) -> str | None:
    return _named_in(request)[1] or None if request.method == "tools/call" else None


def _fails_with(words: re.Pattern[bytes], response: Response) -> bool:
    if response.error:
        return bool(words.search(response.error.message[:_READ_BYTES].encode(errors="replace")))
    result = response.result or {}
    if "isError" not in result or outcome_of(response) == "ok":
        return False
    return bool(words.search(memoryview(result.get("content", b""))[:_READ_BYTES]))
