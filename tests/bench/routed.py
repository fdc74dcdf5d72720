"""Section: what routing adds to a call that goes to the modern side of a migration."""

import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

from tests.bench.arms import ERAGATE, Arm, server
from tests.bench.load import loaded, turns
from tests.bench.processes import running
from tests.bench.report import Findings, Target, ratios, spread, table
from tests.bench.workloads import small


@asynccontextmanager
async def gateway(new, old=None):
    text = f'[upstreams.new]\nurl = "{new}"\nera = "modern"\n'
    if old:
        text += f'[upstreams.old]\nurl = "{old}"\nera = "legacy"\nweight = 0\n'
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "eragate.toml")).write_text(text)
        listeners = ("--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0")
        async with running(ERAGATE, "serve", "--config", file, *listeners) as (tree, url):
            yield Arm(url, proxy=tree)


async def measure(options):
    async with (
        server() as new,
        running(sys.executable, "-m", "tests.bench.legacy_server") as (_, old),
        loaded(gateway(new), options.concurrency) as alone,
        loaded(gateway(new, old), options.concurrency) as routed,
    ):
        loads, cpu = {1: alone, 2: routed}, {1: [], 2: []}
        calls = min([await load.warm_up(small, options.seconds) for load in loads.values()])
        for sides in turns(loads, options.rounds):
            cpu[sides].append((await loads[sides].burst(small, calls)).cpu_us)
    rows = [{"Upstreams": sides, "CPU a small call, µs": spread(cpu[sides])} for sides in loads]
    added = ratios(cpu[2], cpu[1])
    target = Target("CPU a routed call", "at most 1.05 times", spread(added, 2), median(added) <= 1.05)
    return Findings("## Routed calls\n\n" + table(rows), {"cpu_us": cpu}, [target])
