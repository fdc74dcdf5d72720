"""`counter.py FOLDER [PORT]`, on the official SDK 1.x or 2.x. It notes its calls in FOLDER/runs."""

import os
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import uvicorn

IS_PORTED = version("mcp").startswith("2")
if IS_PORTED:
    from mcp.server.mcpserver import MCPServer as Server
else:
    from mcp.server.fastmcp import FastMCP as Server

server = Server("counter", log_level="WARNING")


@server.tool()
def count(name: str) -> str:
    with (Path(sys.argv[1]) / "runs").open("a") as runs:
        print(name, file=runs)
    if name == "fatal":
        os._exit(3)
    return "new" if IS_PORTED else "old"


def forgetful(app):
    """While FOLDER/expire exists, the next request's session is ended just before the request arrives."""

    async def serve(scope, receive, send):
        if scope.get("method") == "POST" and (flag := Path(sys.argv[1]) / "expire").exists():
            flag.unlink()
            server.session_manager._server_instances.clear()
        await app(scope, receive, send)

    return serve


if len(sys.argv) == 2:
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    app = forgetful(server.streamable_http_app())
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=0.1)).run([listener])
