"""LEGACY: the parts of a running gateway that `plugin.py` hands out."""
