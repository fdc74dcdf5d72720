import random

import pytest

from gateway.upstream.seam import Caller
from tests.gateway.migration.fixtures import NEW_CLIENT, OLD_CLIENT, Worker


@pytest.mark.parametrize("ending", ["failed", "refused", "unreached"])
def test_a_failing_candidate_loses_its_calls_loudly_until_a_reload(ending, caplog):
    worker = Worker(100, rules=[{"client": "agent", "upstream": "new"}])
    worker.calls(49, ending=ending)
    assert worker.route(OLD_CLIENT, Caller()) == "new"
    worker.calls(5, ending=ending)
    assert worker.tripped
    worker.now += 3600
    worker.calls(1000)
    is_down = ending == "unreached"
    assert worker.detours == (is_down, frozenset(() if is_down else "t"), frozenset())
    assert {worker.route(client, Caller()) for client in (OLD_CLIENT, NEW_CLIENT)} == {
        "old" if is_down else "new"
    }
    assert [record.levelname for record in caplog.records if "GUARD" in record.message] == ["ERROR"]
    worker.reload(100)
    assert (worker.route(OLD_CLIENT, Caller()), worker.tripped) == ("new", False)


def test_each_tool_trips_by_itself():
    worker = Worker()
    worker.calls(60, tool="sound")
    for broken in "ab":
        worker.calls(30, ending="failed", tool=broken)
        assert worker.tripped
    assert worker.detours == (False, {"a", "b"}, set())


def test_errors_from_before_a_reload_stay_in_view_but_do_not_trip_it_again():
    worker = Worker()
    worker.calls(60, ending="failed")
    assert worker.tripped
    worker.reload()
    worker.calls(1, ending="failed")
    assert not worker.tripped
    assert worker.status()["upstreams"][1]["errors"] == 61
    worker.calls(49, ending="failed")
    assert worker.tripped


def test_an_early_burst_is_judged_once_there_are_enough_calls():
    worker = Worker()
    worker.calls(100, "old")
    worker.calls(20, ending="failed")
    worker.calls(29)
    assert not worker.tripped
    worker.calls(1)
    assert worker.tripped


@pytest.mark.parametrize(("errors", "tripped"), [(299, False), (301, True)])
def test_the_margin_is_measured_from_the_controls_own_rate(errors, tripped):
    worker = Worker()
    worker.calls(800, "old")
    worker.calls(200, "old", "failed")
    worker.calls(1000 - errors)
    worker.calls(errors, ending="failed")
    assert worker.tripped == tripped


def test_a_broken_rare_tool_cannot_hide_behind_a_busy_one():
    worker = Worker()
    worker.calls(2000)
    worker.calls(14, ending="refused", tool="export")
    assert worker.tripped
    assert "export failed 12 of 12 calls" in worker.verdict()


@pytest.mark.parametrize(("waited", "period"), [(1, "after a reload"), (301, "within 5 minutes")])
def test_a_trip_gives_the_figures_that_were_judged_and_their_period(waited, period):
    worker = Worker()
    worker.reload()
    worker.now += waited
    worker.calls(600, "old")
    worker.calls(89, caller="busy")
    worker.calls(88)
    worker.calls(4, ending="refused", caller="busy")
    worker.calls(12, ending="refused")
    assert worker.status()["guard"]["tripped"].startswith(
        f"t failed 12 of 100 calls {period}, against 0% on the legacy server"
    )


def test_errors_that_are_spread_over_many_tools_add_up():
    worker = Worker()
    for number in range(60):
        worker.calls(1, ending="failed", tool=f"tool{number}")
    assert worker.tripped


def test_a_tool_that_fails_as_often_on_both_sides_never_trips_it():
    for seed in range(10):
        chance, worker = random.Random(seed), Worker()
        for _ in range(400):
            for side, tool in (("old", "busy"), ("new", "busy"), ("old", "picky"), ("new", "picky")):
                fails = chance.random() < (0.3 if tool == "picky" else 0.02)
                worker.calls(1, side, "refused" if fails else "ok", tool=tool)
            worker.now += 1
        assert not worker.tripped


def test_an_idle_control_is_represented_by_its_past():
    worker = Worker()
    worker.calls(70, "old")
    worker.calls(30, "old", "refused")
    worker.reload(100)
    worker.now += 3600
    worker.calls(70)
    worker.calls(30, ending="refused")
    assert not worker.tripped


def test_one_unlucky_call_on_the_control_excuses_nothing():
    worker = Worker()
    worker.calls(1, "old", "failed")
    worker.calls(50, ending="failed")
    assert worker.tripped


def test_one_callers_mistakes_neither_trip_it_nor_excuse_the_candidate():
    worker = Worker()
    worker.calls(500, ending="refused", caller="clumsy")
    for number in range(100):
        worker.calls(1, caller=f"passer-by {number}")
    assert not worker.tripped
    worker.calls(500, "old", "refused", tool="export", caller="clumsy")
    worker.calls(20, "old", tool="export")
    worker.calls(20, ending="refused", tool="export")
    assert worker.tripped


def test_old_errors_leave_the_window():
    worker = Worker()
    worker.calls(49, ending="failed")
    worker.now += 301
    worker.calls(60)
    worker.calls(1, ending="failed")
    assert not worker.tripped


@pytest.mark.parametrize(
    ("usual", "waited", "tripped"),
    [(0.01, 0.5, False), (0.01, 3, True), (1, 3, False), (1, 11, True), (15, 19, False), (15, 21, True)],
)
def test_a_call_that_was_given_up_counts_once_it_had_waited_far_too_long(usual, waited, tripped):
    worker = Worker()
    worker.calls(20, "old", seconds=usual)
    worker.calls(60, ending="abandoned", seconds=waited)
    assert worker.tripped == tripped


def test_with_the_guard_off_clients_still_go_but_the_status_warns():
    worker = Worker(100, guard={"enabled": False})
    worker.calls(200, ending="failed")
    assert worker.route(OLD_CLIENT, Caller()) == "new"
    assert worker.status()["raise_weight"]["answer"] == "no"
