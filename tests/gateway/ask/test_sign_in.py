"""The page that verifies who is answering."""

import logging

import aiohttp
import pytest
from yarl import URL

from gateway.ask.page import COOKIE, TRIES_PER_MINUTE
from tests.gateway.ask.rig import TOKENS, answers_at, asks, link_in, said, submit, view
from tests.gateway.upstream.calls import ALICE, BOB
from tests.support.scripted import form

QUESTION = "Who are you?"
JWT = {"auth": {"mode": "jwt", "issuer": "https://id.example.com", "audience": "gateway"}}
ANSWER = {"action": "accept", "number": 1, "f0": "Ada"}


@pytest.fixture(autouse=True)
def asking(server, caplog):
    caplog.set_level(logging.DEBUG, "eragate")
    server.answers["tools/call"] = asks({"name": form(QUESTION)})


async def visit(url, form=None, **headers):
    """The response, with its text as `shown`."""
    headers = {"Origin": str(URL(url).origin()), **headers}
    method = "POST" if form else "GET"
    async with aiohttp.request(method, url, data=form, headers=headers, allow_redirects=False) as response:
        response.shown = await response.text()
        return response


async def cookie_for(url, token):
    return {"Cookie": f"{COOKIE}={(await visit(url, {'token': token})).cookies[COOKIE].value}"}


@pytest.mark.parametrize("mode", ["auto", "link"])
async def test_only_the_callers_own_token_opens_the_page(replica, server, caplog, mode):
    gateway = await replica(mode=mode, top=TOKENS)
    url = link_in(await gateway.call(arguments={"account": "hidden-value"}, caller=ALICE))
    bobs = await cookie_for(link_in(await gateway.call(caller=BOB)), "bobs-own-token")
    for headers in ({}, bobs, {"Cookie": f"{COOKIE}=made.up"}):
        for posted in (None, ANSWER, {"token": "bobs-own-token"}, {"token": "a-wrong-token"}):
            refusal = await visit(url, posted, **headers)
            assert refusal.status == 403 and 'type="password"' in refusal.shown and not refusal.cookies
            assert not any(word in refusal.shown for word in (QUESTION, "hidden-value", "alice"))
    assert link_in(await gateway.call(arguments={"account": "hidden-value"}, caller=ALICE)) == url

    alices = await cookie_for(url, " Bearer alices-own-token ")
    assert "own-token" not in alices["Cookie"]
    assert QUESTION in (await visit(url, **alices)).shown
    assert (await visit(url, ANSWER, **alices)).status == 303
    assert said(await gateway.call(arguments={"account": "hidden-value"}, caller=ALICE)) == "done"
    assert len(answers_at(server)) == 1
    refused = ["Refused a sign-in from 127.0.0.1 to a question of 'alice'"] * 6
    assert caplog.messages == [*refused, "'alice', by their token, answered accept to a question of 'act'"]


async def test_a_cookie_serves_later_questions_until_its_token_is_revoked(replica, monkeypatch):
    gateway = await replica(top=TOKENS)
    cookie = await cookie_for(link_in(await gateway.call(caller=ALICE)), "alices-own-token")
    later = link_in(await gateway.call("other", caller=ALICE))
    gateway.serve(gateway.server, top=TOKENS)
    assert (await visit(later, **cookie)).status == 200
    monkeypatch.setenv("ALICES_TOKEN", "a-new-token")
    gateway.serve(gateway.server, top=TOKENS)
    assert (await visit(later, **cookie)).status == 403


async def test_a_reload_never_opens_a_question_to_strangers(replica):
    gateway = await replica(top=TOKENS)
    url = link_in(await gateway.call(caller=ALICE))
    gateway.serve(gateway.server, top=JWT)
    assert "not for you" in await view(url) and await submit(url, f0="Eve") == 403


async def test_the_cookie_is_for_the_page_alone_and_secure_on_https(replica):
    url = link_in(await (await replica(top=TOKENS)).call(caller=ALICE))
    for scheme in ("http", "https"):
        origin = str(URL(url).origin().with_scheme(scheme))
        cookie = (await visit(url, {"token": "alices-own-token"}, Origin=origin)).cookies[COOKIE]
        assert (cookie["path"], cookie["httponly"], cookie["samesite"]) == ("/ask/", True, "Lax")
        assert bool(cookie["secure"]) == (scheme == "https")


async def test_wrong_tokens_are_throttled_and_lock_out_no_other_question(replica):
    gateway = await replica(top=TOKENS)
    url, other = [link_in(await gateway.call(name, caller=ALICE)) for name in ("act", "other")]
    statuses = []
    while 429 not in statuses:
        statuses.append((await visit(url, {"token": "a-wrong-token"})).status)
        assert len(statuses) < 3 * TRIES_PER_MINUTE
    assert statuses[:TRIES_PER_MINUTE] == [403] * TRIES_PER_MINUTE
    assert (await visit(other, {"token": "alices-own-token"})).status == 303


@pytest.mark.parametrize(
    ("proxy", "name", "status"),
    [("127.0.0.1", "alice", 303), ("127.0.0.1", "bob", 403), ("192.0.2.1", "alice", 403)],
)
async def test_only_a_trusted_proxy_can_name_the_caller(replica, caplog, proxy, name, status):
    top = JWT | {"http": {"trusted_proxies": [proxy]}}
    gateway = await replica(mode="auto", top=top, principal_header="X-Visitor")
    url = link_in(await gateway.call(caller=ALICE))
    assert (await visit(url, ANSWER, **{"X-Visitor": name})).status == status
    assert ("'alice', as the proxy's X-Visitor says, answered" in caplog.text) == (status == 303)
