"""What the status says of flawed and healthy ports. The gateway and both servers are real processes."""

import asyncio
import html
import re
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
import pytest_asyncio
from yarl import URL

from tests.support import wire
from tests.support.peers import sdk1_python
from tests.support.processes import eragate, server_process
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

SHOP = Path(__file__).with_name("migration_peers") / "shop.py"
QUERY = {"query": "tea"}
TOOLS = [f"tool{number}" for number in range(10)]
SHADOW = 'shadow = { upstream = "new", tools = ["search"], in_flight = 100 }'
ENOUGH = 20


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def servers():
    async with server_process(sdk1_python(), SHOP) as old, server_process(sys.executable, SHOP) as new:
        yield old, new


class Shop:
    """A gateway in front of both servers. A client's name says which side its rule sends it to."""

    def __init__(self, file, old, new, stack):
        self._file, self._old, self._new, self._stack = file, old, new, stack
        self._reloads = 0
        self.gateway = None

    def write(self, percent, extra=""):
        self._file.write_text(f"""
            upstreams.old = {{ url = "{self._old.url}", era = "legacy", weight = {100 - percent} }}
            upstreams.new = {{ url = "{self._new.url}", era = "modern", weight = {percent} }}
            rules = [{{ client = "old*", upstream = "old" }}, {{ client = "new*", upstream = "new" }}]
            guard.calls = {ENOUGH}
            limits.attempts = 1
            {"" if "slower_percent" in extra else "guard.slower_percent = 1e6"}
            {extra}
        """)

    async def start(self, *flags):
        serving = eragate("serve", "--config", self._file, "--admin", "127.0.0.1:0", *flags)
        self.gateway = await self._stack.enter_async_context(serving)
        return self.gateway

    async def reload(self, percent, extra=""):
        self.write(percent, extra)
        self._reloads += 1
        self.gateway.signal(signal.SIGHUP)
        await self.gateway.logged("Reloaded", self._reloads)

    async def play(self, flaw):
        async with wire.connect(self._new.url) as client:
            await client.call("play", {"name": flaw}).result()

    async def clients(self, name, count=1, **options):
        connect = self._stack.enter_async_context
        return [await connect(wire.connect(self.gateway.url, name=name, **options)) for _ in range(count)]

    async def get(self, path, gateway=None):
        async with aiohttp.request("GET", URL((gateway or self.gateway).admin_url).with_path(path)) as reply:
            return await (reply.json() if path == "/status" else reply.text())

    async def status(self, until=bool, gateway=None):
        async def wanted():
            return status if until(status := await self.get("/status", gateway)) else None

        return await eventually(wanted, "the status to change")

    async def mirrored(self, count):
        """The status, once that many reads have been mirrored."""
        kinds = ("matched", "mismatched", "skipped")
        return await self.status(lambda it: sum(it["shadow"][kind] for kind in kinds) >= count)

    async def becomes(self, status, *unmet):
        """Wait until /verdict has this status, and these conditions are among the unmet."""

        async def is_so():
            url = URL(self.gateway.admin_url).with_path("/verdict")
            async with aiohttp.request("POST", url, json={"name": "shop", "phase": "Progressing"}) as reply:
                verdict = await reply.json()
            found = {line["name"] for line in verdict["conditions"] if not line["met"]}
            return verdict if reply.status == status and found >= set(unmet) else None

        return await eventually(is_so, f"/verdict to answer {status} for {unmet}")

    async def verdict(self):
        """The first answer on the page, as a person reads it."""
        section = re.search(r'<section id="raise".*?</h2>(.*?)</section>', await self.get("/"), re.S)[1]
        return " ".join(html.unescape(re.sub("<.*?>", "", section)).split())


@pytest.fixture
def shop(tmp_path, servers):
    @asynccontextmanager
    async def running(flaw, percent=50, extra="", new=None):
        async with AsyncExitStack() as stack:
            it = Shop(tmp_path / "eragate.toml", servers[0], new or servers[1], stack)
            it.write(percent, extra)
            await asyncio.gather(it.play(flaw), it.start())
            yield it

    return running


async def call(clients, tools, arguments=None):
    """Each client calls each tool, and the clients run side by side."""

    async def work(client):
        for tool in tools:
            await client.call(tool, arguments).rest()

    await asyncio.gather(*map(work, clients))


@pytest.mark.timeout(120)
async def test_a_port_that_earned_its_yes_loses_it_with_each_flaw_and_when_it_dies(shop):
    async with (
        server_process(sys.executable, SHOP) as doomed,
        shop("none", extra="guard.enabled = false\nguard.slower_percent = 100", new=doomed) as it,
    ):
        clients = await it.clients("new", 3, headers={"Authorization": "Bearer ada"})
        await it.becomes(412, "enough_calls")
        await call(clients + await it.clients("old"), ["search"] * 70, QUERY)
        await call(await it.clients("old"), ["tool0"] * 3)
        await it.becomes(200)

        await it.play("locked")
        await call(clients, ["search"], QUERY)
        assert "HTTP 401" in (await it.becomes(412, "tools_work"))["reason"]
        await it.play("hanging")
        waiting = clients[0].call("search", QUERY)
        await it.becomes(412, "none_overdue")
        await it.play("slow")
        await clients[0].cancel(waiting)
        await call(clients, ["tool0"])
        await it.becomes(412, "speed")
        await it.play("none")
        await call(clients, ["search"], QUERY)
        await call(clients, ["tool0"] * 7)
        await it.becomes(200)

        await it.play("erring")
        await call(clients, ["tool9"])
        assert (await it.becomes(412, "tools_work"))["conditions"][1]["text"].startswith("tool9 failed")
        await it.play("none")
        await call(clients, ["tool9"] * 25)
        await it.becomes(200)

        doomed.signal(signal.SIGSTOP)
        try:
            assert "No answer within" in (await it.becomes(412, "answers"))["reason"]
        finally:
            doomed.signal(signal.SIGCONT)
        await it.becomes(200)
        await doomed.stop()
        assert re.match("Not yet The modern server fails our probe", await it.verdict())


async def test_a_hanging_port_gets_not_yet_while_calls_wait_and_no_once_they_are_given_up(shop):
    async with shop("hanging") as it:
        await call(await it.clients("old"), ["search"] * 10, QUERY)
        [client] = await it.clients("new")
        calls = [client.call("search", QUERY) for _ in range(ENOUGH)]
        await it.status(lambda status: f"{ENOUGH} calls of search" in status["raise_weight"]["reason"])
        assert (await it.verdict()).startswith("Not yet")
        await asyncio.gather(*map(client.cancel, calls))
        await it.status(lambda status: status["guard"]["tripped"])
        assert re.match("No .* search failed .* “no answer before the client gave up”", await it.verdict())


async def test_one_broken_tool_in_ten_trips_the_guard_and_stays_in_view_after_the_rollback(shop):
    async with shop("erring") as it:
        old, new = await it.clients("old"), await it.clients("new", 5)
        await call(old + new, TOOLS * 3)
        assert re.match("No .* tool9 failed .* against 0% .* “Error executing tool tool9", await it.verdict())
        before = await it.status()
        assert before["guard"]["tripped"]
        assert before["upstreams"][1]["error_percent"] < before["guard"]["margin_percent"]

        await it.reload(0, SHADOW)
        await call(old, ["search"] * ENOUGH, QUERY)
        after = await it.mirrored(ENOUGH)
        assert after["guard"]["tripped"] is None
        assert after["upstreams"][1]["errors"] == before["upstreams"][1]["errors"] >= 10
        assert re.match("No .* tool9 failed", await it.verdict())
        assert [event["kind"] for event in after["events"]] == ["rollback", "trip"]

        it.write(0, "wieght = 5")
        it.gateway.signal(signal.SIGHUP)
        await it.status(lambda status: "wieght" in (status["refused_reload"] or ""))
        page = await it.get("/")
        assert "The last reload was refused" in page
        assert set(re.findall(r'class="mark (\w+)"', page)) == {"trip", "rollback", "refused"}
        await it.reload(0)
        assert (await it.status())["refused_reload"] is None


async def test_wrong_answers_get_no_with_their_place_and_noise_hides_none(shop):
    async with shop("wrong", 0, SHADOW) as it:
        [client] = await it.clients("old")
        await call([client], ["search"] * 5, QUERY)
        for name in "ab":
            await client.request("resources/read", {"uri": f"doc://{name}"}).result()
        shadow = (await it.mirrored(7))["shadow"]
        assert re.match(
            r"No 6 of 7 .* search has another value at \$\S+total\. Next: Fix", await it.verdict()
        )
        assert {(each["name"], each["path"].rpartition(".")[2]) for each in shadow["mismatches"]} == {
            ("search", "total"),
            ("doc://b", "text"),
        }

        await it.play("crashing")
        await it.reload(0, SHADOW)
        await call([client], ["search"], QUERY)
        await it.mirrored(1)
        assert "search fails with “Error executing tool search" in await it.verdict()


async def test_a_port_whose_tools_were_never_run_gets_not_yet_however_many_lists_match(shop):
    async with shop("crashing", 0, SHADOW.replace("search", "serach")) as it:
        [client] = await it.clients("old")
        for number in range(ENOUGH):
            await client.request("tools/list").result()
            await client.call("search", QUERY).result()
            await it.mirrored(number + 1)
        assert (await it.status())["shadow"]["matched"] == ENOUGH
        assert (await it.verdict()).startswith(
            "Not yet shadow.tools names serach, which neither server lists"
        )

        await it.reload(50)
        await it.clients("new", ENOUGH)
        assert (await it.verdict()).startswith("Not yet 0 of the 20 calls needed")


async def test_a_healthy_port_with_clocks_random_ids_and_a_clumsy_client_gets_yes_and_done(shop):
    async def blunder(client):
        for _ in range(15):
            await client.call("search", {"qeury": "tea"}).rest()
            await client.call("serach", QUERY).rest()
            await client.request("tasks/list").rest()
            await client.request("vendor/unheard-of").rest()

    async with shop("none", 0, SHADOW) as it:
        old, [clumsy] = await it.clients("old", 2), await it.clients("old and clumsy")
        await asyncio.gather(call(old, ["search"] * 12, QUERY), call(old, ["tool0"]), blunder(clumsy))
        shadow = (await it.mirrored(24 + 15))["shadow"]
        assert shadow["mismatches"] == []
        assert {each["path"].rpartition(".")[2] for each in shadow["noise"]} == {
            "at",
            "ticks",
            "request",
            "link",
        }
        assert re.match(r"Yes 24 calls of search succeeded .* Nothing recent speaks for", await it.verdict())

        await it.reload(50, SHADOW)
        new, [clumsy] = await it.clients("new", 2), await it.clients("new and clumsy")
        await asyncio.gather(call(old + new, ["search"] * 12, QUERY), call(new, TOOLS), blunder(clumsy))
        await it.mirrored(24)
        await call(old + new, ["search"], QUERY)
        assert re.match("Yes 46 calls of search", await it.verdict())

        await it.reload(100)
        await blunder(clumsy)
        await call(new, ["search"] * 2, QUERY)
        assert (await it.becomes(200))["answer"] == "done"
        assert "GUARD" not in it.gateway.log


async def test_with_a_store_the_census_the_traffic_and_a_trip_survive_a_restart_and_cover_replicas(
    shop, tmp_path
):
    def seen(status):
        calls = sum(period["translated"] for period in status["traffic"]["minutes"])
        return [(row["name"], row["calls"]) for row in status["census"]], calls, status["guard"]["tripped"]

    async with shop("crashing", extra=f'store = "{tmp_path / "sessions.db"}"') as it:
        first = it.gateway
        await call(await it.clients("new", 3), ["search"] * 8, QUERY)
        before = await it.status(lambda status: status["guard"]["tripped"])
        assert seen(before)[:2] == ([("new", 27)], 27)
        await first.stop()

        await it.start()
        after = await it.status()
        assert (seen(after), after["started"]) == (seen(before), before["started"])
        [client] = await it.clients("new, but sent to the old server")
        assert not (await client.call("search", QUERY).result()).get("isError")

        # A reload of one replica clears the trip on another, which also hears of its clients.
        watching = it.gateway
        await it.start()
        await it.clients("old, elsewhere")
        await it.reload(50, f'store = "{tmp_path / "sessions.db"}"')
        await it.gateway.stop()
        status = await it.status(lambda status: not status["guard"]["tripped"], watching)
        assert "old, elsewhere" in [row["name"] for row in status["census"]]
        assert "Nothing since shows that search works." in str(status["raise_weight"]["conditions"])
