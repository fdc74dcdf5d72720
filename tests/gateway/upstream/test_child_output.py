"""A child's messages amid stray output, against the JSON library."""

import asyncio
import json
import sys
import threading
import time
from contextlib import asynccontextmanager

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.large_messages import HUGE_BYTES, read_message
from gateway.upstream import child as child_module
from gateway.upstream.child import Command, LineSplitter, MessageReader, start_child
from tests.support import floods
from tests.support.waiting import expecting

ANSWER = '{"jsonrpc":"2.0","id":1,"result":{}}'
TEXT = st.text('{}[]":,\\ a\u00e9', max_size=8)
RESULTS = st.dictionaries(TEXT, TEXT | st.just({"jsonrpc": "2.0", "id": "inner", "result": {}}), max_size=3)
STRAY = st.sampled_from([b"", b"\n", b"Loading... ", b"[INFO] {", b'say "', b"\xff\r", b'{"level":1}', b"}]"])
MUCH_STRAY_OUTPUT = "'aaaaaaaaa\\n' * 20_000"
"""More than a pipe holds, as Python source."""


def with_grandchild(script):
    return f"import subprocess, sys; subprocess.Popen([sys.executable, '-S', '-c', {script!r}]); "


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(STRAY, RESULTS), max_size=4), STRAY, st.integers(1, 50))
def test_stray_output_costs_no_message_and_invents_none(parts, last, size):
    messages = [{"jsonrpc": "2.0", "id": id, "result": result} for id, (_, result) in enumerate(parts)]
    pieces = (stray + json.dumps(each).encode() for (stray, _), each in zip(parts, messages, strict=True))
    output, taken = b"".join(pieces) + last + b"\n", []
    reader = MessageReader(10_000, lambda _, data: taken.append(json.loads(data)), lambda *_: None, "server")
    lines = LineSplitter(10_000)
    for start in range(0, len(output), size):
        for line, whole in lines.feed(output[start : start + size]):
            asyncio.run(reader.read(line, whole))
    assert taken == messages


async def taken_and_lost(*lines):
    taken, lost = [], []
    reader = MessageReader(
        1 << 24, lambda it, _: taken.append(it.id), lambda id, _: lost.append(id), "server"
    )
    for line in lines:
        await reader.read(line, True)
    return taken, lost


@pytest.mark.parametrize(
    "line",
    [
        b'{"id":5,"error":"disk slow"}',
        b'{"id":5,"result":"ok"}',
        b'WARN {"error":"disk slow","id":5}',
        b'{"id":5,"error":"disk slow","request":{"jsonrpc":"2.0"}}',
        b'{"id":5,"error":disk slow}',
    ],
)
async def test_a_log_line_with_an_id_fails_no_call(line):
    assert await taken_and_lost(line, ANSWER.encode()) == ([1], [])


async def test_a_broken_response_fails_its_call():
    assert await taken_and_lost(b'{"jsonrpc":"2.0","id":5,"error":"disk slow"}') == ([], [5])


@pytest.mark.parametrize("shape", [name for name in floods.SHAPES if not name.startswith("broken")])
async def test_a_large_message_amid_stray_text_is_found_in_its_order(shape):
    large = b'{"jsonrpc":"2.0","id":2,"result":{"a":%b}}' % floods.SHAPES[shape](1 << 20)
    assert await taken_and_lost(b"10%% %b 50%% %b done" % (ANSWER.encode(), large)) == ([1, 2], [])


async def test_a_flood_is_read_whole_and_lets_others_run():
    script = (
        """print('{"jsonrpc":"2.0","method":"m"}\\n' * 20_000, end='{"jsonrpc":"2.0","method":"last"}')"""
    )
    taken, counts = [], set()
    command = Command((sys.executable, "-S", "-c", script))
    child = await start_child(command, 1000, lambda message, _: taken.append(message.method), None)
    try:
        async with expecting("the child's last message"):
            while taken[-1:] != ["last"]:
                counts.add(len(taken))
                await asyncio.sleep(0)
    finally:
        await child.stop()
    assert taken == ["m"] * 20_000 + ["last"]
    assert len(counts) > 3


async def test_a_last_answer_that_waits_for_its_turn_is_taken_before_the_childs_end_is_told(monkeypatch):
    monkeypatch.setattr(child_module, "LAST_WORDS_SECONDS", 0)
    script = f"""print('{{"jsonrpc":"2.0","id":1,"result":{{"a":"%s"}}}}' % ("a" * {HUGE_BYTES}))"""
    taken, has_arrived, is_released = [], asyncio.Event(), threading.Event()

    def noted(*arguments):
        has_arrived.set()
        return read_message(*arguments)

    monkeypatch.setattr("gateway.upstream.child.read_message", noted)
    ahead = asyncio.create_task(read_message(lambda _: is_released.wait(), bytes(HUGE_BYTES)))
    command = Command((sys.executable, "-S", "-c", script))
    child = await start_child(command, 2 * HUGE_BYTES, lambda message, _: taken.append(message.id), None)
    try:
        async with expecting("the child's answer and its end"):
            await has_arrived.wait()
            await child.ending.wait()
            asyncio.get_running_loop().call_soon(is_released.set)
            assert await child.describe_end() == "exited with status 0"
        assert taken == [1]
    finally:
        is_released.set()
        await ahead
        await child.stop()


@asynccontextmanager
async def child_running(script):
    taken = []
    command = Command((sys.executable, "-S", "-c", script))
    child = await start_child(command, 1000, lambda message, _: taken.append(message.id), None)
    try:
        async with expecting("the child's end"):
            await child.ending.wait()
            yield child, taken
    finally:
        await child.stop()


async def test_an_answer_behind_much_stray_output_is_taken_before_the_childs_end_is_told():
    async with child_running(f"print({MUCH_STRAY_OUTPUT} + {ANSWER!r})") as (child, taken):
        assert await child.describe_end() == "exited with status 0"
        assert taken == [1]


@pytest.mark.parametrize("start", ["", with_grandchild("import time; time.sleep(60)")], ids=["alone", "not"])
def test_a_last_answer_is_taken_however_slow_the_machine(start, monkeypatch):
    """The event loop's clock runs a million times as fast."""

    async def end_slowly():
        taken, loop = [], asyncio.get_running_loop()
        command = Command((sys.executable, "-S", "-c", f"{start}print({MUCH_STRAY_OUTPUT} + {ANSWER!r})"))
        child = await start_child(command, 1000, lambda message, _: taken.append(message.id), None)
        try:
            await child.ending.wait()
            monkeypatch.setattr(loop, "time", lambda: time.monotonic() * 1e6)
            await child.describe_end()
            return list(taken)
        finally:
            await child.stop()

    assert asyncio.run(end_slowly()) == [1]


async def test_an_answer_that_a_grandchild_passes_on_after_the_childs_end_is_taken():
    cat = "import subprocess; cat = subprocess.Popen('cat', stdin=subprocess.PIPE, text=True); "
    script = cat + f"print({MUCH_STRAY_OUTPUT} + {ANSWER!r}, file=cat.stdin, flush=True)"
    async with child_running(script) as (child, taken):
        assert await child.describe_end() == "exited with status 0"
        assert taken == [1]


async def test_a_last_line_needs_no_newline_though_a_grandchild_keeps_the_pipe_open():
    script = with_grandchild("import time; time.sleep(60)") + f"print({ANSWER!r}, end='')"
    async with child_running(script) as (child, taken):
        assert await child.describe_end() == "exited with status 0"
        assert taken == [1]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "writing",
    ["print('a' * 500)", "print('a' * 500, file=sys.stderr)", "print('a', flush=True); time.sleep(0.005)"],
    ids=["flood", "flood of errors", "trickle"],
)
def test_a_grandchild_that_never_stops_writing_does_not_hide_the_childs_end(writing, run):
    async def end():
        async with child_running(with_grandchild(f"import sys, time\nwhile True: {writing}")) as (child, _):
            return await child.describe_end()

    assert run(end()) == "exited with status 0"
