"""Programs that tests run. A missing one skips the test, or fails it in CI."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / ".peers"
QUICK_START = ROOT / "tests/support/quick_start"
NODE_VERSION = 22


def sdk1_python():
    """The interpreter that has the official Python SDK 1.x."""
    return _existing(PEERS / "sdk1/bin/python", "needs the Python SDK 1.x, which `make test` installs")


def node():
    for candidate in (PEERS / "node/bin/node", shutil.which("node")):
        if candidate and Path(candidate).exists() and _major_version(candidate) >= NODE_VERSION:
            return Path(candidate)
    return _missing(f"needs Node {NODE_VERSION} or newer")


def npm_modules():
    """The folder that has the conformance suite and the TypeScript SDK 1.x."""
    reason = f"needs the npm peers, which `make test-slow` installs if Node {NODE_VERSION} or newer is there"
    return _existing(PEERS / "npm/node_modules", reason)


def formless_sdk_python():
    """The interpreter that has the Python SDK 1.9, the last without elicitation."""
    return _existing(PEERS / "sdk1.9/bin/python", "needs the Python SDK 1.9, which `make ci-peers` installs")


def fastmcp_python():
    return _existing(PEERS / "fastmcp/bin/python", "needs FastMCP, which `make ci-peers` installs")


def typescript_sdk2_modules():
    reason = "needs the TypeScript SDK 2.x, which `make ci-peers` installs"
    return _existing(PEERS / "ts2/node_modules", reason)


def apps_modules():
    return _existing(PEERS / "apps/node_modules", "needs the MCP Apps SDK, which `make ci-peers` installs")


def agent(name):
    """The program of a real client: "gemini", "opencode", "claude", "codex" or "mcp-inspector"."""
    folder = {"claude": "vendor-agents", "codex": "vendor-agents", "mcp-inspector": "inspector"}.get(
        name, "agents"
    )
    return _existing(
        PEERS / folder / "node_modules/.bin" / name, f"needs {name}, which `make ci-peers` installs"
    )


def installer(name):
    """The program "uv", "uvx" or "pipx"."""
    return _existing(PEERS / "installers/bin" / name, f"needs {name}, which `make ci-peers` installs")


def junit_python():
    """The interpreter that has junitparser."""
    return _existing(PEERS / "junit/bin/python", "needs junitparser, which `make ci-peers` installs")


def newest_python():
    return _existing(PEERS / "python-newest/bin/python", "needs the newest Python, which .ci/run installs")


def compose_program(name):
    """The program "docker-compose" or "valkey-server"."""
    return _existing(PEERS / "compose/bin" / name, f"needs {name}, which .ci/run installs")


def loopback_only():
    """A command prefix: the rest runs with no network but a loopback of its own, and leaves no process."""
    unshare = (program("unshare"), "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
    prefix = (*unshare, "sh", "-c", '"$0" link set lo up && "$@"', program("ip"))
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
    return _missing(f"needs a network namespace: {trial.stderr.strip()}") if trial.returncode else prefix


def program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return Path(found) if found else _missing(f"needs {name} on PATH")


@cache
def _major_version(executable):
    return int(subprocess.check_output([executable, "--version"], text=True).lstrip("v").split(".")[0])


def _existing(path, reason):
    return path if path.exists() else _missing(reason)


def _missing(reason):
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
