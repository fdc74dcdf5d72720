"""What `eragate demo` does. Start at `run.py`."""
