import asyncio
import threading

import pytest

from gateway.large_messages import HUGE_BYTES, INLINE_BYTES, read_message
from gateway.protocol.reading import Malformed, decode


@pytest.mark.parametrize("size", [INLINE_BYTES, INLINE_BYTES + 1, HUGE_BYTES])
async def test_only_a_large_message_leaves_the_event_loop(size):
    reader = await read_message(lambda _: threading.current_thread(), bytes(size))
    assert (reader is threading.current_thread()) == (size <= INLINE_BYTES)


async def test_a_huge_message_holds_up_only_other_huge_ones_even_if_its_sender_has_left():
    has_begun, is_released, order = threading.Event(), threading.Event(), []

    def read_slowly(_):
        has_begun.set()
        is_released.wait()
        order.append("first")

    first = asyncio.create_task(read_message(read_slowly, bytes(HUGE_BYTES)))
    second = asyncio.create_task(read_message(lambda _: order.append("second"), bytes(HUGE_BYTES)))
    try:
        await asyncio.to_thread(has_begun.wait)
        first.cancel()
        await read_message(lambda _: order.append("smaller"), bytes(HUGE_BYTES - 1))
    finally:
        is_released.set()
    await second
    assert order == ["smaller", "first", "second"]


async def test_a_refusal_reaches_the_reader():
    with pytest.raises(Malformed, match=r"limits.nesting \(5\)"):
        await read_message(decode, b"[" * HUGE_BYTES, 5)
