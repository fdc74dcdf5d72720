"""The findings as files: one HTML page, with no script and nothing to fetch, and a JUnit report."""

import math
from pathlib import Path
from xml.etree import ElementTree

import jinja2

from gateway.compare.diff import Difference
from gateway.compare.excerpt import excerpts, grouped
from gateway.compare.findings import KINDS, ComparisonFindings, StepFindings, effect_of, some_of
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
    sides = (side for cost in findings.costs for side in (cost.a, cost.b))
    samples = [ms for side in sides if side.latency for ms in side.latency.samples_ms]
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
        axis=_LatencyAxis(samples or [1]),
        effect_of=effect_of,
        grouped=grouped,
        some_of=some_of,
        kinds=KINDS,
        excerpts=excerpts,
        dots=_DOTS,
    )


def junit(findings: ComparisonFindings) -> bytes:
    """A case for each step. One that passes the gate with differences has them as its output."""
    gate, root = findings.gate, ElementTree.Element("testsuites")
    costs = findings.steps if gate.max_slower is None else findings.costs
    suite = ElementTree.SubElement(
        root, "testsuite", name="eragate compare", tests=str(len(costs)), errors="0"
    )
    for cost in costs:
        case = ElementTree.SubElement(
            suite, "testcase", classname="eragate.compare", name=printable(cost.name)
        )
        case.set("time", f"{sum(cost.b.latency.samples_ms) / 1000 if cost.b.latency else 0:.3f}")
        if objections := [*map(_line, gate.failing(cost)), *filter(None, [gate.too_slow(cost)])]:
            ElementTree.SubElement(case, "failure", message=objections[0]).text = "\n".join(objections)
        found = cost.differences if isinstance(cost, StepFindings) and gate.fail_on == "breaking" else []
        if allowed := [_line(it) for it in found if not it.breaking]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(allowed)
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _line(difference: Difference) -> str:
    a, b = ("".join(piece.text for piece in excerpt) for excerpt in excerpts(difference, 240))
    return f"{printable(difference.path)} is {effect_of(difference)}. A: {a} B: {b}"
