"""Section: clients of every kind come and go for a long time, while the settings reload.

Each period of work ends in a rest that outlasts the gateway's timeouts, and then the gateway is measured.
So a buffer that a timeout bounds is empty in every sample, and what still grows is a leak.
"""

import asyncio
import random
from collections import Counter
from itertools import cycle
from time import monotonic

from tests.bench.clients import FAILURES, ModernClient, connections, together
from tests.bench.report import MIB, Findings, progress, table
from tests.bench.soak.gateway import LIFETIME_SECONDS, started
from tests.bench.soak.reloads import RELOADS
from tests.bench.soak.verdict import grown_objects, targets
from tests.bench.soak.visits import VISITS
from tests.bench.workloads import small

PERIODS = 10
REST_SECONDS = 2 * LIFETIME_SECONDS + 2
"""An abandoned question expires, and then the replay of its call does."""
STEPS_A_VISIT = 20
RELOAD_SECONDS = 0.5
LOST_AFTER_SECONDS = 20


class Soak:
    def __init__(self, gateway, http, options):
        self.gateway, self.http, self.options = gateway, http, options
        self.done, self.lost = Counter(), Counter()
        self._random, self._reloads = random.Random(0), cycle(RELOADS)

    async def work(self, seconds):
        until = monotonic() + seconds
        await together([self._operate(until), *(self._visit(until) for _ in range(self.options.concurrency))])

    async def rest(self):
        """After a reload a modern child starts with its first call. This one has it in every sample."""
        await small(ModernClient(self.http, self.gateway.url("modern-child")))
        await asyncio.sleep(REST_SECONDS)

    async def _visit(self, until):
        while monotonic() < until:
            [visit] = self._random.choices(VISITS, [it.weight for it in VISITS])
            client = visit.client(self.http, self.gateway.url(visit.mount))
            steps = self._random.choices(list(visit.steps), visit.steps.values(), k=STEPS_A_VISIT)
            for step in (type(client).open, *steps, type(client).close):
                await self._take(visit.title, step, client)
                await asyncio.sleep(self.options.soak_pause)

    async def _operate(self, until):
        while monotonic() < until:
            await self._take("The operator", next(self._reloads), self.gateway, self.http)
            await asyncio.sleep(RELOAD_SECONDS)

    async def _take(self, who, step, *arguments):
        self.done[who, step.__name__] += 1
        try:
            async with asyncio.timeout(LOST_AFTER_SECONDS):
                await step(*arguments)
        except FAILURES as problem:
            self.lost[who, step.__name__] += 1
            progress(f"  {who}: lost in {step.__name__}: {problem!r}")


async def measure(options):
    samples = []
    async with started() as gateway, connections() as http:
        soak, began = Soak(gateway, http, options), monotonic()
        for _ in range(PERIODS):
            await soak.work(options.soak_seconds / PERIODS - REST_SECONDS)
            await soak.rest()
            held = await asyncio.wait_for(gateway.holdings(), LOST_AFTER_SECONDS)
            samples.append({"seconds": round(monotonic() - began), "steps": soak.done.total(), **held})
            progress(f"  {row(samples[-1])}")
    parts = [table([*map(row, samples)]), grown_objects(samples), table([*mix(soak.done)])]
    return Findings(
        "\n\n".join(["## Soak", *parts]),
        {"samples": samples, "steps": named(soak.done), "lost": named(soak.lost), "errors": gateway.errors},
        list(targets(samples, soak.lost.total(), gateway.errors)),
    )


def row(sample):
    return {
        "Seconds": sample["seconds"],
        "Steps": f"{sample['steps']:,}",
        "Memory, MiB": f"{sample['memory_bytes'] / MIB:.1f}",
        "Python's blocks": f"{sample['blocks']:,}",
        "Descriptors": sample["descriptors"],
        "Children": sample["children"],
        "Tasks": sample["tasks"],
    }


def mix(done):
    for who in sorted({who for who, _ in done}):
        steps = [
            f"{step.replace('_', ' ')} {count:,}" for (by, step), count in done.most_common() if by == who
        ]
        yield {"Who": who, "Steps": ", ".join(steps)}


def named(counts):
    return {": ".join(key): count for key, count in counts.items()}
