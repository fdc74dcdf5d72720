import asyncio
import logging

import pytest

from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import RpcError
from gateway.upstream import listens
from gateway.upstream.seam import Challenge, NotSent
from tests.gateway.upstream.calls import ALICE, BOB, META, Heard, start, until
from tests.gateway.upstream.vanishing import needs_socket_filters, probe_quickly, vanish
from tests.support.waiting import expecting

TOOLS = ["toolsListChanged"]
CHANGED = "notifications/tools/list_changed"
UPDATED = "notifications/resources/updated"


@pytest.fixture(autouse=True)
def acknowledging(server, monkeypatch):
    monkeypatch.setattr(listens, "CATCH_UP_SECONDS", 0.05)
    server.answers[LISTEN] = lambda exchange: exchange.acknowledge()


def streams(server):
    return [each for each in server.received(LISTEN) if not each.closed.is_set() and not each._ending.done()]


def uris(stream):
    return stream.params["notifications"].get("resourceSubscriptions", [])


def updates(*updated):
    return [(UPDATED, {"uri": uri}) for uri in updated]


async def publish(server, uri, under=None):
    """As a server does: once on each stream that subscribed to the resource, or to one above it."""
    for stream in streams(server):
        if stream.sent and any((under or uri) == each or uri.startswith(each + "/") for each in uris(stream)):
            await stream.notify(UPDATED, uri=uri)


async def watching(stack, *subscribed, kinds=(), caller=ALICE):
    heard = Heard()
    heard.watch = stack.listens.watch(caller, META, kinds, heard)
    await heard.watch.ready()
    for uri in subscribed:
        await heard.watch.subscribe(uri)
    return heard


async def only(server, count):
    await until(lambda: len(streams(server)) == count, f"{count} streams to remain")


async def test_a_thousand_watches_of_one_user_are_one_stream_that_closes_with_the_last(server, stacked):
    stack = stacked()
    alices = [await watching(stack, kinds=TOOLS) for _ in range(1000)]
    bob = await watching(stack, kinds=TOOLS, caller=BOB)
    hers, his = streams(server)
    assert [stream.headers["Authorization"] for stream in (hers, his)] == ["Bearer a", "Bearer b"]
    gone = alices.pop()
    gone.watch.close()
    await hers.notify("notifications/prompts/list_changed")
    await hers.notify(CHANGED)
    await alices[-1].reaches(1)
    assert (alices, gone, bob) == ([[(CHANGED, {})]] * 999, [], [])
    for heard in alices:
        heard.watch.close()
    await hers.cancelled()
    assert streams(server) == [his]
    server.validate()


async def test_an_update_reaches_only_subscribers_however_it_names_a_part(server, stacked):
    stack = stacked()
    first, second = await watching(stack, "db:one"), await watching(stack, "db:two")
    await publish(server, "row:17", under="db:one")
    await first.reaches(1)
    await publish(server, "db:two")
    assert (first, await second.reaches(1)) == (updates("row:17"), updates("db:two"))


async def test_whoever_watches_a_folder_and_its_file_hears_once(server, stacked):
    stack = stacked()
    both, folder = await watching(stack, "f:/d", "f:/d/a"), await watching(stack, "f:/d")
    await publish(server, "f:/d/a")
    await publish(server, "f:/d/b")
    assert await folder.reaches(2) == updates("f:/d/a", "f:/d/b")
    assert sorted(await both.reaches(2), key=str) == folder


async def test_unsubscribing_closes_that_stream_alone(server, stacked):
    heard = await watching(stacked(), "a:1", "a:1", "a:2")
    first, second = streams(server)
    heard.watch.unsubscribe("a:1")
    heard.watch.unsubscribe("a:never")
    await first.cancelled()
    assert streams(server) == [second]


@pytest.mark.parametrize(
    ("refusal", "raised", "words"),
    [
        (lambda e: e.acknowledge({}), RpcError, "did not accept"),
        (lambda e: e.acknowledge({"resourceSubscriptions": 7}), RpcError, "Invalid notifications"),
        (lambda e: e.error(-32601, "No listening", status=404), RpcError, "No listening"),
        (lambda e: e.http(401), Challenge, "401"),
        (lambda e: e.result(), NotSent, "ended"),
    ],
)
async def test_a_refused_subscription_says_why_and_leaves_nothing_open(
    server, stacked, refusal, raised, words
):
    server.answers[LISTEN] = refusal
    stack = stacked()
    with pytest.raises(raised, match=words):
        await watching(stack, "a:1")
    await until(lambda: not streams(server) and not stack.listens._tasks)


async def test_a_listen_that_is_never_acknowledged_is_given_up(server, stacked, monkeypatch):
    monkeypatch.setattr(listens, "ACKNOWLEDGE_SECONDS", 0.3)
    server.answers[LISTEN] = lambda exchange: exchange.write(b": hello\n\n")
    with pytest.raises(NotSent, match="did not acknowledge"):
        await watching(stacked(), "a:1")


async def test_a_check_is_a_brief_listen(server, stacked):
    await stacked().listens.check(ALICE, META, "a:1")
    (stream,) = server.exchanges
    await stream.cancelled()
    assert uris(stream) == ["a:1"]


@pytest.mark.parametrize("ending", ["drop", "end", "result"])
async def test_after_a_break_the_cache_is_dropped_and_watchers_catch_up(server, stacked, ending):
    server.answers["tools/list"] = {"tools": [], "ttlMs": 600_000}
    stack = stacked()
    heard = await watching(stack, "a:1", kinds=TOOLS)
    await start(stack, "tools/list", {}, ALICE)
    for stream in streams(server):
        getattr(stream, ending)()
    assert sorted(await heard.reaches(2)) == [*updates("a:1"), (CHANGED, {})]
    await start(stack, "tools/list", {}, ALICE)
    assert len(server.received("tools/list")) == 2


@needs_socket_filters
async def test_a_connection_that_dies_without_a_word_is_noticed_and_reopened(
    server, stacked, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "eragate")
    probe_quickly(monkeypatch)
    heard = await watching(stacked(), "a:quiet", "a:dead")
    quiet, dead = streams(server)
    vanish(dead._request.transport)
    assert await heard.reaches(1) == updates("a:dead")
    assert "A listen stream broke, and will be reopened: The connection" in caplog.text
    await quiet.notify(UPDATED, uri="a:quiet")
    await server.exchanges[2].notify(UPDATED, uri="a:dead/part")
    assert sorted(await heard.reaches(3), key=str) == updates("a:dead", "a:dead/part", "a:quiet")


async def test_a_watch_begun_while_the_server_is_down_starts_when_it_is_up(server, stacked):
    await server.stop()
    heard = await watching(stacked(), kinds=TOOLS)
    heard.watch.keep("a:1")
    await server.start()
    await until(lambda: (CHANGED, {}) in heard and [each for each in streams(server) if uris(each)])
    await publish(server, "a:1/part")
    await until(lambda: updates("a:1/part")[0] in heard)


async def test_a_new_subscriber_does_not_wait_out_a_back_off(server, stacked):
    stack = stacked()
    await watching(stack, "a:1")
    server.answers[LISTEN] = lambda exchange: exchange.http(503, headers={"Retry-After": "3600"})
    streams(server)[0].drop()
    await until(lambda: len(server.exchanges) == 2)
    with pytest.raises(Exception, match="503"):
        await watching(stack, "a:1")
    server.answers[LISTEN] = lambda exchange: exchange.acknowledge()
    await watching(stack, "a:1")
    assert len(streams(server)) == 1


async def test_one_failing_watcher_does_not_silence_the_next(server, stacked):
    stack = stacked()
    stack.listens.watch(ALICE, META, TOOLS, lambda notification: 1 / 0)
    heard = await watching(stack, kinds=TOOLS)
    await streams(server)[0].notify(CHANGED)
    assert await heard.reaches(1) == [(CHANGED, {})]


async def test_past_the_limit_uris_share_a_stream_and_are_routed_by_prefix(server, stacked):
    stack = stacked(listen_streams=4)
    watchers = await asyncio.gather(*(watching(stack, f"f:/{number}") for number in range(40)))
    await only(server, 5)
    for number in range(40):
        await publish(server, f"f:/{number}/part")
    for number, heard in enumerate(watchers):
        (update,), (catch_up,) = updates(f"f:/{number}/part"), updates(f"f:/{number}")
        await until(lambda heard=heard, update=update: update in heard)
        assert [each for each in heard if each != catch_up] == [update]
        heard.watch.close()
    await until(lambda: not streams(server) and not stack.listens._tasks)


async def test_a_reopening_ends_in_a_catch_up_that_covers_an_update_still_on_its_way(server, stacked):
    server.answers["resources/read"] = {"ttlMs": 600_000}
    stack = stacked(listen_streams=1)
    heard = await watching(stack, "f:/own", "f:/a")
    await start(stack, "resources/read", {"uri": "f:/a"}, ALICE)

    async def acknowledge_then_update(exchange):
        await exchange.acknowledge()
        if len(uris(exchange)) > 1:
            # The new stream's copy comes before the switch, and the old stream's copy never comes.
            await exchange.notify(UPDATED, uri="f:/a/amid")

    server.answers[LISTEN] = acknowledge_then_update
    await heard.watch.subscribe("f:/b")
    await only(server, 2)
    await publish(server, "f:/a/after")
    await until(lambda: all(each in heard for each in updates("f:/a/after", "f:/a")))
    assert updates("f:/own")[0] not in heard
    await start(stack, "resources/read", {"uri": "f:/a"}, ALICE)
    assert len(server.received("resources/read")) == 2


async def test_many_subscriptions_in_a_row_do_not_each_cost_a_catch_up(server, stacked, monkeypatch):
    monkeypatch.setattr(listens, "CATCH_UP_SECONDS", 600)
    heard = await watching(stacked(), *(f"f:/{number}" for number in range(200)))
    await only(server, 17)
    await publish(server, "f:/100/part")
    assert await heard.reaches(1) == updates("f:/100/part")


async def test_a_watch_learns_when_its_credentials_are_refused(server, stacked):
    stack = stacked()
    alice, bob = await watching(stack, kinds=TOOLS), await watching(stack, kinds=TOOLS, caller=BOB)
    hers, his = (asyncio.create_task(heard.watch.refused()) for heard in (alice, bob))
    server.answers[LISTEN] = lambda e: e.http(401 if e.headers["Authorization"] == "Bearer a" else 403)
    for stream in streams(server):
        stream.drop()
    async with expecting("the refusal"):
        await hers
    await until(lambda: sum(e.headers["Authorization"] == "Bearer b" for e in server.exchanges) > 2)
    assert not his.done()
    his.cancel()


async def test_a_uri_that_becomes_forbidden_does_not_silence_the_shared_stream(server, stacked):
    heard = await watching(stacked(listen_streams=1), "f:/own", "f:/a", "f:/b")
    await only(server, 2)
    server.answers[LISTEN] = lambda e: e.error(-32602) if "f:/a" in uris(e) else e.acknowledge()
    await heard.reaches(1)
    heard.clear()
    streams(server)[1].drop()
    await heard.reaches(1)
    await publish(server, "f:/b/part")
    assert await heard.reaches(2) == updates("f:/b", "f:/b/part")


async def test_a_server_that_takes_one_uri_a_stream_refuses_only_the_newcomer(server, stacked):
    server.answers[LISTEN] = lambda e: e.error(-32602, "Just one") if len(uris(e)) > 1 else e.acknowledge()
    heard = await watching(stacked(listen_streams=1), "a:1", "a:2")
    with pytest.raises(RpcError, match="Just one"):
        await heard.watch.subscribe("a:3")
    await publish(server, "a:2")
    assert await heard.reaches(1) == updates("a:2")


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (lambda e: e.error(-32602, "Not yours"), "Not yours"),
        (lambda e: e.http(403), "403"),
        (lambda e: e.acknowledge({"resourceSubscriptions": uris(e)[1:]}), "did not accept"),
    ],
)
async def test_of_uris_that_join_together_only_the_refused_one_fails(server, stacked, refusal, words):
    server.answers[LISTEN] = lambda e: refusal(e) if "f:/5" in uris(e) else e.acknowledge()
    stack = stacked(listen_streams=1)
    joined = await asyncio.gather(*(watching(stack, f"f:/{n}") for n in range(9)), return_exceptions=True)
    assert [n for n, each in enumerate(joined) if isinstance(each, Exception)] == [5]
    assert words in str(joined[5])
    await only(server, 2)
    assert uris(streams(server)[1]) == [f"f:/{n}" for n in (1, 2, 3, 4, 6, 7, 8)]


async def test_a_uri_that_became_forbidden_keeps_no_newcomer_out_and_returns_once_allowed(server, stacked):
    stack = stacked(listen_streams=1)
    old = await watching(stack, "f:/own", "f:/a")
    server.answers[LISTEN] = lambda e: e.error(-32602) if "f:/a" in uris(e) else e.acknowledge()
    new = await watching(stack, "f:/b")
    await publish(server, "f:/b/part")
    assert await new.reaches(1) == updates("f:/b/part")
    server.answers[LISTEN] = lambda exchange: exchange.acknowledge()
    assert await old.reaches(1) == updates("f:/a")
