"""Two modern clients of the notes handler: one at the seam, one over HTTP."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing

import aiohttp

from gateway.protocol.envelope import CLIENT_CAPABILITIES, MODERN_VERSION, PROTOCOL_VERSION
from gateway.protocol.headers import NAMED_BY
from gateway.protocol.jsonrpc import encode, encode_response, fields
from gateway.upstream.seam import Caller, Request, ignore
from tests.support.schemas import validate_message
from tests.support.waiting import expecting

NOTES, PRIVATE = "file:///work/notes", "file:///work/private"
TOKENS = {"alice": "token-of-alice", "bob": "token-of-bob"}
WORKSPACES = {"alice": [NOTES], "bob": [PRIVATE]}
ENV = {"ALICE_TOKEN": TOKENS["alice"], "BOB_TOKEN": TOKENS["bob"]}
SETTINGS = f"""
[notes]
db = "notes.db"
export_folder = "exports"
tokens_env = {{ alice = "ALICE_TOKEN", bob = "BOB_TOKEN" }}
workspaces = {{ alice = ["{NOTES}"], bob = ["{PRIVATE}"] }}
"""
TPS = {"workspaceUri": NOTES, "title": "TPS report"}
SECRET = "correct horse battery staple"
AWKWARD = [
    "'); DROP TABLE notes; --",
    '<script>alert("x")</script> & <b>',
    "../../escaped",
    "..\\..\\C:con",
    "नमस्ते 笔记 مرحبا 🙂",
    "100% _done_\r\nsecond\x00line",
    "🙂" * 200,
]


def meta(capabilities=None):
    capabilities = (
        {"elicitation": {"form": {}, "url": {}}, "roots": {}} if capabilities is None else capabilities
    )
    return {PROTOCOL_VERSION: MODERN_VERSION, CLIENT_CAPABILITIES: capabilities}


def accept(note_id="note-14", confirm=True):
    return {"action": "accept", "content": {"note_id": note_id, "confirm": confirm}}


def text(result):
    return result["content"][0]["text"]


def sql(db, statement, *values):
    """Another program's access to the database."""
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def ids(db):
    return [id for (id,) in sql(db, "SELECT id FROM notes ORDER BY number")]


class Client:
    """Each method returns the result or the error, checked against the schema where that is present."""

    async def request(self, method, _meta=None, **params):
        message = await self._send(method, params, meta() if _meta is None else _meta)
        validate_message(MODERN_VERSION, "Server", message, method)
        return message.get("result") or message["error"]

    def call(self, name, arguments, **params):
        return self.request("tools/call", name=name, arguments=arguments, **params)

    async def create(self, title, body="", workspace=NOTES, **more):
        result = await self.call(
            "notes_create", {"workspaceUri": workspace, "title": title, "body": body, **more}
        )
        return result["structuredContent"]["id"]

    async def ask_delete(self, arguments=TPS):
        return (await self.call("notes_delete", arguments))["requestState"]

    def answer_delete(self, state, answer, arguments=TPS):
        return self.call(
            "notes_delete", arguments, requestState=state, inputResponses={"delete_choice": answer}
        )


class Direct(Client):
    def __init__(self, handler, token=None, principal=None):
        self._handler = handler
        self._caller = Caller(token and f"Bearer {token}", principal)

    async def _send(self, method, params, meta, notify=ignore):
        response = await self._handler.send(
            Request(method, fields(**params), fields(**meta), self._caller), notify
        )
        return json.loads(encode_response(1, response))

    @asynccontextmanager
    async def listen(self, **wanted):
        """Gives a function that awaits the next (method, params), or the final ("result", result)."""
        heard = asyncio.Queue()

        async def notify(notification):
            heard.put_nowait((notification.method, json.loads(encode(notification.params))))

        async def run():
            message = await self._send("subscriptions/listen", {"notifications": wanted}, meta(), notify)
            heard.put_nowait(("result", message["result"]))

        async def hear():
            async with expecting("a notification"):
                return await heard.get()

        task = asyncio.create_task(run())
        try:
            yield hear
        finally:
            task.cancel()


class Http(Client):
    def __init__(self, url, token=None):
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def post(self, message):
        method, params = message["method"], message["params"]
        headers = {"Accept": "application/json, text/event-stream", "Mcp-Method": method, **self._headers}
        if "_meta" in params:
            headers["MCP-Protocol-Version"] = params["_meta"][PROTOCOL_VERSION]
        if method in NAMED_BY:
            headers["Mcp-Name"] = params[NAMED_BY[method]]
        return aiohttp.request("POST", self._url, json={"jsonrpc": "2.0", **message}, headers=headers)

    async def _send(self, method, params, meta):
        async with self.post({"id": 1, "method": method, "params": {**params, "_meta": meta}}) as response:
            return (
                await response.json()
                if response.content_type == "application/json"
                else await event(response)
            )


async def event(response):
    async with expecting("an event"):
        async for line in response.content:
            if line.startswith(b"data:"):
                return json.loads(line[5:])
    raise AssertionError("The stream ended")
