import asyncio
import hashlib
import hmac
import json
import os
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateway.notes import NotesHandler
from gateway.notes.access import STATE_SECONDS
from tests.gateway.notes.clients import AWKWARD, NOTES, PRIVATE, SECRET, TOKENS, Direct, meta, sql, text
from tests.support.browser import page


def serve_pages(handler):
    app = web.Application()
    app.add_routes(handler.routes())
    return TestServer(app)


@pytest.fixture(autouse=True)
async def pages(handler):
    async with serve_pages(handler) as server:
        handler.base_url = str(server.make_url(""))
        yield


@pytest.fixture
async def ready(alice, pages):
    assert await submit(await link(alice)) == 200


def export(client, directory="out", action=None, workspace=NOTES, **params):
    if action:
        params["inputResponses"] = {"export_setup": {"action": action}}
    return client.call("notes_export", {"workspaceUri": workspace, "directory": directory}, **params)


async def link(client):
    return (await export(client))["inputRequests"]["export_setup"]["params"]["url"]


async def submit(url, token=TOKENS["alice"], secret=SECRET):
    async with aiohttp.request("POST", url, data={"token": token, "secret": secret}) as response:
        return response.status


async def opened(url):
    """The status, whether there is a form, and whether the message is shown as an error."""
    async with aiohttp.request("GET", url) as response:
        html = await response.text()
    return response.status, "<form" in html, 'role="alert"' in html


async def test_accepting_is_not_enough_until_the_page_is_done(alice, exports):
    url = await link(alice)
    assert "alice" not in url
    again = await export(alice, action="accept")
    assert "not finished" in again["inputRequests"]["export_setup"]["params"]["message"]
    assert not exports.exists()
    assert await submit(url) == 200
    result = await export(alice, action="accept")
    assert text(result) == "Exported 4 notes to alice/out."
    assert SECRET not in json.dumps(result)


@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_refusing_the_link_exports_nothing(alice, exports, action):
    assert "Nothing was exported" in text(await export(alice, action=action))
    assert not exports.exists()


async def test_url_mode_is_needed_only_for_the_setup(alice):
    error = await export(alice, _meta=meta({"elicitation": {}}))
    assert (error["code"], error["data"]) == (-32021, {"requiredCapabilities": {"elicitation": {"url": {}}}})
    await submit(await link(alice))
    assert "Exported" in text(await export(alice, _meta=meta({})))


async def test_the_page_serves_only_the_principal_that_the_link_was_made_for(alice, db):
    url = await link(alice)
    assert await submit(url, TOKENS["bob"]) == 403
    assert await submit(url, "") == 403
    assert await submit(url.replace("expires=", "expires=9")) == 403
    assert await submit(url.partition("?")[0]) == 403
    assert await submit(url, secret="short") == 400
    assert sql(db, "SELECT * FROM export_secrets") == []


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/x-www-form-urlencoded", b"\xff"),
        ("application/json", b"{}"),
        ("multipart/form-data; boundary=a", b"--a\r\nno header\r\n\r\nx"),
    ],
)
async def test_a_broken_form_is_a_bad_request(alice, kind, body):
    async with aiohttp.request(
        "POST", await link(alice), data=body, headers={"Content-Type": kind}
    ) as response:
        assert response.status == 400


async def test_a_link_expires(alice, monkeypatch):
    url, later = await link(alice), time.time() + STATE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert await opened(url) == (410, False, True)
    assert await submit(url) == 410


async def test_a_used_or_broken_link_says_so_on_opening(alice):
    url = await link(alice)
    assert await opened(url) == (200, True, False)
    assert await opened(url[:-1]) == await opened(url.partition("?")[0]) == (403, False, True)
    await submit(url)
    assert await opened(url) == (409, False, True)


async def test_a_double_click_saves_once_and_shows_no_error(alice, db):
    url = await link(alice)
    assert await asyncio.gather(submit(url), submit(url)) == [200, 200]
    assert sql(db, "SELECT * FROM export_secrets") == [("alice", SECRET)]


async def test_setup_happens_once_and_for_one_principal(alice, bob, db):
    url = await link(alice)
    assert [await submit(url), await submit(url, secret="another long secret")] == [200, 409]
    assert sql(db, "SELECT * FROM export_secrets") == [("alice", SECRET)]
    assert (await export(bob, workspace=PRIVATE))["resultType"] == "input_required"


async def test_the_page_shows_markup_as_text_in_a_browser(exports):
    name = "<img src=x> & 'Zoë'"
    handler = NotesHandler(None, exports, {name: "token"}, {name: [NOTES]})
    async with serve_pages(handler) as server, page() as browser:
        handler.base_url = str(server.make_url(""))
        await browser.goto(await link(Direct(handler, "token")))
        await browser.get_by_label("access token").fill("token")
        await browser.get_by_label("Signing secret").fill(SECRET)
        await browser.get_by_role("button").click()
        await browser.get_by_text(f"Export is set up for {name}.").wait_for()
        assert await browser.locator("img").count() == 0
    await handler.close()


async def test_any_title_makes_one_file_in_the_directory_and_the_manifest_is_signed(alice, ready, exports):
    made = {await alice.create(words, words): words for words in AWKWARD}
    result = await export(alice, "backups/月曜日/")
    directory = exports / "alice/backups/月曜日"
    written = {path for path in exports.parent.rglob("*") if path.is_file() and path.name != "notes.db"}
    assert written == {directory / name for name in result["structuredContent"]["files"]}
    assert {path.parent for path in written} == {directory}
    assert {path.stat().st_mode & 0o777 for path in written} == {0o600}

    manifest = (directory / "manifest.json").read_bytes()
    assert (directory / "manifest.sig").read_text().strip() == hmac.new(
        SECRET.encode(), manifest, "sha256"
    ).hexdigest()
    entries = {entry["id"]: entry for entry in json.loads(manifest)["notes"]}
    assert list(entries) == ["note-1", "note-3", "note-7", "note-14", *made]
    for id, words in made.items():
        content = (directory / entries[id]["file"]).read_bytes()
        assert (entries[id]["title"], content.decode()) == (words, words)
        assert entries[id]["sha256"] == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("directory", ["", "..", "../bob/out", "a/../../b", "/out", "a\\b", "a\x00"])
async def test_a_directory_must_be_a_plain_relative_path(alice, ready, exports, directory):
    assert "relative path" in text(await export(alice, directory))
    assert not exports.exists()


async def test_an_export_overwrites_nothing(alice, ready, exports):
    await export(alice)
    edited = exports / "alice/out/note-3-TPS report.md"
    edited.write_text("My edits")
    assert "not empty" in text(await export(alice))
    assert edited.read_text() == "My edits"


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    return tmp_path / "outside"


@pytest.mark.parametrize("linked", ["alice", "alice/a", "alice/a/b", "alice/a/b/manifest.json"])
async def test_a_symbolic_link_anywhere_in_the_path_is_refused(alice, ready, exports, outside, linked):
    (exports / linked).parent.mkdir(parents=True)
    (exports / linked).symlink_to(outside / "file" if linked.endswith(".json") else outside)
    assert (await export(alice, "a/b"))["isError"]
    assert list(outside.iterdir()) == []


async def test_a_link_swapped_in_after_the_check_is_not_followed(alice, ready, exports, outside, monkeypatch):
    listdir = os.listdir

    def check_then_swap(directory):
        monkeypatch.undo()
        (exports / "alice/out").rename(exports / "alice/moved")
        (exports / "alice/out").symlink_to(outside)
        return listdir(directory)

    monkeypatch.setattr(os, "listdir", check_then_swap)
    await export(alice)
    assert list(outside.iterdir()) == []
    assert (exports / "alice/moved/manifest.sig").exists()


async def test_what_export_lacks_is_named(exports):
    for folder, cause in [(None, "notes.export_folder"), (exports, "HTTP listener")]:
        handler = NotesHandler(export_folder=folder)
        assert cause in text(await export(Direct(handler)))
        await handler.close()
