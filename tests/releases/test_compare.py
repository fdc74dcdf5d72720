"""Today's `eragate compare` takes a release's scenario files, and writes the fields of its JSON report."""

import asyncio
import itertools
import json
import tomllib

from tests.releases.builds import TODAY
from tests.releases.shapes import lost, unseen
from tests.support.scripted import ScriptedServer, text, tool

# Six runs are the fewest for which the report has a `shift`.
JSON_REPORT = "--json", "-", "--repeats", "6"


async def test_every_example_scenario_runs_to_its_last_step(release):
    files = {path: tomllib.loads(path.read_text()) for path in (release.source / "config").glob("*.toml")}
    scenarios = {path: content["steps"] for path, content in files.items() if "steps" in content}
    assert scenarios
    for path, steps in scenarios.items():
        status, output, errors = await TODAY.run("compare", "--scenario", path, *JSON_REPORT)
        assert status == 0, errors
        enabled = [step for step in steps if step.get("enabled", True)]
        ran = json.loads(output)["steps"][-len(enabled) :]
        for step, result in zip(enabled, ran, strict=True):
            assert result["name"] == step.get("name", result["name"])


def arm(colour):
    """A server whose one read-only tool gives a value of its own, and a counter, which is noise."""
    counter = itertools.count()

    def look(exchange):
        exchange.result(text("seen"), structuredContent={"colour": colour, "count": next(counter)})

    tools = [tool("look") | {"annotations": {"readOnlyHint": True}}, tool("write")]
    lists = {
        "prompts/list": {"prompts": []},
        "resources/list": {"resources": []},
        "resources/templates/list": {"resourceTemplates": []},
    }
    return ScriptedServer(tools, answers={"tools/call": look, **lists})


async def report(build):
    """A legacy client, through a gateway, against a modern client of a server that differs."""
    async with arm("red") as a, arm("blue") as b, build.serve("--upstream", a.url) as gateway:
        status, output, errors = await build.run(
            "compare", gateway.url, b.url, "--a-version", "2025-11-25", *JSON_REPORT
        )
    assert status == 1, f"{build.name}: {errors}"
    return json.loads(output)


async def test_the_json_report_keeps_its_fields(release):
    old, new = await asyncio.gather(report(release), report(TODAY))
    # `enabled` is a scenario's key, which that table mentions.
    assert unseen(itertools.chain(*release.table("compare.md", "JSON key")), old) <= {"enabled"}
    assert lost(old, new) == []
    assert new["same"] is False
