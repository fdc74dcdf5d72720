"""Who calls, by client, and which of them still need the adapter."""

from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.migration.wording import clip
from gateway.telemetry.report import Client

ROWS = 500
OTHERS = "(others)"


class CensusRow(Struct, gc=False):
    """What one kind of client has done."""

    client: Client
    calls: int = 0
    errors: int = 0
    last_seen: float = 0.0
    features: set[str] = field(default_factory=set)
    handshakes: int = 0
    fallbacks: int = 0
    """The handshakes that followed the client's own modern probe, which the gateway had turned away."""
    questions: int = 0
    follow_ups: int = 0
    """How often a modern client got `input_required`, and how often it came back after one."""
    lifted: int = 0
    """The calls of a modern client that a legacy server answered."""

    def absorb(self, other: "CensusRow") -> None:
        self.calls += other.calls
        self.errors += other.errors
        self.lifted += other.lifted
        self.last_seen = max(self.last_seen, other.last_seen)
        self.features |= other.features
        self.handshakes += other.handshakes
        self.fallbacks += other.fallbacks
        self.questions += other.questions
        self.follow_ups += other.follow_ups


class Census:
    """A bounded table of clients."""

    def __init__(self) -> None:
        self._rows: dict[Client, CensusRow] = {}

    def seen(self, client: Client, now: float) -> CensusRow:
        row = self._rows.get(client) or self._row(_clipped(client))
        row.last_seen = now
        return row

    def absorb(self, rows: Iterable[CensusRow]) -> None:
        for row in rows:
            self._row(row.client).absorb(row)

    def rows(self) -> list[CensusRow]:
        return list(self._rows.values())

    def _row(self, client: Client) -> CensusRow:
        if client not in self._rows:
            if len(self._rows) >= ROWS:
                self._fold_quiet_half()
            self._rows[client] = CensusRow(client)
        return self._rows[client]

    def _fold_quiet_half(self) -> None:
        """Merge the quieter rows into `OTHERS`, so that invented names displace no busy client."""
        ranked = sorted(self._rows.values(), key=lambda row: (row.calls, row.last_seen), reverse=True)
        self._rows = {row.client: row for row in ranked[: ROWS // 2]}
        for row in ranked[ROWS // 2 :]:
            self._row(Client(OTHERS, "", row.client.era, "", "")).absorb(row)


def _clipped(client: Client) -> Client:
    return replace(
        client, name=clip(client.name), version=clip(client.version), protocol=clip(client.protocol)
    )
