"""Opening a page in this machine's browser."""

import asyncio
import os
import re
import subprocess
import sys

from gateway.settings.secrets import SECRETS

POLL_SECONDS = 0.25

_OPEN = "import sys, webbrowser; sys.exit(not webbrowser.open_new_tab(sys.argv[1]))"
_TEXT_BROWSER = re.compile(r"\s*(\S*/)?(www-browser|e?links2?|lynx|w3m|browsh|carbonyl)(\s|$)")


def has_browser() -> bool:
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return bool(sys.platform in ("darwin", "win32") or has_display or _chosen_browsers())


def has_terminal() -> bool:
    return os.isatty(2)


async def open_in_browser(url: str) -> bool:
    """Whether a browser took the URL. This may last until the browser exits; cancelling it leaves it open.

    `webbrowser` can block, and its children inherit standard output, which may carry MCP. So it runs in a
    process of its own, and not in one of asyncio's, which would be killed with the loop.
    """
    # With TERM set, `webbrowser` falls back to text browsers.
    kept = {name: value for name, value in SECRETS.inherited().items() if name != "TERM"}
    try:
        launcher = subprocess.Popen(
            [sys.executable, "-I", "-c", _OPEN, url],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=kept | {"BROWSER": os.pathsep.join(_chosen_browsers())},
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
    except OSError:
        return False
    while launcher.poll() is None:
        await asyncio.sleep(POLL_SECONDS)
    return launcher.returncode == 0


def _chosen_browsers() -> list[str]:
    commands = os.environ.get("BROWSER", "").split(os.pathsep)
    return [command for command in commands if command.strip() and not _TEXT_BROWSER.match(command)]
