"""The findings as one HTML file, with no script and nothing to fetch."""

import math
from pathlib import Path

import jinja2

from gateway.compare.excerpt import excerpts
from gateway.compare.findings import KINDS, ComparisonFindings, StepFindings
from gateway.telemetry.caption import printable

_DOTS = 60
"""The most runs that are plotted for one arm: enough to show the shape of a distribution."""


class _LatencyAxis:
    """The axis of the latency plot: logarithmic, so that a slow step does not flatten the rest."""

    def __init__(self, samples_ms: list[float]) -> None:
        least, most = max(min(samples_ms), 0.001), max(samples_ms)
        steps = (1, 2, 5) if most / least < 10 else (1, 3) if most / least < 100 else (1,)  # Labels must fit.
        marks = [step * 10.0**power for power in range(-3, 9) for step in steps]
        low, high = max(it for it in marks if it <= least), min(it for it in marks if it > most)
        self.ticks = [it for it in marks if low <= it <= high]

    def place(self, ms: float) -> str:
        low, high = self.ticks[0], self.ticks[-1]
        return f"{3 + 94 * math.log(max(ms, low) / low, high / low):.2f}%"


def render(findings: ComparisonFindings) -> str:
    samples = [ms for cost in findings.costs for side in (cost.a, cost.b) for ms in side.latency.samples_ms]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["printable"] = printable
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    conversations = [
        (number, cost, isinstance(cost, StepFindings) and bool(cost.differences))
        for number, cost in enumerate(findings.costs, 1)
    ]
    # The conversations worth reading come first: the steps that differ, then the longest.
    conversations.sort(key=lambda it: (it[2], it[1].a.messages + it[1].b.messages, it[0]), reverse=True)
    return template.render(
        findings=findings,
        conversations=conversations,
        axis=_LatencyAxis(samples),
        kinds=KINDS,
        excerpts=excerpts,
        dots=_DOTS,
    )
