"""A link is shown once for each page, however often the server gives it anew."""

import pytest

from adapters.legacy.reshape.questions import is_same_page
from adapters.legacy.translate import rounds
from tests.adapters.legacy.rig import ask, rig
from tests.support.scripted import form, link, text

COMPLETE = "notifications/elicitation/complete"


def fresh(number, page="setup"):
    return link(f"https://a.test/{page}?expires={1790000000 + number}", f"Round {number}")


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("a.test/s?expires=1790000000&sig=9f86d081", "a.test/s?expires=1790000001&sig=60303ae2", True),
        ("a.test/s/0b9c6f52-7d1e-4c0a-9d53/go", "a.test/s/e2a1c7de-11f0-4b7b-8c21/go", True),
        ("a.test/s#state=QwErTyUiOpAsDfGhJk", "a.test/s#state=zXcVbNmLkJhGfDsAqW", True),
        ("a.test/connect/github", "a.test/connect/microsoft-teams-connector", False),
        ("a.test/s?provider=github&state=12345678", "a.test/s?provider=slack&state=87654321", False),
        ("a.test/s?step=1", "a.test/s?step=2", False),
        ("tenant1.a.test/s", "tenant2.a.test/s", False),
    ],
)
def test_links_lead_to_the_same_page_if_only_their_tokens_differ(one, other, is_same):
    assert is_same_page(f"https://{one}", f"https://{other}") is is_same


async def test_a_fresh_link_in_every_round_is_one_prompt_and_one_notice_for_codex_too():
    async with rig("2025-06-18", valid=False, limits={"input_rounds": 1}) as (client, server):
        call = await ask(client, server, {"page": fresh(0)})
        await client.accept(prompt := await call.next("elicitation/create"))
        for number in (1, 2, 3):
            (await server.next()).input_required({"page": fresh(number)})
        last = await server.next()
        assert last.params["inputResponses"] == {"page": {"action": "accept"}}
        assert len(call.messages) == 1
        last.result(text("done"))
        assert (await call.next(COMPLETE))["params"] == {"elicitationId": prompt["params"]["elicitationId"]}
        assert await call.result() == text("done")


async def test_a_fresh_link_beside_a_form_is_still_announced_once():
    async with rig() as (client, server):
        call = await ask(client, server, {"page": fresh(0)})
        await client.accept(await call.next())
        (await server.next()).input_required({"page": fresh(1), "who": form()})
        await client.accept(await call.next("elicitation/create"), name="Ada")
        last = await server.next()
        assert last.params["inputResponses"].keys() == {"page", "who"}
        last.result(text("done"))
        assert [message.get("method") for message in await call.rest()] == [COMPLETE, None]


@pytest.mark.parametrize("entries", [{"page": fresh(1, "pay")}, {"other": fresh(1)}])
async def test_another_page_or_another_question_is_shown(entries):
    async with rig() as (client, server):
        call = await ask(client, server, {"page": fresh(0)})
        await client.accept(await call.next())
        (await server.next()).input_required(entries)
        await call.next(COMPLETE)
        assert (await call.next("elicitation/create"))["params"]["message"] == "Round 1"


@pytest.mark.usefixtures("steady_clock")
async def test_a_link_that_looks_fresh_but_stays_is_shown_after_all(monkeypatch):
    monkeypatch.setattr(rounds, "SETTLED_SECONDS", 0.1)
    async with rig() as (client, server):
        call = await ask(client, server, {"page": fresh(0)})
        server.answers["tools/call"] = lambda exchange: exchange.input_required({"page": fresh(1)})
        await client.accept(await call.next())
        await call.next(COMPLETE)
        assert (await call.next())["params"]["url"] == fresh(1)["params"]["url"]
