"""Reads files as records. Each format has a sub-package, and what they share is here. Start at `files.py`."""
