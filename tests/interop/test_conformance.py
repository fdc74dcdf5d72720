import pytest

from tests.interop.conformance import failures, fixture_server, required, run_suite
from tests.support.processes import eragate

pytestmark = pytest.mark.timeout(600)


async def test_every_scenario_of_2025_11_25_passes_in_front_of_a_modern_only_server():
    assert len(required("2025-11-25")) == 30
    async with fixture_server() as server, eragate("serve", "--upstream", server.url) as gateway:
        outcomes = await run_suite(gateway.url, "2025-11-25")
    assert failures(outcomes, {*required("2025-11-25"), *outcomes}) == {}


async def test_whatever_passes_2026_07_28_directly_passes_through_the_gateway():
    async with fixture_server() as server:
        direct = await run_suite(server.url, "2026-07-28")
        assert failures(direct, {*required("2026-07-28"), *direct}) == {}
        async with eragate("serve", "--upstream", server.url) as gateway:
            relayed = await run_suite(gateway.url, "2026-07-28")
    assert failures(relayed, direct) == {}
