"""Section: many prompts open at once, each in its own session and on its own connection."""

import asyncio
from contextlib import suppress

from tests.bench.arms import eragate, server
from tests.bench.clients import FAILURES, first_prompt, in_parallel, request
from tests.bench.load import PATIENCE_SECONDS, loaded, open_sessions
from tests.bench.report import KIB, MIB, Findings, Target, table
from tests.bench.workloads import check_asked, elicitation, tool_call

MOST_KIB = 25


async def measure(options):
    wanted, width = options.prompts, options.concurrency
    waiting, completed = [], []

    async def ask(client):
        async with asyncio.timeout(PATIENCE_SECONDS):
            response = await client.post(sent := request("tools/call", tool_call("ask")))
            waiting.append((client, sent, response, (await first_prompt(response))[1]))

    async def answer(call):
        client, sent, response, prompt = call
        with suppress(*FAILURES):
            async with asyncio.timeout(PATIENCE_SECONDS), response:
                await client.answer(prompt)
                check_asked(await client.finish(response, sent), sent["params"])
                completed.append(sent["id"])

    async with server() as upstream, loaded(eragate(upstream), width) as load:
        proxy = load.arm.proxy
        await load.warm_up(elicitation, options.seconds)
        clients = await open_sessions(load.arm, load.clients[0].http, wanted, width)
        idle = proxy.memory_bytes()
        await in_parallel(ask, clients, width)
        full = proxy.memory_bytes()
        await in_parallel(answer, waiting, width)
    each = (full - idle) / wanted
    row = {
        "Open prompts": f"{wanted:,}",
        "Completed": f"{len(completed):,}",
        "KiB each, with its connection": f"{each / KIB:.1f}",
        "Memory, MiB": f"{full / MIB:,.0f}",
    }
    return Findings(
        f"## Open prompts\n\n{table([row])}",
        {"open": wanted, "completed": len(completed), "bytes_each": each, "memory_bytes": full},
        [
            Target(
                f"{wanted:,} open prompts in one process",
                f"at most {MOST_KIB} KiB each, all completed",
                f"{each / KIB:.1f} KiB, {len(completed):,} completed",
                each <= MOST_KIB * KIB and len(completed) == wanted,
            )
        ],
    )
