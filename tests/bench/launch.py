"""Section: how long a desktop client waits for `eragate stdio`, today and in the first release."""

import compileall
import subprocess
from time import perf_counter

import pytest
from msgspec.json import decode, encode

from tests.bench.arms import server
from tests.bench.clients import check, initialize, result_of
from tests.bench.load import turns
from tests.bench.processes import ENVIRONMENT, ROOT
from tests.bench.report import Findings, at_most, ratios, spread, table
from tests.bench.tools import LEGACY
from tests.releases import builds

# A developer's PYTHONPATH could put today's modules before the release's.
ISOLATED = ENVIRONMENT | {"PYTHONPATH": ""}


async def measure(options):
    try:
        today, release = builds.TODAY, builds.installed(builds.RELEASES[0])
    except pytest.skip.Exception as reason:
        return Findings(f"## Launch\n\nThis section {reason}.", None)
    for package in ("gateway", "adapters"):  # pip has compiled the release
        compileall.compile_dir(ROOT / package, quiet=1)
    async with server() as upstream:
        times = {today: [], release: []}
        for build in times:
            launch(build, upstream)  # the first launch reads the files from the disk
        for build in turns(times, options.rounds):
            times[build].append(launch(build, upstream) * 1000)
    rows = [{"Build": build.name, "ms": spread(each)} for build, each in times.items()]
    title = "`eragate stdio` to the `initialize` answer"
    return Findings(
        f"## Launch\n\nFrom the start of {title}, with compiled bytecode.\n\n{table(rows)}",
        {"today_ms": times[today], "release_ms": times[release]},
        [at_most(title, 1, f"release {release.name}", ratios(times[today], times[release]))],
    )


def launch(build, upstream):
    """Returns the seconds until the answer."""
    argv, sent, began = [build.executable, "stdio", "--upstream", upstream], initialize(), perf_counter()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, env=ISOLATED, **pipes) as process:
        process.stdin.write(encode(sent) + b"\n")
        process.stdin.flush()
        line = process.stdout.readline()
        seconds = perf_counter() - began
        check(line, process.communicate()[1])
    check(result_of(decode(line), sent)["protocolVersion"] == LEGACY, line)
    return seconds
