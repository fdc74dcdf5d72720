"""Prometheus metrics of one worker, and the sum of several. See docs/observability.md."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, TypedDict

from aiohttp import web

from gateway.protocol.envelope import LIST_KEYS, LISTEN, MODERN_VERSION, MRTR_METHODS
from gateway.telemetry.report import CallReport, alike

if TYPE_CHECKING:
    from prometheus_client import Metric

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


Labels = tuple[str, ...]
Snapshot = dict[str, MetricFamily]
"""One worker's metrics by name, as plain data that can be sent to another process."""


class _HistogramCollector:
    """Keeps a histogram for each set of labels, without the locks and bucket walks of `Histogram`."""

    def __init__(self, name: str, help: str, bounds: tuple[float, ...]) -> None:
        self._name, self._help, self._bounds = name, help, bounds
        self._counts: defaultdict[Labels, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self._sums: defaultdict[Labels, float] = defaultdict(float)

    def observe(self, labels: Labels, values: list[float]) -> None:
        counts, bounds = self._counts[labels], self._bounds
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self._sums[labels] += sum(values)

    def collect(self) -> Iterable["Metric"]:
        from prometheus_client.core import HistogramMetricFamily

        family = HistogramMetricFamily(self._name, self._help, labels=_LABELS)
        limits = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, counts in self._counts.items():
            family.add_metric(labels, list(zip(limits, accumulate(counts), strict=True)), self._sums[labels])
        return [family]


class Metrics:
    """Turns one worker's call reports into Prometheus metrics.

    `catch_up` is called before each snapshot, to bring in the reports that are still held back.
    """

    def __init__(self, catch_up: Callable[[], None] = lambda: None) -> None:
        from prometheus_client import CollectorRegistry, Counter, ProcessCollector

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
        self._server = _HistogramCollector(
            "eragate_server_seconds",
            "Time that a call spent in the server, over all its rounds.",
            SERVER_BUCKETS,
        )
        self._person = _HistogramCollector(
            "eragate_person_seconds",
            "Time that a call waited for its client's answers, if it asked for any.",
            PERSON_BUCKETS,
        )
        registry.register(self._server)
        registry.register(self._person)
        self._catch_up = catch_up
        self._methods = set(_METHODS)
        self._versions = {MODERN_VERSION}

    def observe(self, *reports: CallReport) -> None:
        for group in alike(
            reports, "client.era", "client.protocol", "method", "upstream", "outcome", "mount"
        ):
            self._count(group)

    def _count(self, group: list[CallReport]) -> None:
        report = group[0]
        era, version, method = report.client.era, report.client.protocol, report.method
        # A client can claim anything, so a value becomes a label only once a server or the gateway took it.
        if version not in self._versions:
            version = _admit(version, self._versions, VERSION_LABELS) if era == "legacy" else OTHER
        if method not in self._methods:
            method = _admit(method, self._methods, METHOD_LABELS) if report.outcome == "ok" else OTHER
        self._calls.labels(era, version, method, report.upstream, report.outcome, report.mount).inc(
            len(group)
        )
        labels = era, method, report.upstream, report.mount
        if asked := sum(each.asked for each in group):
            self._asked.labels(*labels).inc(asked)
        self._server.observe(labels, [each.server_seconds for each in group])
        if waits := [each.person_seconds for each in group if each.person_seconds]:
            self._person.observe(labels, waits)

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


def exposition(snapshots: Iterable[Snapshot]) -> bytes:
    """The sum of the snapshots, in Prometheus's text format."""
    from prometheus_client import Metric, generate_latest

    families: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for snapshot in snapshots:
        for name, family in snapshot.items():
            families[name] = Metric(name, family["help"], family["type"])
            for sample, labels, value in family["samples"]:
                key = (name, sample, tuple(sorted(labels.items())))
                totals[key] = totals.get(key, 0) + value
    for (name, sample, pairs), total in totals.items():
        families[name].add_sample(sample, dict(pairs), total)

    class SummedCollector:
        """Hands the summed families to `generate_latest`."""

        def collect(self) -> Iterable[Metric]:
            return families.values()

    return generate_latest(SummedCollector())


def _admit(value: str, known: set[str], limit: int) -> str:
    if len(known) >= limit or len(value) > LABEL_CHARACTERS or not value.isprintable():
        return OTHER
    known.add(value)
    return value
