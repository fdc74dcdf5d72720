"""The verdicts over spans of time that tests/interop/test_verdicts.py cannot wait for."""

import pytest

from gateway.settings.models import Settings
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
    assert worker.verdict().startswith("no")


def test_a_yes_says_what_it_rests_on_and_what_it_does_not():
    worker = Worker(0, shadow={"upstream": "new", "tools": ["search", "fetch"]})
    for tool, times in (("search", 130), ("fetch", 100)):
        worker.calls(times, "old", tool=tool)
        worker.matches(times - 9, tool)
    worker.calls(20, "old", tool="export")
    assert "search and fetch matched 212 times; export, 8% of traffic, was never tried." in worker.verdict()


def test_a_yes_names_a_tool_that_is_no_longer_mirrored():
    worker = Worker(0, shadow={"upstream": "new", "tools": ["search", "fetch"]})
    worker.calls(10, "old", tool="fetch")
    worker.matches(3, "fetch")
    worker.now += 3600
    worker.reload(0, shadow={"upstream": "new", "tools": ["search"]})
    worker.calls(90, "old", tool="search")
    worker.matches(60, "search")
    assert "ran earlier, but nothing recent shows a right answer" in worker.verdict().partition("fetch, ")[2]


def test_matches_grow_stale():
    worker = Worker(0, shadow=SHADOW)
    worker.matches(50)
    worker.now += 3600
    assert worker.verdict() == "wait: The modern server last answered 1 hour ago."


def test_a_server_that_has_just_died_gets_no_credit_for_its_past():
    worker = Worker()
    worker.calls(1000)
    worker.calls(3, ending="unreached")
    assert worker.verdict().startswith("no: The modern server's last 3 requests failed")
    worker.calls(1)
    assert worker.verdict().startswith("yes")


def test_a_tool_too_rare_for_the_window_is_remembered_until_it_recovers():
    worker = Worker()
    for _ in range(4):
        worker.calls(1, ending="refused", tool="export")
        worker.now += 3600
        worker.calls(100)
    assert worker.verdict().startswith("no: On the modern server, export failed 4 of 4 calls")
    worker.calls(10, tool="export")
    assert worker.verdict().startswith("yes")


def test_a_tool_that_fails_one_call_in_ten_gets_no_yes_even_within_the_margin():
    worker = Worker()
    worker.calls(500, "old")
    for _ in range(50):
        worker.calls(1, ending="refused")
        worker.calls(10)
    assert (worker.tripped, worker.verdict()[:4]) == (False, "wait")


def test_errors_beyond_chance_but_within_the_margin_are_not_called_chance():
    worker = Worker()
    worker.calls(600, "old")
    worker.calls(276)
    worker.calls(47, caller="busy")
    worker.calls(49, ending="refused", caller="busy")
    worker.calls(24, ending="refused")
    assert worker.verdict() == (
        "wait: On the modern server, t failed 73 of 396 calls, or 24 of 300 (8%) without the caller with the "
        "most errors, against 0% on the legacy server, most often with “Broken”. That is too many for "
        "chance, though within the guard's margin of 10 points."
    )
    assert "count for 5 minutes" in worker.status()["raise_weight"]["next"]


def test_errors_that_only_one_caller_has_had_wait_for_another():
    worker = Worker()
    worker.calls(100)
    worker.calls(30, ending="refused", tool="export", caller="alone")
    assert (worker.tripped, worker.verdict()[:4]) == (False, "wait")
    worker.calls(5, tool="export")
    assert worker.verdict().endswith("Set aside as callers' own mistakes: 30 errors.")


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
    assert worker.verdict().startswith("no: The guard tripped 1 day ago: export failed")
    assert [event["kind"] for event in worker.status()["events"]] == ["rollback", "trip"]
    worker.matches(1, "export")
    assert worker.verdict().startswith("yes")


@pytest.mark.parametrize(
    ("percent", "rest", "words"),
    [
        (0, {}, "Add [shadow]"),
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
