"""The targets for the CPU of a call. Those whose arms or workloads were not run are left out."""

from statistics import median

from tests.bench.arms import PEERS
from tests.bench.report import Target, at_most, ratios, spread


def targets(data):
    cpu = {(workload, arm): it.get("cpu_us") for workload, arms in data.items() for arm, it in arms.items()}

    def times(one, other):
        return cpu.get(one) and cpu.get(other) and ratios(cpu[one], cpu[other])

    for measure, limit, of, one, other in (
        ("CPU a small call", 1.25, "the relay", ("small", "eragate"), ("small", "relay")),
        ("CPU an elicitation", 1.6, "the relay", ("elicitation", "eragate"), ("elicitation", "relay")),
        ("CPU a 1 MiB result", 1.5, "the relay", ("1mib", "eragate"), ("1mib", "relay")),
        ("CPU a 10 MiB result", 12, "a 1 MiB one", ("10mib", "eragate"), ("1mib", "eragate")),
        ("CPU a small call with Redis", 1.1, "no store", ("small", "eragate-redis"), ("small", "eragate")),
    ):
        if values := times(one, other):
            yield at_most(measure, limit, of, values)
    for measure, workload, arm, of in (
        ("CPU a small call", "small", "mcpg", "mcpg"),
        ("CPU a 1 MiB result", "1mib", "mcpg", "mcpg"),
        ("CPU a cached `tools/list`", "list", "relay", "the relay"),
    ):
        if values := times((workload, "eragate"), (workload, arm)):
            yield Target(measure, f"below 1 times {of}", spread(values, 2), median(values) < 1)
    for workload, measure in (("small", "a small call"), ("elicitation", "an elicitation")):
        leads = {
            peer: values
            for peer in PEERS
            if cpu.get(("elicitation", peer)) and (values := times((workload, peer), (workload, "eragate")))
        }
        if leads:
            best = min(leads, key=lambda peer: median(leads[peer]))
            yield Target(
                f"CPU {measure} against the best peer that can elicit",
                "at least 10 times less",
                f"{spread(leads[best], 1)}, against {best}",
                median(leads[best]) >= 10,
            )
