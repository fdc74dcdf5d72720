"""Prometheus metrics of one worker, and the sum of several. See docs/observability.md."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypedDict

from aiohttp import web

from gateway.protocol.envelope import LIST_KEYS, LISTEN, MODERN_VERSION, MRTR_METHODS
from gateway.telemetry.report import CallReport

SERVER_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
PERSON_BUCKETS = (0.1, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
METHOD_LABELS = 40
VERSION_LABELS = 8
LABEL_CHARACTERS = 64
OTHER = "other"

_LABELS = ("era", "method", "upstream", "mount")
_METHODS = {*MRTR_METHODS, *LIST_KEYS, LISTEN, "server/discover", "completion/complete"}
_PROCESS_METRICS = ("process_cpu_seconds", "process_resident_memory_bytes", "process_open_fds")


class MetricFamily(TypedDict):
    """One metric with all its samples, as plain data."""

    type: str
    help: str
    samples: list[tuple[str, dict[str, str], float]]


Snapshot = dict[str, MetricFamily]
"""One worker's metrics by name, as plain data that can be sent to another process."""


class Metrics:
    """Turns one worker's call reports into Prometheus metrics."""

    def __init__(self, catch_up: Callable[[], None] = lambda: None) -> None:
        """`catch_up` is called before each snapshot, to bring in the reports that are still held back."""
        from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._calls = Counter(
            "eragate_calls",
            "Finished calls.",
            ("era", "version", "method", "upstream", "outcome", "mount"),
            registry=registry,
        )
        self._asked = Counter(
            "eragate_asked", "Calls that ended with a question open.", _LABELS, registry=registry
        )
        self._server = Histogram(
            "eragate_server_seconds",
            "Time that a call spent in the server, over all its rounds.",
            _LABELS,
            buckets=SERVER_BUCKETS,
            registry=registry,
        )
        self._person = Histogram(
            "eragate_person_seconds",
            "Time that a call waited for its client's answers, if it asked for any.",
            _LABELS,
            buckets=PERSON_BUCKETS,
            registry=registry,
        )
        self._catch_up = catch_up
        self._methods = set(_METHODS)
        self._versions = {MODERN_VERSION}

    def observe(self, report: CallReport) -> None:
        era, version, method = report.client.era, report.client.protocol, report.method
        # A client can claim anything, so a value becomes a label only once a server or the gateway took it.
        if version not in self._versions:
            version = _admit(version, self._versions, VERSION_LABELS) if era == "legacy" else OTHER
        if method not in self._methods:
            method = _admit(method, self._methods, METHOD_LABELS) if report.outcome == "ok" else OTHER
        self._calls.labels(era, version, method, report.upstream, report.outcome, report.mount).inc()
        labels = era, method, report.upstream, report.mount
        if report.asked:
            self._asked.labels(*labels).inc()
        self._server.labels(*labels).observe(report.server_seconds)
        if report.person_seconds:
            self._person.labels(*labels).observe(report.person_seconds)

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        """Adds `eragate_<name>`, read at each scrape. The values of several workers are added up."""
        from prometheus_client import Gauge

        Gauge(f"eragate_{name}", help, registry=self._registry).set_function(read)

    def snapshot(self) -> Snapshot:
        self._catch_up()
        return {
            family.name: MetricFamily(
                type=family.type,
                help=family.documentation,
                samples=[(s.name, s.labels, s.value) for s in family.samples if s.name != created],
            )
            for family in self._registry.collect()
            if family.name.startswith(("eragate_", *_PROCESS_METRICS))
            for created in [family.name + "_created"]  # This sample is a time, which cannot be added up.
        }

    def routes(self, others: Callable[[], Awaitable[Iterable[Snapshot]]] | None = None) -> list[web.RouteDef]:
        """`/metrics`: the sum of this worker's snapshot and of those that `others` fetches."""

        async def scrape(request: web.Request) -> web.Response:
            body = exposition([self.snapshot(), *(await others() if others else ())])
            content_type = "text/plain; version=0.0.4"
            return web.Response(body=body, content_type=content_type, charset="utf-8")

        return [web.get("/metrics", scrape)]


def add_counters(total: Snapshot, dead: Snapshot) -> Snapshot:
    """Add a dead worker's counters to `total`. A sum that fell would read as a reset of the counter."""
    return _summed([total, {name: family for name, family in dead.items() if family["type"] != "gauge"}])


def _summed(snapshots: Iterable[Snapshot]) -> Snapshot:
    summed: Snapshot = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for snapshot in snapshots:
        for name, family in snapshot.items():
            summed[name] = {**family, "samples": []}
            for sample, labels, value in family["samples"]:
                key = (name, sample, tuple(sorted(labels.items())))
                totals[key] = totals.get(key, 0) + value
    for (name, sample, pairs), total in totals.items():
        summed[name]["samples"].append((sample, dict(pairs), total))
    return summed


def exposition(snapshots: Iterable[Snapshot]) -> bytes:
    """The sum of the snapshots, in Prometheus's text format."""
    from prometheus_client import Metric, generate_latest

    class SummedCollector:
        """Hands the summed families to `generate_latest`."""

        def collect(self) -> Iterable[Metric]:
            for name, family in _summed(snapshots).items():
                metric = Metric(name, family["help"], family["type"])
                for sample in family["samples"]:
                    metric.add_sample(*sample)
                yield metric

    return generate_latest(SummedCollector())


def _admit(value: str, known: set[str], limit: int) -> str:
    if len(known) >= limit or len(value) > LABEL_CHARACTERS or not value.isprintable():
        return OTHER
    known.add(value)
    return value
