"""The manual says what the code does, and its links lead somewhere."""

import json
import re
import tomllib
from typing import get_args, get_origin

import pytest
from pydantic import BaseModel

from adapters.legacy.reshape import losses
from adapters.legacy.reshape.roots import RootsPolicy
from adapters.legacy.reshape.versions import REVISIONS
from adapters.legacy.settings import LegacySettings, MountSettings, Roots
from gateway.app.core import NEED_RESTART
from gateway.protocol.jsonrpc import fields
from gateway.settings.loading import load_settings
from gateway.settings.models import Address
from tests.support.peers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
SETTINGS = MANUAL["settings.md"] + MANUAL["limits.md"]
COMPATIBILITY = MANUAL["compatibility.md"]


def keys_of(model, heading="Top level", prefix=""):
    """Each key's table, name and default, spelled as the page spells them."""
    for name, field in model.model_fields.items():
        if issubclass(model, MountSettings) and name not in ("audience", "principals"):
            continue  # The page says that these are the keys of an upstream, or of the top level.
        shapes = (field.annotation, *get_args(field.annotation))
        if inner := next((s for s in shapes if isinstance(s, type) and issubclass(s, BaseModel)), None):
            form = {tuple: "`[[{}]]`", dict: "`[{}.NAME]`"}.get(get_origin(field.annotation), "`[{}]`")
            table = form.format(prefix + name)
            yield from keys_of(inner, table, table.strip("`[]") + ".")
        elif field.is_required():
            yield heading, name, "required"
        elif (default := field.get_default(call_default_factory=True)) is None:
            yield heading, name, "unset"
        else:
            yield heading, name, f"`{json.dumps(str(default) if isinstance(default, Address) else default)}`"


def test_the_settings_and_limits_pages_have_every_key_with_its_default_and_no_other():
    documented = {
        (section.partition("\n")[0], name, default)
        for section in SETTINGS.split("\n## ")
        for name, default in re.findall(r"^\| `(\w+)` \| ([^|]+) \| [^|]+ \|$", section, re.M)
    }
    assert documented == set(keys_of(LegacySettings))


def test_the_settings_page_lists_the_keys_that_a_reload_keeps():
    row = re.search(r"^\|(.*)\| After a restart\. A reload says so", SETTINGS, re.M)[1]
    assert set(re.findall(r"`([\w.]+)`", row)) == set(NEED_RESTART)


def test_the_variables_on_the_settings_page_work(monkeypatch):
    for name, value in re.findall(r"^(ERAGATE_\w+)='?(.*?)'?$", SETTINGS, re.M):
        monkeypatch.setenv(name, value)
    settings = load_settings(LegacySettings, None, {})
    assert (settings.listen.port, settings.limits.input_seconds) == (8090, 120)
    assert (list(settings.upstreams), settings.http.allowed_hosts) == (["main"], ("mcp.example.com",))


def test_the_compatibility_table_says_what_the_reshaping_does():
    by_version = [dict(losses.of_calls(version)) for version in REVISIONS]
    assert f"| Feature | {' | '.join(REVISIONS)} |" in COMPATIBILITY
    for feature in by_version[0]:
        assert f"| {feature} | {' | '.join(fates[feature] for fates in by_version)} |" in COMPATIBILITY


def test_the_spellings_of_roots_in_the_manual_are_understood():
    rows = [re.findall("`(.*?)`", row) for row in re.findall(r"^\| `file:.*", MANUAL["serve.md"], re.M)]
    assert rows
    for normal, *others in rows:
        for uri in others:
            assert [root.uri for root in RootsPolicy(Roots()).admit(fields(roots=[{"uri": uri}]))] == [normal]


def test_the_workarounds_example_is_valid():
    example = tomllib.loads(re.search(r"```toml\n(.*?)```", MANUAL["clients.md"], re.S)[1])
    assert LegacySettings.model_validate(example).workarounds_for("Codex-CLI").simple_forms


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []
