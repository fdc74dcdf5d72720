"""Finding the era of each upstream that has `era = "auto"`: in the background, or for a waiting client."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import count
from time import monotonic

from gateway.app.mounts.members import Member
from gateway.background import BackgroundTasks
from gateway.backoff import Backoff
from gateway.migration.history import History
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller, Challenge, NotSent, UpstreamFault

log = logging.getLogger("eragate")

_PROBES = Backoff(0.5, 30)
_COMMAND_PROBES = Backoff(30, 30)
"""A command that fails seldom mends by itself, and each probe logs its standard error twice."""
FRESH_SECONDS = 30
"""How long a finding stands against weak evidence. Probing a command starts it."""


class Prober:
    """Probes the members of one mount, and calls `found` whenever the era of one has changed.

    A background probe that fails is noted in `history`, so that the status page says why an era is unknown.
    """

    def __init__(self, members: Collection[Member], history: History, found: Callable[[], None]) -> None:
        self._history = history
        self._members = members
        self._found = found
        self._probing = {member.name: BackgroundTasks() for member in members}
        self._is_stopped = False

    def probe_in_background(self, member: Member) -> None:
        if member.stated_era == "auto" and not self._probing[member.name] and not self._is_stopped:
            self._probing[member.name].spawn(self._keep_probing(member))

    async def reconsider(self, member: Member, caller: Caller, seconds: float | None = None) -> None:
        """Probe a member that has an era, with no error. After `seconds` it goes on in the background."""

        async def ask() -> None:
            with suppress(UpstreamFault):
                await self.probe(member, caller)

        if member.stated_era == "auto" and not self._is_stopped:
            await asyncio.wait([self._probing[member.name].spawn(ask())], timeout=seconds)

    def stop(self) -> None:
        """From now on a probe changes nothing, since the servers belong to another generation."""
        self._is_stopped = True
        for probing in self._probing.values():
            probing.cancel()

    async def probe(self, member: Member, caller: Caller) -> None:
        """Find the member's era, or raise `UpstreamFault`. Once the prober is stopped, no era is noted."""
        doubts: list[UpstreamFault] = []
        was_modern = member.era == "modern"
        with member.server.usage:
            era = await member.server.probe(caller, doubts.append)
        # A proxy's error page can pass for a legacy server, but only a real one gives a session.
        is_rolled_back = was_modern and era == "legacy" and await member.server.takes_sessions(caller)
        rival = self._rival(member, era)
        displaces = rival is not None and await _displaces(member, rival, caller)
        if self._is_stopped or member.era == era or (member.era == "modern" and not is_rolled_back):
            return
        if rival := self._rival(member, era):
            if not (displaces and _may_change(rival)):
                hint = "check their URLs or commands, and set era for one that speaks both"
                raise NotSent(f"Both upstreams answer as {era} servers; {hint}")
            log.warning("Upstream %s takes no session, so it is no legacy server: check its URL", rival.name)
            rival.server.found_era = None
            self.probe_in_background(rival)
        member.server.found_era = era
        self._found()
        if doubts and not is_rolled_back:
            self._probing[member.name].spawn(_announce_if_legacy(member, caller, doubts[0]))
        else:
            log.info("Upstream %s is a %s server", member.name, era)

    def _rival(self, member: Member, era: Era) -> Member | None:
        return next((other for other in self._members if other.era == era and other is not member), None)

    async def _keep_probing(self, member: Member) -> None:
        logged = None
        for failures in count(1):
            try:
                return await self.probe(member, Caller())
            except UpstreamFault as fault:
                if member.era:
                    break
                if fault.status in (401, 403):
                    log.info(
                        "Upstream %s answered %d, so its era is unknown until a client signs in. "
                        "Set era to skip this",
                        *(member.name, fault.status),
                    )
                    break
                history = self._history
                history.failures.add(fault.cause, "eragate", f"era probe of {member.name}", history.clock())
                if logged != str(fault):
                    logged = str(fault)
                    log.warning(
                        "The era of upstream %s is unknown, and it will be asked again: %s",
                        member.name,
                        logged,
                    )
            await asyncio.sleep((_COMMAND_PROBES if member.server.command else _PROBES).seconds(failures))
            if member.era:
                break
        return None


def is_stale(member: Member) -> bool:
    return monotonic() - member.server.probed_at > FRESH_SECONDS


def _may_change(member: Member) -> bool:
    """Only "modern" rests on positive evidence, so only it stands against a rival."""
    return member.stated_era == "auto" and member.era != "modern"


async def _displaces(member: Member, rival: Member, caller: Caller) -> bool:
    """Whether `member` is the real legacy server, and `rival` was only taken for one.

    A wrong path, or a proxy with nothing behind it yet, refuses the probe just as a legacy server does.
    """
    return (
        _may_change(rival)
        and await member.server.takes_sessions(caller)
        and not await rival.server.takes_sessions(caller)
    )


async def _announce_if_legacy(member: Member, caller: Caller, doubt: UpstreamFault) -> None:
    """An HTTP+SSE server turns the probe away as a wrong URL does. Only a handshake tells them apart."""
    with suppress(Challenge):
        if not await member.server.takes_sessions(caller):
            log.warning("Upstream %s answers as no MCP server of either era: %s", member.name, doubt)
            return
    log.info("Upstream %s is a legacy server", member.name)
