"""The official suite's client scenarios, through `eragate stdio`."""

import asyncio
import json
import os
import re
import sys

import pytest

from tests.interop.conformance import required, suite
from tests.support.peers import ROOT, program
from tests.support.processes import run

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not os.environ.get("CI"), reason="starts 57 gateways, so it runs only with CI set"),
]

UNSCORED = ("auth/client-credentials-basic", "json-schema-2020-12-preservation")


async def run_host(folder, *selection):
    # The suite listens on every interface, so it gets a network with nothing but loopback.
    isolated = (program("unshare"), "-rn", "sh", "-c", '"$0" link set lo up && exec "$@"', program("ip"))
    host = f"{sys.executable} {ROOT / 'tests/interop/conformance_host.py'} {folder}"
    flags = ("--command", host, *selection, "--timeout", "800000", "-o", folder / "out")
    status, output, errors = await run(*isolated, *suite(), "client", *flags, seconds=850)
    print(output[output.rfind("=== SUITE SUMMARY") :], errors[-2000:])
    return status


def assert_passed(folder, scenarios):
    checks = {
        re.sub(r"-\d{4}-\d\d-\d\dT.+", "", str(file.parent.relative_to(folder / "out"))): json.loads(
            file.read_bytes()
        )
        for file in folder.glob("out/**/checks.json")
    }
    for name in scenarios:
        statuses = {check["status"] for check in checks[name]}
        assert "SUCCESS" in statuses and statuses.isdisjoint({"FAILURE", "WARNING"}), (name, checks[name])


@pytest.mark.parametrize(("revision", "count"), [("2025-11-25", 18), ("2026-07-28", 32)])
async def test_every_scored_client_scenario_passes(tmp_path, revision, count):
    scored = required(revision, "client")
    assert len(scored) == count
    status = await run_host(tmp_path, "--requirements", revision)
    assert_passed(tmp_path, (*scored, *UNSCORED))
    assert status == 0


async def test_the_scenarios_that_neither_revision_lists_pass(tmp_path):
    scenarios = (
        "auth/2025-03-26-oauth-metadata-backcompat",
        "auth/2025-03-26-oauth-endpoint-fallback",
        "sep-2640-client-no-prefetch",
    )
    statuses = await asyncio.gather(*(run_host(tmp_path, "--scenario", name) for name in scenarios))
    assert_passed(tmp_path, scenarios)
    assert statuses == [0, 0, 0]
