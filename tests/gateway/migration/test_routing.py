import random
from itertools import pairwise

import pytest
from msgspec.structs import replace
from multidict import CIMultiDict

from gateway.migration.history import FALLBACK_SECONDS
from gateway.migration.routing import Facts, decide
from gateway.upstream.seam import Caller
from tests.gateway.migration.fixtures import NEW_CLIENT, OLD_CLIENT, Worker

PEOPLE = [Caller(principal=f"person-{number}") for number in range(2000)]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(6)


def moved(worker, callers=PEOPLE):
    return {caller.owner for caller in callers if worker.route(OLD_CLIENT, caller) == "new"}


def test_raising_the_weight_moves_its_share_of_callers_and_only_one_way():
    percents = (0, 5, 50, 100)
    groups = [moved(Worker(percent)) for percent in percents]
    assert [len(group) / 20 for group in groups] == pytest.approx(percents, abs=2.5)
    assert (len(groups[0]), len(groups[-1])) == (0, len(PEOPLE))
    assert all(earlier < later for earlier, later in pairwise(groups))


def test_a_caller_keeps_its_side_across_replicas_tokens_and_clients():
    one, other = Worker(), Worker()
    for caller in PEOPLE[:100]:
        assert one.route(OLD_CLIENT, caller) == other.route(NEW_CLIENT, replace(caller, credential="renewed"))


def test_an_unverified_token_is_an_identity_too():
    callers = [Caller(credential=f"digest-{number}") for number in range(200)]
    assert moved(Worker(), callers) == moved(Worker(), callers)
    assert 70 < len(moved(Worker(), callers)) < 130


def test_anonymous_clients_are_split_one_by_one():
    worker = Worker(25)
    assert 420 < sum(worker.route(OLD_CLIENT, Caller()) == "new" for _ in range(2000)) < 580


def test_an_anonymous_client_that_probes_and_then_falls_back_draws_once():
    worker = Worker(50)
    again = replace(NEW_CLIENT, era="legacy", protocol="2025-11-25")
    fallbacks = [
        worker.route(again, Caller()) for _ in range(400) if worker.route(NEW_CLIENT, Caller()) == "old"
    ]
    assert 160 < len(fallbacks) < 240
    assert set(fallbacks) == {"old"}


def test_a_probe_that_was_turned_away_is_soon_forgotten():
    worker = Worker(0)
    assert worker.route(NEW_CLIENT, Caller()) == "old"
    worker.reload(100)
    worker.now += FALLBACK_SECONDS
    assert worker.route(replace(NEW_CLIENT, era="legacy"), Caller()) == "new"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"client": "EDIT*"}, "new"),
        ({"client": "edit"}, "old"),
        ({"version": "2025-*"}, "new"),
        ({"version": "2024-11-05"}, "old"),
        ({"principal": "alice"}, "new"),
        ({"principal": "Alice"}, "old"),
        ({"header": {"x-canary": "y*"}}, "new"),
        ({"header": {"X-Absent": "*"}}, "old"),
        ({"client": "editor", "principal": "bob"}, "old"),
    ],
)
def test_a_rule_beats_the_weights_when_all_its_conditions_hold(rule, expected):
    caller = Caller(principal="alice", headers=CIMultiDict({"X-Canary": "yes"}))
    assert Worker(0, rules=[{**rule, "upstream": "new"}]).route(OLD_CLIENT, caller) == expected


def test_the_first_matching_rule_wins():
    rules = [{"principal": "*", "upstream": "new"}, {"client": "*", "upstream": "old"}]
    worker = Worker(100, rules=rules)
    assert worker.route(OLD_CLIENT, Caller(principal="alice")) == "new"
    assert worker.route(OLD_CLIENT, Caller()) == "old"


@pytest.mark.parametrize(
    ("facts", "side"),
    [
        ({}, "modern"),
        ({"home": "legacy"}, "legacy"),
        ({"home": "legacy", "ruled": "modern"}, "modern"),
        ({"share": 0}, "legacy"),
        ({"share": 0, "ruled": "modern"}, "modern"),
        ({"is_tripped": True, "ruled": "modern"}, "legacy"),
        ({"needs_session": True, "ruled": "modern"}, "legacy"),
        ({"only_on": "legacy", "ruled": "modern"}, "legacy"),
        ({"only_on": "modern", "home": "legacy", "ruled": "legacy"}, "modern"),
        ({"only_on": "modern", "is_tripped": True, "ruled": "modern"}, None),
        ({"only_on": "modern", "share": 0}, None),
        ({"only_on": "modern", "share": 0, "ruled": "modern"}, "modern"),
    ],
)
def test_lists_come_before_trips_and_those_before_rules_and_weights(facts, side):
    assert decide(Facts(**{"home": "modern", "share": 0.5} | facts)).side == side


def test_a_rule_that_names_a_tool_chooses_no_sessions_side():
    worker = Worker(0, rules=[{"tool": "*", "upstream": "new"}])
    assert worker.route(OLD_CLIENT, Caller()) == "old"
    assert worker.split.by_rule(OLD_CLIENT, Caller(), "any") == "modern"
