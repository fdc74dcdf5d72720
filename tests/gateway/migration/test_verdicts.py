"""The verdicts over spans of time that tests/interop/test_verdicts.py cannot wait for."""

import random

import pytest

from gateway.migration.status import merge
from gateway.protocol.jsonrpc import fields
from gateway.settings.models import Settings
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller
from tests.gateway.migration.fixtures import DAY, NEW_CLIENT, Worker, settings

SHADOW = {"upstream": "new", "tools": ["t"]}


def test_the_weight_may_be_raised_only_on_evidence():
    worker = Worker(0, shadow=SHADOW)
    assert worker.verdict().startswith("wait")
    worker.matches(50)
    assert worker.verdict().startswith("yes")
    worker.reload(5, shadow=SHADOW)
    worker.matches(50)
    assert worker.verdict().startswith("wait")
    worker.calls(50)
    assert worker.verdict().startswith("yes")
    worker.reload(100)
    assert worker.verdict().startswith("done")
    worker.front(settings(), "old", None)
    assert worker.verdict() == "wait: There is no modern upstream yet."


def earned(percent=50, **rest):
    worker = Worker(percent, **rest)
    for side in ("old", "new"):
        worker.calls(400, side)
        worker.calls(20, side, tool="export")
    assert worker.unmet() == []
    return worker


def test_a_yes_says_what_it_rests_on_and_what_it_does_not():
    worker = Worker(0, shadow={"upstream": "new", "tools": ["search", "fetch"]})
    for tool, times in (("search", 130), ("fetch", 100)):
        worker.calls(times, "old", tool=tool)
        worker.matches(times - 9, tool)
    worker.calls(20, "old", tool="export")
    assert worker.verdict() == (
        "yes: 212 calls of search and fetch succeeded on the modern server. Nothing recent speaks for export."
    )


@pytest.mark.parametrize("percent", [50, 100])
def test_a_server_gets_no_credit_for_its_past_without_a_fresh_answer_to_the_probe(percent):
    worker = earned(percent)
    worker.now += 16
    assert merge([worker.snapshot()])["raise_weight"]["answer"] == "wait"
    worker.problem = "Cannot connect"
    assert (worker.verdict()[:4], worker.unmet()) == ("wait", ["answers"])
    assert worker.status()["problem"] == "new: Cannot connect"


@pytest.mark.parametrize("caller", [None, "alone"])
@pytest.mark.parametrize("ending", ["failed", "refused", "unreached", "denied"])
def test_three_failures_in_a_row_cost_the_yes_until_that_tool_succeeds(ending, caller):
    worker = earned()
    worker.calls(2, ending=ending, caller=caller)
    assert worker.unmet() == []
    worker.calls(1, ending=ending, caller=caller)
    worker.calls(100, tool="export")
    assert (worker.verdict()[:4], worker.unmet()) == ("wait", ["tools_work"])
    worker.calls(1)
    assert worker.unmet() == []


def test_failures_on_several_workers_add_up():
    one, other = earned(), earned()
    for worker in (one, other, one):
        worker.calls(1, ending="failed")
    assert one.status(other)["raise_weight"]["answer"] == "wait"


def test_a_tool_that_fails_on_both_sides_is_excused_for_the_window():
    worker = earned(100)
    for side in ("old", "new"):
        worker.calls(3, side, "failed")
    assert worker.unmet() == []
    worker.now += 301
    assert worker.unmet() == ["tools_work"]


def test_a_name_that_neither_side_lists_never_counts():
    worker = earned()
    for ending in ("refused", "failed"):
        worker.calls(3, ending=ending, tool="serach", is_listed=False)
    assert worker.unmet() == []


@pytest.mark.parametrize("end", ["a week", "the tool goes"])
def test_an_objection_outlasts_a_restart_and_lapses(end):
    worker = earned(100)
    worker.calls(3, ending="failed", tool="export")
    worker.differs("export")
    worker.restart(100)
    worker.calls(1)
    worker.calls(1, "old", tool="export")
    assert worker.unmet() == ["tools_work", "reads_match"]
    if end == "a week":
        worker.now += 7 * DAY
    else:
        worker.now += 301
        for side in ("old", "new"):
            worker.lists(side, "t")
    assert worker.verdict().startswith("done")


def test_a_trip_of_the_whole_server_stands_for_each_tool_that_failed_over_a_restart():
    worker = Worker()
    tools = [f"tool{number}" for number in range(25)]
    for tool in tools:
        worker.calls(2, ending="failed", tool=tool)
    assert worker.tripped and worker.detours.is_all_tripped
    worker.restart(5)
    for side in ("old", "new"):
        worker.lists(side, *tools)
    for tool in tools[1:]:
        worker.calls(3, tool=tool)
    assert worker.verdict().startswith("wait: tool0 failed on the modern server")
    worker.calls(1, tool="tool0")
    worker.restart(5)
    worker.calls(50)
    assert worker.unmet() == []


def test_a_read_that_differed_must_match_after_a_reload():
    worker = earned(5)
    worker.differs()
    worker.matches(1)
    assert worker.verdict().startswith("no: 1 of 2 mirrored reads differed")
    worker.reload(5)
    worker.calls(10)
    assert (worker.verdict()[:4], worker.unmet()) == ("wait", ["reads_match"])
    worker.matches(1)
    worker.restart(5)
    worker.calls(50)
    assert worker.unmet() == []


@pytest.mark.parametrize(
    ("old", "new", "percent", "is_slower"),
    [(0.01, 0.1, 100, False), (0.01, 0.12, 100, True), (1, 1.9, 100, False), (1, 1.9, 50, True)],
)
def test_a_tool_is_clearly_slower_by_its_last_calls(old, new, percent, is_slower):
    worker = earned(guard={"slower_percent": percent})
    worker.calls(20, "old", seconds=old)
    worker.calls(11, seconds=new)
    assert worker.unmet() == ["speed"] * is_slower


@pytest.mark.parametrize(("usual", "is_overdue"), [(0.01, True), (60, False)])
def test_one_open_call_is_overdue_unless_its_tool_is_known_to_take_so_long(usual, is_overdue):
    worker = earned()
    for side in ("old", "new"):
        worker.calls(20, side, seconds=usual)
    with worker.meters["new"].measure("tools/call", fields(name="t"), Caller()) as call:
        call.began = worker.now - 30
        assert worker.unmet() == ["none_overdue"] * is_overdue


def test_each_tool_has_a_row_and_done_needs_all_of_them_on_the_modern_side():
    def rows():
        return {it["name"]: (it["listed_by"], it["runs_on"], it["why"]) for it in worker.status()["tools"]}

    worker = Worker(0, rules=[{"tool": "moved", "upstream": "new"}, {"client": "x", "upstream": "new"}])
    worker.lists("old", "moved", "ported", "left")
    worker.lists("new", "moved", "ported", "added")
    assert rows() == {
        "moved": (["legacy", "modern"], "modern", "a rule"),
        "ported": (["legacy", "modern"], "legacy", "the modern server has weight 0"),
        "left": (["legacy"], "legacy", "only the legacy server lists it"),
        "added": (["modern"], "hidden", "only the modern server lists it, and that has weight 0"),
    }
    worker.reload(50)
    assert rows()["ported"][1:] == ("both", "by weight")
    worker.reload(100)
    assert worker.verdict() == "wait: The legacy side still serves left."
    worker.reload(100, tools={"deny": ["left"]})
    assert worker.verdict().startswith("done")
    worker.reload(100)
    worker.lists("new", "moved", "ported", "left")
    assert worker.verdict().startswith("done")
    worker.front(Settings(), None, "new")
    worker.note_needs_session("left", True)
    assert (rows()["left"][1:], worker.unmet()) == (
        ("legacy", "it failed without a session"),
        ["nothing_left"],
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_history_brings_a_yes_for_a_server_that_is_down_or_has_a_broken_tool(seed):
    chance, percent, tools = random.Random(seed), 100, ("search", "export", "fetch")
    worker = Worker(percent, guard={"calls": 10})
    in_a_row, broken, answers = dict.fromkeys(tools, 0), set(), set()
    for _ in range(120):
        tool, times, act = chance.choice(tools), chance.choice((1, 1, 2, 3, 25)), chance.random()
        caller = chance.choice((None, "ada", "bob"))
        worker.now += chance.choice((0.001, 0.001, 1, 20, 400))
        if act < 0.5:
            worker.calls(times, tool=tool, caller=caller)
            in_a_row[tool] = 0
        elif act < 0.62:
            ending = chance.choice(("failed", "refused", "unreached", "denied"))
            worker.calls(times, ending=ending, tool=tool, caller=caller)
            in_a_row[tool] += times
        elif act < 0.72:
            worker.calls(times, "old", tool=tool, caller=caller)
        elif act < 0.8:
            worker.matches(times, tool)
            in_a_row[tool] = 0
        elif act < 0.88:
            worker.problem = chance.choice((None, None, "Cannot connect"))
        elif act < 0.96:
            worker.reload(percent := chance.choice((0, 5, 50, 100)), guard={"calls": 10})
        else:
            worker.restart(percent, guard={"calls": 10})
            in_a_row = {name: count if count >= 3 else 0 for name, count in in_a_row.items()}
        for side in ("old", "new"):
            worker.lists(side, *tools)
        broken = {name for name, count in in_a_row.items() if count >= 3}
        answers.add(answer := worker.status()["raise_weight"]["answer"])
        assert answer not in ("yes", "done") or not (worker.problem or broken)
    assert answers & {"yes", "done"} and "wait" in answers


def test_a_tool_that_fails_one_call_in_ten_gets_no_yes_even_within_the_margin():
    worker = Worker()
    worker.calls(500, "old")
    for _ in range(50):
        worker.calls(1, ending="refused")
        worker.calls(10)
    assert (worker.tripped, worker.verdict()[:4]) == (False, "wait")


def test_errors_that_only_one_caller_has_had_wait_for_another():
    worker = Worker()
    worker.calls(100)
    worker.calls(30, ending="refused", tool="export", caller="alone")
    worker.calls(1, tool="export", caller="alone")
    assert (worker.tripped, worker.verdict()[:4]) == (False, "wait")
    worker.calls(5, tool="export")
    assert worker.verdict().startswith("yes")


def test_one_mistake_in_a_rare_tool_that_has_worked_leaves_the_yes():
    worker = Worker()
    worker.calls(1, tool="export")
    worker.now += 3600
    worker.calls(100)
    worker.calls(1, ending="refused", tool="export")
    assert worker.verdict().startswith("yes")


def test_after_a_rollback_only_the_tool_that_tripped_the_guard_can_bring_a_yes():
    worker = Worker(shadow=SHADOW)
    worker.calls(60, ending="unreached", tool="export")
    assert worker.tripped
    worker.now += DAY
    worker.reload(0, shadow=SHADOW)
    worker.matches(100)
    assert worker.verdict().startswith("wait: export failed on the modern server")
    assert [event["kind"] for event in worker.status()["events"]] == ["rollback", "trip"]
    worker.matches(1, "export")
    assert worker.verdict().startswith("yes")


@pytest.mark.parametrize(
    ("percent", "rest", "words"),
    [
        (0, {}, "a rule"),
        (0, {"shadow": {"upstream": "new"}}, "shadow.tools"),
        (5, {}, "guard.window_seconds"),
    ],
)
def test_a_wait_that_might_never_end_names_the_setting_that_ends_it(percent, rest, words):
    worker = Worker(percent, **rest)
    worker.calls(100, "old")
    assert words in worker.status()["raise_weight"]["next"]


def test_the_adapter_may_be_retired_after_a_watched_week_without_a_legacy_client():
    def answer():
        return worker.status()["retire_adapter"]["answer"]

    worker = Worker(100)
    assert answer() == "no"
    worker.front(Settings(), None, "new")
    assert answer() == "wait"
    worker.calls(1)
    worker.now += 7 * DAY - 1
    assert answer() == "no"
    worker.now += 1
    worker.calls(1, client=NEW_CLIENT)
    assert answer() == "yes"


def test_a_server_that_takes_sessions_itself_is_told_who_would_lose_what():
    worker = Worker(100)
    worker.front(Settings(), None, "new")
    worker.calls(1)
    assert "editor used it in the last 7 days, and would lose the server" in str(worker.status())
    worker.monitor.takes_sessions = True
    worker.now += 7 * DAY
    worker.calls(1)
    assert worker.status()["retire_adapter"]["answer"] == "yes"
    worker.calls(1, client=Client("nightly", "1", "legacy", "2024-11-05", "sse"), features=("roots",))
    assert worker.status()["retire_adapter"]["reason"].endswith("here: nightly (roots, sse).")
