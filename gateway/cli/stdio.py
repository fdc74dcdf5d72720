"""`eragate stdio`: the gateway, for a desktop client that launches its servers."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import click

from gateway.app.adapter import installed
from gateway.app.event_loop import run
from gateway.cli import flags
from gateway.settings.loading import load_settings, upstream_flags
from gateway.settings.models import CannotRun, read_secret
from gateway.settings.secrets import SECRETS
from gateway.telemetry.logs import configure_logging

log = logging.getLogger("eragate")

_HEADER = re.compile(r"\s*([!#$%&'*+.^_`|~0-9A-Za-z-]+)\s*:(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


@click.command("stdio")
@flags.upstream
@click.option("--config", metavar="FILE", type=Path, help="TOML settings.")
@click.option("--header", metavar="NAME:VALUE", multiple=True, help="A header for the server.")
@click.option("--header-env", metavar="NAME:VARIABLE", multiple=True, help="The same, for a secret value.")
@flags.trace
@flags.ask
@flags.record
@flags.allow_tool
@flags.deny_tool
@flags.oauth
@flags.server_command
def command(
    upstream: str | None,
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
        | upstream_flags(upstream, server_command),
    )
    upstreams = {name: flags.with_oauth(each, oauth) for name, each in settings.upstreams.items()}
    settings = flags.with_tools(settings.model_copy(update={"upstreams": upstreams}), allow_tool, deny_tool)
    headers = dict(_split("--header", _VARIABLE.sub(_value_of, text)) for text in header)
    for name, variable in (_split("--header-env", text) for text in header_env):
        headers[name] = read_secret(variable) or ""
    configure_logging(settings.log)
    if any(each.lift for each in upstreams.values()):
        log.warning(
            "lift = true has no effect here: eragate stdio serves only clients that send initialize. "
            "For a 2026-07-28 client, run eragate serve --lift and give the client its URL"
        )
    run(installed().serve_stdio(settings, headers))


def _value_of(reference: re.Match[str]) -> str:
    """Hosts run no shell, so `${NAME}` in their arguments arrives as it was written."""
    if (value := os.environ.get(reference[1])) is None:
        raise CannotRun(f"--header: the variable {reference[1]} is not set")
    SECRETS.note_references([reference[1]])
    return value.strip()


def _split(flag: str, text: str) -> tuple[str, str]:
    match = _HEADER.fullmatch(text)
    if not match or not match[2].strip().isprintable():
        raise CannotRun(f"{flag} takes a header's name, a colon and one line of text")
    return match[1], match[2].strip()
