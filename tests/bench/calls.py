"""Section: every workload on every arm, in interleaved rounds."""

from contextlib import AsyncExitStack
from math import ceil
from statistics import median

from tests.bench.arms import ARMS, CANNOT_ASK, PEERS, server
from tests.bench.call_targets import targets
from tests.bench.clients import FAILURES
from tests.bench.load import loaded, turns
from tests.bench.report import MIB, NOTHING, Findings, progress, ratios, spread, table
from tests.bench.workloads import WORKLOADS

CALLS_FOR_P99 = 100


async def measure(options):
    data = {}
    async with server() as upstream, AsyncExitStack() as opened:
        loads = {
            name: await opened.enter_async_context(loaded(ARMS[name](upstream), options.concurrency))
            for name in options.arms
        }
        for name in options.workloads:
            progress(f"  {name}")
            able = {arm: it for arm, it in loads.items() if name != "elicitation" or arm not in CANNOT_ASK}
            data[name] = await compare(able, WORKLOADS[name][1], options)
    legend = (
        f"The median of {options.rounds} interleaved rounds (and quartiles). CPU and memory are those of "
        f"the proxy's process tree, with {options.concurrency} concurrent sessions. Latency is of one call "
        f"at a time; added is over direct, and p99 needs {CALLS_FOR_P99} calls."
    )
    tables = [f"### {WORKLOADS[name][0]}\n\n{describe(arms)}" for name, arms in data.items()]
    return Findings("\n\n".join(["## Calls", legend, *tables]), data, list(targets(data)))


async def compare(loads, workload, options):
    sizes, bursts, failed = {}, {name: [] for name in loads}, {}
    for name in turns(loads, 1 + options.rounds):
        load = loads[name]
        try:
            if name not in sizes:
                sizes[name] = await load.warm_up(workload, options.seconds)
            elif name not in failed:
                together = await load.burst(workload, sizes[name])
                bursts[name].append((together, await load.burst(workload, ceil(sizes[name] / 4), alone=True)))
        except FAILURES as problem:
            if name not in PEERS:
                raise
            sizes[name], failed[name] = 0, {"failed": repr(problem)}
    return {name: failed.get(name) or summarise(loads[name].arm, bursts[name]) for name in loads}


def summarise(arm, bursts):
    latencies = sorted(seconds * 1000 for _, alone in bursts for seconds in alone.latencies)
    return {
        "calls": sum(len(together.latencies) for together, _ in bursts),
        "cpu_us": arm.proxy and [together.cpu_us for together, _ in bursts],
        "store_cpu_us": arm.store and [together.store_cpu_us for together, _ in bursts],
        "calls_a_second": [together.rate for together, _ in bursts],
        "p50_ms": median(latencies),
        "p99_ms": latencies[ceil(len(latencies) * 0.99) - 1] if len(latencies) >= CALLS_FOR_P99 else None,
        "memory_bytes": arm.proxy and arm.proxy.memory_bytes(),
    }


def describe(arms):
    direct, relay = arms.get("direct", {}), arms.get("relay")

    def row(name, it):
        cpu, memory = it.get("cpu_us"), it.get("memory_bytes")
        added = {
            f"Added {at}, ms": f"{it[key] - direct[key]:,.2f}"
            if it.get(key) and direct.get(key) and cpu
            else NOTHING
            for at, key in (("p50", "p50_ms"), ("p99", "p99_ms"))
        }
        return {
            "Arm": name,
            "CPU a call, µs": spread(cpu) if cpu else NOTHING,
            "Times the relay": spread(ratios(cpu, relay["cpu_us"]), 2)
            if cpu and relay and it is not relay
            else NOTHING,
            "Calls a second": spread(it["calls_a_second"], 0 if min(it["calls_a_second"]) >= 10 else 1),
            "p50, ms": f"{it['p50_ms']:,.2f}",
            **added,
            "Memory, MiB": f"{memory / MIB:,.0f}" if memory else NOTHING,
        }

    rows = [row(name, it) for name, it in arms.items() if "failed" not in it]
    notes = [f"{name} failed: `{it['failed']}`" for name, it in arms.items() if "failed" in it]
    if store := arms.get("eragate-redis"):
        notes.append(f"Redis itself adds {spread(store['store_cpu_us'])} µs of CPU a call.")
    return "\n\n".join([table(rows), *notes] if rows else notes)
