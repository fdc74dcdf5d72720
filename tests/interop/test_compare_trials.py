"""The trials on a server of the Python SDK 1.x and its 2.x port, held against the servers' own journals."""

import sys

import pytest

from tests.interop.test_compare_commands import LIBRARY, compare, line
from tests.support.peers import sdk1_python
from tests.support.processes import server_process

AGAIN = "finished after starting again"
BORROW = """
lists = false
[[steps]]
tool = "borrow"
arguments = { title = "Flatland" }
answers = [{ action = "accept", content = { days = 7 } }]
repeatable = true
"""


@pytest.fixture
def trials(tmp_path):
    (tmp_path / "borrow.toml").write_text(BORROW)
    return "--trials", "--scenario", tmp_path / "borrow.toml"


def results(report, arm):
    return [(it[arm]["outcome"], it[arm]["first_rounds"]) for it in report["trials"]]


def journal(file):
    """What happened after the step's two plain runs. Processes are numbered as they appear."""
    entries = [it.split() for it in file.read_text().splitlines()][4:]
    processes = list(dict.fromkeys(pid for _, pid in entries))
    return [f"{event} {processes.index(pid) + 1}" for event, pid in entries]


async def test_restarts_of_commands(tmp_path, trials):
    a, b = tmp_path / "a", tmp_path / "b"
    _, report = await compare(
        *("--a-command", line(sdk1_python(), LIBRARY, "stdio", f"journal={a}"), "--a-version", "2025-11-25"),
        *("--b-command", line(sys.executable, LIBRARY, "stdio", "keyed", f"journal={b}")),
        *("--rtt", 50, *trials),
    )
    assert results(report, "a") == [(AGAIN, 1), (AGAIN, 2), ("not run", 0), ("not run", 0)]
    assert journal(a) == ["asked 1", "lent 1", "asked 2", "asked 3", "lent 3"]
    assert results(report, "b") == [("finished", 1), ("finished", 1), ("not run", 0), ("not run", 0)]
    assert journal(b) == ["asked 1", "lent 1", "asked 2", "lent 3"]
    assert all(min(report["steps"][0][arm]["latency"]["samples_ms"]) >= 98 for arm in "ab")


async def test_a_dropped_connection_and_replicas_that_share_no_state_key(tmp_path, trials):
    a, b = tmp_path / "a", tmp_path / "b"
    async with (
        server_process(sdk1_python(), LIBRARY, f"journal={a}") as old,
        server_process(sdk1_python(), LIBRARY, f"journal={a}") as old_replica,
        server_process(sys.executable, LIBRARY, f"journal={b}") as new,
        server_process(sys.executable, LIBRARY, f"journal={b}") as new_replica,
    ):
        replicas = "--a-replica", old_replica.url, "--b-replica", new_replica.url
        _, report = await compare(old.url, new.url, *replicas, *trials)
    assert results(report, "a") == [("not run", 0), ("not run", 0), (AGAIN, 2), ("failed", 0)]
    # Whether the first call also lends depends on when the server notices that its client has gone.
    assert (journal(a).count("asked 1"), journal(a)[-1]) == (2, "lent 1")
    assert results(report, "b") == [("not run", 0), ("not run", 0), ("finished", 1), ("failed", 2)]
    assert journal(b) == ["asked 1", "lent 1", "asked 1", "asked 1"]


async def test_on_http_sse_the_messages_alternate_too(trials):
    async with (
        server_process(sdk1_python(), LIBRARY, "sse") as server,
        server_process(sdk1_python(), LIBRARY, "sse") as replica,
    ):
        _, report = await compare(server.url, server.url, "--a-replica", replica.url, *trials)
    assert results(report, "a")[2:] == [(AGAIN, 2), ("failed", 0)]
