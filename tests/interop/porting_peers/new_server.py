"""The port of old_server.py to the official SDK 2.x. Each SIGUSR1 adds the next tool."""

import signal
import socket
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Elicit, ListRoots, MCPServer, Resolve
from mcp.types import ListRootsResult
from pydantic import BaseModel

server = MCPServer("shop", log_level="WARNING")


class Name(BaseModel):
    name: str


def who() -> Elicit[Name]:
    return Elicit("Who orders?", Name)


def where() -> ListRoots:
    return ListRoots()


def plain() -> str:
    return "new"


def cart(item: str) -> str:
    return f"new {item}"


def order(answer: Annotated[Name, Resolve(who)]) -> str:
    return f"new {answer.name}"


def export(roots: Annotated[ListRootsResult, Resolve(where)]) -> str:
    return f"new {roots.roots[0].name}"


unported = {"search": plain, "order": order, "price": plain, "export": export, "stock": plain, "cart": cart}


def port(*_):
    name = next(iter(unported))
    server.add_tool(unported.pop(name), name=name)
    print(f"ported {name}")


signal.signal(signal.SIGUSR1, port)

listener = socket.create_server(("127.0.0.1", 0))
print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp")
config = uvicorn.Config(server.streamable_http_app(), log_level="warning", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([listener])
