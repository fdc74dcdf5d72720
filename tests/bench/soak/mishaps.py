"""What the soak's clients do besides calling: cancel, hang up and leave."""

import asyncio

from tests.bench.clients import check, first_prompt, messages, request
from tests.bench.workloads import check_asked, check_text, tool_call


def cancellation(sent):
    return {"method": "notifications/cancelled", "params": {"requestId": sent["id"]}}


async def cancel_call(client):
    """The answer may win the race; then it must be the right one."""
    sent = request("tools/call", tool_call("wait"))

    async def cancel():
        await asyncio.sleep(0.02)
        await client.tell(cancellation(sent))

    response, _ = await asyncio.gather(client.post(sent), cancel())
    async with response:
        async for _, answer in messages(response):
            check("result" in answer, answer)
            check_text(answer["result"], sent["params"]["arguments"]["text"])


async def cancel_prompt(client):
    async with client.post(sent := request("tools/call", tool_call("ask"))) as response:
        await first_prompt(response)
        await client.tell(cancellation(sent))
        async for _, message in messages(response):
            check("method" in message, message)


async def drop_and_resume(client):
    """The stream breaks at the prompt; the result must come on the resumed one."""
    async with client.post(sent := request("tools/call", tool_call("ask"))) as response:
        event_id, prompt = await first_prompt(response)
        response.close()
    await client.answer(prompt)
    async with client.get(after=event_id) as response:
        check_asked(await client.finish(response, sent), sent["params"])


async def abandon_prompt(client):
    async with client.post(request("tools/call", tool_call("ask"))) as response:
        await first_prompt(response)
        response.close()


async def drop_own_stream(client):
    async with client.get() as response:
        check(response.status == 200, response.status)
        response.close()


async def abandon_round(client):
    """A modern client that is asked, and never sends the retry."""
    result = await client.one_round("tools/call", tool_call("ask"))
    check(result["resultType"] == "input_required", result)
