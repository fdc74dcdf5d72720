"""The page at /ask/ID. It records answers, and never reaches a server."""

import asyncio
import logging
import math
import re
import time
from contextlib import suppress
from functools import partial
from typing import Any, cast, get_args
from urllib.parse import parse_qs

import msgspec
from aiohttp import web
from yarl import URL

from gateway.ask.capabilities import read_question
from gateway.ask.controls import Control, as_posted, with_defaults
from gateway.ask.open_questions import PATH, OpenQuestions
from gateway.ask.record import Action, ParkedCall, take_answer
from gateway.ask.replies import subject
from gateway.pages import render
from gateway.protocol.jsonrpc import Fields, TooManyValues, open_as
from gateway.store.base import StoreError

ARGUMENT_CHARACTERS = 20_000

# Browsers drop white space from a URL and read \ as /, so they might find another host than the page names.
_PLAIN_WEB_URL = re.compile(r"https?://[^\s\\\x00-\x1f]+", re.IGNORECASE)

log = logging.getLogger("eragate")


def page_routes(questions: OpenQuestions) -> list[web.RouteDef]:
    page = QuestionPage(questions)
    return [web.get(PATH + "{id}", page.show), web.post(PATH + "{id}", page.answer)]


class QuestionPage:
    """Shows a parked call's question, or what became of it, and takes the answer."""

    def __init__(self, questions: OpenQuestions) -> None:
        self._parking = questions.parking
        self._tabs = questions.tabs
        self._limits = questions.limits
        self._base_url = questions.base_url

    async def show(self, request: web.Request) -> web.Response:
        try:
            return _page(await self._find(request))
        except StoreError:
            return _error_page(503, "store")

    async def answer(self, request: web.Request) -> web.Response:
        if not self._is_own_origin(request):
            return _error_page(403, "origin")
        try:
            async with asyncio.timeout(self._limits().client_seconds):
                posted = parse_qs((await request.read()).decode(), errors="strict")
            [action], [number] = posted["action"], map(int, posted["number"])
        except web.HTTPRequestEntityTooLarge:
            return _error_page(413, "size")
        except (ValueError, KeyError, TimeoutError):
            return _error_page(400, "form")
        if action not in get_args(Action):
            return _error_page(400, "form")
        try:
            return await self._record(request, number, cast(Action, action), posted)
        except StoreError:
            return _error_page(503, "store")

    async def _record(
        self, request: web.Request, number: int, action: Action, posted: dict[str, list[str]]
    ) -> web.Response:
        parked = await self._find(request)
        if not parked or parked.stage != "person" or parked.number != number:
            return _page(parked, is_late=True)
        question, content = read_question(parked.question), None
        if action == "accept" and question.url is None:
            controls = as_posted(question.fields, posted)
            if any(control.problem for control in controls):
                return _page(parked, controls)
            content = {each.field.name: each.value for each in controls if each.value is not None}
        take = partial(take_answer, number=number, action=action, content=content)
        if not await self._parking.change(parked.id, take):
            return _page(await self._find(request), is_late=True)
        log.info("A person answered %s to a question of %r", action, parked.name)
        # The location is relative, since a proxy may have stripped a prefix.
        return web.Response(status=303, headers={"Location": parked.id, "Cache-Control": "no-store"})

    async def _find(self, request: web.Request) -> ParkedCall | None:
        parked = await self._parking.get(request.match_info["id"])
        # A model knows the id of a `chat` question, and its answer must not pass for a person's.
        if parked is None or parked.mode == "chat":
            return None
        self._tabs.note_view(parked.id)
        return parked

    def _is_own_origin(self, request: web.Request) -> bool:
        own = (f"{request.scheme}://{request.host}", str(URL(self._base_url()).origin()))
        return request.headers.get("Origin") in own


def _page(
    parked: ParkedCall | None, refused: list[Control] | None = None, is_late: bool = False
) -> web.Response:
    if parked is None:
        return _error_page(404, "expired")
    kind, _, name = subject(parked).partition(" ")
    values: dict[str, Any] = {"call": parked, "kind": kind, "name": name, "is_late": is_late}
    status = 409 if is_late else 422 if refused else 200
    if parked.stage != "person":
        return render("ask/outcome.html", status, state=parked.stage, **values)
    question = read_question(parked.question)
    return render(
        "ask/question.html",
        status,
        question=question,
        controls=refused or with_defaults(question.fields),
        host=_host(question.url or ""),
        arguments=_arguments(parked),
        minutes=max(math.ceil((parked.expires - time.time()) / 60), 1),
        **values,
    )


def _error_page(status: int, state: str) -> web.Response:
    return render("ask/outcome.html", status, state=state, call=None, is_late=False)


def _host(url: str) -> str | None:
    """In ASCII, so that no look-alike letter passes. None for a URL that must not be a link."""
    with suppress(ValueError):
        if _PLAIN_WEB_URL.fullmatch(url):
            return URL(url).raw_host
    return None


def _arguments(parked: ParkedCall) -> list[tuple[str, str, int]]:
    """Each argument's name, its text, and how many characters of that are left out."""
    given = parked.params.get("arguments", msgspec.Raw(b"null"))
    try:
        arguments = {} if given == msgspec.Raw(b"null") else open_as(given, Fields)
    except (msgspec.ValidationError, TooManyValues):
        arguments = {"arguments": given}
    shown = []
    for name, value in arguments.items():
        data = bytes(value)
        text = msgspec.json.decode(data) if data.startswith(b'"') else data.decode()
        shown.append((name, text[:ARGUMENT_CHARACTERS], max(len(text) - ARGUMENT_CHARACTERS, 0)))
    return shown
