"""Today's code takes the settings keys, variables and example files of a release."""

import asyncio
import json
import re
import tomllib

from tests.releases.builds import TODAY
from tests.support.scripted import ScriptedServer, tool

ANNOUNCED = {("[ask]", "always"): (False, True), ("[ask]", "mode"): ("unset", "auto")}
"""The defaults that have changed on purpose, each with an upgrade step."""
NO_DEFAULT = ("unset", "required")


def documented(build):
    """Each default in the manual, by its table's heading (empty for the top level) and its key."""
    defaults = {}
    pages = [page for page in ("settings.md", "limits.md") if (build.source / "docs" / page).exists()]
    for section in "".join(map(build.manual, pages)).split("\n## "):
        heading = re.match(r"`(\[.*\])`|", section)[1] or ""
        for key, default in re.findall(r"^\| `(\w+)` \| ([^|]+) \| .+ \|$", section, re.M):
            defaults[heading, key] = default if default in NO_DEFAULT else json.loads(default.strip("`"))
    assert {("", "listen"), ("[limits]", "calls")} <= defaults.keys()
    return defaults


def write_toml(path, values):
    """`values` is keyed as `documented` is. Its tables are empty ones, for which JSON is TOML too."""
    tables = {"": []}
    for (heading, key), value in values.items():
        tables.setdefault(heading, []).append(f"{key} = {json.dumps(value)}\n")
    path.write_text("".join(f"{heading}\n{''.join(lines)}" for heading, lines in tables.items()))
    return path


def is_kept(old, new):
    if type(old) in (int, float) and type(new) in (int, float):
        return new >= old
    return new == old or (old == "required" and new is not None)


def test_no_default_is_lowered_or_changed(release):
    """No command prints the defaults. tests/cli/test_reference.py holds today's page to today's code."""
    today = documented(TODAY)
    changes = {key: (default, today.get(key)) for key, default in documented(release).items()}
    broken = {key: change for key, change in changes.items() if not is_kept(*change)}
    assert broken.items() <= ANNOUNCED.items()
    changelog = (TODAY.source / "CHANGELOG.md").read_text()
    assert all(f"`{table.strip('[]')}.{key}` now defaults to" in changelog for table, key in broken)


async def test_every_key_is_still_known(release, tmp_path):
    """A value that fits no key draws a complaint about each, and only the planted key may be unknown."""
    keys = [*documented(release), ("[limits]", "planted")]
    file = write_toml(tmp_path / "wrong.toml", dict.fromkeys(keys, -1.5))
    status, _, errors = await TODAY.run("check", "--config", file)
    assert status == 2
    assert re.findall(r"(\S+) .*unknown key", errors) == ["limits.planted"]
    assert [key for _, key in keys if not re.search(rf"[ .]{key} \(in ", errors)] == []


async def test_every_default_may_be_spelled_out_and_a_variable_still_beats_the_file(release, tmp_path):
    async with ScriptedServer([tool("greet", folder={"type": "string"})]) as server:
        required = {"upstream": "NAME", "tools": ["greet"], "argument": "folder"}
        values = {
            (heading, key): required[key] if default == "required" else default
            for (heading, key), default in documented(release).items()
            if default != "unset"
        }
        file = write_toml(tmp_path / "defaults.toml", values | {("[upstreams.NAME]", "url"): "overridden"})
        file.write_text(file.read_text().replace("NAME", "main"))
        variables = {"ERAGATE_UPSTREAMS__MAIN__URL": server.url}
        status, output, errors = await TODAY.run("check", "--config", file, env=variables)
    assert status == 0, output + errors


async def test_every_example_file_passes_the_check(release, legacy_server, tmp_path):
    examples = {path.name: path.read_text() for path in (release.source / "config").glob("*.toml")}
    examples = {name: content for name, content in examples.items() if "steps" not in tomllib.loads(content)}
    assert examples
    async with ScriptedServer([tool("notes_search", workspaceUri={"type": "string"})]) as server:

        async def check(name, content):
            (tmp_path / name).write_text(with_our_servers(content, server, legacy_server))
            secrets = {word: word.lower() for word in re.findall(r'"([A-Z_]+)"', content)}
            status, output, errors = await TODAY.run("check", "--config", tmp_path / name, env=secrets)
            return status and f"{name}: {output}{errors}"

        failures = await asyncio.gather(*(check(*example) for example in examples.items()))
    assert not any(failures), failures


def with_our_servers(content, modern, legacy):
    """The example, with each address that a gateway could connect to replaced by one of this test's."""
    settings, ours = tomllib.loads(content), f"127.0.0.1:{modern.port}"
    for upstream in settings.get("upstreams", {}).values():
        content = content.replace(
            upstream["url"], (legacy if upstream.get("era") == "legacy" else modern).url
        )
    content = re.sub(r"redis://[^/]+", f"redis://{ours}", content)
    return re.sub(r"(?m)^issuer = .*", f'issuer = "http://{ours}"', content)
