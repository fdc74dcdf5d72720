"""Which upstream a newly connecting client belongs to: rules first, then weights."""

import random
from fnmatch import fnmatchcase
from hashlib import blake2b

from gateway.settings.models import Rule, Settings
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller

MATCHED_CHARACTERS = 1000
"""Patterns see this much of a name or header, which bounds the time that one can take."""


class Router:
    """Splits callers between the control (the legacy upstream) and the candidate (the modern one)."""

    def __init__(self, settings: Settings, control: str, candidate: str) -> None:
        self.control = control
        self.candidate = candidate
        weight = settings.upstreams[candidate].weight
        self.share = weight / (weight + settings.upstreams[control].weight)
        self._rules = settings.rules

    def by_rule(self, client: Client, caller: Caller) -> str | None:
        return next((rule.upstream for rule in self._rules if _matches(rule, client, caller)), None)

    def by_weight(self, caller: Caller) -> str:
        return self.candidate if _position(caller) < self.share else self.control

    def by_weight_each_time(self, caller: Caller) -> str:
        """For a client that is routed at every request. An anonymous one gets no draw, which would vary."""
        if caller.owner:
            return self.by_weight(caller)
        return self.candidate if self.share else self.control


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
