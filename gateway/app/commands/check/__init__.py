"""What `eragate check` does. Start at `run.py`."""
