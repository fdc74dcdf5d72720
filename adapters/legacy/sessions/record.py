"""LEGACY: a session's id and record: what `initialize` settled, and the little that changes afterwards.

Within the gateway and its store an id also names its mount, so that no other mount finds it.
"""

import secrets
from typing import Literal, NamedTuple, Self

from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.legacy.reshape.roots import Root
from gateway.telemetry.report import Client

FORMAT: Literal[1] = 1


RELAYED = "@"
"""In a stored side, it stands between a legacy upstream's name and the place."""

_ID_BYTES = 24
_ID_LENGTH = 32


class Side(NamedTuple):
    """The upstream that serves a session."""

    upstream: str
    place: str = ""
    """Where a relayed session lives: a digest of its server's URL, or an id within one process."""

    @property
    def is_relayed(self) -> bool:
        return bool(self.place)

    def __str__(self) -> str:
        return self.upstream + RELAYED + self.place if self.place else self.upstream


def read_side(stored: str) -> Side:
    return Side(*stored.split(RELAYED, 1))


class SessionRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A session as it is stored. It holds no token."""

    format: Literal[1]
    backend: str
    """Its `side`, as text."""
    owner: str
    client: Client
    client_info: Raw
    capabilities: Raw = Raw(b"{}")
    """The client's capabilities, as the server is told them."""
    list_changes: tuple[str, ...] = ()
    log_level: str | None = None
    subscriptions: tuple[str, ...] = ()
    announces_roots: bool = False
    roots: tuple[Root, ...] | None = None
    roots_epoch: int = 0
    """Counts the changes of roots, so that a list that predates one is not remembered."""
    stream: str | None = None
    """Which of the client's own streams gets unsolicited messages."""
    had_stream: bool = False
    upstream_session: str | None = None
    """The id that a legacy server gave to a relayed session, or that of its pipe if it is held."""
    cookies: tuple[tuple[str, str], ...] = ()
    """What that server, or a balancer in front of it, has set for this session."""
    mount: str = ""
    subject: str = ""
    """The owner's `subject_of`, which a caller with another token must match."""
    is_on_legacy_side: bool = False
    """Its calls go to the legacy side unless something routes them, though it is not relayed whole."""
    upstream_side: str = ""
    """In a session whose calls are routed, the `Side` of `upstream_session`, once a call has opened that."""
    upstream_version: str = ""
    """The version that this side's server chose."""

    @property
    def side(self) -> Side:
        return read_side(self.backend)

    def without_roots(self) -> Self:
        return replace(self, roots=None, roots_epoch=self.roots_epoch + 1)


def new_id() -> str:
    return secrets.token_urlsafe(_ID_BYTES)


def is_id(text: str) -> bool:
    return len(text) == _ID_LENGTH and text.isascii() and text.replace("-", "").replace("_", "").isalnum()


def scoped_id(mount: str, public: str) -> str:
    """The gateway's id for what a client of that mount calls `public`."""
    if "/" in public:
        return ""  # No id of ours has a slash, and one must not pass for another mount's.
    return f"{mount}/{public}" if mount else public


def public_id(scoped: str) -> str:
    return scoped.rpartition("/")[2]
