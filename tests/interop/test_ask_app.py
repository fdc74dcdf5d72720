"""The question's view in Chromium, under the official `AppBridge`, through a gateway with no options."""

import re
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import expect
from yarl import URL

from tests.gateway.ask.rig import answers_at, submit
from tests.gateway.ask.test_page import EVERY_KIND
from tests.support import peers
from tests.support.browser import page
from tests.support.processes import eragate, run
from tests.support.scripted import ScriptedServer, form, link, text, tool

HOST = Path(__file__).with_name("ask_peers") / "app_host.mjs"
PAY = "https://pay.example/checkout?order=1"


def order(call):
    state = call.params.get("requestState")
    if state is None:
        call.input_required({"where": EVERY_KIND, "pay": link(PAY, "Pay for it")}, "1")
    elif state == "1":
        call.input_required({"sure": form("Send it now?", now={"type": "boolean", "title": "Now"})}, "2")
    else:
        call.result(text("Ordered"))


@asynccontextmanager
async def chat_host(url, **options):
    modules = peers.apps_modules()
    bundler = (peers.node(), modules / "esbuild/bin/esbuild", "--bundle", HOST)
    status, script, errors = await run(*bundler, env={"NODE_PATH": str(modules)})
    assert status == 0, errors
    async with page(**options) as tab:
        await tab.goto(str(URL(url).with_path("/healthz")))
        await tab.set_content("<!doctype html><body>")
        await tab.add_script_tag(content=script)
        await tab.evaluate("url => host.connect(url)", url)
        yield tab


async def test_a_host_with_no_forms_finishes_two_rounds_with_every_kind_of_field(tmp_path):
    env, heard = {"ERAGATE_ASK__HOLD_SECONDS": "0"}, []

    async def model_calls(name, **arguments):
        heard.append(await tab.evaluate("call => host.call(call)", [name, arguments]))
        return heard[-1]

    async def show_question():
        id = re.search(r'eragate_question with the id "(\w+)"', await model_calls("order"))[1]
        assert "call order again" in await model_calls("eragate_question", id=id)
        return id

    async with (
        ScriptedServer([tool("order")], {"tools": {}}, {"tools/call": order}) as server,
        eragate("serve", "--upstream", server.url, "--trace", tmp_path / "trace", env=env) as gateway,
        chat_host(gateway.url, viewport={"width": 390, "height": 800}) as tab,
    ):
        id, view = await show_question(), tab.frame_locator("iframe")
        forged = "action=decline&number=1"
        assert "Nothing was changed" in await model_calls("eragate_answer", id=id, secret=id, form=forged)
        assert await submit(str(URL(gateway.url).with_path(f"/ask/{id}")), "decline") == 404

        typed = {
            "Name": "Zoë",
            "Email": "zoe",
            "Site": "https://zoe.example",
            "Tip": "1,5",
            "Remarks": "a\nb",
        }
        for label, value in typed.items():
            await view.get_by_label(label).fill(value)
        for label in ("Large", "Card", "Gift wrap"):
            await view.get_by_label(label).click()
        await view.get_by_label("Floor").select_option(label="7")
        for key in ("Backspace", "Enter"):
            await view.get_by_label("Day").press(key)
        await view.get_by_text("A date or time is incomplete").wait_for()
        await view.get_by_label("Day").fill("2026-07-28")
        await view.get_by_label("Count").press("Enter")
        await view.locator("#f1-help", has_text="Enter an email address").wait_for()
        await expect(view.get_by_label("Email")).to_be_focused()
        await view.get_by_label("Email").fill("zoe@example.com")
        await tab.keyboard.press("Enter")

        await view.get_by_text(PAY).wait_for()
        await expect(view.get_by_role("heading")).to_be_focused()
        for key in ("Tab", "Enter"):
            await tab.keyboard.press(key)
        await tab.wait_for_function("url => host.opened[0] === url", arg=PAY)
        for key in ("Tab", "Enter"):
            await tab.keyboard.press(key)
        await view.get_by_text("tell it to go on").wait_for()
        await tab.evaluate("host.setTheme('dark')")
        await expect(view.locator("html")).to_have_css("color-scheme", "dark")
        await tab.frames[1].wait_for_function("Math.abs(innerHeight - document.body.offsetHeight) < 3")

        await show_question()
        await view.get_by_label("No", exact=True).check()
        await view.get_by_role("button", name="Accept").click()
        await view.get_by_text("tell it to go on").wait_for()
        assert await model_calls("order") == "Ordered"

    first, second = answers_at(server)
    assert first["where"]["content"] == {
        "name": "Zoë",
        "email": "zoe@example.com",
        "site": "https://zoe.example",
        "day": "2026-07-28",
        "at": "2026-07-28T12:30:00Z",
        "count": 2,
        "tip": 1.5,
        "gift": False,
        "size": "l",
        "post": "b",
        "floor": "7",
        "extras": ["Card"],
        "note": "a\nb",
    }
    assert (first["pay"], second["sure"]["content"]) == ({"action": "accept"}, {"now": False})
    assert "zoe" not in "".join(heard) + gateway.log
    assert "action=" not in (tmp_path / "trace").read_text()
