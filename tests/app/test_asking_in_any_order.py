"""Two callers answer, call, cancel and let questions expire in any order, across reloads and restarts."""

import random
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp
import pytest
from msgspec.structs import replace
from yarl import URL

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import CLIENT_INFO
from tests.adapters.legacy.lift.rig import ModernClient
from tests.adapters.legacy.relay_peer import settings
from tests.gateway.ask.rig import APPS
from tests.gateway.front.harness import bearer
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually, expecting
from tests.support.wire import connect

WAYS = ("browser", "link", "verified link", "app", "chat")
STEPS = {"call": 6, "answer": 6, "cancel": 2, "expire": 1, "reload": 1, "restart": 1}
TOKENS = {"mode": "tokens", "tokens_env": {"ada": "ADA", "bo": "BO"}}


@dataclass
class Call:
    """What is true of one run of the tool, which asks twice."""

    serial: int
    caller: str
    id: str = ""
    given: list = field(default_factory=list)
    received: list = field(default_factory=list)
    ending: str = ""

    @property
    def is_asking(self):
        return not self.ending and len(self.given) == len(self.received)

    @property
    def words(self):
        """What its page must say."""
        if self.ending == "withdrawn":
            return (
                "The server got your earlier answers" if self.received else "No answer of yours was passed on"
            )
        question = f"Question {self.serial}.{len(self.given) + 1}?"
        return {
            "": question if self.is_asking else "Your answer is recorded",
            "done": "your client has the outcome",
            "cut off": "The outcome is unknown",
            "expired": "no longer here",
        }[self.ending]


class Story:
    def __init__(self, way, store):
        self.way, self.mode, self.store = way, way.split()[-1], store
        self.server = ScriptedServer([tool("act")], answers={"tools/call": self.act})
        self.calls, self.tabs, self.mistakes = [], [], []
        self.clients, self.browsers = {}, {}
        self.stalls, self.stalled = False, None
        self.running = AsyncExitStack()

    def act(self, exchange):
        caller, state = exchange.meta[CLIENT_INFO]["name"], exchange.params.get("requestState")
        if state is None:
            if self.open_call(caller):
                self.mistakes.append(f"The first round of {caller}'s open call came again")
            self.calls.append(call := Call(len(self.calls), caller))
        else:
            call = self.calls[int(state.partition(".")[0])]
            call.received.append(exchange.params["inputResponses"]["it"]["content"]["name"])
            if (caller, state, call.received) != (
                call.caller,
                f"{call.serial}.{len(call.given)}",
                call.given,
            ):
                self.mistakes.append(f"{caller} sent the state {state} of {call}")
        if self.stalls:
            self.stalled = exchange
        elif len(call.received) == 2:
            call.ending = "done"
            exchange.result(text("done"))
        else:
            state = f"{call.serial}.{len(call.received) + 1}"
            exchange.input_required({"it": form(f"Question {state}?")}, state)

    def open_call(self, caller):
        return next((call for call in self.calls if call.caller == caller and not call.ending), None)

    def settings(self, hold_seconds=0):
        auth = TOKENS if self.way == "verified link" else {}
        ask = {"mode": self.mode, "hold_seconds": hold_seconds}
        return settings(
            {"new": {"url": self.server.url, "era": "modern"}}, store=self.store, auth=auth, ask=ask
        )

    async def restart(self, caller=None):
        await self.running.aclose()
        self.gateway = await self.running.enter_async_context(Gateway(self.settings()))
        self.questions = self.gateway.core.questions
        for client in self.clients.values():
            client.url = self.gateway.url

    async def reload(self, caller):
        await self.gateway.reload(self.settings())

    async def call(self, caller):
        tabs = len(self.tabs)
        said = (await self.clients[caller].call("act").result())["content"][0]["text"]
        call = self.open_call(caller)
        assert (said == "done") == (call is None) and (call is None or call.is_asking), said
        if call and not call.id:
            if self.mode == "browser":
                said = (await eventually(lambda: self.tabs[tabs:], "a tab"))[-1]
            call.id = re.search("[0-9a-f]{32}", said)[0]

    async def answer(self, caller):
        """Answers the caller's last question, open or not. If the way knows callers, both try."""
        if not (calls := [call for call in self.calls if call.caller == caller]):
            return
        call, [other] = calls[-1], self.clients.keys() - {caller}
        number = len(call.given) + call.is_asking
        if self.way not in ("browser", "link"):
            await self.send_answer(call, other, number, "a stranger's answer")
        if call.is_asking:
            call.given.append(f"{caller}'s answer {number}")
            await self.send_answer(call, caller, number, call.given[-1])
        else:
            await self.send_answer(call, caller, number, "a late answer")

    async def send_answer(self, call, sender, number, value):
        posted, client = {"action": "accept", "number": number, "f0": value}, self.clients[sender]
        if self.mode == "chat":
            arguments = {"id": f"{call.id}-{number}", "action": "accept", "content": {"name": value}}
            await client.call("eragate_answer", arguments).result()
        elif self.mode == "app":
            secret = (await self.card(call)).get("secret", "")
            await client.call(
                "eragate_answer", {"id": call.id, "secret": secret, "form": urlencode(posted)}
            ).result()
        else:
            await self.visit(call, sender, posted)

    async def cancel(self, caller):
        """Cancels a call while it waits for the person, or while the server has its answer."""
        call, client = self.open_call(caller), self.clients[caller]
        if not call or self.mode == "chat":
            return
        await self.gateway.reload(self.settings(hold_seconds=600))
        self.stalls, self.stalled, was_asking = True, None, call.is_asking
        reply = client.call("act")
        await eventually(lambda: self.stalled or call.id in self.questions.held, "the call to wait")
        await (client.cancel(reply) if client.session_id else reply.drop())
        await eventually(lambda: call.id not in self.questions.held, "the wait to end")
        if not was_asking or self.mode == "browser":
            call.ending = "withdrawn" if was_asking else "cut off"
        self.stalls = False
        await self.reload(caller)

    async def expire(self, caller):
        if call := self.open_call(caller):
            await self.questions.parking.change(call.id, lambda parked: replace(parked, expires=0))
            call.ending = "expired"
            async with expecting("the question to expire"):
                while await self.questions.parking.get(call.id):
                    pass

    async def card(self, call):
        shown = await self.clients[call.caller].call("eragate_question", {"id": call.id}).result()
        return shown["_meta"]["eragate/question"]

    async def visit(self, call, visitor, posted=None):
        url = URL(self.gateway.url).with_path(f"/ask/{call.id}")
        headers, browser = {"Origin": str(url.origin())}, self.browsers[visitor]
        async with browser.get(url) as response:
            shown = await response.text()
        if response.status == 403:
            shown = await (await browser.post(url, data={"token": visitor}, headers=headers)).text()
        return await (await browser.post(url, data=posted, headers=headers)).text() if posted else shown

    async def check_page(self, call):
        """A page may lag behind a call's end, and then it claims no outcome."""
        async with expecting(f"the page to say {call.words!r}"):
            while True:
                shown = (
                    (await self.card(call))["html"]
                    if self.mode == "app"
                    else await self.visit(call, call.caller)
                )
                if call.words in shown:
                    return
                lag = f"Question {call.serial}." if call.ending == "withdrawn" else "no outcome is known yet"
                assert call.ending and lag in shown, (call, shown[shown.index("<main>") :])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
async def test_no_round_is_sent_twice_no_answer_strays_and_the_page_is_true(seed, tmp_path, monkeypatch):
    async def open_in_browser(url):
        story.tabs.append(url)
        return True

    draw = random.Random(seed)
    story = Story(WAYS[seed % len(WAYS)], str(tmp_path / "store.db"))
    monkeypatch.setattr("gateway.ask.open_questions.open_in_browser", open_in_browser)
    monkeypatch.setattr("gateway.ask.open_questions.LAUNCH_SECONDS", 600)
    async with story.server, story.running, AsyncExitStack() as clients:
        for name in ("ada", "bo"):
            monkeypatch.setenv(name.upper(), name)
        await story.restart()
        for name in ("ada", "bo"):
            url = story.gateway.url
            is_legacy = draw.random() < 0.5
            client = (
                connect(url, capabilities=APPS, name=name, headers=bearer(name))
                if is_legacy
                else ModernClient(url, APPS, token=name, name=name)
            )
            story.clients[name] = await clients.enter_async_context(client)
            story.browsers[name] = await clients.enter_async_context(
                aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))
            )
        for step in draw.choices([*STEPS], [*STEPS.values()], k=40):
            print(step, caller := draw.choice(("ada", "bo")))
            await getattr(story, step)(caller)
            assert story.mistakes == []
            for call in story.calls[-3:] if story.mode != "chat" else ():
                await story.check_page(call)
    assert any(call.received for call in story.calls)
