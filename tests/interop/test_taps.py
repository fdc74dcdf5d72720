"""The wire trace and the spans of real gateway processes, between official clients and servers."""

import json
import re
import signal
import stat
import sys
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import psutil
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from yarl import URL

from tests.adapters.legacy.relay_peer import LegacyServer
from tests.support.peers import sdk1_python
from tests.support.processes import ERAGATE, eragate, run, server_process
from tests.support.scripted import ScriptedServer, form, link, text, tool
from tests.support.stdio_host import hosted
from tests.support.waiting import eventually
from tests.support.wire import connect

PEERS = Path(__file__).with_name("peers")
TOKEN = "t0k3n-of-the-client"
TRACE_ID, CLIENT_SPAN = "4bf9" * 8, "00f0" * 4
TRACEPARENT = f"00-{TRACE_ID}-{CLIENT_SPAN}-01"


class Received(NamedTuple):
    service: str
    span: Span

    @property
    def attributes(self):
        return {it.key: it.value.string_value or it.value.int_value for it in self.span.attributes}


@asynccontextmanager
async def otlp_receiver():
    """The variables that send spans here, and the spans of the trace `TRACE_ID` as they arrive."""
    received = []

    async def take(request):
        for group in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            [service] = [
                it.value.string_value for it in group.resource.attributes if it.key == "service.name"
            ]
            spans = [span for scope in group.scope_spans for span in scope.spans]
            received.extend(Received(service, span) for span in spans if span.trace_id.hex() == TRACE_ID)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", take)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    endpoint = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}, received
    finally:
        await runner.cleanup()


def children(received, parent_id):
    found = [it for it in received if it.span.parent_span_id == parent_id]
    return sorted(found, key=lambda it: it.span.start_time_unix_nano)


def crossings(trace, first):
    """From the title `first` on: each message's wire, direction and title."""
    found = []
    for line in trace.splitlines():
        for wire, column in zip(("client", "server"), line.split("│"), strict=False):
            if match := re.match(r"\s*(──▶|◀──) (.*?)  \d\d:\d\d:\d\d\.\d{3}", column):
                found.append(f"{wire} {'>' if '▶' in match[1] else '<'} {match[2]}")
    return found[found.index(first) :]


async def test_an_old_clients_elicitation_is_one_trace_of_spans_and_reads_in_order_in_the_file(tmp_path):
    client = sdk1_python(), PEERS / "sdk1_traced_client.py"
    (file := tmp_path / "trace.txt").touch(0o644)
    async with (
        otlp_receiver() as (env, received),
        server_process(
            sys.executable, PEERS / "sdk2_traced_server.py", env={**env, "OTEL_SERVICE_NAME": "greeter"}
        ) as server,
        eragate("serve", "--upstream", server.url, "--trace", file, env=env) as gateway,
    ):
        status, session_id, errors = await run(*client, gateway.url, TOKEN, TRACEPARENT)
        assert status == 0, errors
        await eventually(
            lambda: sum(it.span.name == "tools/call greet" for it in received) == 5,
            "the spans of the gateway and of the server",
        )

    [call] = children(received, bytes.fromhex(CLIENT_SPAN))
    assert (call.service, call.span.name, call.span.kind) == (
        "eragate",
        "tools/call greet",
        Span.SPAN_KIND_SERVER,
    )
    assert (
        call.attributes.items()
        >= {
            "mcp.method.name": "tools/call",
            "gen_ai.tool.name": "greet",
            "mcp.protocol.version": "2025-11-25",
            "mcp.session.id": (session := sha256(session_id.strip().encode()).hexdigest()[:16]),
        }.items()
    )
    steps = [it for it in children(received, call.span.span_id) if it.span.name != "tools/list"]
    assert [it.span.name for it in steps] == ["tools/call greet", "elicitation/create", "tools/call greet"]
    assert {it.span.kind for it in steps} == {Span.SPAN_KIND_CLIENT}
    for round in steps[::2]:
        assert [it.service for it in children(received, round.span.span_id)] == ["greeter"]
        assert round.attributes["jsonrpc.request.id"].isdigit()
        address = {"server.address": "127.0.0.1", "server.port": URL(server.url).port}
        assert round.attributes.items() >= {"mcp.protocol.version": "2026-07-28", **address}.items()
    question = steps[1].attributes
    assert question["jsonrpc.request.id"] and question["mcp.protocol.version"] == "2025-11-25"
    assert not re.search(f"Hello|Ada|{TOKEN}|{session_id.strip()}", str(received))

    trace = file.read_text()
    assert [it for it in crossings(trace, "client > tools/call greet") if "result" not in it][:7] == [
        "client > tools/call greet",
        "server > tools/list",
        "server > tools/call greet",
        "server < input_required",
        "client < elicitation/create",
        "client > accept",
        "server > tools/call greet",
    ]
    assert re.search(r"│ ◀── result .*after \d+\.\d ms\n.*Hello, Ada.*\n◀── result .*\n *Hello, Ada", trace)
    assert f"== session {session}, call " in trace and 'name = "Ada"' in trace
    assert TOKEN not in trace and session_id.strip() not in trace
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_the_trace_masks_links_and_state_and_cuts_what_is_large_and_a_failure_marks_its_span(tmp_path):
    file, state = tmp_path / "trace.txt", "a-state-that-finishes-the-call"
    async with (
        otlp_receiver() as (env, received),
        ScriptedServer([tool("greet")]) as server,
        eragate("serve", "--upstream", server.url, "--trace", file, "--ask", "link", env=env) as gateway,
        connect(gateway.url, capabilities={"elicitation": {"url": {}}}) as client,
    ):
        reply = client.call("greet", {"text": "x" * 10**6}, headers={"traceparent": TRACEPARENT})
        (await server.next("tools/call")).input_required({"in": link("https://sign.test/one-time")}, state)
        await client.refuse(await reply.next("elicitation/create"), message="no \x1b[2J screen")
        await reply.rest()

        reply = client.call("greet", {"password": "hunter2"})
        (await server.next("tools/call")).input_required({"who": form()}, state)
        [ticket] = re.findall(r"/ask/(\w+)", json.dumps(await reply.result()))

    trace = file.read_text()
    assert not re.search(f"{state}|one-time|hunter2|\x1b|{ticket[:12]}|{ticket[-12:]}", trace)
    assert f"requestState: {len(state)} characters" in trace and "bytes, not shown" in trace
    assert "The client gave no usable answer" in trace
    [call] = children(received, bytes.fromhex(CLIENT_SPAN))
    assert call.span.status.code == Status.STATUS_CODE_ERROR
    assert call.span.status.message == "The client gave no usable answer to elicitation/create"


async def test_stdio_traces_a_session_that_is_relayed_to_an_old_server(tmp_path):
    (script := tmp_path / "old.py").write_text(
        "from mcp.server.fastmcp import FastMCP\n"
        "server = FastMCP('old')\n"
        "server.tool('double')(lambda word: word * 2)\n"
        "server.run()\n"
    )
    file = tmp_path / "trace.txt"
    async with hosted(ERAGATE, "stdio", "--trace", file, "--", sdk1_python(), script) as host:
        await host.ask("tools/call", name="double", arguments={"word": "ha"})
        await eventually(lambda: file.read_text().count("haha") == 2, "the result on both wires")
    assert crossings(file.read_text(), "client > tools/call double") == [
        "client > tools/call double",
        "server > tools/call double",
        "server < result",
        "client < result",
    ]


async def test_a_trace_that_cannot_be_written_stops_the_start(tmp_path):
    status, _, errors = await run(
        ERAGATE, "serve", "--listen", "127.0.0.1:0", "--trace", tmp_path / "no/file"
    )
    assert status == 2 and "--trace: cannot write" in errors


async def test_a_span_to_an_old_server_says_where_it_went_in_which_version_and_under_which_id():
    async with (
        otlp_receiver() as (env, received),
        LegacyServer("2025-06-18") as old,
        eragate("serve", "--upstream", old.url, env=env) as gateway,
        connect(gateway.url) as client,
    ):
        call = client.call("greet", headers={"traceparent": TRACEPARENT})
        (running := await old.next("tools/call")).reply(result=text("Hello"))
        await call.result()
    [sent] = [it.attributes for it in received if it.span.kind == Span.SPAN_KIND_CLIENT]
    assert (
        sent.items()
        >= {
            "jsonrpc.request.id": running.message["id"],
            "mcp.protocol.version": "2025-06-18",
            "network.transport": "tcp",
            "server.address": "127.0.0.1",
            "server.port": old.port,
        }.items()
    )


class Reloading:
    """The settings file of a gateway in front of `server`."""

    def __init__(self, folder, server):
        self.file = folder / "gateway.toml"
        self._upstream = f'upstreams.only.url = "{server.url}"\n'
        self.file.write_text(self._upstream)

    async def trace_to(self, gateway, trace, outcome="Reloaded"):
        self.file.write_text(self._upstream + (f'log.trace = "{trace}"' if trace else ""))
        before = gateway.log.count(outcome)
        gateway.signal(signal.SIGHUP)
        await gateway.logged(outcome, before + 1)


async def test_a_reload_starts_and_stops_the_trace_under_an_open_session_and_a_waiting_call(tmp_path):
    trace, secret_form = tmp_path / "trace.txt", form(word={"type": "string", "format": "password"})
    async with (
        ScriptedServer() as server,
        eragate("serve", "--config", (settings := Reloading(tmp_path, server)).file) as gateway,
        connect(gateway.url) as client,
    ):

        async def ask(name):
            call = client.call(name)
            (await server.next("tools/call")).input_required({"who": secret_form}, "state")
            return call, await call.next("elicitation/create")

        async def finish(call, prompt, words):
            await client.accept(prompt, word="hunter2")
            (await server.next("tools/call")).result(text(words))
            assert (await call.result())["content"] == text(words)["content"]

        early = await ask("early")
        await settings.trace_to(gateway, trace)
        await finish(*early, "first-result")
        await settings.trace_to(gateway, tmp_path / "no/file", "reload is refused")
        late = await ask("late")
        await settings.trace_to(gateway, None)
        await finish(*late, "second-result")
        await finish(*await ask("untraced"), "third-result")
    written = trace.read_text()
    assert (written.count("first-result"), written.count("tools/call late")) == (2, 2)
    assert not re.search("hunter2|second-result|untraced", written)
    assert "restart" not in gateway.log


async def test_a_reload_moves_the_trace_of_a_relayed_session_and_a_running_call_goes_on(tmp_path):
    files = None, tmp_path / "first.txt", tmp_path / "second.txt", None
    async with (
        LegacyServer() as old,
        eragate("serve", "--config", (settings := Reloading(tmp_path, old)).file) as gateway,
        connect(gateway.url) as client,
    ):
        for number, following in enumerate(files[1:]):
            call = client.call(f"tool-{number}")
            running = await old.next("tools/call")
            await settings.trace_to(gateway, following)
            running.reply(result=text("Done"))
            await call.result()
        await eventually(
            lambda: not {it.path for it in psutil.Process(gateway.pid).open_files()} & set(map(str, files)),
            "the files to be closed",
        )
    for number in (1, 2):
        assert re.findall(r"tools/call (\S+)|Done", files[number].read_text()) == [f"tool-{number}"] * 2
