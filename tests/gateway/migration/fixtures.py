"""A monitor on a clock that the test moves."""

import itertools
import json

import msgspec

from gateway.migration.health import TOOL, Probe, Sample
from gateway.migration.history import History, HistoryRecord, HistoryTally
from gateway.migration.meter import Meter
from gateway.migration.monitor import Monitor, NamedMeter
from gateway.migration.shadow import Mismatch, count_mismatch
from gateway.migration.status import merge
from gateway.settings.models import Settings
from gateway.telemetry.report import CallReport, Client

OLD_CLIENT = Client("editor", "1.0", "legacy", "2025-11-25", "streamable-http")
NEW_CLIENT = Client("agent", "2.0", "modern", "2026-07-28", "http")
DAY = 86400
OUTCOMES = {"ok": "ok", "refused": "tool_error", "abandoned": "cancelled"}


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
        self.problem = None
        """What a probe of the new server finds."""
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
        is_listed=True,
    ):
        """Seven callers take turns, unless one is named. Both sides list the tool, if `is_listed`."""
        outcome = OUTCOMES.get(ending, "failed")
        report = CallReport(client, None, upstream, "tools/call", tool, outcome, seconds, 0, features)
        report.is_relayed = upstream == "old"
        meter = self.meters[upstream]
        for side in self.meters if is_listed else ():
            self.lists(side, tool, whole=False)
        for _ in range(times):
            who = caller or next(self._callers)
            self.now += 1e-5
            meter.samples.append(Sample(TOOL + tool, who, self.now, seconds, ending, error))
        for _ in range(times):
            self.observe(report)

    def lists(self, upstream, *tools, whole=True):
        self.meters[upstream].health.note_list(list(tools), "", whole, self.now)

    def matches(self, times, tool="t"):
        self.now += 1e-5
        for side in self.meters:
            self.lists(side, tool, whole=False)
        self.meters["new"].samples += [Sample(TOOL + tool, "a", self.now, 0.01, is_mirrored=True)] * times
        self.findings.matched += times
        self.findings.proven[TOOL + tool] = self.findings.proven.get(TOOL + tool, 0) + times
        self.note_comparison(TOOL + tool, None)

    def differs(self, tool="t"):
        self.now += 1e-5
        found = Mismatch("tools/call", tool, "$.total", "value", 1, "has another value")
        self.findings.mismatched += 1
        count_mismatch(self.findings.mismatches, found)
        self.note_comparison(TOOL + tool, found.words)

    def restart(self, percent=50, **rest):
        """Only what a store keeps is left."""
        self.snapshot()
        known = [*filter(None, [self.history.stored]), *self.history.not_stored()]
        stored = msgspec.json.encode(HistoryTally(known).as_record(self.history.started, self.now))
        self.history = History(lambda: self.now)
        self.history.note_loaded(msgspec.json.decode(stored, type=HistoryRecord))
        self.meters, self.monitor = {"old": Meter(), "new": Meter()}, None
        self.reload(percent, **rest)

    def probed_snapshot(self):
        self.meters["new"].health.probe = Probe(self.now, 0.01, self.problem)
        return json.loads(json.dumps(self.snapshot()))

    def status(self, *others):
        return merge(worker.probed_snapshot() for worker in (self, *others))

    def verdict(self):
        return "{answer}: {reason}".format(**self.status()["raise_weight"])

    def unmet(self):
        return [line["name"] for line in self.status()["raise_weight"]["conditions"] if not line["met"]]
