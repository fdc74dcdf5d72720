"""Runs a scenario on two arms, step by step, and judges what came back."""

import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import count
from operator import methodcaller
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from gateway.compare import paths
from gateway.compare.answer import answer_of
from gateway.compare.arm import Arm, TimedRun
from gateway.compare.diff import Difference, Level, differences, document_of
from gateway.compare.documents import INDEXED_BY
from gateway.compare.findings import (
    ArmMeasurements,
    ArmSummary,
    ComparisonFindings,
    Gate,
    MessageArrow,
    StepCost,
    StepFindings,
    Trial,
)
from gateway.compare.noise import is_noise, without_echoes
from gateway.compare.saved import SavedArm, is_placeholder_for, saved_text
from gateway.compare.scenario import (
    Catalogue,
    Scenario,
    Step,
    check_root_arguments,
    derive_steps,
    read_only_tools,
    vouched_tools,
    with_distinct_titles,
)
from gateway.compare.stats import fails_more_often, fewest_pairs, shift, summarise_latency
from gateway.compare.trials import MISHAPS, Subject, put_to_person, run_trial, subject_for
from gateway.compare.wire import ArmTarget, Traffic
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.settings.models import CannotRun
from gateway.telemetry.caption import caption
from gateway.telemetry.report import outcome_of

CONTROLS = 5
COLD_STARTS = 12
COLD_START = "cold start"

_STRICT = Gate()
_Runs = tuple[list[TimedRun], list[TimedRun]]

ReportProgress = Callable[[str, int, int], None]
"""Told what is running, and how many pairs of runs are done out of how many."""


Side = Arm | SavedArm


class _Plan(NamedTuple):
    """What to run, given what the arms list."""

    scenario: Scenario
    catalogues: list[Catalogue]
    steps: list[tuple[Step, int]]
    """Each with how often it runs."""
    switched_off: int


async def _plan(arms: Sequence[Side], scenario: Scenario | None, repeats: int) -> _Plan:
    catalogues = [await arm.catalogue(scenario.first_roots if scenario else ()) for arm in arms]
    read_only, vouched = read_only_tools(*catalogues), vouched_tools(*catalogues)
    written = len(scenario.steps) if scenario else 0
    scenario = scenario or Scenario(lists=True, steps=tuple(derive_steps(catalogues[0], read_only)))
    for arm, catalogue in zip(arms, catalogues, strict=True):
        if arm.version == MODERN_VERSION:
            check_root_arguments(scenario, catalogue)
    offered = {key for catalogue in catalogues for key in catalogue} or {"tools"}
    # A file holds every list, since it must say what its arm offers to any later comparison.
    wanted = [
        method for method, key in LIST_KEYS.items() if len(arms) == 1 or (scenario.lists and key in offered)
    ]
    enabled = [
        step
        for step in with_distinct_titles(scenario.steps, [COLD_START, *LIST_KEYS])
        if step.is_on(vouched) and all(arm.has(step) for arm in arms if isinstance(arm, SavedArm))
    ]
    steps = [*(Step(method=method) for method in wanted), *enabled]
    runs = [(step, repeats if step.may_repeat(read_only) else 1) for step in steps]
    return _Plan(scenario, catalogues, runs, written and written - len(enabled))


async def save(arm: Arm, scenario: Scenario | None, progress: ReportProgress) -> bytes:
    """The arm's behaviour as the content of a file, with the noise that its control runs show."""
    plan, done = await _plan([arm], scenario, CONTROLS), []
    for number, (step, times) in enumerate(plan.steps):
        progress(step.title, number, len(plan.steps))
        runs = []
        for _ in range(times):
            runs.append(run := await arm.run(step, plan.scenario.roots_of(step)))
            if run.is_unanswered and run.response.error:
                raise arm.blamed(f"step {step.title!r}", run.response.error.message)
        done.append((step, runs))
    return saved_text(arm.target.description, arm.version, scenario, done)


async def study(
    a: Side,
    b: Side,
    scenario: Scenario | None,
    ignore: tuple[str, ...],
    repeats: int,
    progress: ReportProgress,
    gate: Gate = _STRICT,
    tried: Sequence[Arm] = (),
) -> ComparisonFindings:
    """Run the scenario, or one derived from A's lists. `repeats` is at least 2, for A's control run.

    `tried` are the arms of the trials: none, or A and B, and perhaps A with a store.
    """
    plan = await _plan([a, b], scenario, repeats)
    scenario = plan.scenario.model_copy(update={"ignore": plan.scenario.ignore + ignore})
    timed = 1 + sum(times > 1 for _, times in plan.steps)
    if gate.max_slower is not None and repeats < fewest_pairs(timed):
        raise CannotRun(
            f"--max-slower could measure nothing: it needs --repeats {fewest_pairs(timed)} or more"
        )
    cold_starts = min(repeats, COLD_STARTS) if isinstance(a, Arm) and isinstance(b, Arm) else 0
    total = cold_starts + sum(times for _, times in plan.steps) + len(MISHAPS) * bool(tried)
    done = count()

    async def interleave(name: str, times: int, run_on: Callable[[Any], Awaitable[TimedRun]]) -> _Runs:
        runs: dict[Side, list[TimedRun]] = {a: [], b: []}
        for turn in range(times):
            progress(name, next(done), total)
            # A coin decides who goes first, since a busy machine's rhythm can fall in with a fixed order and
            # favour one arm. A opens, so that a clock that ticks before B's first run ticks between A's runs.
            for arm in (b, a) if turn and random.getrandbits(1) else (a, b):
                run = await run_on(arm)
                runs[arm].append(run if turn < CONTROLS or run.is_unanswered else _time_only(run, runs[arm]))
            if runs[a][-1].is_unanswered or runs[b][-1].is_unanswered:
                break
        return runs[a], runs[b]

    judge = partial(_judge, scenario, (a.version, b.version), a.older.level if a.older else None, timed)
    judged, subjects = [], []
    for step, times in plan.steps:
        roots = scenario.roots_of(step)
        runs = await interleave(step.title, times, methodcaller("run", step, roots))
        judged.append((step, found := judge(step, *runs)))
        asked = {len(put_to_person(its[0].questions)) for its in runs}
        if times > 1 and len(asked) == 1 and not (found.a.failed_runs or found.b.failed_runs):
            subjects.append(Subject(step, roots, asked.pop()))
    cold = await interleave(COLD_START, cold_starts, Arm.run_cold)
    trials = []
    for mishap in MISHAPS if tried else ():
        progress(mishap.name, next(done), total)
        subject = subject_for(mishap, subjects)
        results = [await run_trial(mishap, arm, subject) for arm in tried]
        trials.append(Trial(mishap.name, subject.step.title if subject else None, *results))
    findings = ComparisonFindings(
        same=not any(found.differences for _, found in judged),
        gate=gate,
        route=_route(a.target, b.target),
        a=ArmSummary(a.target.description, a.version),
        b=ArmSummary(b.target.description, b.version),
        cold_start=_cost(COLD_START, *cold, timed) if cold_starts else None,
        steps=[found for _, found in judged],
        steps_switched_off=plan.switched_off,
        trials=trials,
        **_coverage(plan.catalogues, judged),
    )
    findings.passed = not any(gate.failing(cost) or gate.too_slow(cost) for cost in findings.costs)
    findings.answer = answer_of(findings)
    return findings


def _route(a: ArmTarget, b: ArmTarget) -> str:
    ways = f"Both arms were reached {a.way}" if a.way == b.way else f"A was reached {a.way}, and B {b.way}"
    rtt = max(a.rtt_seconds, b.rtt_seconds)
    return ways + (f", with {rtt * 1000:g} ms added to each round trip." if rtt else ".")


def _coverage(catalogues: list[Catalogue], judged: list[tuple[Step, StepFindings]]) -> dict[str, Any]:
    """Which of the listed tools, resources and prompts the steps have tried."""

    def listed(key: str) -> set[str]:
        return {str(item.get(INDEXED_BY[key])) for each in catalogues for item in each.get(key, ())}

    def named(method: str, only_working: bool = False) -> set[str]:
        requests = (step.request() for step, found in judged if _ever_worked(found) or not only_working)
        return {str(params.get("name", params.get("uri"))) for it, params in requests if it == method}

    tools, resources, prompts = listed("tools"), listed("resources"), listed("prompts")
    called, read, got = tools & named("tools/call"), named("resources/read"), prompts & named("prompts/get")
    return {
        "tools_called": sorted(called),
        "tools_not_called": sorted(tools - called),
        "tools_only_failing": sorted(called - named("tools/call", only_working=True)),
        # A resource that comes from a template is in no list, and counts once it has been read.
        "resources_read": sorted((resources & read) | named("resources/read", only_working=True)),
        "resources_not_read": sorted(resources - read),
        "prompts_called": sorted(got),
        "prompts_not_called": sorted(prompts - got),
    }


def _ever_worked(cost: StepCost) -> bool:
    return any(arm.failed_runs < arm.runs for arm in (cost.a, cost.b))


def _time_only(run: TimedRun, earlier: Sequence[TimedRun]) -> TimedRun:
    """A late run with only its time kept, to save memory, unless it ended in a new way."""
    alike = next((it for it in earlier if outcome_of(it.response) == outcome_of(run.response)), run)
    return TimedRun(alike.response, alike.questions, Traffic(), run.ms)


def _judge(
    scenario: Scenario,
    versions: tuple[str, str],
    level: Level | None,
    timed: int,
    step: Step,
    a: list[TimedRun],
    b: list[TimedRun],
) -> StepFindings:
    """Sort one step's differences into real, expected and noise. `timed` rows of the report are repeated."""
    method = step.request()[0]
    ignore = scenario.ignore + step.ignore
    scoped = tuple(_scope_paths(scenario, step)) if versions.count(MODERN_VERSION) == 1 else ()

    def diff(first: TimedRun, second: TimedRun) -> list[Difference]:
        questions = first.questions, second.questions
        found = differences(method, first.response, second.response, ignore, versions, questions, level)
        return [replace(it, expected=True) if _is_under(it, scoped) else it for it in found]

    cost, unanswered = _cost(step.title, a, b, timed), []
    if silent := " and ".join(label for label, runs in (("A", a), ("B", b)) if runs[-1].is_unanswered):
        answers = document_of(a[-1].response, ()), document_of(b[-1].response, ())
        unanswered = [Difference("$", "outcome", *answers, breaking=True, reason=f"{silent} gave no answer")]
        a, b = a[:-1], b[:-1]
    found = diff(a[0], b[0]) if a else []
    suspect = [it for it in found if not it.expected]
    controls = [[it for it in diff(run, b[0]) if not it.expected] for run in a[1:CONTROLS] if suspect]
    is_saved = None in (cost.a.latency, cost.b.latency)
    noise = [it for it in suspect if (is_saved and is_placeholder_for(it)) or is_noise(it, controls)]
    noisy = {it.path for it in noise}
    real = [it for it in suspect if it.path not in noisy]
    if odd := _odd_pair(a, b, timed):
        # An outcome that seemed to be noise is real after all.
        settled = {it.path for it in (*real, *(it for it in noise if it.kind != "outcome"))}
        real += [it for it in diff(*odd) if not it.expected and it.path not in settled]
    return StepFindings(
        **asdict(cost),
        differences=unanswered + without_echoes(real),
        expected=[replace(it, breaking=False, reason="") for it in found if it.expected],
        noise=[replace(it, breaking=False, reason="") for it in without_echoes(noise)],
    )


def _odd_pair(a: list[TimedRun], b: list[TimedRun], timed: int) -> tuple[TimedRun, TimedRun] | None:
    """Two runs which show that B now and then ends as A never does, or fails far more often than A."""
    seen = {outcome_of(run.response) for run in a}
    for run in b:
        if outcome_of(run.response) not in seen:
            return a[0], run
    if fails_more_often(list(map(_failed, a)), list(map(_failed, b)), timed):
        return next(run for run in a if not _failed(run)), next(filter(_failed, b))
    return None


def _failed(run: TimedRun) -> bool:
    return outcome_of(run.response) != "ok"


def _scope_paths(scenario: Scenario, step: Step) -> Iterator[paths.Path]:
    """The paths that `root_argument` explains: one era asks for roots where the other takes an argument."""
    if step.root_argument:
        yield "questions", "roots/list"
    if step.method == "tools/list":
        for tool, argument in scenario.root_arguments.items():
            yield from (("tools", tool, "inputSchema", part, argument) for part in ("properties", "required"))


def _is_under(difference: Difference, places: Sequence[paths.Path]) -> bool:
    written = map(paths.write, places)
    return any(f"{difference.path}.".startswith((f"{it}.", f"{it}[")) for it in written)


def _cost(name: str, a: list[TimedRun], b: list[TimedRun], timed: int) -> StepCost:
    first, second = _measurements(a), _measurements(b)
    gap = (
        first.latency and second.latency and shift(first.latency.samples_ms, second.latency.samples_ms, timed)
    )
    return StepCost(name, first, second, gap or None)


def _measurements(runs: list[TimedRun]) -> ArmMeasurements:
    traffic = runs[0].traffic
    sequence = [
        MessageArrow("client" if it.sent else "server", caption(it.message), it.size)
        for it in traffic.crossings
    ]
    times = [run.ms for run in runs if run.ms is not None]
    return ArmMeasurements(
        outcome_of(runs[0].response),
        traffic.exchanges,
        len(sequence),
        traffic.size,
        summarise_latency(times) if times else None,
        sequence,
        sum(map(_failed, runs)),
        len(runs),
    )
