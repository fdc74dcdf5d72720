"""The client of `eragate stdio`, in this process, in front of a server that loses its sessions."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from adapters.legacy.transports.stdio import RESET, StdioClient
from gateway.app.core import Core
from gateway.upstream.seam import Caller
from tests.adapters.legacy.lift.rig import OldServer, finish, session_of
from tests.adapters.legacy.relay_peer import settings
from tests.support.scripted import form, text
from tests.support.stdio_host import HELLO
from tests.support.waiting import expecting


class Lines:
    """Standard streams for the gateway, and the host's end of them."""

    def __init__(self):
        self.input, self._output = asyncio.Queue(), asyncio.Queue()
        self.read, self.write = self.input.get, self._output.put
        self.notices = []

    def send(self, **members):
        self.input.put_nowait(json.dumps({"jsonrpc": "2.0", **members}).encode())

    def call(self, id):
        self.send(id=id, method="tools/call", params={"name": "act", "arguments": {}})

    async def hear(self):
        async with expecting("a response or a question"):
            while "id" not in (message := json.loads(await self._output.get())):
                self.notices.append(message["method"])
        return message

    async def ask(self, method, **params):
        self.send(id=method, method=method, params=params)
        return await self.hear()


@asynccontextmanager
async def hosting(server):
    lines = Lines()
    async with Core(settings({"old": {"url": server.url}}), lambda: "", is_shared=False) as core:
        serving = asyncio.create_task(
            StdioClient(lines, Caller(is_private=True)).serve(core.adapter.sessions)
        )
        await lines.ask("initialize", **HELLO)
        lines.send(method="notifications/initialized")
        try:
            yield lines
        finally:
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


async def expire(server):
    """End the session with no call open: its stream closes, and the server then knows nothing of it."""
    stream = await server.next("GET")
    server.lost.add(session_of(stream))
    stream.end()


class ForgetfulServer(OldServer):
    def __init__(self):
        super().__init__()
        self.lost = set()

    async def _serve(self, request):
        if request.headers.get("Mcp-Session-Id") in self.lost:
            return web.Response(status=404)
        return await super()._serve(request)


async def test_a_subscriber_gets_its_subscriptions_and_log_level_back_unasked():
    async with ForgetfulServer() as server, hosting(server) as host:
        await host.ask("logging/setLevel", level="error")
        for uri in ("a:kept", "a:dropped"):
            await host.ask("resources/subscribe", uri=uri)
        await host.ask("resources/unsubscribe", uri="a:dropped")
        await expire(server)
        assert session_of(await server.next("GET")) == "old-2"
        assert "result" in await host.ask("tools/list")
        again = [it for it in server.received if it.message and it.headers.get("Mcp-Session-Id") == "old-2"]
        assert {it.kind: it.message.get("params") for it in again} == {
            "notifications/initialized": None,
            "logging/setLevel": {"level": "error"},
            "resources/subscribe": {"uri": "a:kept"},
            "tools/list": {},
        }
        assert (len(again), server.count("initialize")) == (4, 2)
        assert "notifications/tools/list_changed" in host.notices


async def test_a_call_that_was_refused_unread_is_repeated_once_even_after_the_input_has_ended():
    async with OldServer() as server, hosting(server) as host:
        host.call(1)
        for _ in range(2):
            (await server.next("tools/call")).reply(404)
        assert "error" in await host.hear()
        host.call(2)
        host.input.put_nowait(b"")
        (await server.next("tools/call")).reply(404)
        (await server.next("tools/call")).reply(result=text("done"))
        assert [it["text"] for it in (await host.hear())["result"]["content"]] == ["done", RESET]
        assert server.count("tools/call") == 4


async def test_a_late_answer_does_not_reach_the_next_sessions_question_of_the_same_id():
    async with ForgetfulServer() as server, hosting(server) as host:
        host.call(1)
        await (await server.next("tools/call")).event(id=0, **form("Keep it?"))
        stale = await host.hear()
        await expire(server)
        assert "outcome is unknown" in (await host.hear())["error"]["message"]
        host.call(2)
        await (running := await server.next("tools/call")).event(id=0, **form("Delete it?"))
        fresh = await host.hear()
        host.send(id=stale["id"], result={"action": "accept"})
        host.send(id=fresh["id"], result={"action": "decline"})
        answer = (await server.next("response")).message
        assert (answer["id"], answer["result"]) == (0, {"action": "decline"})
        await finish(running)
        assert (await host.hear())["id"] == 2
        assert server.count("tools/call") == 2


async def test_while_no_session_can_be_opened_a_call_hears_why_and_the_next_tries_again(monkeypatch):
    monkeypatch.setattr("adapters.legacy.transports.stdio.PATIENCE_SECONDS", 0)
    async with OldServer() as server, hosting(server) as host:
        host.call(1)
        running = await server.next("tools/call")
        server.refusal = 503
        running.reply(404)
        assert "not sent: The server answered HTTP 503" in (await host.hear())["error"]["message"]
        assert (await host.ask("ping"))["result"] == {}
        server.refusal = None
        assert "result" in await host.ask("tools/list")
        assert server.count("tools/call") == 1
