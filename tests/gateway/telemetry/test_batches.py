from gateway.telemetry.batches import BATCH_REPORTS, ReportBatches
from gateway.telemetry.report import CallReport, Client
from tests.gateway.upstream.calls import until

CLIENT = Client("editor", "1", "legacy", "2025-11-25", "http")
OK, FAILED = (CallReport(CLIENT, None, "new", "ping", None, outcome, 0) for outcome in ("ok", "failed"))


async def test_successes_wait_for_a_failure_a_full_batch_or_a_flush():
    seen = []
    batches = ReportBatches(lambda *reports: seen.append(list(reports)))
    for report in [OK, FAILED, *[OK] * (BATCH_REPORTS + 1)]:
        batches.add(report)
    assert seen == [[OK, FAILED], [OK] * BATCH_REPORTS]
    batches.flush()
    batches.flush()
    assert seen[2:] == [[OK]]


async def test_a_lone_success_is_passed_on_by_itself_every_time():
    seen = []
    batches = ReportBatches(seen.append)
    for _ in range(2):
        batches.add(OK)
        await until(lambda: seen, "the report")
        assert seen.pop() is OK
