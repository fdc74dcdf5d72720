"""Runs a scenario on two arms, step by step, and judges what came back."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from gateway.compare import paths
from gateway.compare.arm import Arm, TimedRun
from gateway.compare.diff import Difference, Level, differences
from gateway.compare.findings import (
    ArmMeasurements,
    ArmSummary,
    ComparisonFindings,
    MessageArrow,
    StepCost,
    StepFindings,
)
from gateway.compare.noise import is_noise, without_echoes
from gateway.compare.scenario import (
    Scenario,
    Step,
    check_root_arguments,
    derive_steps,
    read_only_tools,
    vouched_tools,
    with_distinct_titles,
)
from gateway.compare.stats import fails_more_often, shift, summarise_latency
from gateway.compare.wire import Traffic
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.telemetry.caption import caption
from gateway.telemetry.report import outcome_of

CONTROLS = 5
COLD_STARTS = 12
COLD_START = "cold start"

ReportProgress = Callable[[str, int, int], None]
"""Told what is running, and how many pairs of runs are done out of how many."""


async def study(
    a: Arm, b: Arm, scenario: Scenario | None, ignore: tuple[str, ...], repeats: int, progress: ReportProgress
) -> ComparisonFindings:
    """Run the scenario, or one derived from A's lists. `repeats` is at least 2, for A's control run."""
    roots = scenario.first_roots if scenario else ()
    catalogues = await a.catalogue(roots), await b.catalogue(roots)
    read_only = read_only_tools(*catalogues)
    scenario = scenario or Scenario(lists=True, steps=tuple(derive_steps(catalogues[0], read_only)))
    scenario = scenario.model_copy(update={"ignore": scenario.ignore + ignore})
    for arm, catalogue in zip((a, b), catalogues, strict=True):
        if arm.version == MODERN_VERSION:
            check_root_arguments(scenario, catalogue)
    offered = catalogues[0].keys() | catalogues[1].keys() or {"tools"}
    lists = [Step(method=method) for method, key in LIST_KEYS.items() if scenario.lists and key in offered]
    steps = with_distinct_titles(scenario.steps, [COLD_START, *(step.title for step in lists)])
    vouched = vouched_tools(*catalogues)
    enabled = [step for step in steps if step.is_on(vouched)]
    plan = [(step, repeats if step.may_repeat(read_only) else 1) for step in (*lists, *enabled)]
    cold_starts = min(repeats, COLD_STARTS)
    total = cold_starts + sum(times for _, times in plan)
    done = iter(range(total))

    async def interleave(step: Step | None, times: int) -> tuple[list[TimedRun], list[TimedRun]]:
        runs: dict[Arm, list[TimedRun]] = {a: [], b: []}
        for turn in range(times):
            progress(step.title if step else COLD_START, next(done), total)
            # A coin decides who goes first, since a busy machine's rhythm can fall in with a fixed order and
            # favour one arm. A opens, so that a clock that ticks before B's first run ticks between A's runs.
            for arm in (b, a) if turn and random.getrandbits(1) else (a, b):
                run = await (arm.run(step, scenario.roots_of(step)) if step else arm.run_cold())
                runs[arm].append(run if turn < CONTROLS else _time_only(run, runs[arm]))
        return runs[a], runs[b]

    timed = 1 + sum(times > 1 for _, times in plan)
    judge = partial(_judge, scenario, (a.version, b.version), a.older.level if a.older else None, timed)
    judged = [(step, judge(step, *await interleave(step, times))) for step, times in plan]
    cold_start = _cost(COLD_START, *await interleave(None, cold_starts), timed)
    listed = {str(tool.get("name")) for catalogue in catalogues for tool in catalogue.get("tools", ())}
    called = listed & {_tool_of(step) for step, _ in judged}
    worked = {_tool_of(step) for step, found in judged if _ever_worked(found)}
    return ComparisonFindings(
        same=not any(found.differences for _, found in judged),
        a=ArmSummary(a.target.description, a.version),
        b=ArmSummary(b.target.description, b.version),
        cold_start=cold_start,
        steps=[found for _, found in judged],
        tools_not_called=sorted(listed - called),
        tools_called=sorted(called),
        tools_only_failing=sorted(called - worked),
        steps_switched_off=len(scenario.steps) - len(enabled),
    )


def _tool_of(step: Step) -> str | None:
    method, params = step.request()
    return str(params.get("name")) if method == "tools/call" else None


def _ever_worked(cost: StepCost) -> bool:
    return any(arm.failed_runs < len(arm.latency.samples_ms) for arm in (cost.a, cost.b))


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

    found = diff(a[0], b[0])
    suspect = [it for it in found if not it.expected]
    controls = [[it for it in diff(run, b[0]) if not it.expected] for run in a[1:CONTROLS] if suspect]
    noise = [it for it in suspect if is_noise(it, controls)]
    noisy = {it.path for it in noise}
    real = [it for it in suspect if it.path not in noisy]
    if odd := _odd_pair(a, b, timed):
        # An outcome that seemed to be noise is real after all.
        settled = {it.path for it in (*real, *(it for it in noise if it.kind != "outcome"))}
        real += [it for it in diff(*odd) if not it.expected and it.path not in settled]
    cost = _cost(step.title, a, b, timed)
    expected = [it for it in found if it.expected]
    return StepFindings(
        cost.name, cost.a, cost.b, cost.shift, without_echoes(real), expected, without_echoes(noise)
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
    return StepCost(
        name, _measurements(a), _measurements(b), shift([run.ms for run in a], [run.ms for run in b], timed)
    )


def _measurements(runs: list[TimedRun]) -> ArmMeasurements:
    traffic = runs[0].traffic
    sequence = [
        MessageArrow("client" if it.sent else "server", caption(it.message), it.size)
        for it in traffic.crossings
    ]
    latency = summarise_latency([run.ms for run in runs])
    return ArmMeasurements(
        outcome_of(runs[0].response),
        traffic.exchanges,
        len(sequence),
        traffic.size,
        latency,
        sequence,
        sum(map(_failed, runs)),
    )
