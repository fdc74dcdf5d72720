"""A legacy Streamable HTTP client that does only what the test tells it to.

    async with connect(url) as client:
        call = client.call("greet")              # sent in the background: the test can now play the server
        prompt = await call.next()               # the next message, from JSON or from an event stream
        await client.accept(prompt, name="Ada")
        assert await call.result() == ...

Whatever sends returns a `Reply`. Awaiting one waits for its status and headers, and gives it back.
"""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager

import aiohttp
from multidict import CIMultiDict

from gateway.protocol import sse
from tests.support.error_ids import without_id
from tests.support.schemas import validate_message
from tests.support.waiting import expecting

CAPABILITIES = {"roots": {"listChanged": True}, "sampling": {}, "elicitation": {"form": {}, "url": {}}}


class Reply:
    """One HTTP exchange. `messages` and `events` record what has arrived; the methods read it in order.

    What they give has no error id.
    """

    def __init__(self, pending, sent=None):
        self.sent = sent if isinstance(sent, list) else [sent] if isinstance(sent, dict) else []
        self.id = sent.get("id") if isinstance(sent, dict) else None
        self.status = None
        self.headers = None
        self.is_stream = False
        self.body = b""
        self.events = []
        self.messages = []
        self.last_event_id = None
        """The id of the last event that the test has read, which is where `Client.resume` goes on."""
        self._unread = []
        self._changed = asyncio.Event()
        self._reader = asyncio.create_task(self._read(pending))
        self._reader.add_done_callback(lambda _: self._changed.set())

    def __await__(self):
        yield from self._until(lambda: self.status, "the response's headers").__await__()
        return self

    async def event(self):
        """The next `sse.Event`, priming events included. A JSON body counts as one event."""
        await self._until(lambda: self._unread, "a message")
        event = self._unread.pop(0)
        self.last_event_id = event.id or self.last_event_id
        return event

    async def next(self, method=None):
        """The next message, which must have this method if one is given."""
        while not (event := await self.event()).data:
            pass
        message = without_id(json.loads(event.data))
        assert method is None or message.get("method") == method, message
        return message

    async def result(self):
        """The next message must be a result."""
        message = await self.next()
        assert "result" in message, message
        return message["result"]

    async def error(self):
        message = await self.next()
        assert "error" in message, message
        return message["error"]

    async def rest(self):
        """Wait for the response to end, and return the messages not yet read."""
        await self._until(self._reader.done, "the response to end")
        self._reader.result()
        unread, self._unread = self._unread, []
        return [without_id(json.loads(event.data)) for event in unread if event.data]

    async def saw(self, data):
        """Wait for these bytes in the body, such as a keep-alive comment."""
        await self._until(lambda: data in self.body, repr(data))

    async def drop(self):
        """Hang up, as a failing network would."""
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)

    async def _until(self, condition, what):
        async with expecting(what):
            while not condition():
                if self._reader.done():
                    self._reader.result()
                    raise AssertionError(f"Expected {what}, but HTTP {self.status} ended: {self.body!r}")
                self._changed.clear()
                await self._changed.wait()

    async def _read(self, pending):
        async with pending as response:
            self.is_stream = response.content_type == "text/event-stream"
            if not self.is_stream:
                self.body = await response.read()
                if self.body and response.content_type == "application/json":
                    self._record(sse.Event(self.body))
            self.status, self.headers = response.status, response.headers
            self._changed.set()
            parser = sse.Parser(1 << 28)
            async for chunk in response.content.iter_any():
                self.body += chunk
                for event in parser.feed(chunk):
                    self._record(event)
                self._changed.set()

    def _record(self, event):
        self.events.append(event)
        self._unread.append(event)
        if event.data and event.name == "message":
            message = json.loads(event.data)
            self.messages += message if isinstance(message, list) else [message]


class Client:
    """`url`, `version`, `session_id` and `headers` may be changed at will. A header of None is left out."""

    def __init__(self, url, version="2025-11-25", headers=None):
        self.url = url
        self.version = version
        self.headers = dict(headers or {})
        self.session_id = None
        self.server = None
        """The result of `initialize`."""
        self.replies = []
        self._ids = itertools.count(1)
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        for reply in self.replies:
            await reply.drop()
        await self._http.close()

    async def initialize(self, capabilities=CAPABILITIES, name="wire"):
        info = {"name": name, "version": "1"}
        params = {"protocolVersion": self.version, "capabilities": capabilities, "clientInfo": info}
        reply = self.request("initialize", params)
        self.server = await reply.result()
        self.version = self.server["protocolVersion"]
        self.session_id = reply.headers.get("Mcp-Session-Id")
        assert (await self.notify("notifications/initialized")).status == 202
        return self.server

    def request(self, method, params=None, *, id=None, headers=None):
        id = next(self._ids) if id is None else id
        return self.post(_message(id=id, method=method, params=params), headers)

    def call(self, name, arguments=None, *, meta=None, id=None, headers=None):
        params = {"name": name, "arguments": arguments or {}} | ({"_meta": meta} if meta else {})
        return self.request("tools/call", params, id=id, headers=headers)

    def notify(self, method, params=None, *, headers=None):
        return self.post(_message(method=method, params=params), headers)

    def cancel(self, reply):
        return self.notify("notifications/cancelled", {"requestId": reply.id})

    def answer(self, prompt, result, *, headers=None):
        return self.post(_message(id=prompt["id"], result=result), headers)

    def accept(self, prompt, /, **content):
        return self.answer(prompt, {"action": "accept"} | ({"content": content} if content else {}))

    def roots(self, prompt, *uris):
        return self.answer(prompt, {"roots": [{"uri": uri} for uri in uris]})

    def refuse(self, prompt, code=-32603, message="The client failed"):
        return self.post(_message(id=prompt["id"], error={"code": code, "message": message}))

    def post(self, body, headers=None):
        """A message, a list of them, or bytes sent as they are."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        defaults = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        return self._send("POST", defaults, headers, data, body)

    def get(self, headers=None):
        """Open the session's own stream."""
        return self._send("GET", {"Accept": "text/event-stream"}, headers)

    def resume(self, reply):
        """Go on after the last event that the test read from `reply`."""
        assert reply.last_event_id, "No event with an id has been read from that reply"
        return self.get({"Last-Event-ID": reply.last_event_id})

    def delete(self, headers=None):
        return self._send("DELETE", {}, headers)

    def validate(self):
        """Every message received so far is valid for the session's version."""
        methods = {m.get("id"): m["method"] for reply in self.replies for m in reply.sent if "method" in m}
        for reply in self.replies:
            own = methods | {m.get("id"): m["method"] for m in reply.sent if "method" in m}
            for message in reply.messages:
                validate_message(self.version, "Server", message, own.get(message.get("id")))

    def _send(self, method, defaults, headers, data=None, sent=None):
        merged = CIMultiDict({**defaults, "Mcp-Session-Id": self.session_id})
        if self.server is not None and self.version >= "2025-06-18":
            merged["MCP-Protocol-Version"] = self.version
        merged.update(self.headers)
        merged.update(headers or {})
        present = {name: value for name, value in merged.items() if value is not None}
        absent = [name for name, value in merged.items() if value is None]
        pending = self._http.request(method, self.url, data=data, headers=present, skip_auto_headers=absent)
        self.replies.append(reply := Reply(pending, sent))
        return reply


@asynccontextmanager
async def connect(url, version="2025-11-25", capabilities=CAPABILITIES, name="wire", headers=None):
    """A client that has finished its handshake."""
    async with Client(url, version, headers) as client:
        await client.initialize(capabilities, name)
        yield client


def _message(**members):
    return {"jsonrpc": "2.0"} | {name: value for name, value in members.items() if value is not None}
