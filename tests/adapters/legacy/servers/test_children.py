import os
import signal
import sys

import pytest

from adapters.legacy.app.server import refuse_held_sessions
from gateway.app.gateway import Gateway
from gateway.app.several_processes import check_sharing
from gateway.settings.models import CannotRun
from tests.adapters.legacy.relay_peer import settings
from tests.support import wire
from tests.support.processes import ERAGATE, run
from tests.support.scripted import ScriptedServer, tool
from tests.support.waiting import eventually

ANY_ROOT = {"allow": ["file:///"]}


async def pid_of(client):
    return (await client.call("state").result())["pid"]


async def test_each_session_has_a_child_that_asks_its_own_client_and_ends_with_it(runs):
    async with Gateway(settings(runs.upstream())) as gateway:
        assert not runs.started()
        async with wire.connect(gateway.url) as one, wire.connect(gateway.url) as other:
            calls = {each: each.call("ask", {"method": "elicitation/create"}, id=1) for each in (one, other)}
            for client, call in calls.items():
                prompt = await call.next("elicitation/create")
                assert prompt["params"]["message"] == str(await pid_of(client))
                await client.accept(prompt, name=client.session_id)
            for client, call in calls.items():
                assert (await call.result())["answer"]["content"] == {"name": client.session_id}
            kept = {await pid_of(other)}
            await one.delete()
            await eventually(lambda: runs.alive() == kept, "the first child to stop")


async def test_progress_goes_to_the_call_that_gave_its_token(runs):
    async with Gateway(settings(runs.upstream())) as gateway, wire.connect(gateway.url) as client:
        calls = {token: client.call("hold", meta={"progressToken": token}) for token in ("a", 2)}
        for call in calls.values():
            await call.next("notifications/progress")
        assert await client.call("release").result() == {}
        for token, call in calls.items():
            assert (await call.next())["params"] == {"progressToken": token, "progress": 1}
            assert await call.result() == {}


@pytest.mark.parametrize("way", ["stream", "call", "stream after a call that takes only JSON"])
async def test_a_question_from_before_any_stream_is_kept_for_the_first_one(runs, way):
    upstream = runs.upstream(env={"EAGER": "1"})
    async with Gateway(settings(upstream, roots=ANY_ROOT)) as gateway, wire.connect(gateway.url) as client:
        if "JSON" in way:
            await client.request("ping", headers={"Accept": "application/json"}).result()
        reply = client.request("ping") if way == "call" else client.get()
        await client.roots(await reply.next("roots/list"), "file:///work")
        heard = (await client.call("state").result())["heard"]
        assert {"jsonrpc": "2.0", "id": 0, "result": {"roots": [{"uri": "file:///work"}]}} in heard


async def test_a_child_that_dies_ends_its_own_session_and_no_other(runs, caplog):
    caplog.set_level("INFO", "eragate")
    async with (
        Gateway(settings(runs.upstream())) as gateway,
        wire.connect(gateway.url) as calling,
        wire.connect(gateway.url) as listening,
        wire.connect(gateway.url) as bystander,
    ):
        failure = await calling.call("exit").error()
        assert "exited with status 3; the outcome is unknown" in failure["message"]
        stream = await listening.get()
        os.kill(await pid_of(listening), signal.SIGKILL)
        assert await stream.rest() == []
        statuses = [(await each.request("ping")).status for each in (calling, listening, bystander)]
        assert statuses == [404, 404, 200]
        assert caplog.text.count("A legacy session has ended") == 2
        await calling.initialize()
        assert await pid_of(calling) in runs.alive()


async def test_an_answer_past_the_size_limit_fails_its_call_alone(runs):
    limits = {"message_bytes": 10_000}
    async with (
        Gateway(settings(runs.upstream(), limits=limits)) as gateway,
        wire.connect(gateway.url) as client,
    ):
        assert "limits.message_bytes" in (await client.call("flood").error())["message"]
        assert await client.request("ping").result() == {}


async def test_a_session_past_the_limit_is_refused_until_another_ends(runs):
    async with (
        Gateway(settings(runs.upstream(), limits={"children": 1})) as gateway,
        wire.connect(gateway.url) as first,
        wire.Client(gateway.url) as second,
    ):
        refused = await second.request("initialize", {"protocolVersion": "2025-11-25"}).error()
        assert "limits.children (1)" in refused["message"]
        await first.delete()
        await second.initialize()
        assert runs.alive() == {await pid_of(second)}


@pytest.mark.parametrize(("habit", "children"), [("lock", 9), ("refuse", 1)])
async def test_a_child_that_its_client_left_behind_gives_way_to_that_client_alone(runs, habit, children):
    keys = settings(runs.upstream(command=runs.command(habit)), limits={"children": children})

    async def is_refused(name, token=None):
        hello = {"protocolVersion": "2025-11-25", "clientInfo": {"name": name}}
        async with wire.Client(gateway.url, headers={"Authorization": token}) as other:
            return "error" in await other.request("initialize", hello).next()

    async with Gateway(keys) as gateway, wire.connect(gateway.url, name="editor") as before:
        assert await is_refused("shell")
        assert await is_refused("editor", "Bearer another")
        async with wire.connect(gateway.url, name="editor") as after:
            assert runs.alive() == {await pid_of(after)}
            assert (await before.request("ping")).status == 404
            await after.get()
            assert await is_refused("editor")
            assert await after.request("ping").result() == {}


async def test_an_unused_child_is_stopped_but_not_one_whose_client_listens(runs, steady_clock):
    async with (
        Gateway(settings(runs.upstream(), limits={"child_idle_seconds": 20})) as gateway,
        wire.connect(gateway.url) as listening,
    ):
        await listening.get()
        kept = {await pid_of(listening)}
        async with wire.connect(gateway.url) as idle:
            await pid_of(idle)
            steady_clock.skip(20)
            await eventually(lambda: runs.alive() == kept, "the unused child to stop")
            assert [(await each.request("ping")).status for each in (idle, listening)] == [404, 200]


async def test_a_session_keeps_its_child_when_a_reload_changes_the_command(runs):
    async with (
        Gateway(settings(runs.upstream(env={"MARK": "before"}))) as gateway,
        wire.connect(gateway.url) as early,
    ):
        for mark in ("between", "after"):
            await gateway.reload(settings(runs.upstream(env={"MARK": mark})))
        async with wire.connect(gateway.url) as late:
            assert [(await it.call("state").result())["mark"] for it in (early, late)] == ["before", "after"]


async def test_rules_and_mirrored_reads_apply_to_a_child(runs):
    async with ScriptedServer(answers={"tools/list": {"tools": [tool("new")]}}) as new:
        upstreams = runs.upstream() | {"new": {"url": new.url, "era": "modern", "weight": 0}}
        routing = {"shadow": {"upstream": "new"}, "rules": [{"client": "canary", "upstream": "new"}]}
        async with Gateway(settings(upstreams, **routing)) as gateway, wire.connect(gateway.url) as client:
            assert await client.request("tools/list").result() == {"tools": []}
            await eventually(lambda: new.received("tools/list"), "the mirrored read")
            assert len(runs.started()) == 1
            for _ in range(2):
                async with wire.connect(gateway.url, name="canary") as canary:
                    assert len((await canary.request("tools/list").result())["tools"]) == 1
            await eventually(lambda: len(runs.alive()) == 1, "the child that listed for the canaries to end")


async def test_a_stored_session_whose_child_went_with_a_restart_gets_404(runs, tmp_path):
    stored = settings(runs.upstream(), store=str(tmp_path / "sessions.db"))
    async with wire.Client("") as client:
        async with Gateway(stored) as gateway:
            client.url = gateway.url
            await client.initialize()
        assert not runs.alive()
        async with Gateway(stored) as gateway:
            client.url = gateway.url
            assert (await client.request("ping")).status == 404


@pytest.mark.parametrize("sharing", [{"workers": 2, "store": "s.db"}, {"store": "redis://127.0.0.1:1"}])
async def test_several_processes_are_refused_a_legacy_command(runs, sharing):
    with pytest.raises(CannotRun, match=r"upstreams\.old: .* lives in one process"):
        check_sharing(settings(runs.upstream(shared_state=True), **sharing))
    with pytest.raises(CannotRun, match=r"upstreams\.old: .* lives in one process"):
        await refuse_held_sessions(settings(runs.upstream(shared_state=True, era="auto"), **sharing))
    modern = runs.upstream(shared_state=True, era="auto", command=runs.command("answer"))
    await refuse_held_sessions(settings(modern, **sharing))


async def test_check_names_the_era_of_a_command_that_exits_on_the_probe(runs):
    status, output, _ = await run(ERAGATE, "check", "--verbose", "--", *runs.command("exit"))
    assert (status, "era: legacy, up to 2025-11-25" in output) == (0, True)


async def test_check_says_that_a_silent_command_may_not_speak_stdio():
    hasty = "import gateway.cli.check as it; it.START_SECONDS = 0.1; "
    hasty += "from gateway.cli.check import command; command()"
    status, output, _ = await run(sys.executable, "-c", hasty, "--", "sh", "-c", "cat >/dev/null; :")
    assert (status, "may not speak stdio" in output) == (1, True)


async def test_check_shows_the_last_words_of_a_command_that_has_no_era():
    status, output, errors = await run(ERAGATE, "check", "--", sys.executable, "-c", "exit('No key')")
    assert (status, "exited with status 1" in output, "No key" in errors) == (1, True, True)
