"""The hardware and the versions that a run's figures belong to."""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from tests.bench.arms import BRIDGES, FASTMCP, MCPG, NODE, REDIS


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, gib = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / (1 << 30)
    versions = {"Python": platform.python_version()}
    versions |= {name: version(name) for name in ("eragate", "aiohttp", "uvloop", "msgspec")}
    for name, program in (("Redis", REDIS), ("Node", NODE)):
        if program:
            versions[name] = re.search(r"[\d.]+", subprocess.check_output([program, "--version"], text=True))[
                0
            ]
    for name, package, home in (
        ("mcpg", "model-context-protocol-gateway", MCPG),
        ("FastMCP", "fastmcp", FASTMCP),
    ):
        for found in distributions(name=package, path=[*map(str, home.glob("lib/*/site-packages"))]):
            versions[name] = found.version
    for name in ("supergateway", "mcp-remote"):
        if (package := BRIDGES / "node_modules" / name / "package.json").exists():
            versions[name] = json.loads(package.read_text())["version"]
    return {
        "Hardware": f"{model[1] if model else platform.machine()}, {cores} cores, {gib:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}",
        "Load before the run": f"{os.getloadavg()[0]:.2f}",
        "Versions": ", ".join(f"{name} {number}" for name, number in versions.items()),
    }
