"""Reaching an upstream that has `login = true` with the sign-in of `eragate login`."""

import logging

from gateway.login.sign_in import SignIn, sign_in_for
from gateway.settings.models import UpstreamSettings
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")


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
