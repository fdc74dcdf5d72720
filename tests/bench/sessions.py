"""Section: what an idle session costs, and whether many of them slow a call."""

import random
from statistics import median

from redis.asyncio import Redis

from tests.bench.arms import ARMS, eragate, server
from tests.bench.load import loaded, open_sessions, turns
from tests.bench.report import KIB, NOTHING, Findings, Target, ratios, spread, table
from tests.bench.workloads import small

FEW = 100
SAME = 1.05
MOST_KIB = 2.5


async def measure(options):
    async with server() as upstream:
        async with loaded(eragate(upstream), FEW) as few, loaded(eragate(upstream), FEW) as many:
            data = {"eragate": await fill(many, options.sessions, options)}
            cpu = await compare({"few": few, "many": many}, options)
        if "eragate-redis" in options.arms:
            async with loaded(ARMS["eragate-redis"](upstream), FEW) as stored:
                data["eragate-redis"] = await fill(stored, options.redis_sessions, options)
    kib, slowdown = data["eragate"]["bytes"] / KIB, ratios(cpu["many"], cpu["few"])
    calls = [
        {"Sessions": f"{count:,}", "CPU a small call, µs": spread(cpu[name])}
        for name, count in (("few", FEW), ("many", options.sessions))
    ]
    return Findings(
        "\n\n".join(["## Idle sessions", table([row(*item) for item in data.items()]), table(calls)]),
        data | {"cpu_us": cpu},
        [
            Target("An idle session", f"at most {MOST_KIB} KiB", f"{kib:.2f} KiB", kib <= MOST_KIB),
            Target(
                f"CPU a call at {options.sessions:,} sessions",
                f"as at {FEW} (at most {SAME} times)",
                spread(slowdown, 2),
                median(slowdown) <= SAME,
            ),
        ],
    )


async def fill(load, sessions, options):
    """Open sessions until there are that many. Returns the cost of one."""
    arm, added = load.arm, sessions - FEW
    await load.warm_up(small, options.seconds)
    before = await usage(arm)
    load.clients += await open_sessions(arm, load.clients[0].http, added, options.concurrency)
    after = await usage(arm)
    return {"sessions": sessions} | {key: (after[key] - before[key]) / added for key in before}


async def usage(arm):
    used = {"bytes": arm.proxy.memory_bytes(), "start_cpu_us": arm.proxy.cpu_seconds() * 1e6}
    if arm.store:
        async with Redis.from_url(arm.store_url, protocol=2) as redis:
            used["store_bytes"] = (await redis.info("memory"))["used_memory"]
        used["store_start_cpu_us"] = arm.store.cpu_seconds() * 1e6
    return used


async def compare(loads, options):
    """Each call is in a session picked at random, so that the large gateway has no warm cache to help it."""
    rng, cpu = random.Random(0), {name: [] for name in loads}
    everyone = {name: load.clients for name, load in loads.items()}
    for load in loads.values():
        load.clients = load.clients[: options.concurrency]
        calls = await load.warm_up(small, options.seconds)
    for name in turns(loads, options.rounds):
        burst = await loads[name].burst(lambda _, pool=everyone[name]: small(rng.choice(pool)), calls)
        cpu[name].append(burst.cpu_us)
    return cpu


def row(name, cost):
    columns = {
        "sessions": "Sessions",
        "bytes": "Gateway bytes each",
        "store_bytes": "Redis bytes each",
        "start_cpu_us": "Gateway CPU a start, µs",
        "store_start_cpu_us": "Redis CPU a start, µs",
    }
    return {"Arm": name} | {
        title: f"{cost[key]:,.0f}" if key in cost else NOTHING for key, title in columns.items()
    }
