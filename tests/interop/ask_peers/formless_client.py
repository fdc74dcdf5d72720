"""The Python SDK 1.9, which has no elicitation, in its own environment.

Given a URL or a command to launch, it deletes a note, and prints the version and two results.
"""

import asyncio
import json
import os
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamablehttp_client

WORKSPACE = {"workspaceUri": "file:///work/notes"}


async def main(command, *args):
    if command.startswith("http://"):
        transport = streamablehttp_client(command)
    else:
        transport = stdio_client(StdioServerParameters(command=command, args=args, env=dict(os.environ)))
    async with transport as streams, ClientSession(*streams[:2]) as session:
        version = (await session.initialize()).protocolVersion
        deleted = await session.call_tool("notes_delete", {**WORKSPACE, "title": "TPS report"})
        while "again with the same arguments" in deleted.content[0].text:
            deleted = await session.call_tool("notes_delete", {**WORKSPACE, "title": "TPS report"})
        left = await session.call_tool("notes_search", {**WORKSPACE, "query": "TPS report"})
    return [version, deleted.content[0].text, left.content[0].text]


if __name__ == "__main__":
    json.dump(asyncio.run(main(*sys.argv[1:])), sys.stdout)
