"""The `Upstream` that decides which calls `ask` takes over, and by which way. Others pass through."""

import asyncio
import json
import logging
import secrets
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from gateway.ask import chat, replies
from gateway.ask.app import AppWay
from gateway.ask.browser import has_browser, has_terminal
from gateway.ask.capabilities import (
    BOTH_MODES,
    DeclaringBoth,
    Modes,
    client_name,
    masked,
    modes_of,
    shows_apps,
    split,
    split_round,
)
from gateway.ask.conversation import Conversation
from gateway.ask.open_questions import OpenQuestions, Recent
from gateway.ask.parking import CannotPark
from gateway.ask.record import ParkedCall, Way, scope_of
from gateway.front.auth.sites import MCP_PATH, is_private, is_proxied, mount_path
from gateway.front.failures import internal, response_for
from gateway.protocol.envelope import MRTR_METHODS, SERVER_INFO, split_meta
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, load
from gateway.protocol.rounds import Round, fingerprint, first_params, is_retry, subject_of
from gateway.settings.models import CannotRun, Settings, matches
from gateway.store.base import StoreError
from gateway.telemetry.report import requires_input
from gateway.upstream.rounds import Place
from gateway.upstream.seam import Notify, Request, Sending, Upstream, UpstreamFault, ignore, lasting, owner_of

UNSEEN_SECONDS = 0.5
"""No person reads a question and dismisses it this fast."""
TITLE_SECONDS = 2
TITLE_CHARACTERS = 80

log = logging.getLogger("eragate")


def how_people_are_asked(settings: Settings, is_stdio: bool = False) -> list[str]:
    """For start-up and `check`: one line, or one for each mount if they differ."""
    lines = {name: _how_asked(it, is_stdio or is_private(it)) for name, it in settings.mounts().items()}
    if len({*lines.values()}) == 1:
        return [*{*lines.values()}]
    return [f"{mount_path(name)}{MCP_PATH}: {line}" for name, line in lines.items()]


def _how_asked(settings: Settings, is_alone: bool) -> str:
    mode = settings.ask.mode
    others = "BROWSER or " * is_alone + 'auth.mode = "tokens", or use --ask link or --ask chat'
    if mode == "off":
        return "Clients without forms cannot finish a tool that asks. To change that, use --ask auto"
    if mode == "browser" or (mode == "auto" and is_alone and _can_open_tabs()):
        only_terminal = has_terminal() and not has_browser()
        how = "by a link in this terminal" if only_terminal else "in this machine's browser"
    elif mode in ("link", "auto") and _can_verify(settings):
        how = "by a link, whose page checks who is answering"
    elif mode == "link":
        how = "by a link, which anyone who sees it can answer"
    elif mode == "chat":
        how = "by their model, which passes on the answer"
    else:
        how = "only if the client has MCP Apps" + f". For the rest, set {others}" * (mode == "auto")
    return f"Users of clients without forms are asked {how}"


def needs_page(settings: Settings) -> bool:
    """Whether `eragate stdio` must listen for a browser."""
    mode = settings.ask.mode
    return mode in ("browser", "link") or (mode == "auto" and (_can_open_tabs() or _can_verify(settings)))


class AskingUpstream:
    """Wraps a server, and puts to the person those of its questions that the client cannot show.

    `settings` are its mount's. `place` is the mount or host that the page names, and may be empty.
    """

    def __init__(self, server: Upstream, questions: OpenQuestions, settings: Settings, place: str) -> None:
        if settings.ask.principal_header and not (settings.http.trusted_proxies and _is_checked(settings)):
            raise CannotRun(
                'ask.principal_header needs http.trusted_proxies, and auth.mode = "tokens" or "jwt"'
            )
        self._server = server
        self._questions = questions
        self._settings = settings
        self._ask = settings.ask
        self._place = place
        self._declaring = DeclaringBoth(server) if settings.ask.always else server
        self._app = AppWay(self._declaring, questions, place)
        self._is_private = is_private(settings)
        self._can_open_tabs = _can_open_tabs()
        self._can_verify = _can_verify(settings)
        self._serves_all_tools = "*" in settings.ask.tools
        self._client_rounds = Recent()

    def send(self, request: Request, notify: Notify) -> Sending:
        # A legacy session was masked when it began.
        if not request.caller.session and (mask := self._settings.mask_for(client_name(request.meta))):
            request = masked(request, mask)
        modes = modes_of(request.meta)
        if modes and request.method in MRTR_METHODS and self._ask.mode != "off":
            return self._watch_for_dismissal(request, notify, modes)
        return self._send(request, notify, modes)

    async def park_task(self, request: Request, place: Place, requests: Fields) -> bool:
        """Take over a task whose questions the client cannot show. `request` is the call that began it.

        If this gives True, the task is no longer the caller's, and the same call finds it parked.
        """
        modes = modes_of(request.meta)
        way, round = self._way(request, modes), split(Round(requests, None), modes)
        if not (way and round and round.for_person and (name := self._served_name(request, way))):
            return False
        call = await self._new_call(request, name, way, {})
        call = replace(call, task_id=place.task_id, task_keys=place.task_keys)
        try:
            await self._conversation(request, ignore).park(call, round)
        except (CannotPark, StoreError) as problem:
            raise RpcError(INTERNAL_ERROR, f"The server's question cannot be kept. {problem}") from None
        return True

    def _way(self, request: Request, modes: Modes) -> Way | None:
        """`auto` takes the first way that keeps the answering from the model and from strangers."""
        mode, caller = self._ask.mode, request.caller
        if modes == BOTH_MODES or mode == "off":
            return None
        if mode != "auto" and mode != "app":
            return mode
        if mode == "auto":
            is_alone = caller.is_private or (self._is_private and not is_proxied(caller.headers))
            if is_alone and self._can_open_tabs:
                return "browser"
            if self._can_verify:
                return "link"
            if "form" in modes:  # Its list of tools stays as it is.
                return None
        return "app" if shows_apps(request.meta) and not self._app.is_off else None

    def _send(self, request: Request, notify: Notify, modes: Modes) -> Sending:
        if (way := self._way(request, modes)) is None:
            return self._server.send(request, notify)
        if way == "app" and (sending := self._app.serve_view(request, notify)):
            return sending
        if owner_of(request.caller) is None:
            return self._server.send(request, notify)
        if request.method in MRTR_METHODS:
            if (name := self._served_name(request, way)) is None:
                return self._server.send(request, notify)
            return self._call(request, notify, name, modes, way)
        if request.method == "tools/list" and way == "app":
            return self._app.list_tools(request, notify)
        if request.method == "tools/list" and way == "chat":
            return self._list_for_chat(request, notify)
        return self._declaring.send(request, notify)

    def _served_name(self, request: Request, way: Way) -> str | None:
        try:
            name = subject_of(request.method, request.params)
        except RpcError:
            return None
        if request.method != "tools/call":
            # Clients read resources and prompts unprompted, and with no model to call a tool for them.
            return name if way in ("link", "chat") else None
        if name is None or self._serves_all_tools or _is_ours(name, way):
            return name
        return name if matches(name, self._ask.tools) else None

    async def _list_for_chat(self, request: Request, notify: Notify) -> Response:
        return replies.with_tools(await self._declaring.send(request, notify), [chat.DEFINITION])

    async def _call(self, request: Request, notify: Notify, name: str, modes: Modes, way: Way) -> Response:
        try:
            if way == "app" and not await self._app.is_usable(request):
                return await self._server.send(request, notify)
            ticket = _ticket_in(request)
            if request.method == "tools/call" and _is_ours(name, way):
                if way == "app":
                    return await self._app.call(name, request)
                return await self._conversation(request, notify).take_from_model(ticket)
            if ticket is not None:
                parked = await self._find(request, way)
                return await self._conversation(request, notify).take_from_client(parked, ticket)
            return await self._send_round(request, notify, name, modes, way)
        except CannotPark as refusal:
            return replies.stopped(request.method, str(refusal))
        except RpcError as problem:
            return response_for(problem)
        except StoreError as problem:
            return internal(f"The server's question cannot be kept. {problem}", remedy=problem.cause.remedy)

    async def _send_round(
        self, request: Request, notify: Notify, name: str, modes: Modes, way: Way
    ) -> Response:
        """The store comes first: a parked call's first round may have acted, and must not be sent again."""
        asker, began = (request.caller.mount, request.method, name), monotonic()
        if not is_retry(request.params):
            try:
                parked = await self._find(request, way)
            except (StoreError, RpcError):
                if self._questions.askers.has(asker):
                    raise
                parked = None  # Tools that ask nothing must not depend on the store.
            if parked:
                self._questions.askers.note(asker)
                return await self._conversation(request, notify, began).carry_on(parked)
        response = await self._declaring.send(request, notify)
        round = split_round(request.method, response, modes)
        if not (round and round.for_person):
            return response
        conversation = self._conversation(request, notify, began)
        call = await self._new_call(request, name, way, response.result or {})
        return await conversation.carry_on(await conversation.park(call, round))

    def _conversation(self, request: Request, notify: Notify, began: float | None = None) -> Conversation:
        hold_until = (began or monotonic()) + self._ask.hold_seconds
        return Conversation(self._questions, self._declaring, request, notify, hold_until)

    async def _find(self, request: Request, way: Way) -> ParkedCall | None:
        """Most callers have no question open, and then their arguments need not be read."""
        parking, scope = self._questions.parking, _scope(request, way)
        if not await parking.has_any(scope):
            return None
        return await parking.find(scope, fingerprint(request.method, request.params, way))

    async def _new_call(self, request: Request, name: str, way: Way, result: Fields) -> ParkedCall:
        caller = request.caller
        self._questions.askers.note((caller.mount, request.method, name))
        return ParkedCall(
            id=secrets.token_hex(16),
            scope=_scope(request, way),
            call=fingerprint(request.method, request.params, way),
            mode=way,
            server=self._place,
            principal=caller.principal,
            method=request.method,
            name=name,
            params=first_params(request.params),
            mount=caller.mount,
            title="" if way == "chat" else _title_in(result) or await self._discover_title(request),
            account=caller.account.name,
            needs_sign_in=way == "link" and self._can_verify,
            secret=secrets.token_hex(16) if way == "app" else "",
        )

    async def _discover_title(self, request: Request) -> str:
        discover = Request("server/discover", {}, lasting(request.meta), request.caller)
        with suppress(UpstreamFault, RpcError, TimeoutError):
            async with asyncio.timeout(TITLE_SECONDS):
                return _title_in((await self._declaring.send(discover, ignore)).result or {})
        return ""

    async def _watch_for_dismissal(self, request: Request, notify: Notify, modes: Modes) -> Response:
        """An agent that runs with nobody at its terminal declares forms, and then dismisses each at once."""
        if "inputResponses" in request.params and self._client_rounds.has(_asked(request), UNSEEN_SECONDS):
            _log_if_dismissed(request)
        response = await self._send(request, notify, modes)
        if requires_input(response):
            self._client_rounds.note(_asked(request))
        return response


def _can_open_tabs() -> bool:
    return has_browser() or has_terminal()


def _is_checked(settings: Settings) -> bool:
    return settings.auth.mode != "forward"


def _can_verify(settings: Settings) -> bool:
    """Whether the page can tell that a person is the caller."""
    return settings.auth.mode == "tokens" or (_is_checked(settings) and bool(settings.ask.principal_header))


def _is_ours(tool: str, way: Way) -> bool:
    if way == "app":
        return tool in (replies.QUESTION_TOOL, replies.ANSWER_TOOL)
    return way == "chat" and tool == replies.ANSWER_TOOL


def _scope(request: Request, way: Way) -> str:
    """One person sees all the tabs of a private gateway, so there a client's sessions are one caller."""
    caller = request.caller
    if way == "browser" and caller.is_private and caller.session and not caller.owner:
        return scope_of((caller.mount, "", f"client:{client_name(request.meta)}"))
    return scope_of(owner_of(caller))


def _ticket_in(request: Request) -> str | None:
    """The ticket in a `requestState` that was made here."""
    state = request.params.get("requestState")
    if state is None or not bytes(state).startswith(b'"' + replies.TICKET_PREFIX.encode()):
        return None
    return str(load(state)).removeprefix(replies.TICKET_PREFIX)


def _title_in(result: Fields) -> str:
    with suppress(RpcError):
        info = field(split_meta(result)[1], SERVER_INFO, Fields) or {}
        return (field(info, "title", str) or field(info, "name", str) or "")[:TITLE_CHARACTERS]
    return ""


def _asked(request: Request) -> object:
    return owner_of(request.caller), client_name(request.meta), bytes(request.params.get("name", b""))


def _log_if_dismissed(request: Request) -> None:
    with suppress(RpcError):
        answers = (field(request.params, "inputResponses", dict[str, Fields]) or {}).values()
        if any(field(answer, "action", str) in ("cancel", "decline") for answer in answers):
            log.warning(
                "A question of %r was dismissed unseen, too soon for a person to read it. For eragate "
                'to ask in place of this client, add [[clients]] with client = %s and mask = ["elicitation"]',
                (subject_of(request.method, request.params) or "")[:TITLE_CHARACTERS],
                json.dumps(client_name(request.meta)),
            )
