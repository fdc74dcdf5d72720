"""One server of both eras, on the official SDK 2.x or on FastMCP. Only `ported` has been ported."""

import socket
import sys

import uvicorn
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult
from pydantic import BaseModel

if sys.argv[1] == "fastmcp":
    from fastmcp import Context, FastMCP

    server = FastMCP("shop")
    make_app = server.http_app
else:
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("shop", log_level="CRITICAL")
    make_app = server.streamable_http_app


class Name(BaseModel):
    name: str


@server.tool()
async def unported(ctx: Context) -> str:
    print("unported began")
    return (await ctx.elicit("Who?", Name)).data.name


@server.tool()
async def ported(ctx: Context) -> str | InputRequiredResult:
    if answers := ctx.input_responses:
        return answers["who"].content["name"]
    question = ElicitRequestFormParams(message="Who?", requested_schema=Name.model_json_schema())
    return InputRequiredResult(input_requests={"who": ElicitRequest(params=question)})


listener = socket.create_server(("127.0.0.1", 0))
print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp")
config = uvicorn.Config(make_app(), log_level="warning", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([listener])
