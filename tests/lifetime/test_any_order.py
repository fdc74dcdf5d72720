"""A real gateway keeps its promises through any order of reloads, new tokens, hang-ups and outages.

A rule makes the session or call that it needs if there is none, so the steps depend on the seed alone.
A failure prints its steps. To have them shortened, add `Phase.shrink` and lower `waits.PATIENCE`.
"""

import asyncio
import functools

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.lifetime.clients import TRANSPORTS
from tests.lifetime.deployment import PEOPLE
from tests.lifetime.plans import MISTAKES
from tests.lifetime.story import Story
from tests.support.peers import program
from tests.support.waiting import expecting

SEED = 1
SIZE = settings(
    max_examples=9,
    stateful_step_count=25,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
"""Past ten examples, Hypothesis mostly repeats earlier ones with small changes. For more, change the seed."""

flags = st.booleans()
people = st.sampled_from(PEOPLE)
servers = st.sampled_from(["a", "b", "child"])
transports = st.sampled_from([*TRANSPORTS, "streamable-http"])
"""Streamable HTTP comes twice as often: it alone uses the store, and outlives its connections."""
clients = st.tuples(transports, people, flags)
"""A transport, a person, and whether the legacy upstream serves the session, if the run has one."""
tools = st.sampled_from(["ask", "slow", "ask"])
picks = st.integers(0, 3)


def on_the_loop(step):
    """Hypothesis calls plain functions, so each step runs on the event loop of its run."""

    async def within_limit(work):
        async with expecting(f"the step {step.__name__}"):
            await work

    @functools.wraps(step)
    def run(self, **arguments):
        self.is_sound = False
        self.runner.run(within_limit(step(self, **arguments)))
        self.is_sound = True

    return run


class GatewayLife(RuleBasedStateMachine):
    """One run of a gateway that starts in `mode`, from its start to its end."""

    def __init__(self, mode, store):
        super().__init__()
        self.mode, self.store = mode, store
        self.runner = asyncio.Runner()
        self.story = None
        self.is_sound = False

    @initialize(server=servers, has_legacy=flags)
    @on_the_loop
    async def begin(self, server, has_legacy):
        self.story = Story(self.mode, has_legacy)
        await self.story.begin(server, has_redis=self.store == "redis")

    @rule(client=clients)
    @on_the_loop
    async def use_new_session(self, client):
        if session := await self.story.join(*client):
            await self.story.use(session)

    @rule(pick=picks, client=clients)
    @on_the_loop
    async def use_session(self, pick, client):
        if session := await self._session(pick, client):
            await self.story.use(session)

    @rule(pick=picks, client=clients, tool=tools)
    @on_the_loop
    async def start_call(self, pick, client, tool):
        if session := await self._session(pick, client):
            await self.story.start_call(session, tool)

    @rule(pick=picks, client=clients, tool=tools)
    @on_the_loop
    async def answer_or_let_go(self, pick, client, tool):
        if call := await self._call(pick, client, tool, self.story.calls):
            await self.story.finish(call)

    @rule(pick=picks, client=clients, tool=tools, in_outage=flags, answers_anyway=flags)
    @on_the_loop
    async def cancel(self, pick, client, tool, in_outage, answers_anyway):
        unsettled = [call for call in self.story.calls if not call.is_settled]
        if call := await self._call(pick, client, tool, unsettled):
            deployment = self.story.deployment
            was_down = deployment.is_store_down
            await deployment.set_store_down(was_down or in_outage)
            await self.story.cancel(call)
            await deployment.set_store_down(was_down)
            if answers_anyway:
                await self.story.finish(call)

    @rule(client=clients)
    @on_the_loop
    async def hang_up_in_handshake(self, client):
        await self.story.hang_up_in_handshake(*client)

    @rule(pick=picks, client=clients, tool=st.none() | tools, leaves=flags)
    @on_the_loop
    async def hang_up(self, pick, client, tool, leaves):
        if session := await self._session(pick, client):
            if tool:
                await self.story.start_call(session, tool)
            await (self.story.leave(session) if leaves else self.story.hang_up(session))

    @rule(pick=picks, client=clients, old_one_expires=flags)
    @on_the_loop
    async def refresh_token(self, pick, client, old_one_expires):
        if session := await self._session(pick, client):
            await self.story.refresh_token(session.person)
            if old_one_expires:
                await self.story.expire_tokens(session.person, newest_too=False)

    @rule(person=people, newest_too=flags)
    @on_the_loop
    async def expire_tokens(self, person, newest_too):
        await self.story.expire_tokens(person, newest_too)

    @rule(server=servers, is_renamed=flags)
    @on_the_loop
    async def move_upstream(self, server, is_renamed):
        await self.story.move_upstream(server, is_renamed)

    @rule()
    @on_the_loop
    async def switch_mode(self):
        await self.story.switch_mode()

    @rule()
    @on_the_loop
    async def change_limits(self):
        await self.story.change_limits()

    @rule(mistakes=st.lists(st.sampled_from(list(MISTAKES)), min_size=1, unique=True))
    @on_the_loop
    async def refused_reloads(self, mistakes):
        for mistake in mistakes:
            await self.story.refuse_reload(mistake)

    @rule(is_legacy=flags)
    @on_the_loop
    async def restart_server(self, is_legacy):
        await self.story.restart_server(is_legacy)

    @rule()
    @on_the_loop
    async def stop_or_start_store(self):
        await self.story.deployment.set_store_down(not self.story.deployment.is_store_down)

    @invariant()
    @on_the_loop
    async def promises_hold(self):
        await self.story.check()

    @on_the_loop
    async def nothing_is_left(self):
        await self.story.end()

    def teardown(self):
        with self.runner:
            try:
                if self.is_sound:
                    self.nothing_is_left()
            finally:
                if self.story:
                    self.runner.run(self.story.close())

    async def _session(self, pick, client):
        """An open session, counted from the newest; or else a new one for `client`."""
        sessions = self.story.sessions
        return sessions[-1 - pick] if pick < len(sessions) else await self.story.join(*client)

    async def _call(self, pick, client, tool, calls):
        """One of `calls` whose session is open, counted from the newest; or else a new call of `tool`."""
        calls = [call for call in calls if call.session in self.story.sessions]
        if pick < len(calls):
            return calls[-1 - pick]
        session = await self._session(pick, client)
        return session and await self.story.start_call(session, tool)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", ["memory", "redis"])
@pytest.mark.parametrize("mode", ["tokens", "forward"])
def test_nobody_gets_in_nothing_happens_twice_and_nothing_is_left(mode, store, monkeypatch):
    # Every step waits for the sessions that are not in use to end.
    monkeypatch.setattr("gateway.app.mounts.sides.LIST_SESSION_SECONDS", 0.01)
    if store == "redis":
        program("redis-server")
    run_state_machine_as_test(seed(f"{SEED} {mode} {store}")(lambda: GatewayLife(mode, store)), settings=SIZE)
