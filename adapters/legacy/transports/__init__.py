"""LEGACY client transports. They frame messages; the session gives them meaning."""

import os

from gateway.front.connections import HEADER_BYTES

# A token that lists a user's groups outgrows the 8 KiB of `websockets`, which reads this as it is imported.
os.environ.setdefault("WEBSOCKETS_MAX_LINE_LENGTH", str(HEADER_BYTES))
