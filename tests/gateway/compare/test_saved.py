"""A saved file stands in for its arm."""

import json
import secrets
import time
from itertools import count

import pytest

from gateway.compare.arm import Arm, ArmTarget
from gateway.compare.page import render
from gateway.compare.saved import SavedArm
from gateway.compare.scenario import Scenario
from gateway.compare.study import save, study
from gateway.settings.models import CannotRun
from gateway.settings.secrets import SECRETS
from tests.gateway.compare.test_study import BIG, ORDER, READ_ONLY, STOCK, calls, located, printed, shop
from tests.support.scripted import form, text, tool

BOTH = Scenario(steps=[{"tool": "stock"}, {"tool": "order"}])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "old.json"


async def saved(file, server, scenario=None):
    async with server, Arm("A", ArmTarget("shop", server.url), None, 30) as arm:
        file.write_bytes(await save(arm, scenario, lambda *_: None))
    return file.read_text()


async def against(file, server, scenario=None, order=slice(None)):
    async with server, Arm("B", ArmTarget("port", server.url), None, 30) as arm:
        return await study(*[SavedArm(file, scenario, None), arm][order], scenario, (), 6, lambda *_: None)


async def test_a_server_with_clocks_and_random_ids_gives_the_same_file_each_time(file):
    written = await saved(file, shop(), BOTH)
    assert written == await saved(file, shop([ORDER, STOCK]), BOTH)
    assert f'"text": "{BIG} left at <varies>, ticket <varies>"' in written
    assert written.count('"at": "<any number>"') == 4


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
async def test_the_noise_in_a_file_excuses_nothing_else_and_no_cost_is_compared(file, order, monkeypatch):
    await saved(file, shop(), BOTH)
    next_year = time.time() + 365 * 86_400
    monkeypatch.setattr("gateway.compare.noise.time", type("Clock", (), {"time": lambda: next_year}))
    findings = await against(file, shop(), BOTH, order)
    assert findings.same
    assert (findings.cold_start, {step.shift for step in findings.steps}) == (None, {None})
    for report in (printed(findings), render(findings)):
        assert ("as a saved file" in report, "p50" in report) == (True, False)
    changed = await against(file, shop(amount=BIG + 1), BOTH, order)
    assert {path for _, path, _ in located(changed)} == {"$.structuredContent.amount", "$.content[0].text"}


@pytest.mark.parametrize(
    ("answer", "is_same"),
    [
        (lambda n: {"words": f"id={n}&sum=5", "rows": [], "n": n}, True),
        (lambda n: {"words": f"id={n}&sum=0", "rows": [], "n": n}, False),
        (lambda n: {"words": f"id={n}&free=1&sum=5", "rows": [], "n": n}, False),
        (lambda n: {"words": f"id={n}&sum=5", "rows": {}, "n": n}, False),
        (lambda n: {"words": f"id={n}&sum=5", "rows": [], "n": str(n)}, False),
        (lambda n: {"words": f"id={n}&sum=5", "rows": []}, False),
    ],
)
async def test_a_placeholder_takes_only_what_was_seen_to_vary(file, answer, is_same):
    turns = count()

    def varying(exchange):
        n = next(turns)
        data = {"words": f"id={secrets.token_hex()}&sum=5", "rows": [0] * n, "n": n}
        exchange.result(structuredContent=data | ({"hint": "x"} if n % 2 else {}))

    await saved(file, shop(call=varying))
    assert (
        await against(file, shop(call=lambda it: it.result(structuredContent=answer(77))))
    ).same == is_same


async def test_a_file_holds_no_credential_but_still_knows_a_password_field(file):
    SECRETS.note("the-bearer-token")

    def server(kind):
        def leak(exchange):
            if "inputResponses" not in exchange.params:
                return exchange.input_required({"who": form("Is the-bearer-token yours?")}, "sealed-state")
            data = {"apiKey": "key-in-a-field", "echo": "typed-password", "me": "the-bearer-token", "n": kind}
            return exchange.result(text(json.dumps(data)), structuredContent=data)

        return shop([tool("order", password={"type": kind, "default": "usual-password"})], leak)

    scenario = Scenario(steps=[{"tool": "order", "arguments": {"password": "typed-password"}}])
    written = await saved(file, server("string"), scenario)
    for secret in ("the-bearer-token", "key-in-a-field", "typed-password", "usual-password", "sealed-state"):
        assert secret not in written
    assert (await against(file, server("string"), scenario)).same
    assert {path for _, path, _ in located(await against(file, server("integer"), scenario))} == {
        "$.tools.order.inputSchema.properties.password.type",
        "$.structuredContent.n",
    }


async def test_without_a_scenario_a_tool_is_called_only_if_the_file_has_it_and_it_is_still_read_only(file):
    await saved(file, shop([STOCK, tool("price") | READ_ONLY]))
    port = shop([STOCK, tool("price"), tool("new") | READ_ONLY])
    findings = await against(file, port, order=slice(None, None, -1))
    assert (set(calls(port)), findings.tools_not_called) == ({"stock"}, ["new", "price"])


async def test_a_file_as_windows_saves_it_is_the_same_and_so_is_a_scenario_with_more_to_ignore(file):
    file.write_bytes((await saved(file, shop(), BOTH)).replace("\n", "\r\n").encode("utf-8-sig"))
    lenient = Scenario(steps=[{"tool": "stock", "ignore": ["$.x"]}, {"tool": "order"}])
    assert (await against(file, shop(), lenient)).same


@pytest.mark.parametrize(
    ("spoil", "scenario", "complaint"),
    [
        (str, None, "with another scenario"),
        (
            str,
            Scenario(steps=[{"tool": "stock", "arguments": {"n": 1}}, {"tool": "order"}]),
            "another scenario",
        ),
        (lambda it: it.replace('format": 1', 'format": 2'), BOTH, "has format 2"),
        (lambda it: it[:-99], BOTH, "not a file of eragate compare --save"),
        (lambda it: it.replace("tools/list", "x"), BOTH, "lacks 'tools/list'"),
        (lambda _: '{"same": true}', BOTH, "not a file of eragate compare --save"),
        (lambda _: "[[steps]]", BOTH, "not a file of eragate compare --save"),
        (lambda _: "[]", BOTH, "not a file of eragate compare --save"),
    ],
)
async def test_a_file_that_cannot_stand_in_is_refused_with_the_cause(file, spoil, scenario, complaint):
    file.write_text(spoil(await saved(file, shop(), BOTH)))
    with pytest.raises(CannotRun, match=complaint):
        SavedArm(file, scenario, None)


async def test_a_step_without_an_answer_is_not_saved_as_behaviour(file):
    with pytest.raises(CannotRun, match="step 'stock'"):
        await saved(file, shop(call=lambda it: it.drop()))
