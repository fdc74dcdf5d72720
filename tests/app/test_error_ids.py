"""The id in a client's error leads to one line of the log, which says who, where, what and why."""

import json
import signal
from contextlib import asynccontextmanager

import pytest

from gateway.protocol.envelope import CLIENT_CAPABILITIES
from tests.adapters.legacy.relay_peer import LegacyServer
from tests.gateway.front.harness import ENVELOPE, ModernClient, bearer
from tests.support.error_ids import KEY, id_in
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import connect

pytestmark = pytest.mark.slow

TOKEN = "anns-token-of-good-length"
ANN = bearer(TOKEN) | {"User-Agent": "wire"}
SAID = "No record 4711"
SETTINGS = """
[auth]
mode = "tokens"
tokens_env = { ann = "ANN" }
[limits]
server_seconds = %s
[servers.crm]
url = "%s"
tools = { deny = ["wipe"] }
"""


@asynccontextmanager
async def served(tmp_path, server, seconds=60):
    (config := tmp_path / "eragate.toml").write_text(SETTINGS % (seconds, server.url))
    async with eragate("serve", "--config", config, env={"ANN": TOKEN}) as gateway:
        yield gateway


async def traced(gateway, reply, cause, name="greet"):
    """The reply's last message, whose id has led to the line."""
    await reply.rest()
    id = id_in(message := reply.messages[-1])
    await gateway.logged(id)
    [line] = [line for line in gateway.log.splitlines() if id in line]
    for words in ("principal=ann", "wire", "mount=crm", f"tool={name}", cause):
        assert words in line, line
    return message


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_each_failure_is_found_by_the_id_in_its_error(tmp_path, era):
    meta = ENVELOPE | {CLIENT_CAPABILITIES: {"elicitation": {}}}
    async with (
        ScriptedServer([tool("greet")]) as server,
        served(tmp_path, server) as gateway,
        connect(gateway.url, headers=ANN)
        if era == "legacy"
        else ModernClient(gateway.url, headers=ANN) as client,
    ):
        call = client.call if era == "legacy" else lambda name: client.use(name, meta=meta)

        async def fail(answer, cause, reply=None):
            reply = reply or call("greet")
            answer(await server.next("tools/call"))
            return await traced(gateway, reply, cause)

        async def answered(action):
            reply = call("greet")
            (await server.next("tools/call")).input_required({"who": form()}, state="s")
            if era == "legacy":
                await client.answer(await reply.next("elicitation/create"), action)
                return reply
            await reply.result()
            retry = {"name": "greet", "requestState": "s", "inputResponses": {"who": action}}
            return client.ask("tools/call", retry, meta=meta)

        message = await fail(lambda it: it.result(text(SAID), isError=True), "The tool reported an error")
        assert message["result"]["content"] == text(SAID)["content"] and KEY in message["result"]["_meta"]
        wrong = text("Input validation error: 4711 is no string")
        await fail(lambda it: it.result(wrong, isError=True), "The tool refused its arguments")
        message = await fail(lambda it: it.error(-32602, SAID, {"field": 1}), "parameters were refused")
        assert message["error"] == {
            "code": -32602,
            "message": SAID,
            "data": {"field": 1, KEY: id_in(message)},
        }
        message = await fail(lambda it: it.error(-32000, SAID, [1]), "refused the request")
        assert message["error"]["data"] == [1]
        await fail(
            lambda it: it.error(-32602, SAID, {"reason": "invalid_request_state"}),
            "did not keep its state key",
            await answered({"action": "accept", "content": {"name": "Ann"}}),
        )
        dismissed = await answered({"action": "cancel"})
        await fail(lambda it: it.result(text(SAID), isError=True), "dismissed (cancel)", dismissed)
        await fail(lambda it: it.http(401), "wants credentials")
        message = await traced(gateway, call("wipe"), "tool filter", "wipe")
        assert id_in(message) in message["error"]["message"]

        message = await fail(lambda it: it.http(429, headers={"Retry-After": "37"}), "HTTP 429")
        assert "wait 37 s" in message["error"]["message"] and "unknown" not in message["error"]["message"]
        assert SAID not in gateway.log and "no string" not in gateway.log

        config = tmp_path / "eragate.toml"
        config.write_text(config.read_text() + "[log]\nserver_errors = true")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded the settings")
        await fail(lambda it: it.result(text(SAID), isError=True), f'server_error="{SAID}"')
        await fail(lambda it: it.error(-32000, SAID), f'server_error="{SAID}"')


async def test_a_timeout_a_stale_session_and_an_unknown_token_are_found_too(tmp_path):
    async with (
        ScriptedServer([tool("greet")]) as server,
        served(tmp_path, server, seconds=2) as gateway,
        connect(gateway.url, headers=ANN) as client,
    ):
        await traced(gateway, client.call("greet"), "limits.server_seconds")
        await traced(
            gateway, client.call("greet", headers={"Mcp-Session-Id": "x" * 32}), "session is unknown"
        )
        for _ in range(2):  # A repeat is only counted, and has the id of the first.
            reply = await client.call("greet", headers=bearer("a-wrong-token"))
            await gateway.logged(
                f"The token is not known (error id {id_in(json.loads(reply.body))}) mount=crm"
            )


async def test_a_relayed_failure_says_that_a_form_was_dismissed_and_how_long_to_wait(tmp_path):
    async with (
        LegacyServer() as server,
        served(tmp_path, server) as gateway,
        connect(gateway.url, headers=ANN) as client,
    ):
        reply = client.call("greet")
        await (call := await server.next("tools/call")).event(id=1, **form())
        await client.answer(await reply.next("elicitation/create"), {"action": "decline"})
        await call.event(id=call.message["id"], result=text(SAID) | {"isError": True})
        await traced(gateway, reply, "dismissed (decline)")

        reply, refusal = client.call("greet"), {"code": -32000, "message": "Slow down"}
        (await server.next("tools/call")).reply(429, {"Retry-After": "37"}, error=refusal)
        assert (await reply.error())["message"] == "Slow down (wait 37 s before trying again)"


async def test_a_servers_challenge_for_the_callers_own_token_has_the_id_of_its_call():
    async with (
        ScriptedServer([tool("greet")]) as server,
        eragate("serve", "--upstream", server.url, "--era", "modern") as gateway,
        connect(gateway.url, headers=ANN) as client,
    ):
        reply = client.call("greet")
        (await server.next("tools/call")).http(401, headers={"WWW-Authenticate": "Bearer"})
        assert (await reply).status == 401
        await gateway.matched(f"tools/call denied tool=greet .* error_id={id_in(json.loads(reply.body))} ")
