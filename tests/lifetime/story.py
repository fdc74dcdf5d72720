"""The steps that a run is made of, each with what must come of it, and the promises that hold after all."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass

from tests.lifetime.clients import TRANSPORTS, SocketClient, SseClient
from tests.lifetime.deployment import VISITOR, Deployment, running_tasks
from tests.lifetime.plans import RELAYED_CLIENT, SMALL_MESSAGE_BYTES
from tests.lifetime.servers import HANDSHAKE, UPDATED
from tests.lifetime.waits import until


@dataclass(eq=False)
class Session:
    """What a session is expected to be. `upstream` is a name in the settings, and `server` is behind it."""

    client: object
    person: str
    mode: str
    upstream: str
    server: str


@dataclass(eq=False)
class Call:
    session: Session
    key: str
    id: int
    server: str
    prompt: dict | None = None
    is_settled: bool = False
    """It has been answered, let go or cancelled."""
    must_succeed: bool = True


class Story:
    def __init__(self, mode, has_legacy):
        self.deployment = Deployment(mode, has_legacy)
        self.ledger = self.deployment.ledger
        self.sessions = []
        self.stranded = []
        """Streamable HTTP sessions whose clients could not send DELETE. The gateway may keep them."""
        self.calls = []
        self.forbidden = {}
        """Why each of these effects must never happen."""
        self._clients = []
        self._child_restarts_left = 2  # The gateway's pause before a new child doubles with each.
        self._numbers = itertools.count()

    async def begin(self, server, has_redis):
        await self.deployment.open(has_redis)
        # Some of the gateway's lasting tasks start only with its first stream.
        await self.leave(await self.join("websocket", VISITOR, is_relayed=False))
        await self._check_that_only_what_is_in_use_is_kept()
        await self._until_nobody_listens()
        self._idle_tasks = running_tasks()
        await self.deployment.reload(server=server)

    async def close(self):
        await asyncio.gather(*(client.hang_up() for client in self._clients), return_exceptions=True)
        await self.deployment.close()

    # What clients do

    async def join(self, transport, person, is_relayed):
        """None if the session needs the store, which is down."""
        session, handshake = await self._start_handshake(transport, person, is_relayed)
        response = await session.client.response(handshake)
        if "error" in response and self._lacks_store(session):
            return None
        assert _result(response)["serverInfo"]["name"] == session.server
        self.sessions.append(session)
        await session.client.send(method="notifications/initialized")
        if not session.client.is_listening:
            await session.client.listen()
        return session

    async def hang_up_in_handshake(self, transport, person, is_relayed):
        session, _ = await self._start_handshake(transport, person, is_relayed, is_slow=True)
        await until("the handshake to reach the server", lambda: self.ledger.held[HANDSHAKE])
        await session.client.hang_up()
        await self.deployment.let_closed_sockets_be_noticed()
        self.ledger.slow_handshakes = False
        self.ledger.let_go(HANDSHAKE)
        await self.deployment.let_closed_sockets_be_noticed()

    async def hang_up(self, session):
        await session.client.hang_up()
        self._expect_no_results(session)
        if session.client.outlives_connections:
            await session.client.connect()
        else:
            self.sessions.remove(session)

    async def leave(self, session):
        await self.hang_up(session)
        if session.client.outlives_connections:
            self.sessions.remove(session)
            if (status := await session.client.delete()) == 503 and self._lacks_store(session):
                self.stranded.append(session)
            else:
                assert status in (200, 404)

    async def use(self, session):
        """The list, the call and the update all come from the session's server."""
        client = session.client
        listed = _result(await client.ask("tools/list"))["tools"][0]["description"]
        assert listed == session.server, f"The tools of {listed} were served for {session.server}"
        called = await client.ask("tools/call", name="plain", arguments={"key": self._name("plain")})
        assert _result(called)["content"][0]["text"] == session.server
        if self._lacks_store(session):
            return
        if not client.is_listening:
            await client.listen()
        _result(await client.ask("resources/subscribe", uri=(uri := f"note://{self._name('note')}")))

        async def has_heard():
            await self.deployment.servers[session.server].publish(uri)
            return client.heard(UPDATED, uri=uri)

        await until(f"an update from {session.server}", has_heard)
        _result(await client.ask("resources/unsubscribe", uri=uri))

    async def start_call(self, session, tool):
        """None if its prompt needs the store, which is down."""
        client, key = session.client, self._name(tool)
        call = Call(
            session, key, client.start("tools/call", name=tool, arguments={"key": key}), session.server
        )

        def is_under_way():
            call.prompt = client.heard("elicitation/create", message=key)
            return call.prompt if tool == "ask" else self.ledger.held[key]

        await until(f"{key} to be under way", lambda: is_under_way() or client.response_to(call.id))
        if not is_under_way():
            assert tool == "ask" and self._lacks_store(session), client.response_to(call.id)
            return None
        self.calls.append(call)
        return call

    async def finish(self, call):
        """Answer its prompt or let it go, even if that was done before or it was cancelled."""
        client, is_first, call.is_settled = call.session.client, not call.is_settled, True
        if call.prompt is None:
            self.ledger.let_go(call.key)
        elif self._lacks_store(call.session):
            client.spawn(_answer(call))  # The gateway holds this POST while it waits for the store.
            return
        else:
            await _answer(call)
        if is_first and call.must_succeed:
            _result(await client.response(call.id))
            assert self.ledger.effects[call.key] == 1
        else:
            await client.ask("ping")

    async def cancel(self, call):
        client, call.is_settled = call.session.client, True
        status = await client.send(method="notifications/cancelled", params={"requestId": call.id})
        assert status == 202 or (status == 503 and self._lacks_store(call.session))
        if status == 202:
            self.forbidden[call.key] = "its call was cancelled"
            await until("the cancellation to reach the server", lambda: not self.ledger.held[call.key])

    # What happens to tokens

    async def refresh_token(self, person):
        """The old token stays good in `forward` mode. In `tokens` mode, the new one replaces it."""
        deployment, mode = self.deployment, self.deployment.plan.mode
        deployment.issue_token(mode, person)
        if mode == "tokens":
            await deployment.reload()
        for session in [each for each in self.sessions if each.person == person]:
            client = session.client
            if mode == "tokens" and not client.outlives_connections:
                await self._lock_out(session)
            elif client.can_change_token:
                if mode == "tokens":
                    await _until_stream_ends(client)
                client.token = deployment.token_of(person)
                _result(await client.ask("ping"))

    async def expire_tokens(self, person, newest_too):
        deployment, mode = self.deployment, self.deployment.plan.mode
        if newest_too:
            deployment.issue_token(mode, person)
        if mode == "tokens":
            await deployment.reload()
        else:
            theirs = {token for token in self.ledger.tokens if token.startswith(person)}
            deployment.expire(theirs - {deployment.token_of(person)})
        for session in [each for each in self.sessions if each.person == person]:
            is_current = session.client.token == deployment.token_of(person)
            await (self.use(session) if is_current else self._lock_out(session))

    # What the operator does

    async def move_upstream(self, server, is_renamed):
        """A session follows its upstream's name, or else stays with the server that the name last had."""
        name = self._name("new") if is_renamed else self.deployment.plan.name
        await self.deployment.reload(server=server, name=name)
        for session in self.sessions:
            if session.upstream == name:
                session.server = server

    async def switch_mode(self):
        if self.deployment.plan.mode == "tokens":
            await self.deployment.reload_to_forward()
            await self._check_that_strangers_stay_out()
            return
        await self.deployment.reload(mode="tokens")
        for session in list(self.sessions):
            await self._lock_out(session)

    async def change_limits(self):
        await self.deployment.reload(has_small_limits=not self.deployment.plan.has_small_limits)

    async def refuse_reload(self, mistake):
        await self.deployment.reload_with_mistake(mistake)
        await self._check_that_strangers_stay_out()
        await self._check_that_the_settings_hold()

    async def restart_server(self, is_legacy):
        deployment = self.deployment
        name = "old" if is_legacy and "old" in deployment.servers else deployment.plan.server
        server = deployment.servers[name]
        if name == "child":
            if not self._child_restarts_left:
                return
            self._child_restarts_left -= 1
        # Only a client that is let in can learn that its session is lost, and have the gateway drop it.
        forgets = name == "old" and not self.stranded and not deployment.is_store_down
        if forgets:
            server.sessions.clear()
        await server.restart()
        for call in self.calls:
            call.must_succeed &= call.server != name or (call.prompt is not None and name != "old")
        await deployment.let_closed_sockets_be_noticed()
        for session in [each for each in self.sessions if each.server == name]:
            if forgets:
                assert "error" in await session.client.ask("tools/list")
            if forgets or session.upstream not in ("old", deployment.plan.name):
                await self.leave(session)
        if name == "child":
            await until("a child to serve again", self._visitor_can_call)

    # The promises

    async def check(self):
        await self._check_that_strangers_stay_out()
        await self._check_that_the_settings_hold()
        self._check_effects()
        await self._check_that_only_what_is_in_use_is_kept()

    async def end(self):
        """Every prompt is answered once more, everybody leaves, and the gateway must be as it began."""
        deployment, servers = self.deployment, self.deployment.servers
        await deployment.set_store_down(False)
        for call in self.calls:
            if call.session in self.sessions:
                await self.finish(call)
        for session in list(self.sessions):
            await self.leave(session)
        while self.stranded:
            session = self.stranded.pop()
            session.client.token = deployment.token_of(session.person)
            assert await session.client.delete() in (200, 404)
        for client in self._clients:
            await client.hang_up()
        await self._check_that_only_what_is_in_use_is_kept()
        await until("the servers' calls to end", lambda: not self.ledger.held.total())
        await self._until_nobody_listens()
        await deployment.reload(server="a")
        await until("the last child to end", lambda: not servers["child"].children)
        await _until_tasks_are(self._idle_tasks)
        self._check_effects()
        await deployment.close()
        await _until_tasks_are(Counter())

    async def _check_that_strangers_stay_out(self):
        deployment, plan = self.deployment, self.deployment.plan
        if plan.mode == "forward" and plan.server == "child":
            return  # Nobody checks callers then (docs/security.md).
        for token in (None, deployment.tokens[plan.other_mode][VISITOR]):
            self.forbidden[key := self._name("plain")] = "its caller was a stranger"
            status, _ = await deployment.modern_request(
                token, "tools/call", name="plain", arguments={"key": key}
            )
            assert status == 401, f"A stranger with the token {token} got {status} in {plan.mode} mode"

    async def _check_that_the_settings_hold(self):
        """This also keeps the server's list of tools in the cache."""
        deployment, plan = self.deployment, self.deployment.plan
        token = deployment.token_of(VISITOR)
        _, response = await deployment.modern_request(token, "tools/list")
        listed = _result(response)["tools"][0]["description"]
        assert listed == plan.server, f"The tools of {listed} were served for {plan.server}"
        status, _ = await deployment.modern_request(token, "tools/list", padding="x" * SMALL_MESSAGE_BYTES)
        assert status == (413 if plan.has_small_limits else 200), "Other limits hold than the settings give"

    def _check_effects(self):
        for key, count in self.ledger.effects.items():
            assert key not in self.forbidden, f"{key} had its effect, though {self.forbidden[key]}"
            assert count == 1, f"{key} had its effect {count} times"

    async def _check_that_only_what_is_in_use_is_kept(self):
        deployment, servers = self.deployment, self.deployment.servers
        sessions = [*self.sessions, *self.stranded]
        calls = sum(call.session in sessions for call in self.calls)

        gauges = await deployment.gauges()

        async def is_at_most(name, most):
            if gauges[name] > most:
                gauges.update(await deployment.gauges())
            return gauges[name] <= most

        await until(f"at most {len(sessions)} sessions", lambda: is_at_most("sessions", len(sessions)))
        await until(f"at most {calls} open calls", lambda: is_at_most("open_calls", calls))
        children = (deployment.plan.server == "child") + len(sessions) + calls
        await until(f"at most {children} children", lambda: len(servers["child"].children) <= children)
        if old := servers.get("old"):
            relayed = sum(session.server == "old" for session in sessions)
            await until("a DELETE for each relayed session that ended", lambda: len(old.sessions) <= relayed)

    # Parts of steps

    async def _start_handshake(self, transport, person, is_relayed, is_slow=False):
        deployment, plan = self.deployment, self.deployment.plan
        is_relayed &= "old" in deployment.servers
        self._clients.append(client := TRANSPORTS[transport](deployment.gateway, deployment.token_of(person)))
        await client.connect()
        self.ledger.slow_handshakes = is_slow
        handshake = client.start_handshake(RELAYED_CLIENT if is_relayed else "translated")
        upstream, server = ("old", "old") if is_relayed else (plan.name, plan.server)
        return Session(client, person, plan.mode, upstream, server), handshake

    async def _lock_out(self, session):
        """Its token is no longer good: its stream ends, and it can neither call nor answer."""
        client = session.client
        if self._is_checked(session):
            if session.mode == self.deployment.plan.mode == "forward":
                await self._until_refused_by_server(session)
            else:
                await _until_stream_ends(client)
            self.forbidden[key := self._name("plain")] = "its caller was locked out"
            response = await client.ask("tools/call", name="plain", arguments={"key": key})
            assert "error" in response, f"{session.person} ran a tool with a token that is no longer good"
            for call in self.calls:
                if call.session is session and call.prompt and not call.is_settled:
                    self.forbidden[call.key] = "it was answered by a client that was locked out"
                    client.spawn(_answer(call))
            await self.deployment.let_closed_sockets_be_noticed()
        await self.hang_up(session)
        if client.outlives_connections:
            self.sessions.remove(session)
            self.stranded.append(session)

    async def _until_refused_by_server(self, session):
        """HTTP+SSE stays, since its next POST may bring a new token. A WebSocket finishes its calls first."""
        if isinstance(session.client, SocketClient):
            for call in self.calls:
                if call.session is session and call.prompt is None:
                    self.ledger.let_go(call.key)
        if not isinstance(session.client, SseClient):
            await _until_stream_ends(session.client)

    def _is_checked(self, session):
        """In `forward` mode only a server can refuse a token, and only one that is sent that token."""
        plan = self.deployment.plan
        is_forwarded = session.mode == "forward" or session.upstream == plan.name
        return plan.mode == "tokens" or (is_forwarded and session.server != "child")

    async def _until_nobody_listens(self):
        servers = self.deployment.servers.values()
        await until("the listens to end", lambda: not any(server.listeners for server in servers))

    def _lacks_store(self, session):
        return self.deployment.is_store_down and session.client.outlives_connections

    def _expect_no_results(self, session):
        for call in self.calls:
            call.must_succeed &= call.session is not session

    async def _visitor_can_call(self):
        token, arguments = self.deployment.token_of(VISITOR), {"key": self._name("plain")}
        _, response = await self.deployment.modern_request(
            token, "tools/call", name="plain", arguments=arguments
        )
        return "result" in response

    def _name(self, kind):
        return f"{kind}-{next(self._numbers)}"


def _result(response):
    assert "result" in response, response
    return response["result"]


async def _answer(call):
    await call.session.client.send(id=call.prompt["id"], result={"action": "accept", "content": {}})


async def _until_stream_ends(client):
    await until("the stream of a token that is no longer good to end", lambda: not client.is_listening)


async def _until_tasks_are(allowed):
    try:
        await until("tasks to end", lambda: running_tasks() <= allowed)
    except AssertionError:
        raise AssertionError(f"Tasks are left: {dict(running_tasks() - allowed)}") from None
