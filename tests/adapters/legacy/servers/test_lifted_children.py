import pytest

from gateway.app.gateway import Gateway
from gateway.protocol.envelope import LOG_LEVEL
from tests.adapters.legacy.lift.rig import ModernClient
from tests.adapters.legacy.relay_peer import settings
from tests.support.waiting import eventually

PUBLIC = {"http": {"public_url": "https://mcp.example"}, "auth": {"allow_anyone": True}}


def lifting(runs, habit="refuse", env=None, **rest):
    return Gateway(settings(runs.upstream(lift=True, command=runs.command(habit), env=env or {}), **rest))


async def pid_of(client):
    return (await client.call("state").result())["pid"]


async def test_a_child_that_a_call_has_wedged_is_retired(runs):
    async with lifting(runs) as gateway, ModernClient(gateway.url, {}) as client:
        wedged = await pid_of(client)
        await (call := client.call("wedge", meta={"progressToken": 1})).next("notifications/progress")
        await call.drop()
        await eventually(lambda: not runs.alive(), "the wedged child to stop")
        assert await pid_of(client) != wedged


async def test_strangers_list_in_one_child_and_never_call_in_it(runs):
    async with lifting(runs, env={"PAGES": "50"}, **PUBLIC) as gateway, ModernClient(gateway.url) as client:
        heard = (await client.call("tool-50").result())["heard"]
        assert "tools/list" not in [each["method"] for each in heard]
        assert len(runs.started()) == 2
        assert await pid_of(client) != await pid_of(client)


async def test_a_list_is_finished_in_its_child_although_that_has_since_been_given_roots(runs):
    keys = {"env": {"PAGES": "2"}, "roots": {"allow": ["file:///"]}}
    async with lifting(runs, **keys) as gateway, ModernClient(gateway.url, {"roots": {}}) as client:
        await client.call("tool-2").result()
        first = await client.request("tools/list").result()
        asked = await (call := client.call("ask", {"method": "roots/list"})).result()
        await client.retry(call, asked, {"roots": []}).result()
        last = await client.request("tools/list", {"cursor": first["nextCursor"]}).result()
        assert last["tools"][0]["name"] == "tool-2"
        await eventually(lambda: not runs.alive(), "the child to stop after its list")


async def test_a_log_reaches_a_call_only_if_it_can_be_no_other_calls(runs):
    meta = {LOG_LEVEL: "debug", "progressToken": 1}
    async with lifting(runs) as gateway, ModernClient(gateway.url, {}) as client:
        await (held := client.call("hold", meta=meta)).next("notifications/progress")
        overlapping = await client.call("log", meta=meta).rest()
        await client.call("release").result()
        assert "Mine" not in str(overlapping + await held.rest())
        assert (await client.call("log", meta=meta).next())["params"]["data"] == "Mine"
        assert len(runs.started()) == 1


@pytest.mark.usefixtures("steady_clock")
async def test_a_command_that_crashes_is_started_ever_more_seldom(runs, monkeypatch):
    monkeypatch.setattr("adapters.legacy.servers.held.PATIENCE_SECONDS", 0)
    async with lifting(runs, "crash", limits={"attempts": 1}) as gateway, ModernClient(gateway.url) as client:
        for _ in range(40):
            assert "exited with status 1" in (await client.request("tools/list").error())["message"]
        assert len(runs.started()) < 12


@pytest.mark.parametrize("keys", [{}, PUBLIC])
async def test_an_idle_child_gives_up_its_lock_for_the_next(runs, keys):
    async with (
        lifting(runs, "lock", **keys) as gateway,
        ModernClient(gateway.url, {}) as plain,
        ModernClient(gateway.url) as able,
    ):
        assert len({await pid_of(client) for client in (plain, able, plain)}) == 3
