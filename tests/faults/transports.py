"""One raw legacy client for all four transports, so that a test can say the same thing on each."""

import asyncio
import io
import itertools
import json
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
import websockets
from yarl import URL

from adapters.legacy.settings import LegacySettings
from gateway.app.gateway import Gateway
from gateway.protocol import sse
from gateway.upstream.child import LineSplitter
from tests.support.error_ids import without_id
from tests.support.processes import ERAGATE
from tests.support.waiting import expecting
from tests.support.wire import CAPABILITIES

TRANSPORTS = ("streamable-http", "http+sse", "websocket", "stdio")
POST_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
UNLIMITED = 1 << 28

everywhere = pytest.mark.parametrize("transport", TRANSPORTS)
on_sockets = pytest.mark.parametrize("transport", TRANSPORTS[:3])


def request(id, method, **params):
    """The id comes last, as the official clients write it."""
    return {"method": method, "params": params, "jsonrpc": "2.0", "id": id}


def initialize(version="2025-11-25"):
    info = {"name": "test", "version": "1"}
    return request(0, "initialize", protocolVersion=version, capabilities=CAPABILITIES, clientInfo=info)


class Peer:
    """`messages` is all that has arrived, `statuses` the status of each POST, `log` a process's stderr.

    Clear `reading` to make it stall.
    """

    def __init__(self):
        self.messages, self.statuses, self.log = [], [], ""
        self.headers = dict(POST_HEADERS)
        self.write = None
        self.reading = asyncio.Event()
        self.reading.set()
        self.hung_up = asyncio.Event()
        self._unread = []
        self._arrived = asyncio.Event()
        self._ids = itertools.count(1000)

    def hear(self, data):
        message = json.loads(data, parse_int=lambda digits: int(digits[:99]), parse_float=str)
        for each in without_id(message if isinstance(message, list) else [message]):
            self.messages.append(each)
            self._unread.append(each)
        self._arrived.set()

    async def follow(self, messages):
        with suppress(aiohttp.ClientPayloadError, websockets.ConnectionClosed):
            async for message in messages:
                self.hear(message)
                await self.reading.wait()

    async def follow_to_the_end(self, messages):
        await self.follow(messages)
        self.hung_up.set()

    async def send(self, message):
        await self.write(message if isinstance(message, bytes) else json.dumps(message).encode())

    async def next(self, fits=lambda message: True):
        async with expecting("a message"):
            while not (found := [message for message in self._unread if fits(message)]):
                self._arrived.clear()
                await self._arrived.wait()
        self._unread.remove(found[0])
        return found[0]

    async def start(self, method, **params):
        await self.send(request(id := next(self._ids), method, **params))
        return id

    async def response(self, id):
        return await self.next(lambda message: "method" not in message and message.get("id") == id)

    async def prompt(self):
        return await self.next(lambda message: "method" in message and "id" in message)

    async def answer(self, prompt, **result):
        await self.send({"jsonrpc": "2.0", "id": prompt["id"], "result": result})

    async def ask(self, method, **params):
        return await self.response(await self.start(method, **params))

    async def call(self, name="work", **arguments):
        return await self.start("tools/call", name=name, arguments=arguments)

    async def result(self, id):
        response = await self.response(id)
        assert "result" in response, response
        return response["result"]

    async def refusal(self, id):
        return (await self.response(id))["error"]["message"]

    async def initialize(self, version="2025-11-25"):
        await self.send(initialize(version))
        return await self.response(0)

    async def is_alive(self):
        """It has also met no HTTP error, which would end the session of an official client."""
        return (await self.ask("ping"))["result"] == {} and set(self.statuses) <= {200, 202}


@asynccontextmanager
async def _background():
    async with asyncio.TaskGroup() as group:
        tasks = []
        yield lambda work: tasks.append(group.create_task(work))
        for task in tasks:
            task.cancel()


async def events(response):
    parser = sse.Parser(UNLIMITED)
    async for chunk in response.content.iter_any():
        for event in parser.feed(chunk):
            if event.data:
                yield event.data


def http_client(headers=None):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)


@asynccontextmanager
async def over_streamable_http(url, headers=None):
    peer = Peer()

    async def post(data):
        async with http.post(url, data=io.BytesIO(data), headers=peer.headers) as response:
            peer.statuses.append(response.status)
            if session := response.headers.get("Mcp-Session-Id"):
                peer.headers["Mcp-Session-Id"] = session
            if response.content_type == "text/event-stream":
                await peer.follow(events(response))
            elif body := await response.read():
                peer.hear(body)

    async def write(data):
        spawn(post(data))

    peer.write = write
    async with http_client(headers) as http, _background() as spawn:
        yield peer


@asynccontextmanager
async def over_http_sse(url, headers=None):
    peer = Peer()

    async def write(data):
        async with http.post(endpoint, data=io.BytesIO(data), headers=peer.headers) as response:
            peer.statuses.append(response.status)
            if body := await response.read():
                peer.hear(body)

    peer.write = write
    async with (
        http_client(headers) as http,
        http.get(URL(url).parent / "sse") as stream,
        _background() as spawn,
    ):
        stream.raise_for_status()
        incoming, peer.transport = events(stream), stream.connection.transport
        endpoint = URL(url).join(URL((await anext(incoming)).decode()))
        spawn(peer.follow_to_the_end(incoming))
        yield peer


@asynccontextmanager
async def over_websocket(url, headers=None):
    peer = Peer()
    plain = {
        "max_size": None,
        "proxy": None,
        "compression": None,
        "ping_interval": None,
        "close_timeout": 0.2,
    }
    async with (
        websockets.connect(url, subprotocols=["mcp"], additional_headers=headers, **plain) as socket,
        _background() as spawn,
    ):
        peer.write, peer.transport = socket.send, socket.transport
        spawn(peer.follow_to_the_end(socket))
        yield peer


@asynccontextmanager
async def over_stdio(*args, env=None):
    peer, pipe = Peer(), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        ERAGATE, "stdio", *args, stdin=pipe, stdout=pipe, stderr=pipe, env=env
    )

    async def write(data):
        process.stdin.write(data.replace(b"\n", b" ") + b"\n")
        await process.stdin.drain()

    async def read():
        lines = LineSplitter(UNLIMITED)
        while await peer.reading.wait() and (chunk := await process.stdout.read(UNLIMITED)):
            for line, _ in lines.feed(chunk):
                peer.hear(line)

    async def read_log():
        async for line in process.stderr:
            peer.log += line.decode()

    peer.write = write
    readers = asyncio.gather(read(), read_log())
    try:
        yield peer
        process.stdin.close()
        async with expecting("eragate stdio to end with its input"):
            await readers
            assert await process.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        print(peer.log[-5000:])


def over(transport, gateway, headers=None):
    """A client of a gateway that has `url` and `ws_url`."""
    if transport == "websocket":
        return over_websocket(gateway.ws_url, headers)
    return (over_http_sse if transport == "http+sse" else over_streamable_http)(gateway.url, headers)


@asynccontextmanager
async def session(transport, server, **limits):
    """A client past its handshake, with a gateway of its own. `server` has a `url`, or is a command."""
    is_command = isinstance(server, list)
    if transport == "stdio":
        env = {f"ERAGATE_LIMITS__{key.upper()}": str(value) for key, value in limits.items()}
        async with over_stdio(
            *(["--", *server] if is_command else ["--upstream", server.url]), env=env
        ) as peer:
            assert "result" in await peer.initialize()
            yield peer
        return
    async with gateway_with(server, **limits) as gateway, joined(transport, gateway) as peer:
        yield peer


def gateway_with(server, **limits):
    upstream = {"command": server} if isinstance(server, list) else {"url": server.url, "era": "modern"}
    addresses = {"listen": "127.0.0.1:0", "listen_ws": "127.0.0.1:0"}
    return Gateway(
        LegacySettings.model_validate({**addresses, "upstreams": {"new": upstream}, "limits": limits})
    )


@asynccontextmanager
async def joined(transport, gateway, headers=None):
    async with over(transport, gateway, headers) as peer:
        assert "result" in await peer.initialize()
        yield peer
