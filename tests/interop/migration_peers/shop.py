"""One shop on whichever official SDK the interpreter has: today's server on 1.x, and its port on 2.x.

The tool `play` gives it a flaw: "hanging", "slow", "erring" (one tool in ten), "crashing" (all), "wrong",
"locked" (it refuses every token), or "none".
"""

import asyncio
import random
import socket
import time
import uuid
from datetime import UTC, datetime
from importlib.metadata import version

import uvicorn
from pydantic import BaseModel
from starlette.responses import Response

if version("mcp").startswith("1."):
    from mcp.server.fastmcp import FastMCP as Server
else:
    from mcp.server.mcpserver import MCPServer as Server

server = Server("shop", log_level="CRITICAL")
flaw = "none"


class Found(BaseModel):
    total: int
    at: str
    ticks: int
    request: str
    link: str


async def suffer(tool):
    if flaw == "hanging":
        await asyncio.Future()
    if flaw == "slow":
        await asyncio.sleep(1)
    if flaw == "crashing" or (flaw, tool) == ("erring", "tool9"):
        raise RuntimeError("not ported yet")


@server.tool()
async def play(name: str) -> str:
    global flaw
    flaw = name
    return flaw


@server.tool()
async def search(query: str) -> Found:
    await suffer("search")
    link = f"id={random.getrandbits(64):x}&total={len(query)}"
    now = datetime.now(UTC).isoformat()
    total = 0 if flaw == "wrong" else len(query)
    return Found(total=total, at=now, ticks=time.monotonic_ns(), request=str(uuid.uuid4()), link=link)


def add_tool(name):
    async def work() -> str:
        await suffer(name)
        return "done"

    server.tool(name=name)(work)


for number in range(10):
    add_tool(f"tool{number}")


@server.resource("doc://{name}")
def document(name: str) -> str:
    return "Something else" if (flaw, name) == ("wrong", "b") else f"About {name}"


app = server.streamable_http_app()


async def guarded(scope, receive, send):
    is_refused = flaw == "locked" and b"authorization" in dict(scope.get("headers", ()))
    await (Response(status_code=401) if is_refused else app)(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp")
config = uvicorn.Config(guarded, log_level="critical", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([listener])
