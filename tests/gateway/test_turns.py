import asyncio

import pytest

from gateway.turns import LARGE_BYTES, in_own_turn


@pytest.mark.parametrize(
    ("size", "expected"),
    [(LARGE_BYTES, ["other", "parse", "other", "go on"]), (LARGE_BYTES - 1, ["parse", "go on"])],
)
async def test_others_are_served_around_the_parsing_of_a_large_message_alone(size, expected):
    order = []

    def arrive():
        asyncio.get_running_loop().call_soon(order.append, "other")

    def parse(data):
        order.append("parse")
        arrive()
        return len(data)

    arrive()
    assert await in_own_turn(parse, bytes(size)) == size
    assert [*order, "go on"] == expected
