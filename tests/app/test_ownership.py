"""Nothing of one caller's goes to another, and the gateway lends nothing to strangers."""

import re

import jwt
import pytest

from gateway.app.gateway import Gateway
from gateway.settings.models import CannotRun
from tests.adapters.legacy.lift.rig import ModernClient, OldServer, lifting, session_of
from tests.adapters.legacy.relay_peer import settings
from tests.adapters.legacy.rig import gateway_for, wanting_a_token
from tests.gateway.ask.rig import answers_at, asks, submit
from tests.gateway.front.harness import bearer
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import Client, connect

URL = "http://127.0.0.1:1/mcp"
REACHABLE = [
    {"listen": "0.0.0.0:0"},
    {"listen_ws": "[::]:0"},
    {"http": {"public_url": "https://mcp.example.com"}},
    {"http": {"trusted_proxies": ["127.0.0.1"]}},
    {"http": {"allowed_hosts": ["mcp.example.com"]}},
]
LENDING = [
    {"command": ["server"]},
    {"url": URL, "token_env": "KEY"},
    {"url": URL, "headers_env": {"X-Api-Key": "KEY"}},
    {"url": URL, "headers": {"X-Api-Key": "key"}},
    {"url": URL, "login": True},
    {"url": URL + "?key=1"},
]
APPLICATION = {"mode": "tokens", "tokens_env": {"application": "KEY"}}


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("KEY", "the-key")


@pytest.mark.parametrize("upstream", LENDING)
@pytest.mark.parametrize("reachable", REACHABLE)
async def test_a_gateway_that_others_can_reach_lends_nothing_to_unchecked_callers(reachable, upstream):
    with pytest.raises(CannotRun, match=r"servers\.crm: .*\[auth\].*allow_anyone"):
        Gateway(settings({}, servers={"crm": upstream}, **reachable))
    for auth in (APPLICATION, {"allow_anyone": True}):
        Gateway(settings({"crm": upstream}, auth=auth, **reachable))
    Gateway(settings({"crm": upstream}))


@pytest.mark.parametrize("upstreams", [{}, {"crm": {"url": URL}}])
async def test_a_reload_that_would_begin_to_lend_is_refused(upstreams):
    async with Gateway(settings(upstreams, **REACHABLE[2])) as gateway:
        with pytest.raises(CannotRun, match="allow_anyone"):
            await gateway.reload(settings({"crm": LENDING[1]}, **REACHABLE[2]))


@pytest.mark.slow
async def test_serve_and_check_name_the_way_on():
    env, server = {"ERAGATE_HTTP__PUBLIC_URL": "https://mcp.example.com"}, ("--", ERAGATE, "notes", "--stdio")
    for command in ("serve", "check"):
        status, _, errors = await run(ERAGATE, command, *server, env=env)
        assert status == 2 and "[auth]" in errors and "--allow-anyone" in errors
    assert (await run(ERAGATE, "check", "--allow-anyone", *server, env=env))[0] == 0
    async with (
        eragate("serve", "--allow-anyone", *server, env=env) as gateway,
        connect(gateway.url) as client,
    ):
        assert await client.request("tools/list").result()


async def lifted_session(old, client):
    call = client.call("act")
    (running := await old.next("tools/call")).reply(result=text("ran"))
    await call.result()
    return session_of(running)


@pytest.mark.parametrize(
    ("table", "headers", "is_private"),
    [
        ({}, {}, True),
        ({}, {"X-Forwarded-For": "203.0.113.7"}, False),
        ({}, {"Forwarded": "for=203.0.113.7"}, False),
        *((table, {}, False) for table in REACHABLE[2:]),
    ],
)
async def test_anonymous_callers_are_one_person_only_at_a_private_gateway(table, headers, is_private):
    async with (
        OldServer() as old,
        Gateway(lifting(old, **table)) as gateway,
        ModernClient(gateway.url) as client,
    ):
        client.headers |= headers
        assert (await lifted_session(old, client) == await lifted_session(old, client)) == is_private
    async with (
        ScriptedServer(answers={"tools/call": asks({"who": form()})}) as new,
        gateway_for(new, ask={"mode": "link"}, **table) as gateway,
        ModernClient(gateway.url, {}) as client,
    ):
        client.headers |= headers
        assert ("/ask/" in str(await client.call("act").result())) == is_private


def behind_one_token(server, **keys):
    upstream = {"url": server.url, "forward_headers": ["X-User"], **keys}
    return settings({"only": upstream}, auth=APPLICATION, ask={"mode": "link", "hold_seconds": 0})


def user(name):
    return {**bearer("the-key"), "X-User": name}


async def test_forwarded_headers_keep_apart_the_questions_and_sessions_behind_one_token():
    async def link_of(client):
        return re.search(r"http://\S+/ask/\w+", str(await client.call("act").result()))[0]

    async with (
        ScriptedServer(answers={"tools/call": asks({"who": form()})}) as new,
        Gateway(behind_one_token(new, era="modern")) as gateway,
        connect(gateway.url, capabilities={}, headers=user("first")) as first,
        connect(gateway.url, capabilities={}, headers=user("second")) as second,
    ):
        await submit(link := await link_of(first), token="the-key", f0="Ada")
        assert await link_of(second) != link and not answers_at(new)
        assert (await first.call("act").result())["content"][0]["text"] == "done"
        for other in ("second", None):
            assert (await first.request("ping", headers={"X-User": other})).status == 404


async def test_forwarded_headers_keep_apart_the_lifted_calls_behind_one_token():
    async with (
        OldServer() as old,
        Gateway(behind_one_token(old, era="legacy", lift=True)) as gateway,
        ModernClient(gateway.url, {"elicitation": {"form": {}, "url": {}}}) as client,
    ):
        client.headers |= user("first")
        call, running = client.call("act"), await old.next("tools/call")
        await running.event(id=7, **form())
        asked = await call.result()
        client.headers |= user("second")
        assert (await client.retry(call, asked, {"action": "decline"}).error())["code"] == -32602
        assert await lifted_session(old, client) != session_of(running)


def signed(sub, iss="https://issuer.example", serial=0):
    return bearer(jwt.encode({"iss": iss, "sub": sub, "jti": str(serial)}, "k" * 32))


@pytest.mark.parametrize(
    ("token", "status"),
    [
        (signed("first", serial=1), 200),
        (signed("second"), 404),
        (signed("first", iss="https://other.example"), 404),
        (bearer("opaque"), 404),
    ],
)
async def test_a_valid_jwt_of_another_user_does_not_take_over_a_session(token, status):
    async with wanting_a_token(ScriptedServer()) as new, gateway_for(new) as gateway:
        async with connect(gateway.url, headers=signed("first")) as client:
            assert (await client.request("ping", headers=token)).status == status
            assert (await client.request("ping")).status == 200
        async with Client(gateway.url.replace("/mcp", "/sse"), headers=signed("first")) as client:
            client.url = gateway.url.replace("/mcp", (await client.get().event()).data.decode())
            assert (await client.request("ping", headers=token)).status == (202 if status == 200 else 404)


@pytest.mark.parametrize(
    ("first", "second", "is_same_user"),
    [(bearer("A"), bearer("B"), False), (signed("first"), signed("first", serial=1), True)],
)
async def test_a_token_that_may_be_another_users_gets_no_roots_and_no_earlier_call(
    first, second, is_same_user
):
    roots = {"arguments": [{"tools": ["act"], "argument": "folder"}]}
    async with (
        wanting_a_token(ScriptedServer([tool("act", folder={"type": "string"})])) as new,
        gateway_for(new, roots=roots) as gateway,
        connect(gateway.url, headers=first) as client,
    ):
        earlier = client.call("act")
        await client.roots(await earlier.next("roots/list"), "file:///first")
        running = await new.next("tools/call")
        client.headers |= second
        later = client.call("act")
        if not is_same_user:
            await client.roots(await later.next("roots/list"), "file:///second")
        folder = (await new.next("tools/call")).params["arguments"]["folder"]
        assert folder == ("file:///first" if is_same_user else "file:///second")
        running.input_required(state="again")
        sent_as = (await new.next("tools/call")).headers["Authorization"]
        assert sent_as == (second if is_same_user else first)["Authorization"]
