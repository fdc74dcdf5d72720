"""Whether only one person can reach a gateway, and what it may not do if others can."""

from collections.abc import Mapping

from gateway.front.auth.sites import is_loopback
from gateway.settings.models import CannotRun, Settings, UpstreamSettings, naming_mount

_PROXY_KEYS = ("public_url", "trusted_proxies", "allowed_hosts")


def is_private(settings: Settings) -> bool:
    """Whether anonymous callers may be taken for one person, unless a request `is_proxied`."""
    return (
        _way_in_for_others(settings) is None
        and (settings.admin is None or is_loopback(settings.admin.host))
        and settings.workers == 1
        and "://" not in (settings.store or "")
        and settings.auth.mode == "forward"
    )


def is_proxied(headers: Mapping[str, str]) -> bool:
    return any(name.lower().startswith(("forwarded", "x-forwarded-")) for name in headers)


def refuse_lending(settings: Settings) -> None:
    """Raise `CannotRun` if strangers could act with what only the gateway has."""
    way_in = _way_in_for_others(settings)
    if way_in is None or settings.auth.mode != "forward" or settings.auth.allow_anyone:
        return
    for mount, mounted in settings.mounts().items():
        for name, upstream in mounted.upstreams.items():
            if lent := _lent_by(upstream):
                with naming_mount(mount):
                    raise CannotRun(
                        f"Others can reach this gateway ({way_in}) and nobody checks who they are, so anyone "
                        f'could use upstream {name} {lent}. Check callers in [auth], with mode = "tokens" '
                        'or "jwt". If anyone may, set auth.allow_anyone = true (--allow-anyone)'
                    )


def _way_in_for_others(settings: Settings) -> str | None:
    for key, address in settings.client_listeners.items():
        if not is_loopback(address.host):
            return f"{key} is {address}"
    return next((f"http.{key} is set" for key in _PROXY_KEYS if getattr(settings.http, key)), None)


def _lent_by(upstream: UpstreamSettings) -> str | None:
    if upstream.command:
        return "as the user who runs its command"
    if upstream.login:
        return "with the gateway's sign-in"
    if upstream.identity != "caller" and upstream.has_token:
        return "with the gateway's token"
    if upstream.headers or upstream.headers_env:
        return "with the gateway's headers"
    return "with the query of its URL, which may be a key" if "?" in (upstream.url or "") else None
