"""What moving from A to B gains, loses and leaves alone, from the measurements and nothing else."""

from gateway.compare.findings import Answer, Claim, ComparisonFindings, StepCost, counted, some_of

NOTABLE = 0.05
"""A smaller part of A's time or bytes may be measurable, but is no reason to move or to stay."""
_NAMED = 3
_OUTCOMES = ("finished", "finished after starting again", "failed")


def answer_of(findings: ComparisonFindings) -> Answer:
    answer = Answer()
    _add_behaviour(findings, answer)
    for trial in findings.trials:
        if "not run" not in (trial.a.outcome, trial.b.outcome):
            a, b = ((_OUTCOMES.index(it.outcome), it.first_rounds) for it in (trial.a, trial.b))
            if trial.a.outcome == trial.b.outcome == "failed":
                answer.same.append(Claim(f"{trial.name}: both failed.", "trials"))
            elif a == b:
                answer.same.append(Claim(f"{trial.name}: both {trial.b.words}.", "trials"))
            else:
                claim = Claim(f"{trial.name}: B {trial.b.outcome}, and A {trial.a.outcome}.", "trials")
                if trial.a.outcome != "failed" != trial.b.outcome and a[1] != b[1]:
                    claim.text += f" The first round {trial.b.ran} in B; in A it {trial.a.ran}."
                (answer.gains if b < a else answer.loses).append(claim)
    if cold := findings.cold_start:
        alike = [it for it in findings.steps if all(each.kind != "outcome" for each in it.differences)]
        if not (cold.a.failed_runs or cold.b.failed_runs):
            _add_times([cold], "A cold start", answer)
        _add_times([*alike], "", answer)
        _add_bytes([*alike], answer)
    return answer


def _add_behaviour(findings: ComparisonFindings, answer: Answer) -> None:
    found = [(step, it) for step in findings.steps for it in step.differences]
    if breaking := [step.name for step, it in found if it.breaking]:
        where = some_of(list(dict.fromkeys(breaking)), _NAMED)
        answer.loses.append(
            Claim(f"{counted(len(breaking), 'breaking difference')}, in {where}.", "differences")
        )
    if same := sum(not step.differences for step in findings.steps):
        answer.same.append(
            Claim(f"The answers, in {same} of {counted(len(findings.steps), 'step')}.", "steps")
        )
    if compatible := len(found) - len(breaking):
        text = f"{counted(compatible, 'compatible difference')}: nothing there breaks a client."
        answer.same.append(Claim(text, "differences"))


def _add_times(costs: list[StepCost], subject: str, answer: Answer) -> None:
    gaps: dict[str, dict[str, float]] = {"faster": {}, "slower": {}, "": {}}
    for cost in costs:
        if cost.shift and cost.a.latency:
            gap = cost.shift.median_ms
            is_notable = cost.shift.measurable and abs(gap) > NOTABLE * cost.a.latency.p50_ms
            gaps["" if not is_notable else "faster" if gap < 0 else "slower"][cost.name] = abs(gap)
    for way, claims in (("faster", answer.gains), ("slower", answer.loses)):
        if rows := gaps[way]:
            span = " to ".join(dict.fromkeys(f"{it(rows.values()):,.1f}" for it in (min, max)))
            names = f"{counted(len(rows), 'step')} ({some_of(list(rows), _NAMED)})"
            verb = "are" if len(rows) > 1 else "is"
            claims.append(Claim(f"{subject or names} {verb} {span} ms {way}.", "steps"))
    if rows := gaps[""]:
        what = subject.lower() or counted(len(rows), "step")
        answer.same.append(Claim(f"The time of {what}: no difference over {NOTABLE:.0%} was shown.", "steps"))


def _add_bytes(costs: list[StepCost], answer: Answer) -> None:
    a, b = sum(it.a.bytes for it in costs), sum(it.b.bytes for it in costs)
    if abs(b - a) > NOTABLE * a > 0:
        text = (
            f"The steps take {abs(b - a) / a:.0%} {'more' if b > a else 'fewer'} bytes: {b:,} for A's {a:,}."
        )
        (answer.loses if b > a else answer.gains).append(Claim(text, "steps"))
    elif a:
        answer.same.append(Claim(f"The bytes of the steps: {b:,} for A's {a:,}.", "steps"))
