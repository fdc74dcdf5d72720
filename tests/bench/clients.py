"""The load clients, one for each era, with the same methods. They are lean, to leave the CPU to the proxy."""

import asyncio
from contextlib import aclosing
from itertools import count

import aiohttp
from msgspec.json import decode, encode

from gateway.protocol import sse
from tests.bench.tools import LEGACY, MODERN

HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
CAPABILITIES = {"elicitation": {"form": {}}}
INFO = {"name": "bench", "version": "1"}
META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": INFO,
}

ids = count(1)


class WrongAnswer(Exception):
    pass


FAILURES = (WrongAnswer, aiohttp.ClientError, TimeoutError)


def check(holds, seen):
    if not holds:
        raise WrongAnswer(repr(seen)[:300])


def connections():
    pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # uvicorn and Node close after 5 s
    return aiohttp.ClientSession(
        connector=pool, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout(total=None)
    )


def request(method, params):
    return {"jsonrpc": "2.0", "id": next(ids), "method": method, "params": params}


def initialize(capabilities=CAPABILITIES):
    return request(
        "initialize", {"protocolVersion": LEGACY, "capabilities": capabilities, "clientInfo": INFO}
    )


def result_of(answer, sent):
    check(answer.get("id") == sent["id"] and "result" in answer, answer)
    return answer["result"]


def accept(question):
    """The answer repeats the question, so a result shows whose prompt was answered."""
    check(question["method"] == "elicitation/create", question)
    return {"action": "accept", "content": {"word": question["params"]["message"]}}


async def messages(response):
    """Each message of a response, with its event id."""
    if response.status != 200:
        raise WrongAnswer(f"HTTP {response.status}: {await response.text():.300}")
    if response.content_type == "application/json":
        yield None, decode(await response.read())
        return
    parser = sse.Parser(1 << 30)
    async for chunk in response.content.iter_any():
        for event in parser.feed(chunk):
            if event.data:
                yield event.id, decode(event.data)


class ModernClient:
    def __init__(self, http, url, capabilities=CAPABILITIES):
        self.http, self.url = http, url
        self._meta = META | {"io.modelcontextprotocol/clientCapabilities": capabilities}

    async def open(self):
        """The nearest thing to `initialize`."""
        result = await self.request("server/discover", {})
        check(result["supportedVersions"] == [MODERN], result)

    async def close(self):
        """There is no session to end."""

    async def one_round(self, method, params):
        headers = HEADERS | {"MCP-Protocol-Version": MODERN, "Mcp-Method": method}
        if "name" in params:
            headers["Mcp-Name"] = params["name"]
        sent = request(method, params | {"_meta": self._meta})
        async with self.http.post(self.url, data=encode(sent), headers=headers) as response:
            return result_of(decode(await response.read()), sent)

    async def request(self, method, params):
        result = await self.one_round(method, params)
        if result["resultType"] == "complete":
            return result
        answers = {key: accept(question) for key, question in result["inputRequests"].items()}
        retry = {"inputResponses": answers, "requestState": result["requestState"]}
        return await self.request(method, params | retry)


class LegacyClient:
    def __init__(self, http, url, capabilities=CAPABILITIES):
        self.http, self.url = http, url
        self._capabilities, self._headers = capabilities, HEADERS

    async def open(self):
        async with self.post(sent := initialize(self._capabilities)) as response:
            result = await self.finish(response, sent)
        check(result["protocolVersion"] == LEGACY and "tools" in result["capabilities"], result)
        session = response.headers["Mcp-Session-Id"]
        self._headers = HEADERS | {"MCP-Protocol-Version": LEGACY, "Mcp-Session-Id": session}
        await self.tell({"method": "notifications/initialized"})

    async def close(self):
        async with self.http.delete(self.url, headers=self._headers) as response:
            check(response.ok, response.status)
            await response.read()

    async def request(self, method, params):
        async with self.post(sent := request(method, params)) as response:
            return await self.finish(response, sent)

    def post(self, message):
        return self.http.post(self.url, data=encode(message), headers=self._headers)

    def get(self, after=None):
        return self.http.get(self.url, headers=self._headers | ({"Last-Event-ID": after} if after else {}))

    async def tell(self, message):
        async with self.post({"jsonrpc": "2.0", **message}) as response:
            check(response.status == 202, response.status)
            await response.read()

    async def answer(self, prompt):
        await self.tell({"id": prompt["id"], "result": accept(prompt)})

    async def finish(self, response, sent):
        """Answer the prompts, and read to the end: there must be exactly one answer."""
        answers = []
        async for _, message in messages(response):
            if "method" not in message:
                answers.append(message)
            elif "id" in message:
                await self.answer(message)
        check(len(answers) == 1, f"{len(answers)} answers")
        return result_of(answers[0], sent)


async def first_prompt(response):
    """Its event id and the prompt. The response stays open."""
    async with aclosing(messages(response)) as stream:
        event_id, prompt = await anext(stream, (None, {}))
    check(prompt.get("method") == "elicitation/create", prompt)
    return event_id, prompt


async def in_parallel(work, items, width):
    """`await work(item)` for every item, `width` at a time."""
    remaining = iter(items)

    async def worker():
        for item in remaining:
            await work(item)

    await together(worker() for _ in range(width))


async def together(coroutines):
    """The first failure is raised, and stops the others."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
