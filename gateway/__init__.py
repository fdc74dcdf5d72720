"""A whole 2026-07-28 gateway. Older versions plug in at `app/adapter.py`."""
