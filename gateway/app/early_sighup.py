"""Holds a SIGHUP, which would end the process, until its event loop can take it. It imports quickly."""

import signal
import sys

held: set[int] = set()


def hold() -> None:
    """Unlike a blocked or ignored signal, a handler is not inherited by the servers that we start."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda number, _: held.add(number))
