import asyncio
import sys

import pytest

from adapters.legacy.servers import child
from adapters.legacy.servers.child import Children
from adapters.legacy.settings import LegacyLimits
from gateway.app.gateway import Gateway
from gateway.upstream.child import Command
from gateway.upstream.seam import NotSent
from tests.adapters.legacy.relay_peer import settings
from tests.support import wire
from tests.support.waiting import eventually


def probe(command):
    return child.probe_command(Children(Command(tuple(command)), 1 << 20).open, LegacyLimits())


@pytest.mark.parametrize(
    ("habit", "era", "children"),
    [
        ("answer", "modern", 1),
        ("slow", "modern", 1),
        ("refuse", "legacy", 1),
        ("ignore", "legacy", 1),
        ("exit", "legacy", 3),
    ],
)
async def test_the_era_is_found_and_no_child_stays(runs, habit, era, children):
    assert await probe(runs.command(habit)) == era
    assert len(runs.started()) == children


@pytest.mark.parametrize(
    ("habit", "era"),
    [("hang", "legacy"), ("slow", "modern"), pytest.param("uneven", "modern", marks=pytest.mark.slow)],
)
async def test_a_second_child_tells_one_that_hangs_from_one_that_is_slow(runs, monkeypatch, habit, era):
    monkeypatch.setattr(child, "HUNG_SECONDS", 0.5)
    assert await probe(runs.command(habit)) == era


@pytest.mark.parametrize(
    ("command", "words"),
    [([sys.executable, "-c", "raise SystemExit(7)"], "exited with status 7"), (["./absent"], "Cannot start")],
)
async def test_a_command_that_does_not_run_has_no_era(command, words):
    with pytest.raises(NotSent, match=words):
        await probe(command)


async def test_clients_that_come_together_share_one_probe(runs):
    async with (
        Gateway(settings(runs.upstream(era="auto"))) as gateway,
        wire.Client(gateway.url) as one,
        wire.Client(gateway.url) as other,
    ):
        await asyncio.gather(one.initialize(), other.initialize())
        assert (len(runs.started()), len(runs.alive())) == (3, 2)


async def test_a_gateway_that_stops_during_a_probe_leaves_no_child(runs):
    async with Gateway(settings({"old": {"command": runs.command("hang")}})):
        await eventually(runs.alive, "the probe's child")
    assert not runs.alive()
