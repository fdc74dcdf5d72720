"""`stdio`, `check` and `compare` are run by one person, so they use that person's sign-in unasked."""

from gateway.app.mounts.signing_in import sign_in_of
from gateway.login.sign_in import sign_in_for
from gateway.settings.models import UpstreamSettings
from gateway.upstream.seam import Caller


def for_one_person(upstream: UpstreamSettings, has_token: bool) -> UpstreamSettings:
    """The upstream of a command that one person runs. `has_token`: a flag has given one."""
    may_sign_in = upstream.login is not False and upstream.identity != "caller"
    return upstream.model_copy(update={"login": may_sign_in and not has_token})


def for_check(upstream: UpstreamSettings, caller: Caller) -> UpstreamSettings:
    """Without a stored sign-in, `check` shows the server as `serve` would find it."""
    personal = for_one_person(upstream, caller.authorization is not None)
    sign_in = sign_in_of(personal)
    return personal if sign_in and sign_in.authorization else upstream


async def stored_authorization(url: str) -> str | None:
    """The `Authorization` header of the sign-in to a URL, if there is one."""
    return await sign_in_for(UpstreamSettings(url=url)).lasting_authorization()
