"""Runs first in each Python process that a test starts, and spares it about a third of its time.

tests/conftest.py puts this folder on PYTHONPATH. Clear that for an installer, which must trust its registry.
"""

import atexit
import gc
import os
import sys

# Importing aiohttp would read all the system's certificate authorities. httpx refuses an empty file.
if authority := os.environ.get("QUICK_START_AUTHORITY"):
    os.environ["SSL_CERT_FILE"] = authority

# pydantic would read every installed package's entry points, in search of plugins.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"

# Imports leave little garbage. The gateway sets its own threshold before its event loop starts.
gc.set_threshold(500_000)


@atexit.register
def _skip_the_last_collection():
    if "gateway" not in sys.modules:  # How the gateway exits is under test.
        gc.freeze()
