import asyncio

from gateway.quota import SMALL_BYTES, Account, Budget, Hold, Quota, RateLimit, ceiling

UNIT = SMALL_BYTES


def take_all(quota, caller, limit):
    while quota.admits(caller, 1, limit):
        quota.add(caller, 1)
    return quota.held.get(caller, 0)


def accounts(units, *names):
    budget = Budget(lambda: units * UNIT)
    return budget, *(Account(name, budget, RateLimit()) for name in names)


def test_one_caller_may_have_the_whole_limit_and_those_who_follow_still_get_some():
    quota = Quota()
    assert [take_all(quota, caller, 1000) for caller in "abcd"] == [1000, 200, 40, 8]
    for caller in range(100):
        take_all(quota, str(caller), 1000)
    assert quota.total <= ceiling(1000)


async def test_results_that_fill_the_budget_half_read_all_finish_within_it():
    budget, alice = accounts(1000, "alice")
    holds, peak = [], 0

    async def read():
        nonlocal peak
        holds.append(hold := alice.hold())
        for size in range(50, 401, 50):
            await hold.wait_to_cover(size * UNIT)
            peak = max(peak, sum(each.size for each in holds))
            await asyncio.sleep(0)

    await asyncio.wait_for(asyncio.gather(*(read() for _ in range(50))), 30)
    assert 1000 <= peak / UNIT <= 1400
    assert (budget.held, budget.passing, budget.of_task, budget.waiting) == ({}, None, {}, {})


async def test_a_result_that_passes_leaves_room_to_others_and_a_cancelled_wait_leaves_nothing():
    budget, alice, bob = accounts(1000, "alice", "bob")
    full, passing = Hold(alice), Hold(alice)
    assert full.cover(1000 * UNIT)
    assert not passing.cover(500 * UNIT) and passing.cover(500 * UNIT, may_pass=True)
    waiting = asyncio.create_task(Hold(alice).wait_to_cover(UNIT))
    await asyncio.sleep(0)
    assert Hold(bob).cover(200 * UNIT) and not waiting.done()
    waiting.cancel()
    full.release()
    await asyncio.wait([waiting])
    assert (budget.held, budget.waiting) == ({"bob": 200 * UNIT}, {})


async def test_the_turn_to_pass_goes_to_the_caller_who_holds_least():
    budget, alice, bob = accounts(1000, "alice", "bob")
    passing = Hold(bob)
    assert Hold(bob).cover(1000 * UNIT) and passing.cover(50 * UNIT, may_pass=True)
    earlier = asyncio.create_task(Hold(bob).wait_to_cover(50 * UNIT))
    later = asyncio.create_task(Hold(alice).wait_to_cover(400 * UNIT))
    await asyncio.sleep(0)
    passing.release()
    await later
    assert budget.passing.account is alice and not earlier.done()
    earlier.cancel()


def test_a_caller_gets_a_minutes_calls_at_once_and_then_waits_as_long_as_it_is_told():
    now = 1000.0
    rate = RateLimit(lambda: now)
    assert [rate.refusal("alice", 7) for _ in range(7)] == [None] * 7
    reason, seconds = rate.refusal("alice", 7)
    assert (seconds, "wait 9 s" in reason, rate.refusal("bob", 7)) == (9, True, None)
    now += 8
    assert rate.refusal("alice", 7)[1] == 1
    now += 1
    assert rate.refusal("alice", 7) is None
