"""A gateway's `ask` at the seam, with its page on a real socket."""

import asyncio
import re

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from gateway.ask.open_questions import OpenQuestions
from gateway.ask.page import page_routes
from gateway.ask.wrapper import AskingUpstream
from gateway.front.entrance import Entrance
from gateway.protocol.envelope import CLIENT_CAPABILITIES, envelope
from gateway.protocol.jsonrpc import Response, fields
from gateway.settings.models import Limits, Settings
from gateway.store.opening import open_store
from gateway.upstream.seam import Caller, Request, ignore
from tests.gateway.upstream.calls import plain

SESSION = Caller(session="one")
BOTH = {"form": {}, "url": {}}
FORMS = {"elicitation": {"form": {}}}
APPS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
TOKENS = {"auth": {"mode": "tokens", "tokens_env": {"alice": "ALICES_TOKEN", "bob": "BOBS_TOKEN"}}}
TPS = {"workspaceUri": "file:///work/notes", "title": "TPS report"}


class Deaf:
    """The store's watcher belongs to the session registry, so `ask` must do without it."""

    def changed(self, session, name): ...

    def signalled(self, session, note): ...

    def missed(self): ...


class Replica:
    """One process. `serve` stands for loading the settings, and again for a reload."""

    def __init__(self, location, limits):
        self.limits = Limits(store_seconds=30, **limits)
        self.store = open_store(Settings(store=location), lambda: self.limits)
        self.questions = OpenQuestions(self.store, lambda: self.entrance, lambda: self.url)
        app = web.Application()
        app.add_routes(page_routes(self.questions))
        self._pages = TestServer(app)
        self._is_open = True
        self.entrance = None

    async def start(self):
        await self.store.start(Deaf())
        await self._pages.start_server()
        self.url = str(self._pages.make_url("/"))

    async def close(self):
        if self._is_open:
            self._is_open = False
            await self._pages.close()
            await self.questions.close()
            await self.store.close()

    def serve(self, server, mode="link", name="notes", top=(), **ask):
        """`top` has settings outside `[ask]`."""
        ask = {"mode": mode, "hold_seconds": 0, **ask}
        settings = Settings(ask=ask, limits=self.limits, **dict(top))
        self.entrance = Entrance(settings, self.entrance)
        self.server = server
        self.upstream = AskingUpstream(server, self.questions, settings, name)

    def send(self, method, caller=SESSION, can=None, client=None, **params):
        request = Request(method, fields(**params), envelope(can or {}, client and {"name": client}), caller)
        return asyncio.create_task(self.upstream.send(request, ignore))

    def call(self, name="act", arguments=None, **options):
        return self.send("tools/call", name=name, arguments=arguments or {}, **options)


def said(response: Response):
    return response.error.message if response.error else plain(response.result)["content"][0]["text"]


def link_in(response):
    return re.search(r"http://\S+/ask/\w+", said(response))[0]


def declared(exchange):
    return exchange.meta[CLIENT_CAPABILITIES].get("elicitation")


def asks(requests, state="state"):
    """A scripted tool that asks once, and then says what it was told."""

    def answer(exchange):
        if "inputResponses" in exchange.params:
            exchange.result(content=[{"type": "text", "text": "done"}])
        else:
            exchange.input_required(requests, state)

    return answer


def answers_at(server):
    calls = server.received("tools/call")
    return [call.params["inputResponses"] for call in calls if "inputResponses" in call.params]


async def view(url):
    async with aiohttp.request("GET", url) as response:
        return await response.text()


async def submit(url, action="accept", number=1, token=None, **inputs):
    """Post as the page's form does, after signing in with any `token`. Gives the status."""
    options = {"headers": {"Origin": str(URL(url).origin())}, "allow_redirects": False}
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        if token:
            await browser.post(url, data={"token": token}, **options)
        async with browser.post(
            url, data={"action": action, "number": number, **inputs}, **options
        ) as response:
            return response.status


async def until_shown(url, words):
    async with asyncio.timeout(30):
        while words not in await view(url):
            await asyncio.sleep(0.02)
