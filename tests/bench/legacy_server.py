"""A fast legacy server with the benchmark's tools, for the arms that lift."""

import asyncio
import secrets

import msgspec
from aiohttp import web

from tests.bench.listening import serve
from tests.bench.tools import LEGACY, QUESTION, TOOLS

FIXED = {
    "initialize": {
        "protocolVersion": LEGACY,
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "bench", "version": "1"},
    },
    "tools/list": {"tools": TOOLS},
    "ping": {},
}

awaited = {}


def message(**members):
    return msgspec.json.encode({"jsonrpc": "2.0", **members})


def text(value):
    return {"content": [{"type": "text", "text": value}]}


async def ask(request, id, words):
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(request)
    answer = awaited[question := secrets.token_hex(8)] = asyncio.Future()
    asked = message(id=question, method="elicitation/create", params=QUESTION | {"message": words})
    await stream.write(b"data: %b\n\n" % asked)
    word = (await answer).get("result", {}).get("content", {}).get("word", "no answer")
    await stream.write_eof(b"data: %b\n\n" % message(id=id, result=text("state:" + word)))
    return stream


async def handle(request):
    if request.method != "POST":
        return web.Response(status=405 if request.method == "GET" else 200)
    received = msgspec.json.decode(await request.read())
    id, method, params = received.get("id"), received.get("method"), received.get("params")
    if method is None and not (answer := awaited.pop(id)).cancelled():
        answer.set_result(received)
    if method is None or id is None:
        return web.Response(status=202)
    if method == "tools/call" and params["name"] == "ask":
        return await ask(request, id, params["arguments"]["text"])
    if method != "tools/call" and method not in FIXED:
        refusal = message(id=id, error={"code": -32601, "message": "Method not found"})
        return web.Response(body=refusal, content_type="application/json")
    result = text(params["arguments"]["text"]) if method == "tools/call" else FIXED[method]
    headers = {"Mcp-Session-Id": secrets.token_hex(16)} if method == "initialize" else None
    return web.Response(body=message(id=id, result=result), headers=headers, content_type="application/json")


if __name__ == "__main__":
    serve(handle)
