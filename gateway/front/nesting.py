"""`limits.nesting` for a client's message, checked without holding up other clients."""

from gateway.protocol.jsonrpc import Message, decode, may_nest_deeper, too_deep
from gateway.protocol.scan import nests_deeper
from gateway.turns import Turn, in_own_turn


async def decode_in_turns(data: bytes, limit: int) -> Message:
    """Raises `Malformed`, also for a message that is nested deeper than `limit`."""
    await check_nesting_in_turns(data, limit)
    return await in_own_turn(decode, data)


async def check_nesting_in_turns(data: bytes, limit: int) -> None:
    if may_nest_deeper(data, limit):
        turn = Turn()
        for is_too_deep in nests_deeper(data, limit):
            if is_too_deep:
                raise too_deep(data, limit)
            await turn.give_way()
