"""`eragate compare` between servers built on the official Python SDKs."""

import json
import sys
from pathlib import Path

from tests.support.peers import sdk1_python
from tests.support.processes import ERAGATE, run, server_process

LIBRARY = Path(__file__).with_name("compare_peers") / "library.py"
SCENARIO = ("--scenario", LIBRARY.with_suffix(".toml"))


async def compare(*arguments):
    status, output, errors = await run(ERAGATE, "compare", "--repeats", 3, "--json", "-", *arguments)
    assert status in (0, 1), errors
    report = json.loads(output)
    found = {(step["name"], it["path"]) for step in report["steps"] for it in step["differences"]}
    assert status == bool(found)
    return report, found


def captions(report, name, arm):
    [step] = [step for step in report["steps"] if step["name"] == name]
    return [arrow["caption"] for arrow in step[arm]["sequence"]]


async def test_a_1x_server_is_the_same_as_its_faithful_2x_port_and_differs_from_a_faulty_one():
    async with (
        server_process(sdk1_python(), LIBRARY) as old,
        server_process(sys.executable, LIBRARY) as port,
        server_process(sys.executable, LIBRARY, "slip") as faulty,
    ):
        report, found = await compare(old.url, port.url, *SCENARIO)
        assert found == set()
        assert (report["a"]["version"], report["b"]["version"]) == ("2025-11-25", "2026-07-28")
        assert captions(report, "borrow", "a")[1]["title"] == "elicitation/create"
        assert captions(report, "borrow", "b")[1]["title"] == "input_required"
        for arm in "ab":
            assert captions(report, "borrow", arm)[-1]["details"] == ["Flatland, for 7 days"]
            assert captions(report, "shelves", arm)[-1]["details"] == ["file:///shelves/east"]

        report, found = await compare(old.url, faulty.url)
        assert found == {("holdings", "$.structuredContent.books")}
        [exact] = next(step["differences"] for step in report["steps"] if step["differences"])
        assert (exact["a"], exact["b"]) == (2**64, 2**64 + 1)
        assert exact["also_at"] == ["$.content[0].text.books"]


async def test_a_server_of_both_eras_is_reached_directly_by_both_clients():
    async with server_process(sys.executable, LIBRARY) as server:
        report, found = await compare("--upstream", server.url, *SCENARIO)
    assert report["route"].startswith("Both arms were reached directly")
    # The SDK cannot give a tool's own `InputRequiredResult` to a legacy client.
    assert {step for step, _ in found} == {"shelves"}
    assert captions(report, "borrow", "a")[1]["title"] == "elicitation/create"


async def test_two_legacy_versions_and_transports_can_be_compared():
    async with (
        server_process(sdk1_python(), LIBRARY, "sse") as sse,
        server_process(sdk1_python(), LIBRARY) as http,
    ):
        report, found = await compare(sse.url, http.url, "--a-version", "2025-06-18", *SCENARIO)
    assert found == set()
    assert (report["a"]["version"], report["b"]["version"]) == ("2025-06-18", "2025-11-25")
    assert captions(report, "borrow", "a")[-1]["details"] == ["Flatland, for 7 days"]
