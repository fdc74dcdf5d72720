"""Signing in at a terminal, where the person can also paste the address that a browser came back to."""

import asyncio
import sys
import threading
from contextlib import suppress

import click

from gateway.background import BackgroundTasks
from gateway.login.keeper import SignInKeeper
from gateway.login.record import SignInFailed
from gateway.login.visit import BrowserVisit
from gateway.settings.models import UpstreamSettings

_LINE_BYTES = 65536


async def sign_in_at_terminal(upstream: UpstreamSettings, opens_browser: bool) -> None:
    """Show the link, and wait for the browser or for a pasted address. Raises `SignInFailed`."""
    keeper = SignInKeeper(upstream)
    if keeper.is_machine(record := keeper.read()):
        return await asyncio.to_thread(keeper.refresh, record.authorization, None)
    pasting = BackgroundTasks()

    def show(link: str) -> None:
        click.echo(f"To sign in, open this link:\n\n{link}\n")
        click.echo("A browser on another machine ends at a page that does not load. Paste its address here.")
        if not pasting:
            pasting.spawn(_take_pastes(visit))

    visit = BrowserVisit(keeper, show, opens_browser)
    try:
        return await visit.run(None, None, replaces=True)
    finally:
        await pasting.close()


async def _take_pastes(visit: BrowserVisit) -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        # Unbuffered, since Python cannot exit while a thread holds the lock of `sys.stdin`.
        with suppress(OSError, RuntimeError), open(0, "rb", buffering=0, closefd=False) as keyboard:
            while line := keyboard.readline(_LINE_BYTES):
                asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while True:
        if address := (await lines.get()).decode(errors="replace").strip().strip("\"'<>"):
            try:
                await visit.come_back(address if "://" in address else f"http://{address}")
            except SignInFailed as problem:
                print(f"{problem}.", file=sys.stderr)
