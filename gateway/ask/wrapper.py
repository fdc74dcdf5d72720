"""The `Upstream` that decides which calls `ask` takes over. All others pass through unchanged."""

import secrets
from contextlib import suppress
from fnmatch import fnmatchcase
from time import monotonic

from msgspec import Raw
from msgspec.structs import replace

from gateway.ask import chat, replies
from gateway.ask.advice import advised_of_always
from gateway.ask.capabilities import BOTH_MODES, Modes, declaring_both, modes_of, wants_elicitation
from gateway.ask.conversation import Conversation
from gateway.ask.desk import QuestionDesk
from gateway.ask.parking import CannotPark
from gateway.ask.record import ParkedCall, digest_of, scope_of
from gateway.ask.rounds import read_round
from gateway.protocol.envelope import MRTR_FIELDS, MRTR_METHODS
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, error
from gateway.protocol.jsonrpc import Response, field, load, raw
from gateway.settings.models import AskMode, AskSettings
from gateway.store.base import StoreError
from gateway.upstream.seam import Notify, Request, Sending, Upstream

_DECLARED_PREFIX = "eragate-ask-declared:"
"""Comes before the JSON of a server's `requestState`, to have any replica declare both modes again."""


def with_asking(
    server: Upstream, desk: QuestionDesk, settings: AskSettings, name: str, serves_anonymous: bool
) -> Upstream:
    """`server` itself if the mode is off or unset. `name` is what the page calls the server.

    Anonymous 2026-07-28 callers cannot be told apart, so they are served only with `serves_anonymous`.
    """
    if not settings.is_on:
        return server
    return AskingUpstream(server, desk, settings, name, serves_anonymous)


class AskingUpstream:
    """Wraps a server, and puts to the person those of its questions that the client cannot show."""

    def __init__(
        self, server: Upstream, desk: QuestionDesk, settings: AskSettings, name: str, serves_anonymous: bool
    ) -> None:
        self._server = server
        self._desk = desk
        self._settings = settings
        self._mode: AskMode = settings.mode or "off"
        self._name = name
        self._serves_anonymous = serves_anonymous
        self._askers = desk.askers_of(server)
        # Clients read resources and prompts unprompted, which must not open tabs.
        self._methods = {"tools/call"} if self._mode == "browser" else MRTR_METHODS

    def send(self, request: Request, notify: Notify) -> Sending:
        caller, modes = request.caller, modes_of(request.meta)
        if modes == BOTH_MODES or not (self._serves_anonymous or caller.session or caller.owner):
            return self._server.send(request, notify)
        if request.method in MRTR_METHODS:
            name = self._served_name(request)
            if name is None:
                return self._server.send(request, notify)
            return self._call(request, notify, name, modes)
        if self._settings.always:
            request = declaring_both(request)
        if request.method == "tools/list" and self._mode == "chat":
            return self._list_tools(request, notify)
        return self._server.send(request, notify)

    def _served_name(self, request: Request) -> str | None:
        try:
            name = field(request.params, "uri" if request.method == "resources/read" else "name", str)
        except RpcError:
            return None
        if name is None or request.method not in self._methods:
            return None
        if request.method != "tools/call" or self._is_answer(request, name):
            return name
        return name if any(fnmatchcase(name, pattern) for pattern in self._settings.tools) else None

    def _is_answer(self, request: Request, name: str) -> bool:
        return name == chat.ANSWER_TOOL and self._mode == "chat" and request.method == "tools/call"

    async def _list_tools(self, request: Request, notify: Notify) -> Response:
        return chat.with_answer_tool(await self._server.send(request, notify))

    async def _call(self, request: Request, notify: Notify, name: str, modes: Modes) -> Response:
        talk = Conversation(
            self._desk, self._server, request, notify, monotonic() + self._settings.hold_seconds
        )
        try:
            ticket = _own_state(request, replies.TICKET_PREFIX)
            if self._is_answer(request, name):
                return await talk.take_from_model(ticket)
            if ticket is not None:
                return await talk.take_from_client(await self._find(request, name), ticket)
            return await self._send_round(talk, request, notify, name, modes)
        except CannotPark as refusal:
            return replies.stopped(request.method, str(refusal))
        except RpcError as problem:
            return Response(error=problem.error)
        except StoreError as problem:
            return Response(error=error(INTERNAL_ERROR, f"The server's question cannot be kept. {problem}"))

    async def _send_round(
        self, talk: Conversation, request: Request, notify: Notify, name: str, modes: Modes
    ) -> Response:
        """A call is looked for in the store only once its tool is known to ask, so others cost nothing.

        With `always` it is looked for at once. A lifted server needs that: its first round stays open.
        """
        asker, is_first = (request.method, name, modes), request.params.keys().isdisjoint(MRTR_FIELDS)
        is_known = asker in self._askers
        look = self._find if is_known else self._find_if_possible
        if (is_known or self._settings.always) and is_first and (parked := await look(request, name)):
            return await talk.carry_on(parked)
        declares = is_known or self._settings.always
        if (state := _own_state(request, _DECLARED_PREFIX)) is not None:
            request, declares = _with_server_state(request, state), True

        response = await self._server.send(declaring_both(request) if declares else request, notify)
        round = read_round(response, modes)
        is_refused = not declares and wants_elicitation(response.error)
        if is_refused or (round and round.for_person):
            self._askers.add(asker)
        # Another replica may have parked this call, even in a later round.
        if (
            is_first
            and not is_known
            and (round or is_refused)
            and (parked := await self._find_if_possible(request, name))
        ):
            self._askers.add(asker)
            return await talk.carry_on(parked)
        # The server's handler may have run before its refusal. Only a first round can bear a repeat.
        if is_refused and not is_first:
            return advised_of_always(response)
        if is_refused:
            response, declares = await self._server.send(declaring_both(request), notify), True
            round = read_round(response, modes)

        if round and round.for_person:
            return await talk.begin(self._new_call(request, name), round)
        if round and declares and not self._settings.always:
            return replies.with_state(response, _DECLARED_PREFIX + bytes(round.state or b"").decode())
        return response

    async def _find(self, request: Request, name: str) -> ParkedCall | None:
        return await self._desk.parking.find(scope_of(request.caller), digest_of(request, name, self._mode))

    async def _find_if_possible(self, request: Request, name: str) -> ParkedCall | None:
        """`_find`, but None if the store fails: a client that can answer by itself does not need it."""
        with suppress(StoreError, RpcError):
            return await self._find(request, name)
        return None

    def _new_call(self, request: Request, name: str) -> ParkedCall:
        return ParkedCall(
            id=secrets.token_hex(16),
            scope=scope_of(request.caller),
            call=digest_of(request, name, self._mode),
            mode=self._mode,
            server=self._name,
            principal=request.caller.principal,
            method=request.method,
            name=name,
            params={key: value for key, value in request.params.items() if key not in MRTR_FIELDS},
        )


def _own_state(request: Request, prefix: str) -> str | None:
    """What follows `prefix` in a `requestState` that was made here."""
    state: Raw | None = request.params.get("requestState")
    if state is None or not bytes(state).startswith(b'"' + prefix.encode()):
        return None
    return str(load(state)).removeprefix(prefix)


def _with_server_state(request: Request, state: str) -> Request:
    params = {key: value for key, value in request.params.items() if key != "requestState"}
    return replace(request, params=params | {"requestState": raw(load(state.encode()))} if state else params)
