"""LEGACY sessions served by a 2026-07-28 server: each method answered here, or sent on without state."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from adapters.legacy.calls.call import Call
from adapters.legacy.calls.record import CallRecord, NeedsAnswers, Work
from adapters.legacy.reshape import downgrade, handshake
from adapters.legacy.reshape.downgrade import Progress
from adapters.legacy.reshape.payloads import EMPTY_LIST, as_object, capabilities_in
from adapters.legacy.sessions.across_processes import deliver_answer
from adapters.legacy.sessions.own_stream import Feed, OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import ASKED, Session, envelope_of, is_unreachable, lose, own_meta
from adapters.legacy.settings import LegacySettings
from adapters.legacy.translate import rounds, scope, subscriptions
from adapters.legacy.translate.rounds import Exchange, ModernSide
from gateway.ask.capabilities import advised
from gateway.background import Usage
from gateway.protocol.envelope import (
    LIST_KEYS,
    LISTEN,
    LOG_LEVELS,
    MRTR_FIELDS,
    PROGRESS_TOKEN,
    TASKS_EXTENSION,
    envelope,
    split_meta,
)
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Message, Response, field, fields, load, raw, required
from gateway.protocol.rounds import pages
from gateway.telemetry.causes import Failure, cause_of
from gateway.telemetry.report import waits_for_answer
from gateway.upstream.seam import Caller, Request, UpstreamFault, ignore

_NOT_PASSED_ON = frozenset({*MRTR_FIELDS, "task", "_meta"})
"""Params that a server never gets. A client's own MRTR fields would skip a question or replay a state."""
_OBJECTS = ("arguments", "_meta")
_LOCAL = frozenset({"logging/setLevel", "resources/subscribe", "resources/unsubscribe"})
_NOT_LEGACY = ("server/discover", LISTEN, "tasks/", "notifications/")
_NOTIFICATIONS = ("initialized", "cancelled", "progress", "roots/list_changed")
_ANSWERED_EMPTY = frozenset({"ping", *(f"notifications/{name}" for name in _NOTIFICATIONS)})
"""Methods that get an empty result here. Some clients give their notifications an id."""
_CAPABILITY_BY_CHANGE = {f"{kind}ListChanged": kind for kind in ("tools", "prompts", "resources")}
_EMPTY = Response({})
_EMPTY_CURSOR = fields(cursor="")


class Translate:
    """The backend of legacy sessions on a modern server.

    `usage` counts its requests. `is_removed`: the settings no longer name the server, so once it is
    unreachable it is gone for good.
    """

    def __init__(
        self, name: str, side: ModernSide, usage: Usage, settings: LegacySettings, is_removed: bool
    ) -> None:
        self.name = name
        self._side = side
        self._stack, self._policy = side.stack, side.policy
        self._usage = usage
        self._settings = settings
        self._is_removed = is_removed
        self._listens = name not in settings.upstreams or settings.upstreams[name].listen

    async def initialize(
        self, draft: SessionRecord, params: Fields, caller: Caller
    ) -> tuple[SessionRecord, Fields]:
        version, denied = draft.client.protocol, self._settings.legacy.deny_extensions
        declared = capabilities_in(params)
        workarounds = self._settings.workarounds_for(draft.client.name)
        capabilities = handshake.client_capabilities(declared, workarounds.mask, denied)
        discovery = await self._discover(envelope(capabilities, draft.client_info), caller, fresh=False)
        result = handshake.initialize_result(discovery, version, denied, self._listens)
        offered = load(result["capabilities"])
        if TASKS_EXTENSION in (as_object(capabilities_in(discovery).get("extensions")) or {}):
            capabilities["extensions"] = {**capabilities.get("extensions", {}), TASKS_EXTENSION: {}}
        record = replace(
            draft,
            capabilities=raw(capabilities),
            list_changes=tuple(
                k for k, kind in _CAPABILITY_BY_CHANGE.items() if offered.get(kind, {}).get("listChanged")
            ),
            # A legacy server could log unasked; a modern one is silent without a level.
            log_level="info" if "logging" in offered and workarounds.logs else None,
            announces_roots=(as_object(declared.get("roots")) or {}).get("listChanged") is True,
        )
        return record, result

    async def verify(self, caller: Caller, session: Session | None) -> None:
        await self._discover(envelope_of(session) if session else envelope({}), caller, fresh=True)

    async def serve(self, session: Session, call: Call) -> Response | NeedsAnswers:
        method = call.method
        self._usage.enter()
        try:
            if call.claimed and call.work:
                exchange = Exchange(session, call, call.work, self._side)
                outcome = await self._resume(exchange, call.claimed)
            elif method in _ANSWERED_EMPTY:
                return _EMPTY
            elif method.startswith(_NOT_LEGACY):
                raise RpcError(METHOD_NOT_FOUND, f"{method} is not available in a session")
            else:
                if session.stream:
                    await session.stream.until_fed()
                if method in _LOCAL:
                    return await self._answer_here(session, call, call.params or {})
                call.keep(work := _work_from(session, call.params or {}))
                exchange = Exchange(session, call, work, self._side)
                if method == "tools/call":
                    call.note_tool(tool := required(work.params, "name", str))
                    is_scoped = self._policy.covers(tool) and await self._takes_roots(exchange, tool)
                    if is_scoped and (asked := await scope.begin(exchange, tool)):
                        return asked
                outcome = await rounds.run(exchange, [])
            return outcome if isinstance(outcome, NeedsAnswers) else await self._reshape(exchange, outcome)
        except UpstreamFault as fault:
            if self._is_removed and is_unreachable(fault):
                raise lose(session) from None
            raise
        finally:
            self._usage.leave()

    async def abandon(self, session: Session, call: Call) -> None:
        if call.work and call.work.task_id:
            with self._usage:
                await rounds.cancel_task(Exchange(session, call, call.work, self._side))

    async def receive(self, session: Session, message: Message, caller: Caller) -> None:
        if message.method == "notifications/roots/list_changed":
            await session.change_even_if_unstored(SessionRecord.without_roots)
        elif message.method is None:
            await deliver_answer(session, message, caller)

    def feed_source(self, session: Session) -> object:
        return self._stack, self._listens, session.caller.credential, self._settings.tools

    async def watch(self, session: Session, stream: OwnStream, feed: Feed) -> None:
        if self._listens:
            await subscriptions.feed_changes(self._stack.listens, session, stream, feed)

    async def end(self, record: SessionRecord, caller: Caller) -> None:
        """A stateless server never knew of the session."""

    async def _takes_roots(self, exchange: Exchange, tool: str) -> bool:
        return self._settings.tools.admits(tool)

    async def _discover(self, meta: Fields, caller: Caller, fresh: bool) -> Fields:
        with self._usage:
            response = await self._side.upstream.send(
                Request("server/discover", {}, meta, caller, None, fresh), ignore
            )
        if response.error:
            refusal = downgrade.error("server/discover", response.error)
            reason = f"The server refused server/discover (error {response.error.code})"
            data = load(refusal.data) if refusal.data else None
            raise RpcError(INTERNAL_ERROR, reason, data, quoted=f": {refusal.message}")
        return response.result or {}

    async def _answer_here(self, session: Session, call: Call, params: Fields) -> Response:
        if call.method == "logging/setLevel":
            if (level := required(params, "level", str)) not in LOG_LEVELS:
                raise RpcError(INVALID_PARAMS, f"The level must be one of {', '.join(LOG_LEVELS)}")
            await session.change(lambda record: replace(record, log_level=level))
        elif call.method == "resources/subscribe":
            if not self._listens:
                raise RpcError(
                    METHOD_NOT_FOUND, f"Subscriptions are off: upstreams.{self.name}.listen is false"
                )
            await subscriptions.subscribe(self._stack.listens, session, required(params, "uri", str))
            call.note_feature("subscriptions")
        else:
            await subscriptions.unsubscribe(session, required(params, "uri", str))
        return _EMPTY

    async def _resume(self, exchange: Exchange, claimed: CallRecord) -> Response | NeedsAnswers:
        match exchange.work.step:
            case "round" | "task":
                return await rounds.run(exchange, claimed.answers)
            case "choice":
                scope.take_choice(exchange, claimed.answers[0])
            case "roots":
                if asked := await scope.take_roots(exchange, claimed.answers[0]):
                    return asked
        return await rounds.run(exchange, [])

    async def _reshape(self, exchange: Exchange, response: Response) -> Response:
        call, session = exchange.call, exchange.session
        if waits_for_answer(response):
            call.note_feature(ASKED)
        cause = cause_of(response)
        if response.error:
            told = advised(self._side.ask, downgrade.error(call.method, response.error))
            if cause and told.message != response.error.message:
                cause = replace(cause, is_servers=False)
            return Failure(error=told, cause=cause) if cause else Response(error=told)
        result, wrapped = response.result or {}, False
        if call.tool is not None:
            wrapped = "structuredContent" in result and await self._wraps_output(exchange, call.tool)
        elif call.method in LIST_KEYS:
            if "nextCursor" in result and session.workarounds.merge_pages:
                result = await _with_later_pages(exchange, result)
            if call.method == "tools/list" and "roots" in load(session.record.capabilities):
                result = self._policy.show_optional(result, self._tools_without_roots())
        result = downgrade.result(call.method, result, session.features, wrapped)
        return Failure(result, cause=cause) if cause else Response(result)

    def _tools_without_roots(self) -> Collection[str]:
        return ()

    async def _wraps_output(self, exchange: Exchange, name: str) -> bool:
        # The tool has run: a list that fails now must not cost the client its result.
        with suppress(UpstreamFault, RpcError):
            if tool := await self._stack.catalog.find(name, exchange.meta, exchange.call.caller):
                if "wraps_output" not in tool.memo:
                    tool.memo["wraps_output"] = downgrade.wraps_output(tool.definition)
                return bool(tool.memo["wraps_output"])
        return False


def _work_from(session: Session, given: Fields) -> Work:
    if NULL in given.values() or EMPTY_LIST in given.values():
        # Some serialisers write an absent field as null, and an empty object as `[]`. A server refuses both.
        given = {k: v for k, v in given.items() if v != NULL and (v != EMPTY_LIST or k not in _OBJECTS)}
    if _NOT_PASSED_ON.isdisjoint(given):
        return Work(given, {})
    work = Work({k: v for k, v in given.items() if k not in _NOT_PASSED_ON}, {})
    if "_meta" in given:
        meta = {key: value for key, value in split_meta(given)[1].items() if value != NULL}
        work.meta = own_meta(session, meta)
        if PROGRESS_TOKEN in meta:
            work.progress = Progress(meta[PROGRESS_TOKEN])
    return work


async def _with_later_pages(exchange: Exchange, page: Fields) -> Fields:
    """A first page with the later ones merged in. Past `limits.list_pages`, the result keeps a cursor."""
    method, key = exchange.call.method, LIST_KEYS[exchange.call.method]

    async def fetch(cursor: Fields) -> Fields:
        response = await exchange.send(method, {**exchange.work.params, **cursor})
        if response.error and cursor == _EMPTY_CURSOR:
            return {}  # Some servers write an empty cursor for none.
        if response.error:
            raise RpcError(
                INTERNAL_ERROR, "The server refused a later page", quoted=f": {response.error.message}"
            )
        return response.result or {}

    every = [each async for each in pages(fetch, exchange.session.limits.list_pages, first=page)]
    return {**every[-1], key: raw([item for each in every for item in field(each, key, list[Fields]) or []])}
