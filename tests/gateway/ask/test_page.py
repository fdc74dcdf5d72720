"""The page, in Chromium and over plain HTTP. With ASK_SCREENSHOT=FILE set, it takes the manual's picture."""

import asyncio
import os

import aiohttp
import pytest

from tests.gateway.ask.rig import TPS, answers_at, asks, link_in, said, submit, until_shown, view
from tests.gateway.upstream.calls import ALICE
from tests.support.browser import page
from tests.support.scripted import form, link, text

SIZES = [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]
EVERY_KIND = form(
    "Where should the order go?",
    name={"type": "string", "title": "Name", "description": "As on the door", "minLength": 2, "maxLength": 9},
    email={"type": "string", "title": "Email", "format": "email"},
    site={"anyOf": [{"type": "string", "format": "uri"}, {"type": "null"}], "title": "Site", "default": None},
    day={"type": "string", "title": "Day", "format": "date", "default": "2026-07-28"},
    at={"type": "string", "title": "Moment", "format": "date-time", "default": "2026-07-28T14:30:00+02:00"},
    count={"type": "integer", "title": "Count", "minimum": 1, "maximum": 5, "default": 2},
    tip={"type": "number", "title": "Tip", "minimum": 0.5},
    gift={"type": "boolean", "title": "Gift wrap", "description": "Costs nothing", "default": True},
    size={"type": "string", "title": "Size", "oneOf": SIZES},
    post={
        "type": "string",
        "title": "Post",
        "enum": ["a", "b"],
        "enumNames": ["Air", "Boat"],
        "default": "b",
    },
    floor={"type": "string", "title": "Floor", "enum": list("1234567")},
    extras={"type": "array", "title": "Extras", "items": {"enum": ["Card", "Bag"]}, "maxItems": 1},
    note={"type": "string", "title": "Remarks", "maxLength": 500},
)
EVERY_KIND["params"]["requestedSchema"]["required"] = ["name", "size"]


@pytest.fixture
def asked(replica, server):
    """Parks a round of these questions. Gives the gateway and the link."""

    async def asked(*questions, **options):
        server.answers["tools/call"] = asks({str(key): each for key, each in enumerate(questions)})
        gateway = await replica()
        return gateway, link_in(await gateway.call(**options))

    return asked


async def test_a_person_deletes_a_note_by_keyboard_without_scripts(replica, notes):
    gateway = await replica(notes, hold_seconds=60)
    url = link_in(await gateway.call("notes_delete", TPS))
    held = gateway.call("notes_delete", TPS)
    async with page(java_script_enabled=False, viewport={"width": 720, "height": 670}) as tab:
        await tab.goto(url)
        assert "file:///work/notes" in await tab.inner_text("dl")
        for key in ("Tab", "Space", "Tab", "Space", "Tab"):
            await tab.keyboard.press(key)
        if picture := os.environ.get("ASK_SCREENSHOT"):
            await asyncio.sleep(1)  # The buttons fade in.
            await tab.screenshot(path=picture, full_page=True)
        await tab.keyboard.press("Enter")
        assert said(await held).startswith("Deleted note-")
        await tab.get_by_text("You can close this tab").wait_for()


async def test_every_kind_of_field_is_shown_checked_kept_and_sent(asked, server):
    gateway, url = await asked(EVERY_KIND)
    async with page(viewport={"width": 390, "height": 800}, color_scheme="dark") as tab:
        await tab.goto(url)
        shown = await tab.inner_text("form")
        assert all(words in shown for words in ("As on the door", "2 to 9 characters", "At most 1 option"))
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390
        typed = {"Name": "Zoë 🙂", "Email": "zoe", "Count": "7", "Tip": " 1.10 ", "Remarks": "\nRing\ntwice"}
        for label, value in typed.items():
            await tab.get_by_label(label).fill(value)
        for label in ("Large", "Card", "Bag", "Gift wrap"):
            await tab.get_by_label(label).click()
        await tab.get_by_label("Floor").select_option(label="7")
        await tab.get_by_role("button", name="Accept").click()

        await tab.get_by_role("alert").wait_for()
        assert await tab.locator(".field:has(.problem) > :first-child .title").all_inner_texts() == [
            "Email",
            "Count",
            "Extras",
        ]
        assert "The number must be 1 to 5." in await tab.inner_text("#f5-help")
        assert {label: await tab.get_by_label(label).input_value() for label in typed} == typed
        await tab.get_by_label("Email").fill("zoe@example.com")
        await tab.get_by_label("Bag").uncheck()
        await tab.get_by_label("Count").fill("5")
        await tab.keyboard.press("Enter")
        await tab.get_by_text("Your answer is recorded").wait_for()
    await gateway.call()
    assert answers_at(server)[0]["0"]["content"] == {
        "name": "Zoë 🙂",
        "email": "zoe@example.com",
        "day": "2026-07-28",
        "at": "2026-07-28T12:30:00Z",
        "count": 5,
        "tip": 1.1,
        "gift": False,
        "size": "l",
        "post": "b",
        "floor": "7",
        "extras": ["Card"],
        "note": "\nRing\ntwice",
    }


async def test_later_questions_and_rounds_appear_in_the_same_tab(replica, server):
    def act(call):
        state = call.params.get("requestState")
        if state is None:
            call.input_required({"a": EVERY_KIND, "b": form("Second?")}, "1")
        elif state == "1":
            call.input_required({"c": link(f"{server.url}?pay=1", "Third?")}, "2")
        else:
            call.result(text("done"))

    server.answers["tools/call"] = act
    gateway = await replica(hold_seconds=60)
    url, held = link_in(await gateway.call()), gateway.call()
    async with page(java_script_enabled=False) as tab:
        fetched = set()
        tab.context.on("request", lambda request: fetched.add(request.url))
        await tab.goto(url)
        for heading, button in (("Where should", "Decline"), ("Second?", "Cancel"), ("Third?", None)):
            await tab.get_by_role("heading", name=heading).wait_for()
            if button:
                await tab.get_by_role("button", name=button).click()
        assert await tab.inner_text(".destination b") == "127.0.0.1"
        assert await tab.inner_text("a[rel='noopener noreferrer']") == f"{server.url}?pay=1"
        await tab.get_by_role("button", name="Accept").click()
        assert said(await held) == "done"
        assert fetched == {url}
    declined, cancelled, accepted = ({"action": action} for action in ("decline", "cancel", "accept"))
    assert answers_at(server) == [{"a": declined, "b": cancelled}, {"c": accepted}]


async def test_what_a_server_or_a_model_wrote_stays_text(asked):
    markup = '"></textarea><img src=x>{{7*7}}&amp;' + "w" * 80
    words = {"title": markup, "description": markup, "default": markup}
    question = form(markup, **{markup: {"type": "string", **words}, "b": {"enum": [markup], **words}})
    _, url = await asked(question, name=markup, arguments={markup: markup}, caller=ALICE)
    async with page(viewport={"width": 390, "height": 800}) as tab:
        await tab.goto(url)
        assert (await tab.inner_text("main")).count(markup) == 9
        assert "alice" in await tab.inner_text("dl")
        assert await tab.input_value("#f0") == markup
        assert await tab.locator("img").count() == 0
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize(
    ("target", "host"),
    [
        ("https://bank.example@other.example/", "other.example"),
        ("https://b\u0430nk.example/", "xn--bnk-6cd.example"),
        ("https://other.example\\@bank.example/", None),
        ("javascript:alert(1)", None),
        ("file:///etc/hosts", None),
        ("https://[", None),
    ],
)
async def test_only_a_web_address_is_a_link_and_its_true_host_is_named(asked, target, host):
    shown = await view((await asked(link(target)))[1])
    assert target in shown
    assert f"<b>{host}</b>" in shown if host else "<a " not in shown


@pytest.mark.parametrize(
    ("definition", "typed", "sent"),
    [
        ({"type": "integer"}, "+3.0", 3),
        ({"type": "integer"}, "9007199254740993", 9007199254740993),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": ["number", "null"]}, "1e3", 1000),
        ({"type": "string", "default": "x"}, "", ""),
        ({"type": "string", "format": "date-time"}, "2026-07-28T14:30", "2026-07-28T14:30:00Z"),
        ({"type": "number"}, "12,5", 12.5),
        ({"type": "number"}, "0,125", 0.125),
        ({"type": "number"}, "\u0661\u0662\u066b\u0665", 12.5),
        ({"type": "integer"}, "\u2212\uff14\uff12", -42),
        ({"type": "boolean"}, "off", False),
        ({"type": "number"}, "1,234", None),
        ({"type": "number"}, "1.234,5", None),
        ({"type": "integer", "default": 0}, "", None),
        ({"type": "string", "format": "email", "default": "boss@example.com"}, " ", None),
        ({"enum": ["a", "b"], "default": "a"}, "", None),
        ({"type": "integer", "exclusiveMinimum": 0}, "0", None),
        ({"type": "number", "exclusiveMaximum": 1}, "1", None),
        ({"type": "string", "pattern": "^[A-Z]+$"}, "banana", None),
        ({"type": "integer"}, "3.5", None),
        ({"type": "number"}, "NaN", None),
        ({"type": "number"}, "1e999999999", None),
        ({"type": "string", "format": "date"}, "2026-02-30", None),
        ({"type": "string", "format": "uri"}, "example.com", None),
    ],
)
async def test_typed_text_becomes_a_value_or_is_refused(asked, server, definition, typed, sent):
    gateway, url = await asked(form(it=definition))
    assert await submit(url, f0=typed) == (422 if sent is None else 303)
    await gateway.call()
    expected = [] if sent is None else [{"0": {"action": "accept", "content": {"it": sent}}}]
    assert answers_at(server) == expected


async def test_only_a_whole_form_from_the_page_itself_answers(asked):
    gateway, url = await asked(EVERY_KIND)
    own, good = gateway.url.rstrip("/"), b"action=decline&number=1"

    async def post(body, origin=own):
        async with aiohttp.request(
            "POST", url, data=body, headers={"Origin": origin} if origin else {}
        ) as it:
            return it.status

    assert [await post(good, origin) for origin in (None, "null", "http://127.0.0.1:1")] == [403] * 3
    assert [await post(body) for body in (b"\xff", b"action=yes&number=1", b"action=accept")] == [400] * 3
    assert await post(good + b"&f0=" + b"x" * (1 << 20)) == 413
    assert await post(b"action=accept&number=1") == 422
    async with aiohttp.request("GET", f"{url}?{good.decode()}") as response:
        assert "Where should the order go?" in await response.text()
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert response.headers["Cache-Control"] == "no-store"
        assert response.headers["Referrer-Policy"] == "same-origin"
    assert await post(good) == 200
    assert "You declined" in await view(url)


async def test_an_enum_by_reference_takes_only_its_options(asked):
    question = form(fruit={"$ref": "#/$defs/Fruit"})
    question["params"]["requestedSchema"] |= {"$defs": {"Fruit": {"enum": ["fig"]}}, "required": ["fruit"]}
    _, url = await asked(question)
    assert [await submit(url, f0=typed) for typed in ("banana", "0")] == [422, 303]


async def test_the_tool_gets_what_a_phone_shows(asked, server):
    plans = [f"The yearly plan for a team of up to fifty people, paid in {month}" for month in range(1, 9)]
    question = form(
        copy={"type": "string", "title": "Copy to", "format": "email", "default": "boss@example.com"},
        urgent={"type": "boolean", "title": "Urgent"},
        address={"type": "string", "title": "\u05db\u05ea\u05d5\u05d1\u05ea"},
        plan={"title": "Plan", "enum": plans},
    )
    gateway, url = await asked(question, arguments=(arguments := {"body": "word " * 400 + "the end"}))
    async with page(viewport={"width": 390, "height": 800}) as tab:
        await tab.goto(url)
        await tab.get_by_text("Show all 2007 characters").click()
        assert await tab.get_by_text("the end").is_visible()
        assert await tab.locator("[for=f2]").evaluate("it => getComputedStyle(it).direction") == "rtl"
        await tab.get_by_text(plans[7]).click()
        await tab.focus("#f2")
        await tab.keyboard.insert_text("1 Main St\nSpringfield")
        await tab.get_by_label("Copy to").clear()
        await tab.get_by_role("button", name="Accept").click()
        await tab.get_by_text("the tool would use boss@example.com instead").wait_for()
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390
        await tab.get_by_label("Copy to").fill("me@example.com")
        await tab.keyboard.press("Enter")
        await tab.get_by_text("Your answer is recorded").wait_for()
    await gateway.call(arguments=arguments)
    content = {"copy": "me@example.com", "address": "1 Main St\nSpringfield", "plan": plans[7]}
    assert answers_at(server)[0]["0"]["content"] == content


async def test_the_tap_that_brings_a_question_cannot_accept_it(asked):
    _, url = await asked(form("Ship it?"), form("Pay for it?"))
    async with page(viewport={"width": 390, "height": 800}, has_touch=True) as tab:
        await tab.goto(url)
        await tab.get_by_role("button", name="Accept").tap(trial=True)
        box = await tab.get_by_role("button", name="Accept").bounding_box()
        spot = box["x"] + 20, box["y"] + 20
        # Time stands still for animations, so the second tap is early on any machine.
        clock = await tab.context.new_cdp_session(tab)
        await clock.send("Animation.enable")
        await clock.send("Animation.setPlaybackRate", {"playbackRate": 0})
        await tab.touchscreen.tap(*spot)
        await tab.get_by_text("Pay for it?").wait_for()
        assert await tab.get_by_role("button", name="Accept").bounding_box() == box
        await tab.touchscreen.tap(*spot)
        await clock.send("Animation.setPlaybackRate", {"playbackRate": 1})
        await tab.get_by_role("button", name="Decline").tap()
        await tab.get_by_role("heading", name="You answered").wait_for()
        assert await tab.locator(".history b").all_inner_texts() == ["You accepted", "You declined"]


async def test_a_second_click_on_the_same_button_is_no_late_answer(asked):
    _, url = await asked(form(), form("Next?"))
    assert await asyncio.gather(submit(url, f0="Ada"), submit(url, f0="Ada")) == [303, 303]
    assert [await submit(url, f0="Ada"), await submit(url, f0="Bo")] == [303, 409]
    assert "Next?" in await view(url)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda call, retry: retry.result(text("done")), "your client has the outcome"),
        (lambda call, retry: retry.result(text("no"), isError=True), "The call failed"),
        (lambda call, retry: retry.error(-32603), "The call failed"),
        (lambda call, retry: retry.drop(), "The outcome is unknown"),
        (lambda call, retry: call.cancel(), "The outcome is unknown"),
    ],
)
async def test_the_page_says_how_the_call_ended(asked, server, ending, words):
    gateway, url = await asked(form())
    await submit(url, f0="Ada")
    del server.answers["tools/call"]
    call, retry = gateway.call(), await server.next("tools/call")
    assert "no outcome is known yet" in await view(url)
    ending(call, retry)
    await asyncio.gather(call, return_exceptions=True)
    await until_shown(url, words)
    assert ('class="outcome yes"' in await view(url)) == ("has the outcome" in words)


async def test_a_link_that_is_gone_advises_no_repeat(replica):
    shown = await view(f"{(await replica()).url}ask/{'0' * 32}")
    assert "the call may have run" in shown and "repeat" not in shown


async def test_the_page_names_the_server_as_it_names_itself(asked, server):
    info = {"name": "crm-server", "title": "Acme CRM", "version": "1"}
    server.answers["server/discover"]["_meta"] = {"io.modelcontextprotocol/serverInfo": info}
    assert "<b><bdi>Acme CRM</bdi></b> (<bdi>notes</bdi>) asks" in await view((await asked(form()))[1])
