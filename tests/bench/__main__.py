"""Measure eragate beside a bare relay and its peers, on Linux. Markdown goes to standard output.

    make bench-peers    # optional: mcpg, FastMCP, and supergateway with mcp-remote
    make bench
    make bench ARGS="--sections calls --arms relay eragate --workloads small"
    make bench ARGS="--sections soak"
    make bench ARGS="--profile /tmp/stacks.txt --workloads elicitation"

A missed target does not change the exit status; a wrong answer from eragate does.
"""

import argparse
import gc
import json
import resource
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import uvloop

from tests.bench import (
    calls,
    delay,
    idle,
    launch,
    lifted,
    machine,
    mounts,
    profiling,
    prompts,
    routed,
    sessions,
    shapes,
    streams,
)
from tests.bench.arms import ARMS, is_installed
from tests.bench.report import progress, table, targets_table
from tests.bench.soak import run as soak
from tests.bench.workloads import WORKLOADS

SECTIONS = {
    "calls": calls,
    "lifted": lifted,
    "routed": routed,
    "sessions": sessions,
    "mounts": mounts,
    "prompts": prompts,
    "streams": streams,
    "idle": idle,
    "shapes": shapes,
    "launch": launch,
    "delay": delay,
    "soak": soak,
}
SIZES = {
    "--rounds": (21, "interleaved rounds"),
    "--seconds": (0.25, "of concurrent calls, an arm and a round"),
    "--concurrency": (16, "sessions that call at once"),
    "--sessions": (100_000, "idle sessions"),
    "--redis-sessions": (100_000, "idle sessions on Redis"),
    "--prompts": (10_000, "open prompts"),
    "--streams": (10_000, "open GET streams"),
    "--trials": (10, "of each planted delay"),
    "--soak-seconds": (600, "of the soak"),
    "--soak-pause": (0.005, "seconds between the steps of each client of the soak"),
    "--profile-seconds": (10, "of the profile"),
}
SPARE_DESCRIPTORS = 200


def read_options():
    parser = argparse.ArgumentParser(
        "python -m tests.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices, default, text in (
        ("--sections", SECTIONS, [name for name in SECTIONS if name != "soak"], "all but soak"),
        ("--arms", ARMS, [*filter(is_installed, ARMS)], "all that are installed"),
        ("--workloads", WORKLOADS, [*WORKLOADS], "all"),
    ):
        text = f"of {', '.join(choices)} (default: {text})"
        parser.add_argument(flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text)
    for flag, (default, text) in SIZES.items():
        parser.add_argument(
            flag, type=type(default), default=default, metavar="N", help=f"{text} ({default})"
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures")
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="FILE",
        help="only run py-spy on eragate under the first workload: a flame graph for .svg, else stacks",
    )
    options = parser.parse_args()
    if problem := next(problems(options), None):
        parser.error(problem)
    return options


def problems(options):
    floors = dict.fromkeys(("--sessions", "--redis-sessions"), sessions.FEW)
    floors["--soak-seconds"] = soak.PERIODS * soak.REST_SECONDS
    for flag in SIZES:
        least = floors.get(flag, 0)
        if getattr(options, flag[2:].replace("-", "_")) <= least:
            yield f"{flag} must be above {least}"
    for name in options.arms:
        if not is_installed(name):
            yield f"{name} is not installed: the peers need `make bench-peers`, and Redis needs redis-server"
    if options.json and not options.json.parent.is_dir():
        yield f"--json: there is no folder {options.json.parent}"
    if options.profile and not profiling.PY_SPY:
        yield "--profile needs py-spy: .venv/bin/pip install py-spy"
    if options.profile and options.arms == ["direct"]:
        yield "--profile needs an arm with a proxy"
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for name in {"prompts", "streams"}.intersection(options.sections):
        if getattr(options, name) + SPARE_DESCRIPTORS > limit:
            yield f"--{name}: each needs a descriptor, and `ulimit -Hn` is {limit}"


async def main(options):
    setting = {
        "Command": f"`{shlex.join(['python', '-m', 'tests.bench', *sys.argv[1:]])}`",
        **machine.describe(),
    }
    print(table([{"Run": key, "": value} for key, value in setting.items()]), flush=True)
    chosen = (
        {"profile": profiling} if options.profile else {name: SECTIONS[name] for name in options.sections}
    )
    data, targets = {}, []
    try:
        for name, section in chosen.items():
            progress(f"Measuring {name}")
            found = await section.measure(options)
            print(f"\n{found.markdown}", flush=True)
            data[name] = found.data
            targets += found.targets
    finally:  # what was measured before a failure is kept
        if targets:
            print(f"\n## Targets\n\n{targets_table(targets)}")
        if options.json:
            results = {"run": setting, **data, "targets": [*map(asdict, targets)]}
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    options = read_options()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    gc.freeze()  # the load client's collections would show as latency
    uvloop.run(main(options))
