import asyncio

import pytest

from gateway import turns
from gateway.turns import BRIEF_BYTES, LARGE_BYTES, in_turns


@pytest.fixture
def reading(monkeypatch):
    """Makes steps that each take a second by the clock of the turns, and that are noted in `order`."""
    order = []
    monkeypatch.setattr(turns, "monotonic", lambda: len(order))

    def reading(name, count=2):
        for _ in range(count):
            order.append(name)
            asyncio.get_running_loop().call_soon(order.append, "other")
            yield
        return name

    reading.order = order
    return reading


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (BRIEF_BYTES, ["a", "a"]),
        (BRIEF_BYTES + 1, ["a", "other", "a", "other"]),
        (LARGE_BYTES, ["other", "a", "other", "a", "other"]),
    ],
)
async def test_others_are_served_between_the_steps_unless_the_message_is_brief(reading, size, expected):
    if size == LARGE_BYTES:
        asyncio.get_running_loop().call_soon(reading.order.append, "other")
    assert await in_turns(reading("a"), size, "alice") == "a"
    assert reading.order == expected


async def test_large_messages_are_read_one_after_another(reading):
    assert await asyncio.gather(*(in_turns(reading(name), LARGE_BYTES, name) for name in "ab")) == ["a", "b"]
    assert reading.order == ["a", "other", "a", "other", "b", "other", "b", "other"]


async def test_one_owners_messages_do_not_all_go_before_anothers(reading):
    names = ["alice", "alice", "alice", "bob"]
    await asyncio.gather(*(in_turns(reading(name, 1), LARGE_BYTES, name) for name in names))
    assert reading.order[::2] == ["alice", "bob", "alice", "alice"]
    assert not [name for loop, name in turns._queues if loop is asyncio.get_running_loop()]


async def test_a_smaller_message_does_not_queue_behind_a_large_one(reading):
    large = asyncio.create_task(in_turns(reading("large", 10**9), LARGE_BYTES, "alice"))
    await asyncio.sleep(0)
    assert await in_turns(reading("smaller"), LARGE_BYTES - 1, "alice") == "smaller"
    assert large.cancel()


async def test_a_reader_that_is_cancelled_or_fails_makes_way_for_the_next(reading):
    def failing():
        yield
        raise ValueError("broken")

    steps = reading("endless", 10**9), failing(), reading("last")
    endless, broken, last = (asyncio.create_task(in_turns(each, LARGE_BYTES, "alice")) for each in steps)
    await asyncio.sleep(0)
    endless.cancel()
    assert await last == "last"
    assert str(broken.exception()) == "broken"
