"""One public endpoint and the servers behind it. Start at `mount.py`."""
