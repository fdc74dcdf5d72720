"""The file that holds one server's sign-in. docs/login.md describes its format."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct
from platformdirs import user_state_path
from yarl import URL

from gateway.settings.models import CannotRun

FORMAT = 1
LOCK_SECONDS = 60

Json = dict[str, Any]


class SignInFailed(CannotRun):
    """No token could be had. The message is fit for a client: it holds no secret."""


class RenewalRefused(SignInFailed):
    """The issuer gives no new token, without saying that the sign-in has ended. A new one may help."""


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
        """Replace the record, within `locked`. A kill at any moment leaves the old record or the new one."""
        import tenacity

        self._draft.unlink(missing_ok=True)
        with open(self._draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as draft:
            draft.write(msgspec.json.encode(record))
            draft.flush()
            os.fsync(draft.fileno())
        # Windows replaces no file while another process is reading it.
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PermissionError),
            wait=tenacity.wait_fixed(0.02),
            stop=tenacity.stop_after_delay(2),
            reraise=True,
        )(os.replace, self._draft, self.path)

    def remove(self) -> None:
        """Remove the record, within `locked`. The lock file stays, since others may be waiting on it."""
        self._draft.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)
