"""A real gateway keeps users apart on every transport, and serves each over TLS."""

import json
import signal
import ssl
import tomllib
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace
from urllib.parse import urljoin

import aiohttp
import pytest
import websockets

from adapters.legacy.settings import LegacySettings
from tests.gateway.front.authority import AUDIENCE, authority
from tests.gateway.front.harness import ModernClient, bearer, certificate, fetch
from tests.gateway.notes.test_manual import blocks
from tests.support.processes import ERAGATE, eragate, run
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import expecting
from tests.support.wire import CAPABILITIES, Client, Reply, connect

PRINCIPAL = "X-Eragate-Principal"
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": CAPABILITIES,
    "clientInfo": {"name": "wire", "version": "1"},
}
INITIALIZE = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}

verifying = pytest.mark.parametrize("mode", ["tokens", "jwt"])


@asynccontextmanager
async def deployment(folder, mode, upstream="", more=""):
    """A gateway with a WebSocket listener, and the headers of its users `alice` and `bob`."""
    async with authority() as issuer, ScriptedServer([tool("greet")]) as server:
        tokens = {
            name: issuer.token(name) if mode == "jwt" else f"{name}-secret" for name in ("alice", "bob")
        }
        auth = {
            "forward": "",
            "tokens": 'tokens_env = { alice = "alice", bob = "bob" }',
            "jwt": f'issuer = "{issuer.issuer}"\naudience = "{AUDIENCE}"',
        }[mode]
        (file := folder / "eragate.toml").write_text(
            f'[auth]\nmode = "{mode}"\n{auth}\n[upstreams.new]\nurl = "{server.url}"\nera = "modern"\n'
            f'{upstream}\n[log]\nlevel = "debug"\n{more}'
        )
        env = tokens | {"SERVER_TOKEN": "server-secret"}
        async with eragate("serve", "--config", file, "--listen-ws", "127.0.0.1:0", env=env) as gateway:
            users = {name: bearer(token) for name, token in tokens.items()}
            yield SimpleNamespace(
                gateway=gateway, url=gateway.url, server=server, issuer=issuer, file=file, env=env, **users
            )
        assert not any(secret in gateway.log for secret in env.values())


@asynccontextmanager
async def event_stream(it, headers):
    """An initialized HTTP+SSE session: a client for its message route, and its stream."""
    url = it.url.removesuffix("/mcp") + "/sse"
    async with aiohttp.ClientSession() as http, http.get(url, headers=headers) as response:
        endpoint = (await response.content.readuntil(b"\n\n")).decode().partition("data:")[2].strip()
        stream = Reply(nullcontext(response))
        async with Client(urljoin(url, endpoint), headers=headers) as client:
            client.replies.append(stream)
            assert (await client.post(INITIALIZE)).status == 202
            await stream.result()
            yield client, stream


def websocket(url, headers=None, **options):
    return websockets.connect(url, subprotocols=["mcp"], additional_headers=headers, **options)


async def exchange_on(socket, message):
    await socket.send(json.dumps(message))
    return json.loads(await socket.recv())


async def prompt_for(it, reply):
    (await it.server.next("tools/call")).input_required({"who": form()}, state="s")
    return await reply.next("elicitation/create")


async def finish(it, reply):
    """The call goes on with alice's answer, in her name, and no other round was ever sent."""
    retry = await it.server.next("tools/call")
    assert retry.params["inputResponses"]["who"]["content"] == {"name": "Alice"}
    assert retry.headers[PRINCIPAL] == "alice"
    retry.result(text("for alice"))
    assert (await reply.result())["content"] == text("for alice")["content"]
    assert len(it.server.received("tools/call")) == 2


@verifying
async def test_a_second_user_with_the_session_id_can_read_answer_cancel_and_replay_nothing(tmp_path, mode):
    async with deployment(tmp_path, mode) as it, connect(it.url, headers=it.alice) as alice:
        call = alice.call("greet")
        prompt = await prompt_for(it, call)
        for headers, status in ((it.bob, 404), ({}, 401), (bearer("unknown"), 401)):
            async with Client(it.url, headers=headers) as other:
                other.session_id = alice.session_id
                attempts = [
                    other.request("ping"),
                    other.request("tools/list"),
                    other.call("greet"),
                    other.get(),
                    other.accept(prompt, name="Bob"),
                    other.cancel(call),
                    other.get({"Last-Event-ID": call.events[0].id}),
                    other.delete(),
                ]
                assert [(await attempt).status for attempt in attempts] == [status] * len(attempts)

        # Nor do her prompt's id and her event ids mean anything in a session of his own.
        async with connect(it.url, headers=it.bob) as bob:
            await bob.accept(prompt, name="Bob")
            await bob.cancel(call)
            replay = await bob.get({"Last-Event-ID": call.events[0].id})
            await alice.accept(prompt, name="Alice")
            await finish(it, call)
            await bob.delete()
            assert not any("result" in each or "method" in each for each in await replay.rest())


@verifying
async def test_a_second_user_cannot_post_to_an_http_sse_session(tmp_path, mode):
    async with deployment(tmp_path, mode) as it, event_stream(it, it.alice) as (alice, stream):
        assert (await fetch(it.url.removesuffix("/mcp") + "/sse")).status == 401
        call = alice.call("greet")
        prompt = await prompt_for(it, stream)
        for headers, status in ((it.bob, 404), ({}, 401)):
            async with Client(alice.url, headers=headers) as other:
                attempts = [other.accept(prompt, name="Bob"), other.cancel(call), other.call("greet")]
                assert [(await attempt).status for attempt in attempts] == [status] * len(attempts)
        await alice.accept(prompt, name="Alice")
        await finish(it, stream)


@verifying
async def test_a_websocket_is_checked_at_its_upgrade_and_speaks_as_that_user(tmp_path, mode):
    async with deployment(tmp_path, mode) as it:
        foreign = it.alice | {"Origin": "https://example.com"}
        for headers, status in (({}, 401), (bearer("unknown"), 401), (foreign, 403)):
            with pytest.raises(websockets.InvalidStatus) as caught:
                await websocket(it.gateway.ws_url, headers)
            assert caught.value.response.status_code == status
            assert ("WWW-Authenticate" in caught.value.response.headers) == (status == 401)
        async with websocket(it.gateway.ws_url, it.bob) as socket:
            assert "result" in await exchange_on(socket, INITIALIZE)
        assert it.server.received("server/discover")[-1].headers[PRINCIPAL] == "bob"


@verifying
async def test_stdio_is_checked_at_its_start_and_speaks_as_that_user(tmp_path, mode):
    async with deployment(tmp_path, mode) as it:

        def launch(headers):
            command = ERAGATE, "stdio", "--config", it.file, "--header-env", "Authorization:Authorization"
            return run(*command, env=it.env | headers, input=json.dumps(INITIALIZE).encode())

        status, output, errors = await launch(bearer("unknown"))
        assert (status, output, "The token is not" in errors) == (2, "", True)
        status, output, _ = await launch(it.bob)
        assert (status, "result" in json.loads(output)) == (0, True)
        assert it.server.received("server/discover")[-1].headers[PRINCIPAL] == "bob"


async def test_a_session_outlasts_its_token_when_the_principal_is_the_same(tmp_path):
    async with deployment(tmp_path, "jwt") as it, connect(it.url, headers=it.alice) as alice:
        call = alice.call("greet")
        prompt = await prompt_for(it, call)
        alice.headers = bearer(it.issuer.token("alice", exp=1))
        assert (await alice.accept(prompt, name="Expired")).status == 401
        alice.headers = bearer(it.issuer.token("alice", jti="second"))
        await alice.accept(prompt, name="Alice")
        await finish(it, call)


@pytest.mark.parametrize(
    ("identity", "token", "principal"),
    [
        ("header", "server-secret", "alice"),
        ("caller", "alice-secret", None),
        ("shared", "server-secret", None),
    ],
)
async def test_the_upstreams_identity_decides_what_it_learns(tmp_path, identity, token, principal):
    upstream = f'identity = "{identity}"\n' + ('token_env = "SERVER_TOKEN"' * (identity != "caller"))
    async with (
        deployment(tmp_path, "tokens", upstream) as it,
        connect(it.url, headers=it.alice | {PRINCIPAL: "bob", "Cookie": "a=b"}) as alice,
    ):
        it.server.answers["tools/call"] = text("done")
        await alice.call("greet").result()
    headers = it.server.received("tools/call")[0].headers
    assert (headers["Authorization"], headers.get(PRINCIPAL)) == (f"Bearer {token}", principal)
    assert "Cookie" not in headers


async def test_a_private_list_is_never_served_to_another_user(tmp_path):
    def own_tools(exchange):
        exchange.result(tools=[tool(exchange.headers[PRINCIPAL])], ttlMs=600_000)

    async with deployment(tmp_path, "tokens") as it:
        it.server.answers["tools/list"] = own_tools
        for name in ("alice", "bob", "alice"):
            async with connect(it.url, headers=getattr(it, name)) as client:
                assert [each["name"] for each in (await client.request("tools/list").result())["tools"]] == [
                    name
                ]


async def test_in_forward_mode_a_challenge_is_real_and_only_an_accepted_token_takes_a_session_over(tmp_path):
    async with deployment(tmp_path, "forward") as it:
        discovery = it.server.answers["server/discover"]

        def judge(exchange):
            if exchange.headers.get("Authorization") in ("Bearer first", "Bearer refreshed"):
                exchange.result(discovery, ttlMs=600_000, cacheScope="public")
            else:
                exchange.http(401, headers={"WWW-Authenticate": 'Bearer error="invalid_token"'})

        it.server.answers["server/discover"] = judge
        async with connect(it.url, headers=bearer("first")) as client:
            for headers in (bearer("unknown"), {"Authorization": None}):
                assert (await client.request("ping", headers=headers)).status == 401
            call = client.call("greet", headers=bearer("refreshed"))
            challenge = 'Bearer error="insufficient_scope", scope="write"'
            sent = await it.server.next("tools/call")
            assert sent.headers["Authorization"] == "Bearer refreshed"
            sent.http(403, headers={"WWW-Authenticate": challenge})
            assert ((await call).status, call.headers["WWW-Authenticate"]) == (403, challenge)


async def test_sighup_revokes_a_token_for_requests_and_for_every_open_stream(tmp_path):
    (token := tmp_path / "alice").write_text("old-secret")
    (file := tmp_path / "eragate.toml").write_text(
        f"[auth]\nmode = 'tokens'\ntokens_file.alice = '{token}'\n[http]\nkeep_alive_seconds = 0.2"
    )
    async with (
        eragate("serve", "--config", file, "--listen-ws", "127.0.0.1:0") as gateway,
        connect(gateway.url, headers=bearer("old-secret")) as alice,
        websocket(gateway.ws_url, bearer("old-secret")) as socket,
        event_stream(gateway, bearer("old-secret")) as (_, http_sse),
        ModernClient(gateway.url, headers=bearer("old-secret")) as modern,
    ):
        own = await alice.get()
        listen = modern.ask("subscriptions/listen", {"notifications": {"resourcesListChanged": True}})
        await listen.next("notifications/subscriptions/acknowledged")
        assert "result" in await exchange_on(socket, INITIALIZE)
        token.write_text("new-secret")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded")
        assert (await alice.request("ping")).status == 401
        assert await alice.request("ping", headers=bearer("new-secret")).result() == {}
        async with expecting("each stream to end"):
            assert (await own.rest(), await http_sse.rest()) == ([], [])
            assert (await listen.result())["resultType"] == "complete"
            await socket.wait_closed()
        assert socket.close_code == websockets.CloseCode.POLICY_VIOLATION


@pytest.mark.parametrize("page", ["security", "clients", "serve", "servers", "production"])
def test_the_settings_in_the_manual_are_valid(page):
    for table in map(tomllib.loads, blocks(f"{page}.md", "toml")):
        assert LegacySettings.model_validate(table).model_fields_set >= table.keys()


async def test_both_listeners_serve_tls(tmp_path):
    ca, files = certificate(tmp_path)
    ca.configure_trust(context := ssl.create_default_context())
    http = "[http]\n" + "".join(f"{key} = '{file}'\n" for key, file in files.items())
    async with deployment(tmp_path, "tokens", more=http) as it:
        assert it.url.startswith("https://")
        response = await fetch(it.url, "POST", json=INITIALIZE, headers=it.alice, ssl=context)
        assert (response.status, "Mcp-Session-Id" in response.headers) == (200, True)
        async with websocket(it.gateway.ws_url, it.alice, ssl=context) as socket:
            assert "result" in await exchange_on(socket, INITIALIZE)
