"""The `Upstream` that decides which calls `ask` takes over. All others pass through unchanged."""

import secrets
from time import monotonic

from gateway.ask import chat, replies
from gateway.ask.capabilities import BOTH_MODES, DeclaringBoth, Modes, modes_of, split_round
from gateway.ask.conversation import Conversation
from gateway.ask.open_questions import OpenQuestions
from gateway.ask.parking import CannotPark
from gateway.ask.record import ParkedCall, scope_of
from gateway.protocol.envelope import MRTR_METHODS
from gateway.protocol.errors import INTERNAL_ERROR, RpcError, error
from gateway.protocol.jsonrpc import Response, load
from gateway.protocol.rounds import fingerprint, first_params, is_retry, subject_of
from gateway.settings.models import AskMode, AskSettings, matches
from gateway.store.base import StoreError
from gateway.upstream.context import owner_of
from gateway.upstream.seam import Notify, Request, Sending, Upstream


def with_asking(server: Upstream, questions: OpenQuestions, settings: AskSettings, name: str) -> Upstream:
    """`server` itself if the mode is off or unset. `name` is what the page calls the server."""
    if not settings.is_on:
        return server
    return AskingUpstream(server, questions, settings, name)


class AskingUpstream:
    """Wraps a server, and puts to the person those of its questions that the client cannot show."""

    def __init__(self, server: Upstream, questions: OpenQuestions, settings: AskSettings, name: str) -> None:
        self._server = server
        self._questions = questions
        self._settings = settings
        self._mode: AskMode = settings.mode or "off"
        self._name = name
        self._declaring = DeclaringBoth(server) if settings.always else server
        # Clients read resources and prompts unprompted, which must not open tabs.
        self._methods = {"tools/call"} if self._mode == "browser" else MRTR_METHODS

    def send(self, request: Request, notify: Notify) -> Sending:
        modes = modes_of(request.meta)
        if modes == BOTH_MODES or owner_of(request.caller) is None:
            return self._server.send(request, notify)
        if request.method in MRTR_METHODS:
            name = self._served_name(request)
            if name is None:
                return self._server.send(request, notify)
            return self._call(request, notify, name, modes)
        if request.method == "tools/list" and self._mode == "chat":
            return self._list_tools(request, notify)
        return self._declaring.send(request, notify)

    def _served_name(self, request: Request) -> str | None:
        try:
            name = subject_of(request.method, request.params)
        except RpcError:
            return None
        if name is None or request.method not in self._methods:
            return None
        if request.method != "tools/call" or self._is_answer(request, name):
            return name
        return name if matches(name, self._settings.tools) else None

    def _is_answer(self, request: Request, name: str) -> bool:
        return name == chat.ANSWER_TOOL and self._mode == "chat" and request.method == "tools/call"

    async def _list_tools(self, request: Request, notify: Notify) -> Response:
        return chat.with_answer_tool(await self._declaring.send(request, notify))

    async def _call(self, request: Request, notify: Notify, name: str, modes: Modes) -> Response:
        talk = Conversation(
            self._questions, self._declaring, request, notify, monotonic() + self._settings.hold_seconds
        )
        try:
            ticket = _ticket_in(request)
            if self._is_answer(request, name):
                return await talk.take_from_model(ticket)
            if ticket is not None:
                return await talk.take_from_client(await self._find(request), ticket)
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
        """The store comes first: a parked call's first round may have acted, and must not be sent again."""
        asker = request.caller.mount, request.method, name
        if not is_retry(request.params):
            try:
                parked = await self._find(request)
            except (StoreError, RpcError):
                if asker in self._questions.askers:
                    raise
                parked = None  # Tools that ask nothing must not depend on the store.
            if parked:
                self._questions.askers.add(asker)
                return await talk.carry_on(parked)
        response = await self._declaring.send(request, notify)
        round = split_round(request.method, response, modes)
        if not (round and round.for_person):
            return response
        self._questions.askers.add(asker)
        return await talk.begin(self._new_call(request, name), round)

    async def _find(self, request: Request) -> ParkedCall | None:
        return await self._questions.parking.find(
            scope_of(request.caller), fingerprint(request.method, request.params, self._mode)
        )

    def _new_call(self, request: Request, name: str) -> ParkedCall:
        return ParkedCall(
            id=secrets.token_hex(16),
            scope=scope_of(request.caller),
            call=fingerprint(request.method, request.params, self._mode),
            mode=self._mode,
            server=self._name,
            principal=request.caller.principal,
            method=request.method,
            name=name,
            params=first_params(request.params),
        )


def _ticket_in(request: Request) -> str | None:
    """The ticket in a `requestState` that was made here."""
    state = request.params.get("requestState")
    if state is None or not bytes(state).startswith(b'"' + replies.TICKET_PREFIX.encode()):
        return None
    return str(load(state)).removeprefix(replies.TICKET_PREFIX)
