"""`serve --record`, then `compare --scenario`: a port is tested on real calls, in two commands."""

import json
import re
import shlex
import signal
import stat
import tomllib

from gateway.app.gateway import Gateway
from tests.adapters.legacy.lift.rig import ABLE, YES, rig
from tests.adapters.legacy.relay_peer import LegacyServer, relaying, settings
from tests.gateway.ask.rig import asks, submit
from tests.support.peers import program
from tests.support.processes import ERAGATE, eragate, run
from tests.support.real_servers import new_git, old_git
from tests.support.scripted import ROOTS, ScriptedServer, form, text, tool
from tests.support.waiting import eventually
from tests.support.wire import connect


def steps_in(file):
    return tomllib.loads(file.read_text())["steps"]


async def test_mcp_server_git_is_compared_with_its_port_from_a_recording(tmp_path):
    day, repository = tmp_path / "day.toml", tmp_path / "repository"
    assert (await run(program("git"), "init", repository))[0] == 0
    (repository / "draft.txt").touch()
    at = {"repo_path": str(repository)}
    async with eragate("serve", "--record", day, "--", *old_git()) as gateway, connect(gateway.url) as client:
        await client.request("tools/list").result()
        for _ in range(2):
            assert "draft.txt" in (await client.call("git_status", at).result())["content"][0]["text"]
        await client.call("git_add", {**at, "files": ["draft.txt"]}).result()
    assert stat.S_IMODE(day.stat().st_mode) == 0o600
    assert [step["tool"] for step in steps_in(day)] == ["git_status", "git_add"]

    arms = "--a-command", shlex.join(old_git()), "--b-command", shlex.join(new_git())
    status, output, errors = await run(
        ERAGATE, "compare", *arms, "--scenario", day, "--repeats", 2, "--json", "-"
    )
    found = json.loads(output)
    assert (found["tools_called"], found["steps_switched_off"]) == (["git_status"], 1)
    assert [bool(step["differences"]) for step in found["steps"]] == [True, False, False, False, False]
    assert status == 1 and "1 of 12 tools" in " ".join(errors.split())


async def test_a_relayed_call_is_recorded_with_its_answer_and_no_token(tmp_path):
    day = tmp_path / "day.toml"
    async with (
        LegacyServer() as old,
        eragate("serve", "--record", day, "--upstream", old.url) as gateway,
        connect(gateway.url, headers={"Authorization": "Bearer the-callers-token"}) as client,
    ):
        call = client.call("greet", {"loudly": True})
        await (running := await old.next("tools/call")).event(id=7, **form())
        await client.accept(await call.next("elicitation/create"), name="Ada")
        await running.event(id=running.message["id"], result=text("Hello"))
        await call.result()
    (step,) = steps_in(day)
    assert (step["tool"], step["arguments"], step["enabled"]) == ("greet", {"loudly": True}, "if read-only")
    assert step["answers"] == [{"action": "accept", "content": {"name": "Ada"}}]
    assert "the-callers-token" not in day.read_text()


async def test_a_translated_call_is_recorded_with_its_rounds_joined_across_a_reload(tmp_path):
    day = tmp_path / "day.toml"
    async with (
        ScriptedServer() as new,
        eragate("serve", "--record", day, "--upstream", new.url) as gateway,
        connect(gateway.url) as client,
    ):
        call = client.call("greet")
        (await new.next("tools/call")).input_required({"who": form()}, "secret-state")
        prompt = await call.next("elicitation/create")
        gateway.signal(signal.SIGHUP)
        await gateway.logged("Reloaded")
        await client.accept(prompt, name="Ada")
        (await new.next("tools/call")).result(text("Hello"))
        await call.result()
    assert [step["answers"] for step in steps_in(day)] == [[{"action": "accept", "content": {"name": "Ada"}}]]
    assert "secret-state" not in day.read_text()


async def test_roots_that_an_old_server_asked_for_earlier_go_with_that_sessions_calls_alone(tmp_path):
    day = tmp_path / "day.toml"
    async with (
        LegacyServer() as old,
        relaying(old, record=day) as gateway,
        connect(gateway.url) as first,
        connect(gateway.url) as second,
    ):
        stream = first.get()
        await (await old.next("GET")).event(id=1, **ROOTS)
        await first.roots(await stream.next("roots/list"), "file:///work")
        for client, name in ((first, "scoped"), (second, "unscoped")):
            call = client.call(name)
            (await old.next("tools/call")).reply(result=text("Done"))
            await call.result()
    assert [step.get("roots") for step in steps_in(day)] == [["file:///work"], None]


async def test_a_lifted_call_is_one_step_with_its_answer(tmp_path):
    day = tmp_path / "day.toml"
    async with rig(ABLE, record=day) as (client, old):
        call = client.call("greet")
        await (running := await old.next("tools/call")).event(id=7, **form())
        retry = client.retry(call, await call.result(), YES)
        await old.next("response")
        await running.event(id=running.message["id"], result=text("Hello"))
        await retry.result()
    assert [(step["tool"], step["answers"]) for step in steps_in(day)] == [("greet", [YES])]


async def test_a_mirrored_read_adds_no_step(tmp_path):
    day, tools = tmp_path / "day.toml", [tool("find") | {"annotations": {"readOnlyHint": True}}]
    async with LegacyServer() as old, ScriptedServer(tools, answers={"tools/call": text("Found")}) as new:
        upstreams = {
            "old": {"url": old.url, "era": "legacy"},
            "new": {"url": new.url, "era": "modern", "weight": 0},
        }
        async with (
            Gateway(
                settings(upstreams, record=day, shadow={"upstream": "new", "tools": ["find"]})
            ) as gateway,
            connect(gateway.url) as client,
        ):
            call = client.call("find")
            await (running := await old.next("tools/call")).event(id=1, **ROOTS)
            await client.roots(await call.next("roots/list"), "file:///work")
            await running.event(id=running.message["id"], result=text("Found"))
            await call.result()
            await eventually(
                lambda: new.received("tools/call") and steps_written(day), "the mirror and the step"
            )
    assert [step["roots"] for step in steps_in(day)] == [["file:///work"]]


def steps_written(file):
    return "[[steps]]" in file.read_text()


def library(words):
    answers = {
        "resources/read": lambda it: it.result(contents=[{"uri": it.params["uri"], "text": words}]),
        "prompts/get": {"messages": []},
        "tools/call": text("Done"),
        "prompts/list": {"prompts": []},
        "resources/list": {"resources": []},
        "resources/templates/list": {"resourceTemplates": []},
    }
    return ScriptedServer(answers=answers)


async def test_reads_and_prompts_are_recorded_by_mount_and_a_changed_resource_then_differs(tmp_path):
    day = tmp_path / "day.toml"
    async with library("Old") as a, library("New") as b, library("Other") as other:
        served = settings({"main": {"url": other.url}}, servers={"books": {"url": a.url}}, record=day)
        async with (
            Gateway(served) as gateway,
            connect(gateway.url) as main,
            connect(gateway.url.replace("/mcp", "/books/mcp")) as books,
        ):
            await main.request("resources/read", {"uri": "other://1"}).result()
            for uri in ("book://1", "book://1", "book://2?token=hunter2"):
                await books.request("resources/read", {"uri": uri}).result()
            for arguments in ({"title": "Emma"}, {"password": "hunter2"}):
                await books.request("prompts/get", {"name": "review", "arguments": arguments}).result()
        assert steps_in(day) == [
            {"mount": "", "resource": "other://1"},
            {"mount": "books", "resource": "book://1"},
            {"mount": "books", "resource": "REDACTED", "enabled": False},
            {"mount": "books", "prompt": "review", "arguments": {"title": "Emma"}},
            {"mount": "books", "prompt": "review", "arguments": {"password": "REDACTED"}, "enabled": False},
        ]
        flags = "--scenario", day, "--mount", "books", "--repeats", 2, "--json", "-"
        status, output, _ = await run(ERAGATE, "compare", a.url, b.url, *flags)
    assert status == 1
    assert [bool(step["differences"]) for step in json.loads(output)["steps"]][-2:] == [True, False]
    assert {it.params["uri"] for it in b.received("resources/read")} == {"book://1"}


async def test_an_answer_given_on_the_page_is_recorded(tmp_path):
    day, ask = tmp_path / "day.toml", {"mode": "link"}
    async with (
        ScriptedServer(answers={"tools/call": asks({"who": form()})}) as new,
        Gateway(settings({"new": {"url": new.url}}, record=day, ask=ask)) as gateway,
        connect(gateway.url, capabilities={}) as client,
    ):
        [page] = set(re.findall(r"http://\S+/ask/\w+", str(await client.call("greet").result())))
        await submit(page, f0="Ada")
        await client.call("greet").result()
    assert [step["answers"] for step in steps_in(day)] == [[YES]]
