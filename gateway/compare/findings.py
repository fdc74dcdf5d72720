"""What a comparison found. `--json` writes exactly this; each pair is A, then B."""

from typing import Literal

from msgspec import Struct, field

from gateway.compare.diff import Difference, Kind
from gateway.compare.stats import LatencyShift, LatencySummary
from gateway.protocol.faults import Outcome
from gateway.telemetry.caption import Caption, printable

KINDS: dict[Kind, str] = {
    "value": "changed",
    "type": "of another type",
    "missing": "only in A",
    "added": "only in B",
    "outcome": "another outcome",
}


class ArmSummary(Struct):
    """An arm as the reports name it, with the protocol version that it spoke."""

    description: str
    version: str


class MessageArrow(Struct):
    """One message in the sequence diagram of a step."""

    sender: Literal["client", "server"]
    caption: Caption
    bytes: int


class ArmMeasurements(Struct):
    """What was measured of one arm in one step. The counts of traffic are of its first run."""

    outcome: Outcome
    exchanges: int
    messages: int
    bytes: int
    latency: LatencySummary | None
    """None for a saved file, whose counts are 0."""
    sequence: list[MessageArrow]
    failed_runs: int
    runs: int


class StepCost(Struct):
    """What one step cost in each arm, and how their latencies differ."""

    name: str
    a: ArmMeasurements
    b: ArmMeasurements
    shift: LatencyShift | None

    def is_slower(self, percent: float) -> bool:
        """Whether the whole interval lies more than `percent` above A's median."""
        if not (self.shift and self.shift.measurable and self.a.latency):
            return False
        return self.shift.low_ms > self.a.latency.p50_ms * percent / 100

    @property
    def latency_verdict(self) -> str:
        if self.shift is None:
            return "too few runs to tell"
        if self.shift.low_ms <= 0 <= self.shift.high_ms:
            return "no measurable difference"
        if not self.shift.measurable:
            return f"{self.shift.median_ms:+.2f}, may be chance"
        return f"{self.shift.median_ms:+.2f} ({self.shift.low_ms:+.2f} to {self.shift.high_ms:+.2f})"


class StepFindings(StepCost):
    """A step's cost, and its differences sorted into real, expected and noise."""

    differences: list[Difference]
    expected: list[Difference]
    noise: list[Difference]

    @property
    def verdict(self) -> str:
        if self.differences:
            breaking = sum(it.breaking for it in self.differences)
            counts = {"breaking": breaking, "compatible": len(self.differences) - breaking}
            return ", ".join(f"{number} {effect}" for effect, number in counts.items() if number)
        return "same error" if self.both_failed else "same"

    @property
    def both_failed(self) -> bool:
        return "ok" not in (self.a.outcome, self.b.outcome)

    @property
    def failure_rates(self) -> str:
        """How often each arm failed. Empty if neither did, or if the step ran only once."""
        runs = self.a.runs
        if runs == 1 or not (self.a.failed_runs or self.b.failed_runs):
            return ""
        return f"B failed in {self.b.failed_runs} of {runs} runs, A in {self.a.failed_runs}"


class TrialResult(Struct):
    """How one arm came through one trial."""

    outcome: Literal["finished", "finished after starting again", "failed", "not run"]
    first_rounds: int = 0
    """How often the call's first round was seen to run: by its first question, or else by its result."""
    reason: str = ""
    """Why the trial was not run, or why the last attempt that failed did."""

    @property
    def ran(self) -> str:
        usual = {0: "was not seen", 1: "ran once", 2: "ran twice"}
        return usual.get(self.first_rounds, f"ran {self.first_rounds} times")

    @property
    def words(self) -> str:
        return self.outcome if self.outcome == "not run" else f"{self.outcome}; the first round {self.ran}"


class Trial(Struct, omit_defaults=True):
    """One thing that was made to go wrong during `step`."""

    name: str
    step: str | None
    a: TrialResult
    b: TrialResult
    a_with_store: TrialResult | None = None

    @property
    def results(self) -> dict[str, TrialResult]:
        return {"A": self.a, "B": self.b} | (
            {"A with a store": self.a_with_store} if self.a_with_store else {}
        )


class Gate(Struct, frozen=True):
    """What makes a comparison fail."""

    fail_on: Literal["any", "breaking"] = "any"
    max_slower: float | None = None

    def failing(self, cost: StepCost) -> list[Difference]:
        found = cost.differences if isinstance(cost, StepFindings) else []
        return [it for it in found if it.breaking or self.fail_on == "any"]

    def too_slow(self, cost: StepCost) -> str | None:
        if self.max_slower is None or not (cost.is_slower(self.max_slower) and cost.a.latency):
            return None
        gap = f"{cost.latency_verdict} ms on A's {cost.a.latency.p50_ms:.2f}"
        return f"Slower than --max-slower {self.max_slower:g}: {printable(cost.name)}, {gap}."


class Claim(Struct):
    """One line of the answer, and the part of the report that it rests on."""

    text: str
    rests_on: Literal["steps", "differences", "trials"]


class Answer(Struct):
    """What moving from A to B brings."""

    gains: list[Claim] = []
    loses: list[Claim] = []
    same: list[Claim] = []

    @property
    def parts(self) -> dict[str, list[Claim]]:
        return {"Gains": self.gains, "Loses": self.loses, "Stays the same": self.same}


class ComparisonFindings(Struct, kw_only=True):
    """The verdict of a comparison, and all that it rests on."""

    same: bool
    passed: bool = True
    gate: Gate
    answer: Answer = field(default_factory=Answer)
    route: str
    """How each arm was reached."""
    a: ArmSummary
    b: ArmSummary
    cold_start: StepCost | None
    """None if an arm is a saved file, with which no cost is compared."""
    steps: list[StepFindings]
    tools_not_called: list[str]
    tools_called: list[str]
    tools_only_failing: list[str]
    """The called tools that never succeeded in either arm, so that only their errors were compared."""
    resources_not_read: list[str]
    resources_read: list[str]
    prompts_not_called: list[str]
    prompts_called: list[str]
    steps_switched_off: int
    trials: list[Trial]

    @property
    def costs(self) -> list[StepCost]:
        return [self.cold_start, *self.steps] if self.cold_start else [*self.steps]

    @property
    def tone(self) -> Literal["good", "unproven", "bad"]:
        """Sameness is unproven if there are tools and none was seen to work."""
        if not self.passed:
            return "bad"
        has_tools = self.tools_called or self.tools_not_called
        return "unproven" if has_tools and self.tools_called == self.tools_only_failing else "good"

    @property
    def verdict(self) -> str:
        steps = counted(len(self.steps), "step")
        if self.same:
            failing = sum(step.both_failed for step in self.steps)
            opening = "Same behaviour" if self.tone == "good" else "No difference"
            behaviour = f"{opening} in {steps}" + (f" (in {failing}, the same error)" if failing else "")
        else:
            found = [it for step in self.steps for it in step.differences]
            breaking = sum(it.breaking for it in found) or "none"
            differing = sum(bool(step.differences) for step in self.steps)
            how_many = f"{counted(len(found), 'difference')} ({breaking} breaking)"
            behaviour = f"Different: {how_many} in {differing} of {steps}"
        if any(map(self.gate.too_slow, self.costs)):
            behaviour = f"Too slow. {behaviour}"
        return behaviour + self._coverage

    @property
    def _coverage(self) -> str:
        kinds = {
            "tool": (self.tools_called, self.tools_not_called),
            "resource": (self.resources_read, self.resources_not_read),
            "prompt": (self.prompts_called, self.prompts_not_called),
        }
        shares = ", ".join(
            f"{len(tried)} of {counted(len(tried + others), noun)}"
            for noun, (tried, others) in kinds.items()
            if tried or others
        )
        if self.tools_not_called and not self.tools_called:
            return f", but no tool was tried ({shares})"
        failing = f", of which {counted(len(self.tools_only_failing), 'tool')} only failed"
        return shares and f"; {shares} tried" + (failing if self.tools_only_failing else "")

    def gaps(self, names_shown: int) -> list[str]:
        """Sentences on what was too slow, what the verdict does not cover, and how to cover it."""
        gaps = list(filter(None, map(self.gate.too_slow, self.costs)))
        if self.tools_only_failing:
            names = some_of(self.tools_only_failing, names_shown)
            gaps.append(f"Failed in both arms, so only errors were compared: {names}. Check the arguments.")
        if uncalled := self.tools_not_called + self.prompts_not_called:
            gaps.append(f"Not called: {some_of(uncalled, names_shown)}.")
        if self.resources_not_read:
            gaps.append(f"Not read: {some_of(self.resources_not_read, min(names_shown, 4))}.")
        if self.steps_switched_off:
            steps = counted(self.steps_switched_off, "step")
            gaps.append(
                f"Switched off in the scenario: {steps}. To run a step, remove its line with enabled."
            )
        elif self.tools_not_called:
            gaps.append(
                "To try them, write steps with --write-scenario FILE, or record real calls with "
                "eragate serve --record FILE. Then compare with --scenario FILE."
            )
        return gaps

    @property
    def set_aside(self) -> str:
        expected = counted(sum(len(step.expected) for step in self.steps), "difference")
        noise = counted(sum(len(step.noise) for step in self.steps), "noisy field")
        return f"Set aside: {expected} expected between these versions, and {noise}."


def effect_of(difference: Difference) -> str:
    return f"{'breaking' if difference.breaking else 'compatible'}: {difference.reason}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: list[str], shown: int) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(printable, names[:shown])) + more
