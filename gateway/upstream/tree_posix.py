"""A child and all that it starts, on Linux and macOS: a process group, which ends if the gateway dies."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

assert sys.platform != "win32"

log = logging.getLogger("eragate")

_WATCHDOG = """
exec 3<&0
(
    while read -r line; do groups=$line; done
    [ -n "$groups" ] && kill -s TERM -- $groups
    [ -n "$groups" ] && { sleep 1; kill -s KILL -- $groups; }
) <&3 &
"""
"""Each line of input lists the live groups. The input ends when the gateway does, even by SIGKILL."""

_live_groups: set[int] = set()


class ProcessTree:
    """A process with pipes, in a group of its own: launchers such as npx leave grandchildren."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        # uvloop would give the child sockets, which a script cannot open as /dev/stderr.
        self.root = subprocess.Popen(
            argv, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd=cwd, start_new_session=True
        )
        _live_groups.add(self.root.pid)
        _tell_watchdog()

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def is_gone(self) -> bool:
        return not self._signal(0)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        _live_groups.discard(self.root.pid)
        _tell_watchdog()

    def _signal(self, number: int) -> bool:
        """Signal the group, and say whether it exists. A killed one is left alone: its id may be reused."""
        if self.root.pid in _live_groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.root.pid, number)
                return True
        return False


def _tell_watchdog() -> None:
    line = " ".join(f"-{group}" for group in _live_groups) + "\n"
    if (pipe := _watchdog_input()) is not None:
        with suppress(OSError):
            os.write(pipe, line.encode())


@cache
def _watchdog_input() -> int | None:
    """Start this process's one watchdog. PR_SET_PDEATHSIG would spare grandchildren, and macOS lacks it."""
    reading, writing = os.pipe()
    try:
        subprocess.run(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=reading,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            cwd="/",
            start_new_session=True,
        )
    except OSError as problem:
        log.warning("Child processes will outlive the gateway if it is killed: %s", problem)
        os.close(writing)
        return None
    finally:
        os.close(reading)
    os.set_blocking(writing, False)
    return writing
