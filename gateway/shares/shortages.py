"""The log of what a shared limit has cost callers. A shortage lasts, so repeats are only counted."""

import asyncio
import logging
from collections import Counter

log = logging.getLogger("eragate")

SUMMARY_SECONDS = 60


def described(caller: str) -> str:
    """A caller's name for the log. That of a proved token is its digest, so only the start is given."""
    if caller.startswith("principal:"):
        return f"user {caller.removeprefix('principal:')[:100]!a}"
    return f"address {caller}" if "." in caller or ":" in caller else f"token digest {caller[:8]}"


class ShortageLog:
    """Logs the first measure of each kind at once, and its repeats as one line at the end of the period."""

    def __init__(self) -> None:
        self._repeats = Counter[tuple[str, str]]()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, cause: str, measure: str, count: int = 1) -> None:
        if (key := (cause, measure)) in self._repeats:
            self._repeats[key] += count
        else:
            self._repeats[key] = 0
            log.warning("%s. %s: %d", *key, count)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        for key, repeats in self._repeats.items():
            if repeats:
                log.warning("%s. %s: %d more within %d s", *key, repeats, SUMMARY_SECONDS)
        self._repeats, self._timer = Counter(), None
