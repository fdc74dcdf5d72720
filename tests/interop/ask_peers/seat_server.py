"""A server on the Python SDK 2.x. `book` reserves a seat in its first round, and then asks.

Each seat adds a line to the file that the first argument names.
"""

import socket
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.resolve import Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("box office")


class Consent(BaseModel):
    sure: bool


async def reserve_and_ask(context: Context) -> Elicit[Consent]:
    if not context.input_responses:
        with open(sys.argv[1], "a") as seats:
            seats.write("reserved\n")
    return Elicit("Book this seat?", Consent)


@server.tool()
async def book(consent: Annotated[Consent, Resolve(reserve_and_ask)]) -> str:
    return "Booked" if consent.sure else "Released"


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), timeout_graceful_shutdown=1)).run([listener])
