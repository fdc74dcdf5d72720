"""A mistake in a field that the client could not check brings the form back."""

import pytest

from adapters.legacy.calls.record import FORM_REPEATS
from tests.adapters.legacy.rig import ask, failure_text, rig
from tests.releases.builds import RELEASES, TODAY, installed
from tests.releases.peers import via
from tests.support.scripted import ScriptedServer, form, text
from tests.support.wire import connect

SIMPLE = [{"simple_forms": True}]
ORDER = form(
    "Your order",
    name={"type": "string"},
    count={"type": "integer", "minimum": 1, "maximum": 9},
    sides={
        "type": "array",
        "items": {"type": "string", "enum": ["rice", "soup"]},
        "minItems": 1,
        "title": "Sides",
    },
    hot={"type": "boolean"},
)
ORDER["params"]["requestedSchema"]["required"] = ["count", "sides"]
RIGHT = {"name": "Ada", "count": "2", "sides_2": True}
SENT = {"order": {"action": "accept", "content": {"name": "Ada", "count": 2, "sides": ["soup"]}}}


def shown(prompt, keyword):
    return {name: f.get(keyword) for name, f in prompt["params"]["requestedSchema"]["properties"].items()}


@pytest.mark.parametrize("version", ["2025-06-18", "2025-11-25"])
async def test_the_form_returns_with_every_complaint_and_the_values_so_far(version):
    async with rig(version, clients=SIMPLE) as (client, server):
        call = await ask(client, server, {"order": ORDER})
        await client.accept(first := await call.next(), name="Bo", count="12", hot=True)
        second = await call.next("elicitation/create")
        assert "'count' must be a whole number, at least 1 and at most 9" in second["params"]["message"]
        assert "Choose at least 1 of the options of 'Sides'" in second["params"]["message"]
        defaults = {"name": "Bo", "count": "12", "sides_1": False, "sides_2": False, "hot": True}
        assert shown(second, "default") == defaults

        await client.accept(first, **RIGHT | {"name": "too late"})
        await client.accept(second, name="Ada", count="2")
        third = await call.next("elicitation/create")
        assert third["params"]["message"] == "Choose at least 1 of the options of 'Sides'.\n\nYour order"
        assert shown(third, "description")["name"] == (
            "You entered: Ada" if version == "2025-06-18" else None
        )

        await client.accept(third, **RIGHT)
        assert (await server.next()).params["inputResponses"] == SENT


@pytest.mark.parametrize("content", [{}, RIGHT | {"count": " "}])
async def test_a_client_that_keeps_leaving_out_a_required_field_is_not_asked_for_ever(content):
    async with rig(clients=SIMPLE) as (client, server):
        call = await ask(client, server, {"order": ORDER})
        for _ in range(1 + FORM_REPEATS):
            await client.accept(await call.next("elicitation/create"), **content)
        assert "'count' must be a whole number" in await failure_text(call)
        assert len(server.received("tools/call")) == 1


async def test_other_answers_of_the_round_are_kept_and_the_repeated_form_can_be_declined():
    async with rig(clients=SIMPLE) as (client, server):
        call = await ask(client, server, {"who": form(), "order": ORDER})
        await client.accept(await call.next(), name="Ada")
        await client.accept(await call.next(), count="12")
        await client.answer(await call.next(), {"action": "decline"})
        assert (await server.next()).params["inputResponses"] == {
            "who": {"action": "accept", "content": {"name": "Ada"}},
            "order": {"action": "decline"},
        }


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES)
async def test_a_release_shows_the_repeated_form_and_takes_its_answer(commit, tmp_path):
    release = installed(commit)
    async with ScriptedServer() as server:
        (settings := tmp_path / "gateway.toml").write_text(f"""
            upstreams.new = {{ url = "{server.url}", era = "modern" }}
            clients = [{{ simple_forms = true }}]
        """)
        arguments = "--config", settings, "--store", tmp_path / "sessions.db"
        async with (
            release.serve(*arguments) as old,
            TODAY.serve(*arguments) as new,
            connect(old.url) as client,
        ):
            call = await ask(client, server, {"order": ORDER})
            await via(client, new).accept(await call.next(), count="12")
            await via(client, old).accept(await call.next("elicitation/create"), **RIGHT)
            retry = await server.next()
            assert retry.params["inputResponses"] == SENT
            retry.result(text("done"))
            assert await call.result() == text("done")
