"""`eragate stdio`: the gateway, for a desktop client that launches its servers."""

import logging
from pathlib import Path
from typing import Any

import click

from gateway.app.adapter import installed
from gateway.app.event_loop import run
from gateway.cli import flags
from gateway.settings.loading import load_settings, upstream_flags
from gateway.telemetry.logs import configure_logging

log = logging.getLogger("eragate")


@click.command("stdio")
@flags.upstream
@flags.era
@click.option("--config", metavar="FILE", type=Path, help="TOML settings.")
@flags.header
@flags.header_env
@flags.trace
@flags.ask
@flags.record
@flags.allow_tool
@flags.deny_tool
@flags.oauth
@flags.server_command
def command(
    upstream: str | None,
    era: str | None,
    config: Path | None,
    header: tuple[str, ...],
    header_env: tuple[str, ...],
    trace: str | None,
    ask: str | None,
    record: str | None,
    allow_tool: tuple[str, ...],
    deny_tool: tuple[str, ...],
    server_command: tuple[str, ...],
    **oauth: Any,
) -> None:
    """Serve one legacy client on standard input and output."""
    settings = load_settings(
        installed().settings,
        config,
        {"ask": {"mode": ask}, "log": {"trace": trace}, "record": record}
        | upstream_flags(upstream, server_command, era),
    )
    headers = flags.read_headers(header, header_env)
    upstreams = {
        name: flags.with_oauth(flags.with_headers(each, headers), oauth)
        for name, each in settings.upstreams.items()
    }
    settings = flags.with_tools(settings.model_copy(update={"upstreams": upstreams}), allow_tool, deny_tool)
    configure_logging(settings.log)
    if any(each.lift for each in upstreams.values()):
        log.warning(
            "lift = true has no effect here: eragate stdio serves only clients that send initialize. "
            "For a 2026-07-28 client, run eragate serve --lift and give the client its URL"
        )
    token = {name: value for name, value in headers.items() if name == "Authorization"}
    run(installed().serve_stdio(settings, token))
