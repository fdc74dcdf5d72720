"""What shadow traffic has found, in a form that adds up over workers."""

from msgspec import Struct, field
from msgspec.structs import replace

PLACES = 200


class Mismatch(Struct, gc=False):
    """Where answers differed, and how often. The values are users' data, so they are not kept."""

    method: str
    name: str
    """The tool, the prompt or the resource's URI."""
    path: str
    kind: str
    count: int = 0
    description: str = ""

    @property
    def key(self) -> str:
        return f"{self.method} {self.name} {self.path} {self.kind}"


class ShadowFindings(Struct, gc=False):
    """How the reads that were mirrored since the last reload compared."""

    matched: int = 0
    mismatched: int = 0
    skipped: int = 0
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    noise: dict[str, Mismatch] = field(default_factory=dict)
    """Differences that were set aside, because the legacy server's own answers differ there."""
    proven: dict[str, int] = field(default_factory=dict)
    """By subject, the matches in which both servers succeeded."""

    def absorb(self, other: "ShadowFindings") -> None:
        self.matched += other.matched
        self.mismatched += other.mismatched
        self.skipped += other.skipped
        for ours, theirs in ((self.mismatches, other.mismatches), (self.noise, other.noise)):
            for each in theirs.values():
                count_mismatch(ours, each)
        for subject, times in other.proven.items():
            self.proven[subject] = self.proven.get(subject, 0) + times


def count_mismatch(table: dict[str, Mismatch], found: Mismatch) -> None:
    if found.key not in table and len(table) >= PLACES:
        found = Mismatch("(others)", "", "", "", found.count, "differs in other places")
    table.setdefault(found.key, replace(found, count=0)).count += found.count


def commonest_first(table: dict[str, Mismatch]) -> list[Mismatch]:
    return sorted(table.values(), key=lambda it: -it.count)
