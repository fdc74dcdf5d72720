"""`eragate stdio` under a host that closes it, kills it, or never reads its log."""

import asyncio
import json
import re
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import ERAGATE, run
from tests.support.scripted import CAPABILITIES, ScriptedServer, text
from tests.support.stdio_host import hosted
from tests.support.waiting import eventually, expecting

SDK_PATIENCE = 2
"""Seconds between the official SDKs' SIGTERM and their SIGKILL."""
LARGE = text("x" * 1_000_000)
TASKS = {**CAPABILITIES, "extensions": {"io.modelcontextprotocol/tasks": {}}}
WORKING = {"taskId": "t1", "status": "working", "pollIntervalMs": 1, "ttlMs": None}
NOTES = ERAGATE, "notes", "--stdio"
CHATTY = "sh", "-c", 'yes "$(printf %0200d 0)" | head -n 10000 >&2; exec "$@"', "sh", *NOTES
STUBBORN = "sh", "-c", 'trap "" TERM; sleep 120 & "$@"; wait', "sh", *NOTES
"""A launcher and a grandchild that heed neither the end of their input nor SIGTERM."""

politely = pytest.mark.parametrize("step", ["close input", signal.SIGTERM])


def gateway(*args, drain_seconds=600):
    return hosted(ERAGATE, "stdio", *args, env={"ERAGATE_LIMITS__DRAIN_SECONDS": str(drain_seconds)})


async def fill_the_pipe(host, server):
    """Gives the first byte of an answer whose rest the gateway cannot write until the host reads on."""
    host.send("tools/call", name="large")
    (await server.next("tools/call")).result(LARGE)
    async with expecting("the answer to begin"):
        return await host.process.stdout.readexactly(1)


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def leave(host, steps):
    for step in steps:
        if step == "close input":
            host.process.stdin.close()
        elif step == "close output":
            host.close_output()
        else:
            host.process.send_signal(step)


@pytest.mark.parametrize(
    "steps",
    [("close input", signal.SIGTERM), (signal.SIGTERM, signal.SIGINT), ("close input", "close output")],
    ids=["as the SDKs do", "two signals", "the host dies"],
)
async def test_a_host_that_leaves_has_its_calls_and_tasks_cancelled(steps):
    async with ScriptedServer(capabilities=TASKS) as server, gateway("--upstream", server.url) as host:
        host.send("tools/call", name="task")
        (await server.next("tools/call")).result(WORKING, resultType="task")
        await server.next("tasks/get")
        host.send("tools/call", name="plain")
        plain = await server.next("tools/call")
        leave(host, steps)
        await plain.cancelled()
        assert (await server.next("tasks/cancel")).params["taskId"] == "t1"
        assert await host.wait() == 0


@politely
async def test_a_host_that_still_reads_gets_its_answers(step):
    async with ScriptedServer() as server, gateway("--upstream", server.url) as host:
        host.send("tools/call", name="slow")
        running = await server.next("tools/call")
        leave(host, [step])
        await asyncio.sleep(0.3)  # Time enough for a gateway that would give up.
        running.result(text("done"))
        assert (await host.hear())["result"] == text("done")
        assert await host.wait() == 0


@politely
async def test_an_answer_that_waits_for_room_in_the_pipe_is_written_whole(step):
    async with ScriptedServer() as server, gateway("--upstream", server.url) as host:
        start = await fill_the_pipe(host, server)
        leave(host, [step])
        await asyncio.sleep(0.5)  # Time enough for a gateway that would give up.
        async with expecting("the output to end"):
            assert json.loads(start + await host.process.stdout.read())["result"] == LARGE
        assert await host.wait() == 0


@politely
async def test_a_host_that_reads_no_more_cannot_hold_up_the_exit(step):
    async with ScriptedServer() as server, gateway("--upstream", server.url, drain_seconds=0.1) as host:
        host.send("tools/call", name="open")
        await server.next("tools/call")
        await fill_the_pipe(host, server)
        leave(host, [step])
        assert await host.wait() == 0


@pytest.mark.parametrize(
    "steps", [("close input", signal.SIGTERM), (signal.SIGKILL,)], ids=["as the SDKs do", "killed"]
)
async def test_a_stubborn_child_and_its_own_children_end_with_the_gateway(steps):
    async with gateway("--", *STUBBORN) as host:
        family = psutil.Process(host.process.pid).children(recursive=True)
        assert len(family) == 3
        leave(host, steps)
        await eventually(lambda: are_gone(family), "the children to end", SDK_PATIENCE)


async def test_a_log_that_nobody_reads_stops_nothing_and_its_losses_are_counted():
    async with gateway("--", *CHATTY) as host:
        for _ in range(500):
            assert "tools" in await host.ask("tools/list")
        async with expecting("the count of dropped lines"):
            while not re.search(rb"Dropped [1-9]\d+ lines", await host.process.stderr.readline()):
                pass


async def test_a_log_that_nobody_reads_does_not_hold_up_the_exit():
    async with gateway("--", *CHATTY) as host:
        host.process.terminate()
        assert await host.wait() == 0


async def test_check_shows_the_last_words_of_a_child_that_starts_in_the_files_folder(tmp_path):
    (tmp_path / "run.sh").write_text('#!/bin/sh -e\necho "no key in $PLACE" >/dev/stderr; exit 3')
    (tmp_path / "run.sh").chmod(0o755)
    settings = '[upstreams.new]\ncommand = ["./run.sh"]\ncwd = "."\nenv = { PLACE = "the vault" }'
    (tmp_path / "eragate.toml").write_text(settings)
    status, output, errors = await run(ERAGATE, "check", "--config", tmp_path / "eragate.toml")
    assert (status, "exited with status 3" in output, "no key in the vault" in errors) == (1, True, True)
