"""Who is calling (authentication), what they may use (authorization), and what lies inside it."""

import hmac
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

import msgspec

from gateway.upstream.seam import Caller, Challenge

LOCAL = "local"
LOCAL_WORKSPACE = "file:///work/notes"
STATE_SECONDS = 600
"""How long a signed `requestState` or set-up link lasts."""

_FILE_URI = re.compile(r"file:(?://(?:localhost)?|(?!//))(/[^?#]*)", re.IGNORECASE)
# Another reader of the URI might take these characters for separators, or for its end.
_AMBIGUOUS = re.compile(r"%2f|%5c|%00|[\\\x00-\x1f]", re.IGNORECASE)


def normalise(uri: str) -> str | None:
    """One spelling, ending in a slash, for each local file URI. None for anything else."""
    match = _FILE_URI.fullmatch(uri)
    if not match or _AMBIGUOUS.search(uri):
        return None
    path = posixpath.normpath("/" + unquote(match[1], errors="surrogateescape").lstrip("/"))
    return f"file://{quote(path.rstrip('/'), errors='surrogateescape')}/"


def contains(folder: str, uri: str) -> bool:
    """Whether `uri` is in a normalised folder. The final slash keeps notes-evil out of notes."""
    return (normalise(uri) or "").startswith(folder)


@dataclass(frozen=True)
class Principal:
    """An authenticated caller, with the workspaces that they may use."""

    name: str
    workspaces: tuple[str, ...]
    """Folder URIs, as `normalise` spells them."""

    def may_use(self, uri: str) -> bool:
        return any(contains(workspace, uri) for workspace in self.workspaces)


class AccessPolicy:
    """Tells which principal is calling, and gives each their workspaces."""

    def __init__(self, tokens: Mapping[str, str], workspaces: Mapping[str, Iterable[str]]) -> None:
        """`tokens` and `workspaces` are keyed by the principal's name."""
        if len(set(tokens.values())) < len(tokens):
            raise ValueError("notes.tokens_env: two principals have the same token")
        self.tokens = tokens
        self._workspaces = {name: tuple(map(_workspace, uris)) for name, uris in workspaces.items()}
        if not tokens and not workspaces:
            self._workspaces[LOCAL] = (_workspace(LOCAL_WORKSPACE),)

    def identify(self, caller: Caller) -> Principal:
        name = caller.principal
        if name not in self._workspaces and name not in self.tokens:
            scheme, _, token = (caller.authorization or "").partition(" ")
            name = self.owner_of(token if scheme.lower() == "bearer" else "")
        if name is None:
            header = 'Bearer realm="notes"' + (', error="invalid_token"' if caller.authorization else "")
            raise Challenge(401, header, "The notes handler needs a bearer token from notes.tokens_env")
        return Principal(name, self._workspaces.get(name, ()))

    def owner_of(self, token: str) -> str | None:
        if not self.tokens:
            return LOCAL
        return next(
            (name for name, known in self.tokens.items() if secrets_match(token.strip(), known)), None
        )

    def can_sign_in(self, name: str) -> bool:
        """Whether a person in a browser can prove to be this principal."""
        return name in self.tokens if self.tokens else name == LOCAL


def sign(key: bytes, *parts: str) -> str:
    """An HMAC of the parts. The first names the purpose, so that no signature can pass for another kind."""
    return hmac.new(key, msgspec.json.encode(parts), "sha256").hexdigest()


def secrets_match(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _workspace(uri: str) -> str:
    if folder := normalise(uri):
        return folder
    raise ValueError(f"notes.workspaces: {uri!r} is not a local file URI, such as {LOCAL_WORKSPACE}")
