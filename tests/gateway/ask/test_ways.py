"""Which way `auto` takes, and what start-up and the log say of it."""

import logging
import sys

import pytest
from multidict import CIMultiDict

from gateway.ask import open_questions, wrapper
from gateway.ask.wrapper import how_people_are_asked
from gateway.settings.models import CannotRun, Settings
from gateway.upstream.seam import Caller
from tests.gateway.ask.rig import APPS, BOTH, FORMS, SESSION, TOKENS, asks, declared, link_in, said, submit
from tests.gateway.upstream.calls import ALICE, until
from tests.support.scripted import form

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="would open the desktop's own browser")

ALONE = Caller(is_private=True)
JWT = {"auth": {"mode": "jwt", "issuer": "https://id.example.com", "audience": "gateway"}}
PROXY = {"http": {"trusted_proxies": ["127.0.0.1"]}}
SIGNS = {"browser": "in their browser", "link": "Show the user this link", "app": "call eragate_question"}


@pytest.fixture(autouse=True)
def asking(server, monkeypatch):
    server.answers["tools/call"] = asks({"name": form()})
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setattr("os.isatty", lambda _: False)


@pytest.mark.parametrize(
    ("settings", "caller", "can", "way"),
    [
        ({}, ALONE, {}, "browser"),
        ({}, ALONE, APPS, "browser"),
        ({}, Caller(credential="token"), {}, "browser"),
        ({}, Caller(credential="token", headers={"X-Forwarded-For": "203.0.113.7"}), {}, None),
        ({}, Caller(credential="token", headers={"X-Forwarded-For": "203.0.113.7"}), APPS, "app"),
        ({"top": TOKENS}, ALICE, APPS, "link"),
        ({"top": JWT}, ALICE, {}, None),
        ({"top": JWT}, ALICE, APPS, "app"),
        ({"top": JWT}, ALICE, APPS | FORMS, None),
        ({"top": JWT | PROXY, "principal_header": "X-Visitor"}, ALICE, APPS, "link"),
        ({"top": PROXY}, SESSION, {}, None),
        ({"top": PROXY}, SESSION, APPS, "app"),
        ({"top": PROXY}, Caller(), APPS, None),
        ({"mode": "app"}, ALONE, APPS, "app"),
        ({"mode": "app"}, ALONE, {}, None),
    ],
)
async def test_the_first_safe_way_is_taken(replica, server, settings, caller, can, way):
    response = await (await replica(**{"mode": "auto", **settings})).call(caller=caller, can=can)
    assert SIGNS[way] in said(response) if way else "inputRequests" in response.result
    assert declared(server.received("tools/call")[0]) == (BOTH if way else can.get("elicitation"))


async def test_a_terminal_shows_the_link_and_the_log_does_not(replica, monkeypatch, capsys, caplog):
    caplog.set_level(logging.DEBUG, "eragate")
    monkeypatch.delenv("BROWSER")
    assert "inputRequests" in (await (await replica(mode="auto")).call(caller=ALONE)).result
    monkeypatch.setattr("os.isatty", lambda descriptor: descriptor == 2)
    gateway = await replica(mode="auto")
    assert "in the terminal" in said(await gateway.call(caller=ALONE))
    await until(lambda: not gateway.questions.tabs._launches)
    await submit(url := capsys.readouterr().err.split()[-1], f0="Ada")
    assert said(await gateway.call(caller=ALONE)) == "done"
    assert url[-32:] not in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "in this machine's browser"),
        (TOKENS, "whose page checks who is answering"),
        (PROXY, 'only if the client has MCP Apps. For the rest, set auth.mode = "tokens"'),
        ({"ask": {"mode": "link"}}, "anyone who sees it can answer"),
        ({"ask": {"mode": "off"}}, "--ask auto"),
    ],
)
def test_one_line_says_how_people_are_asked(settings, words):
    [line] = how_people_are_asked(Settings(**settings))
    assert words in line


def test_mounts_that_differ_get_a_line_each():
    servers = {"a": {"url": "http://a/mcp"}, "b": {"url": "http://b/mcp", "ask": {"mode": "chat"}}}
    first, second = how_people_are_asked(Settings(servers=servers))
    assert first.startswith("/a/mcp: ") and second.startswith("/b/mcp: ") and "their model" in second


@pytest.mark.parametrize("top", [TOKENS, PROXY])
async def test_a_proxys_header_needs_a_trusted_proxy_and_principals(replica, top):
    with pytest.raises(CannotRun, match=r"ask\.principal_header needs"):
        await replica(top=top, principal_header="X-Visitor")


async def test_a_link_names_the_host_that_its_caller_used(replica):
    async def link(top, **headers):
        caller = Caller(session=str(headers), headers=CIMultiDict(headers))
        return said(await (await replica(top=top)).call(caller=caller))

    assert "http://192.0.2.1:81/ask/" in await link({}, Host="192.0.2.1:81")
    assert "https://192.0.2.1/ask/" in await link({}, Host="192.0.2.1", **{"X-Forwarded-Proto": "https"})
    assert "elsewhere.example" not in await link({}, Host="elsewhere.example")
    public = {"http": {"public_url": "https://mcp.example.com"}}
    assert "https://mcp.example.com/ask/" in await link(public, Host="192.0.2.1")


async def test_a_client_with_a_session_for_each_call_is_one_caller_to_a_private_browser(replica, monkeypatch):
    urls = []

    async def open_in_browser(url):
        urls.append(url)
        return True

    def session(id):
        return Caller(session=id, is_private=True)

    monkeypatch.setattr(open_questions, "open_in_browser", open_in_browser)
    gateway = await replica(mode="auto")
    await gateway.call(caller=session("1"), client="cli")
    gateway.questions.withdraw(session("1"))
    await until(lambda: urls)
    assert await submit(urls[0], f0="Ada") == 303
    assert "has not finished" in said(await gateway.call(caller=session("2"), client="other"))
    assert said(await gateway.call(caller=session("3"), client="cli")) == "done"

    gateway.serve(gateway.server, "link")
    assert "needs a token" in said(await gateway.call(caller=session("4")))
    assert "needs a token" not in said(waiting := await gateway.call(caller=ALICE)) and link_in(waiting)


@pytest.mark.parametrize(
    ("action", "seconds", "is_logged"), [("cancel", 600, True), ("accept", 600, False), ("cancel", 0, False)]
)
async def test_a_form_that_is_dismissed_unseen_is_logged_with_what_helps(
    replica, monkeypatch, caplog, action, seconds, is_logged
):
    monkeypatch.setattr(wrapper, "UNSEEN_SECONDS", seconds)
    gateway, options = await replica(mode="auto"), {"can": {"elicitation": BOTH}, "client": "codex"}
    await gateway.call(**options)
    await gateway.call(requestState="state", inputResponses={"name": {"action": action}}, **options)
    assert ("dismissed unseen" in caplog.text) == is_logged
    assert ('client = "codex" and mask = ["elicitation"]' in caplog.text) == is_logged
