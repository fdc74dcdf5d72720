"""The steps of a client without forms, whose questions the gateway parks and puts for it."""

import re

from yarl import URL

from tests.bench.clients import check
from tests.bench.workloads import check_asked, tool_call


async def park(client, pattern):
    """Returns the call, and what `pattern` finds in the text that the client gets in place of a result."""
    result = await client.request("tools/call", call := tool_call("ask"))
    check(found := re.search(pattern, result["content"][0]["text"]), result)
    return call, found[1]


async def answer_on_page(client):
    call, link = await park(client, r"(http://\S+)")
    word = call["arguments"]["text"]
    async with client.http.get(link) as page:
        check(word in await page.text(), page.status)
    form, origin = {"action": "accept", "number": "1", "f0": word}, {"Origin": str(URL(link).origin())}
    async with client.http.post(link, data=form, headers=origin, allow_redirects=False) as posted:
        check(posted.status == 303, posted.status)
    check_asked(await client.request("tools/call", call), call)


async def answer_in_chat(client):
    call, id = await park(client, r'with the id "(.+?)"')
    answer = {"id": id, "action": "accept", "content": {"word": call["arguments"]["text"]}}
    check_asked(await client.request("tools/call", {"name": "eragate_answer", "arguments": answer}), call)


async def abandon_question(client):
    await park(client, "(waits for the user)")
