"""The `eragate` command. Each subcommand is imported only when it runs, to start quickly."""

import gc
import io
import sys
from importlib import import_module

from gateway.app import early_sighup

if sys.argv[1:2] == ["serve"]:  # Before the imports, which take most of the start.
    early_sighup.hold()

import click

COMMANDS = ("demo", "serve", "stdio", "login", "logout", "notes", "check", "compare")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"gateway.cli.{cmd_name}").command if cmd_name in COMMANDS else None


@click.group("eragate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="eragate")
def eragate() -> None:
    """Let MCP clients of 2025-11-25 and older use servers of 2026-07-28."""


def _print_any_character() -> None:
    """Windows gives redirected output a code page, which lacks most of the characters in servers' names."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace"
            )


def main() -> None:
    # Imports leave little garbage, and looking for it slows the launch. `event_loop.run` collects again.
    gc.disable()
    from gateway.settings.models import CannotRun

    _print_any_character()
    try:
        # On Windows click would expand `*`, `~` and variables, even in a server's own arguments.
        eragate(prog_name="eragate", windows_expand_args=False)
    except CannotRun as problem:
        click.echo(f"eragate: {problem}", err=True)
        sys.exit(2)
