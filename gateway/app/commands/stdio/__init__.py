"""What `eragate stdio` does. Start at `run.py`."""
