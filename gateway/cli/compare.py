"""`eragate compare`: the same scenario on two arms."""

import sys
from pathlib import Path
from typing import Any

import click

from gateway.app.commands.compare import VERSIONS, ArmOptions, ComparisonOptions, compare, write_scenario

_VERSION = click.Choice(VERSIONS)
_OUTPUT = click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path)


@click.command("compare", short_help="Compare two protocol versions or two servers.")
@click.argument("urls", nargs=-1, metavar="[A_URL B_URL]")
@click.option("--upstream", metavar="URL", help="One server of either era: a gateway gives the other arm.")
@click.option("--a-command", metavar="COMMAND", help="A server on stdio as A, in place of its URL.")
@click.option("--b-command", metavar="COMMAND", help="The same for B.")
@click.option("--a-version", type=_VERSION, metavar="VERSION", help="The MCP version for A; else detected.")
@click.option("--b-version", type=_VERSION, metavar="VERSION", help="The same for B.")
@click.option("--token-env", metavar="VARIABLE", help="The variable with a bearer token for both arms.")
@click.option("--a-token-env", metavar="VARIABLE", help="The same for A alone.")
@click.option("--b-token-env", metavar="VARIABLE", help="The same for B alone.")
@click.option("--a-header-env", metavar="NAME:VARIABLE", multiple=True, help="Another header for A.")
@click.option("--b-header-env", metavar="NAME:VARIABLE", multiple=True, help="Another header for B.")
@click.option("--scenario", type=click.Path(path_type=Path), metavar="FILE", help="The steps, in TOML.")
@click.option(
    "--write-scenario", "starter", type=_OUTPUT, metavar="FILE", help="Write a step for every tool."
)
@click.option("--ignore", metavar="PATH", multiple=True, help="A JSON path to leave out, such as '$..id'.")
@click.option(
    "--repeats",
    type=click.IntRange(2, 10_000),
    default=30,
    show_default=True,
    help="Runs a step; 2 is a quick check of behaviour.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=30,
    show_default=True,
    help="The limit for one run.",
)
@click.option("--json", "json_file", type=_OUTPUT, metavar="FILE", help="Write JSON; - is standard output.")
@click.option("--html", "html_file", type=_OUTPUT, metavar="FILE", help="Write a self-contained report.")
def command(starter: Path | None, token_env: str | None, **options: Any) -> None:
    """Compare two protocol versions or two servers: behaviour, and cost on the wire.

    With no URL it compares the notes handler through a gateway with the same handler reached directly.
    Exits with 0 if they behave the same, 1 if they differ, and 2 if an arm could not be run.
    """
    for arm in "ab":
        options[arm] = ArmOptions(
            version=options.pop(f"{arm}_version"),
            token_env=options.pop(f"{arm}_token_env") or token_env,
            header_env=options.pop(f"{arm}_header_env"),
            command=options.pop(f"{arm}_command"),
        )
    asked = ComparisonOptions(**options)
    if starter:
        write_scenario(asked, starter)
    else:
        sys.exit(0 if compare(asked) else 1)
