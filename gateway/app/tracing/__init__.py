"""Showing the messages of calls: opening the taps, and the two columns of `--trace`."""
