"""Six tools on the official SDK 1.x. Three rest on the session: on its state, questions and roots."""

import socket
from weakref import WeakKeyDictionary

import uvicorn
from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel

server = FastMCP("shop", log_level="WARNING")
carts = WeakKeyDictionary()


class Name(BaseModel):
    name: str


for plain in ("search", "price", "stock"):
    server.add_tool(lambda: "old", name=plain)


@server.tool()
def cart(item: str, ctx: Context) -> str:
    carts.setdefault(ctx.session, set()).add(item)
    return f"old {','.join(carts[ctx.session])}"


@server.tool()
async def order(ctx: Context) -> str:
    return f"old {(await ctx.elicit('Who orders?', Name)).data.name}"


@server.tool()
async def export(ctx: Context) -> str:
    return f"old {(await ctx.session.list_roots()).roots[0].name}"


listener = socket.create_server(("127.0.0.1", 0))
print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp")
config = uvicorn.Config(server.streamable_http_app(), log_level="warning", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([listener])
