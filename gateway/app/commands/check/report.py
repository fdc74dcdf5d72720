"""The output of `eragate check`."""

from typing import Any

import click

from gateway.compare.caption import printable

LINE_CHARACTERS = 400


class CheckReport:
    """Prints the findings of `eragate check` as they come, and counts the problems."""

    def __init__(self) -> None:
        self.problems = 0

    def heading(self, text: str) -> None:
        click.echo()
        self.line(text, 0, bold=True)

    def line(self, text: str, depth: int = 1, **style: Any) -> None:
        """A server's control characters are spelled out, so that they cannot drive the terminal."""
        click.secho("  " * depth + printable(text, LINE_CHARACTERS), **style)

    def problem(self, text: str, depth: int = 1) -> None:
        self.problems += 1
        self.line(f"Problem: {text}", depth, fg="red")

    def warning(self, text: str, depth: int = 1) -> None:
        """Unlike a problem, a warning changes no exit status."""
        self.line(f"Warning: {text}", depth, fg="yellow")

    def conclude(self) -> None:
        self.heading(f"{self.problems or 'No'} problem{'' if self.problems == 1 else 's'} found.")
