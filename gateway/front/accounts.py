"""Who a caller is when things are shared out: a principal, else a proved credential, else an address."""

from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from gateway.front.entrance import CurrentEntrance
from gateway.quota import Account, Budget, RateLimit
from gateway.upstream.seam import Caller

REMEMBERED_ACCOUNTS = 4096


class Accounts:
    """Gives each caller its account with this process's budget. Accounts outlast a reload."""

    def __init__(self, entrance: CurrentEntrance, is_proved: Callable[[Caller], bool]) -> None:
        self._entrance = entrance
        self._is_proved = is_proved
        self.budget = budget = Budget(self._bytes)
        rate = RateLimit()
        self._named = lru_cache(REMEMBERED_ACCOUNTS)(lambda name: Account(name, budget, rate))

    def attach(self, caller: Caller, peer: str | None) -> Caller:
        """The caller with its account. Anyone can invent a token, so an unproved one goes by address."""
        if caller.principal is not None:
            name = f"principal:{caller.principal}"
        elif caller.credential and self._is_proved(caller):
            name = caller.credential
        else:
            name = self._entrance().sites.client_address(caller.headers, peer)
        return replace(caller, account=self._named(name))

    def _bytes(self) -> int:
        """The budget's size. One message must always fit, and it is held twice: as read, and as written."""
        limits = self._entrance().settings.limits
        return max(limits.buffer_bytes, 2 * limits.message_bytes)
