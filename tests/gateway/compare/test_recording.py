"""Calls to a server on a real socket, recorded and then compared."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest
from filelock import FileLock

from gateway.compare.arm import Arm, ArmTarget
from gateway.compare.recording import CALL_BYTES, Recorder, Recording
from gateway.compare.recording_file import (
    FILE_BYTES,
    STEPS,
    STEPS_A_KIND,
    AnsweredQuestion,
    RecordedCall,
    as_step,
)
from gateway.compare.scenario import Step, read_scenario
from gateway.compare.study import study
from gateway.front.tapped import TappedClient, TappedServer
from gateway.protocol.envelope import envelope
from gateway.protocol.jsonrpc import encode, fields
from gateway.settings.models import CannotRun, Limits, UpstreamSettings
from gateway.telemetry.redaction import LIST_BYTES, ToolTraits
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller, Request, ignore
from tests.support.peers import ROOT
from tests.support.scripted import ROOTS, ScriptedServer, form, sampling, text, tool
from tests.support.upstreams import open_server
from tests.support.waiting import eventually

READ_ONLY = {"annotations": {"readOnlyHint": True}}
TOOLS = [tool("find", code={"type": "string", "format": "password"}) | READ_ONLY, tool("order")]
ANONYMOUS = Caller()
CLIENT = Client("test", "1", "modern", "2026-07-28", "http")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "day.toml"


@asynccontextmanager
async def recording(file):
    recorder = Recording(file)
    recorder.add_tools("", fields(tools=TOOLS))
    try:
        yield recorder
    finally:
        await recorder.close()


def call(recorder, name="find", questions=(), mount="", **arguments):
    answered = tuple(
        AnsweredQuestion(method, encode(asked), encode(answer)) for method, asked, answer in questions
    )
    recorder.add_call(RecordedCall(mount, "tools/call", name, encode(arguments), answered), ("own-token-1",))


def interviewing():
    def interview(exchange):
        state = exchange.params.get("requestState")
        if exchange.params["name"] == "order" or state == "state-2":
            return exchange.result(text("done"))
        if state is None:
            return exchange.input_required({"r": ROOTS, "f": form(), "g": form()}, "state-1")
        return exchange.input_required({"s": sampling()}, "state-2")

    lacking = dict.fromkeys(["prompts/list", "resources/list", "resources/templates/list"], unknown)
    return ScriptedServer(TOOLS, answers={**lacking, "tools/call": interview})


def unknown(exchange):
    exchange.error(-32601)


@asynccontextmanager
async def through_the_seam(file, server):
    recorder = Recorder(file)
    upstream = open_server(UpstreamSettings(url=server.url), Limits(), verified=False)
    recorded = TappedClient(TappedServer(upstream, server.url), [recorder], CLIENT)

    async def send(method="tools/call", caller=ANONYMOUS, **params):
        meta = envelope({}) | fields(traceparent="in-meta")
        response = await recorded.send(Request(method, fields(**params), meta, caller, {}), ignore)
        assert response.result is not None

    try:
        yield send
    finally:
        await upstream.close()
        await recorder.close()


def first_answers(name):
    return {
        "g": {"action": "decline"},
        "f": {"action": "accept", "content": {"name": name}},
        "r": {"roots": [{"uri": f"file:///{name}"}]},
    }


async def test_the_rounds_of_interleaved_calls_are_joined_and_replayed_as_they_were(file):
    sample = {"s": {"role": "assistant", "content": {"type": "text", "text": "Hi"}, "model": "m"}}
    rounds = [
        lambda _: {},
        lambda name: {"requestState": "state-1", "inputResponses": first_answers(name)},
        lambda _: {"requestState": "state-2", "inputResponses": sample},
    ]
    async with interviewing() as server, through_the_seam(file, server) as send:
        await send("tools/list")
        for retry in rounds:
            for name in ("ada", "bo"):
                await send(caller=Caller(session=name), name="find", arguments={"q": None}, **retry(name))
        await send(name="order", arguments={"n": 1})
    written = file.read_text()
    assert ("state-" in written, "in-meta" in written, "may write" in written) == (False, False, True)

    async with (
        interviewing() as server,
        Arm("A", ArmTarget("A", server.url), None, 30) as a,
        Arm("B", ArmTarget("B", server.url), None, 30) as b,
    ):
        findings = await study(a, b, read_scenario(file), (), 2, lambda *_: None)
    assert findings.verdict == "Same behaviour in 3 steps; 1 of 2 tools tried"
    replayed = [it.params for it in server.received("tools/call")]
    assert all((it["name"], it["arguments"]) == ("find", {"q": None}) for it in replayed)
    assert [replayed[at]["inputResponses"] for at in (1, -2)] == [first_answers("ada"), first_answers("bo")]
    assert replayed[2]["inputResponses"]["s"]["content"]["text"] == "Hi"


async def test_a_call_that_is_unfinished_or_began_elsewhere_is_served_but_not_recorded(file):
    async with interviewing() as server, through_the_seam(file, server) as send:
        await send(name="find", arguments={"q": 1})
        await send(name="find", arguments={"q": 2}, requestState="state-2")
        await send(name="order", arguments={"q": 3}, requestState=7)
        await send(name="order", arguments=["no", "object"])
    assert read_scenario(file).steps == ()


@pytest.mark.parametrize(
    "arguments",
    [
        {"password": "hunter2"},
        {"apiKey": "hunter2"},
        {"code": "hunter2"},
        {"pin": 2222},
        {"db": {"ACCESS_TOKEN": ["hunter2"]}},
        {"headers": [{"name": "X-Api-Key", "value": "hunter2"}]},
        {"url": "postgres://me:hunter2@db/shop"},
        {"url": "https://shop.example/?access_token=hunter2"},
        {"command": "login --password hunter2"},
        {"body": '{"client_secret": "hunter2"}'},
        {"note": "use ghp_" + "hunter2" * 5},
        {"note": "I sent own-token-1"},
        {"note": "see eyJhbGciOiJub25lIn0.hunter2hunter2."},
    ],
)
async def test_an_argument_like_a_credential_is_left_out_and_its_step_is_off(file, arguments):
    async with recording(file) as recorder:
        call(recorder, q="kept", **arguments)
    [step] = read_scenario(file).steps
    assert (step.enabled, step.arguments["q"]) == (False, "kept")
    assert not any(secret in file.read_text() for secret in ("hunter2", "2222", "own-token"))


@pytest.mark.parametrize("pages", [[], [[tool("find")], [tool("find"), tool("x" * LIST_BYTES)]]])
async def test_no_value_is_written_before_its_schema_is_known(file, pages):
    recorder = Recording(file)
    for tools in pages:
        recorder.add_tools("", fields(tools=tools))
    call(recorder, code="hunter2", digits=2222)
    await recorder.close()
    [step] = read_scenario(file).steps
    assert (step.enabled, step.arguments) == (False, {"code": "REDACTED", "digits": "REDACTED"})
    assert "had not seen the tool listed" in file.read_text()


async def test_a_call_is_recorded_whole_once_its_tool_has_been_listed(file):
    recorder = Recording(file)
    call(recorder, q="kept")
    await eventually(lambda: "REDACTED" in file.read_text(), "the first step")
    recorder.add_tools("", fields(tools=TOOLS))
    call(recorder, q="kept")
    await recorder.close()
    assert read_scenario(file).steps[-1] == Step(mount="", tool="find", arguments={"q": "kept"})


PASSWORD = {"type": "string", "format": "password"}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"properties": {"b": {"items": PASSWORD}}}}},
        {"properties": {"a": {"oneOf": [{"$ref": "#/$defs/A"}]}}, "$defs": {"A": {"writeOnly": True}}},
        {"allOf": [{"properties": {"a": PASSWORD}}]},
        {"additionalProperties": PASSWORD},
        {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": PASSWORD, "next": {"$ref": "#"}}}}},
    ],
)
async def test_a_password_is_found_wherever_the_schema_marks_it(file, schema):
    async with recording(file) as recorder:
        recorder.add_tools("", fields(tools=[{"name": "find", "inputSchema": schema}]))
        call(recorder, a={"b": ["hunter2"]})
    assert read_scenario(file).steps[0].arguments == {"a": "REDACTED"}


async def test_ordinary_arguments_are_not_taken_for_credentials(file):
    arguments = {"max_tokens": 5, "token_limit": 9, "author": "Ada", "key": "a", "q": "Basic password rules"}
    async with recording(file) as recorder:
        call(recorder, **arguments)
    assert read_scenario(file).steps == (Step(mount="", tool="find", arguments=arguments),)


@pytest.mark.parametrize(
    ("question", "name"),
    [
        (form(passphrase={"type": "string"}), "passphrase"),
        (form("Enter your API key", value={"type": "string"}), "value"),
        (form(value={"type": "string", "title": "Password"}), "value"),
    ],
)
async def test_a_credential_typed_into_a_form_is_left_out(file, question, name):
    answer = fields(action="accept", content={name: "hunter2", "sure": True})
    async with recording(file) as recorder:
        call(recorder, questions=[(question["method"], fields(**question["params"]), answer)])
    [step] = read_scenario(file).steps
    assert (step.enabled, step.answers[0].content) == (False, {name: "REDACTED", "sure": True})


async def test_only_the_server_that_marks_a_tool_read_only_switches_its_step_on(file):
    async with recording(file) as recorder:
        call(recorder, q=1)
        recorder.add_tools("other", fields(tools=[tool("find")]))
        call(recorder, mount="other", q=2)
        call(recorder, "order")
    assert [step.enabled for step in read_scenario(file).steps] == [True, "if read-only", "if read-only"]


async def test_a_recording_is_continued_with_its_edits_and_without_duplicates(file):
    async with recording(file) as recorder:
        call(recorder, "order", a=1, b=2.5)
        call(recorder, "order", b=2.5, a=1)
    edited = file.read_text().replace('enabled = "if read-only"\n', "# Harmless.\n").rstrip()
    file.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    file.chmod(0o644)
    before = file.read_bytes()
    async with recording(file) as recorder:
        call(recorder, "order", b=2.5, a=1)
        call(recorder, q=1)
    assert file.read_bytes().startswith(before)
    assert [(it.tool, it.enabled) for it in read_scenario(file).steps] == [("order", True), ("find", True)]
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", ["listen = 8080", "steps = [{ tool = 't' }]", "[[steps"])
def test_a_file_that_cannot_take_steps_is_refused_and_left_alone(file, content):
    file.write_text(content)
    with pytest.raises(CannotRun, match=r"Cannot record to .*day\.toml: it is not a recording"):
        Recording(file)
    assert file.read_text() == content


def test_a_place_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"pipe": "not a regular file", "no/day.toml": "no folder"}.items():
        with pytest.raises(CannotRun, match=cause):
            Recording(tmp_path / name)


async def test_many_resources_leave_room_for_prompts_and_for_other_mounts(file):
    for batch in range(2):
        async with recording(file) as recorder:
            for mount in ("a", "b"):
                for number in range(100):
                    recorder.add_call(RecordedCall(mount, "resources/read", f"x:{batch}/{number}", b"{}"), ())
                recorder.add_call(RecordedCall(mount, "prompts/get", "review", b"{}"), ())
    assert [(step.mount, step.prompt) for step in read_scenario(file).steps] == [
        (mount, prompt) for mount in "ab" for prompt in [*[None] * STEPS_A_KIND, "review"]
    ]


async def test_a_busy_tool_and_a_large_call_leave_room_for_the_rest(file):
    for batch in range(2):
        async with recording(file) as recorder:
            for number in range(1000):
                call(recorder, q=[batch, number])
            call(recorder, "large", q="x" * CALL_BYTES)
            call(recorder, "order")
    assert [step.tool for step in read_scenario(file).steps] == ["find"] * STEPS_A_KIND + ["order"]


@pytest.mark.parametrize(
    "filling",
    ['[[steps]]\ntool = "t"\n' * (STEPS - 1), "lists = true\n#" + "x" * (FILE_BYTES - 150)],
    ids="sb",
)
async def test_a_full_recording_says_so_and_stops_growing(file, filling, caplog):
    file.write_text(filling)
    async with recording(file) as recorder:
        for number in range(10):
            call(recorder, q=number)
    assert len(filling) < file.stat().st_size <= FILE_BYTES
    assert len(read_scenario(file).steps) <= STEPS
    assert caplog.text.count("is full") == 1


async def test_calls_go_on_while_the_file_is_locked(file):
    async with interviewing() as server, through_the_seam(file, server) as send:
        with FileLock(file.with_name(".day.toml.lock")):
            await send(name="order")
            assert read_scenario(file).steps == ()
    assert len(read_scenario(file).steps) == 1


async def test_a_file_spoilt_meanwhile_is_kept_and_reported(file, caplog):
    async with recording(file) as recorder:
        file.write_text("[[half an edit")
        call(recorder)
    assert (file.read_text(), "not being recorded" in caplog.text) == ("[[half an edit", True)


WORKER = """
import pathlib, sys
from gateway.compare.recording_file import RecordingFile
from gateway.compare.scenario import Step
file = RecordingFile(pathlib.Path(sys.argv[1]))
for number in range(100):
    file.add([(Step(tool=f"{name}-{number}"), ["A call."]) for name in (sys.argv[2], "shared")])
    print(number, flush=True)
"""


async def test_workers_share_a_file_and_a_killed_one_loses_nothing_that_it_wrote(file):
    workers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", WORKER, file, name, stdout=asyncio.subprocess.PIPE, cwd=ROOT
        )
        for name in "ab"
    ]
    await workers[0].stdout.readuntil(b"\n20\n")
    workers[0].kill()
    for worker in workers:
        await worker.communicate()
    tools = [step.tool for step in read_scenario(file).steps]
    written = {"a": 21, "b": 100, "shared": 100}
    assert {f"{name}-{number}" for name, count in written.items() for number in range(count)} <= set(tools)
    assert len(tools) == len(set(tools))


def test_a_callers_token_of_six_characters_is_removed_as_any_secret_is():
    call = RecordedCall("", "tools/call", "echo", b'{"text": "mine is s3cr3t"}')
    step, _ = as_step(call, ToolTraits(True, frozenset()), ("s3cr3t",))
    assert step.arguments == {"text": "REDACTED"}
