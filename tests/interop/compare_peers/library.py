"""A server on the official SDK 1.x, or, run by an interpreter that has SDK 2.x, its port.

`sse` serves HTTP+SSE. `slip` gives the port a bug, and `keyed` a state key that outlasts its process.
`journal=FILE` is where each process notes what it asks and lends.
"""

import os
import socket
import sys
import time
import uuid
from importlib.metadata import version
from typing import Annotated

import uvicorn
from mcp import types
from pydantic import BaseModel

PORTED = version("mcp") >= "2"
if PORTED:
    from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
    from mcp.server.request_state import RequestStateSecurity
else:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

KEYED = {"request_state_security": RequestStateSecurity(keys=["k" * 32])} if "keyed" in sys.argv else {}
server = MCPServer("library", log_level="CRITICAL", **KEYED)
READ_ONLY = types.ToolAnnotations.model_validate({"readOnlyHint": True})


def note(event):
    for file in (it.removeprefix("journal=") for it in sys.argv if it.startswith("journal=")):
        with open(file, "a") as journal:
            print(event, os.getpid(), file=journal)


class Holdings(BaseModel):
    books: int
    counted_at: float
    receipt: str


class Loan(BaseModel):
    days: int


@server.tool(annotations=READ_ONLY)
def holdings() -> Holdings:
    """Count the books."""
    return Holdings(books=2**64 + ("slip" in sys.argv), counted_at=time.time(), receipt=str(uuid.uuid4()))


@server.resource("library://hours")
def hours() -> str:
    return "Nine to five"


@server.prompt()
def recommend(topic: str = "anything") -> str:
    return f"Recommend a book about {topic}."


if PORTED:

    def how_long(title: str, context: Context) -> Elicit[Loan]:
        if not context.input_responses:
            note("asked")
        return Elicit(f"Borrow {title} for how long?", Loan)

    @server.tool()
    async def borrow(title: str, loan: Annotated[Loan, Resolve(how_long)]) -> str:
        note("lent")
        return f"{title}, for {loan.days} days"

    @server.tool()
    async def shelves(context: Context) -> str | types.InputRequiredResult:
        if not context.input_responses:
            return types.InputRequiredResult(input_requests={"where": types.ListRootsRequest()})
        return " ".join(str(root.uri) for root in context.input_responses["where"].roots)

else:

    @server.tool()
    async def borrow(title: str, context: Context) -> str:
        note("asked")
        loan = (await context.elicit(f"Borrow {title} for how long?", Loan)).data
        note("lent")
        return f"{title}, for {loan.days} days"

    @server.tool()
    async def shelves(context: Context) -> str:
        return " ".join(str(root.uri) for root in (await context.session.list_roots()).roots)


if __name__ == "__main__" and "stdio" in sys.argv:
    server.run()
elif __name__ == "__main__":
    app, path = (server.sse_app(), "sse") if "sse" in sys.argv else (server.streamable_http_app(), "mcp")
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/{path}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run([listener])
