"""Parked calls in each store, and across replicas."""

import asyncio
import logging

import pytest
from yarl import URL

from gateway.ask import record
from gateway.quota import UNCOUNTED
from gateway.store.base import SESSION as SESSION_RECORD
from gateway.telemetry.report import waits_for_answer
from gateway.upstream.seam import Caller, NotSent
from tests.gateway.ask.rig import SESSION, TPS, answers_at, asks, link_in, said, submit, until_shown, view
from tests.gateway.upstream.calls import ALICE, BOB, until
from tests.support.redis import redis_server
from tests.support.scripted import ROOTS, form

every_store = pytest.mark.parametrize("location", ["memory", "sqlite", "redis"], indirect=True)
shared_stores = pytest.mark.parametrize("location", ["sqlite", "redis"], indirect=True)


@pytest.fixture(autouse=True)
def asking(server):
    server.answers["tools/call"] = asks({"name": form()})


@shared_stores
async def test_one_replica_parks_a_second_takes_the_answer_and_a_third_collects(replica, notes, location):
    one, two, three = [await replica(notes, location) for _ in range(3)]
    path = URL(link_in(await one.call("notes_delete", TPS))).path
    await one.close()
    assert await submit(URL(two.url).with_path(path), f0="0", f1="on") == 303
    assert said(await three.call("notes_delete", TPS)).startswith("Deleted note-")


@shared_stores
async def test_calls_that_race_at_two_replicas_share_a_question_and_use_it_once(replica, server, location):
    replicas = [await replica(location=location) for _ in range(3)]
    [url] = {URL(link_in(it)).path for it in await asyncio.gather(*(each.call() for each in replicas * 2))}
    for each in replicas:
        each.serve(each.server, hold_seconds=60)
    held = [each.call() for each in replicas[:2]]
    await until(lambda: all(url[5:] in each.questions.held for each in replicas[:2]))
    posts = [submit(URL(replicas[2].url).with_path(url), f0=name) for name in ("Ada", "Bo")]
    assert sorted(await asyncio.gather(*posts)) == [303, 409]
    loser, winner = sorted(map(said, await asyncio.gather(*held)))
    assert winner == "done" and "An identical call" in loser
    assert len(answers_at(server)) == 1


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({}, {"caller": Caller(session="two")}),
        ({}, {"caller": Caller(session="one", mount="crm")}),
        ({"caller": ALICE}, {"caller": BOB}),
        ({"arguments": {"id": 1}}, {"arguments": {"id": "1"}}),
        ({}, {"name": "other"}),
    ],
)
async def test_an_answer_is_for_one_caller_and_one_call(replica, server, mine, theirs):
    gateway = await replica()
    url = link_in(await gateway.call(**mine))
    await submit(url, f0="Ada")
    assert link_in(await gateway.call(**theirs)) != url
    assert answers_at(server) == []
    assert said(await gateway.call(**mine)) == "done"
    assert link_in(await gateway.call(**mine)) != url


@every_store
async def test_one_caller_has_only_so_many_questions_and_none_is_a_session(replica, location):
    gateway = await replica(location=location, limits={"session_calls": 2, "sessions": 1})
    urls = [link_in(await gateway.call(arguments={"n": n})) for n in range(2)]
    assert "limits.session_calls = 2" in said(await gateway.call(arguments={"n": 2}))
    assert waits_for_answer(await gateway.call(caller=ALICE))
    assert await gateway.store.save("a session", SESSION_RECORD, 0, b"{}", 60)
    await submit(urls[0], f0="Ada")
    assert said(await gateway.call(arguments={"n": 0})) == "done"
    await gateway.questions.close()
    assert waits_for_answer(await gateway.call(arguments={"n": 2}))


@every_store
async def test_a_question_expires_under_a_held_call(replica, location):
    gateway = await replica(location=location, limits={"input_seconds": 0.3}, hold_seconds=60)
    url = link_in(await gateway.call())
    while waits_for_answer(response := await gateway.call()):
        url = link_in(response)  # The question expired even before this call.
    assert "its question expired" in said(response)
    assert "This question is no longer here" in await view(url)
    assert await submit(url, f0="Ada") == 404


async def test_an_answer_that_nobody_collects_runs_nothing(replica, server, monkeypatch):
    monkeypatch.setattr(record, "COLLECT_SECONDS", 0.05)
    gateway = await replica()
    url = link_in(await gateway.call())
    await submit(url, f0="Ada")
    await until_shown(url, "This question is no longer here")
    assert link_in(await gateway.call()) != url
    assert answers_at(server) == []


async def test_the_end_of_an_anonymous_session_withdraws_its_questions(replica):
    gateway, known = await replica(), Caller(principal="alice", session="two")
    url, kept = link_in(await gateway.call()), link_in(await gateway.call(caller=known))
    gateway.questions.withdraw(known)
    gateway.questions.withdraw(SESSION)
    await until_shown(url, "This question was withdrawn")
    assert (await submit(url, f0="Ada"), await submit(kept, f0="Ada")) == (409, 303)


async def test_a_store_that_is_down_fails_only_what_needs_it(replica, server):
    async with redis_server() as redis:
        gateway = await replica(location=redis.url)
        url = link_in(await gateway.call())
        await redis.kill()
        assert "question cannot be kept" in (await gateway.call()).error.message
        assert "cannot reach its store" in await view(url)
        assert await submit(url, f0="Ada") == 503
        server.answers["tools/call"] = asks({"where": ROOTS})
        assert "inputRequests" in (await gateway.call("other")).result


async def test_neither_an_id_nor_an_answer_is_logged(replica, caplog):
    caplog.set_level(logging.DEBUG, "eragate")
    gateway = await replica()
    url = link_in(await gateway.call())
    await submit(url, f0="Ada")
    await gateway.call()
    assert caplog.messages == ["Someone with the link answered accept to a question of 'act'"]


async def test_calls_that_wait_together_all_hear_that_the_server_is_down(replica, server):
    gateway = await replica(hold_seconds=60)
    url = link_in(await gateway.call())
    held = [gateway.call() for _ in range(4)]
    await until(lambda: gateway.questions.held[url[-32:]] == 4)
    await server.stop()
    await submit(url, f0="Ada")
    assert [type(it) for it in await asyncio.gather(*held, return_exceptions=True)] == [NotSent] * 4
    assert "Your answer is recorded" in await view(url)


@pytest.mark.parametrize("location", ["memory", "sqlite"], indirect=True)
async def test_an_answer_is_taken_though_another_user_has_filled_the_store(replica, location):
    gateway = await replica(location=location, limits={"store_bytes": 300_000})
    alice, bob = (Caller(principal=name, account=UNCOUNTED._replace(name=name)) for name in ("alice", "bob"))
    url, count = link_in(await gateway.call(caller=alice)), 0
    while waits_for_answer(
        response := await gateway.call(arguments={"n": count, "text": "x" * 3000}, caller=bob)
    ):
        count += 1
    assert "store is full" in said(response)
    assert await submit(url, f0="A" * 8000) == 303
    assert said(await gateway.call(caller=alice)) == "done"
