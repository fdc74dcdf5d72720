"""What a comparison found. `--json` writes exactly this; each pair is A, then B."""

from typing import Literal

from msgspec import Struct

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
    """What was measured of one arm in one step. All but `latency` and `failed_runs` is of its first run."""

    outcome: Outcome
    exchanges: int
    messages: int
    bytes: int
    latency: LatencySummary
    sequence: list[MessageArrow]
    failed_runs: int


class StepCost(Struct):
    """What one step cost in each arm, and how their latencies differ."""

    name: str
    a: ArmMeasurements
    b: ArmMeasurements
    shift: LatencyShift | None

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
            return counted(len(self.differences), "difference")
        return "same error" if self.both_failed else "same"

    @property
    def both_failed(self) -> bool:
        return "ok" not in (self.a.outcome, self.b.outcome)

    @property
    def failure_rates(self) -> str:
        """How often each arm failed. Empty if neither did, or if the step ran only once."""
        runs = len(self.a.latency.samples_ms)
        if runs == 1 or not (self.a.failed_runs or self.b.failed_runs):
            return ""
        return f"B failed in {self.b.failed_runs} of {runs} runs, A in {self.a.failed_runs}"


class ComparisonFindings(Struct):
    """The verdict of a comparison, and all that it rests on."""

    same: bool
    a: ArmSummary
    b: ArmSummary
    cold_start: StepCost
    steps: list[StepFindings]
    tools_not_called: list[str]
    tools_called: list[str]
    tools_only_failing: list[str]
    """The called tools that never succeeded in either arm, so that only their errors were compared."""
    steps_switched_off: int

    @property
    def costs(self) -> list[StepCost]:
        return [self.cold_start, *self.steps]

    @property
    def tone(self) -> Literal["good", "unproven", "bad"]:
        """Sameness is unproven if there are tools and none was seen to work."""
        if not self.same:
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
            found = [len(step.differences) for step in self.steps if step.differences]
            behaviour = f"Different: {counted(sum(found), 'difference')} in {len(found)} of {steps}"
        return behaviour + self._coverage

    @property
    def _coverage(self) -> str:
        listed = len(self.tools_called) + len(self.tools_not_called)
        share = f"{len(self.tools_called)} of {counted(listed, 'tool')}"
        if not self.tools_called:
            return f", but no tool was tried ({share})" if listed else ""
        failing = len(self.tools_only_failing)
        return f"; {share} tried" + (f", of which {failing} only failed" if failing else "")

    def gaps(self, names_shown: int) -> list[str]:
        """Sentences on what the verdict does not cover, and how to cover it."""
        gaps = []
        if self.tools_only_failing:
            names = some_of(self.tools_only_failing, names_shown)
            gaps.append(f"Failed in both arms, so only errors were compared: {names}. Check the arguments.")
        if self.tools_not_called:
            gaps.append(f"Not called: {some_of(self.tools_not_called, names_shown)}.")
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


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: list[str], shown: int) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(printable, names[:shown])) + more
