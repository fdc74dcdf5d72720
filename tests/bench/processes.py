"""A process under measurement: its log goes to a file, and its cost is that of its whole tree."""

import asyncio
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
START_SECONDS = 120
# The settings under measurement are the defaults.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("ERAGATE_")}


class Tree:
    def __init__(self, pid, log):
        self.pid, self.log = pid, log
        self.root = psutil.Process(pid)

    def cpu_seconds(self):
        """From the kernel's nanosecond clocks. Only children that have ended are counted in ticks."""
        total = 0
        for process in (self.root, *self.root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, OSError):
                ticks = process.cpu_times()
                clock = ~process.pid << 3 | 2  # what clock_getcpuclockid(3) returns on Linux
                total += time.clock_gettime(clock) + ticks.children_user + ticks.children_system
        return total

    def memory_bytes(self):
        """Resident memory. Pages that children share are not counted again."""
        total = self.root.memory_info().rss
        for child in self.root.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += child.memory_full_info().uss
        return total


@asynccontextmanager
async def running(*argv, ready=r"listening on (http://\S+)", env=ENVIRONMENT):
    """Yields the tree and the first group of `ready`, once the log has it."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*map(str, argv)],
            env=env,
            cwd=ROOT,
            stdin=subprocess.PIPE,  # supergateway ends with its standard input
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (match := re.search(ready, written := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{argv} did not start:\n{written}")
                await asyncio.sleep(0.02)
            yield Tree(process.pid, Path(log.name)), match[1]
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
