"""Which side serves a call, and why. This does no I/O."""

import random
from fnmatch import fnmatchcase
from hashlib import blake2b
from typing import Literal, NamedTuple

from gateway.settings.models import Rule, Settings
from gateway.telemetry.report import Client
from gateway.upstream.probe import Era
from gateway.upstream.seam import Caller

MATCHED_CHARACTERS = 1000
"""Patterns see this much of a name or header, which bounds the time that one can take."""


class Detours(NamedTuple):
    """What has been found out since the last reload that keeps calls from the modern side."""

    is_all_tripped: bool = False
    tripped: frozenset[str] = frozenset()
    needing_session: frozenset[str] = frozenset()
    """The tools of a server of both eras that failed without a session."""


class Facts(NamedTuple):
    """What is known of one call."""

    home: Era
    """Its session's side, or its caller's by weight."""
    share: float
    """The modern side's part of the weight."""
    ruled: Era | None = None
    """Where the first rule that fits it points."""
    is_tripped: bool = False
    needs_session: bool = False
    only_on: Era | None = None
    """The side that alone lists what it names. None if both do, or neither, or a list is unknown."""


class Decision(NamedTuple):
    side: Era | None
    """None: what the call names is hidden."""
    why: str


def decide(call: Facts) -> Decision:
    """Where a new call goes. A retry is no new call: it goes to the side that asked for it."""
    if call.only_on == "legacy":
        return Decision("legacy", "only the legacy server lists it")
    if call.only_on == "modern":
        if call.is_tripped:
            return Decision(None, "only the modern server lists it, and the guard has tripped")
        if not call.share and call.ruled != "modern":
            return Decision(None, "only the modern server lists it, and that has weight 0")
        return Decision("modern", "only the modern server lists it")
    if call.is_tripped:
        return Decision("legacy", "the guard has tripped")
    if call.needs_session:
        return Decision("legacy", "it failed without a session")
    if call.ruled:
        return Decision(call.ruled, "a rule")
    if not call.share:
        return Decision("legacy", "the modern server has weight 0")
    return Decision(call.home, "by weight")


def whereabouts(tool: Facts) -> tuple[Era | Literal["both", "hidden"], str]:
    """Where a tool runs for callers whom no rule singles out, whatever their `home`, and why."""
    homes: list[Era] = ["modern"] if tool.share == 1 else ["legacy", "modern"]
    first, *others = (decide(tool._replace(home=home)) for home in homes)
    return "both" if others and others[0].side != first.side else first.side or "hidden", first.why


class Split:
    """The rules and weights of a mount that has both sides."""

    def __init__(self, settings: Settings, legacy: str, modern: str) -> None:
        weight = settings.upstreams[modern].weight
        self.share = weight / (weight + settings.upstreams[legacy].weight)
        eras: dict[str, Era] = {legacy: "legacy", modern: "modern"}
        self._rules = [(rule, eras[rule.upstream]) for rule in settings.rules]
        self.names_tools = any(rule.tool is not None for rule in settings.rules)

    def by_rule(self, client: Client, caller: Caller, tool: str | None = None) -> Era | None:
        """Without a tool, as for a session's side, no rule that names one fits."""
        for rule, era in self._rules:
            if _fits(tool, rule.tool) and _matches(rule, client, caller):
                return era
        return None

    def by_tool(self, tool: str) -> Era | None:
        """By the rules that single out no caller."""
        return self.by_rule(Client("", "", "modern", "", ""), Caller(), tool)

    def may_rule_modern(self, client: Client, caller: Caller) -> bool:
        return any(era == "modern" and _matches(rule, client, caller) for rule, era in self._rules)

    def by_weight(self, caller: Caller) -> Era:
        return "modern" if _position(caller) < self.share else "legacy"

    def by_weight_each_time(self, caller: Caller) -> Era:
        """For a client that is routed at every request. An anonymous one gets no draw, which would vary."""
        if caller.owner:
            return self.by_weight(caller)
        return "modern" if self.share else "legacy"


def _position(caller: Caller) -> float:
    """A point in [0, 1) that depends on the identity alone, so a growing share moves callers one way."""
    if not caller.owner:
        return random.random()
    return int.from_bytes(blake2b(caller.owner.encode(), digest_size=6).digest()) / (1 << 48)


def _matches(rule: Rule, client: Client, caller: Caller) -> bool:
    return (
        _fits(client.name.lower(), rule.client and rule.client.lower())
        and _fits(client.protocol, rule.version)
        and _fits(caller.principal, rule.principal)
        and all(_fits(caller.headers.get(name), pattern) for name, pattern in rule.header.items())
    )


def _fits(value: str | None, pattern: str | None) -> bool:
    return pattern is None or (value is not None and fnmatchcase(value[:MATCHED_CHARACTERS], pattern))
