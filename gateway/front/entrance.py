"""The entrance, which decides who gets in, under which account, and for how long."""

import asyncio
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from gateway.background import BackgroundTasks, is_set_within
from gateway.front.auth.discovery import Discovery, open_discovery
from gateway.front.auth.documents import RESOURCE_METADATA
from gateway.front.auth.gate import Gate
from gateway.front.auth.sites import Sites
from gateway.front.auth.task_ids import TaskKeys
from gateway.front.http import Refusal
from gateway.quota import Account, Budget, RateLimit
from gateway.settings.models import CannotRun, Http, Settings, naming_mount, read_secret
from gateway.upstream.seam import Caller

EndStream = Callable[[], object]

REMEMBERED_ACCOUNTS = 4096


class ProtectedResource(NamedTuple):
    """One mount as OAuth sees it (RFC 9728): who gets in, and where the others can get a token."""

    gate: Gate
    discovery: Discovery

    def add_challenge(self, refusal: web.Response, base_url: str, path: str) -> None:
        """Make a refusal's `WWW-Authenticate` lead to the metadata of the resource at `path`."""
        header, url = refusal.headers.get("WWW-Authenticate", "Bearer"), base_url + RESOURCE_METADATA + path
        refusal.headers["WWW-Authenticate"] = self.discovery.challenge(header, url)


class Entrance:
    """The hosts, certificate, keys and gates of one generation. It reads every file, and never changes."""

    def __init__(self, settings: Settings, previous: "Entrance | None" = None) -> None:
        self.settings = settings
        self.sites = Sites(settings)
        self.tls = _load_certificate(settings.http)
        if previous and (self.tls is None) != (previous.tls is None):
            raise CannotRun("Turning TLS on or off (http.tls_cert_file) needs a restart")
        self.made_task_keys: TaskKeys = previous.made_task_keys if previous else TaskKeys()
        """Unlike the rest, these outlast a reload."""
        secret = read_secret(settings.auth.task_key_env)
        self.task_keys = TaskKeys(secret.encode()) if secret else self.made_task_keys
        self.resources = {name: _protect(name, each) for name, each in settings.mounts().items()}
        """Each mount's gate and OAuth discovery, by the mount's name."""


def _protect(mount: str, settings: Settings) -> ProtectedResource:
    with naming_mount(mount):
        gate = Gate(settings, mount)
        return ProtectedResource(gate, open_discovery(settings, gate.verifier))


CurrentEntrance = Callable[[], Entrance]
"""Gives the entrance that is in force. Ask it anew each time, since a reload replaces the entrance."""


def fixed_entrance(settings: Settings) -> CurrentEntrance:
    """A `CurrentEntrance` for a server that never reloads."""
    entrance = Entrance(settings)
    return lambda: entrance


def _load_certificate(http: Http) -> ssl.SSLContext | None:
    """None if the settings ask for plain HTTP."""
    if http.tls_cert_file is None:
        if http.tls_key_file is not None:
            raise CannotRun("http.tls_key_file needs http.tls_cert_file")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password, OpenSSL would wait on the terminal for that of an encrypted key.
        context.load_cert_chain(http.tls_cert_file, http.tls_key_file, password="")
    except OSError as problem:
        raise CannotRun(
            f"Cannot use http.tls_cert_file ({http.tls_cert_file}) with http.tls_key_file "
            f"({http.tls_key_file or 'not set'}): {problem}. "
            "They must be a PEM certificate chain and its unencrypted key."
        ) from None
    return context


def renewing_tls(entrance: CurrentEntrance) -> ssl.SSLContext | None:
    """A context for a listener, whose new connections get the certificate that is in force."""

    def switch(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if newest := entrance().tls:
            connection.context = newest

    if first := entrance().tls:
        first.sni_callback = switch
    return first


class Accounts:
    """Gives each caller its account with this process's budget. Accounts outlast a reload."""

    def __init__(self, entrance: CurrentEntrance, is_proved: Callable[[Caller], bool]) -> None:
        self._entrance = entrance
        self._is_proved = is_proved
        self.budget = budget = Budget(self._bytes)
        rate = RateLimit()
        self._named = lru_cache(REMEMBERED_ACCOUNTS)(lambda name: Account(name, budget, rate))

    def attach(self, caller: Caller, peer: str | None) -> Caller:
        """The caller with its account. Anyone can invent a token, so an unproved one goes by address."""
        if caller.principal is not None:
            name = f"principal:{caller.principal}"
        elif caller.credential and self._is_proved(caller):
            name = caller.credential
        else:
            name = self._entrance().sites.client_address(caller.headers, peer)
        return replace(caller, account=self._named(name))

    def _bytes(self) -> int:
        """The budget's size. One message must always fit, and it is held twice: as read, and as written."""
        limits = self._entrance().settings.limits
        return max(limits.buffer_bytes, 2 * limits.message_bytes)


class Admissions:
    """A stream is admitted once, but must not outlast its token or the settings that let it in.

    So its caller is checked again every `http.keep_alive_seconds`, and after a reload.
    """

    def __init__(self, entrance: CurrentEntrance) -> None:
        self._entrance = entrance
        self._streams: dict[EndStream, Callable[[], Caller]] = {}
        self._reloaded = asyncio.Event()
        self._checking = BackgroundTasks()

    @contextmanager
    def watching(self, caller: Callable[[], Caller], end: EndStream) -> Iterator[None]:
        """Within the block, `end` is called once if the gate stops admitting `caller()`."""
        if not self._checking:
            self._checking.spawn(self._keep_checking())
        self._streams[end] = caller
        try:
            yield
        finally:
            self._streams.pop(end, None)

    def check_now(self) -> None:
        self._reloaded.set()

    async def check(self, caller: Caller) -> None:
        """Raises `Refusal` unless the gate would admit the caller again, as the same principal."""
        resource = self._entrance().resources.get(caller.mount)
        if resource is None or (await resource.gate.identify(caller.headers)).principal != caller.principal:
            raise Refusal(401, "The settings that admitted this caller have changed", remedy="token")

    async def close(self) -> None:
        await self._checking.close()

    async def _keep_checking(self) -> None:
        while True:
            await is_set_within(self._reloaded, self._entrance().settings.http.keep_alive_seconds)
            self._reloaded.clear()
            for end, caller in list(self._streams.items()):
                try:
                    await self.check(caller())
                except Refusal as refusal:
                    # 503 means that the issuer is out of reach, which says nothing of the token.
                    if refusal.status != 503 and end in self._streams:
                        del self._streams[end]
                        end()
                await asyncio.sleep(0)  # Checking many signatures must not hold up calls.
