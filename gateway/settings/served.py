"""Reading the settings of `serve` and `check`, with the servers of a client's own file among them."""

import logging
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from gateway.settings.loading import Table, describe_mistakes, load_settings
from gateway.settings.models import CannotRun, MountSettings, Settings, ToolFilter, UpstreamSettings
from gateway.settings.secrets import SECRETS

log = logging.getLogger("eragate")


class Served(NamedTuple):
    """Settings whose `servers` are complete, and what became of the entries of `servers_file`."""

    settings: Settings
    warnings: list[str]
    skipped: dict[str, str]
    failed: dict[str, str]

    def check_follows(self, running: "Served") -> None:
        """Refuse a reload with a newly broken entry of `servers_file`, whose server may be in use."""
        for name in self.failed.keys() - running.failed.keys():
            raise CannotRun(f"server {name!r} in servers_file: {self.failed[name]}")

    def log(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)
        for name, reason in self.skipped.items():
            log.info("Server %r is skipped: %s", name, reason)
        for name, reason in self.failed.items():
            log.error("Server %r is not served: %s", name, reason)


def read_served(model: type[Settings], config: Path | None, flags: Table, lift: bool = False) -> Served:
    """The settings, with the entries of `servers_file` among their `servers`.

    `[servers.NAME]` adds its keys to the file's entry of that name, or replaces it with a server.
    `lift` sets that key on every upstream.
    """
    settings = load_settings(model, config, flags)
    served, listed, variables = Served(settings, [], {}, {}), {}, {}
    if settings.servers_file:
        from gateway.settings.servers_file import read_servers_file

        file = read_servers_file(
            settings.servers_file, [settings.listen, *filter(None, [settings.http.public_url])]
        )
        served, listed = Served(settings, file.warnings, file.skipped, file.failed), file.servers
        variables = file.variables
    servers = {}
    for name in {**listed, **settings.servers}:
        own = settings.servers.get(name)
        if own and own.names_server:
            servers[name] = own
        elif name in listed:
            try:
                servers[name] = _mount_of(model.mount_model, listed[name], variables[name], own)
            except ValidationError as invalid:
                served.failed[name] = describe_mistakes(model.mount_model, invalid)
        elif served.skipped or served.failed:
            served.warnings.append(
                f"servers.{name} is unused: servers_file has no usable server of that name."
            )
        else:
            raise CannotRun(f"servers.{name}: give url, command or upstreams")
    upstreams = settings.upstreams
    if lift:
        upstreams = _lifted(upstreams)
        servers = {
            name: mount.model_copy(update={"lift": True, "upstreams": _lifted(mount.upstreams)})
            for name, mount in servers.items()
        }
    return served._replace(settings=settings.model_copy(update={"servers": servers, "upstreams": upstreams}))


def _mount_of(
    model: type[MountSettings], entry: Table, variables: set[str], own: MountSettings | None
) -> MountSettings:
    keys = entry | (own.model_dump(exclude_unset=True) if own else {})
    if "command" in keys and (returned := SECRETS.returned(variables)):
        keys["env"] = returned | keys.get("env", {})
    mount = model.model_validate(keys)
    if own and "tools" in entry:
        tools = own.tools.within(ToolFilter.model_validate(entry["tools"]))
        return mount.model_copy(update={"tools": tools})
    return mount


def _lifted(upstreams: dict[str, UpstreamSettings]) -> dict[str, UpstreamSettings]:
    return {name: each.model_copy(update={"lift": True}) for name, each in upstreams.items()}
