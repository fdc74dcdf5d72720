"""The page at /ask/ID, and who may use it. It records answers, and never reaches a server."""

import asyncio
import hmac
import logging
from contextlib import suppress
from urllib.parse import parse_qs

from aiohttp import web
from yarl import URL

from gateway.ask.card import Card, UnreadableForm, notice, take_form
from gateway.ask.open_questions import PATH, OpenQuestions
from gateway.ask.record import ParkedCall
from gateway.front.http import Refusal
from gateway.pages import HEADERS, html_of, respond
from gateway.quota import RateLimit
from gateway.store.base import StoreError

COOKIE = "eragate_ask"
TRIES_PER_MINUTE = 10

_STILL_OPEN_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'self'",
    "Refresh": "2",
}

log = logging.getLogger("eragate")


def page_routes(questions: OpenQuestions) -> list[web.RouteDef]:
    page = QuestionPage(questions)
    return [web.get(PATH + "{id}", page.serve), web.post(PATH + "{id}", page.serve)]


class QuestionPage:
    """Shows a parked call's question, or what became of it, and takes the answer."""

    def __init__(self, questions: OpenQuestions) -> None:
        self._questions = questions
        self._sign_in = SignIn(questions)

    async def serve(self, request: web.Request) -> web.Response:
        try:
            if request.method != "POST":
                return await self._serve(request, None)
            if not self._is_own_origin(request):
                return respond(notice("origin"), 403)
            async with asyncio.timeout(self._questions.limits().client_seconds):
                form = (await request.read()).decode()
            return await self._serve(request, form)
        except web.HTTPRequestEntityTooLarge:
            return respond(notice("size"), 413)
        except (UnreadableForm, UnicodeError, TimeoutError):
            return respond(notice("form"), 400)
        except StoreError:
            return respond(notice("store"), 503)

    async def _serve(self, request: web.Request, form: str | None) -> web.Response:
        parked = await self._questions.parking.get(request.match_info["id"])
        # A model knows the id of a question that is asked in another way.
        if parked is None or parked.mode not in ("browser", "link"):
            return respond(notice("gone"), 404)
        who: str | None = "A person" if parked.mode == "browser" else "Someone with the link"
        if parked.needs_sign_in:
            if form is not None and form.startswith("token="):
                return await self._sign_in.take_token(request, parked, form)
            who = await self._sign_in.who(request, parked)
        if who is None:
            return self._sign_in.refusal()
        self._questions.tabs.note_view(parked)
        if "open" in request.query:  # A hidden frame reloads this, since the page has no script.
            return web.Response(content_type="text/html", headers=_STILL_OPEN_HEADERS)
        if form is None:
            return respond(Card(parked).html)
        card = await take_form(self._questions.parking, parked, form, who)
        if card.refused or card.is_late:
            return respond(card.html, 422 if card.refused else 409)
        return _reload(parked)

    def _is_own_origin(self, request: web.Request) -> bool:
        """A proxy may have taken the request over https."""
        seen = self._questions.entrance().sites.base_url(request.headers, request.remote)
        own = [str(URL(base).origin()) for base in (seen, self._questions.base_url())]
        own += [f"{scheme}://{request.host}" for scheme in (request.scheme, "https")]
        return request.headers.get("Origin") in own


class SignIn:
    """Finds out whether a visitor is the caller: by a trusted proxy's header, or by the caller's token."""

    def __init__(self, questions: OpenQuestions) -> None:
        self._entrance = questions.entrance
        self._tries = RateLimit()

    async def who(self, request: web.Request, parked: ParkedCall) -> str | None:
        """Words for the log, if the visitor is the caller."""
        entrance = self._entrance()
        mount = entrance.settings.mounts().get(parked.mount)
        header = mount and mount.ask.principal_header
        is_named = header and request.headers.getall(header, []) == [parked.principal]
        if is_named and entrance.sites.trusts(request.remote):
            return f"{parked.principal!r}, as the proxy's {header} says,"
        cookie, resource = request.cookies.get(COOKIE, ""), entrance.resources.get(parked.mount)
        if cookie and self._takes_tokens and resource and resource.gate.verifier:
            digest = cookie.partition(".")[0]
            if any(hmac.compare_digest(_bytes(cookie), _bytes(it)) for it in await self._cookies(digest)):
                with suppress(Refusal):  # The token may have been revoked since.
                    if await resource.gate.verifier.principal("", digest) == parked.principal:
                        return f"{parked.principal!r}, by their token,"
        return None

    async def take_token(self, request: web.Request, parked: ParkedCall, form: str) -> web.Response:
        entrance = self._entrance()
        if not (self._takes_tokens and (resource := entrance.resources.get(parked.mount))):
            return self.refusal()
        address = entrance.sites.client_address(request.headers, request.remote)
        if too_soon := self._tries.refusal(f"{address} {parked.id}", TRIES_PER_MINUTE):
            return self.refusal(f"That was too many tries. Wait {too_soon[1]} seconds, and try again.", 429)
        token = parse_qs(form).get("token", [""])[0].strip().removeprefix("Bearer ")
        with suppress(Refusal):
            caller = await resource.gate.identify({"Authorization": f"Bearer {token}"})
            if caller.principal == parked.principal:
                response, [cookie, *_] = _reload(parked), await self._cookies(caller.credential)
                path = URL(entrance.sites.base_url(request.headers, request.remote)).path.rstrip("/") + PATH
                is_https = request.headers["Origin"].startswith("https:")
                response.set_cookie(COOKIE, cookie, path=path, secure=is_https, httponly=True, samesite="Lax")
                return response
        log.info("Refused a sign-in from %s to a question of %r", address, parked.principal)
        # Another user's token gets the same words as a wrong one, so that none can be tried out here.
        return self.refusal("That is not the token of the client that made this call.")

    def refusal(self, problem: str = "", status: int = 403) -> web.Response:
        page = html_of("ask/sign_in.html", problem=problem) if self._takes_tokens else notice("stranger")
        return respond(page, status)

    @property
    def _takes_tokens(self) -> bool:
        return self._entrance().settings.auth.mode == "tokens"

    async def _cookies(self, digest: str) -> list[str]:
        """What stands for a token in a browser, under each key. It is of no use as a token."""
        keys = self._entrance().task_keys
        await keys.prepare()
        return [f"{digest}.{hmac.digest(key, _bytes(COOKIE + digest), 'sha256').hex()}" for key in keys.keys]


def _reload(parked: ParkedCall) -> web.Response:
    """The location is relative, since a proxy may have stripped a prefix."""
    return web.Response(status=303, headers={"Location": parked.id, "Cache-Control": "no-store"})


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
