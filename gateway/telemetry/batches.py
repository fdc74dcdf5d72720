"""Gathering the reports of calls, to pass several on at once."""

import asyncio

from gateway.telemetry.report import BatchObserver, CallReport

BATCH_REPORTS = 64
BATCH_SECONDS = 0.05


class ReportBatches:
    """Holds back the reports of successes for a moment. Passed on singly, they cost a fifth of a call."""

    def __init__(self, observe: BatchObserver) -> None:
        self._observe = observe
        self._held: list[CallReport] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, report: CallReport) -> None:
        self._held.append(report)
        if report.outcome != "ok" or len(self._held) >= BATCH_REPORTS:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        if held:
            self._observe(*held)
