"""The entrance: the part of a generation that decides who gets in. It never changes once built."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.front.auth.discovery import Discovery, open_discovery
from gateway.front.auth.documents import RESOURCE_METADATA
from gateway.front.auth.gate import Gate
from gateway.front.auth.sites import Sites
from gateway.front.auth.task_keys import TaskKeys
from gateway.front.tls import tls_context
from gateway.settings.models import CannotRun, Settings, naming_mount, read_secret


class ProtectedResource(NamedTuple):
    """One mount as OAuth sees it (RFC 9728): who gets in, and where the others can get a token."""

    gate: Gate
    discovery: Discovery

    def challenge(self, header: str | None, base_url: str, path: str) -> str:
        """The `WWW-Authenticate` of a refusal, which leads to the metadata of the resource at `path`.

        A 401 must carry a challenge (RFC 9110, 15.5.2), even if the server's did not.
        """
        return self.discovery.challenge(header or "Bearer", base_url + RESOURCE_METADATA + path)


class Entrance:
    """The hosts, certificate, keys and gates of one set of settings. Building it reads every file."""

    def __init__(self, settings: Settings, previous: "Entrance | None" = None) -> None:
        self.settings = settings
        self.sites = Sites(settings)
        self.tls = tls_context(settings.http)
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
