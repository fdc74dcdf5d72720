import asyncio

from gateway.shares.budget import Account, Budget, Hold
from gateway.shares.rate import RateLimit


def accounts(limit, *names):
    budget = Budget(lambda: limit)
    return budget, *(Account(name, budget, RateLimit()) for name in names)


async def test_results_that_fill_the_budget_half_read_all_finish_within_it():
    budget, alice = accounts(1000, "alice")
    holds, peak = [], 0

    async def read():
        nonlocal peak
        holds.append(hold := alice.hold())
        for size in range(50, 401, 50):
            await hold.wait_to_cover(size)
            peak = max(peak, sum(each.size for each in holds))
            await asyncio.sleep(0)

    await asyncio.wait_for(asyncio.gather(*(read() for _ in range(50))), 30)
    assert 1000 <= peak <= 1400
    assert (budget.ledger.held, budget.overdrawn, budget.of_task, budget.waiting) == ({}, None, {}, {})


async def test_an_overdraft_leaves_the_margin_to_others_and_a_cancelled_wait_leaves_nothing():
    budget, alice, bob = accounts(1000, "alice", "bob")
    full, overdrawn = Hold(alice), Hold(alice)
    assert full.cover(1000) and not overdrawn.cover(500) and overdrawn.cover(500, may_overdraw=True)
    waiting = asyncio.create_task(Hold(alice).wait_to_cover(1))
    await asyncio.sleep(0)
    assert Hold(bob).cover(100) and not waiting.done()
    waiting.cancel()
    full.release()
    await asyncio.wait([waiting])
    assert (budget.ledger.held, budget.waiting) == ({"bob": 100}, {})


async def test_freed_room_and_the_overdraft_go_first_to_a_caller_within_its_share():
    _, alice, bob = accounts(1000, "alice", "bob")
    most, some, overdrawn = Hold(bob), Hold(bob), Hold(bob)
    assert most.cover(900) and some.cover(100) and overdrawn.cover(50, may_overdraw=True)
    earlier = asyncio.create_task(Hold(bob).wait_to_cover(50))
    later = asyncio.create_task(Hold(alice).wait_to_cover(400))
    await asyncio.sleep(0)
    some.release()
    assert not Hold(bob).cover(50)
    overdrawn.release()
    assert (await asyncio.wait([earlier, later], timeout=30))[1] == set()
    assert alice.budget.overdrawn.account is alice


async def test_only_as_many_stalled_clients_as_needed_are_cut_and_none_of_a_caller_within_its_share():
    budget, alice, bob, carol = accounts(1000, "alice", "bob", "carol")
    cut = []
    for number, (account, size) in enumerate([(carol, 100), (bob, 300), (bob, 300), (bob, 300)]):
        hold = Hold(account)
        assert hold.cover(size)
        budget.note_stall(lambda number=number: cut.append(number), hold)
    assert not Hold(bob).cover(300) and not Hold(alice).cover(400) and cut == []
    assert Hold(alice).cover(300) and cut == [1]


async def test_room_that_a_request_has_reserved_goes_to_its_call_and_to_nobody_who_waits():
    budget, alice = accounts(1000, "alice")
    request = alice.hold()
    assert await request.claim(1000)
    request.reserved = 500
    waiting = asyncio.create_task(Hold(alice).wait_to_cover(400, may_overdraw=False))
    await asyncio.sleep(0)

    call = alice.hold_for_call(500)
    assert (call.size, request.size, budget.ledger.total) == (500, 500, 1001)
    assert alice.hold_for_call(500) is None and not waiting.done()
    call.release()
    await waiting
    assert budget.ledger.total == 900
