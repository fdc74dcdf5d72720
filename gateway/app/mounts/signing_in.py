"""Reaching an upstream that has `login = true` with the sign-in of `eragate login`."""

import logging

from gateway.login.sign_in import SignIn, sign_in_for
from gateway.settings.models import UpstreamSettings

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
