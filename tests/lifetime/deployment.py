"""A real gateway with its servers, store and tokens: what an operator can do to it, and see of it."""

import asyncio
import itertools
import json
import re
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from gateway.app.gateway import Gateway
from gateway.protocol import sse
from gateway.protocol.envelope import CLIENT_CAPABILITIES, MODERN_VERSION, PROTOCOL_VERSION
from gateway.settings.models import CannotRun
from tests.lifetime import plans
from tests.lifetime.clients import ACCEPT, bearer
from tests.lifetime.servers import Ledger, LegacyHttpServer, ModernCommand, ModernHttpServer
from tests.lifetime.waits import until
from tests.support.redis import redis_server

PEOPLE = ("alice", "bob")
VISITOR = "visitor"
"""A person with no session, whose tokens never change."""


def running_tasks():
    """By name, without the idle HTTP connections, each of which has a task."""
    names = (task.get_coro().__qualname__ for task in asyncio.all_tasks() - {asyncio.current_task()})
    return Counter(name for name in names if name != "RequestHandler.start")


class Deployment:
    """`tokens` has each person's newest, by mode: the servers check one kind, and the gateway the other."""

    def __init__(self, mode, has_legacy):
        self.plan = plans.Plan(mode, "a")
        self.ledger = Ledger()
        kinds = {"a": ModernHttpServer, "b": ModernHttpServer, "child": ModernCommand}
        kinds |= {"old": LegacyHttpServer} if has_legacy else {}
        self.servers = {name: kind(name, self.ledger) for name, kind in kinds.items()}
        self.redis = None
        self.is_store_down = False
        self.tokens = {"forward": {}, "tokens": {}}
        self._numbers = itertools.count()
        self._opened = AsyncExitStack()
        self.ledger.tokens.add(plans.OWN_TOKEN)
        for mode, person in itertools.product(self.tokens, (*PEOPLE, VISITOR)):
            self.issue_token(mode, person)

    async def open(self, has_redis):
        opened = self._opened
        self._folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        for server in self.servers.values():
            await server.start()
            opened.push_async_callback(server.stop)
        if has_redis:
            self.redis = await opened.enter_async_context(redis_server("--appendfsync", "no"))
        self.gateway = await opened.enter_async_context(Gateway(plans.settings_for(self._table(self.plan))))
        self._http = await opened.enter_async_context(aiohttp.ClientSession())

    async def close(self):
        await self._opened.aclose()

    def issue_token(self, mode, person):
        self.tokens[mode][person] = token = f"{person}-{mode}-{next(self._numbers)}"
        if mode == "forward":
            self.ledger.tokens.add(token)

    def token_of(self, person):
        return self.tokens[self.plan.mode][person]

    def expire(self, tokens):
        self.ledger.tokens -= tokens
        for server in self.servers.values():
            server.end_expired_streams()

    async def reload(self, **changes):
        self.plan = self.plan._replace(**changes)
        await self.gateway.reload(plans.settings_for(self._table(self.plan)))

    async def reload_with_mistake(self, mistake):
        table = plans.with_mistake(self._table(self.plan.opposite()), mistake, self._folder)
        with pytest.raises(CannotRun):
            await self.gateway.reload(plans.settings_for(table))

    async def reload_to_forward(self):
        with pytest.raises(CannotRun, match="restart"):
            await self.gateway.reload(plans.settings_for(self._table(self.plan._replace(mode="forward"))))

    async def set_store_down(self, is_down):
        if self.redis and is_down != self.is_store_down:
            await (self.redis.kill() if is_down else self.redis.start())
            self.is_store_down = is_down

            async def has_noticed():
                return await self._status("/readyz") == (503 if is_down else 200)

            await until("/readyz to follow the store", has_noticed)

    async def let_closed_sockets_be_noticed(self):
        """All parties share one event loop, so a round trip ends after each has read what was sent before."""
        for _ in ("the gateway", "its server"):
            await self._status("/healthz")

    async def gauges(self):
        async with self._http.get(URL(self.gateway.admin_url).with_path("/metrics")) as response:
            found = re.findall(r"^eragate_(sessions|open_calls) (\S+)$", await response.text(), re.MULTILINE)
        return {name: float(value) for name, value in found}

    async def modern_request(self, token, method, **params):
        """The status and response of a request that needs no session, and so no store."""
        meta = {PROTOCOL_VERSION: MODERN_VERSION, CLIENT_CAPABILITIES: {}}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}
        headers = {**ACCEPT, **bearer(token), "MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": method}
        headers |= {"Mcp-Name": params["name"]} if "name" in params else {}
        async with self._http.post(self.gateway.url, json=message, headers=headers) as response:
            body = await response.read()
            if response.content_type == "text/event-stream":
                body = [*sse.Parser(len(body)).feed(body)][-1].data
            return response.status, json.loads(body) if response.ok else {"error": body}

    async def _status(self, path):
        async with self._http.get(URL(self.gateway.url).with_path(path)) as response:
            await response.read()
            return response.status

    def _table(self, plan):
        store = self.redis.url if self.redis else None
        return plans.table_for(plan, self.servers, self.tokens["tokens"], store, self._folder)
