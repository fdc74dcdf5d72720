"""Whole comparisons of modern servers on real sockets."""

import asyncio
import io
import json
import random
import re
import time
import uuid
from datetime import UTC, datetime
from itertools import count

import pytest
from rich.console import Console

from gateway.compare import terminal
from gateway.compare.arm import Arm, ArmTarget
from gateway.compare.findings import Gate
from gateway.compare.page import render
from gateway.compare.scenario import NOTES_SCENARIO, Scenario, read_scenario, vouched_tools
from gateway.compare.study import study
from gateway.settings.models import CannotRun
from gateway.upstream.child import Command
from tests.support.browser import page
from tests.support.processes import ERAGATE
from tests.support.scripted import ROOTS, ScriptedServer, form, sampling, text, tool

READ_ONLY = {"annotations": {"readOnlyHint": True}}
STOCK = tool("stock", item={"type": "string"}) | READ_ONLY
ORDER = tool("order")
BIG = 2**70


def shop(tools=(STOCK, ORDER), call=None, amount=BIG, **answers):
    def stock(exchange):
        now, ticket = datetime.now(UTC).isoformat(), str(uuid.uuid4())
        data = {"amount": amount, "at": time.time(), "ticket": ticket}
        content = (
            text(f"{amount} left at {now}, ticket {ticket}")["content"] + text(json.dumps(data))["content"]
        )
        exchange.result(content=content, structuredContent=data)

    def unknown(exchange):
        exchange.error(-32601, "Method not found", status=404)

    lacking = dict.fromkeys(["prompts/list", "resources/list", "resources/templates/list"], unknown)
    return ScriptedServer(tools, answers={**lacking, "tools/call": call or stock, **answers})


async def compare(a, b, *steps, repeats=6, seconds=30, rtt=0, gate=None, **scenario):
    async with a, b:
        first, second = (
            Arm(name, ArmTarget(name, it.url, "2026-07-28", rtt_seconds=rtt), None, seconds)
            for name, it in (("A", a), ("B", b))
        )
        async with first, second:
            written = Scenario(steps=steps, **scenario) if steps else None
            return await study(first, second, written, (), repeats, lambda *_: None, gate or Gate())


def located(findings):
    return {(step.name, it.path, it.kind) for step in findings.steps for it in step.differences}


def calls(server):
    return [exchange.params["name"] for exchange in server.received("tools/call")]


def printed(findings):
    output = io.StringIO()
    terminal.show(findings, Console(file=output, width=200))
    return output.getvalue()


async def test_a_server_with_clocks_and_random_ids_is_the_same_as_itself():
    findings = await compare(shop(), shop(), {"tool": "stock"}, {"tool": "order"})
    assert findings.same
    noisy = {"$.content[0].text"} | {
        f"$.{parent}.{name}"
        for parent in ("structuredContent", "content[1].text")
        for name in ("at", "ticket")
    }
    found = [{path for it in step.noise for path in (it.path, *it.also_at)} for step in findings.steps]
    assert found == [set(), noisy, noisy]
    assert "6 noisy fields" in findings.set_aside


async def test_a_slow_clock_that_ticks_between_the_arms_is_noise():
    ticks = count()

    def clock(exchange):
        exchange.result(text(f"minute {min(next(ticks), 1)}"))

    assert (await compare(shop(call=clock), shop(call=clock), repeats=2)).same


@pytest.mark.parametrize("name", ["stock", "order"])
async def test_a_changed_value_is_found_amid_the_noise_and_counted_once(name):
    findings = await compare(shop(), shop(amount=BIG + 1), {"tool": name})
    assert located(findings) == {(name, "$.structuredContent.amount", "value")}
    assert findings.steps[1].differences[0].also_at == ("$.content[0].text", "$.content[1].text.amount")
    assert not findings.same
    assert f"A {BIG}" in printed(findings)
    assert f"B {BIG + 1}" in printed(findings)


async def test_a_noisy_field_that_disappears_is_found():
    a = shop(call=lambda exchange: exchange.result(structuredContent={"at": time.time_ns()}))
    b = shop(call=lambda exchange: exchange.result(structuredContent={}))
    assert located(await compare(a, b)) == {("stock", "$.structuredContent.at", "missing")}


async def test_steps_that_share_a_name_are_told_apart_by_their_numbers():
    steps = [
        {"tool": "stock"},
        {"tool": "order", "enabled": False},
        {"tool": "stock"},
        {"tool": "order", "name": "stock"},
        {"method": "tools/list"},
    ]
    findings = await compare(shop(), shop(), *steps, repeats=2)
    names = ["tools/list", "stock", "stock (step 3)", "stock (step 4)", "tools/list (step 5)"]
    assert [step.name for step in findings.steps] == names


async def test_a_missing_tool_is_found():
    assert located(await compare(shop(), shop([STOCK]))) == {("tools/list", "$.tools.order", "missing")}


async def test_a_changed_schema_is_found():
    changed = tool("stock", ["item"], item={"type": "integer"}) | READ_ONLY
    assert located(await compare(shop(), shop([ORDER, changed]))) == {
        ("tools/list", "$.tools.stock.inputSchema.properties.item.type", "value"),
        ("tools/list", "$.tools.stock.inputSchema.required.item", "added"),
    }


async def test_an_extra_prompt_is_found_in_the_list_and_in_a_call():
    def asks_first(exchange):
        if "inputResponses" in exchange.params:
            return exchange.result(text("ok"))
        return exchange.input_required({"sure": form("Sure?")}, "state")

    a = shop(call=lambda exchange: exchange.result(text("ok")), **{"prompts/list": {"prompts": []}})
    b = shop(call=asks_first, **{"prompts/list": {"prompts": [{"name": "upsell"}]}})
    assert located(await compare(a, b)) == {
        ("prompts/list", "$.prompts.upsell", "added"),
        ("stock", '$.questions["elicitation/create"][0]', "added"),
    }


@pytest.mark.parametrize(
    "failure", [lambda it: it.error(-32603, "Broken"), lambda it: it.result(text("Broken"), isError=True)]
)
async def test_an_error_for_a_success_is_found(failure):
    findings = await compare(shop(), shop(call=failure))
    assert located(findings) == {("stock", "$", "outcome")}
    assert "Broken" in printed(findings)


async def test_a_handler_that_crashes_is_a_finding_and_later_steps_still_run():
    crashing = shop(call=lambda it: it.http(500, "Oops", content_type="text/plain"))
    findings = await compare(shop(), crashing, {"tool": "stock"}, {"tool": "order"})
    assert located(findings) == {("stock", "$", "outcome"), ("order", "$", "outcome")}


async def test_no_fixed_rhythm_decides_which_arm_goes_first(monkeypatch):
    monkeypatch.setattr("gateway.compare.study.random", random.Random(0))
    order = []

    def noting(label):
        return shop(call=lambda it: (order.append(label), it.result(text("ok"))))

    await compare(noting("A"), noting("B"), repeats=40)
    first = order[::2]
    assert first[0] == "A"
    assert all(a != b for a, b in zip(first, order[1::2], strict=True))
    assert all(set(first[phase::period]) == {"A", "B"} for period in (2, 3, 4) for phase in range(period))


async def test_a_failure_in_one_late_run_is_found():
    def flaky(failing):
        turns = count()
        return shop(call=lambda it: it.error(-32603) if next(turns) == failing else it.result(text("ok")))

    assert located(await compare(flaky(None), flaky(8), repeats=10)) == {("stock", "$", "outcome")}


def failing_when(fails):
    turns = count()
    return shop(call=lambda it: it.error(-32603) if fails(next(turns)) else it.result(text("ok")))


@pytest.mark.parametrize("offset", [0, 2])
async def test_an_arm_that_fails_now_and_then_is_reported_with_its_rate(offset):
    a, b = failing_when(lambda _: False), failing_when(lambda turn: turn % 3 == offset)
    findings = await compare(a, b, repeats=30)
    assert located(findings) == {("stock", "$", "outcome")}
    for report in (printed(findings), render(findings)):
        assert "B failed in 10 of 30 runs, A in 0" in report


@pytest.mark.parametrize(("b_fails", "same"), [(range(1, 20), False), ((3, 9), True)])
async def test_one_failure_of_a_excuses_a_few_of_b_but_not_many(b_fails, same):
    a, b = failing_when(lambda turn: turn == 7), failing_when(lambda turn: turn in b_fails)
    assert (await compare(a, b, repeats=20)).same == same


async def test_a_capability_that_one_arm_lacks_equals_an_empty_list():
    for arms in (slice(None), slice(None, None, -1)):
        findings = await compare(*[shop(), shop(**{"prompts/list": {"prompts": []}})][arms])
        assert [(step.name, step.verdict) for step in findings.steps][1] == ("prompts/list", "same")
        assert findings.same


async def test_a_list_that_b_refuses_now_and_then_is_found():
    turns = count()
    flaky = {"tools/list": lambda it: it.error(-32601) if next(turns) == 3 else it.result(tools=[STOCK])}
    findings = await compare(shop([STOCK]), shop(**flaky))
    assert located(findings) == {("tools/list", "$.tools.stock", "missing")}


async def test_an_empty_cursor_leads_to_the_next_page():
    def paged(it):
        it.result({"tools": [ORDER]} if "cursor" in it.params else {"tools": [STOCK], "nextCursor": ""})

    assert (await compare(shop(), shop(**{"tools/list": paged}))).same


async def test_every_change_in_a_long_text_is_marked():
    def letter(city, amount):
        filler = "Nothing changes in this sentence. " * 100
        return shop(
            call=lambda it: it.result(text(f"{filler}Ship to {city}. {filler}Pay {amount}. {filler}"))
        )

    findings = await compare(letter("Oslo", 500), letter("New York", 0))
    for marked in ("Ship to [-Oslo-].", "Pay [-500-].", "Ship to [+New York+].", "Pay [+0+]."):
        assert marked in printed(findings)
    assert re.findall("<mark[^>]*>(.*?)</mark>", render(findings)) == ["Oslo", "500", "New York", "0"]


async def test_the_verdict_says_when_no_tool_was_tried_and_how_to_try_them():
    findings = await compare(shop([ORDER]), shop([ORDER]))
    assert findings.same
    assert findings.verdict == "No difference in 1 step, but no tool was tried (0 of 1 tool)"
    for report in (printed(findings), render(findings)):
        assert "--write-scenario FILE" in report
        assert "Same behaviour" not in report


async def test_a_tool_that_only_fails_is_no_evidence():
    a, b = (failing_when(lambda _: True) for _ in "ab")
    findings = await compare(a, b)
    assert (findings.same, findings.tone) == (True, "unproven")
    assert findings.verdict.endswith("1 of 2 tools tried, of which 1 tool only failed")


async def test_a_step_that_is_switched_off_is_not_run_and_is_counted():
    a, b = shop(), shop()
    findings = await compare(a, b, {"tool": "stock"}, {"tool": "order", "enabled": False})
    assert set(calls(a) + calls(b)) == {"stock"}
    assert findings.verdict == "Same behaviour in 2 steps; 1 of 2 tools tried"
    assert "Switched off in the scenario: 1 step." in printed(findings)


def test_a_tool_is_vouched_for_if_an_arm_calls_it_read_only_and_none_denies_that():
    def listing(**hints):
        return {
            "tools": [{"name": name, "annotations": {"readOnlyHint": hint}} for name, hint in hints.items()]
        }

    old, new = listing(a=None, b=False, c=None), listing(a=True, b=True, c=None)
    assert vouched_tools(old, new) == {"a"}


async def test_without_a_scenario_only_what_both_arms_call_read_only_is_called():
    needy = tool("needy", ["id"], id={"type": "string"}) | READ_ONLY
    sized = tool("sized", ["size"], size={"enum": ["S", "M"]}) | READ_ONLY
    a, b = shop([ORDER, needy, sized, STOCK]), shop([ORDER, needy, sized, tool("stock")])
    findings = await compare(a, b)
    assert calls(a) == calls(b) == ["sized"] * 6
    assert a.received("tools/call")[0].params["arguments"] == {"size": "S"}
    assert findings.tools_not_called == ["needy", "order", "stock"]


async def test_a_step_that_may_write_runs_once_an_arm_unless_repeatable():
    a, b = shop(), shop()
    steps = (
        {"tool": "order"},
        {"method": "tools/call", "arguments": {"name": "raw"}},
        {"tool": "safe", "repeatable": True},
    )
    findings = await compare(a, b, *steps)
    assert calls(a) == calls(b) == ["order", "raw", *["safe"] * 6]
    assert findings.steps[1].latency_verdict == "too few runs to tell"


async def test_roots_answers_and_samples_come_from_the_scenario():
    def ask(exchange):
        if "inputResponses" in exchange.params:
            return exchange.result(text("done"))
        return exchange.input_required(
            {"r": ROOTS, "f": form(), "g": form(), "h": form(), "s": sampling()}, "x"
        )

    a, b = shop(call=ask), shop(call=ask)
    answers = [{"action": "accept", "content": {"name": "Ada"}}, {"action": "decline"}]
    await compare(a, b, {"tool": "order", "answers": answers, "samples": ["Hello"]}, roots=["file:///w"])
    retry = b.received("tools/call")[1].params
    given = retry["inputResponses"]
    assert [given[key] for key in "rfgh"] == [
        {"roots": [{"uri": "file:///w"}]},
        *answers,
        {"action": "cancel"},
    ]
    assert (given["s"]["content"]["text"], retry["requestState"]) == ("Hello", "x")
    b.validate()


async def test_a_task_is_followed_to_its_result_and_each_question_is_answered_once():
    def asks(exchange):
        if "inputResponses" in exchange.params:
            return exchange.result(text("ok"))
        return exchange.input_required({"who": form()})

    waiting = {"status": "input_required", "inputRequests": {"who": form()}}
    polls = iter([waiting, waiting, {"status": "completed", "result": text("ok")}])
    polling = {"tasks/get": lambda it: it.result(next(polls), taskId="t"), "tasks/update": {}}
    b = shop(call=lambda it: it.result(resultType="task", taskId="t", status="working"), **polling)
    assert (await compare(shop(call=asks), b, {"tool": "order"})).same
    [update] = b.received("tasks/update")
    assert update.params["inputResponses"] == {"who": {"action": "cancel"}}


async def test_a_redirect_that_the_gateway_would_follow_is_followed():
    turns = count()

    def moved(exchange):
        if next(turns) % 2:
            return exchange.result(text("ok"))
        return exchange.http(307, headers={"Location": "/mcp?moved"})

    findings = await compare(shop(call=lambda it: it.result(text("ok"))), shop(call=moved))
    assert findings.same
    assert (findings.steps[1].a.exchanges, findings.steps[1].b.exchanges) == (1, 2)


async def test_the_proxy_of_the_environment_is_taken(monkeypatch):
    async with shop() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        async with Arm("A", ArmTarget("far", "http://server.invalid/mcp"), None, 30) as arm:
            assert len((await arm.catalogue())["tools"]) == 2
    assert {it.headers["Host"] for it in proxy.exchanges} == {"server.invalid"}


@pytest.mark.slow
async def test_two_modern_commands_are_compared_with_their_questions():
    notes = ArmTarget("notes", command=Command((str(ERAGATE), "notes", "--stdio")))
    async with Arm("A", notes, None, 60) as a, Arm("B", notes, None, 60) as b:
        findings = await study(a, b, read_scenario(NOTES_SCENARIO), (), 2, lambda *_: None)
    [deletion] = [step for step in findings.steps if step.name == "delete note-14"]
    assert findings.same
    assert (deletion.b.messages, deletion.b.sequence[-1].caption.details) == (4, ["Deleted note-14."])


async def test_arguments_that_a_tool_wants_in_headers_are_mirrored():
    routed = tool("routed", region={"type": "string", "x-mcp-header": "Region"})
    a, b = shop([routed]), shop([routed])
    await compare(a, b, {"tool": "routed", "arguments": {"region": "north"}})
    assert b.received("tools/call")[0].headers["Mcp-Param-Region"] == "north"


async def test_where_pages_break_is_no_difference_but_a_cost():
    def paged(exchange):
        exchange.result(
            {"tools": [ORDER]} if "cursor" in exchange.params else {"tools": [STOCK], "nextCursor": "2"}
        )

    findings = await compare(shop(), shop(**{"tools/list": paged}))
    listing = findings.steps[0]
    assert findings.same
    assert [(it.exchanges, it.messages) for it in (listing.a, listing.b)] == [(1, 2), (2, 4)]


async def test_the_bytes_reported_are_those_that_crossed_the_socket():
    crossed = 0

    async def copy(reader, writer):
        nonlocal crossed
        while chunk := await reader.read(1 << 16):
            crossed += len(chunk)
            writer.write(chunk)
        writer.close()

    async def relay(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))

    async with shop() as server, await asyncio.start_server(relay, "127.0.0.1", 0) as counter:
        url = f"http://127.0.0.1:{counter.sockets[0].getsockname()[1]}/mcp"
        async with Arm("A", ArmTarget("counted", url), None, 30) as arm:
            crossed = 0
            assert (await arm.run_cold()).traffic.size == crossed > 0


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (
            lambda it: it.http(502, "<h1>Bad gateway</h1>", content_type="text/html"),
            "HTTP 502",
        ),
        (lambda it: it.http(200, "{"), "HTTP 200"),
        (lambda it: it.http(307), "redirect"),
        (lambda it: it.http(403), "HTTP 403"),
        (lambda it: it.drop(), "connection"),
        (lambda it: it.input_required({"again": form()}), "after 10 rounds"),
        (lambda it: None, r"no answer within --seconds \(2\)"),
    ],
)
@pytest.mark.usefixtures("steady_clock")
async def test_a_step_without_an_answer_differs_and_the_rest_is_reported(answer, cause):
    def server(stock):
        return shop(call=lambda it: stock(it) if it.params["name"] == "stock" else it.result(text("ok")))

    a, b = server(lambda it: it.result(text("ok"))), server(answer)
    findings = await compare(a, b, {"tool": "stock"}, {"tool": "order"}, seconds=2)
    _, stock, order = findings.steps
    [difference] = stock.differences
    assert (difference.breaking, stock.b.runs, order.verdict, findings.passed) == (True, 1, "same", False)
    assert re.search(cause, difference.b["error"]["message"])


async def test_two_arms_that_give_no_answer_are_not_the_same_whatever_is_ignored():
    a, b = (shop(call=lambda it: it.drop()) for _ in "ab")
    assert located(await compare(a, b, {"tool": "stock"}, ignore=["$"])) == {("stock", "$", "outcome")}


async def test_a_list_that_b_does_not_answer_differs():
    findings = await compare(shop(), shop(**{"prompts/list": lambda it: it.drop()}))
    assert located(findings) == {("prompts/list", "$", "outcome")}


async def test_a_refused_token_ends_the_run_and_names_the_arm_and_the_step():
    with pytest.raises(CannotRun, match=r"Arm B .*step 'stock': .*HTTP 401.*--token-env"):
        await compare(shop(), shop(call=lambda it: it.http(401)))


async def test_the_gate_can_let_compatible_differences_pass():
    def port():
        return shop([tool("stock", item={"type": "string"}, limit={}) | READ_ONLY, ORDER, tool("new")])

    assert not (await compare(shop(), port())).passed
    findings = await compare(shop(), port(), gate=Gate("breaking"))
    assert (findings.same, findings.passed) == (False, True)
    assert "2 differences (none breaking)" in findings.verdict
    assert not (await compare(port(), shop(), gate=Gate("breaking"))).passed


async def test_only_a_measurable_delay_past_the_limit_fails():
    def server(seconds):
        loop = asyncio.get_running_loop()
        return shop(call=lambda it: loop.call_later(seconds, it.result, text("ok")))

    findings = await compare(server(0), server(0.2), repeats=8, gate=Gate(max_slower=50))
    stock = findings.steps[1]
    assert (findings.same, findings.passed, findings.verdict.startswith("Too slow")) == (True, False, True)
    assert any("(stock) is" in it.text and "slower" in it.text for it in findings.answer.loses)
    assert "Slower than --max-slower 50: stock" in printed(findings)
    assert not Gate(max_slower=1e8).too_slow(stock)
    stock.shift.measurable = False
    assert not Gate(max_slower=0).too_slow(stock)
    with pytest.raises(CannotRun, match="needs --repeats 7"):
        await compare(server(0), server(0), gate=Gate(max_slower=50))


async def test_a_server_differs_measurably_from_itself_in_about_one_comparison_in_twenty():
    async with (
        shop() as server,
        Arm("A", ArmTarget("A", server.url), None, 30) as a,
        Arm("B", ArmTarget("B", server.url), None, 30) as b,
    ):
        results = [await study(*arms, None, (), 10, lambda *_: None) for arms in [(a, b), (b, a)] * 10]
    assert all(it.same for it in results)
    # At one in twenty, seven or more come up once in 30,000 runs.
    assert sum(any(cost.shift.measurable for cost in it.costs) for it in results) < 7


async def test_the_coverage_counts_reads_and_prompts():
    def server():
        return shop(
            **{
                "resources/list": {"resources": [{"uri": f"x://{n}", "name": "x"} for n in (1, 2)]},
                "prompts/list": {"prompts": [{"name": "p"}, {"name": "q"}]},
                "resources/read": {"contents": []},
                "prompts/get": {"messages": []},
            }
        )

    steps = {"tool": "stock"}, {"resource": "x://1"}, {"resource": "x://from/template"}, {"prompt": "p"}
    findings = await compare(server(), server(), *steps, repeats=2)
    assert findings.verdict.endswith("1 of 2 tools, 2 of 3 resources, 1 of 2 prompts tried")
    assert findings.gaps(8)[:2] == ["Not called: order, q.", "Not read: x://2."]


HOSTILE = "<script>document.title='owned'</script><img src=x>[red]{{7*7}}\x1b[2J\u202e"


async def hostile_findings():
    def server(words):
        return shop(
            [tool(HOSTILE) | READ_ONLY], lambda it: it.result(text(words), structuredContent={words: 1})
        )

    return await compare(server("plain"), server(HOSTILE))


async def test_a_difference_that_many_tools_share_is_shown_once_and_after_a_rare_one():
    names = [f"t{number:02}" for number in range(12)]
    sentence = "Shows the contents of a commit, with its author, its date and its message, as {} text"
    old = [*map(tool, names), tool("zz") | {"description": sentence.format("plain")}]
    hints = {"annotations": {"destructiveHint": False}}
    new = [*(tool(name) | hints for name in names), tool("zz") | {"description": sentence.format("rich")}]
    findings = await compare(shop(old), shop(new), repeats=2)
    output = printed(findings)
    assert re.findall(r"\$\.tools\S+", output) == ["$.tools.zz.description", "$.tools.t00.annotations"]
    assert "also in t01, t02, t03, t04, t05, t06, t07, t08 and 3 more" in output
    assert sentence.format("[+rich+]") in output
    assert len(findings.steps[0].differences) == 13


def test_a_pipe_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(terminal, "monotonic", lambda: now)
    with terminal.progress_bar() as advance:
        for done in range(4):
            now = 10 * done
            advance("[b]stock", done, 4)
    assert capsys.readouterr().err == "2 of 4 runs done, now: [b]stock\n"


async def test_server_text_stays_text_in_the_terminal():
    output = printed(await hostile_findings())
    assert "[red]{{7*7}}" in output
    assert not {"\x1b", "\u202e"} & set(output)


async def test_the_report_renders_in_a_browser_from_one_file_with_server_text_as_text(tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render(await hostile_findings()), encoding="utf-8")
    async with page(viewport={"width": 1200, "height": 900}) as tab:
        fetched, complaints = [], []
        tab.on("request", lambda request: fetched.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        await tab.goto(file.as_uri())

        verdict = tab.locator("h1")
        assert (
            await verdict.inner_text()
            == "Different: 3 differences (2 breaking) in 1 of 2 steps; 1 of 1 tool tried"
        )
        assert (await verdict.bounding_box())["y"] < 60
        assert "<script>document.title='owned'</script>" in await tab.locator(".diffs.real").inner_text()
        assert await tab.locator("script, img").count() == 0
        assert await tab.locator("td.plot circle:visible").count() == 3 * 2 * 6
        left, right = [await it.bounding_box() for it in await tab.locator("details[open] .sequence").all()][
            :2
        ]
        assert left["y"] == right["y"]
        assert left["x"] + left["width"] <= right["x"]
        assert (fetched, complaints) == ([file.as_uri()], [])

        await tab.set_viewport_size({"width": 390, "height": 800})
        assert await tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert await tab.locator(".scroll").evaluate("it => it.scrollWidth <= it.clientWidth")
        assert (await tab.locator(".real .value").first.bounding_box())["width"] > 300
        assert await tab.locator("svg text").evaluate_all(
            "all => all.map(it => it.getBoundingClientRect()).every(it => it.left >= 12 && it.right <= 378)"
        )

        assert not await tab.locator("#step-2").is_visible()
        await tab.click(".costs a:text('tools/list')")
        await tab.locator("#step-2 .sequence").first.wait_for(state="visible")
        assert await tab.locator("li code").first.evaluate("it => getComputedStyle(it).textAlign") == "left"
