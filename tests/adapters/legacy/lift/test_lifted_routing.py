from contextlib import asynccontextmanager

from gateway.app.gateway import Gateway
from gateway.migration.status import merge
from tests.adapters.legacy.lift.rig import YES, ModernClient, OldServer, ask, finish
from tests.adapters.legacy.relay_peer import settings
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually


def split(old, new, percent, lift=True, new_era="modern", **rest):
    upstreams = {
        "old": {"url": old.url, "era": "legacy", "weight": 100 - percent, "lift": lift},
        "new": {"url": new.url, "era": new_era, "weight": percent},
    }
    return settings(upstreams, **rest)


@asynccontextmanager
async def migration(percent, **rest):
    async with (
        OldServer() as old,
        ScriptedServer([tool("act")]) as new,
        Gateway(split(old, new, percent, **rest)) as gateway,
    ):
        old.tools = [tool("act") | {"description": "old"}]
        yield old, new, gateway


async def side_of(gateway, **who):
    async with ModernClient(gateway.url, **who) as client:
        return (await client.request("tools/list").result())["tools"][0].get("description", "new")


async def test_without_the_key_a_modern_client_is_refused_and_told_of_it():
    async with migration(0, lift=False) as (old, _, gateway), ModernClient(gateway.url) as client:
        assert "lift = true" in (await client.request("server/discover").error())["message"]
        assert old.received == []


async def test_users_keep_their_side_of_the_weights_and_rules_come_first():
    async with migration(50, rules=[{"client": "cautious", "upstream": "old"}]) as (_, _, gateway):
        sides = [await side_of(gateway, token=f"user-{number}") for number in range(8)]
        assert set(sides) == {"old", "new"}
        assert [await side_of(gateway, token=f"user-{number}") for number in range(8)] == sides
        assert await side_of(gateway, name="cautious") == "old"


async def test_anonymous_clients_stay_on_the_modern_side_until_its_weight_is_0():
    async with migration(1) as (old, new, gateway):
        assert {await side_of(gateway) for _ in range(5)} == {"new"}
        await gateway.reload(split(old, new, 0))
        assert await side_of(gateway) == "old"
        [row] = merge([gateway.core.snapshot()[""]])["census"]
        assert (row["calls"], row["lifted"]) == (6, 1)


async def test_a_retry_goes_to_the_side_that_issued_its_state():
    async with migration(0) as (old, new, gateway), ModernClient(gateway.url) as client:
        lifted_call, running, lifted = await ask(client, old, form())
        await gateway.reload(split(old, new, 100))
        modern_call = client.call("act")
        (await new.next("tools/call")).input_required({"name": form()}, state="s")
        modern = await modern_call.result()

        retry = client.retry(lifted_call, lifted, YES)
        await old.next("response")
        await finish(running)
        await retry.result()
        await gateway.reload(split(old, new, 0))
        retry = client.retry(modern_call, modern, YES)
        (await new.next("tools/call")).result(text("done"))
        await retry.result()
        assert old.count("tools/call") == 1


async def test_a_modern_client_keeps_working_through_a_guard_trip_and_is_told_to_listen_again():
    async with migration(100, guard={"calls": 5}) as (old, new, gateway), ModernClient(gateway.url) as client:
        listen = client.listen(toolsListChanged=True)
        await (await new.next("subscriptions/listen")).acknowledge()
        await listen.next()
        new.answers["tools/call"] = lambda call: call.error(-32603, "Broken")
        for number in range(30):
            async with ModernClient(gateway.url, token=f"user-{number}") as user:
                await user.call("act").error()
            if gateway.core.snapshot()[""]["tripped"]:
                break
        call = client.call("act")
        (await old.next("tools/call")).reply(result=text("done"))
        assert (await call.result())["content"] == text("done")["content"]
        await listen.next("notifications/tools/list_changed")
        assert (await listen.result())["resultType"] == "complete"
        assert gateway.core.snapshot()[""]["legacy"]["recent"]["calls"] > 0


async def test_a_listen_that_waited_for_a_probe_is_told_to_listen_again_when_its_calls_move():
    async with OldServer() as old, ScriptedServer() as new:
        # The background probe is turned away for good, so the listen has to make its own.
        discovery = new.answers["server/discover"]
        new.answers["server/discover"] = lambda exchange: exchange.http(401)
        async with (
            Gateway(split(old, new, 100, new_era="auto")) as gateway,
            ModernClient(gateway.url) as client,
        ):
            await eventually(lambda: new.exchanges, "the background probe")
            new.answers["server/discover"] = discovery
            listen = client.listen(toolsListChanged=True)
            await (await new.next("subscriptions/listen")).acknowledge()
            await listen.next()
            await gateway.reload(split(old, new, 0, new_era="auto"))
            await listen.next("notifications/tools/list_changed")
            assert (await listen.result())["resultType"] == "complete"
