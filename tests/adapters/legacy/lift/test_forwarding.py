import asyncio
import json
from types import SimpleNamespace

from adapters.legacy.lift.parked import ClientRetry, RetryForwarder
from tests.support.waiting import expecting


async def test_a_hang_up_cancels_the_call_although_a_signal_comes_at_the_same_moment():
    heard = asyncio.Queue()
    router = SimpleNamespace(store=SimpleNamespace(shared=False), mailboxes={"owner": heard.put_nowait})
    forwarder = RetryForwarder(SimpleNamespace(address="taker"), router, store_seconds=60)
    forwarding = asyncio.create_task(forwarder.forward(ClientRetry("owner.0", "", {}, {}), None))
    ticket = json.loads(await heard.get())["ticket"]

    router.mailboxes["taker"](json.dumps({"kind": "alive", "ticket": ticket}).encode())
    forwarding.cancel()

    async with expecting("the cancellation to reach the call's owner"):
        assert json.loads(await heard.get()) == {"kind": "cancel", "ticket": ticket}
    assert forwarding.cancelled()
    await forwarder.close()
