"""`python -m tests.bench.soak.counting ARGUMENTS`: eragate, which logs what it holds on SIGUSR1."""

import asyncio
import gc
import json
import os
import signal
import sys
from collections import Counter

from gateway.cli.main import main
from gateway.store import memory


def count(*_):
    gc.collect()
    held = {"blocks": sys.getallocatedblocks(), "tasks": len(asyncio.all_tasks())}
    held["objects"] = Counter(type(each).__qualname__ for each in gc.get_objects())
    os.write(sys.stderr.fileno(), f"Holding {json.dumps(held)}\n".encode())


if __name__ == "__main__":
    memory.FIRST_CHECK_SECONDS = 1  # no setting shortens this, and expired records would outlast the rest
    signal.signal(signal.SIGUSR1, count)
    main()
