"""`eragate demo`: a legacy client deletes a note through the gateway, with both wires shown."""

import sys

import click

from gateway.app.adapter import installed
from gateway.app.event_loop import run


@click.command("demo")
def command() -> None:
    """Watch a legacy client delete a note on a 2026-07-28 server.

    It runs on loopback with sample data in memory. On a terminal you answer the server's question.
    """
    run(installed().play_demo(sys.stdin.isatty() and sys.stdout.isatty()))
