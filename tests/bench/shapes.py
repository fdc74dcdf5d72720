"""Section: what a message costs by its shape, and how long a bystander waits beside it or beside a flood."""

import asyncio
import re
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from statistics import median

from tests.bench.arms import ERAGATE
from tests.bench.clients import HEADERS, LEGACY, check, connections, initialize
from tests.bench.processes import running
from tests.bench.report import MIB, Findings, Target, progress, table
from tests.support import floods

SIZES_MIB = (3, 30)
REPEATS = 5
PING_SECONDS = 0.005
MEMORY_TIMES, CPU_MS_A_MIB, WAIT_SECONDS = 6, 50, 1
SERVER = (sys.executable, "-m", "tests.bench.flood_server")
DONE, REFUSED, STRUCTURED = b'"done"', b'"error"', b"structuredContent"


@dataclass
class Cost:
    memory_bytes: int
    cpu_seconds: float
    wait_seconds: float


class Session:
    """A legacy session that posts bytes, and parses no answer."""

    def __init__(self, http, url):
        self.http, self.url, self.headers = http, url, HEADERS

    async def open(self, version=LEGACY):
        hello, headers = initialize(), HEADERS | {"MCP-Protocol-Version": version}
        hello["params"]["protocolVersion"] = version
        async with self.http.post(self.url, json=hello, headers=headers) as response:
            self.headers = headers | {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}
        return self

    async def post(self, body, expected):
        """`expected` must be near one end of the answer."""
        first, last = b"", b""
        async with self.http.post(self.url, data=BytesIO(body), headers=self.headers) as response:
            async for chunk in response.content.iter_any():
                first, last = (first + chunk[:500])[:500], (last + chunk[-500:])[-500:]
        check(expected in first + last, first)


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


async def worst_wait(bystander, work):
    """The gateway answers a ping itself, so a busy server adds nothing to the wait."""
    task, waits = asyncio.ensure_future(work), []
    while not task.done():
        began = time.perf_counter()
        await bystander.post(floods.request_with(b"{}", "ping"), b'"result"')
        waits.append(time.perf_counter() - began)
        await asyncio.sleep(PING_SECONDS)
    await task
    return max(waits)


async def cpu_seconds_of(tree, work):
    began = tree.cpu_seconds()
    await work
    return tree.cpu_seconds() - began


async def cost_of(flags, body, expected, version=LEGACY, copies=1):
    """In a new gateway, since memory that one message has freed would hide what the next one takes.

    With no `version` the sender has no session. `copies` of the body are sent at once.
    """
    async with (
        running(ERAGATE, "serve", "--listen", "127.0.0.1:0", *flags) as (tree, url),
        connections() as http,
    ):
        sender, bystander = Session(http, url), await Session(http, url).open()
        if version:
            await sender.open(version)

        def send():
            return asyncio.gather(*(sender.post(body, expected) for _ in range(copies)))

        await bystander.post(floods.call_with(b"1"), DONE)
        idle = tree.root.memory_info().rss
        await send()
        memory, cpu, waits = peak_bytes(tree.pid) - idle, [], []
        for _ in range(REPEATS):
            cpu.append(await cpu_seconds_of(tree, send()))
            waits.append(await worst_wait(bystander, send()))
        cost = Cost(memory, median(cpu), median(waits))
        progress(f"    {cost}")
        return cost


async def shape_costs(upstream, mib):
    """By shape and sender."""
    costs, flags = {}, ("--upstream", upstream)
    for shape, build in floods.SHAPES.items():
        progress(f"  {shape}, {mib} MiB")
        is_broken = shape.startswith("broken")
        body = floods.call_with(build(mib * MIB))
        costs[shape, "client"] = await cost_of(flags, body, REFUSED if is_broken else DONE)
        body = floods.call_with(b"1", f"shape/{shape}/{mib * MIB}")
        async with connections() as http:  # The server builds its answer now, and keeps it.
            await Session(http, upstream).post(body, STRUCTURED)
        expected = b"unknown" if is_broken else STRUCTURED
        costs[shape, "server"] = await cost_of(flags, body, expected)
    return costs


async def flood_costs(flags):
    def call(tool):
        return floods.request_with(b'{"name":"%b","_meta":{"progressToken":1}}' % tool)

    with tempfile.TemporaryDirectory() as folder:
        sqlite = (*flags, "--store", f"{folder}/store.db")
        numbers, members = floods.batch_of_numbers(30 * MIB), floods.request_with(floods.members(30 * MIB))
        child, worst = ("--", *SERVER, "--stdio"), "irregular, then half an emoji"
        large = floods.call_with(floods.SHAPES[worst](30 * MIB))
        return {
            "30,000 log events": await cost_of(flags, call(b"logs"), DONE),
            "30,000 progress events": await cost_of(flags, call(b"progress"), DONE),
            "The same, on SQLite": await cost_of(sqlite, call(b"progress"), DONE),
            "30 MiB of comments": await cost_of(flags, call(b"comments"), DONE),
            "A child's 100,000 broken lines": await cost_of(child, call(b"broken"), DONE),
            "1,000 questions in a round": await cost_of(flags, call(b"questions"), b"limit"),
            "A batch of 30 MiB, with no session": await cost_of(flags, numbers, REFUSED, version=None),
            "30 MiB of members in `params`": await cost_of(flags, members, b"limit"),
            "30 MiB of the dearest shape, in a batch": await cost_of(
                flags, b"[%b]" % large, DONE, "2025-03-26"
            ),
            "That shape, as JSON-RPC 1.0": await cost_of(
                flags, floods.with_wrong_version_last(large), REFUSED
            ),
            "That shape, four at once": await cost_of(flags, large, DONE, copies=4),
            "That shape, from a child": await cost_of(
                child, call(f"shape/{worst}/{30 * MIB}".encode()), STRUCTURED
            ),
        }


def shapes_table(costs):
    def cell(mib, shape, sender):
        it = costs[mib][shape, sender]
        cpu = f"{it.cpu_seconds * 1000:.0f}"
        return f"{it.memory_bytes / MIB / mib:.1f} / {cpu} / {it.wait_seconds * 1000:.0f}"

    places = [(mib, sender) for sender in ("client", "server") for mib in SIZES_MIB]
    return table(
        [
            {"Shape": shape}
            | {f"{mib} MiB from a {sender}": cell(mib, shape, sender) for mib, sender in places}
            for shape in floods.SHAPES
        ]
    )


def targets(costs, beside):
    def worst(measure, target, limit, values):
        name = max(values, key=values.get)
        return Target(measure, target, f"{values[name]:.2f} ({name})", values[name] <= limit)

    each = [
        (f"{shape}, {mib} MiB, {sender}", mib, cost)
        for mib in SIZES_MIB
        for (shape, sender), cost in costs[mib].items()
    ]
    memory = {name: cost.memory_bytes / MIB / mib for name, mib, cost in each}
    cpu = {name: cost.cpu_seconds * 1000 / mib for name, mib, cost in each}
    waits = {name: cost.wait_seconds for name, _, cost in each}
    waits |= {name: cost.wait_seconds for name, cost in beside.items()}
    return [
        worst(
            "Memory for a message, worst shape",
            f"at most {MEMORY_TIMES} times its size",
            MEMORY_TIMES,
            memory,
        ),
        worst("CPU for a message, worst shape", f"at most {CPU_MS_A_MIB} ms a MiB", CPU_MS_A_MIB, cpu),
        worst("A bystander's worst wait", f"at most {WAIT_SECONDS} s", WAIT_SECONDS, waits),
    ]


async def measure(options):
    async with running(*SERVER) as (_, upstream):
        beside = await flood_costs(("--upstream", upstream))
        costs = {mib: await shape_costs(upstream, mib) for mib in SIZES_MIB}
    rows = [
        {
            "Flood": name,
            "Memory, MiB": f"{cost.memory_bytes / MIB:.0f}",
            "CPU, ms": f"{cost.cpu_seconds * 1000:,.0f}",
            "Worst wait, ms": f"{cost.wait_seconds * 1000:.0f}",
        }
        for name, cost in beside.items()
    ]
    legend = "Memory in times the size / CPU in ms / a bystander's worst wait in ms."
    data = [
        {"shape": shape, "sender": sender, "mib": mib, **asdict(cost)}
        for mib in SIZES_MIB
        for (shape, sender), cost in costs[mib].items()
    ] + [{"flood": name, **asdict(cost)} for name, cost in beside.items()]
    markdown = f"## Shapes and floods\n\n{legend}\n\n{shapes_table(costs)}\n\n{table(rows)}"
    return Findings(markdown, data, targets(costs, beside))
