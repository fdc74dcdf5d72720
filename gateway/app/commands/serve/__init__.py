"""What `eragate serve` does. Start at `run.py`."""
