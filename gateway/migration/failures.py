"""Recent failures and refusals, counted by cause, client and tool, for the status page."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from gateway.migration.wording import clip
from gateway.protocol.faults import Cause
from gateway.telemetry.causes import ADVICE

KINDS = 200
RECENT_SECONDS = 3600
_CAUSE_CHARACTERS = 300


class FailureCount(Struct, gc=False):
    """How often one client has met one cause at one tool, with no pause as long as `RECENT_SECONDS`."""

    cause: Cause
    client: str
    request: str
    """The tool, or else the method or the HTTP request."""
    count: int
    last_seen: float


class RecentFailures:
    """A table of at most `KINDS` kinds of failure. When it is full, the stalest kind is dropped."""

    def __init__(self, counts: Iterable[FailureCount] = ()) -> None:
        self._counts: dict[tuple[Cause, str, str], FailureCount] = {}
        for it in sorted(counts, key=lambda it: it.last_seen):
            self.add(it.cause, it.client, it.request, it.last_seen, it.count)

    def add(self, cause: Cause, client: str, request: str, now: float, count: int = 1) -> None:
        key = Cause(clip(cause.words, _CAUSE_CHARACTERS), cause.remedy), clip(client), clip(request)
        earlier = self._counts.pop(key, None)
        if earlier and now - earlier.last_seen < RECENT_SECONDS:
            count += earlier.count
        self._counts[key] = FailureCount(*key, count, now)
        if len(self._counts) > KINDS:
            del self._counts[next(iter(self._counts))]

    def counts(self, now: float) -> list[FailureCount]:
        """The failures of the last `RECENT_SECONDS`, newest first."""
        return [it for it in reversed(self._counts.values()) if now - it.last_seen < RECENT_SECONDS]

    def status(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "cause": it.cause.words,
                "client": it.client,
                "request": it.request,
                "count": it.count,
                "last_seen": round(it.last_seen),
                "advice": (advice := ADVICE[it.cause.remedy]).words,
                "page": f"docs/troubleshooting.md#{advice.section}",
            }
            for it in self.counts(now)
        ]
