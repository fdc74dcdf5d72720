"""How a child starts and ends, on the event loop that the commands use."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import uvloop

from gateway.protocol.jsonrpc import Response
from gateway.settings.models import Limits, UpstreamSettings
from gateway.upstream.child import Command
from gateway.upstream.seam import NotSent, OutcomeUnknown, UpstreamFault
from gateway.upstream.stdio import StdioUpstream
from tests.gateway.upstream.calls import plain, start
from tests.support.upstreams import open_server
from tests.support.waiting import expecting

PUPPET = (sys.executable, "-S", str(Path(__file__).with_name("puppet.py")))


@asynccontextmanager
async def opened(*command, **settings):
    upstream = open_server(UpstreamSettings(command=command, **settings), Limits(), False)
    try:
        async with expecting("every call to end"):
            yield upstream
    finally:
        await upstream.close()


def ask(*command, tell=(), **settings):
    async def ask():
        async with opened(*command, **settings) as upstream:
            return plain((await start(upstream, "answer", {"tell": list(tell)})).result)

    return uvloop.run(ask())


@pytest.fixture
def script(tmp_path):
    def script(text):
        (tmp_path / "run.sh").write_text(f"#!/bin/sh -e\n{text}\n")
        (tmp_path / "run.sh").chmod(0o755)
        return str(tmp_path / "run.sh")

    return script


def test_env_is_added_and_may_hand_over_what_is_withheld(monkeypatch):
    for name in ("KEPT", "CHANGED", "TOKEN"):
        monkeypatch.setenv(name, "inherited")
    given = {"CHANGED": "given", "TOKEN": "given", "ERAGATE_STORE": "given"}
    environment = ask(*PUPPET, tell=["environment"], env=given, token_env="TOKEN")["environment"]
    assert environment.items() >= {"KEPT": "inherited", **given}.items()


def test_a_program_is_found_from_cwd_or_on_the_childs_own_path(script, tmp_path):
    script('export HERE="$PWD"; exec "$@"')
    assert ask("./run.sh", *PUPPET, tell=["environment"], cwd=tmp_path)["environment"]["HERE"] == str(
        tmp_path
    )
    assert (
        ask("run.sh", *PUPPET, tell=["environment"], env={"PATH": str(tmp_path)})["environment"]["HERE"]
        == os.getcwd()
    )


@pytest.mark.parametrize(
    ("program", "cwd", "words"),
    [
        ("./run.sh", None, "working folder, {here}; set cwd"),
        ("./run.sh", "/", "from its cwd, /"),
        ("no-such-program", None, "on PATH"),
        ("sh", "{here}/absent", "its cwd, {here}/absent, is not a folder"),
    ],
)
def test_a_failed_start_says_where_it_looked(program, cwd, words):
    here = os.getcwd()
    with pytest.raises(NotSent) as raised:
        ask(program, cwd=cwd and cwd.format(here=here))
    assert words.format(here=here) in str(raised.value)


@pytest.mark.parametrize("program", ["{folder}/run.sh", "./run.sh", "run.sh"])
def test_a_missing_interpreter_is_not_called_a_missing_program(tmp_path, program):
    (tmp_path / "run.sh").write_text(f"#!{tmp_path}/absent\n")
    (tmp_path / "run.sh").chmod(0o700)
    with pytest.raises(NotSent, match="see its #! line"):
        ask(program.format(folder=tmp_path), cwd=tmp_path, env={"PATH": str(tmp_path)})


def test_a_wrapper_script_can_open_its_streams_by_name(script, caplog):
    caplog.set_level(logging.INFO, "eragate")
    assert ask(script('echo starting >/dev/stderr; exec "$@" </dev/stdin >/dev/stdout'), *PUPPET)
    assert "server: starting" in caplog.text


def test_last_words_go_to_the_log_and_not_to_the_client(script, caplog):
    with pytest.raises(UpstreamFault, match="exited with status 3") as raised:
        ask(script(r"printf 'no key\033[2J in /etc/vault' >&2; exit 3"))
    assert "Its last words:\nno key [2J in /etc/vault" in caplog.text
    assert "vault" not in raised.value.as_error().message


async def test_the_warning_of_an_end_names_the_mount(caplog):
    upstream = StdioUpstream(Command(("sh", "-c", "exit 3"), mount="git"), Limits(), shared=True)
    with pytest.raises(UpstreamFault):
        await start(upstream, "answer")
    await upstream.close()
    assert "Mount git: The server's process exited with status 3" in caplog.text


def test_calls_around_a_kill_are_answered_or_get_a_fault_of_the_seam():
    """A call begins on every turn of the loop, so that some find a broken pipe that is not yet reported."""

    async def kill_under_load():
        outcomes = []
        async with opened(*PUPPET) as upstream:
            for _ in range(8):
                os.kill(plain((await start(upstream, "answer")).result)["pid"], signal.SIGKILL)
                calls = []
                for _ in range(300):
                    calls.append(start(upstream, "answer"))
                    await asyncio.sleep(0)
                outcomes += await asyncio.gather(*calls, return_exceptions=True)
        return outcomes

    assert {type(each) for each in uvloop.run(kill_under_load())} <= {Response, NotSent, OutcomeUnknown}
