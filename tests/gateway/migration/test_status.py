import pytest
from msgspec.structs import replace

from gateway.migration import counts
from gateway.migration.history import EVENTS_OF_A_KIND
from gateway.migration.shadow import Mismatch, count_mismatch
from gateway.migration.wording import NAME_CHARACTERS
from gateway.upstream.seam import Caller
from tests.gateway.migration.fixtures import NEW_CLIENT, OLD_CLIENT, Worker

SHADOW = {"upstream": "new"}


def test_the_status_adds_up_every_worker():
    one, other = Worker(25, shadow=SHADOW), Worker(25, shadow=SHADOW)
    one.calls(90, "old", features=("roots",))
    other.calls(10, "old", "failed", seconds=2, features=("sampling",), tool="other")
    other.calls(50, "new", "failed", NEW_CLIENT)
    one.calls(3, "new")
    for worker in (one, other):
        worker.findings.mismatched += 1
        count_mismatch(worker.findings.mismatches, Mismatch("tools/list", "", "$.tools.search", "missing", 1))
    status = one.status(other)
    old, new = status["upstreams"]
    assert (old["percent"], old["calls"], old["error_percent"], new["calls"]) == (75, 100, 10, 53)
    assert (old["p50_ms"], old["p95_ms"]) == pytest.approx((10, 2000), rel=0.2)
    assert (status["workers"], status["guard"]["tripped_workers"]) == (2, 1)
    assert [each["count"] for each in status["shadow"]["mismatches"]] == [2]
    for scale in ("minutes", "hours"):
        latest = status["traffic"][scale][-1]
        assert (latest["relayed"], latest["translated"], latest["modern"]) == (100, 3, 50)
    row = status["census"][0]
    assert (row["name"], row["calls"], row["errors"], row["features"]) == (
        "editor",
        103,
        10,
        ["roots", "sampling"],
    )


def test_traffic_keeps_its_quiet_periods_and_forgets_old_ones():
    worker = Worker()
    worker.calls(9)
    worker.now += 3600
    worker.calls(2)
    worker.now += 120
    traffic = worker.status()["traffic"]
    assert [period["translated"] for period in traffic["minutes"]] == [0] * 57 + [2, 0, 0]
    assert [period["translated"] for period in traffic["hours"]] == [0] * 166 + [9, 2]


def test_invented_names_neither_grow_the_census_nor_push_out_real_clients():
    worker = Worker()
    worker.calls(5)
    for number in range(3 * counts.ROWS):
        text = f"{number}" + "x" * 1000
        worker.calls(1, client=replace(OLD_CLIENT, name=text, version=text, protocol=text))
    rows = worker.status()["census"]
    assert len(rows) <= counts.ROWS
    assert max(len(row[key]) for row in rows for key in ("name", "version", "protocol")) == NAME_CHARACTERS
    assert sum(row["calls"] for row in rows) == 5 + 3 * counts.ROWS
    assert [row["name"] for row in rows[:2]] == [counts.OTHERS, "editor"]


def test_a_client_speaks_both_eras_only_if_each_of_its_handshakes_followed_a_probe():
    def speaks_modern():
        return [row["speaks_modern"] for row in worker.status()["census"] if row["era"] == "legacy"]

    worker, fallen_back = Worker(0), replace(NEW_CLIENT, era="legacy", protocol="2025-11-25")
    worker.route(NEW_CLIENT, Caller())
    worker.route(fallen_back, Caller())
    worker.calls(2, "old", client=fallen_back)
    assert speaks_modern() == [True]
    worker.route(fallen_back, Caller())  # Another program under the same name.
    assert speaks_modern() == [False]


def test_reloads_do_not_push_a_trip_out_of_view_and_workers_tell_of_each_once():
    one, other = Worker(), Worker()
    one.calls(50, ending="failed")
    assert one.tripped
    other.now = one.now
    for _ in range(100):
        for worker in (one, other):
            worker.now += 60
            worker.reload()
    kinds = [event["kind"] for event in one.status(other)["events"]]
    assert kinds == ["reload"] * EVENTS_OF_A_KIND + ["trip"]
