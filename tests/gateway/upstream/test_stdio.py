import asyncio
import json
import logging
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from gateway.backoff import Backoff
from gateway.protocol.envelope import ACKNOWLEDGED, LISTEN, LOG_LEVEL, SUBSCRIPTION_ID
from gateway.settings.models import Auth, Limits
from gateway.upstream import child, stdio
from gateway.upstream.child import Command, LineSplitter
from gateway.upstream.seam import NotSent, OutcomeUnknown, ignore
from gateway.upstream.stack import Stack
from gateway.upstream.stdio import StdioUpstream
from tests.gateway.upstream.calls import ANYONE, META, Heard, plain, request, start, until
from tests.support.waiting import PATIENCE, expecting

PUPPET = (sys.executable, "-S", str(Path(__file__).with_name("puppet.py")))
PROGRESS = {"method": "notifications/progress", "params": {"progressToken": "$id", "progress": 1}}
LOG = {"method": "notifications/message", "params": {"level": "info", "data": "hello"}}


@pytest.fixture
def launch(closers):
    def launch(command=PUPPET, shared=True, env=None, cwd=None, **limits):
        upstream = StdioUpstream(Command(command, env or {}, cwd), Limits(**limits), shared)
        closers.push_async_callback(upstream.close)
        return upstream

    return launch


async def answer(upstream, **params):
    return plain((await start(upstream, "answer", params)).result)


async def received(upstream, method):
    messages = (await answer(upstream, tell=["received"]))["received"]
    return [message for message in messages if message["method"] == method]


def on_listen(method, id="$id", **params):
    return {"method": method, "params": {**params, "_meta": {SUBSCRIPTION_ID: id}}}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_one_child_serves_all_even_if_the_request_that_started_it_is_cancelled(launch):
    upstream = launch()
    first = start(upstream, "answer")
    await asyncio.sleep(0)
    first.cancel()
    results = await asyncio.gather(*(answer(upstream, echo=n, tell=["echo"]) for n in range(100)))
    assert [result["echo"] for result in results] == list(range(100))
    assert len({result["pid"] for result in results}) == 1


async def test_equal_progress_tokens_and_answers_out_of_order_find_their_own_calls(launch):
    upstream, heard = launch(), [Heard(), Heard()]
    options = {"meta": {"progressToken": "t"}}
    calls = [start(upstream, "hold", {"stdout": [PROGRESS]}, notify=each.notify, **options) for each in heard]
    await heard[1].reaches(1)
    ids = [message["id"] for message in await received(upstream, "hold")]
    await answer(upstream, stdout=[{"id": ids[n], "result": {"n": n}} for n in (1, 0)])
    assert [plain((await call).result) for call in calls] == [{"n": 0}, {"n": 1}]
    assert heard == [[("notifications/progress", {"progressToken": "t", "progress": 1})]] * 2


async def test_large_lines_and_line_breaks_in_payloads_cross(launch):
    upstream = launch()
    echoes = await asyncio.gather(*(answer(upstream, echo=c * 5_000_000, tell=["echo"]) for c in "ab"))
    assert [len(result["echo"]) for result in echoes] == [5_000_000] * 2
    spread = request("answer", {"tell": ["echo"]})
    spread.params["echo"] = Raw(b"[\r\n1\n]")
    assert plain((await upstream.send(spread, ignore)).result)["echo"] == [1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"id": "$id", "result": {"text": "x" * 200_000, "id": 999}}, "limits.message_bytes"),
        ({"result": {"id": 999, "text": "x" * 200_000}, "id": "$id"}, "limits.message_bytes"),
        ('{"jsonrpc":"2.0","id":"$id","result":{"n":NaN}}', "not valid JSON-RPC"),
    ],
)
async def test_an_unreadable_response_fails_its_own_call_only(launch, line, words):
    upstream = launch(message_bytes=100_000)
    before = await answer(upstream)
    with pytest.raises(OutcomeUnknown, match=words):
        await start(upstream, "hold", {"stdout": [line]})
    assert await answer(upstream) == before


async def test_noise_is_survived_and_stderr_goes_to_the_log(launch, caplog):
    caplog.set_level(logging.INFO, "eragate")
    noise = ["Server starting...", "", "42", '{"secret": 1}', {"id": "$id", "method": "ping"}]
    assert await answer(launch(), stdout=noise, stderr=["x" * 1_000_000, "warming up"])
    await until(lambda: "server: warming up" in caplog.text)
    assert "server: Server starting..." in caplog.text
    assert "secret" not in caplog.text


RESULT = '{"jsonrpc":"2.0","id":"$id","result":{"text":"private"}}'


@pytest.mark.parametrize(
    "line",
    [
        "Downloading... " + RESULT,
        "\r 10%\r100%\x1b[2K" + RESULT,
        "[1/2] {'step': 1} " + RESULT,
        '{"id": 7, "level": "info"}' + RESULT,
        '{"jsonrpc":"2.0","method":"notifications/cut' + RESULT,
        RESULT + " done",
        "ok " + RESULT + " done",
        json.dumps({"jsonrpc": "2.0", **LOG}) + RESULT,
        f"[{RESULT}]",
    ],
)
async def test_stray_output_on_the_line_of_an_answer_costs_nothing(launch, caplog, line):
    caplog.set_level(logging.INFO, "eragate")
    response = await start(launch(server_seconds=PATIENCE), "hold", {"stdout": [line]})
    assert plain(response.result) == {"text": "private"}
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ["Downloading... " + RESULT.replace("private", "private" * 1000)],
        [RESULT[:-10] + "Downloading...", 'private"}}'],
        ['{"result":{"text":"Downloading...', "50%", 'private"},"jsonrpc":"2.0","id":"$id"}'],
    ],
    ids=["too large", "torn", "torn, with the id last"],
)
async def test_an_answer_that_cannot_be_saved_fails_at_once_and_is_not_logged(launch, caplog, lines):
    caplog.set_level(logging.INFO, "eragate")
    upstream = launch(message_bytes=2000, server_seconds=PATIENCE)
    with pytest.raises(OutcomeUnknown, match="The server's message"):
        await start(upstream, "hold", {"stdout": lines})
    await answer(upstream)
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ['{"id":"$id","event":"begun"}'],
        ['{"jsonrpc":"2.0","id":0,"result":{"rows":[Downloading...', '{"id":"$id","name":"a"}]}}'],
        ['{"method":"ping","params":{"text":"Downloading...', 'a"},"jsonrpc":"2.0","id":"$id"}'],
    ],
    ids=["a log line", "a row of a torn result", "a torn request"],
)
async def test_an_id_that_is_not_a_responses_fails_no_call(launch, lines):
    assert await answer(launch(), stdout=lines)


async def test_a_flood_of_broken_json_is_one_warning(launch, caplog):
    await answer(launch(), stdout=['{"broken'] * 1000)
    assert len(caplog.records) == 1


async def test_cancellation_and_silence_are_told_to_the_child(launch, steady_clock):
    upstream, heard = launch(server_seconds=15), Heard()
    call = start(upstream, "hold", {"stdout": [PROGRESS]}, meta={"progressToken": 1}, notify=heard.notify)
    await heard.reaches(1)
    call.cancel()
    silent = start(upstream, "hold")
    await answer(upstream)
    steady_clock.skip(15)
    with pytest.raises(OutcomeUnknown, match=r"limits\.server_seconds"):
        await silent
    cancelled = [each["params"]["requestId"] for each in await received(upstream, "notifications/cancelled")]
    assert cancelled == [message["id"] for message in await received(upstream, "hold")]


@pytest.mark.parametrize(("shared", "count"), [(True, 0), (False, 1)])
async def test_logs_are_withheld_where_they_might_be_anothers(launch, shared, count):
    heard = Heard()
    await start(
        launch(shared=shared), "answer", {"stdout": [LOG]}, meta={LOG_LEVEL: "info"}, notify=heard.notify
    )
    assert len(heard) == count


async def test_a_stalled_listener_delays_nobody_and_learns_that_it_fell_behind(launch):
    upstream, resumed = launch(message_bytes=2000), asyncio.Event()
    flood = [on_listen("notifications/tools/list_changed")] * 100
    listen = start(upstream, LISTEN, {"stdout": flood}, notify=lambda notification: resumed.wait())
    await answer(upstream)
    resumed.set()
    with pytest.raises(OutcomeUnknown, match=r"limits\.message_bytes"):
        await listen


async def test_the_child_may_end_a_listen_by_cancelling_it(launch):
    heard = Heard()
    script = [on_listen(ACKNOWLEDGED), {"method": "notifications/cancelled", "params": {"requestId": "$id"}}]
    response = await start(launch(), LISTEN, {"stdout": script}, notify=heard.notify)
    assert (plain(response.result), len(heard)) == ({"resultType": "complete"}, 1)


@pytest.mark.parametrize(
    ("params", "words"),
    [({"exit": 3}, "status 3"), ({"exit": 3, "grandchild": True}, "status 3"), ({"close": True}, "stopped")],
)
async def test_a_crash_fails_calls_in_flight_and_the_next_finds_a_new_child(launch, params, words):
    upstream = launch()
    before = await answer(upstream)
    for outcome in await asyncio.gather(
        start(upstream, "hold"), start(upstream, "hold", params), return_exceptions=True
    ):
        assert isinstance(outcome, OutcomeUnknown)
        assert words in str(outcome)
    assert await answer(upstream) != before
    await until(lambda: is_gone(before["pid"]))


async def test_a_watch_listens_again_to_a_restarted_child(launch, closers):
    upstream, heard = launch(), Heard()
    stack = Stack(upstream, Limits(), False, False)
    closers.push_async_callback(stack.close)
    stack.listens.watch(ANYONE, META, ["toolsListChanged"], heard)

    async def acknowledge():
        async with expecting("the child to get a listen"):
            while not (listens := await received(upstream, LISTEN)):
                pass  # Each turn waits for an answer from the child.
        accepted = on_listen(ACKNOWLEDGED, listens[0]["id"], notifications={"toolsListChanged": True})
        await answer(upstream, stdout=[accepted])

    await acknowledge()
    with pytest.raises(OutcomeUnknown):
        await answer(upstream, exit=1)
    await acknowledge()
    assert await heard.reaches(1) == [("notifications/tools/list_changed", {})]


async def test_a_command_that_cannot_start_is_named_and_backed_off_from(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "RESTART_BACKOFF", Backoff(5, 5))
    upstream, delays = launch([str(tmp_path / "absent")]), []
    for _ in range(2):
        with pytest.raises(NotSent, match=r"Cannot start the server .*absent") as raised:
            await answer(upstream)
        delays.append(raised.value.retry_after)
    assert delays[0] is None
    assert 1 < delays[1] <= 5


@pytest.mark.parametrize("stubborn", [False, True])
async def test_closing_stops_the_whole_process_group(launch, monkeypatch, stubborn):
    monkeypatch.setattr(child, "STOP_SECONDS", 0.2)
    upstream = launch()
    result = await answer(upstream, grandchild=True, stubborn=stubborn)
    await upstream.close()
    await until(lambda: is_gone(result["pid"]) and is_gone(result["grandchild"]))
    with pytest.raises(NotSent, match="shutting down"):
        await answer(upstream)


async def test_the_child_inherits_its_own_credentials_but_not_the_gateways(launch, monkeypatch):
    names = ["CHILD_KEY", "ALICE_TOKEN", "ERAGATE_STORE"]
    for name in names:
        monkeypatch.setenv(name, "secret")
    Auth(mode="tokens", tokens_env={"alice": "ALICE_TOKEN"})
    inherited = (await answer(launch(), tell=["environment"]))["environment"]
    assert [name for name in names if name in inherited] == ["CHILD_KEY"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from([b"a", b"\n", b"b" * 200])).map(b"".join)))
def test_lines_do_not_depend_on_chunking(chunks):
    def cut(chunks):
        lines = LineSplitter(500)
        return [found for chunk in (*chunks, b"\n") for found in lines.feed(chunk) if found[0]]

    expected = [line for line in b"".join(chunks).split(b"\n") if line]
    assert [line for line, whole in cut(chunks) if whole] == [line for line in expected if len(line) <= 500]
    assert cut(chunks) == cut([b"".join(chunks)])
