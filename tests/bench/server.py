"""A fast modern-only server, the same behind every arm."""

import asyncio

import msgspec
from aiohttp import web

from tests.bench.listening import serve
from tests.bench.tools import MODERN, QUESTION, TOOLS, document

CACHED = {"resultType": "complete", "cacheScope": "public", "ttlMs": 3_600_000}
DISCOVERY = {
    "supportedVersions": [MODERN],
    "capabilities": {"tools": {}},
    "_meta": {"io.modelcontextprotocol/serverInfo": {"name": "bench", "version": "1"}},
}
REFUSAL = {"code": -32022, "message": "Unsupported protocol version"}


def encoded(value):
    return msgspec.Raw(msgspec.json.encode(value))


def text(value):
    return {"resultType": "complete", "content": [{"type": "text", "text": value}]}


FIXED = {"server/discover": encoded(CACHED | DISCOVERY), "tools/list": encoded(CACHED | {"tools": TOOLS})}
DOCUMENTS = {mib: encoded(text(document(mib))) for mib in (1, 8, 10)}


async def call(params):
    name, arguments = params["name"], params["arguments"]
    if name == "read":
        return DOCUMENTS[arguments["mib"]]
    if name == "wait":
        await asyncio.sleep(0.1)
    if name != "ask":
        return text(arguments["text"])
    if "inputResponses" in params:
        return text(params["requestState"] + params["inputResponses"]["word"]["content"]["word"])
    asked = {"method": "elicitation/create", "params": QUESTION | {"message": arguments["text"]}}
    return {"resultType": "input_required", "inputRequests": {"word": asked}, "requestState": "state:"}


async def handle(request):
    if request.method != "POST" or request.path != "/mcp":
        return web.Response(status=405 if request.path == "/mcp" else 404)
    message = msgspec.json.decode(await request.read())
    method, version = message["method"], request.headers.get("MCP-Protocol-Version")
    if "id" not in message:
        return web.Response(status=202)
    if version != MODERN or method == "initialize":
        status, answer = (
            400,
            {"error": REFUSAL | {"data": {"supported": [MODERN], "requested": version or ""}}},
        )
    elif method == "tools/call":
        status, answer = 200, {"result": await call(message["params"])}
    elif method in FIXED:
        status, answer = 200, {"result": FIXED[method]}
    else:
        status, answer = 404, {"error": {"code": -32601, "message": "Method not found"}}
    body = msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], **answer})
    return web.Response(body=body, status=status, content_type="application/json")


if __name__ == "__main__":
    serve(handle)
