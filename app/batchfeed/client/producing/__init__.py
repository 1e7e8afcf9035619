"""Putting records in: writers, their buffers, and sending exactly once."""
