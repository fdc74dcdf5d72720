"""The status pages in Chromium. With STATUS_SCREENSHOT=FILE set, this also takes the manual's picture."""

import math
import os
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from gateway.migration.shadow import Mismatch, count_mismatch
from gateway.migration.status import SHOWN_ROWS, status_routes
from gateway.protocol.faults import Cause
from gateway.settings.models import Settings
from gateway.telemetry.report import Client
from tests.gateway.migration.fixtures import DAY, OLD_CLIENT, Worker
from tests.support.browser import page

SHADOW = {"upstream": "new", "percent": 20, "tools": ["search", "fetch"]}
PHONE = {"width": 390, "height": 800}

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with page() as tab:
        yield tab.context.browser


@asynccontextmanager
async def showing(browser, mounts, **options):
    async def collect():
        return [{name: worker.probed_snapshot() for name, worker in mounts.items()}]

    app = web.Application()
    app.add_routes(status_routes(collect))
    async with TestServer(app) as server, await browser.new_page(**options) as tab:
        fetched = []
        tab.on("request", lambda request: fetched.append(request.url))
        await tab.goto(str(server.make_url("/")))
        yield tab
        assert {url.partition("?")[0] for url in fetched} == {str(server.make_url("/"))}


def simulated_week():
    """The weight rises, the guard trips on the fourth day, and after a rollback it rises again."""
    editor = Client("editor", "1.8.2", "legacy", "2025-11-25", "streamable-http")
    nightly = Client("nightly-report", "0.3", "legacy", "2024-11-05", "sse")
    agent = Client("agent", "2.4.1", "modern", "2026-07-28", "http")
    worker = Worker(0, shadow=SHADOW)
    for day, percent in enumerate((0, 5, 25, 0, 5, 25, 50)):
        worker.reload(percent, shadow=SHADOW)
        worker.calls(600, "old", client=nightly, features=("instant_decline", "roots"), tool="archive")
        for minute in range(DAY // 60):
            worker.now += 60
            busy = 14 + 7 * math.cos(minute * math.tau / 1440) + 2 * math.sin(minute * 0.7 + day)
            new = 0 if worker.tripped else round(busy * percent / 100)
            for side, calls in (("old", round(busy) - new), ("new", new)):
                seconds = (0.02 if side == "old" else 0.012) * (1 + minute % 4 / 2)
                worker.calls(calls, side, client=editor, seconds=seconds, tool="search")
                worker.calls(calls // 3, side, client=editor, seconds=seconds, tool="export")
            worker.calls(
                minute % 4 == 0, "old", "refused", editor, 0.01, ("roots",), "fetch", error="No such note"
            )
            worker.calls(3, "old", client=editor, features=("elicitation",), tool="fetch")
            worker.calls(new // 2, client=agent, seconds=0.012, tool="fetch")
            if (day, minute) == (2, 1100):
                worker.calls(
                    50, ending="failed", client=editor, tool="export", error="No such table (-32603)"
                )
    worker.matches(1412, "search")
    worker.matches(481, "fetch")
    count_mismatch(
        worker.findings.noise, Mismatch("tools/call", "search", "$.structuredContent.took_ms", "value", 900)
    )
    return worker


def crowded():
    worker = Worker(shadow=SHADOW)
    for number in range(200):
        name = f"a-client-with-a-name-that-goes-on-and-on-{number}"
        worker.calls(1, client=replace(OLD_CLIENT, name=name), features=("elicitation", "roots", "sampling"))
    return worker


def many_tools():
    worker = Worker(0, shadow=SHADOW, rules=[{"tool": "crm_*", "upstream": "new"}])
    for number in range(200):
        name = (
            f"{('crm', 'billing', 'a_rather_long_name_of_a_department')[number % 3]}_update_record_{number}"
        )
        worker.calls(1 + number % 7, "new" if name.startswith("crm") else "old", tool=name, is_listed=False)
        for side in ("old", "new")[: 1 + (number % 3 < 2)]:
            worker.lists(side, name, whole=False)
    worker.calls(3, ending="failed", tool="crm_update_record_3", error="No such table (-32603)")
    return worker


def several_mounts():
    unserved, git, crm = Worker(), Worker(), Worker(25)
    settings = Settings()
    settings.unserved["wiki"] = "the variable WIKI_TOKEN is not set"
    unserved.front(settings, None, None)
    dead = Worker()
    dead.front(Settings(), None, "new")
    dead.problem = "Cannot connect to the server: connection refused"
    for number in range(12):
        crm.history.failures.add(
            Cause("The tool reported an error"), "editor 1.0", f"tool{number}", crm.now, "new"
        )
    git.front(Settings(), "old", None)
    git.calls(1200, "old")
    crm.calls(300, "old", tool="export")
    crm.calls(60, ending="refused", tool="export")
    return {"": unserved, "git": git, "crm": crm, "dead": dead}


async def test_the_page_answers_both_questions_and_shows_why(browser):
    async with showing(browser, {"": simulated_week()}, viewport={"width": 1280, "height": 780}) as tab:
        assert await tab.inner_text("#raise strong") == "Yes"
        assert "Nothing recent speaks for archive" in await tab.inner_text("#raise .reason")
        assert "fetch and search matched 1,893 times" in await tab.inner_text("#conditions")
        assert "nightly-report and editor used it" in await tab.inner_text("#retire .reason")
        assert "No such table" in await tab.inner_text("#events")
        assert await tab.locator("#traffic .mark.trip, #traffic .mark.rollback").count() == 2
        assert "$.structuredContent.took_ms" in await tab.inner_text("#shadow")
        assert 'mask = ["elicitation"]' in await tab.inner_text("#census")
        assert await tab.locator("#traffic svg").last.locator("rect.modern").count() == 60
        if picture := os.environ.get("STATUS_SCREENSHOT"):
            await tab.screenshot(path=picture, full_page=True)


async def test_what_clients_and_servers_chose_stays_text_even_on_a_phone(browser):
    markup = '</td><img src=x onerror="document.title=1">{{7*7}}&amp;'
    worker = Worker(shadow=SHADOW)
    client = replace(OLD_CLIENT, name=markup, version=markup, protocol=markup)
    worker.calls(50, ending="failed", client=client, tool=markup, error=markup)
    worker.history.note("refused", markup)
    count_mismatch(worker.findings.mismatches, Mismatch("prompts/get", markup, markup, "value", 1, markup))
    async with showing(browser, {"": worker}, viewport=PHONE) as tab:
        shown = {"refused": 1, "raise": 2, "events": 3, "shadow": 3, "tools": 2, "census": 3}
        assert {id: (await tab.inner_text(f"#{id}")).count(markup) for id in shown} == shown
        assert await tab.locator("img").count() == 0
        assert "The guard has tripped" in await tab.inner_text("#split")
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390


async def test_200_clients_are_readable_on_a_phone(browser):
    async with showing(browser, {"": crowded()}, viewport=PHONE) as tab:
        names = tab.locator("#census td:first-child")
        assert await names.count() == SHOWN_ROWS
        assert (await names.first.bounding_box())["width"] > 300
        assert await tab.evaluate("document.documentElement.scrollHeight") < 4000
        await tab.click("#census a")
        await names.nth(199).wait_for()


async def test_200_tools_each_have_a_row_on_a_phone(browser):
    async with showing(browser, {"": many_tools()}, viewport=PHONE) as tab:
        first = " ".join((await tab.locator("#tools tr:has(td)").first.inner_text()).split())
        assert first.startswith("crm_update_record_3 No such table (-32603) both modern a rule")
        assert first.endswith("3 failed of 7 · 10.0 ms")
        await tab.click("#tools a")
        await tab.locator("#tools tr:has(td)").nth(199).wait_for()
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390


async def test_with_several_mounts_the_page_opens_on_a_row_for_each(browser):
    async with showing(browser, several_mounts(), viewport=PHONE) as tab:
        rows = await tab.locator("#mounts tr:has(td)").all_inner_texts()
        git, crm, dead, wiki = [" ".join(row.split()) for row in rows]
        assert "No" not in git and dead.startswith("dead Not working new: Cannot connect")
        assert wiki == "wiki Not served the variable WIKI_TOKEN is not set"
        assert git.startswith("git Works /git/mcp old legacy 1,200 0")
        assert crm.startswith("crm Works /crm/mcp old legacy, 75% new modern, 25% 360 60 No")
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390
        assert "2 more" in await tab.inner_text("#failures")
        await tab.get_by_role("link", name="show all").click()
        await tab.locator("#failures [data-label=Upstream]", has_text="new").nth(11).wait_for()
        await tab.get_by_role("link", name="crm").first.click()
        assert "export failed" in await tab.inner_text("#raise .reason")
        assert (await tab.goto(tab.url + "x")).status == 404
