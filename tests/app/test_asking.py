"""`ask` in real gateway processes, with raw clients. The person's part is a POST to the page."""

import asyncio
import json
import re
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, suppress

import pytest

from gateway.protocol.envelope import CLIENT_CAPABILITIES
from tests.faults.transports import TRANSPORTS, initialize, over, over_stdio, request
from tests.gateway.ask.rig import TPS, declared, submit, until_shown, view
from tests.gateway.front.harness import ENVELOPE, ModernClient, bearer
from tests.interop.ask_peers.person import Desktop
from tests.support.processes import ERAGATE, eragate
from tests.support.redis import redis_server
from tests.support.scripted import ScriptedServer, form, link, text, tool
from tests.support.waiting import expecting
from tests.support.wire import CAPABILITIES, connect

NO_HOLD = {"ERAGATE_ASK__HOLD_SECONDS": "0"}
FORMS = {"elicitation": {"form": {}}}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="would open the desktop's own browser")


def greet(exchange):
    """Asks for a name, as a tool, a prompt or a resource."""
    if "inputResponses" not in exchange.params:
        return exchange.input_required({"who": form()}, "state")
    words = "Hello, " + exchange.params["inputResponses"]["who"]["content"]["name"]
    results = {
        "tools/call": text(words),
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": words}}]},
        "resources/read": {"contents": [{"uri": "test://greeting", "text": words}]},
    }
    return exchange.result(results[exchange.method])


@pytest.fixture
async def server():
    answers = dict.fromkeys(("tools/call", "prompts/get", "resources/read"), greet)
    async with ScriptedServer([tool("greet")], answers=answers) as server:
        yield server


@pytest.fixture
def settings(tmp_path):
    """Writes the settings file, and gives the flag that names it."""

    def settings(content):
        (file := tmp_path / "eragate.toml").write_text(content)
        return "--config", str(file)

    return settings


def serving(server, *flags, mode="link", env=NO_HOLD):
    return eragate("serve", "--upstream", server.url, "--ask", mode, *flags, env=env)


def formless(url, **options):
    return connect(url, capabilities={}, **options)


async def words(reply):
    return (await reply.result())["content"][0]["text"]


def link_in(said):
    return re.search(r"http://[\d.:]+/ask/\w+", str(said))[0]


def greeted(server):
    """The names that have reached the server."""
    answers = [each.params.get("inputResponses") for each in server.exchanges]
    return [each["who"]["content"]["name"] for each in answers if each]


def hello_without_forms(version="2025-11-25"):
    hello = initialize(version)
    hello["params"]["capabilities"] = {}
    return hello


async def join_without_forms(peer, version="2025-11-25"):
    await peer.send(hello_without_forms(version))
    await peer.response(0)


async def greet_on_the_page(peer, version):
    await join_without_forms(peer, version)
    waiting = await peer.result(await peer.call("greet"))
    assert waiting["isError"]
    await submit(link_in(waiting), f0=version)
    assert (await peer.result(await peer.call("greet")))["content"] == text(f"Hello, {version}")["content"]


async def test_a_client_with_no_forms_finishes_a_tool_on_every_transport(server):
    versions = dict(zip(TRANSPORTS, ("2025-11-25", "2024-11-05", "2025-03-26", "2025-06-18"), strict=True))
    async with serving(server, "--listen-ws", "127.0.0.1:0") as gateway:
        for transport, version in versions.items():
            stdio = transport == "stdio"
            client = (
                over_stdio("--upstream", server.url, "--ask", "link") if stdio else over(transport, gateway)
            )
            async with client as peer:
                await greet_on_the_page(peer, version)
    assert greeted(server) == list(versions.values())
    server.validate()


async def test_prompts_and_resources_give_the_link_in_an_error_in_both_eras(server):
    asking = {"prompts/get": {"name": "greet"}, "resources/read": {"uri": "test://greeting"}}
    async with serving(server) as gateway, formless(gateway.url) as old, ModernClient(gateway.url) as new:
        for send in (old.request, new.ask):
            for method, params in asking.items():
                waiting = await send(method, params).error()
                assert waiting["code"] == -31000
                await submit(link_in(waiting["message"]), f0="Ada")
                assert "Hello, Ada" in json.dumps(await send(method, params).result())
        old.validate()
    assert greeted(server) == ["Ada"] * 4


async def test_a_masked_client_gets_the_page_and_another_its_own_form(server, settings):
    masking = settings("[[clients]]\nclient = 'broken'\nmask = ['elicitation']\n")
    async with (
        serving(server, *masking) as gateway,
        connect(gateway.url, name="broken") as masked,
        connect(gateway.url) as sound,
    ):
        await submit(link_in(await words(masked.call("greet"))), f0="Ada")
        assert await words(masked.call("greet")) == "Hello, Ada"
        call = sound.call("greet")
        await sound.accept(await call.next("elicitation/create"), name="Bo")
        assert await words(call) == "Hello, Bo"


async def test_with_ask_off_the_error_names_the_flag_in_both_eras(server):
    async with eragate("serve") as notes, formless(notes.url) as old, ModernClient(notes.url) as new:
        assert "--ask link" in json.dumps(await old.call("notes_delete", TPS).next())
        refusal = await new.ask("tools/call", {"name": "notes_delete", "arguments": TPS}).error()
        assert refusal["code"] == -32021 and "--ask link" in refusal["message"]
    # This server asks without looking at the client's capabilities.
    async with serving(server, mode="off") as gateway, formless(gateway.url) as old:
        assert "--ask link" in json.dumps(await old.call("greet").next())


async def test_a_wait_is_logged_and_counted_as_no_failure_and_its_id_is_never_logged(server, settings):
    flags = (*settings("[log]\nlevel = 'debug'\nformat = 'json'\n"), "--admin", "127.0.0.1:0")
    async with (
        serving(server, *flags) as gateway,
        formless(gateway.url) as old,
        ModernClient(gateway.url) as new,
    ):
        links = []
        for call in (old.call, new.use):
            links.append(url := link_in(await words(call("greet"))))
            assert "Who are you?" in await view(url)
            assert [await submit(url, "shrug"), await submit(url, f0="Ada")] == [400, 303]
            assert await submit(url, f0="Late") == 409
            await view(url + "/astray")
            assert await words(call("greet")) == "Hello, Ada"
        await gateway.logged('"tools/call"', 4)
        metrics = await view(gateway.admin_url.rstrip("/") + "/metrics")

    calls = [json.loads(line) for line in gateway.log.splitlines() if '"method":"tools/call"' in line]
    assert [(each["outcome"], each.get("asked")) for each in calls] == [("ok", True), ("ok", None)] * 2
    counted = re.findall(r'^eragate_asked_total\{era="(\w+)",method="tools/call".*\} (.*)', metrics, re.M)
    assert sorted(counted) == [("legacy", "1.0"), ("modern", "1.0")]
    assert not any(url.rpartition("/")[2] in gateway.log + metrics for url in links)


async def test_a_question_and_the_call_that_waits_for_it_outlive_a_reload(server, settings):
    async with (
        serving(server, *settings("[ask]\nhold_seconds = 60\n"), env={}) as gateway,
        formless(gateway.url) as client,
    ):
        url = link_in(await words(client.call("greet")))
        held = client.call("greet")
        await client.request("ping").result()
        settings("[ask]\nhold_seconds = 0\n[limits]\nserver_seconds = 50\n")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded")
        assert link_in(await words(client.call("greet"))) == url
        await submit(url, f0="Ada")
        assert await words(held) == "Hello, Ada"
    assert greeted(server) == ["Ada"]


async def test_a_drain_ends_the_wait_and_the_question_outlives_the_restart(server, settings, tmp_path):
    flags = settings(f"store = '{tmp_path / 'store.db'}'\n[ask]\nhold_seconds = 100\n")
    async with serving(server, *flags, env={}) as first, formless(first.url) as client:
        url = link_in(await words(client.call("greet")))
        held = client.call("greet")
        await client.request("ping").result()
        first.signal(signal.SIGTERM)
        assert link_in(await words(held)) == url
        assert await first.wait() == 0
        async with serving(server, *flags) as second:
            client.url = second.url
            await submit(at(second, url), f0="Ada")
            assert await words(client.call("greet")) == "Hello, Ada"


async def test_a_link_outlives_a_hang_up_but_not_its_anonymous_session(server):
    async with (
        serving(server, env={}) as gateway,
        ModernClient(gateway.url) as new,
        formless(gateway.url) as old,
    ):
        url = link_in(await words(new.use()))
        held = new.use()
        await new.ask().result()
        await held.drop()
        await gateway.logged("tools/call cancelled")
        await submit(url, f0="Ada")
        assert await words(new.use()) == "Hello, Ada"

        url = link_in(await words(old.call("greet")))
        await old.delete()
        await until_shown(url, "withdrawn")
        assert await submit(url, f0="Late") == 409
    assert greeted(server) == ["Ada"]


@on_linux
async def test_a_tabs_question_is_withdrawn_when_its_client_hangs_up(server, tmp_path):
    desktop = Desktop(tmp_path)
    async with serving(server, mode="browser", env={"BROWSER": desktop.browser}) as gateway:
        async with ModernClient(gateway.url) as client:
            client.use()
            url = await desktop.tab()
        await until_shown(url, "withdrawn")
        async with over("http+sse", gateway) as peer:
            await join_without_forms(peer)
            await peer.call("greet")
            url = await desktop.tab(2)
        await until_shown(url, "withdrawn")
    assert greeted(server) == []


@on_linux
async def test_stdio_withdraws_a_cancelled_calls_question_and_asks_the_next_anew(server, tmp_path):
    desktop = Desktop(tmp_path)
    async with over_stdio("--upstream", server.url, env={"BROWSER": desktop.browser}) as peer:
        await join_without_forms(peer)
        cancelled = {"requestId": await peer.call("greet")}
        url = await desktop.tab()
        await peer.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": cancelled})
        await until_shown(url, "withdrawn")
        call = await peer.call("greet")
        await submit(await desktop.tab(2), f0="Ada")
        assert (await peer.result(call))["content"][0]["text"] == "Hello, Ada"


@on_linux
async def test_stdio_stops_waiting_for_the_person_at_a_signal(server, tmp_path):
    desktop = Desktop(tmp_path)
    patient = {"ERAGATE_ASK__HOLD_SECONDS": "100", "ERAGATE_LIMITS__DRAIN_SECONDS": "100"}
    command, env = (ERAGATE, "stdio", "--upstream", server.url), {"BROWSER": desktop.browser, **patient}
    gateway = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, env=env)
    try:
        async with expecting("the waiting call to return"):
            for message in (hello_without_forms(), request(1, "tools/call", name="greet")):
                gateway.stdin.write(json.dumps(message).encode() + b"\n")
            await desktop.tab()
            gateway.terminate()
            *_, last = (await gateway.stdout.read()).splitlines()
        assert "has not finished" in json.loads(last)["result"]["content"][0]["text"]
    finally:
        with suppress(ProcessLookupError):
            gateway.kill()
        await gateway.communicate()


async def test_an_answer_of_one_mount_is_worthless_at_another(server, settings):
    mounts = settings("".join(f"[servers.{name}]\nurl = '{server.url}'\n" for name in "ab"))
    async with (
        eragate("serve", *mounts, "--ask", "link", env=NO_HOLD) as gateway,
        ModernClient(gateway.url, headers=bearer("same")) as a,
        ModernClient(gateway.url.replace("/a/", "/b/"), headers=bearer("same")) as b,
    ):
        await submit(url := link_in(await words(a.use())), f0="Ada")
        assert link_in(await words(b.use())) != url
        assert greeted(server) == []
        assert await words(a.use()) == "Hello, Ada"


async def test_two_anonymous_sessions_never_see_or_spend_each_others_answer(server):
    async with serving(server) as gateway, formless(gateway.url) as ada, formless(gateway.url) as bo:
        await submit(adas := link_in(await words(ada.call("greet"))), f0="Ada")
        bos = link_in(await words(bo.call("greet")))
        assert bos != adas and "Ada" not in await view(bos)
        await submit(bos, f0="Bo")
        assert [await words(bo.call("greet")), await words(ada.call("greet"))] == ["Hello, Bo", "Hello, Ada"]
        assert link_in(await words(bo.call("greet"))) not in (adas, bos)
    assert greeted(server) == ["Bo", "Ada"]


def at(gateway, url):
    """The same question's page at another process."""
    return gateway.url.removesuffix("/mcp") + url[url.index("/ask/") :]


async def test_one_replica_parks_and_is_killed_a_second_takes_the_answer_and_a_third_collects(
    server, settings
):
    async with AsyncExitStack() as stack:
        redis = await stack.enter_async_context(redis_server())
        flags = settings(f"store = '{redis.url}'\n")
        first, second, third = [await stack.enter_async_context(serving(server, *flags)) for _ in range(3)]
        old = await stack.enter_async_context(formless(first.url))
        new = await stack.enter_async_context(ModernClient(first.url, headers=bearer("token")))
        links = [link_in(await words(call("greet"))) for call in (old.call, new.use)]
        first.signal(signal.SIGKILL)
        await first.wait()

        for url, name in zip(links, ("Ada", "Bo"), strict=True):
            assert await submit(at(second, url), f0=name) == 303
        assert greeted(server) == []
        old.url = new.url = third.url
        assert [await words(old.call("greet")), await words(new.use())] == ["Hello, Ada", "Hello, Bo"]
        await until_shown(at(second, links[0]), "your client has the outcome")
    assert greeted(server) == ["Ada", "Bo"]


def greet_or_fall_back(exchange):
    """Asks only what the client declares, and otherwise does without."""
    modes, answers = declared(exchange) or {}, exchange.params.get("inputResponses", {})
    if "form" in modes and not answers:
        exchange.input_required({"who": form()}, "named")
    elif "url" in modes and "who" in answers:
        exchange.input_required({"pay": link("https://example.com/pay")}, "paid")
    else:
        exchange.result(text(f"Done with {sorted(modes)} and {answers}"))


async def transcript(server, mode):
    """All that clients with and without forms, and their server, receive in some calls."""
    heard = []
    async with serving(server, mode=mode, env={"ERAGATE_ASK__ALWAYS": "false"}) as gateway:
        for capabilities in (CAPABILITIES, FORMS, {}):
            async with (
                connect(gateway.url, capabilities=capabilities) as old,
                ModernClient(gateway.url) as new,
            ):
                heard.append(await old.request("tools/list").result())
                call = old.call("greet")
                while "result" not in (message := await call.next()):
                    if "id" in message:
                        heard.append({**message["params"], "elicitationId": None})
                        await old.accept(message, **({} if "url" in message["params"] else {"name": "Ada"}))
                heard += [message, await new.use(meta=ENVELOPE | {CLIENT_CAPABILITIES: capabilities}).next()]
    sent = [each.params for each in server.received("tools/call")]
    server.exchanges.clear()
    return heard, sent


async def test_without_always_a_server_with_a_fallback_sees_the_same_with_ask_on_and_off(server):
    server.answers["tools/call"] = greet_or_fall_back
    heard, sent = await transcript(server, "off")
    assert len(sent) == (3 + 2 + 1) + 3 and "Done with [] and {}" in json.dumps(heard)
    assert await transcript(server, "link") == (heard, sent)
