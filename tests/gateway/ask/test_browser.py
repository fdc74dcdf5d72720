"""The mode `browser`, with a script as the browser."""

import asyncio
import os
import sys

import pytest

from gateway.ask.browser import has_browser, open_in_browser
from gateway.telemetry.causes import cause_of
from gateway.telemetry.report import waits_for_answer
from tests.gateway.ask.rig import asks, said, submit, until_shown, view
from tests.gateway.upstream.calls import until
from tests.support.browser import page
from tests.support.scripted import form

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="would open the desktop's own browser")


class Opened:
    """The URLs that the script was given."""

    def __init__(self, folder):
        self.file = folder / "opened"
        self.file.touch()

    def script(self, name):
        path = self.file.with_name(name)
        path.write_text(f'#!/bin/sh\necho noise; echo noise >&2\necho "$1" >> "{self.file}"\n')
        path.chmod(0o700)
        return str(path)

    @property
    def urls(self):
        return self.file.read_text().split()

    async def next(self, count=1):
        await until(lambda: len(self.urls) >= count, f"{count} tabs")
        return self.urls[count - 1]


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path, server):
    server.answers["tools/call"] = asks({"name": form()})
    opened = Opened(tmp_path)
    monkeypatch.setenv("BROWSER", opened.script("viewer"))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    return opened


async def test_one_call_opens_the_page_waits_and_finishes(replica, opened, capfd):
    call = (await replica(mode="browser", hold_seconds=60)).call()
    await submit(await opened.next(), f0="Ada")
    assert said(await call) == "done"
    assert "noise" not in "".join(capfd.readouterr())


async def test_a_question_has_one_tab_three_are_open_at_most_and_no_result_has_the_link(
    replica, opened, monkeypatch
):
    monkeypatch.setattr("gateway.ask.open_questions.LAUNCH_SECONDS", 600)
    gateway = await replica(mode="browser")
    results = [await gateway.call(arguments={"n": n}) for n in (0, 0, 1, 2, 3)]
    await opened.next(3)
    assert ["was opened in their browser" in said(each) for each in results] == [True] * 4 + [False]
    assert all(map(waits_for_answer, results))
    assert not any(url[-32:] in said(each) for each in results for url in opened.urls)
    await submit(opened.urls[0], "cancel")
    await gateway.call(arguments={"n": 3})
    await opened.next(4)
    assert len(set(opened.urls)) == len(opened.urls) == 4


async def test_the_next_round_gets_a_tab_only_if_the_first_was_closed(replica, server, opened, monkeypatch):
    server.answers["tools/call"] = lambda call: call.input_required({"name": form()})
    monkeypatch.setattr("gateway.ask.open_questions.WATCHED_SECONDS", 600)
    gateway = await replica(mode="browser")
    await gateway.call()
    await submit(url := await opened.next(), f0="Ada")
    assert "was opened in their browser" in said(await gateway.call())
    assert "Question 2 of 2" in await view(url)
    await submit(url, number=2, f0="Ada")
    monkeypatch.setattr("gateway.ask.open_questions.WATCHED_SECONDS", 0)
    await gateway.call()
    await opened.next(2)
    assert opened.urls == [url, url]


async def test_a_closed_tab_is_opened_again_and_an_open_one_is_not(replica, opened, monkeypatch):
    monkeypatch.setattr("gateway.ask.open_questions.WATCHED_SECONDS", 600)
    gateway = await replica(mode="browser")
    await gateway.call()
    async with page(java_script_enabled=False) as tab:
        await tab.goto(url := await opened.next())
        await tab.wait_for_event("response", lambda response: response.url == f"{url}?open")
        await gateway.call()
    monkeypatch.setattr("gateway.ask.open_questions.WATCHED_SECONDS", 0)
    await gateway.call()
    await opened.next(2)
    assert opened.urls == [url, url]


async def test_a_process_that_ends_with_its_client_first_serves_the_last_page(replica, opened, monkeypatch):
    for name in ("WATCHED_SECONDS", "LAST_PAGE_SECONDS"):
        monkeypatch.setattr(f"gateway.ask.open_questions.{name}", 600)
    gateway = await replica(mode="browser", hold_seconds=60)
    gateway.questions._ends_with_client = True
    call = gateway.call()
    await submit(url := await opened.next(), f0="Ada")
    while not (await gateway.questions.parking.get(url[-32:])).has_ended:
        await asyncio.sleep(0.01)
    assert not call.done()
    assert "your client has the outcome" in await view(url)
    assert said(await call) == "done"


async def test_cancelling_the_call_withdraws_its_question(replica, opened):
    call = (await replica(mode="browser", hold_seconds=60)).call()
    url = await opened.next()
    call.cancel()
    await until_shown(url, "This question was withdrawn")


async def test_a_resource_opens_no_tab(replica, server):
    server.answers["resources/read"] = asks({"name": form()})
    response = await (await replica(mode="browser")).send("resources/read", uri="file:///a")
    assert "inputRequests" in response.result


async def test_without_a_browser_the_call_says_what_to_do(replica, monkeypatch):
    monkeypatch.setenv("BROWSER", "false")
    response = await (await replica(mode="browser", hold_seconds=60)).call()
    assert "could not open a browser" in said(response) and not waits_for_answer(response)
    assert cause_of(response).words == "eragate could not open a browser"


async def test_a_text_browser_is_never_started(opened, monkeypatch, tmp_path):
    monkeypatch.setenv("BROWSER", opened.script("w3m") + " %s")
    opened.script("lynx")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TERM", "xterm")
    assert not await open_in_browser("http://127.0.0.1/")
    assert opened.urls == []


@pytest.mark.parametrize(
    ("name", "value", "is_found"),
    [
        ("BROWSER", "firefox", True),
        ("BROWSER", "", False),
        ("BROWSER", "/usr/bin/lynx", False),
        ("DISPLAY", ":0", True),
        ("WAYLAND_DISPLAY", "wayland-0", True),
    ],
)
def test_a_tab_needs_a_desktop_or_a_browser(monkeypatch, name, value, is_found):
    monkeypatch.delenv("BROWSER")
    monkeypatch.setenv(name, value)
    assert has_browser() == is_found
