"""Every change to a sign-in's record, each made whole under the record's lock.

The methods block, and run in a thread. So no cancellation comes between a token's rotation and its saving,
and a process that is asked to stop finishes them first.
"""

import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from yarl import URL

from gateway.login.record import Attempt, Json, RecordFile, SignInFailed, SignInRecord
from gateway.settings.extras import missing_extra
from gateway.settings.models import OAuthSettings, UpstreamSettings

if TYPE_CHECKING:
    from gateway.login.oauth import OAuthClient

ATTEMPT_SECONDS = 600


class SignInKeeper:
    """Changes the record of one upstream's sign-in. Each method may raise `SignInFailed`."""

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
