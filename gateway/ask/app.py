"""The way `app`: the question's page as a view inside the conversation (MCP Apps, 2026-01-26)."""

import hmac
import logging
from contextlib import suppress

import msgspec
from msgspec import Struct

from gateway.ask import replies
from gateway.ask.capabilities import VIEW_TYPE
from gateway.ask.card import Card, UnreadableForm, take_form
from gateway.ask.open_questions import OpenQuestions
from gateway.ask.replies import ANSWER_TOOL, QUESTION_TOOL
from gateway.pages import html_of
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, fields, load, raw
from gateway.protocol.rounds import pages
from gateway.upstream.seam import Notify, Request, Sending, Upstream, UpstreamFault, ignore, lasting

VIEW_URI = "ui://eragate/question"
CARD_KEY = "eragate/question"

_RAW_URI = raw(VIEW_URI)
_PRIVATE = fields(resultType="complete", ttlMs=0, cacheScope="private")
_ID = {"type": "string", "description": "The question's id"}
# By this format, recordings and traces leave a value out.
_HIDDEN = {"type": "string", "format": "password"}
_DEFINITIONS = [
    raw(
        {
            "name": QUESTION_TOOL,
            "title": "Show a question",
            "description": (
                "Show the user a question that another tool asked. "
                "Use it only with an id that such a tool has returned."
            ),
            "inputSchema": {"type": "object", "properties": {"id": _ID}, "required": ["id"]},
            "annotations": {"readOnlyHint": True},
            "_meta": {"ui": {"resourceUri": VIEW_URI}},
        }
    ),
    raw(
        {
            "name": ANSWER_TOOL,
            "title": "Record the user's answer",
            "description": "Only the question's own view can use this. Never call it.",
            "inputSchema": {
                "type": "object",
                "properties": {"id": _ID, "secret": _HIDDEN, "form": _HIDDEN},
                "required": ["id", "secret", "form"],
            },
            "annotations": {"readOnlyHint": False, "destructiveHint": False},
            "_meta": {"ui": {"visibility": ["app"]}},
        }
    ),
]

log = logging.getLogger("eragate")


class _Arguments(Struct):
    id: str
    secret: str = ""
    form: str = ""
    """What the page would post."""


class AppWay:
    """Adds two tools and a view to one server. The tools record an answer, and never reach the server."""

    def __init__(self, server: Upstream, questions: OpenQuestions, place: str) -> None:
        self._server = server
        self._questions = questions
        self._place = place
        self._has_listed = False
        self.is_off = False
        """The server has a tool of one of our names."""

    async def is_usable(self, request: Request) -> bool:
        """A client may call tools without listing them at this process, so look at the list once."""

        async def fetch(cursor: Fields) -> Fields:
            listing = Request("tools/list", cursor, lasting(request.meta), request.caller)
            return (await self._server.send(listing, ignore)).result or {}

        if not self._has_listed:
            with suppress(UpstreamFault, RpcError):
                async for page in pages(fetch, self._questions.limits().list_pages):
                    self._note_names(page)
                    self._has_listed = self._has_listed or "tools" in page
        return not self.is_off

    async def list_tools(self, request: Request, notify: Notify) -> Response:
        response = await self._server.send(request, notify)
        if "cursor" in request.params:
            await self.is_usable(request)
        with suppress(RpcError):
            self._note_names(response.result or {})
        return response if self.is_off else replies.with_tools(response, _DEFINITIONS)

    def serve_view(self, request: Request, notify: Notify) -> Sending | None:
        """Answers what a host needs to read the view, also of a server that has no resources."""
        if request.method == "resources/read" and request.params.get("uri", b"") == _RAW_URI:
            return _read_view()
        if request.method in ("server/discover", "resources/list", "resources/templates/list"):
            return self._with_resources(request, notify)
        return None

    async def call(self, tool: str, request: Request) -> Response:
        try:
            given = msgspec.convert(load(request.params.get("arguments", b"{}")), _Arguments)
        except ValueError as problem:
            return replies.not_taken(request.method, "Invalid arguments", f": {problem}")
        parking = self._questions.parking
        parked = await parking.get(given.id.strip())
        if not (parked and parked.is_for(request.caller, "app")):
            missing, view = replies.no_such_question(), fields(_meta={CARD_KEY: {"html": Card(None).html}})
            return msgspec.structs.replace(missing, result=(missing.result or {}) | view)
        if tool == QUESTION_TOOL:
            card, text = Card(parked), "That question is no longer open."
            if parked.is_open:
                text = f"The user can see the question. Do not answer for them. Now {replies.repeat(parked)}."
        elif not hmac.compare_digest(given.secret.encode(), parked.secret.encode()):
            refusal = f"Only the user can answer, in the view of {QUESTION_TOOL}. Nothing was changed."
            return replies.stopped(request.method, refusal)
        else:
            try:
                card, text = await take_form(parking, parked, given.form, "A person"), "The view was updated."
            except UnreadableForm:
                return replies.stopped(request.method, "The form could not be read. Nothing was changed.")
        # Hosts give a result's `_meta` to the view alone.
        return replies.said(
            text, _meta={CARD_KEY: {"id": parked.id, "secret": parked.secret, "html": card.html}}
        )

    async def _with_resources(self, request: Request, notify: Notify) -> Response:
        response = await self._server.send(request, notify)
        if key := LIST_KEYS.get(request.method):
            has_none = response.error and response.error.code == METHOD_NOT_FOUND
            return Response(_PRIVATE | {key: raw([])}) if has_none else response
        with suppress(RpcError):
            offered = field(response.result or {}, "capabilities", Fields)
            if response.result and offered and "tools" in offered and "resources" not in offered:
                added = fields(capabilities=offered | fields(resources={}), cacheScope="private")
                return Response(response.result | added)
        return response

    def _note_names(self, page: Fields) -> None:
        for tool in field(page, "tools", list[Fields]) or []:
            if (name := field(tool, "name", str)) in (QUESTION_TOOL, ANSWER_TOOL) and not self.is_off:
                self.is_off = True
                log.warning(
                    "The server %s has a tool named %s, so its questions are not shown as MCP Apps",
                    self._place,
                    name,
                )


async def _read_view() -> Response:
    view = {"uri": VIEW_URI, "mimeType": VIEW_TYPE, "text": html_of("ask/view.html", key=CARD_KEY)}
    return Response(_PRIVATE | fields(contents=[view | {"_meta": {"ui": {"prefersBorder": False}}}]))
