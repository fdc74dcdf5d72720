"""The file that holds one server's sign-in, and every change to it. docs/login.md describes its format."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from platformdirs import user_state_path
from yarl import URL

from gateway.login import Json, SignInFailed
from gateway.settings.models import OAuthSettings, UpstreamSettings, missing_extra
from gateway.settings.secrets import replace_privately

FORMAT = 1
LOCK_SECONDS = 60

if TYPE_CHECKING:
    from gateway.login.oauth import OAuthClient

ATTEMPT_SECONDS = 600


class Attempt(Struct):
    """A visit to the authorization server's page that has yet to come back."""

    oauth: Json
    """The `oauth` settings that it was begun with."""
    request: Json
    """The SDK's `PendingAuthorization`, which has the PKCE verifier."""
    expires_at: float

    @property
    def link(self) -> str:
        return str(self.request["url"])

    @property
    def redirect_url(self) -> URL:
        return URL(self.request["redirect_uri"])


class SignInRecord(Struct):
    """All that is kept of one server's sign-in."""

    format: int = FORMAT
    oauth: Json = {}
    """The `oauth` settings that the tokens were obtained with."""
    tokens: Json | None = None
    """The SDK's `Tokens`, which name their issuer and their client."""
    has_ended: bool = False
    """The issuer has answered a refresh with `invalid_grant`. The tokens' scopes and issuer still count."""
    attempt: Attempt | None = None
    failure: str | None = None
    """Why the last attempt failed."""

    @property
    def authorization(self) -> str | None:
        return f"Bearer {self.tokens['access_token']}" if self.tokens and not self.has_ended else None

    def expires_within(self, seconds: float) -> bool:
        """Whether the token has less than `seconds` left, and less than half of its lifetime."""
        if not (self.authorization and self.tokens and (end := self.tokens.get("expires_at"))):
            return False
        return bool(end - time.time() < min(seconds, (end - self.tokens.get("issued_at", 0)) / 2))

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempt if self.attempt and time.time() < self.attempt.expires_at else None


class _AnyFormat(Struct):
    format: int


class RecordFile:
    """Reads a record at any time, and replaces it whole under a lock that all processes respect."""

    def __init__(self, url: str) -> None:
        address = URL(url)
        name = f"{address.origin()}{address.raw_path.rstrip('/')}?{address.raw_query_string}"
        folder = user_state_path("eragate", appauthor=False) / "sign-ins"
        self.path = folder / f"{sha256(name.encode()).hexdigest()[:32]}.json"
        self._draft = self.path.with_suffix(".new")

    def read(self) -> SignInRecord:
        try:
            content = self.path.read_bytes()
            if (found := msgspec.json.decode(content, type=_AnyFormat).format) != FORMAT:
                raise SignInFailed(f"{self.path} has format {found}, which needs a newer eragate")
            record = msgspec.json.decode(content, type=SignInRecord)
            _ = record.attempt and (record.attempt.link, record.attempt.redirect_url)
            record.expires_within(0)
        except (FileNotFoundError, NotADirectoryError):
            return SignInRecord()
        except OSError as problem:
            raise SignInFailed(f"Cannot read {self.path}: {problem.strerror}") from None
        except (msgspec.DecodeError, KeyError, TypeError, ValueError):
            raise SignInFailed(f"{self.path} is damaged; eragate logout removes it") from None
        return record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the record's lock, and block until it is free. The system frees that of a killed process."""
        from filelock import FileLock, Timeout

        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_SECONDS, mode=0o600):
                yield
        except Timeout:
            raise SignInFailed(f"Another process has kept {self.path} locked for {LOCK_SECONDS} s") from None
        except OSError as problem:
            raise SignInFailed(f"Cannot keep a sign-in in {self.path.parent}: {problem.strerror}") from None

    def write(self, record: SignInRecord) -> None:
        """Replace the record, within `locked`."""
        replace_privately(self.path, self._draft, msgspec.json.encode(record))

    def remove(self) -> None:
        """Remove the record, within `locked`. The lock file stays, since others may be waiting on it."""
        self._draft.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


class SignInKeeper:
    """Changes the record of one upstream's sign-in, under its lock. Each method may raise `SignInFailed`.

    The methods block, and run in a thread. So no cancellation comes between a token's rotation and its
    saving, and a process that is asked to stop finishes them first.
    """

    def __init__(self, upstream: UpstreamSettings) -> None:
        assert upstream.url
        self.url = upstream.url
        self.file = RecordFile(upstream.url)
        self._stated = upstream.oauth.model_dump(mode="json", exclude_defaults=True)
        self._upstream = upstream

    def read(self) -> SignInRecord:
        """The record, without its tokens if the settings now name another OAuth client."""
        record = self.file.read()
        if self._stated.get("client_id") not in (None, record.oauth.get("client_id")):
            record.tokens = None
        return record

    def is_machine(self, record: SignInRecord) -> bool:
        return bool(self._oauth(record).get("client_credentials"))

    def can_refresh(self, record: SignInRecord) -> bool:
        """Whether a new token can be had without a person."""
        has_token = record.authorization and record.tokens and record.tokens.get("refresh_token")
        return bool(has_token) or self.is_machine(record)

    def refresh(self, refused: str | None, challenge: str | None) -> None:
        """Replace the `refused` authorization, unless another process has done so meanwhile."""
        with self.file.locked():
            record = self.read()
            if record.authorization not in (None, refused) or not self.can_refresh(record):
                return
            if self.is_machine(record):
                oauth = self._oauth(record)
                tokens = self._client(oauth).machine_tokens(self._tokens_of_same_client(record), challenge)
                record = SignInRecord(oauth=oauth, tokens=tokens)
            elif refreshed := self._client(record.oauth | self._stated).refresh(record.tokens or {}):
                record.tokens = refreshed
            else:
                record.has_ended = True
            self.file.write(record)

    def begin(self, refused: str | None, challenge: str | None, replaces: bool) -> socket.socket | bool:
        """Begin an attempt, and give the socket that its browser will come back to.

        False: another process has begun one, or finished it. True: another process has the socket.
        With `replaces`, a new attempt takes the place of any other.
        """
        with self.file.locked():
            record = self.read()
            if not replaces and (record.open_attempt or record.authorization not in (None, refused)):
                return False
            oauth = self._oauth(record)
            client = self._client(oauth)
            address = URL(oauth.get("redirect_url", "http://127.0.0.1:0"))
            listener = listen_at(address)
            if not (listener or (record.attempt and record.attempt.redirect_url == address)):
                raise SignInFailed(f"Cannot listen at {address}: another program has its port")
            try:
                port = listener.getsockname()[1] if listener else 0
                request = client.begin(self._tokens_of_same_client(record), challenge, port)
                record = self.file.read()
                record.attempt, record.failure = Attempt(oauth, request, time.time() + ATTEMPT_SECONDS), None
                self.file.write(record)
            except BaseException:
                if listener:
                    listener.close()
                raise
        return listener or True

    def finish(self, callback_url: str, state: str) -> None:
        """End the open attempt with the address that the browser came back to, if it is that attempt's."""
        with self.file.locked():
            record = self.file.read()
            if (attempt := record.open_attempt) is None or attempt.request["state"] != state:
                raise SignInFailed("This address belongs to no sign-in that is still open")
            try:
                tokens = self._client(attempt.oauth).finish(attempt.request, callback_url)
            except SignInFailed as problem:
                record.attempt, record.failure = None, str(problem)
                self.file.write(record)
                raise
            self.file.write(SignInRecord(oauth=attempt.oauth, tokens=tokens))

    def forget(self) -> bool:
        """Remove the record, even a damaged one, and revoke its tokens. Returns whether the issuer did."""
        record = SignInRecord()
        with self.file.locked():
            with suppress(SignInFailed):
                record = self.file.read()
            self.file.remove()
        return record.tokens is not None and self._client(record.oauth).revoke(record.tokens)

    def _oauth(self, record: SignInRecord) -> Json:
        """The OAuth settings to use. If they name no client, the one given to `eragate login` is used."""
        names_client = self._stated.keys() & {"client_id", "client_metadata_url"}
        return self._stated if names_client else record.oauth | self._stated

    def _tokens_of_same_client(self, record: SignInRecord) -> Json | None:
        is_same_client = self._oauth(record).get("client_id") == record.oauth.get("client_id")
        return record.tokens if is_same_client else None

    def _client(self, oauth: Json) -> "OAuthClient":
        try:
            from gateway.login.oauth import OAuthClient
        except ImportError:
            raise SignInFailed(missing_extra("Signing in", "login")) from None
        return OAuthClient(self._upstream, OAuthSettings.model_validate(oauth))


def listen_at(address: URL) -> socket.socket | None:
    """A socket for the browser's return. None if the port is taken, as by another waiting process."""
    is_v6 = address.host == "::1"
    try:
        return socket.create_server(
            ("::1" if is_v6 else "127.0.0.1", address.explicit_port or 0),
            family=socket.AF_INET6 if is_v6 else socket.AF_INET,
        )
    except OSError:
        return None
