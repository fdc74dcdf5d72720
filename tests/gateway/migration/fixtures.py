"""A monitor on a clock that the test moves."""

import itertools
import json

from gateway.migration.health import TOOL, Sample
from gateway.migration.history import History
from gateway.migration.meter import Meter
from gateway.migration.monitor import Monitor, NamedMeter
from gateway.migration.status import merge
from gateway.settings.models import Settings
from gateway.telemetry.report import CallReport, Client

OLD_CLIENT = Client("editor", "1.0", "legacy", "2025-11-25", "http")
NEW_CLIENT = Client("agent", "2.0", "modern", "2026-07-28", "http")
DAY = 86400
OUTCOMES = {"ok": "ok", "refused": "tool_error", "abandoned": "cancelled", "incapable": "refused"}


def settings(percent=50, lift=False, **rest):
    upstreams = {
        "old": {"url": "http://127.0.0.1:9001/mcp", "era": "legacy", "weight": 100 - percent},
        "new": {"url": "http://127.0.0.1:9000/mcp", "era": "modern", "weight": percent},
    }
    upstreams["old"]["lift"] = lift
    return Settings.model_validate({"upstreams": upstreams, **rest})


class Worker:
    """One mount in one process: its history, its servers' meters, and the monitor of its present settings."""

    def __init__(self, percent=50, **rest):
        self.now = 1_800_000_000.0
        self.history = History(lambda: self.now)
        self.meters = {"old": Meter(), "new": Meter()}
        self.monitor = None
        self._callers = itertools.cycle("abcdefg")
        self.reload(percent, **rest)

    def __getattr__(self, name):
        return getattr(self.monitor, name)

    @property
    def tripped(self):
        """With every sample judged, as for a snapshot."""
        self.monitor._judge(is_urgent=True)
        return bool(self.detours.is_all_tripped or self.detours.tripped)

    def reload(self, percent=50, **rest):
        self.front(settings(percent, **rest), "old", "new")

    def front(self, settings, *names):
        sides = [name and NamedMeter(name, self.meters[name]) for name in names]
        previous, self.monitor = self.monitor, Monitor(settings, *sides, self.history)
        if previous:
            self.monitor.take_over(previous)

    def calls(
        self,
        times,
        upstream="new",
        ending="ok",
        client=OLD_CLIENT,
        seconds=0.01,
        features=(),
        tool="t",
        caller=None,
        error="Broken",
    ):
        """Seven callers take turns, unless one is named."""
        outcome = OUTCOMES.get(ending, "failed")
        report = CallReport(client, None, upstream, "tools/call", tool, outcome, seconds, 0, features)
        report.is_relayed = upstream == "old"
        meter = self.meters[upstream]
        meter.health.listed.add(TOOL + tool)
        for _ in range(times):
            who = caller or next(self._callers)
            meter.samples.append(Sample(TOOL + tool, who, self.now, seconds, ending, error))
        for _ in range(times):
            self.observe(report)

    def matches(self, times, tool="t"):
        self.meters["new"].samples += [Sample(TOOL + tool, "a", self.now, 0.01, is_mirrored=True)] * times
        self.findings.matched += times
        self.findings.proven[TOOL + tool] = self.findings.proven.get(TOOL + tool, 0) + times

    def status(self, *others):
        return merge(json.loads(json.dumps(worker.snapshot())) for worker in (self, *others))

    def verdict(self):
        return "{answer}: {reason}".format(**self.status()["raise_weight"])
