"""LEGACY stdio (2025-11-25, basic/transports): one message a line, and one session."""

from adapters.legacy.transports.connection import ClientConnection
from gateway.front.lines import StandardStreams
from gateway.protocol.reading import Malformed


async def serve_stdio(client: ClientConnection, lines: StandardStreams) -> None:
    """Until the input has ended and its calls are answered. Then, or if cancelled, it closes `client`."""
    try:
        while True:
            await client.until_read()
            try:
                line = await lines.read()
            except Malformed as problem:
                await client.refuse(problem)
                continue
            if not line:
                return await client.finish_calls()
            if not line.isspace():
                await client.receive(line)
    finally:
        client.close()
