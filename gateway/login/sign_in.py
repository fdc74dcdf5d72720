"""A sign-in as a running gateway uses it: the token to send, and what to do when a server refuses it."""

import asyncio
import logging
import re
import shlex
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import TYPE_CHECKING

from gateway.background import BackgroundTasks, until
from gateway.login import RenewalRefused, SignInFailed
from gateway.login.record import SignInKeeper, SignInRecord
from gateway.settings.models import UpstreamSettings
from gateway.upstream.identity import Rejection, Renewal
from gateway.upstream.seam import Caller, NotSent

if TYPE_CHECKING:
    from gateway.login.visit import BrowserVisit

log = logging.getLogger("eragate")

OUTAGE_SECONDS = 2
"""After a refresh has failed, requests get its error for this long before another is tried."""
FRESH_SECONDS = 300
TRAVEL_SECONDS = 5
"""A token with less than this left may expire on its way to the server."""
SIGN_INS = 2
"""The most sign-ins that one request may cause. A second may be for more scopes, or for a new issuer."""

_WANTS_SCOPE = re.compile(r'\berror\s*=\s*"?insufficient_scope\b')
_SCOPES = re.compile(r'(?<![\w-])scope\s*=\s*(?:"([^"]*)"|([^\s,]+))')

_Scopes = frozenset[str]
"""What an attempt is for: the scopes that the tokens lack, or none if there are no good tokens."""


class SignIn:
    """The sign-in to one server, shared by all of a process's connections to it."""

    def __init__(self, upstream: UpstreamSettings) -> None:
        self.authorization: str | None = None
        self._record = SignInRecord()
        self.needs_person = not upstream.oauth.client_credentials
        self._keeper = SignInKeeper(upstream)
        self._refreshing: asyncio.Task[SignInFailed | None] | None = None
        self._outage = float("-inf"), SignInFailed("")
        """When a refresh last failed, and why."""
        self._hold_seconds: Callable[[], float] | None = None
        self._visits = BackgroundTasks()
        self._visit: BrowserVisit | None = None
        self._visit_began = 0.0
        self._failure = ""
        self._given_up: dict[_Scopes, str] = {}
        """Why no more tabs are opened for these scopes."""
        self.reread()

    @property
    def is_waiting(self) -> bool:
        """A person is being asked to sign in."""
        return bool(self._visits)

    @asynccontextmanager
    async def attended(self, hold_seconds: Callable[[], float]) -> AsyncIterator[None]:
        """Within this block a person is at hand. Requests wait for the first `hold_seconds` of a sign-in."""
        self._hold_seconds = hold_seconds
        try:
            yield
        finally:
            self._hold_seconds = None
            await self._visits.close()

    def reread(self) -> str | None:
        """Take up what other processes have saved. A file's faults are reported when a token is needed."""
        with suppress(SignInFailed):
            self._read()
        return self.authorization

    async def lasting_authorization(self) -> str | None:
        """The authorization for a command that cannot renew it, refreshed first if it is about to expire."""
        record = self._read()
        if record.expires_within(FRESH_SECONDS) and self._keeper.can_refresh(record):
            await self._refresh(self.authorization, None)
        if self._read().has_ended:
            raise SignInFailed(self._advice("The sign-in has expired or was revoked"))
        return self.authorization

    async def renew_if_expired(self) -> None:
        """Treat an expired token as refused, unsent: not every server answers one with 401."""
        if self._record.expires_within(TRAVEL_SECONDS):
            self.reread()
        if self._record.expires_within(TRAVEL_SECONDS):
            await self.renew(Rejection(401, None, self.authorization, "", None), Renewal())

    async def renew(self, rejection: Rejection, renewal: Renewal) -> str | None:
        """The authorization to send next. None if the rejection is not about the token."""
        wants_scope = _WANTS_SCOPE.search(rejection.challenge or "")
        if rejection.status != 401 and not wants_scope:
            return None
        try:
            record = self._read()
            is_current = self.authorization in (None, rejection.sent)
            if is_current and not (wants_scope or renewal.has_refreshed) and self._keeper.can_refresh(record):
                renewal.has_refreshed = True
                try:
                    await self._refresh(rejection.sent, rejection.challenge)
                except RenewalRefused:
                    if self._hold_seconds is None:
                        raise
                record = self._read()
            if self.authorization in (None, rejection.sent):
                lacking = _lacking_scopes(record, rejection) if wants_scope else frozenset()
                if wants_scope and record.authorization and not lacking:
                    return None  # Those scopes were asked for, and not granted.
                await self._ask_person(record, rejection, lacking, renewal)
        except SignInFailed as problem:
            raise NotSent(str(problem), rejection.status, remedy="token", quoted=rejection.quoted) from None
        return self.authorization

    def progress(self) -> str:
        """Where the sign-in stands, for the client."""
        if not self.is_waiting:
            return self._advice(self._failure or "The server wants a sign-in")
        if self._visit is None or self._visit.link is None:
            return "The server wants a sign-in, whose page is about to open in the browser. Try again shortly"
        return f"The server wants a sign-in. Finish it in the browser at {self._visit.link} and try again"

    def _read(self) -> SignInRecord:
        self._record = self._keeper.read()
        self.authorization = self._record.authorization
        return self._record

    async def _refresh(self, refused: str | None, challenge: str | None) -> None:
        """Refresh the tokens in one thread for all waiting requests. It goes on if they are cancelled."""

        def refresh() -> SignInFailed | None:
            try:
                self._keeper.refresh(refused, challenge)
            except SignInFailed as problem:
                words = f"Cannot renew the sign-in: {problem}"
                if not self._keeper.is_machine(self._record):
                    words = self._advice(f"{words}. If that lasts, sign in again")
                self._outage = time.monotonic(), type(problem)(words)
                return self._outage[1]
            return None

        if self._refreshing and not self._refreshing.done():
            await asyncio.shield(self._refreshing)  # It may be replacing an older token than `refused`.
            if self._read().authorization != refused:
                return
        if time.monotonic() < self._outage[0] + OUTAGE_SECONDS:
            raise copy(self._outage[1])
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(asyncio.to_thread(refresh))
        if failure := await asyncio.shield(self._refreshing):
            raise copy(failure)

    async def _ask_person(
        self, record: SignInRecord, rejection: Rejection, lacking: _Scopes, renewal: Renewal
    ) -> None:
        renewal.sign_ins += 1
        if renewal.sign_ins > SIGN_INS:
            self._given_up[lacking] = "The server refused the token of a new sign-in"
        if self._hold_seconds is None or lacking in self._given_up or self._keeper.is_machine(record):
            reason = self._given_up.get(lacking) or _why_needed(record, lacking)
            raise SignInFailed(self._advice(reason, lacking and lacking | _requested_scopes(record)))
        if not self.is_waiting:
            from gateway.login.visit import BrowserVisit

            self._visit = BrowserVisit(self._keeper, lambda link: log.warning("To sign in, open %s", link))
            self._visit_began, self._failure = asyncio.get_running_loop().time(), ""
            self._visits.spawn(self._run_visit(self._visit, rejection, lacking))
        visit = self._visit
        assert visit
        deadline = self._visit_began + self._hold_seconds()
        await until(lambda: not self.is_waiting or visit.lacks_browser, deadline)
        if self.is_waiting or self._failure:
            raise SignInFailed(self.progress())

    async def _run_visit(self, visit: "BrowserVisit", rejection: Rejection, lacking: _Scopes) -> None:
        try:
            await visit.run(rejection.sent, rejection.challenge)
            self._read()
            log.info("Signed in")
        except SignInFailed as problem:
            self._failure = f"The server wants a sign-in (HTTP {rejection.status}), which failed: {problem}"
            log.warning("%s", self._failure)
            if visit.link:
                self._given_up[lacking] = self._failure

    def _advice(self, reason: str, scopes: _Scopes = frozenset()) -> str:
        address, has_query, _ = self._keeper.url.partition("?")  # A query may hold a secret.
        command = ["eragate", "login", address + ("?..." if has_query else "")]
        return f"{reason}. Run `{shlex.join([*command, *(f'--scope={s}' for s in sorted(scopes))])}`"


_sign_ins: dict[str, SignIn] = {}


def sign_in_for(upstream: UpstreamSettings) -> SignIn:
    """The process's one sign-in for these settings, which outlasts reloads and is shared by mounts."""
    key = upstream.model_dump_json(include={"url", "oauth", "ca_file", "headers", "headers_env"})
    if sign_in := _sign_ins.get(key):
        return sign_in
    return _sign_ins.setdefault(key, SignIn(upstream))


def _requested_scopes(record: SignInRecord) -> _Scopes:
    return frozenset(record.tokens.get("requested_scopes", ()) if record.tokens else ())


def _lacking_scopes(record: SignInRecord, rejection: Rejection) -> _Scopes:
    named = _SCOPES.search(rejection.challenge or "")
    return frozenset((named[1] or named[2] or "").split() if named else ()) - _requested_scopes(record)


def _why_needed(record: SignInRecord, lacking: _Scopes) -> str:
    if lacking:
        return "The server wants more scopes than the sign-in has"
    return "The sign-in has expired or was revoked" if record.tokens else "The server wants a sign-in"


def sign_in_of(upstream: UpstreamSettings) -> SignIn | None:
    """The sign-in that the upstream uses, if any. A token in the settings wins over it."""
    is_wanted = upstream.login and upstream.url and not upstream.has_token
    return sign_in_for(upstream) if is_wanted else None


def announce_shared(name: str, sign_in: SignIn) -> None:
    """Warn that all callers share one sign-in, and read it again, so that a reload takes up a new one."""
    log.warning("Upstream %s has login = true, so every caller acts as the account that signed in", name)
    if sign_in.reread() is None and sign_in.needs_person:
        log.warning("Upstream %s has no sign-in yet: see eragate login --help", name)


def for_one_person(upstream: UpstreamSettings, has_token: bool) -> UpstreamSettings:
    """The upstream of a command that one person runs. `has_token`: a flag has given one."""
    may_sign_in = upstream.login is not False and upstream.identity != "caller"
    return upstream.model_copy(update={"login": may_sign_in and not has_token})


def for_check(upstream: UpstreamSettings, caller: Caller) -> UpstreamSettings:
    """Without a stored sign-in, `check` shows the server as `serve` would find it."""
    personal = for_one_person(upstream, caller.authorization is not None)
    sign_in = sign_in_of(personal)
    return personal if sign_in and sign_in.authorization else upstream


async def stored_authorization(url: str, headers: dict[str, str]) -> str | None:
    """The `Authorization` header of the sign-in to a URL, if there is one."""
    return await sign_in_for(UpstreamSettings(url=url, headers=headers)).lasting_authorization()
