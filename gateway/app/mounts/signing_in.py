"""Which upstreams each command reaches with a sign-in. `serve` needs `login = true`; the others do not."""

import logging

from gateway.login.sign_in import SignIn, sign_in_for
from gateway.settings.models import UpstreamSettings
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")


def sign_in_of(upstream: UpstreamSettings) -> SignIn | None:
    """A token that the settings give wins over a sign-in."""
    is_wanted = upstream.login and upstream.url and not upstream.has_token
    return sign_in_for(upstream) if is_wanted else None


def for_one_person(upstream: UpstreamSettings, has_token: bool) -> UpstreamSettings:
    """The upstream of a command that one person runs. `has_token`: a flag has given one."""
    may_sign_in = upstream.login is not False and upstream.identity != "caller"
    return upstream.model_copy(update={"login": may_sign_in and not has_token})


def for_check(upstream: UpstreamSettings, caller: Caller) -> UpstreamSettings:
    """Without a stored sign-in, `check` shows the server as `serve` would find it."""
    personal = for_one_person(upstream, caller.authorization is not None)
    sign_in = sign_in_of(personal)
    return personal if sign_in and sign_in.authorization else upstream


def announce_shared(name: str, sign_in: SignIn) -> None:
    """At the start of `serve`, and at each reload, which takes up a sign-in made since."""
    log.warning("Upstream %s has login = true, so every caller acts as the account that signed in", name)
    if sign_in.reread() is None:
        log.warning("Upstream %s has no sign-in yet: see eragate login --help", name)


async def stored_authorization(url: str) -> str | None:
    """The `Authorization` header of the sign-in to a URL, if there is one."""
    return await sign_in_for(UpstreamSettings(url=url)).lasting_authorization()
