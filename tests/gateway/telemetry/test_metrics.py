import json

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry.metrics import METHOD_LABELS, VERSION_LABELS, Metrics
from gateway.telemetry.report import CallReport, Client


def report(method="tools/call", outcome="ok", era="legacy", version="2025-11-25", person=0.0):
    client = Client("editor", "1", era, version, "http")
    return CallReport(client, "ann", "new", method, "notes_delete", outcome, 0.02, person)


async def scrape(metrics, others=None):
    app = web.Application()
    app.add_routes(metrics.routes(others))
    async with TestClient(TestServer(app)) as client:
        response = await client.get("/metrics")
        assert response.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
        families = text_string_to_metric_families(await response.text())
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())


async def test_calls_are_counted_and_the_server_is_timed_apart_from_the_person():
    metrics = Metrics()
    metrics.observe(report())
    metrics.observe(report(outcome="unanswered", person=40))
    samples = await scrape(metrics)
    labels = {
        "era": "legacy",
        "version": "2025-11-25",
        "method": "tools/call",
        "upstream": "new",
        "mount": "",
    }
    assert [(s.labels, s.value) for s in samples if s.name == "eragate_calls_total"] == [
        ({**labels, "outcome": "ok"}, 1),
        ({**labels, "outcome": "unanswered"}, 1),
    ]
    assert total(samples, "eragate_server_seconds_sum") == 0.04
    assert total(samples, "eragate_server_seconds_bucket", le="0.025") == 2
    assert total(samples, "eragate_person_seconds_sum") == 40
    assert total(samples, "eragate_person_seconds_count") == 1


async def test_a_bucket_holds_its_own_bound_and_what_is_past_the_last_is_still_counted():
    metrics = Metrics()
    for seconds in (0.1, 1, 1.001, 600, 601):
        metrics.observe(report(person=seconds))
    samples = await scrape(metrics)
    expected = {"0.1": 1, "1.0": 2, "2.5": 3, "300.0": 3, "600.0": 4, "+Inf": 5}
    assert {le: total(samples, "eragate_person_seconds_bucket", le=le) for le in expected} == expected
    assert total(samples, "eragate_calls_total") == 5


async def test_invented_methods_and_versions_share_one_label_and_crowd_out_nothing():
    metrics = Metrics()
    for n in range(200):
        metrics.observe(report(f"x/{n}", "refused", "modern", f"2030-{n}"))
    metrics.observe(report("ping"))
    samples = await scrape(metrics)
    assert total(samples, "eragate_calls_total", method="other", version="other") == 200
    assert total(samples, "eragate_calls_total", method="ping", version="2025-11-25") == 1


async def test_labels_stay_bounded_when_a_server_accepts_anything():
    metrics = Metrics()
    for text in ["x" * 10_000, "\ud83d\n", 'a"\\b', *map(str, range(200))]:
        metrics.observe(report(text, version=text))
    calls = [s for s in await scrape(metrics) if s.name == "eragate_calls_total"]
    assert sum(s.value for s in calls) == 203
    assert len({s.labels["method"] for s in calls}) <= METHOD_LABELS
    assert len({s.labels["version"] for s in calls}) <= VERSION_LABELS
    assert max((s.labels["method"] for s in calls), key=len) == "other"


async def test_a_scrape_adds_up_the_snapshots_of_all_workers():
    here, there = Metrics(), Metrics()
    for worker, sessions in ((here, 2), (there, 3)):
        worker.gauge("sessions", "Sessions.", lambda sessions=sessions: sessions)
        worker.observe(report())
    there.observe(report("tools/list"))

    async def others():
        return [json.loads(json.dumps(there.snapshot()))]

    samples = await scrape(here, others)
    calls = {s.labels["method"]: s.value for s in samples if s.name == "eragate_calls_total"}
    assert calls == {"tools/call": 2, "tools/list": 1}
    assert [s.value for s in samples if s.name == "eragate_sessions"] == [5]
    assert total(samples, "eragate_server_seconds_bucket", le="+Inf") == 3
    assert not [s.name for s in samples if s.name.endswith(("_created", "_start_time_seconds"))]
