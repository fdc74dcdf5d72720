"""Who can reach the gateway: under which names, from which web pages, and whether it is private."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

from yarl import URL

from gateway.front.http import Refusal
from gateway.settings.models import CannotRun, Settings, UpstreamSettings, naming_mount

MCP_PATH = "/mcp"
SSE_PATH = "/sse"
REMEMBERED_VERDICTS = 256
MOST_HOPS = 16

_AUTHORITY = re.compile(r"(?P<name>[a-z0-9_.*-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}|\*))?")
_PROXY_KEYS = ("public_url", "trusted_proxies", "allowed_hosts")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def mount_path(mount: str) -> str:
    """What comes before `/mcp` and `/sse` in a mount's URLs."""
    return f"/{mount}" if mount else ""


def is_loopback(name: str) -> bool:
    address = _as_address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def public_base(settings: Settings) -> str | None:
    """The gateway's root URL from `http.public_url`, without the `/mcp` that people often paste with it."""
    if settings.http.public_url is None:
        return None
    url = URL(settings.http.public_url)
    return str(url.origin()) + url.raw_path.rstrip("/").removesuffix(MCP_PATH)


class Sites:
    """Checks `Host` and `Origin`, and works out the URL at which a client sees the gateway."""

    def __init__(self, settings: Settings) -> None:
        http = settings.http
        self._public = public_base(settings)
        self._scheme = "https" if http.tls_cert_file else "http"
        hosts, origins = [*http.allowed_hosts], [*http.allowed_origins]
        listeners = [settings.listen, settings.admin]
        hosts += [each.host for each in listeners if each and not _as_address(each.host)]
        if self._public:
            hosts.append(URL(self._public).host_subcomponent or "")
            origins.append(self._public)
        self._hosts = _any_of(map(_host_pattern, hosts))
        self._origins = _any_of(map(_origin_pattern, origins))
        try:
            self._proxies = [ip_network(entry.strip(), strict=False) for entry in http.trusted_proxies]
        except ValueError as problem:
            raise CannotRun(f"http.trusted_proxies: {problem}") from None
        # lru_cache keeps no exceptions, so refused values cannot crowd out the good ones.
        self._check_host = lru_cache(REMEMBERED_VERDICTS)(self._judge_host)
        self.check_origin = lru_cache(REMEMBERED_VERDICTS)(self._judge_origin)
        self.trusts = lru_cache(REMEMBERED_VERDICTS)(self._judge_peer)

    def host(self, headers: Mapping[str, str], peer: str | None) -> str:
        """The host that the client asked for. Raises `Refusal` unless it is allowed."""
        forwarded = self._proxies and self._forwarded("X-Forwarded-Host", headers, peer)
        return self._check_host(forwarded or headers.get("Host") or "localhost")

    def base_url(self, headers: Mapping[str, str], peer: str | None) -> str:
        """The gateway's root as this client sees it."""
        if self._public:
            return self._public
        scheme = self._forwarded("X-Forwarded-Proto", headers, peer).lower()
        return f"{scheme if scheme in _DEFAULT_PORTS else self._scheme}://{self.host(headers, peer)}"

    def client_address(self, headers: Mapping[str, str], peer: str | None) -> str:
        """The nearest hop that is no trusted proxy. What lies beyond that is the client's own claim."""
        if self._proxies and self.trusts(peer):
            lines = [value for name, value in headers.items() if name.lower() == "x-forwarded-for"]
            for hop in reversed(",".join(lines).rsplit(",", MOST_HOPS)[-MOST_HOPS:]):
                if (address := _as_address(_without_port(hop.strip()))) is None:
                    break
                if not self.trusts(peer := str(address)):
                    break
        return _subscriber(peer)

    def _forwarded(self, name: str, headers: Mapping[str, str], peer: str | None) -> str:
        return headers.get(name, "").partition(",")[0].strip() if self.trusts(peer) else ""

    def _judge_peer(self, peer: str | None) -> bool:
        address = _as_address(peer or "")
        return address is not None and any(address in network for network in self._proxies)

    def _judge_host(self, host: str) -> str:
        authority = host.strip().lower()
        if "*" not in authority and (match := _AUTHORITY.fullmatch(authority)):
            name = match["name"].removesuffix(".")
            # DNS rebinding needs a name, so every literal address is safe.
            if (
                _as_address(name)
                or is_loopback(name)
                or self._hosts.fullmatch(f"{name}:{match['port'] or ''}")
            ):
                return authority
        raise Refusal(403, f"Host {host[:100]!a} is not allowed: add it to http.allowed_hosts", remedy="host")

    def _judge_origin(self, origin: str) -> None:
        scheme, authority = _split_origin(origin)
        match = _AUTHORITY.fullmatch(authority)
        if match and scheme in _DEFAULT_PORTS and is_loopback(match["name"]):
            return
        if not (origin.isascii() and self._origins.fullmatch(f"{scheme}://{authority}")):
            raise Refusal(
                403,
                f"Origin {origin[:100]!a} is not allowed: add it to http.allowed_origins",
                remedy="origin",
            )


def _as_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _without_port(hop: str) -> str:
    """A hop's address alone. Azure's gateways write `203.0.113.7:50123`."""
    return hop.rpartition(":")[0] if hop.count(":") == 1 or "]:" in hop else hop


@lru_cache(REMEMBERED_VERDICTS)
def _subscriber(peer: str | None) -> str:
    """The address that a peer is counted under. For IPv6 it is the /64, all of which one subscriber has."""
    address = _as_address(peer or "")
    return str(IPv6Network((int(address), 64), strict=False) if isinstance(address, IPv6Address) else address)


def _split_origin(url: str) -> tuple[str, str]:
    """The scheme, empty if there is none, and the authority without a default port."""
    scheme, _, rest = url.strip().lower().rpartition("://")
    return scheme, rest.partition("/")[0].removesuffix(f":{_DEFAULT_PORTS.get(scheme)}")


def _host_pattern(entry: str) -> str:
    match = _AUTHORITY.fullmatch(_split_origin(entry)[1])
    if not match:
        raise CannotRun(
            f"http.allowed_hosts: {entry!r} is not a host, such as mcp.example.com or *.example.com"
        )
    # Clients leave out the default ports.
    port = "*" if match["port"] in (None, *_DEFAULT_PORTS.values()) else match["port"]
    return f"{match['name'].removesuffix('.')}:{port}"


def _origin_pattern(entry: str) -> str:
    scheme, authority = _split_origin(entry)
    if not scheme and authority not in ("*", "null"):
        raise CannotRun(f"http.allowed_origins: {entry!r} needs a scheme, as in https://app.example.com")
    return "*" if entry.strip() == "*" else f"{scheme}://{authority}"


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in patterns))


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
                        'or "jwt", in a file for --config: see docs/security.md. '
                        "If anyone may, set auth.allow_anyone = true (--allow-anyone)"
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
