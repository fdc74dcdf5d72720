"""A legacy client for each transport, which can change its token and hang up at any moment."""

import asyncio
import itertools
import json
from contextlib import closing, suppress

import aiohttp
from yarl import URL

from gateway.protocol import sse
from tests.lifetime.waits import until
from tests.support.error_ids import without_id

ACCEPT = {"Accept": "application/json, text/event-stream"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


class _Client:
    """`messages` is all that has arrived. `stream` is the task that reads its GET or its connection."""

    outlives_connections = False
    can_change_token = True

    def __init__(self, gateway, token):
        self.token = token
        self.messages = []
        self.stream = None
        self._gateway = gateway
        self._ids = itertools.count(1)
        self._tasks = []
        self._http = aiohttp.ClientSession()

    @property
    def is_listening(self):
        return self.stream is not None and not self.stream.done()

    async def hang_up(self):
        """Drop every connection without a word."""
        for task in self._tasks:
            task.cancel()
        await self._http.close()
        tasks, self._tasks = self._tasks, []
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def spawn(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        return task

    def start(self, method, **params):
        """Send a request, and give its id. An HTTP refusal is heard as its error."""

        async def send():
            if (status := await self.send(id=id, method=method, params=params)) >= 400:
                self.messages.append({"id": id, "error": {"status": status}})

        id = next(self._ids)
        self.spawn(send())
        return id

    def start_handshake(self, name):
        about = {"capabilities": {"elicitation": {}}, "clientInfo": {"name": name, "version": "1"}}
        return self.start("initialize", protocolVersion="2025-11-25", **about)

    def response_to(self, id):
        if found := [each for each in self.messages if "method" not in each and each["id"] == id]:
            assert len(found) == 1, f"One request got several responses: {found}"
            return found[0]
        return None if self.outlives_connections or self.is_listening else {"error": "The connection ended"}

    def heard(self, method, **params):
        fitting = (each for each in self.messages if each.get("method") == method)
        return next((each for each in fitting if params.items() <= each["params"].items()), None)

    async def response(self, id):
        return await until("a response", lambda: self.response_to(id))

    async def ask(self, method, **params):
        return await self.response(self.start(method, **params))

    async def _post(self, url, message, headers):
        headers = {**ACCEPT, **bearer(self.token), **headers}
        return await self._http.post(url, json={"jsonrpc": "2.0", **message}, headers=headers)

    async def _read_events(self, response):
        parser = sse.Parser(1 << 20)
        with closing(response), suppress(aiohttp.ClientError):
            async for chunk in response.content.iter_any():
                self.messages += [
                    without_id(json.loads(event.data)) for event in parser.feed(chunk) if event.data
                ]


class StreamableClient(_Client):
    outlives_connections = True

    def __init__(self, gateway, token):
        super().__init__(gateway, token)
        self._session = {}

    async def connect(self):
        """Also after a hang-up, since the session is still there."""
        if self._http.closed:
            self._http = aiohttp.ClientSession()

    async def listen(self):
        headers = {**ACCEPT, **bearer(self.token), **self._session}
        response = await self._http.get(self._gateway.url, headers=headers)
        assert response.status == 200, await response.text()
        self.stream = self.spawn(self._read_events(response))

    async def send(self, **message):
        response = await self._post(self._gateway.url, message, self._session)
        if session := response.headers.get("Mcp-Session-Id"):
            self._session = {"Mcp-Session-Id": session}
        if response.content_type == "text/event-stream":
            self.spawn(self._read_events(response))
        elif (body := await response.read()) and response.ok:
            self.messages.append(without_id(json.loads(body)))
        return response.status

    async def delete(self):
        headers = {**bearer(self.token), **self._session}
        async with self._http.delete(self._gateway.url, headers=headers) as response:
            return response.status


class SseClient(_Client):
    async def connect(self):
        url = URL(self._gateway.url)
        response = await self._http.get(url.with_path("/sse"), headers=bearer(self.token))
        response.raise_for_status()
        [event] = sse.Parser(1 << 20).feed(await response.content.readuntil(b"\n\n"))
        self._endpoint = url.join(URL(event.data.decode()))
        self.stream = self.spawn(self._read_events(response))

    async def send(self, **message):
        async with await self._post(self._endpoint, message, {}) as response:
            return response.status


class SocketClient(_Client):
    can_change_token = False

    async def connect(self):
        url = self._gateway.ws_url
        self._socket = await self._http.ws_connect(url, protocols=["mcp"], headers=bearer(self.token))
        self.stream = self.spawn(self._read_frames())

    async def send(self, **message):
        """Gives the status that a POST would have got."""
        try:
            await self._socket.send_json({"jsonrpc": "2.0", **message})
        except ConnectionError:
            return 404
        return 202

    async def _read_frames(self):
        async for frame in self._socket:
            if frame.type is aiohttp.WSMsgType.TEXT:
                self.messages.append(without_id(frame.json()))


TRANSPORTS = {"streamable-http": StreamableClient, "http+sse": SseClient, "websocket": SocketClient}
