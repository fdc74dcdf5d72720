"""Running the official conformance suite, and the server that it expects."""

import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.peers import node, npm_modules
from tests.support.processes import run, server_process


def fixture_server():
    """A modern-only server, as a process, with the tools, prompts and resources that the suite asks for."""
    return server_process(sys.executable, "-m", "tests.interop.fixture.server")


def suite():
    return node(), _package() / "dist/index.js"


async def run_suite(url, revision=None, *, scenario=None, bad=("FAILURE",)):
    """Each scenario of that revision, or the one named, with its failed checks: an empty list is a pass."""
    with TemporaryDirectory() as folder:
        selection = ("--scenario", scenario) if scenario else ("--requirements", revision)
        _, output, errors = await run(*suite(), "server", "--url", url, *selection, "-o", folder, seconds=300)
        print(output[output.rfind("=== SUMMARY") :], errors)
        return {
            re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[1]: [
                f"{check['id']}: {check.get('errorMessage')}"
                for check in json.loads(path.read_bytes())
                if check["status"] in bad
            ]
            for path in Path(folder).glob("*/checks.json")
        }


def required(revision, role="server"):
    """The scenarios that count towards conformance; the suite runs a few more."""
    requirements = (_package() / f"requirements/{revision}.yaml").read_text(encoding="utf-8")
    return re.findall(r"- (\S+)", re.search(rf"^{role}:\n((?:  - .+\n)+)", requirements, re.MULTILINE)[1])


def failures(outcomes, scenarios):
    """Those of `scenarios` that did not pass, with the reasons."""
    return {name: reasons for name in scenarios if (reasons := outcomes.get(name, ["did not run"]))}


def _package():
    return npm_modules() / "@modelcontextprotocol/conformance"
